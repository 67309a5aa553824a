// The pass pipelines, and registration for a host's own tool.
#pragma once

#include "format/Mesh.h"
#include "format/Target.h"

#include "mlir/IR/DialectRegistry.h"
#include "mlir/Pass/PassManager.h"

namespace kerf {

// NOLINTNEXTLINE(bugprone-macro-parentheses): the first argument is a type
#define KERF_OPTION(type, member, initial, ...) type member{initial};

struct ShardingOptions {
#include "kerf/Pipelines/ShardingOptions.def"

  bool operator==(const ShardingOptions &) const = default;
  int64_t &ranksAlong(MeshAxis axis) {
    return *std::array{&tp, &cp, &pp, &dp}[static_cast<size_t>(axis)];
  }
};

/// What a plan is chosen for, as docs/choosing.md has it. 0 or empty is the default.
struct SearchOptions {
#include "kerf/Pipelines/SearchOptions.def"
  /// The axes that must stay as ShardingOptions has them even if that is 1, in MeshAxis's order.
  std::array<bool, kMeshAxes.size()> pinnedAxes{};

  bool isEmpty() const { return *this == SearchOptions{.pinnedAxes = pinnedAxes}; }
  bool operator==(const SearchOptions &) const = default;
};

#undef KERF_OPTION

/// `--kerf-auto-shard`: detect, plan, insert collectives, partition, and add the other axes.
void buildAutoShardPipeline(mlir::OpPassManager &modulePasses, const ShardingOptions &options);

/// Chooses what `given` leaves open, says so in a remark, and runs that pipeline.
std::unique_ptr<mlir::Pass> createChoosePlanPass(const ShardingOptions &given,
                                                 const SearchOptions &search);

/// `--kerf-lower`: from rank functions to fused kernels on a planned arena.
void buildLoweringPipeline(mlir::OpPassManager &modulePasses, Target target);

/// Kerf's dialects, and the upstream ones that model IR most often mixes in.
void registerDialects(mlir::DialectRegistry &registry);

/// Kerf's passes and pipelines, by name.
void registerPassesAndPipelines();

} // namespace kerf
