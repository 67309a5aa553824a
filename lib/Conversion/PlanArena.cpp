#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Runtime/Runtime.h"

#include <map>

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_PLANARENAPASS
#include "kerf/Conversion/Passes.h.inc"

namespace {

/// First fit.
class Arena {
public:
  int64_t allocate(int64_t bytes) {
    int64_t offset = 0;
    for (auto [begin, end] : live) {
      if (begin - offset >= bytes)
        break;
      offset = end;
    }
    if (bytes > 0)
      live[offset] = offset + bytes;
    size = std::max(size, offset + bytes);
    return offset;
  }

  void release(int64_t offset) { live.erase(offset); }

  int64_t size = 0;

private:
  std::map<int64_t, int64_t> live;
};

bool ownsBuffer(Value value) {
  return isa<rt::BufferType>(value.getType()) && !value.getDefiningOp<rt::ViewOp>();
}

/// These collectives send whole rows, padding included, so each rank must have the same stride.
void copyViewsBeforeCollectives(func::FuncOp function) {
  for (Operation &op : function.getOps()) {
    if (!isa<rt::AllReduceOp, rt::AllGatherOp>(op) || ownsBuffer(op.getOperand(0)))
      continue;
    OpBuilder builder(&op);
    Value view = op.getOperand(0);
    op.setOperand(0, rt::ConcatOp::create(builder, op.getLoc(), view.getType(), view));
  }
}

struct PlanArenaPass : impl::PlanArenaPassBase<PlanArenaPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!rt::isLowered(function))
      return;
    copyViewsBeforeCollectives(function);

    auto buffersOf = [](Operation &op) {
      SmallVector<Value> buffers;
      for (Value value : llvm::concat<Value>(op.getOperands(), op.getResults()))
        if (auto type = dyn_cast<rt::BufferType>(value.getType()); type && type.getWidth() > 0)
          buffers.push_back(rt::getUnderlyingBuffer(value).first);
      return buffers;
    };
    DenseMap<Value, Operation *> lastUser;
    for (Operation &op : function.getOps())
      for (Value buffer : buffersOf(op))
        lastUser[buffer] = &op;

    Builder builder(&getContext());
    std::array<Arena, 2> arenas;
    auto arenaOf = [&](Value buffer) -> Arena & {
      return arenas[cast<rt::BufferType>(buffer.getType()).getOutputs()];
    };
    DenseMap<Value, int64_t> placed;
    for (Operation &op : function.getOps()) {
      SmallVector<int64_t, 2> offsets;
      for (Value result : llvm::make_filter_range(op.getResults(), ownsBuffer))
        placed[result] = offsets.emplace_back(
            arenaOf(result).allocate(rt::getRowBytes(cast<rt::BufferType>(result.getType()))));
      if (!offsets.empty())
        op.setDiscardableAttr(rt::kOffsets, builder.getDenseI64ArrayAttr(offsets));
      for (Value buffer : buffersOf(op))
        if (lastUser[buffer] == &op)
          arenaOf(buffer).release(placed[buffer]);
    }
    function->setAttr(rt::kArenas, builder.getDenseI64ArrayAttr({arenas[0].size, arenas[1].size}));
  }
};

} // namespace
} // namespace kerf
