// Column/row patterns and GQA blocks, found from the ops' rules alone.
#pragma once

#include "kerf/Analysis/AxisGraph.h"
#include "kerf/Dialect/Kerf/Kerf.h"

namespace kerf {

struct DetectedBlock {
  BlockKind kind = BlockKind::Linear;
  Strategy strategy = Strategy::Simple;
  llvm::SmallVector<AxisAttr> axes;
  /// Each op, in program order, with its `kerf.cuts`.
  std::vector<std::pair<mlir::Operation *, mlir::ArrayAttr>> ops;
  /// For a linear that fits no pattern: what its output features met.
  std::optional<Obstacle> obstacle;
};

struct DetectionOptions {
  /// Seek no patterns.
  bool simpleShard = false;
  /// Split expert weights by expert wherever that makes a pattern.
  bool expertParallel = false;
  /// Split no sum but an embedding's, which has one term that is not 0.
  bool reproducible = false;
};

struct Detection {
  /// In program order. No op is in two.
  std::vector<DetectedBlock> blocks;
  /// The ops with a contraction that are in no block and not pinned, each with the reason.
  std::vector<std::pair<mlir::Operation *, const char *>> whole;
};

Detection detectBlocks(mlir::func::FuncOp function, DetectionOptions options);

} // namespace kerf
