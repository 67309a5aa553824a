#include "kerf/Analysis/Work.h"

#include "kerf/Analysis/Blocks.h"
#include "kerf/Analysis/Layers.h"
#include "kerf/Dialect/Kerf/Quantization.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace kerf {
namespace {

/// The op's block, then its cuts.
constexpr StringLiteral kKeptCuts = "kept_cuts";

/// Of one row, where it has dynamic dimensions.
double elementsOf(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  double elements = tensor ? 1 : 0;
  for (int64_t size : tensor ? tensor.getShape() : ArrayRef<int64_t>())
    elements *= ShapedType::isDynamic(size) ? 1 : static_cast<double>(size);
  return elements;
}

bool isDynamic(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && !tensor.hasStaticShape();
}

bool isView(Operation *op) { return isa<ReshapeOp, ReshardOp, SliceOp, SplitOp, TransposeOp>(op); }

void add(Amount &amount, Attribute layout, double value) {
  (isa<SplitAttr>(layout) ? amount.cut : amount.whole) += value;
}

/// What a dispatch or a combine exchanges for each token, if replicas share out the experts.
double findTravelling(Operation *op) {
  if (isa<CombineOp>(op))
    return elementsOf(op->getResult(0).getType());
  auto isEarlier = [&](Operation *user) {
    return isa<DispatchOp>(user) && user->isBeforeInBlock(op);
  };
  if (llvm::any_of(op->getOperand(2).getUsers(), isEarlier))
    return 0;
  return elementsOf(op->getOperand(0).getType()) + elementsOf(op->getOperand(2).getType());
}

class WorkReader {
public:
  WorkReader(func::FuncOp function, std::vector<BlockShape> blocks) : function(function) {
    work.blocks = std::move(blocks);
  }

  ModelWork run() {
    Operation *lastOfAllTokens = nullptr;
    for (Operation &op : function.getOps())
      if (needsAllTokens(&op) && getLayer(&op))
        lastOfAllTokens = &op;
    for (Operation &op : function.getOps()) {
      while (std::ssize(work.layers) < getLayer(&op).value_or(0))
        finishLayer();
      trackResults(&op);
      if (op.getNumResults() > 0 && !isView(&op) && op.getNumOperands() > 0)
        addOp(&op);
      for (Value operand : op.getOperands())
        if (auto found = alive.find(operand); found != alive.end() && --found->second.readers == 0)
          alive.erase(found);
      isPastTokens |= &op == lastOfAllTokens;
    }
    finishLayer();
    return std::move(work);
  }

private:
  struct Live {
    size_t readers;
    Amount elements;
  };

  static bool isWeight(Value value) {
    Operation *source = sourceOf(value).getDefiningOp();
    return source && source->getNumOperands() == 0;
  }

  /// Only the chosen experts' values are computed and kept.
  double densityOf(Value value) const { return densities.lookup_or(value, 1); }

  void trackResults(Operation *op) {
    for (Value result : op->getResults()) {
      if (auto dispatch = dyn_cast<DispatchOp>(op))
        densities[result] = static_cast<double>(getMostChosen(dispatch.getGates())) /
                            static_cast<double>(shapeOf(dispatch.getGates()).back());
      else if (op->getNumOperands() > 0 && !isa<CombineOp, CollectiveOpInterface>(op))
        densities[result] = densityOf(op->getOperand(0));
      if (isWeight(result) || result.use_empty())
        continue;
      Live &live = alive[result] = {result.getNumUses(), {}};
      add(live.elements, getLayout(result), elementsOf(result.getType()) * densityOf(result));
    }
  }

  Cut cutOf(Operation *op, unsigned index, int64_t block) const {
    auto cut = dyn_cast<CutAttr>(op->getAttrOfType<ArrayAttr>(kKeptCuts)[index + 1]);
    if (!cut)
      return {};
    Value tensor = index < op->getNumOperands() ? op->getOperand(index)
                                                : op->getResult(index - op->getNumOperands());
    Cut parts(work.blocks[block].axes.size());
    for (auto [axis, stride] : llvm::zip(cut.getAxes(), cut.getStrides()))
      parts[axis] +=
          static_cast<double>(stride) / static_cast<double>(shapeOf(tensor)[cut.getDim()]);
    return parts;
  }

