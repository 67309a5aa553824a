// The elementwise ops and reductions of arith, math, StableHLO and CHLO.
#include "Translation.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/StringSwitch.h"

#include <numbers>

using namespace mlir;

namespace kerf::upstream {
namespace {

/// Where the dialects have an op of one name, it has one meaning.
StringRef mnemonicOf(Operation *op) {
  auto [dialect, name] = op->getName().getStringRef().split('.');
  if (dialect == "chlo" && !op->getAttr("broadcast_dimensions"))
    name.consume_front("broadcast_");
  return llvm::is_contained({"arith", "math", "stablehlo", "chlo"}, dialect) ? name : "";
}

std::optional<Function> functionNamed(StringRef name) {
  using enum Function;
  return llvm::StringSwitch<std::optional<Function>>(name)
      .Cases({"convert", "extf", "truncf", "fptosi"}, Convert)
      .Cases({"negate", "negf"}, Neg)
      .Cases({"abs", "absf", "absi"}, Abs)
      .Case("floor", Floor)
      .Cases({"exponential", "exp"}, Exp)
      .Cases({"exponential_minus_one", "expm1"}, Expm1)
      .Case("log", Log)
      .Cases({"log_plus_one", "log1p"}, Log1p)
      .Case("sqrt", Sqrt)
      .Case("rsqrt", Rsqrt)
      .Cases({"sine", "sin"}, Sin)
      .Cases({"cosine", "cos"}, Cos)
      .Case("erf", Erf)
      .Cases({"add", "addf", "addi"}, Add)
      .Cases({"subtract", "subf", "subi"}, Sub)
      .Cases({"multiply", "mulf", "muli"}, Mul)
      .Case("divf", Div)
      .Case("floordivsi", FloorDiv)
      .Cases({"power", "powf", "fpowi"}, Pow)
      .Cases({"minimum", "minimumf", "minsi"}, Min)
      .Cases({"maximum", "maximumf", "maxsi"}, Max)
      .Cases({"and", "andi"}, And)
      .Cases({"or", "ori"}, Or)
      .Cases({"xor", "xori"}, Xor)
      .Case("select", Select)
      .Default(std::nullopt);
}

bool isTruth(Value value) { return getElementTypeOrSelf(value).isInteger(1); }

/// `relation` is eq, ne, lt, le, gt or ge. As in C, only ne holds for a NaN.
Value compare(TensorBuilder &b, StringRef relation, Value x, Value y) {
  if (relation.starts_with("g"))
    std::swap(x, y);
  std::optional<Function> function = llvm::StringSwitch<std::optional<Function>>(relation)
                                         .Case("eq", Function::Eq)
                                         .Case("ne", Function::Ne)
                                         .Cases({"lt", "gt"}, Function::Lt)
                                         .Cases({"le", "ge"}, Function::Le)
                                         .Default(std::nullopt);
  expect(function.has_value(), "Kerf does not know its comparison");
  return b.map(function.value_or(Function::Eq), {x, y});
}

Value compareFloats(TensorBuilder &b, StringRef predicate, Value x, Value y) {
  auto either = [&](Value first, Value second) { return b.map(Function::Or, {first, second}); };
  if (predicate == "uno")
    return either(compare(b, "ne", x, x), compare(b, "ne", y, y));
  if (predicate == "one")
    return either(compare(b, "lt", x, y), compare(b, "gt", x, y));
  if (predicate == "une" || (predicate.starts_with("o") && predicate != "ord"))
    return compare(b, predicate.drop_front(), x, y);
  StringRef opposite = llvm::StringSwitch<StringRef>(predicate)
                           .Case("ord", "uno")
                           .Case("ueq", "one")
                           .Case("ult", "oge")
                           .Case("ule", "ogt")
                           .Case("ugt", "ole")
                           .Case("uge", "olt")
                           .Default("");
  expect(!opposite.empty(), "Kerf does not know its comparison");
  return b.isZero(compareFloats(b, opposite, x, y));
}

Value compareIntegers(TensorBuilder &b, StringRef predicate, Value x, Value y) {
  Value holds = compare(b, predicate.take_back(2), x, y);
  expect(!isTruth(x) || !predicate.starts_with("s"), "it takes i1 to have a sign");
  // Without a sign, the order is the opposite where just one of the two is negative.
  for (Value side : {x, y})
    if (predicate.starts_with("u"))
      holds = b.map(Function::Xor, {holds, compare(b, "lt", side, b.integer(0))});
  return holds;
}

Value withSignOf(TensorBuilder &b, Value magnitude, Value x) {
  return b.select(compare(b, "lt", x, b.integer(0)), b.map(Function::Neg, magnitude), magnitude);
}

/// A zero stays as it is, with its sign.
Value withAnySignOf(TensorBuilder &b, Value magnitude, Value x) {
  return b.select(b.isZero(x), x, withSignOf(b, magnitude, x));
}

/// To the nearest whole number. A half goes to the even one, or else away from zero.
Value rounded(TensorBuilder &b, Value x, bool tiesToEven) {
  Value size = b.map(Function::Abs, x), below = b.map(Function::Floor, size);
  Value rest = b.sub(size, below), goesUp = compare(b, "ge", rest, b.real(0.5));
  if (tiesToEven)
    goesUp = b.select(b.isZero(b.map(Function::Rem, {below, b.real(2)})),
                      compare(b, "gt", rest, b.real(0.5)), goesUp);
  return withAnySignOf(b, b.select(goesUp, b.add(below, b.real(1)), below), x);
}

/// Of one operand.
Value spellOut(TensorBuilder &b, StringRef name, Value x, Type element) {
  using enum Function;
  bool isReal = isa<FloatType>(element);
  if ((name == "tanh" || name == "logistic") && isReal)
    return ActivationOp::create(b, name == "tanh" ? Activation::Tanh : Activation::Sigmoid,
                                b.convert(x, element));
  if (name == "extsi" || name == "sitofp" || name == "index_cast")
    return isTruth(x) ? b.map(Neg, x, element) : b.convert(x, element);
  if ((name == "extui" || name == "uitofp" || name == "index_castui") && isTruth(x))
    return b.convert(x, element);
  if (name == "trunci")
    return element.isInteger(1) ? b.map(And, {x, b.integer(1)}, element) : b.convert(x, element);
  if (name == "not")
    return isTruth(x) ? b.isZero(x) : b.map(Xor, {x, b.integer(-1)}, element);
  if (name == "ceil")
    return b.map(Neg, b.map(Floor, b.map(Neg, x)));
  if (isReal && (name == "roundeven" || name == "round_nearest_even"))
    return rounded(b, x, /*tiesToEven=*/true);
  if (isReal && (name == "round" || name == "round_nearest_afz"))
    return rounded(b, x, /*tiesToEven=*/false);
  if (isReal && name == "trunc")
    return withAnySignOf(b, b.map(Floor, b.map(Abs, x)), x);
  if (name == "square")
    return b.mul(x, x);
  if (name == "erfc")
    return b.sub(b.real(1), b.map(Erf, x));
  if (name == "exp2")
    return b.map(Pow, {b.real(2), x}, element);
  if (name == "log2")
    return b.div(b.map(Log, x), b.real(std::numbers::ln2));
  if (name == "is_finite" || name == "isfinite")
    return compare(b, "lt", b.map(Abs, x), b.real(INFINITY));
  if (name == "sign")
    return b.select(compare(b, "gt", x, b.integer(0)), b.integer(1),
                    b.select(compare(b, "lt", x, b.integer(0)), b.integer(-1), x));
  return nullptr;
}

/// Of two.
Value spellOut(TensorBuilder &b, Operation *op, Value x, Value y, Type element) {
  using enum Function;
  StringRef name = mnemonicOf(op);
  if (auto floats = dyn_cast<arith::CmpFOp>(op))
    return compareFloats(b, stringifyEnum(floats.getPredicate()), x, y);
  if (auto integers = dyn_cast<arith::CmpIOp>(op))
    return compareIntegers(b, stringifyEnum(integers.getPredicate()), x, y);
  if (name == "compare") {
    expect(!StringRef(textOf(op->getAttr("compare_type"))).contains("TOTALORDER"),
           "it orders NaNs too");
    return compare(b, directionOf(op), x, y);
  }
  if (name == "divide" && isa<FloatType>(element))
    return b.map(Div, {x, y}, element);
  // These round towards 0.
  auto ofMagnitudes = [&](Function function) {
    return withSignOf(b, b.map(function, {b.map(Abs, x), b.map(Abs, y)}, element), x);
  };
  if (name == "divide" || name == "divsi")
    return withSignOf(b, ofMagnitudes(FloorDiv), y);
  if (name == "remainder" || name == "remsi" || name == "remf")
    return ofMagnitudes(Rem);
  if (name == "shrsi")
    return b.map(FloorDiv, {x, b.map(Pow, {b.integer(2), y})}, element);
  // The reciprocal shows the sign of a zero.
  if (name == "copysign")
    return withSignOf(b, b.map(Abs, x), b.add(y, b.div(b.real(1), y)));
  // No index or size is large enough to have the sign's bit.
  if (op->getResult(0).getType().isIndex() && (name == "divui" || name == "remui"))
    return b.map(name == "divui" ? FloorDiv : Rem, {x, y}, element);
  if (op->getResult(0).getType().isIndex() && (name == "maxui" || name == "minui"))
    return b.map(name == "maxui" ? Max : Min, {x, y}, element);
  if (name == "maxnumf" || name == "minnumf") {
    auto unlessNan = [&](Value own, Value other) {
      return b.select(compare(b, "ne", own, own), other, own);
    };
    return b.map(name == "maxnumf" ? Max : Min, {unlessNan(x, y), unlessNan(y, x)}, element);
  }
  return nullptr;
}

} // namespace

Value translateElementwise(Translation &b, Operation *op, function_ref<Value(Value)> read) {
  StringRef name = mnemonicOf(op);
  if (name.empty() || op->getNumResults() != 1 || op->getNumRegions() > 0 ||
      op->getNumOperands() == 0)
    return nullptr;
  Type element = elementFor(op->getResult(0).getType());
  std::optional<Function> function = functionNamed(name);
  expect(!element.isInteger(1) ||
             !llvm::is_contained({"addi", "subi", "minsi", "maxsi", "fptosi"}, name),
         "it takes i1 to be a number");
  Values x = llvm::map_to_vector<2>(op->getOperands(), read);
  if (function) {
    expectFit(x.size() == (function == Function::Select ? 3 : function >= Function::Add ? 2 : 1));
    return b.map(*function, x, element);
  }
  Value result;
  if (x.size() == 1)
    result = spellOut(b, name, x[0], element);
  else if (x.size() == 2)
    result = spellOut(b, op, x[0], x[1], element);
  else if (x.size() == 3 && name == "fma")
    result = b.add(b.mul(x[0], x[1]), x[2]);
  else if (x.size() == 3 && (name == "clamp" || name == "clampf"))
    result = name == "clamp" ? b.clamp(x[1], x[0], x[2]) : b.clamp(x[0], x[1], x[2]);
  return result ? b.convert(result, element) : nullptr;
}

Value translateReduction(Translation &b, Operation *combiner, Value init, Value x,
                         ArrayRef<int64_t> dims, Value factor) {
  using enum Function;
  Type element = elementFor(combiner->getResult(0).getType());
  StringRef name = mnemonicOf(combiner);
  Function function = functionNamed(name).value_or(Convert);
  if (name == "maxnumf" || name == "minnumf") {
    function = name == "maxnumf" ? Max : Min;
    x = b.select(compare(b, "ne", x, x), b.real(function == Max ? -INFINITY : INFINITY), x);
  } else if (element.isInteger(1)) {
    function = function == Or ? Max : function == And ? Min : Convert;
  }
  expect(function == Add || function == Max || function == Min,
         "it reduces in another way than by a sum, a maximum, a minimum, any or all");
  if (factor)
    x = b.contract(b.convert(x, element), b.convert(factor, element), dims);
  for (int64_t dim : llvm::reverse(dims))
    x = b.reduce(function == Add   ? Reduction::Sum
                 : function == Max ? Reduction::Max
                                   : Reduction::Min,
                 x, dim);
  return b.map(function, {x, init}, element);
}

} // namespace kerf::upstream
