#include "Patterns.h"

#include "mlir/IR/Matchers.h"

#include <cmath>

using namespace mlir;

namespace kerf::raising {
namespace {

/// Whether each element is 0 or 1, so that to multiply by it is to mask.
bool isZeroOrOne(Value value) {
  DenseElementsAttr table;
  if (auto weight = value.getDefiningOp<WeightOp>())
    table = dyn_cast_if_present<DenseElementsAttr>(weight.getValuesAttr());
  if (getElementTypeOrSelf(value).isInteger(1))
    return true;
  if (table || matchPattern(value, m_Constant(&table)))
    return isa<FloatType>(table.getElementType())
               ? llvm::all_of(table.getValues<APFloat>(),
                              [](const APFloat &x) { return x.isZero() || x.isExactlyValue(1); })
               : llvm::all_of(table.getValues<APInt>(), [](const APInt &x) { return x.ule(1); });
  if (std::optional<float> number = constantOf(value))
    return number == 0.0F || number == 1.0F;
  Operation *op = value.getDefiningOp();
  if (isa_and_present<BroadcastOp, ReshapeOp, SliceOp, TransposeOp>(op) ||
      mapOf(value, Function::Convert))
    return isZeroOrOne(op->getOperand(0));
  if (mapOf(value, Function::Sub))
    return constantOf(op->getOperand(0)) == 1.0F && isZeroOrOne(op->getOperand(1));
  return mapOf(value, Function::Select) &&
         llvm::all_of(op->getOperands().drop_front(),
                      [](Value side) { return constantOf(side) && isZeroOrOne(side); });
}

/// What happens to the matmul of queries and keys on its way to a softmax.
struct Scores {
  struct Mask {
    Value tensor;
    /// The factor by which the scores are multiplied after it.
    float scale;
    /// Unless `tensor` is added: the score that stands where it is `fillsWhere`.
    std::optional<float> fill;
    bool fillsWhere = false;

    float filledScore() const { return fill.value_or(NAN) * scale; }
  };

  MatmulOp product;
  float scale = 1;
  /// 0 for none. The masks come after it.
  float cap = 0;
  /// The last to be applied comes first.
  SmallVector<Mask, 2> masks;

  /// Whether all masks fill in the same score, so that they are one mask of i1.
  bool fillsAlike() const {
    return !masks.empty() && llvm::all_of(masks, [&](const Mask &mask) {
      return mask.filledScore() == masks[0].filledScore();
    });
  }

  bool fillsAbove(float score) const {
    return llvm::any_of(masks, [&](const Mask &mask) { return mask.filledScore() > score; });
  }

