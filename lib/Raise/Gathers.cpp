// A gather keeps its dimensions whole on every rank, but writers also use one to slice, to repeat
// and to count through a batch.
#include "Views.h"

#include "kerf/Analysis/Constants.h"

using namespace mlir;

namespace kerf::raising {

std::optional<View> pick(ViewBuilder &b, View view, size_t dim, ArrayRef<int64_t> indices) {
  int64_t size = b.sizeOf(view.dims[dim]).fixed, count = std::ssize(indices);
  if (count == 0 || size < 1 || std::max(size, count) % std::min(size, count) != 0)
    return std::nullopt;
  int64_t copies = count / size, run = size / count;
  for (int64_t at : llvm::seq(count))
    if (indices[at] != (copies ? at / copies : at * run + indices[0]) || indices[at] < 0 ||
        indices[at] >= size)
      return std::nullopt;
  if (copies > 1)
    view.dims[dim].push_back({copies});
  if (copies > 0)
    return view;
  std::optional<Atoms> minor = b.takeMinor(view, dim, run);
  if (!minor || minor->size() != 1 || isRepeated(minor->front()))
    return std::nullopt;
  view.base = b.slice(view.base, minor->front().dim, indices[0], 1);
  return view;
}

std::optional<View> gatherOneByOne(ViewBuilder &b, GatherOp op, const View &input,
                                   ArrayRef<View> all) {
  std::optional<View> view = input;
  size_t count = op.getIndices().size();
  for (auto [number, given] : llvm::enumerate(all)) {
    View indices = given;
    if (!view || indices.dims.size() != count)
      return std::nullopt;
    Atoms own = std::exchange(indices.dims[number], Atoms());
    size_t dim = op.getDim() + number;
    int64_t size = shapeOf(op)[dim];
    if (own.size() != 1 || isRepeated(own[0]) || size < 1 ||
        !llvm::all_of(
            indices.dims, [](const Atoms &atoms) { return llvm::all_of(atoms, isRepeated); }))
      return std::nullopt;
    if (!beforeReshapes(indices.base).getDefiningOp<IotaOp>() ||
        size != shapeOf(op.getInput())[dim])
      view = pick(b, *view, dim, evaluateIndices(indices.base));
  }
  return view;
}

std::optional<View> leaveOutBatch(ViewBuilder &b, GatherOp op, const View &input,
                                  ArrayRef<View> all) {
  int64_t dim = op.getDimAttr().getInt(), count = shapeOf(op.getInput())[dim];
  int64_t rank = rankOf(op) - rankOf(op.getInput()) + std::ssize(op.getIndices());
  ArrayRef<int64_t> shape = shapeOf(op).slice(dim, rank);
  SmallVector<View, 3> indices(all);
  for (View &view : indices)
    view.dims.insert(view.dims.begin(), rank - view.dims.size(), Atoms());
  if (rank == 0 || shape[0] != count || !ShapedType::isStaticShape(shape) ||
      indices[0].dims[0].size() != 1 || isRepeated(indices[0].dims[0][0]) ||
      !llvm::equal(evaluateIndices(indices[0].base), llvm::seq(count)))
    return std::nullopt;
  SmallVector<Value> others;
  for (View &view : llvm::drop_begin(indices)) {
    if (!llvm::all_of(view.dims[0], isRepeated))
      return std::nullopt;
    view.dims.erase(view.dims.begin());
    others.push_back(b.valueOf(view));
  }
  others.back() = b.broadcast(others.back(), llvm::to_vector_of<Size>(shape.drop_front()));
  return b.viewOf(b.gather(b.valueOf(input), others, dim + 1));
}

} // namespace kerf::raising
