// What a sharding comes to, for people and for pipelines.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Box.h"

#include "llvm/ADT/MapVector.h"

#include <map>

namespace kerf {

constexpr int kPlanVersion = 1;

struct Plan {
  struct Weight {
    /// The first that is stored is meant.
    std::vector<std::string> names;
    std::vector<int64_t> shape;
    /// Whether each index of the first dimension is stored under a name of its own.
    bool isStacked = false;
    /// For each rank, the ranges that it holds of each dimension, if it holds any.
    std::vector<std::optional<std::vector<Ranges>>> ranks;
  };
  struct Rank {
    int64_t weightBytes = 0;
    int64_t kvBytesPerToken = 0;
    /// The part of that for layers with no window; and what full windows and slots take.
    int64_t growingBytesPerToken = 0, stateBytesPerRequest = 0;
  };

  /// The plan and the programs grow with each stored tensor on each rank, so there is a limit.
  static mlir::LogicalResult checkSize(mlir::func::FuncOp original);
  /// Reads the plan off a function and its rank functions, between partitioning and lowering.
  explicit Plan(mlir::func::FuncOp original);

  /// As docs/commands.md specifies.
  std::string toJson() const;
  /// A short table, in which identical blocks stand once.
  std::string toTable() const;
  /// The blocks that differ only in their assignments, in the order of their first.
  std::vector<std::vector<BlockAttr>> groupBlocks() const;

  Mesh mesh;
  /// The layers of each, if there are several.
  std::vector<int64_t> stages;
  /// They are assigned along tp.
  std::vector<BlockAttr> blocks;
  /// The linears and tables that stay whole: by reason, their names.
  std::map<std::string, std::vector<std::string>> whole;
  llvm::MapVector<mlir::StringAttr, Weight> weights;
  /// By mnemonic, in one step of the rank that has the most.
  std::map<std::string, int64_t> collectives;
  std::vector<Rank> ranks;
  bool isReproducible = false;
};

Box toBox(const std::vector<Ranges> &held);

/// What a rank holds of a planned block.
struct BlockShare {
  BlockShare(BlockAttr block, size_t rank);

  /// Of its first attention, if it has one.
  std::optional<Range> heads, kvHeads;
  /// If they are assigned whole.
  std::optional<Range> experts;
  /// Of all other axes.
  int64_t features = 0;
};

/// What a block splits, as in "9 heads of 64 on 3 kv".
std::string describeWork(BlockAttr block);

/// The size of the pieces that a block is assigned in: a head, for attention.
int64_t getMinLocalSize(BlockAttr block);

} // namespace kerf
