#include "kerf/Analysis/Constants.h"

#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>

using namespace mlir;

namespace kerf {
namespace {

bool isSmallInteger(double x) { return std::abs(x) < INT32_MAX && x == std::trunc(x); }

std::optional<double> evaluateOnIntegers(Function function, ArrayRef<double> x) {
  if (x.size() != 2 || !llvm::all_of(x, isSmallInteger))
    return std::nullopt;
  auto a = static_cast<int32_t>(x[0]), b = static_cast<int32_t>(x[1]);
  switch (function) {
  case Function::Min:
    return std::min(a, b);
  case Function::Max:
    return std::max(a, b);
  case Function::And:
    return a & b;
  case Function::Or:
    return a | b;
  case Function::Xor:
    return a ^ b;
  case Function::FloorDiv:
  case Function::Rem:
    if (b == 0)
      return std::nullopt;
    return function == Function::Rem ? x[0] - std::floor(x[0] / b) * b : std::floor(x[0] / b);
  default:
    return std::nullopt;
  }
}

/// Of tensors that have one element, or `count` along one dimension.
class IndexEvaluator {
public:
  explicit IndexEvaluator(int64_t count) : count(count) {}

  static constexpr int64_t kLongest = 1024;

  SmallVector<int64_t> run(Value value) {
    constexpr size_t kMostOps = 96;
    auto [place, isNew] = known.try_emplace(value);
    if (!isNew || known.size() > kMostOps)
      return place->second;
    SmallVector<int64_t> own = compute(value);
    return known[value] = own;
  }

private:
  SmallVector<int64_t> compute(Value value) {
    Operation *op = value.getDefiningOp();
    auto real = llvm::filter_to_vector(shapeOf(value), [](int64_t size) { return size != 1; });
    if (!op || !getElementTypeOrSelf(value).isInteger() || real.size() > 1 ||
        (!real.empty() && real[0] != count))
      return {};
    bool isTruth = getElementTypeOrSelf(value).isInteger(1);
    if (std::optional<double> number = getNumber(value))
      return SmallVector<int64_t>(count, static_cast<int64_t>(*number));
    if (isa<ReshapeOp, BroadcastOp>(op))
      return run(op->getOperand(0));
    if (isa<IotaOp>(op) && !real.empty())
      return llvm::to_vector(llvm::seq(count));
    if (DenseIntElementsAttr given; !real.empty() && matchPattern(value, m_Constant(&given)))
      return llvm::map_to_vector(
          given, [&](const APInt &x) { return isTruth ? x.getBoolValue() : x.getSExtValue(); });
    // As a scan reads one layer's number. Only a scalar looks into a vector, so this ends.
    if (auto slice = dyn_cast<SliceOp>(op); slice && count == 1) {
      int64_t size = shapeOf(slice.getInput())[slice.getDim()];
      auto all = size > 1 && size <= kLongest ? IndexEvaluator(size).run(slice.getInput())
                                              : SmallVector<int64_t>();
      return all.empty() ? all : SmallVector<int64_t>{all[slice.getRanges().getRanges()[0].begin]};
    }
    auto map = dyn_cast<MapOp>(op);
    auto operands = llvm::map_to_vector(map ? map.getOperands() : ValueRange(),
                                        [&](Value x) { return run(x); });
    if (!map || llvm::any_of(operands, [](const auto &own) { return own.empty(); }))
      return {};
    SmallVector<int64_t> result;
    for (int64_t index : llvm::seq(count)) {
      auto x = llvm::map_to_vector(
          operands, [&](const auto &own) { return static_cast<double>(own[index]); });
      double number = evaluate(map.getFunction(), x).value_or(NAN);
      if (!isSmallInteger(number) || !llvm::all_of(x, isSmallInteger))
        return {};
      result.push_back(isTruth ? number != 0 : static_cast<int64_t>(number));
    }
    return result;
  }

  int64_t count;
  DenseMap<Value, SmallVector<int64_t>> known;
};

} // namespace

std::optional<double> evaluate(Function function, ArrayRef<double> x) {
  switch (function) {
  case Function::Convert:
    return x[0];
  case Function::Neg:
    return -x[0];
  case Function::Sqrt:
    return std::sqrt(x[0]);
  case Function::Rsqrt:
    return 1 / std::sqrt(x[0]);
  case Function::Add:
    return x[0] + x[1];
  case Function::Sub:
    return x[0] - x[1];
  case Function::Mul:
    return x[0] * x[1];
  case Function::Div:
    return x[0] / x[1];
  case Function::Pow:
    return std::pow(x[0], x[1]);
  case Function::Eq:
    return x[0] == x[1];
  case Function::Ne:
    return x[0] != x[1];
  case Function::Lt:
    return x[0] < x[1];
  case Function::Le:
    return x[0] <= x[1];
  case Function::Select:
    return x[0] != 0 ? x[1] : x[2];
  case Function::Abs:
    return std::abs(x[0]);
  default:
    return evaluateOnIntegers(function, x);
  }
}

SmallVector<int64_t> evaluateIndices(Value vector) {
  int64_t count =
      ShapedType::isStaticShape(shapeOf(vector)) ? llvm::product_of(shapeOf(vector)) : 0;
  return count < 1 || count > IndexEvaluator::kLongest ? SmallVector<int64_t>()
                                                       : IndexEvaluator(count).run(vector);
}

std::optional<int64_t> integerOf(Value scalar) {
  auto numbers = rankOf(scalar) == 0 ? evaluateIndices(scalar) : SmallVector<int64_t>();
  return numbers.empty() ? std::nullopt : std::optional(numbers[0]);
}

} // namespace kerf
