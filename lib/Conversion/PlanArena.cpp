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
  explicit Arena(int64_t start) : end(start), start(start) {}

  int64_t allocate(int64_t bytes) {
    int64_t offset = start;
    for (auto [from, to] : live) {
      if (from - offset >= bytes)
        break;
      offset = to;
    }
    if (bytes > 0)
      live[offset] = offset + bytes;
    end = std::max(end, offset + bytes);
    return offset;
  }

  void release(int64_t offset) { live.erase(offset); }

  int64_t end;

private:
  int64_t start;
  std::map<int64_t, int64_t> live;
};

bool ownsBuffer(Value value) {
  return isa<rt::BufferType>(value.getType()) &&
         !isa<rt::ViewOp, rt::AwaitOp>(value.getDefiningOp());
}

/// For each row that one replica's step may have.
int64_t bytesOf(Value buffer, int replicas) {
  auto type = cast<rt::BufferType>(buffer.getType());
  return rt::getRowBytes(type) * (type.getShare() == rt::Share::AllReplicas ? replicas : 1);
}

/// These collectives send whole rows, padding included, so each rank must have the same stride.
void copyViewsBeforeCollectives(func::FuncOp function) {
  for (Operation &op : function.getOps()) {
    if (!isa<rt::AllReduceOp, rt::AllGatherOp, rt::GatherRowsOp, rt::ScatterRowsOp, rt::SendOp>(
            op) ||
        !op.getOperand(0).getDefiningOp<rt::ViewOp>())
      continue;
    OpBuilder builder(&op);
    Value view = op.getOperand(0);
    op.setOperand(0, rt::ConcatOp::create(builder, op.getLoc(), view.getType(), view));
  }
}

/// A gathered weight takes the place of one of its type whose last reader is past.
void assignSlots(func::FuncOp function) {
  DenseMap<Type, SmallVector<int64_t>> free;
  DenseMap<Operation *, SmallVector<rt::GatherWeightOp>> endsAt;
  int64_t slots = 0;
  for (Operation &op : function.getOps()) {
    if (auto gather = dyn_cast<rt::GatherWeightOp>(op)) {
      SmallVector<int64_t> &fitting = free[gather.getType()];
      gather.setSlot(fitting.empty() ? slots++ : fitting.pop_back_val());
      Operation *last = gather;
      Value whole = gather;
      if (whole.hasOneUse() && isa<rt::AwaitOp>(*whole.user_begin()))
        whole = (last = *whole.user_begin())->getResult(0);
      for (Operation *reader : whole.getUsers())
        last = last->isBeforeInBlock(reader) ? reader : last;
      endsAt[last].push_back(gather);
    }
    for (rt::GatherWeightOp ended : endsAt.lookup(&op))
      free[ended.getType()].push_back(ended.getSlotAttr().getInt());
  }
}

/// The buffers that must not move or be reused while `any` runs.
SmallVector<Value, 4> buffersOf(Operation &any) {
  // A collective uses its buffers up to its await, or the norm that it is fused with.
  Operation &op = isa<rt::AwaitOp>(any) ? *any.getOperand(0).getDefiningOp() : any;
  SmallVector<Value, 4> buffers;
  auto add = [&](Value value) {
    if (auto type = dyn_cast<rt::BufferType>(value.getType()); type && type.getWidth() > 0)
      buffers.push_back(rt::getUnderlyingBuffer(value).first);
  };
  llvm::for_each(op.getOperands(), add);
  llvm::for_each(op.getResults(), add);
  if (auto reduce =
          isa<rt::NormOp>(op) ? op.getOperand(0).getDefiningOp<rt::AllReduceOp>() : nullptr;
      reduce && reduce.getFused())
    add(reduce.getInput());
  // The op that a linear is fused with runs for as long as the linear does.
  if (auto linear = dyn_cast<rt::LinearOp>(op); linear && linear.getFused())
    llvm::append_range(buffers, buffersOf(*linear.getInput().getDefiningOp()));
  return buffers;
}

/// An op at which buffers start or end their lives.
struct Event {
  Operation *op;
  SmallVector<Value, 2> born, dead;
};

std::vector<Event> findEvents(func::FuncOp function) {
  std::vector<Event> events;
  DenseSet<Value> usedLater;
  for (Operation &op : llvm::reverse(function.front())) {
    Event event{&op, llvm::filter_to_vector<2>(ValueRange(op.getResults()), ownsBuffer), {}};
    for (Value buffer : buffersOf(op))
      if (usedLater.insert(buffer).second)
        event.dead.push_back(buffer);
    if (!event.born.empty() || !event.dead.empty())
      events.push_back(std::move(event));
  }
  std::ranges::reverse(events);
  return events;
}

struct PlanArenaPass : impl::PlanArenaPassBase<PlanArenaPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!rt::isLowered(function))
      return;
    Builder builder(&getContext());
    copyViewsBeforeCollectives(function);
    StringAttr mark = builder.getStringAttr(rt::kTraced);
    for (Operation *op : rt::findProbeFeeders(function))
      op->setDiscardableAttr(mark, builder.getUnitAttr());
    assignSlots(function);

    std::vector<Event> events = findEvents(function);
    StringAttr offsetsName = builder.getStringAttr(rt::kOffsets);
    int replicas = getMesh(function).value_or(Mesh())[MeshAxis::Dp];
    SmallVector<int64_t> sizes;
    std::array<int64_t, 2> ends{};
    std::map<int64_t, Arena> ofGraph;
    for (bool traced : {false, true}) {
      std::array arenas{Arena(ends[0]), Arena(ends[1])};
      auto arenaOf = [&](Value buffer) -> Arena & {
        auto type = cast<rt::BufferType>(buffer.getType());
        std::optional<int64_t> rows = type.getRows();
        return rows ? ofGraph.try_emplace(*rows, 0).first->second : arenas[type.getOutputs()];
      };
      DenseMap<Value, int64_t> placed;
      for (const auto &[op, born, dead] : events) {
        if (!born.empty() && rt::isTraced(op) == traced) {
          SmallVector<int64_t, 2> offsets;
          for (Value result : born)
            placed[result] =
                offsets.emplace_back(arenaOf(result).allocate(bytesOf(result, replicas)));
          op->setDiscardableAttr(offsetsName, builder.getDenseI64ArrayAttr(offsets));
        }
        for (Value buffer : dead)
          if (auto found = placed.find(buffer); found != placed.end())
            arenaOf(buffer).release(found->second);
      }
      ends = {arenas[0].end, arenas[1].end};
      llvm::append_range(sizes, ends);
    }
    for (const auto &[rows, arena] : ofGraph)
      sizes.append({rows, arena.end});
    function->setAttr(rt::kArenas, builder.getDenseI64ArrayAttr(sizes));
  }
};

} // namespace
} // namespace kerf
