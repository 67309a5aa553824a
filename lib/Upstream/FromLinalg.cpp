// Any structured op of linalg, from its indexing maps and its body. Each scalar of the body becomes
// a tensor with a dimension for each loop, of size 1 where the scalar does not depend on the loop.
#include "Translation.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/AffineExprVisitor.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

constexpr int kDeepestBody = 512;

/// The body's values within a box of its loops, computed as they are asked for.
class Body {
public:
  Body(Translation &b, linalg::LinalgOp op) : b(b), op(op), firsts(op.getNumLoops(), 0) {
    for (auto [loop, size] : llvm::enumerate(op.getStaticLoopRanges())) {
      Value operand;
      unsigned dim = 0;
      expect(ShapedType::isStatic(size) ||
                 succeeded(op.mapIterationSpaceDimToOperandDim(loop, operand, dim)),
             "no operand has the size of one of its loops");
      loops.push_back(operand ? b.sizeOf(b.tensorOf(operand), dim) : size);
    }
  }

  Value resultOf(OpOperand &init) {
    Value yielded = op.getMatchingYieldValue(&init)->get();
    SmallVector<int64_t> reduced, dims(loops.size(), -1);
    for (auto [dim, expression] : llvm::enumerate(op.getMatchingIndexingMap(&init).getResults())) {
      auto loop = dyn_cast<AffineDimExpr>(expression);
      expect(loop ? dims[loop.getPosition()] < 0 : shapeOf(init.get())[dim] == 1,
             "it writes only some of a result's elements");
      if (loop)
        dims[loop.getPosition()] = static_cast<int64_t>(dim);
    }
    SmallVector<Size> sizes(loops);
    for (int64_t loop : llvm::seq(std::ssize(loops)))
      if (dims[loop] < 0 && std::exchange(sizes[loop], 1).fixed != 1)
        reduced.push_back(loop);
    isReducing = !reduced.empty();
    Value result = isReducing ? reduce(init, yielded, reduced) : valueOf(yielded);
    result = b.broadcast(b.convert(result, elementFor(yielded.getType())), sizes);
    return b.place(result, dims, rankOf(init.get()));
  }

  void require(cf::AssertOp check) {
    Value holds = valueOf(check.getArg());
    holds = b.merge(b.convert(holds, b.getI64Type()), rankOf(holds));
    Value failures = b.reduce(Reduction::Sum, b.sub(b.integer(1), holds), 0);
    RequireOp::create(b, b.reshape(b.isZero(failures), {}), check.getMsgAttr());
  }

private:
  Value reduce(OpOperand &init, Value yielded, ArrayRef<int64_t> dims) {
    Value sofar = op.getMatchingBlockArgument(&init);
    Operation *combiner = yielded.getDefiningOp();
    expect(combiner && combiner->getNumOperands() == 2 &&
               llvm::count(combiner->getOperands(), sofar) == 1,
           "it reduces in another way than by a sum, a maximum, a minimum, any or all");
    Value term = combiner->getOperand(combiner->getOperand(0) == sofar), start = read(init);
    auto alongAll = [&](Value scalar) {
      Value x = b.convert(valueOf(scalar), elementFor(scalar.getType()));
      SmallVector<Size> sizes = rankOf(x) ? b.sizesOf(x) : SmallVector<Size>(loops.size(), 1);
      for (int64_t dim : dims)
        sizes[dim] = loops[dim];
      return b.broadcast(x, sizes);
    };
    // If a factor is a number, or both have the same loops, it is no matmul.
    auto product = isa<arith::AddFOp>(combiner) ? term.getDefiningOp<arith::MulFOp>() : nullptr;
    Value lhs = product ? valueOf(product.getLhs()) : nullptr,
          rhs = product ? valueOf(product.getRhs()) : nullptr;
    if (product && rankOf(lhs) > 0 && rankOf(rhs) > 0 && shapeOf(lhs) != shapeOf(rhs) &&
        llvm::all_of(dims, [&](int64_t dim) { return shapeOf(lhs)[dim] == shapeOf(rhs)[dim]; })) {
      lhs = alongAll(product.getLhs());
      return translateReduction(b, combiner, start, lhs, dims, alongAll(product.getRhs()));
    }
    return translateReduction(b, combiner, start, alongAll(term), dims);
  }

