#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

#include "support/Numbers.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_MERGELINEARSPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

/// 16 bytes of 16-bit elements.
constexpr int64_t kPartAlignment = 8;

/// Stacks `parts`, of which some may be null, with each from its entry of `firstRows` on.
Value stack(ArrayRef<rt::PackOp> parts, ArrayRef<int64_t> firstRows, int64_t rows) {
  SmallVector<Value> weights;
  SmallVector<int64_t> starts;
  SmallVector<bool> transposed;
  rt::PackOp last;
  for (auto [index, firstRow] : llvm::enumerate(firstRows)) {
    rt::PackOp part = parts[index];
    if (!part)
      continue;
    llvm::append_range(weights, part.getWeights());
    llvm::append_range(transposed, part.getTransposed());
    for (int64_t row : part.getFirstRows())
      starts.push_back(firstRow + row);
    last = !last || last->isBeforeInBlock(part) ? part : last;
  }
  if (!last)
    return nullptr;
  OpBuilder builder(last);
  return rt::PackOp::create(builder, last.getLoc(), resized(last, 0, rows), weights, starts,
                            transposed, last.getQuantized());
}

void merge(MutableArrayRef<rt::LinearOp> group) {
  SmallVector<rt::PackOp> weights, biases;
  SmallVector<int64_t> columns;
  SmallVector<Location> locations;
  int64_t width = 0;
  for (rt::LinearOp linear : group) {
    weights.push_back(linear.getWeight().getDefiningOp<rt::PackOp>());
    biases.push_back(linear.getBias() ? linear.getBias().getDefiningOp<rt::PackOp>() : nullptr);
    locations.push_back(linear.getLoc());
    width = columns.emplace_back(roundUp(width, kPartAlignment)) + linear.getType().getWidth();
  }
  OpBuilder builder(group.front());
  Value merged = rt::LinearOp::create(
      builder, builder.getFusedLoc(locations), group.front().getType().withWidth(width),
      group.front().getInput(), stack(weights, columns, width), stack(biases, columns, width));
  for (auto [linear, column] : llvm::zip(group, columns))
    linear.replaceAllUsesWith(
        rt::ViewOp::create(builder, linear.getLoc(), linear.getType(), merged, column).getResult());
  for (rt::LinearOp linear : group)
    linear.erase();
}

/// Equal where the rows can be in one matrix. Each reordered weight has an order of its own.
Attribute quantizationOf(rt::LinearOp linear) {
  auto pack = linear.getWeight().getDefiningOp<rt::PackOp>();
  auto weight = pack.getQuantized() ? pack.getWeights()[0].getDefiningOp<WeightOp>() : nullptr;
  if (weight && weight.getQuantizationAttr().getReordered())
    return weight.getNameAttr();
  return weight ? weight.getQuantizationAttr() : nullptr;
}

struct MergeLinearsPass : impl::MergeLinearsPassBase<MergeLinearsPass> {
  void runOnOperation() override {
    if (!rt::isLowered(getOperation()))
      return;
    // By input, the element types of the weight and the result, and the weight's quantisation.
    llvm::MapVector<std::tuple<Value, Type, Type, Attribute>, SmallVector<rt::LinearOp>> groups;
    for (auto linear : getOperation().getOps<rt::LinearOp>())
      if (linear.getWeight().hasOneUse() && linear.getWeight().getDefiningOp<rt::PackOp>() &&
          (!linear.getBias() || linear.getBias().getDefiningOp<rt::PackOp>()) &&
          linear.getType().getWidth() > 0)
        groups[{linear.getInput(), linear.getWeight().getType().getElementType(),
                linear.getType().getElementType(), quantizationOf(linear)}]
            .push_back(linear);
    for (auto &[key, group] : groups)
      if (group.size() > 1)
        merge(group);
    rt::eraseDeadOps(getOperation());
  }
};

} // namespace
} // namespace kerf