  /// Follows `value` up to the matmul.
  static std::optional<Scores> match(Value value, Scores sofar, unsigned uses = 1) {
    if (!value.hasNUses(uses) || !hasFloats(value))
      return std::nullopt;
    sofar.product = value.getDefiningOp<MatmulOp>();
    if (sofar.product)
      return sofar;
    if (auto curve = value.getDefiningOp<ActivationOp>();
        curve && curve.getFunction() == Activation::Tanh && sofar.cap == 0) {
      sofar.cap = sofar.scale;
      return match(curve.getInput(), sofar);
    }
    auto map = value.getDefiningOp<MapOp>();
    for (size_t index : llvm::seq<size_t>(map ? map.getNumOperands() : 0)) {
      Scores next = sofar;
      if (shapeOf(map.getOperand(index)) == shapeOf(value) && next.passThrough(map, index))
        if (std::optional<Scores> whole = match(map.getOperand(index), next))
          return whole;
    }
    return std::nullopt;
  }

private:
  /// Notes what `map` does to its operand `index`. False if attention cannot do that.
  bool passThrough(MapOp map, size_t index) {
    Function function = map.getFunction();
    if (function == Function::Convert)
      return true;
    bool mayScale = function == Function::Mul || (function == Function::Div && index == 0);
    if (std::optional<float> factor =
            mayScale ? constantOf(map.getOperand(1 - index)) : std::nullopt) {
      scale = function == Function::Mul ? scale * *factor : scale / *factor;
      return std::isnormal(scale) && scale > 0;
    }
    if (cap != 0)
      return false;
    if (function == Function::Select) {
      masks.push_back({map.getOperand(0), scale,
                       index > 0 ? constantOf(map.getOperand(3 - index)) : std::nullopt,
                       index == 2});
      return masks.back().fill && getElementTypeOrSelf(map.getOperand(0)).isInteger(1);
    }
    if (function == Function::Add || (function == Function::Sub && index == 0)) {
      masks.push_back(
          {map.getOperand(1 - index), function == Function::Add ? scale : -scale, std::nullopt});
      return hasFloats(masks.back().tensor);
    }
    if (function != Function::Mul || !isZeroOrOne(map.getOperand(1 - index)))
      return false;
    masks.push_back({map.getOperand(1 - index), scale, 0});
    return true;
  }
};

/// Where none of the masks fills.
Value buildKept(TensorBuilder &b, const Scores &scores) {
  Value all;
  for (const Scores::Mask &mask : scores.masks) {
    if (!mask.fill)
      continue;
    Value own = mask.fillsWhere ? b.map(Function::Eq, {mask.tensor, b.real(0)})
                                : b.convert(mask.tensor, b.getI1Type());
    all = all ? b.both(all, own) : own;
  }
  return all;
}

/// The masked scores for products of 0, which is the term to add to the real ones.
Value buildTerm(TensorBuilder &b, const Scores &scores) {
  Value sum;
  Type floats = b.getF32Type();
  for (const Scores::Mask &mask : llvm::reverse(scores.masks)) {
    if (mask.fill) {
      std::array sides{sum ? sum : b.real(0), b.real(mask.filledScore())};
      sum = b.map(
          Function::Select,
          {b.convert(mask.tensor, b.getI1Type()), sides[mask.fillsWhere], sides[!mask.fillsWhere]},
          floats);
      continue;
    }
    Value term = mask.scale == 1 ? mask.tensor
                                 : b.map(Function::Mul, {mask.tensor, b.real(mask.scale)}, floats);
    sum = sum ? b.map(Function::Add, {sum, term}, floats) : term;
  }
  return sum;
}

/// What a value says of one row of `scores`, if it only tests them for minus infinity.
enum class Verdict : uint8_t { Other, IsMasked, IsSeen, AllMasked, AnySeen };

Verdict verdictOn(Value value, Value scores, int limit = 16) {
  using enum Verdict;
  Operation *op = value.getDefiningOp();
  if (limit == 0 || !isa_and_present<MapOp, ReduceOp>(op))
    return Other;
  Verdict inner = verdictOn(op->getOperand(0), scores, limit - 1);
  if (auto reduce = dyn_cast<ReduceOp>(op)) {
    bool isAlongKeys =
        reduce.getDim() + 1 == shapeOf(scores).size() && rankOf(value) == rankOf(scores);
    return isAlongKeys && inner == IsMasked && reduce.getKind() == Reduction::Min ? AllMasked
           : isAlongKeys && inner == IsSeen && reduce.getKind() != Reduction::Min ? AnySeen
                                                                                  : Other;
  }
  Function function = cast<MapOp>(op).getFunction();
  std::optional<float> number =
      op->getNumOperands() == 2 ? constantOf(op->getOperand(1)) : std::nullopt;
  bool isTest = getElementTypeOrSelf(op->getOperand(0)).isInteger(1);
  if (op->getOperand(0) == scores && number == -INFINITY && function == Function::Eq)
    return IsMasked;
  if ((function == Function::Convert && isTest) ||
      (number == 0.0F && (function == Function::Ne || (isTest && function == Function::Max))) ||
      (number == 1.0F && isTest && function == Function::Min))
    return inner;
  if ((number == 0.0F && function == Function::Eq) ||
      (number == 1.0F && isTest && function == Function::Xor))
    return std::array{Other, IsSeen, IsMasked, AnySeen, AllMasked}[static_cast<size_t>(inner)];
  return Other;
}

/// Attention's weights. `kerf.sdpa` gives zeros to a query that sees no key, so it needs no select
/// that does the same: PyTorch's, of whole rows, or one by a mask that the scores had too.
struct Weights {
  SoftmaxOp softmax;
  MapOp guard;
  bool zeroesWhere = false, isOfRows = false;

  static Weights of(Value value) {
    Weights own{value.getDefiningOp<SoftmaxOp>(), mapOf(value, Function::Select)};
    auto [kept, mask] = maskedBy(value, 0);
    if (!kept || !value.hasOneUse())
      return own;
    own.zeroesWhere = !mask.second;
    own.softmax = beforeConversions(kept).getDefiningOp<SoftmaxOp>();
    own.isOfRows = own.softmax && verdictOn(own.guard.getOperand(0), own.softmax.getInput()) ==
                                      (own.zeroesWhere ? Verdict::AllMasked : Verdict::AnySeen);
    return own;
  }