  Value valueOf(Value scalar) {
    if (!op->isAncestor(scalar.getParentBlock()->getParentOp()))
      return b.tensorOf(scalar);
    if (Value found = known.lookup(scalar))
      return found;
    llvm::SaveAndRestore deeper(depth, depth + 1);
    expect(depth < kDeepestBody, "its body is too long");
    Value value = compute(scalar);
    return known[scalar] = value;
  }

  Value compute(Value scalar) {
    if (auto argument = dyn_cast<BlockArgument>(scalar)) {
      OpOperand &operand = *op.getMatchingOpOperand(argument);
      expect(!isReducing || op.isDpsInput(&operand),
             "its reduction reads a result that is still being made");
      return read(operand);
    }
    Operation *inner = scalar.getDefiningOp();
    if (Attribute value = constantIn(scalar))
      return b.constant(value, elementFor(scalar.getType()));
    if (isa<linalg::IndexOp, affine::AffineApplyOp>(inner)) {
      AffineExpr expression = expressionOf(scalar);
      expect(expression != nullptr, "it applies an affine map to more than its loops");
      return evaluate(expression);
    }
    if (isInvariant(scalar))
      return b.tensorOf(scalar);
    if (auto extract = dyn_cast<tensor::ExtractOp>(inner))
      return readElements(extract);
    if (auto choice = dyn_cast<scf::IfOp>(inner))
      return choose(choice, cast<OpResult>(scalar).getResultNumber());
    if (Value value = translateElementwise(b, inner, [&](Value own) { return valueOf(own); }))
      return value;
    fail(ErrorCode::InvalidArgument, "Kerf does not read the '",
         inner->getName().getStringRef().str(), "' in its body");
  }

  /// Whether it comes from outside, or is a size of what does.
  bool isInvariant(Value value) const {
    auto isOutside = [&](Value own) {
      return !op->isAncestor(own.getParentBlock()->getParentOp());
    };
    return isOutside(value) ||
           (isa_and_present<tensor::DimOp, arith::IndexCastOp>(value.getDefiningOp()) &&
            isOutside(value.getDefiningOp()->getOperand(0)));
  }

  /// In terms of the whole loops. Null if it is no such expression.
  AffineExpr expressionOf(Value index, int limit = 8) {
    Operation *inner = index.getDefiningOp();
    if (std::optional<int64_t> number = getConstantIntValue(index);
        number && llvm::isInt<32>(*number))
      return b.getAffineConstantExpr(*number);
    if (auto loop = dyn_cast_if_present<linalg::IndexOp>(inner))
      return b.getAffineDimExpr(loop.getDim());
    if (limit == 0 || !isa_and_present<arith::AddIOp, arith::SubIOp, arith::MulIOp,
                                       arith::IndexCastOp, affine::AffineApplyOp>(inner))
      return nullptr;
    auto x = llvm::map_to_vector(inner->getOperands(),
                                 [&](Value own) { return expressionOf(own, limit - 1); });
    if (llvm::is_contained(x, AffineExpr()) ||
        (isa<arith::MulIOp>(inner) && llvm::none_of(x, llvm::IsaPred<AffineConstantExpr>)))
      return nullptr;
    if (auto apply = dyn_cast<affine::AffineApplyOp>(inner))
      return apply.getMap().getResult(0).replaceDimsAndSymbols(
          ArrayRef(x).take_front(apply.getMap().getNumDims()),
          ArrayRef(x).drop_front(apply.getMap().getNumDims()));
    return isa<arith::AddIOp>(inner)   ? x[0] + x[1]
           : isa<arith::SubIOp>(inner) ? x[0] - x[1]
           : isa<arith::MulIOp>(inner) ? x[0] * x[1]
                                       : x[0];
  }

  Value evaluate(AffineExpr expression) {
    return evaluateAffine(b, expression, [&](AffineExpr leaf) {
      expect(isa<AffineDimExpr>(leaf), "Kerf cannot follow its indices");
      unsigned loop = cast<AffineDimExpr>(leaf).getPosition();
      return b.add(b.iota(loops[loop], loop, std::ssize(loops)), b.integer(firsts[loop]));
    });
  }

