#include "IndexVectors.h"

#include "kerf/Analysis/Constants.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

bool keepsIntegers(Value value) {
  return isConversion(value) && !getElementTypeOrSelf(value).isInteger(1) &&
         getElementTypeOrSelf(value.getDefiningOp()->getOperand(0)).isInteger();
}

Course courseOfTable(DenseIntElementsAttr table, int64_t dim) {
  ArrayRef<int64_t> shape = table.getType().getShape();
  int64_t run = llvm::product_of(shape.drop_front(dim + 1));
  auto numbers = table.getValues<APInt>();
  bool repeats = true, counts = true;
  for (int64_t place = 0; place < table.size() && (repeats || counts); ++place) {
    int64_t index = place / run % shape[dim];
    repeats &= numbers[place] == numbers[place - index * run];
    counts &= numbers[place] == static_cast<uint64_t>(index);
  }
  return counts ? Course::Counts : repeats ? Course::Repeats : Course::Unknown;
}

} // namespace

Value beforeRepeats(Value value) {
  while (value.getDefiningOp<BroadcastOp>() || keepsIntegers(value))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

Value componentOf(TensorBuilder &b, Value vectors, int64_t dim, int64_t index) {
  if (keepsIntegers(vectors))
    return componentOf(b, vectors.getDefiningOp()->getOperand(0), dim, index);
  if (auto list = vectors.getDefiningOp<ConcatOp>();
      list && std::cmp_equal(list.getDim(), dim) && ShapedType::isStatic(shapeOf(list)[dim])) {
    int64_t rest = index;
    for (Value part : list.getParts())
      if (int64_t own = std::exchange(rest, rest - shapeOf(part)[dim]); rest < 0)
        return componentOf(b, part, dim, own);
  }
  return b.withoutUnit(b.slice(vectors, dim, index, 1), dim);
}

Value findVectors(Value places, ArrayRef<int64_t> shape) {
  auto strip = [](Value value) {
    for (Value earlier; value != earlier;) {
      earlier = std::exchange(
          value,
          beforeReshapes(keepsIntegers(value) ? value.getDefiningOp()->getOperand(0) : value));
      if (auto sum = value.getDefiningOp<MapOp>(); sum && sum.getFunction() == Function::Add)
        for (size_t side : {0, 1})
          if (uniformNumberIn(sum.getOperand(side)) == 0 &&
              shapeOf(sum.getOperand(1 - side)) == shapeOf(sum))
            value = sum.getOperand(1 - side);
    }
    return value;
  };
  auto sum = strip(places).getDefiningOp<ReduceOp>();
  auto product = sum ? strip(sum.getInput()).getDefiningOp<MapOp>() : nullptr;
  auto endsInVectors = [&](Value value) {
    return shapeOf(value).take_back() == ArrayRef(std::ssize(shape));
  };
  if (!product || product.getFunction() != Function::Mul || sum.getKind() != Reduction::Sum ||
      sum.getDim() + 1 != shapeOf(sum).size() || !endsInVectors(sum.getInput()) ||
      !endsInVectors(product))
    return nullptr;
  Value vectors = strip(product.getOperand(0)), strides = beforeRepeats(product.getOperand(1));
  return shapeOf(product.getOperand(0)) == shapeOf(product) && endsInVectors(vectors) &&
                 endsInVectors(strides) && evaluateIndices(strides) == computeStrides(shape)
             ? vectors
             : nullptr;
}

Course courseOf(Value value, int64_t dim) {
  auto realSizesOf = [](Value own) { return llvm::filter_to_vector(shapeOf(own), isReal); };
  if (realSizesOf(value).size() == 1 &&
      llvm::equal(evaluateIndices(value), llvm::seq(shapeOf(value)[dim])))
    return Course::Counts;
  if (DenseIntElementsAttr table; matchPattern(value, m_Constant(&table)))
    return courseOfTable(table, dim);
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<BroadcastOp, ReshapeOp>(op) && !keepsIntegers(value))
    return Course::Unknown;
  Value input = op->getOperand(0);
  int64_t earlier = dim - rankOf(value) + rankOf(input);
  if (isa<ReshapeOp>(op)) {
    if (realSizesOf(input) != realSizesOf(value))
      return Course::Unknown;
    auto real = llvm::filter_to_vector(llvm::seq(rankOf(input)),
                                       [&](int64_t own) { return isReal(shapeOf(input)[own]); });
    earlier = real[llvm::count_if(shapeOf(value).take_front(dim), isReal)];
  }
  return earlier < 0 || shapeOf(input)[earlier] == 1 ? Course::Repeats : courseOf(input, earlier);
}

} // namespace kerf::upstream