  void addCuts(Operation *op, OpWork &own) {
    auto kept = op->getAttrOfType<ArrayAttr>(kKeptCuts);
    if (!kept) {
      // A split norm is made after detection. Its share is that of the op that feeds it.
      if (auto feeder = placeInLayer.find(op->getOperand(0));
          feeder != placeInLayer.end() &&
          isa<RmsScaleOp, SumSquaresOp, GroupScaleOp, GroupSquaresOp>(op)) {
        own.block = layer.ops[feeder->second].block;
        own.cut = cutOf(feeder->first.getDefiningOp(),
                        feeder->first.getDefiningOp()->getNumOperands(), own.block + *firstBlock);
      }
      return;
    }
    int64_t block = cast<IntegerAttr>(kept[0]).getInt();
    firstBlock = firstBlock.value_or(block);
    own.block = static_cast<int>(block - *firstBlock);
    own.assignsExperts = work.blocks[block].assignsExperts;
    for (unsigned index = 0; index + 1 < kept.size() && own.cut.empty(); ++index)
      own.cut = cutOf(op, index, block);
    if (auto sequence = dyn_cast<SequenceOpInterface>(op))
      own.cacheCut = cutOf(op, sequence.getState().operand, block);
    placeInLayer[op->getResult(0)] = layer.ops.size();
  }

  void addWeight(OpOperand &operand, OpWork &own) {
    auto type = dyn_cast<RankedTensorType>(operand.get().getType());
    if (!type || !type.getElementType().isIntOrFloat())
      return;
    auto weight = sourceOf(operand.get()).getDefiningOp<WeightOp>();
    double bytes = type.getElementTypeBitWidth() / 8.0;
    if (type.getRank() > 1 && isa<FloatType>(type.getElementType()))
      work.elementBytes = type.getElementTypeBitWidth() / 8;
    if (std::optional<Encoding> encoding = encodingOf(weight)) {
      bytes = encoding->bytesPerWeight();
      // A rank has a part of every scattered group. Its padding and scales come to about 16 codes.
      if (auto cut = dyn_cast_if_present<CutAttr>(getLayout(operand));
          cut && encoding->isReordered &&
          cut.getDim() == type.getRank() - 1 - encoding->isTransposed)
        own.weightBytes.whole += static_cast<double>(2 * bitsOf(encoding->codes)) *
                                 elementsOf(type) / static_cast<double>(encoding->block[1]);
    }
    add(own.weightBytes, getLayout(operand), bytes * elementsOf(type));
    auto here = static_cast<int>(work.layers.size());
    auto [first, isNew] =
        firstReaders.try_emplace({sourceOf(operand.get()), getLayout(operand)}, here);
    if (!isNew && type.getRank() > 1)
      work.ties.push_back({first->second, here, static_cast<int>(layer.ops.size())});
  }

  static void addArithmetic(Operation *op, const ShardingRule &rule, OpWork &own) {
    if (auto sequence = dyn_cast<SequenceOpInterface>(op)) {
      SequenceState state = sequence.getState();
      double tokens = elementsOf(sequence.getPositions().getType());
      if (state.kind == SequenceState::Kind::Slot) {
        own.slotBytes = static_cast<double>(state.bytes);
        (own.cut.empty() ? own.flops.whole : own.flops.cut) = static_cast<double>(state.flops);
        return;
      }
      own.keyFlops = tokens * static_cast<double>(state.flops);
      own.keyBytes = tokens * static_cast<double>(state.bytes);
      own.window = state.window;
      own.sharesCache = state.isShared;
      own.mostKeys = state.mostRead;
      own.selectsKeys = rule.chooses;
      return;
    }
    if (auto linear = dyn_cast<HeadLinearOp>(op)) {
      (own.cut.empty() ? own.flops.whole : own.flops.cut) =
          2 * elementsOf(linear.getInput().getType()) * static_cast<double>(shapeOf(linear).back());
      return;
    }
    own.isLookup = rule.contraction() && !rule.flowsIn(*rule.contraction());
    if (own.isLookup || (!rule.contraction() && !rule.heads))
      return;
    double flops = rule.heads && !isa<HeadMatmulOp>(op) ? 4 : 2;
    for (auto [index, factor] : llvm::enumerate(rule.factors))
      if (!ShapedType::isDynamic(factor.size) &&
          (!rule.heads || index != rule.heads->keys || index == rule.heads->queries))
        flops *= static_cast<double>(factor.size);
    if (rule.experts) {
      own.experts = rule.factors[*rule.experts].size;
      own.chosen = getMostChosen(op->getOperand(2));
      own.travelling = findTravelling(op);
      flops *= static_cast<double>(own.chosen) / static_cast<double>(own.experts);
    }
    (own.cut.empty() ? own.flops.whole : own.flops.cut) = flops;
  }

