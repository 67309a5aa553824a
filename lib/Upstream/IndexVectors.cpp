#include "IndexVectors.h"

#include "kerf/Analysis/Constants.h"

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
  int64_t first = table.empty() ? 0 : numbers[0].getSExtValue();
  bool repeats = true, counts = first >= 0;
  for (int64_t place = 0; place < table.size() && (repeats || counts); ++place) {
    int64_t index = place / run % shape[dim];
    repeats &= numbers[place] == numbers[place - index * run];
    counts = counts && numbers[place].getSExtValue() >= index &&
             numbers[place].getSExtValue() - index == first;
  }
  return {repeats, counts ? std::optional(first) : std::nullopt};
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

FlatPlaces FlatPlaces::of(Value places, int64_t elements) {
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
  if (!product || product.getFunction() != Function::Mul || sum.getKind() != Reduction::Sum ||
      sum.getDim() + 1 != shapeOf(sum).size())
    return {};
  Value vectors = strip(product.getOperand(0)), factors = beforeRepeats(product.getOperand(1));
  SmallVector<int64_t> strides = evaluateIndices(factors), shape;
  auto endsInVectors = [&](Value value) {
    return shapeOf(value).take_back() == ArrayRef(std::ssize(strides));
  };
  if (strides.empty() || shapeOf(product.getOperand(0)) != shapeOf(product) ||
      !llvm::all_of(std::array<Value, 4>{sum.getInput(), product, vectors, factors}, endsInVectors))
    return {};
  for (int64_t stride : strides) {
    if (stride < 1 || elements % stride != 0)
      return {};
    shape.push_back(std::exchange(elements, stride) / stride);
  }
  return elements == 1 ? FlatPlaces{vectors, shape} : FlatPlaces();
}

Course courseOf(Value value, int64_t dim) {
  auto realSizesOf = [](Value own) { return llvm::filter_to_vector(shapeOf(own), isReal); };
  if (auto all = realSizesOf(value).size() == 1 ? evaluateIndices(value) : SmallVector<int64_t>();
      !all.empty() && all[0] >= 0 &&
      llvm::equal(all, llvm::seq(all[0], all[0] + shapeOf(value)[dim])))
    return {.first = all[0]};
  if (DenseIntElementsAttr table; matchPattern(value, m_Constant(&table)))
    return courseOfTable(table, dim);
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<BroadcastOp, ReshapeOp>(op) && !keepsIntegers(value))
    return {};
  Value input = op->getOperand(0);
  int64_t earlier = dim - rankOf(value) + rankOf(input);
  if (isa<ReshapeOp>(op)) {
    if (realSizesOf(input) != realSizesOf(value))
      return {};
    auto real = llvm::filter_to_vector(llvm::seq(rankOf(input)),
                                       [&](int64_t own) { return isReal(shapeOf(input)[own]); });
    earlier = real[llvm::count_if(shapeOf(value).take_front(dim), isReal)];
  }
  return earlier < 0 || shapeOf(input)[earlier] == 1 ? Course{.repeats = true}
                                                     : courseOf(input, earlier);
}

void unflattenGathers(func::FuncOp function) {
  constexpr int64_t kMostRank = 6;
  for (GatherOp op : function.getOps<GatherOp>()) {
    if (rankOf(op.getInput()) != 1 || op.getIndices().size() != 1 ||
        shapeOf(op.getInput())[0] < 1 || !op.getType().hasStaticShape())
      continue;
    auto [vectors, shape] = FlatPlaces::of(op.getIndices()[0], shapeOf(op.getInput())[0]);
    if (!vectors || !ShapedType::isStaticShape(shapeOf(vectors)) || hasFloats(vectors) ||
        std::max(rankOf(vectors), std::ssize(shape)) > kMostRank)
      continue;
    TensorBuilder b(op);
    int64_t rank = rankOf(vectors) - 1;
    SmallVector<Value> indices;
    bool startsCounting = false;
    for (int64_t dim : llvm::seq(std::ssize(shape))) {
      Value own = componentOf(b, vectors, rank, dim);
      bool counts = dim < rank && shapeOf(own)[dim] > 1 && courseOf(own, dim).first == 0;
      // A gather would wrap a negative index round. It refuses one that is past the end.
      indices.push_back(
          counts ? b.broadcast(b.iota(shapeOf(own)[dim], dim, rank), b.sizesOf(own))
                 : b.map(Function::Select,
                         {b.map(Function::Lt, {own, b.integer(0)}), b.integer(shape[dim]), own},
                         b.getI64Type()));
      startsCounting |= counts && dim == 0;
    }
    if (startsCounting)
      op.replaceAllUsesWith(
          b.reshape(b.gather(b.reshape(op.getInput(), shape), indices, 0), shapeOf(op)));
  }
}

} // namespace kerf::upstream
