#include "Elementwise.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace kerf::graph {
namespace {

bool isOfIntegers(Value value) { return getElementTypeOrSelf(value).isInteger(); }

bool isIntegral(Operation *op) {
  return isOfIntegers(op->getResult(0)) && llvm::all_of(op->getOperands(), isOfIntegers);
}

bool compares(Operation *op) {
  auto map = dyn_cast<MapOp>(op);
  return map && map.getFunction() >= Function::Eq && map.getFunction() <= Function::Le;
}

/// Whether it may give other numbers than 0 and 1, though its result has the type i1.
bool needsComparison(Operation *op) {
  auto isTruth = [](Value value) { return getElementTypeOrSelf(value).isInteger(1); };
  auto map = dyn_cast<MapOp>(op);
  return isTruth(op->getResult(0)) && !compares(op) &&
         (map.getFunction() < Function::And || !llvm::all_of(op->getOperands(), isTruth));
}

/// Add or Mul, if it is one of those.
std::optional<Function> combinationOf(Operation *op) {
  auto map = dyn_cast<MapOp>(op);
  if (isa<AddOp>(op) || (map && map.getFunction() == Function::Add))
    return Function::Add;
  if (isa<MulOp>(op) || (map && map.getFunction() == Function::Mul))
    return Function::Mul;
  return std::nullopt;
}

bool hasTunedKernel(Operation *op) { return isa<ActivationOp, ScaleOp>(op) || combinationOf(op); }

} // namespace

bool ElementwiseOps::takes(Operation *op) {
  return isa<ActivationOp, AddOp, MapOp, MulOp, ScaleOp>(op);
}

bool ElementwiseOps::canJoinItsReader(Operation *op) const {
  Value result = op->getResult(0);
  Operation *reader = result.hasOneUse() ? *result.user_begin() : nullptr;
  return reader && takes(reader) && !isIntegral(op) && !isIntegral(reader) &&
         (!isOfIntegers(result) || compares(op)) &&
         all.shapes.of(result) == all.shapes.of(reader->getResult(0));
}

void ElementwiseOps::lower(Operation *op) {
  Value result = op->getResult(0);
  auto map = dyn_cast<MapOp>(op);
  auto isPending = [&](Value operand) { return pending.contains(operand); };
  if (map && map.getFunction() == Function::Convert && !needsComparison(op) &&
      !isPending(op->getOperand(0)) && all.elementOf(op->getOperand(0)) == all.elementOf(result)) {
    Tensor same = all.tensorOf(op->getOperand(0));
    all.tensors[result] = same;
    return;
  }
  // An op may take two steps, and the last one a comparison with 0.
  Cost cost{0, 2};
  for (Value operand : op->getOperands()) {
    Cost own = pending.lookup_or(operand, Cost{1, 0});
    cost = {cost.inputs + own.inputs, cost.steps + own.steps};
  }
  cost.inputs += isa<ScaleOp>(op);
  if (cost.inputs >= kMaxFormulaInputs || cost.steps >= kMaxFormulaSteps) {
    for (Value operand : llvm::make_filter_range(op->getOperands(), isPending))
      emit(operand.getDefiningOp());
    cost = {3, 2};
  }
  bool continues = llvm::any_of(op->getOperands(), isPending);
  bool atLoad = !continues && llvm::all_of(op->getOperands(), [&](Value operand) {
    return isStored(operand) || Buffers::isAtLoad(all.tensorOf(operand));
  });
  bool joins = !atLoad && canJoinItsReader(op);
  // Later passes fuse tuned kernels with each other, with norms and with all-reduces.
  if (!atLoad && !continues && (!joins || hasTunedKernel(*result.user_begin())) && lowerTuned(op))
    return;
  if (joins)
    pending[result] = cost;
  else
    emit(op);
}