  /// The step of each loop, and then the index at the box's first place. Empty unless it is linear.
  SmallVector<int64_t> stepsOf(AffineExpr expression) const {
    SimpleAffineExprFlattener flattener(loops.size(), 0);
    if (!expression || !expression.isPureAffine() || failed(flattener.walkPostOrder(expression)) ||
        flattener.numLocals > 0)
      return {};
    SmallVector<int64_t> steps(ArrayRef(flattener.operandExprStack.back()));
    if (!llvm::all_of(steps, llvm::isInt<32>))
      return {};
    for (auto [step, first, loop] : llvm::zip(steps, firsts, loops)) {
      steps.back() += step * first;
      step = loop.fixed == 1 ? 0 : step;
    }
    return steps;
  }

  /// The loops that have a step, from the largest step down.
  static SmallVector<int64_t> loopsWith(ArrayRef<int64_t> steps) {
    auto found = llvm::filter_to_vector(llvm::seq(std::ssize(steps) - 1),
                                        [&](int64_t loop) { return steps[loop] != 0; });
    llvm::sort(found, [&](int64_t x, int64_t y) { return steps[x] > steps[y]; });
    return found;
  }

  /// Appends the indices for the next dimension of `source`. Where a reshape or a repetition was
  /// fused into the op, this does it to `source` again.
  void addIndices(Value &source, AffineExpr expression, SmallVector<Index> &indices) {
    int64_t dim = std::ssize(indices), size = shapeOf(source)[dim];
    auto reshapeTo = [&](ArrayRef<int64_t> sizes, int64_t count) {
      SmallVector<int64_t> shape(shapeOf(source));
      shape.insert(shape.erase(shape.begin() + dim, shape.begin() + dim + count), sizes.begin(),
                   sizes.end());
      source = b.reshape(source, shape);
    };
    auto quotient = dyn_cast<AffineBinaryOpExpr>(expression);
    auto divisor = quotient ? dyn_cast<AffineConstantExpr>(quotient.getRHS()) : nullptr;
    if (divisor && quotient.getKind() == AffineExprKind::FloorDiv && divisor.getValue() > 0 &&
        llvm::isUInt<24>(divisor.getValue()) && llvm::isUInt<32>(size) &&
        isa<AffineDimExpr>(quotient.getLHS())) {
      source = b.withUnit(source, dim + 1);
      SmallVector<Size> sizes = b.sizesOf(source);
      sizes[dim + 1] = divisor.getValue();
      source = b.broadcast(source, sizes);
      reshapeTo(size * divisor.getValue(), 2);
      expression = quotient.getLHS();
    }
    SmallVector<int64_t> steps = stepsOf(expression), factors;
    SmallVector<int64_t> used = steps.empty() ? SmallVector<int64_t>() : loopsWith(steps);
    if (!steps.empty() && used.size() < 2) {
      indices.push_back(used.empty() ? Index{.first = steps.back()}
                                     : Index{used[0], steps.back(), steps[used[0]]});
      return;
    }
    int64_t covered = !steps.empty() && steps.back() == 0;
    for (int64_t loop : llvm::reverse(used)) {
      covered = steps[loop] == covered && !loops[loop].value ? covered * loops[loop].fixed : 0;
      factors.insert(factors.begin(), loops[loop].fixed);
    }
    if (used.empty() || covered != size) {
      indices.push_back({.values = evaluate(expression)});
      return;
    }
    reshapeTo(factors, 1);
    for (int64_t loop : used)
      indices.push_back({loop});
  }

  Value read(OpOperand &operand) {
    Value source = b.tensorOf(operand.get());
    SmallVector<Index> indices;
    for (AffineExpr expression : op.getMatchingIndexingMap(&operand).getResults())
      addIndices(source, expression, indices);
    return rankOf(source) == 0 ? source : readAt(b, source, indices, loops);
  }

  /// torch-mlir repeats a dynamic size if it turns out to be 1, with `size == 1 ? 0 : index`. That
  /// would hide the dimension's identity, so Kerf requires it to be as long as the loop.
  std::optional<int64_t> passThrough(Value index, Value source, int64_t dim) {
    auto choice = index.getDefiningOp<arith::SelectOp>();
    auto test = choice ? choice.getCondition().getDefiningOp<arith::CmpIOp>() : nullptr;
    auto loop = choice ? choice.getFalseValue().getDefiningOp<linalg::IndexOp>() : nullptr;
    if (!test || !loop || test.getPredicate() != arith::CmpIPredicate::eq ||
        !isOneInteger(test.getRhs()) || !isZeroInteger(choice.getTrueValue()) ||
        !isInvariant(test.getLhs()) || !loops[loop.getDim()].value ||
        ShapedType::isStatic(shapeOf(source)[dim]))
      return std::nullopt;
    for (Value size : {b.sizeOf(source, dim).value, b.tensorOf(test.getLhs())})
      RequireOp::create(b, b.map(Function::Eq, {size, loops[loop.getDim()].value}),
                        "a dynamic size of 1 cannot be repeated");
    return loop.getDim();
  }

