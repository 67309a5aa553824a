// Latent attention: attention whose keys and values are linears of one narrow value. With the
// linears folded into the queries and the result, only that value needs a cache.
#include "Patterns.h"

using namespace mlir;

namespace kerf::raising {
namespace {

/// Some features of each head, where the heads are the result of `linear`.
struct HeadPart {
  LinearOp linear;
  Range features;

  static std::optional<HeadPart> of(Value value) {
    auto split = value.getDefiningOp<SplitOp>();
    auto linear = split ? beforeReshapes(split.getInput()).getDefiningOp<LinearOp>() : nullptr;
    if (!linear || split.getDim() != 2 || linear.getBias() || linear.getTransposed() ||
        !linear.getWeight().getDefiningOp<WeightOp>() ||
        shapeOf(linear).back() != llvm::product_of(shapeOf(split.getInput()).drop_front()))
      return std::nullopt;
    Range range;
    for (Value part : split.getParts().take_front(cast<OpResult>(value).getResultNumber() + 1))
      range = {range.end, range.end + shapeOf(part).back()};
    return HeadPart{linear, range};
  }
};

/// The single head of which every head of `value` is a copy, if any.
Value findCopied(Value value) {
  Value source;
  if (auto broadcast = value.getDefiningOp<BroadcastOp>())
    source = broadcast.getInput();
  for (auto [x, factor] : operandOrders(value, Function::Mul)) {
    auto table = beforeReshapes(factor).getDefiningOp<WeightOp>();
    ElementsAttr ones = table ? table.getValuesAttr() : nullptr;
    if (ones && ones.isSplat() && ones.getSplatValue<float>() == 1)
      source = x;
  }
  return source && source.getType() == resized(value, 1, 1) ? source : nullptr;
}

LogicalResult foldLinears(AttentionOp op, PatternRewriter &rewriter) {
  // Training keeps no cache, and the folded form is more arithmetic.
  if (op->getParentOp()->hasAttr(attr::kTrained))
    return failure();
  if (shapeOf(op).size() != 3 || op.getHeads() != op.getKvHeads() || op.getGroupSize() ||
      op.getHeadOffset() != 0)
    return failure();
  // A key may end in features that all heads share, which carry the rotary encoding.
  Value own = op.getKey(), shared;
  if (auto joined = own.getDefiningOp<ConcatOp>();
      joined && joined.getDim() == 2 && joined.getParts().size() == 2) {
    own = joined.getParts()[0];
    if (shared = findCopied(joined.getParts()[1]); !shared)
      return failure();
  }
  std::optional<HeadPart> keys = HeadPart::of(own), values = HeadPart::of(op.getValue());
  if (!keys || !values || keys->linear != values->linear)
    return failure();
  LinearOp linear = keys->linear;
  int64_t width = shapeOf(linear.getInput()).back(), ownSize = keys->features.size();
  // A fused projection of ordinary attention also gives the queries.
  if (shapeOf(linear).back() != op.getHeads() * (ownSize + values->features.size()))
    return failure();
  if (width >= shapeOf(linear).back())
    return rewriter.notifyMatchFailure(
        op, "not raised to latent attention: the latent is no narrower than the keys and values");

  auto multiply = [&](Value input, const HeadPart &part, bool transposed) -> Value {
    return HeadLinearOp::create(rewriter, linear.getLoc(),
                                resized(input, 2, transposed ? width : part.features.size()), input,
                                linear.getWeight(), part.features.begin, transposed);
  };
  Value query = op.getQuery();
  Value latent = reshape(rewriter, linear.getInput(), {shapeOf(op).front(), 1, width});
  if (shared) {
    std::array<Type, 2> types{resized(query, 2, ownSize),
                              resized(query, 2, shapeOf(shared).back())};
    auto parts = SplitOp::create(rewriter, op.getLoc(), types, query, 2).getParts();
    query = ConcatOp::create(rewriter, op.getLoc(),
                             ValueRange{multiply(parts[0], *keys, true), parts[1]}, 2);
    latent = ConcatOp::create(rewriter, op.getLoc(), ValueRange{latent, shared}, 2);
  } else {
    query = multiply(query, *keys, true);
  }
  SmallVector<Value> operands{query, latent, latent};
  llvm::append_range(operands, op->getOperands().drop_front(3));
  auto folded = AttentionOp::create(rewriter, op.getLoc(), TypeRange(resized(op, 2, width)),
                                    operands, op.getProperties());
  folded.setScale(APFloat(op.getEffectiveScale()));
  rewriter.replaceOp(op, multiply(folded, *values, false));
  return success();
}

} // namespace

void addLatentPatterns(RewritePatternSet &patterns) { patterns.add(foldLinears); }

} // namespace kerf::raising