bool ElementwiseOps::lowerTuned(Operation *op) {
  Value result = op->getResult(0);
  Type element = all.elementOf(result);
  const Counts &shape = all.shapes.of(result);
  if (!hasTunedKernel(op) || element.isInteger())
    return false;
  SmallVector<Value, 2> operands;
  for (Value operand : op->getOperands()) {
    const Counts &own = all.shapes.of(operand);
    bool isVector = !operands.empty() && !own.empty() && own.back() == shape.back() &&
                    productOf(own) == own.back() && isStored(operand);
    operands.push_back(isVector       ? all.asVector(operand, element)
                       : own == shape ? all.viewRows(all.tensorOf(operand), element)
                                      : nullptr);
    if (!operands.back())
      return false;
  }
  Result out = all.inRows(shape, element);
  auto kernel = rt::ElementwiseOp::create(all.builder, TypeRange(out.type), operands,
                                          ArrayRef<NamedAttribute>());
  kernel.setMultiply(combinationOf(op) == Function::Mul);
  if (auto activation = dyn_cast<ActivationOp>(op))
    kernel.setFunction(activation.getFunction());
  if (auto scale = dyn_cast<ScaleOp>(op))
    kernel.setScale(scale.getFactor());
  all.tensors[result] = out.in(kernel);
  return true;
}

Tensor ElementwiseOps::emit(ArrayRef<Tensor> operands, ArrayRef<Count> shape, Type element,
                            bool integral, Steps steps) {
  Result out = all.placeFor(shape, element, operands);
  auto tensors =
      llvm::map_to_vector(operands, [&](const Tensor &own) { return own.repeatedTo(shape); });
  tensors.push_back(out.tensor);
  coalesce(tensors, shape.size());
  ArrayRef<Attribute> layouts = all.layoutsOf(tensors).getValue();
  Formula formula({});
  formula.isIntegral = integral;
  SmallVector<Formula::Term> terms;
  for (auto [operand, layout] : llvm::zip(operands, layouts))
    terms.push_back(formula.readAs(operand.array, layout));
  steps(formula, terms);
  return out.in(
      formula.emitAs(all.builderFor(out.type), all.builder.getLoc(), out.type, layouts.back()));
}

Tensor ElementwiseOps::apply(MapFunction function, ArrayRef<Tensor> operands, ArrayRef<Count> shape,
                             Type element) {
  return emit(operands, shape, element, element.isInteger(),
              [&](Formula &formula, auto terms) { formula.apply(function, terms); });
}

void ElementwiseOps::emit(Operation *last) {
  Value result = last->getResult(0);
  pending.erase(result);
  SmallVector<Operation *> chain{last};
  llvm::SetVector<Value> inputs;
  for (size_t next = 0; next < chain.size(); ++next) {
    for (Value operand : chain[next]->getOperands()) {
      if (pending.erase(operand))
        chain.push_back(operand.getDefiningOp());
      else
        inputs.insert(operand);
    }
  }
  auto operands = llvm::map_to_vector(inputs, [&](Value input) { return all.tensorOf(input); });
  const Counts &shape = all.shapes.of(result);
  Tensor zero{.number = all.builder.getI64IntegerAttr(0)};
  bool integral = isIntegral(last), checks = needsComparison(last);
  Tensor made =
      emit(operands, shape, all.elementOf(result), integral,
           [&](Formula &formula, ArrayRef<Formula::Term> given) {
             DenseMap<Value, Formula::Term> terms;
             for (auto [input, term] : llvm::zip(inputs, given))
               terms[input] = term;
             for (Operation *op : llvm::reverse(chain)) {
               auto own = llvm::map_to_vector(op->getOperands(),
                                              [&](Value operand) { return terms[operand]; });
               terms[op->getResult(0)] = applyOp(formula, op, own);
             }
             if (checks && !integral)
               formula.apply(MapFunction::Ne, {terms[result], formula.number(zero.number)});
           });
  // A formula of integers has one step.
  all.tensors[result] = checks && integral
                            ? apply(MapFunction::Ne, {made, zero}, shape, all.elementOf(result))
                            : made;
}

} // namespace kerf::graph