  Value readElements(tensor::ExtractOp extract) {
    expect(!op->isAncestor(extract.getTensor().getParentBlock()->getParentOp()),
           "its body makes tensors");
    Value source = b.tensorOf(extract.getTensor());
    SmallVector<Index> indices;
    for (Value index : extract.getIndices()) {
      // Nothing says that a dynamic dimension is as long as the loop.
      AffineExpr expression = expressionOf(index);
      if (expression && ShapedType::isStatic(shapeOf(source)[indices.size()]))
        addIndices(source, expression, indices);
      else if (std::optional<int64_t> loop = passThrough(index, source, std::ssize(indices)))
        indices.push_back({*loop});
      else
        indices.push_back({.values = valueOf(index)});
    }
    return readAt(b, source, indices, loops);
  }

  /// A choice by whether one loop has reached a bound is a concatenation.
  Value choose(scf::IfOp choice, unsigned number) {
    using enum arith::CmpIPredicate;
    auto test = choice.getCondition().getDefiningOp<arith::CmpIOp>();
    SmallVector<int64_t> steps = stepsOf(test ? expressionOf(test.getLhs()) : nullptr);
    std::optional<int64_t> bound = test ? getConstantIntValue(test.getRhs()) : std::nullopt;
    SmallVector<int64_t> used = steps.empty() ? SmallVector<int64_t>() : loopsWith(steps);
    expect(bound && *bound >= 0 && !steps.empty() && steps.back() >= 0 && used.size() < 2 &&
               (used.empty() || (steps[used[0]] == 1 && !loops[used[0]].value)) &&
               llvm::is_contained({ult, slt}, test.getPredicate()),
           "its 'scf.if' is no concatenation");
    int64_t size = used.empty() ? 1 : loops[used[0]].fixed;
    int64_t cut = std::clamp<int64_t>(bound.value_or(0) - steps.back(), 0, size);
    Values parts{choice.thenYield().getOperand(number), choice.elseYield().getOperand(number)};
    if (cut == 0 || cut == size)
      return valueOf(parts[cut == 0]);
    int64_t loop = used[0];
    SmallVector<Size> sizes(loops.size(), 1);
    for (auto [side, part] : llvm::enumerate(parts)) {
      Body narrower(*this);
      narrower.known.clear();
      narrower.firsts[loop] += side ? cut : 0;
      narrower.loops[loop] = side ? size - cut : cut;
      part = b.convert(narrower.valueOf(part), elementFor(part.getType()));
      for (auto [dim, own] : llvm::enumerate(shapeOf(part)))
        sizes[dim] = own == 1 ? sizes[dim] : loops[dim];
    }
    for (auto [side, part] : llvm::enumerate(parts)) {
      sizes[loop] = side ? size - cut : cut;
      part = b.broadcast(part, sizes);
    }
    return b.concat(parts, loop);
  }

  Translation &b;
  linalg::LinalgOp op;
  SmallVector<int64_t> firsts;
  SmallVector<Size> loops;
  DenseMap<Value, Value> known;
  bool isReducing = false;
  int depth = 0;
};

} // namespace

Values translateLinalgOp(Translation &b, Operation *any) {
  if (auto softmax = dyn_cast<linalg::SoftmaxOp>(any))
    return {SoftmaxOp::create(b, b.tensorOf(softmax.getInput()), softmax.getDimension())};
  auto op = dyn_cast<linalg::LinalgOp>(any);
  expect(op && op.hasPureTensorSemantics(), "it is no structured op on tensors");
  Values results = translateLinalgArgmax(b, op);
  if (!results.empty())
    return results;
  for (auto [init, result] : llvm::zip(op.getDpsInitsMutable(), op->getResults()))
    results.push_back(result.use_empty() ? Value() : Body(b, op).resultOf(init));
  for (Operation &inner : *op.getBlock()) {
    if (auto check = dyn_cast<cf::AssertOp>(inner))
      Body(b, op).require(check);
    else
      expect(isMemoryEffectFree(&inner), "its body has side effects");
  }
  return results;
}

} // namespace kerf::upstream
