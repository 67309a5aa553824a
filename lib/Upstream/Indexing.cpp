// Reads a tensor at indices. Only a dimension that needs a gather gets one, since a gather keeps
// its dimension whole on every rank.
#include "Translation.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

#include <numeric>

using namespace mlir;

namespace kerf::upstream {
namespace {

bool dependsOn(const Index &index, int64_t loop) {
  return index.values && rankOf(index.values) > 0 && shapeOf(index.values)[loop] != 1;
}

/// A loop that two dimensions depend on, as in a diagonal, must be gathered in both.
void spellOutIndices(TensorBuilder &b, Value source, MutableArrayRef<Index> indices,
                     ArrayRef<Size> loops) {
  SmallVector<Index> given(indices);
  for (auto [index, size] : llvm::zip(indices, shapeOf(source))) {
    if (index.values)
      continue;
    Size count = index.loop < 0 ? 1 : loops[index.loop];
    bool isWhole = count.value && index.first == 0 && index.step == 1;
    bool isSlice = index.step > 0 && (ShapedType::isDynamic(size) ? isWhole : !count.value);
    if (isSlice && (index.loop < 0 || llvm::count_if(
                                          given,
                                          [&](const Index &other) {
                                            return other.values ? dependsOn(other, index.loop)
                                                                : other.loop == index.loop;
                                          }) == 1))
      continue;
    index.values = b.integer(index.first);
    if (index.loop >= 0)
      index.values = b.add(
          b.mul(b.iota(count, index.loop, std::ssize(loops)), b.integer(index.step)), index.values);
  }
}

bool isTable(Value source) {
  auto reshape = source.getDefiningOp<ReshapeOp>();
  Operation *op = (reshape ? reshape.getInput() : source).getDefiningOp();
  return rankOf(source) == 2 && ShapedType::isStaticShape(shapeOf(source)) && hasFloats(source) &&
         (!op || op->getNumOperands() == 0);
}

} // namespace

Value evaluateAffine(TensorBuilder &b, AffineExpr expression,
                     function_ref<Value(AffineExpr)> read) {
  if (auto number = dyn_cast<AffineConstantExpr>(expression))
    return b.integer(number.getValue());
  auto binary = dyn_cast<AffineBinaryOpExpr>(expression);
  if (!binary)
    return read(expression);
  Value x = evaluateAffine(b, binary.getLHS(), read), y = evaluateAffine(b, binary.getRHS(), read);
  switch (binary.getKind()) {
  case AffineExprKind::Add:
    return b.add(x, y);
  case AffineExprKind::Mul:
    return b.mul(x, y);
  case AffineExprKind::Mod:
    return b.map(Function::Rem, {x, y});
  case AffineExprKind::FloorDiv:
    return b.map(Function::FloorDiv, {x, y});
  default:
    return b.map(Function::Neg, b.map(Function::FloorDiv, {b.map(Function::Neg, x), y}));
  }
}

Value readAt(TensorBuilder &b, Value source, ArrayRef<Index> given, ArrayRef<Size> loops) {
  expectFit(std::ssize(given) == rankOf(source));
  SmallVector<Index> indices(given);
  spellOutIndices(b, source, indices, loops);
  // The gathered dimensions go first. `targets` has the loop of each dimension of the result.
  SmallVector<int64_t> places(indices.size(), -1), targets, used(loops.size(), -1);
  int64_t next = 0;
  for (int64_t loop : llvm::seq(std::ssize(loops))) {
    if (llvm::any_of(indices, [&](const Index &index) { return dependsOn(index, loop); })) {
      used[loop] = std::ssize(targets);
      targets.push_back(loop);
    }
  }
  Values lookups;
  for (auto [dim, index] : llvm::enumerate(indices)) {
    if (!index.values)
      continue;
    places[dim] = next++;
    lookups.push_back(rankOf(index.values) == 0 ? index.values
                                                : b.place(index.values, used, std::ssize(targets)));
  }
  for (int64_t dim : llvm::seq(rankOf(source))) {
    const Index &index = indices[dim];
    if (index.values)
      continue;
    if (ShapedType::isStatic(shapeOf(source)[dim]))
      source = b.slice(source, dim, index.first, index.loop < 0 ? 1 : loops[index.loop].fixed,
                       index.step);
    if (shapeOf(source)[dim] == 1)
      continue;
    places[dim] = next++;
    targets.push_back(index.loop);
  }
  source = b.place(source, places, next);
  // Only the rows that are looked up need a conversion.
  auto converted = source.getDefiningOp<MapOp>();
  Value table =
      converted && converted.getFunction() == Function::Convert ? converted.getOperand(0) : source;
  if (lookups.size() == 1 && isTable(table))
    source = b.convert(EmbeddingOp::create(b, table, lookups[0]), getElementTypeOrSelf(source));
  else if (!lookups.empty())
    source = b.gather(source, lookups, 0);
  return b.place(source, targets, std::ssize(loops));
}

Value entryOf(TensorBuilder &b, Value vector, int64_t index) {
  expectFit(rankOf(vector) == 1 && index < shapeOf(vector)[0] &&
            getElementTypeOrSelf(vector).isInteger());
  // From the parts that it was made of, so that it is seen to be a size.
  if (auto list = vector.getDefiningOp<ConcatOp>()) {
    for (Value part : list.getParts()) {
      if (index < shapeOf(part)[0])
        return entryOf(b, part, index);
      index -= shapeOf(part)[0];
    }
  }
  if (DenseIntElementsAttr numbers; matchPattern(vector, m_Constant(&numbers)))
    return b.integer(numbers.getValues<APInt>()[index].getSExtValue());
  Value entry = isa_and_present<BroadcastOp>(vector.getDefiningOp())
                    ? vector.getDefiningOp()->getOperand(0)
                    : b.slice(vector, 0, index, 1);
  entry = b.reshape(entry, {});
  if (auto narrowed = entry.getDefiningOp<MapOp>();
      narrowed && narrowed.getFunction() == Function::Convert &&
      getElementTypeOrSelf(narrowed.getOperand(0)).isInteger(64))
    return narrowed.getOperand(0);
  return b.convert(entry, b.getI64Type());
}

/// A vector of indices is no tensor of Kerf's, so its elements are read one by one.
Value statedSize(Translation &b, Value shape, int64_t dim) {
  auto list = shape.getDefiningOp<tensor::FromElementsOp>();
  if (!list)
    return entryOf(b, b.tensorOf(shape), dim);
  expectFit(dim < std::ssize(list.getElements()));
  return b.convert(b.tensorOf(list.getElements()[dim]), b.getI64Type());
}

Value sliceAlong(TensorBuilder &b, Value x, int64_t dim, Size first, Size count, Size step) {
  if (!first.value && !count.value && !step.value && step.fixed > 0 &&
      ShapedType::isStatic(shapeOf(x)[dim]))
    return b.slice(x, dim, first.fixed, count.fixed, step.fixed);
  return b.gather(x, b.add(b.mul(b.iota(count), b.valueOf(step)), b.valueOf(first)), dim);
}

/// Dynamic shapes meet in one of two dimensions, whose second has the features that both end in.
Value reshapeTo(Translation &b, Value x, ArrayRef<int64_t> to, Value stated) {
  ArrayRef<int64_t> from = shapeOf(x);
  if (ShapedType::isStaticShape(from) && ShapedType::isStaticShape(to))
    return b.reshape(x, to);
  expect(!ShapedType::isStaticShape(from) && !ShapedType::isStaticShape(to) && stated,
         "Kerf cannot follow its shape");
  auto tailOf = [](ArrayRef<int64_t> shape) {
    return shape.take_back(llvm::find(llvm::reverse(shape), ShapedType::kDynamic) - shape.rbegin());
  };
  int64_t common = std::gcd(llvm::product_of(tailOf(from)), llvm::product_of(tailOf(to)));
  expect(common > 0, "it has no elements");
  auto endingInCommon = [&](ArrayRef<int64_t> shape) {
    SmallVector<int64_t> own(shape.drop_back(tailOf(shape).size()));
    own.append({llvm::product_of(tailOf(shape)) / common, common});
    return own;
  };
  x = b.reshape(x, endingInCommon(from));
  x = b.merge(x, {rankOf(x) - 1, 1});
  Values dynamic;
  for (auto [dim, size] : llvm::enumerate(to))
    if (ShapedType::isDynamic(size) && llvm::is_contained(to.take_front(dim), size))
      dynamic.push_back(statedSize(b, stated, static_cast<int64_t>(dim)));
  auto type = RankedTensorType::get(endingInCommon(to), getElementTypeOrSelf(x));
  return b.reshape(UnflattenOp::create(b, type, x, dynamic, 0), to);
}

Value pad(TensorBuilder &b, Value x, Value filler, ArrayRef<int64_t> before,
          ArrayRef<int64_t> after) {
  expectFit(std::ssize(before) == rankOf(x) && std::ssize(after) == rankOf(x));
  for (int64_t dim : llvm::seq(rankOf(x))) {
    expect(llvm::isInt<32>(before[dim]) && llvm::isInt<32>(after[dim]), "its padding is dynamic");
    int64_t first = std::max<int64_t>(-before[dim], 0),
            cut = first + std::max<int64_t>(-after[dim], 0);
    expect(cut == 0 || ShapedType::isStatic(shapeOf(x)[dim]), "it cuts a dynamic dimension");
    Values parts{cut ? b.slice(x, dim, first, shapeOf(x)[dim] - cut) : x};
    auto fill = [&](int64_t count) {
      SmallVector<Size> sizes = b.sizesOf(x);
      sizes[dim] = count;
      return b.broadcast(filler, sizes);
    };
    if (before[dim] > 0)
      parts.insert(parts.begin(), fill(before[dim]));
    if (after[dim] > 0)
      parts.push_back(fill(after[dim]));
    x = b.concat(parts, dim);
  }
  return x;
}

} // namespace kerf::upstream