  bool isGuardNeeded(const Scores &scores) {
    if (!guard || isOfRows)
      return false;
    // A later fill may put a finite score in place of minus infinity.
    for (const Scores::Mask &mask : scores.masks) {
      if (mask.fill > -INFINITY)
        break;
      if (mask.fill && mask.tensor == guard.getOperand(0) && mask.fillsWhere == zeroesWhere)
        return false;
    }
    return true;
  }
};

LogicalResult raiseAttention(MatmulOp op, PatternRewriter &rewriter) {
  // Within each token of a language model, it stays primitive ops, which have kernels there.
  if (auto function = op->getParentOfType<func::FuncOp>();
      function && isLanguageModel(function) && isPerToken(op.getType()))
    return failure();
  Weights weights = Weights::of(beforeConversions(op.getLhs()));
  SoftmaxOp softmax = weights.softmax;
  if (!softmax)
    return failure();
  auto refuse = [&](const char *why) {
    return rewriter.notifyMatchFailure(op, Twine("not raised to attention: ") + why);
  };
  if (!softmax->hasOneUse() || !op.getLhs().hasOneUse())
    return refuse("something else also reads the softmax");
  if (softmax.getDim() + 1 != shapeOf(softmax).size())
    return refuse("the softmax is not along the last dimension");
  std::optional<Scores> scores = Scores::match(softmax.getInput(), {}, weights.isOfRows ? 2 : 1);
  if (!scores)
    return refuse(
        "the scores are not a matmul with only positive constant factors, a soft cap and masks "
        "after it, or something else also reads them");
  if (weights.isGuardNeeded(*scores))
    return refuse("the softmax is masked again, and not as its scores were");
  Value query = scores->product.getLhs(), key = scores->product.getRhs(), value = op.getRhs();
  ArrayRef<int64_t> batch = shapeOf(query).drop_back(2), keyBatch = shapeOf(key).drop_back(2);
  bool sharesOneHead = !batch.empty() && ShapedType::isStatic(batch.back()) &&
                       keyBatch == ArrayRef(spliced(batch, batch.size() - 1, 1, 1));
  if ((keyBatch != batch && !sharesOneHead) || keyBatch != shapeOf(value).drop_back(2))
    return refuse("queries, keys and values differ in their batch or heads");
  // Either matmul may be computed in f32 from narrower heads.
  Type type = getElementTypeOrSelf(query);
  if (type != getElementTypeOrSelf(value))
    type = rewriter.getF32Type();
  if (ShapedType::isDynamic(shapeOf(query).back()) || ShapedType::isDynamic(shapeOf(value).back()))
    return refuse("the head size is dynamic");

  auto order = llvm::to_vector(llvm::seq(std::ssize(shapeOf(key))));
  std::swap(order.end()[-2], order.back());
  TensorBuilder b(op);
  b.setListener(rewriter.getListener());
  // An added minus infinity does all that one filled in does. Any other fill also hides the
  // product.
  bool fillsFinite = scores->fillsAbove(-INFINITY), addsMasks = !scores->fillsAlike();
  SmallVector<Value, 2> masks;
  if (fillsFinite || !addsMasks)
    masks.push_back(buildKept(b, *scores));
  if (Value term = addsMasks ? buildTerm(b, *scores) : nullptr)
    masks.push_back(term);
  FloatAttr maskedScore;
  if (fillsFinite)
    maskedScore = b.getF32FloatAttr(addsMasks ? 0 : scores->masks[0].filledScore());
  bool lacksHeads = batch.empty() || ShapedType::isDynamic(batch.back());
  auto withHeads = [&](Value tensor) {
    if (!lacksHeads || shapeOf(tensor).size() < 2)
      return tensor;
    return reshape(rewriter, tensor, spliced(shapeOf(tensor), shapeOf(tensor).size() - 2, 0, 1));
  };
  std::array operands{withHeads(convert(rewriter, query, type)),
                      withHeads(convert(rewriter, transpose(rewriter, key, order), type)),
                      withHeads(convert(rewriter, value, type))};
  llvm::transform(masks, masks.begin(), withHeads);
  Value attention = SdpaOp::create(rewriter, op.getLoc(), operands[0], operands[1], operands[2],
                                   masks, rewriter.getF32FloatAttr(scores->scale),
                                   /*causal=*/UnitAttr(), maskedScore,
                                   /*group_size=*/IntegerAttr(), /*head_offset=*/IntegerAttr(),
                                   scores->cap != 0 ? b.getF32FloatAttr(scores->cap) : nullptr);
  rewriter.replaceOp(op, convert(rewriter, reshape(rewriter, attention, shapeOf(op)),
                                 getElementTypeOrSelf(op.getType())));
  return success();
}

/// Attention repeats its mask by itself, and copies for each head would keep the heads whole.
LogicalResult unrepeatMask(SdpaOp op, PatternRewriter &rewriter) {
  for (OpOperand &mask : op.getMasksMutable()) {
    if (auto copies = mask.get().getDefiningOp<BroadcastOp>()) {
      rewriter.modifyOpInPlace(op, [&] { mask.set(copies.getInput()); });
      return success();
    }
  }
  return failure();
}

} // namespace

void addAttentionPatterns(RewritePatternSet &patterns) {
  patterns.add(raiseAttention).add(unrepeatMask);
}

} // namespace kerf::raising
