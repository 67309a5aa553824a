// The pass pipelines, and registration for a host's own tool.
#pragma once

#include "format/Mesh.h"
#include "format/Target.h"

#include "mlir/IR/DialectRegistry.h"
#include "mlir/Pass/PassManager.h"

namespace kerf {

struct ShardingOptions {
  int64_t tp = 1;
  int64_t minLocalSize = 1;
  bool simpleShard = false;
  bool expertParallel = false;
  int64_t cp = 1, pp = 1, dp = 1;
  /// The layers of each stage. By default they are balanced.
  std::vector<int64_t> stages;
  bool sequenceParallel = false;
  bool shardWeights = false;
  bool overlap = false;

  bool operator==(const ShardingOptions &) const = default;
  int64_t &ranksAlong(MeshAxis axis) {
    return *std::array{&tp, &cp, &pp, &dp}[static_cast<size_t>(axis)];
  }
};

/// `--kerf-auto-shard`: detect, plan, insert collectives, partition, and add the other axes.
void buildAutoShardPipeline(mlir::OpPassManager &modulePasses, const ShardingOptions &options);

/// `--kerf-lower`: from rank functions to fused kernels on a planned arena.
void buildLoweringPipeline(mlir::OpPassManager &modulePasses, Target target);

/// Kerf's dialects, and the upstream ones that model IR most often mixes in.
void registerDialects(mlir::DialectRegistry &registry);

/// Kerf's passes and pipelines, by name.
void registerPassesAndPipelines();

} // namespace kerf
