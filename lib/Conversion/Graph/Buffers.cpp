#include "Buffers.h"

#include "format/Bundle.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace kerf::graph {
namespace {

/// Narrower rows would be mostly padding.
constexpr int64_t kLeastPadded = 16;

bool isStatic(ArrayRef<Count> shape) { return productOf(shape).number().has_value(); }

} // namespace

Buffers::Buffers(func::FuncOp function, Target target)
    : RuntimeBody(function), shapes(function, table), target(target) {}

void Buffers::commit() {
  func::ReturnOp::create(builder);
  function.removeResAttrsAttr();
  replaceBody();
  table.attachTo(function);
  rt::eraseDeadOps(function);
}

Type Buffers::elementOf(Value value) const {
  Type own = getElementTypeOrSelf(value);
  Builder types(own.getContext());
  return own.isInteger() ? types.getI64Type() : target == Target::Cpu ? types.getF32Type() : own;
}

Tensor Buffers::tensorOf(Value value) {
  if (auto known = tensors.find(value); known != tensors.end())
    return known->second;
  // A weight is loaded in this form only if an op reads it so.
  Result stored = dense(shapes.of(value), elementOf(value), /*atLoad=*/true);
  return stored.in(packs.get(value, cast<RankedTensorType>(stored.type)));
}

bool Buffers::isAtLoad(const Tensor &tensor) {
  auto integer = dyn_cast_if_present<IntegerAttr>(tensor.number);
  return isStatic(tensor.shape) && productOf(tensor.shape) != 0 &&
         (tensor.array ? !isa<rt::BufferType>(tensor.array.getType())
                       : !integer || !integer.getType().isIndex());
}

ArrayAttr Buffers::layoutsOf(ArrayRef<Tensor> all) {
  return builder.getArrayAttr(
      llvm::map_to_vector(all, [&](const Tensor &own) { return own.toLayout(builder, table); }));
}

rt::BufferType Buffers::bufferOf(const Count &rows, int64_t width, Type element) {
  return rt::BufferType::get(builder.getContext(), width, element, /*outputs=*/false,
                             rt::Share::Whole, table.termOf(rows));
}

Result Buffers::dense(ArrayRef<Count> shape, Type element, bool atLoad) {
  Count elements = productOf(shape);
  if (atLoad)
    return {RankedTensorType::get(elements.number().value_or(0), element), Tensor::dense(shape)};
  // Rows of this width have no padding.
  int64_t width = kRowAlignment * 8 / element.getIntOrFloatBitWidth();
  return {bufferOf(table.ceilDiv(elements, width), width, element), Tensor::dense(shape)};
}

Result Buffers::inRows(ArrayRef<Count> shape, Type element) {
  return {bufferOf(productOf(shape.drop_back()), shape.back().number().value_or(0), element),
          Tensor::inRows(shape)};
}

Result Buffers::placeFor(ArrayRef<Count> shape, Type element, ArrayRef<Tensor> operands) {
  bool atLoad = isStatic(shape) && llvm::all_of(operands, isAtLoad);
  if (atLoad || element.isInteger() || shape.empty() ||
      shape.back().number().value_or(0) < kLeastPadded)
    return dense(shape, element, atLoad);
  return inRows(shape, element);
}

Tensor Buffers::assemble(const Result &result, ArrayRef<Tensor> parts, ArrayRef<Tensor> places) {
  SmallVector<Tensor> pairs;
  SmallVector<Value> arrays;
  for (auto [part, place] : llvm::zip_equal(parts, places)) {
    pairs.append({part.repeatedTo(place.shape), place});
    coalesce(MutableArrayRef(pairs).take_back(2), place.rank());
    if (part.array)
      arrays.push_back(part.array);
  }
  return result.in(rt::AssembleOp::create(builderFor(result.type), builder.getLoc(), result.type,
                                          arrays, layoutsOf(pairs)));
}

Tensor Buffers::reshape(const Tensor &tensor, ArrayRef<Count> shape, Type element) {
  if (std::optional<Tensor> view = tensor.reshaped(shape))
    return *view;
  Result result = placeFor(shape, element, tensor);
  if (std::optional<Tensor> place = result.tensor.reshaped(tensor.shape))
    return assemble(result, tensor, *place);
  return assemble(dense(shape, element, !isa<rt::BufferType>(result.type)), tensor,
                  Tensor::dense(tensor.shape));
}

Value Buffers::asDense(const Tensor &tensor, Type element) {
  Result result = dense(tensor.shape, element);
  // A linear may be merged with others, which widens its rows.
  bool isOwn = tensor.hasStridesOf(result.tensor) && tensor.offset == Distance() &&
               tensor.array.getType() == result.type && !tensor.array.getDefiningOp<rt::LinearOp>();
  return isOwn ? tensor.array : copy(tensor, result).array;
}

Value Buffers::viewRows(const Tensor &tensor, Type element) {
  if (tensor.rank() == 0 || !tensor.shape.back().number() || !tensor.array)
    return nullptr;
  Result result = inRows(tensor.shape, element);
  auto wanted = cast<rt::BufferType>(result.type);
  auto own = dyn_cast<rt::BufferType>(tensor.array.getType());
  std::optional<int64_t> column = tensor.offset.columns.number();
  if (!own || own.withWidth(wanted.getWidth()) != wanted || !tensor.hasStridesOf(result.tensor) ||
      tensor.offset.rows != 0 || !column || *column + wanted.getWidth() > own.getWidth())
    return nullptr;
  return own == wanted ? tensor.array : rt::ViewOp::create(builder, wanted, tensor.array, *column);
}

Value Buffers::asRows(const Tensor &tensor, Type element) {
  constexpr size_t kRemembered = 8;
  for (const auto &[source, rows] : lastRows)
    if (source == tensor && cast<rt::BufferType>(rows.getType()).getElementType() == element)
      return rows;
  Value rows = viewRows(tensor, element);
  rows = rows ? rows : copy(tensor, inRows(tensor.shape, element)).array;
  lastRows.insert(lastRows.begin(), {tensor, rows});
  lastRows.resize(std::min(lastRows.size(), kRemembered));
  return rows;
}

Value Buffers::asVector(Value value, Type element) {
  if (!isStatic(shapes.of(value)))
    return nullptr;
  Result result = dense(shapes.of(value), element, /*atLoad=*/true);
  if (isStored(value))
    return packs.get(value, cast<RankedTensorType>(result.type));
  Tensor tensor = tensorOf(value);
  return isAtLoad(tensor) ? copy(tensor, result).array : nullptr;
}

} // namespace kerf::graph
