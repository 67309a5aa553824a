#include "Formula.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

static_assert(static_cast<int>(MapFunction::Select) == getMaxEnumValForFunction() &&
              static_cast<int>(MapFunction::Sigmoid) - static_cast<int>(MapFunction::Silu) ==
                  static_cast<int>(Activation::Sigmoid) - static_cast<int>(Activation::Silu));

template <typename T>
int placeIn(SmallVectorImpl<T> &list, const T &entry) {
  auto place = llvm::find(list, entry) - list.begin();
  if (place == std::ssize(list))
    list.push_back(entry);
  return static_cast<int>(place);
}

std::optional<double> exponentOf(MapOp op) {
  auto constant =
      op.getFunction() == Function::Pow ? op.getOperand(1).getDefiningOp<ConstantOp>() : nullptr;
  if (!constant)
    return std::nullopt;
  auto real = dyn_cast<FloatAttr>(numberOf(constant));
  return real ? real.getValueAsDouble()
              : static_cast<double>(cast<IntegerAttr>(numberOf(constant)).getInt());
}

Formula::Term applyMap(Formula &formula, MapOp op, ArrayRef<Formula::Term> terms) {
  std::optional<double> exponent = formula.isIntegral ? std::nullopt : exponentOf(op);
  if (exponent == 2 || exponent == 3) {
    Formula::Term square = formula.apply(MapFunction::Mul, {terms[0], terms[0]});
    return exponent == 3 ? formula.apply(MapFunction::Mul, {square, terms[0]}) : square;
  }
  return exponent == -0.5 ? formula.apply(MapFunction::Rsqrt, terms[0])
                          : formula.apply(static_cast<MapFunction>(op.getFunction()), terms);
}

} // namespace

Attribute numberOf(ConstantOp op) {
  auto value = cast<DenseElementsAttr>(op.getValue());
  if (!value.getElementType().isInteger(1))
    return value.getSplatValue<Attribute>();
  return Builder(op).getI64IntegerAttr(value.getSplatValue<bool>());
}

Formula::Term applyOp(Formula &formula, Operation *any, ArrayRef<Formula::Term> terms) {
  return TypeSwitch<Operation *, Formula::Term>(any)
      .Case([&](ConstantOp op) { return formula.number(numberOf(op)); })
      .Case([&](MapOp op) { return applyMap(formula, op, terms); })
      .Case([&](AddOp) { return formula.apply(MapFunction::Add, terms); })
      .Case([&](MulOp) { return formula.apply(MapFunction::Mul, terms); })
      .Case([&](ScaleOp op) {
        return formula.apply(MapFunction::Mul, {terms[0], formula.number(op.getFactorAttr())});
      })
      .Case([&](ActivationOp op) {
        int distance = static_cast<int>(op.getFunction()) - static_cast<int>(Activation::Silu);
        return formula.apply(
            static_cast<MapFunction>(static_cast<int>(MapFunction::Silu) + distance), terms);
      })
      .Default([&](Operation *) { return terms.front(); });
}

Layout Layout::dense(ArrayRef<int64_t> shape) { return {0, computeSuffixProduct(shape)}; }

Layout Layout::repeated(ArrayRef<int64_t> own, size_t rank) {
  Layout layout = dense(own);
  for (auto [size, stride] : llvm::zip(own, layout.strides))
    stride = size == 1 ? 0 : stride;
  layout.strides.insert(layout.strides.begin(), rank - own.size(), 0);
  return layout;
}

Attribute Layout::toAttribute(Builder &builder, ArrayRef<int64_t> shape) const {
  SmallVector<int64_t> numbers{offset};
  for (auto [size, stride] : llvm::zip_equal(shape, strides))
    numbers.append({size, stride});
  return builder.getDenseI64ArrayAttr(numbers);
}

Formula::Term Formula::read(Value array, const Layout &layout) {
  Input input{array, {layout.offset}};
  for (auto [size, stride] : llvm::zip_equal(shape, layout.strides))
    if (size != 1)
      input.layout.strides.push_back(stride);
  return result = placeIn(inputs, input);
}

Formula::Term Formula::number(Attribute value) {
  return result = placeIn(inputs, {.given = value});
}

Formula::Term Formula::readAs(Value array, Attribute layout) {
  return result = placeIn(inputs, {.array = array, .given = layout});
}

Formula::Term Formula::apply(MapFunction function, ArrayRef<Term> operands) {
  return result = ~placeIn(steps, {function, llvm::to_vector<3>(operands)});
}

Formula::Term Formula::include(const Formula &other) {
  SmallVector<Term> ofInputs, ofSteps;
  auto translate = [&](Term term) { return term < 0 ? ofSteps[~term] : ofInputs[term]; };
  for (const Input &input : other.inputs)
    ofInputs.push_back(placeIn(inputs, input));
  for (const auto &[function, operands] : other.steps)
    ofSteps.push_back(apply(function, llvm::map_to_vector(operands, translate)));
  return result = translate(other.result);
}

bool Formula::fits() const {
  return std::ssize(inputs) < kMaxFormulaInputs && std::ssize(steps) < kMaxFormulaSteps;
}

Value Formula::emit(OpBuilder &builder, Location location, Type type) const {
  auto sizes = llvm::filter_to_vector(shape, [](int64_t size) { return size != 1; });
  auto arrays =
      llvm::filter_to_vector(inputs, [](const Input &input) { return input.array != nullptr; });
  // Two dimensions that every input runs through as one become one, which makes the rows longer.
  for (int64_t dim = std::ssize(sizes) - 1; dim > 0; --dim) {
    if (!llvm::all_of(arrays, [&](const Input &input) {
          return input.layout.strides[dim - 1] == input.layout.strides[dim] * sizes[dim];
        }))
      continue;
    sizes[dim] *= sizes[dim - 1];
    sizes.erase(sizes.begin() + dim - 1);
    for (Input &input : arrays)
      input.layout.strides.erase(input.layout.strides.begin() + dim - 1);
  }
  SmallVector<Attribute> layouts;
  for (const Input *next = arrays.begin(); const Input &input : inputs)
    layouts.push_back(input.array ? next++->layout.toAttribute(builder, sizes) : input.given);
  layouts.push_back(Layout::dense(sizes).toAttribute(builder, sizes));
  return create(builder, location, type, layouts);
}

Value Formula::emitAs(OpBuilder &builder, Location location, Type type,
                      Attribute resultLayout) const {
  auto layouts = llvm::map_to_vector(inputs, [](const Input &input) { return input.given; });
  layouts.push_back(resultLayout);
  return create(builder, location, type, layouts);
}

Value Formula::create(OpBuilder &builder, Location location, Type type,
                      ArrayRef<Attribute> layouts) const {
  SmallVector<Value> arrays;
  for (const Input &input : inputs)
    if (input.array)
      arrays.push_back(input.array);
  SmallVector<Step, 4> all(steps);
  if (result != -std::ssize(steps) || steps.empty())
    all.push_back({MapFunction::Convert, {result}});
  SmallVector<int8_t> numbers;
  for (auto &[function, operands] : all) {
    numbers.push_back(static_cast<int8_t>(function));
    operands.resize(3, Term{operands.front()});
    for (Term term : operands)
      numbers.push_back(static_cast<int8_t>(term < 0 ? std::ssize(inputs) + ~term : term));
  }
  return rt::FormulaOp::create(builder, location, type, arrays, builder.getArrayAttr(layouts),
                               numbers, isIntegral);
}

} // namespace kerf