  void addOp(Operation *op) {
    Value result = op->getResult(0);
    OpWork own{.rows = !isDynamic(result.getType()) ? OpWork::Rows::One
                       : isPastTokens               ? OpWork::Rows::Outputs
                                                    : OpWork::Rows::Tokens};
    own.transfer = isa<AllReduceOp>(op)       ? Transfer::AllReduce
                   : isa<AllGatherOp>(op)     ? Transfer::AllGather
                   : isa<ReduceScatterOp>(op) ? Transfer::ReduceScatter
                                              : Transfer::None;
    for (const auto &[value, live] : alive)
      own.alive = {own.alive.cut + live.elements.cut, own.alive.whole + live.elements.whole};
    if (own.transfer != Transfer::None) {
      own.elements.whole = elementsOf(result.getType());
    } else {
      own.isOnSequenceShard = isa<BalancedAttr>(getLayout(result));
      addCuts(op, own);
      auto shardable = dyn_cast<ShardableOpInterface>(op);
      ShardingRule rule = shardable ? shardable.getShardingRule() : ShardingRule();
      addArithmetic(op, rule, own);
      for (auto [index, operand] : llvm::enumerate(op->getOpOperands())) {
        Value value = operand.get();
        if (isWeight(value) || (shardable && rule.operands[index].isParameter &&
                                isa<BlockArgument>(sourceOf(value)) && !isDynamic(value.getType())))
          addWeight(operand, own);
        else
          add(own.elements, getLayout(operand), elementsOf(value.getType()) * densityOf(value));
      }
      add(own.elements, getLayout(result), elementsOf(result.getType()) * densityOf(result));
    }
    layer.ops.push_back(std::move(own));
    layer.names.push_back(isa<CollectiveOpInterface>(op) ? op->getName().stripDialect().str()
                                                         : getDisplayName(op));
  }

  void finishLayer() {
    for (const auto &[value, live] : alive)
      layer.leaving += live.elements.at(1);
    auto kind = std::ranges::find(work.kinds, layer.ops, &LayerWork::ops);
    work.layers.push_back(
        {static_cast<int>(kind - work.kinds.begin()), static_cast<int>(firstBlock.value_or(0))});
    if (kind == work.kinds.end())
      work.kinds.push_back(layer);
    layer = {};
    firstBlock.reset();
    placeInLayer.clear();
  }

  func::FuncOp function;
  ModelWork work;
  LayerWork layer;
  std::optional<int64_t> firstBlock;
  bool isPastTokens = false;
  llvm::SmallMapVector<Value, Live, 8> alive;
  DenseMap<Value, double> densities;
  DenseMap<std::pair<Value, Attribute>, int> firstReaders;
  DenseMap<Value, size_t> placeInLayer;
};

} // namespace

void keepCuts(func::FuncOp function) {
  for (Operation &op : function.getOps()) {
    if (auto cuts = op.getAttrOfType<ArrayAttr>(attr::kCuts)) {
      SmallVector<Attribute> kept{op.getAttr(attr::kBlock)};
      llvm::append_range(kept, cuts);
      op.setDiscardableAttr(kKeptCuts, ArrayAttr::get(op.getContext(), kept));
    }
  }
}

ModelWork readWork(func::FuncOp sharded, std::vector<BlockShape> blocks) {
  return WorkReader(sharded, std::move(blocks)).run();
}

} // namespace kerf
