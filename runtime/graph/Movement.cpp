// The ops that make, move and exchange elements.
#include "graph/Call.h"

#include <numeric>
#include <utility>

namespace kerf::runtime {
namespace {

/// `shape`, with the call's inputs from `next` on for its dynamic sizes.
Shape withSizes(const Call &call, Shape shape, size_t next) {
  for (int64_t &size : shape)
    size = size < 0 ? call.scalar(next++) : size;
  return shape;
}

Tensor weight(const Call &call) { return call.node.weight; }

/// The integer or the real.
Tensor constant(const Call &call) {
  return isFloat(call.node.type) ? Tensor::ofReal(call.real(0))
                                 : Tensor::ofInteger(call.integer(0));
}

/// Integers: dim.
Tensor dim(const Call &call) { return Tensor::ofInteger(call.input(0).size(call.integer(0))); }

Tensor iota(const Call &call) {
  Tensor out = call.space.createDense(ScalarType::I64, withSizes(call, call.node.shape, 0));
  std::vector<int64_t> numbers(out.count());
  std::iota(numbers.begin(), numbers.end(), 0);
  call.space.device.upload(out.data, numbers.data(), out.count() * sizeOf(out.type));
  return out;
}

/// Text: the message.
Tensor require(const Call &call) {
  if (call.scalar(0) == 0)
    throw InputRefused(call.node.text);
  return call.input(0);
}

/// Integers: the input's shape, with -1 for a dynamic size.
Tensor reshape(const Call &call) {
  Shape shape = call.node.shape;
  auto next = shape.begin();
  for (int64_t dim = 0; dim < call.input(0).dims(); ++dim) {
    if (call.integer(dim) >= 0)
      continue;
    next = std::find(next, shape.end(), -1);
    expectIntact(next != shape.end());
    *next = call.input(0).shape[dim];
  }
  return call.space.reshape(call.input(0), shape);
}

/// Integers: dim.
Tensor flatten(const Call &call) {
  Shape shape = call.input(0).shape;
  auto extra = std::ssize(shape) - std::ssize(call.node.shape);
  auto first = shape.begin() + call.input(0).index(call.integer(0));
  expectIntact(extra > 0 && extra < shape.end() - first);
  *first = countElements({first, first + extra + 1});
  shape.erase(first + 1, first + extra + 1);
  return call.space.reshape(call.input(0), shape);
}

/// Integers: dim.
Tensor unflatten(const Call &call) {
  Shape shape = call.input(0).shape;
  auto dim = static_cast<int64_t>(call.input(0).index(call.integer(0)));
  auto extra = std::ssize(call.node.shape) - std::ssize(shape);
  expectIntact(extra > 0);
  Shape factors(call.node.shape.begin() + dim, call.node.shape.begin() + dim + extra + 1);
  size_t open = std::ranges::find(factors, -1) - factors.begin();
  expectIntact(open < factors.size());
  factors[open] = 1;
  factors = withSizes(call, factors, 1);
  factors[open] = shape[dim] / std::max<int64_t>(countElements(factors), 1);
  shape.insert(shape.erase(shape.begin() + dim), factors.begin(), factors.end());
  return call.space.reshape(call.input(0), shape);
}

/// Integers: the permutation.
Tensor transpose(const Call &call) { return call.input(0).transposed(call.node.integers); }

/// Integers: the input's shape, with -1 for a dynamic size.
Tensor broadcast(const Call &call) {
  const Tensor &in = call.input(0);
  Shape shape = call.node.shape;
  expectIntact(in.shape.size() <= shape.size());
  for (int64_t dim = 0; dim < in.dims(); ++dim)
    if (call.integer(dim) < 0)
      shape.end()[dim - in.dims()] = in.shape[dim];
  return in.repeatedTo(withSizes(call, shape, 1));
}

Tensor join(const Call &call, const std::vector<Tensor> &parts, int64_t dim) {
  Shape shape = parts.front().shape;
  int64_t &total = shape[parts.front().index(dim)] = 0;
  for (const Tensor &part : parts)
    total += part.size(dim);
  Tensor out = call.create(shape);
  int64_t end = 0;
  for (const Tensor &part : parts) {
    Tensor target = out.narrowed(dim, end, end + part.size(dim));
    if (target.shape != part.shape)
      fail(ErrorCode::InvalidArgument, "the shapes ", formatShape(parts.front().shape), " and ",
           formatShape(part.shape), " cannot be joined");
    call.space.copy(part, target);
    end += part.size(dim);
  }
  return out;
}

/// Integers: dim, then each range's begin and end. A split is a slice for each part.
Tensor slice(const Call &call) {
  std::vector<Tensor> parts;
  for (size_t at = 1; at < call.node.integers.size(); at += 2)
    parts.push_back(
        call.input(0).narrowed(call.integer(0), call.integer(at), call.integer(at + 1)));
  if (parts.empty())
    return call.input(0).narrowed(call.integer(0), 0, 0);
  return parts.size() == 1 ? parts.front() : join(call, parts, call.integer(0));
}

/// Integers: dim.
Tensor concat(const Call &call) {
  expectIntact(!call.inputs.empty());
  return join(call, call.inputs, call.integer(0));
}

Tensor runGather(const Call &call, Gather kernel, Tensor in, size_t dim,
                 std::span<const Tensor> indices) {
  expectIntact(indices.size() <= std::size(kernel.indices));
  Shape common;
  for (const Tensor &index : indices) {
    expectIntact(!isFloat(index.type));
    common = commonShape(common, index.shape);
    kernel.indices[kernel.count++] = {{}, in.size(dim), in.strides[in.index(dim)]};
    in = in.without(dim);
  }
  size_t after = in.shape.size() - dim;
  Shape shape = in.shape;
  shape.insert(shape.begin() + dim, common.begin(), common.end());
  while (in.shape.size() < shape.size())
    in = in.withUnit(dim);
  for (int32_t number = 0; number < kernel.count; ++number) {
    Tensor index = indices[number];
    for (size_t left = after; left > 0; --left)
      index = index.withUnit(index.dims());
    kernel.indices[number].values = index.repeatedTo(shape).strided();
  }
  Tensor out = call.create(shape);
  expectIntact(isFloat(in.type) == isFloat(out.type));
  kernel.extents = extentsOf(shape);
  kernel.in = in.repeatedTo(shape).strided();
  kernel.out = out.strided();
  kernel.fault = call.fault;
  if (out.count() > 0)
    call.space.device.launch(kernel);
  return out;
}

/// Integers: dim.
Tensor gather(const Call &call) {
  const Tensor &in = call.input(0);
  return runGather(call, {}, in, in.index(call.integer(0)), std::span(call.inputs).subspan(1));
}

/// Inputs: the ids, then the table unless it is the matrix. Integers: the first row, and the number
/// of valid ids, or -1 if any may occur.
Tensor embedding(const Call &call) {
  HostTensor ids = call.space.download(call.input(0));
  expectIntact(ids.type == ScalarType::I64);
  std::vector<int32_t> rows;
  int64_t first = call.integer(0), valid = call.integer(1);
  for (int64_t id :
       std::span(reinterpret_cast<int64_t *>(ids.bytes.data()), countElements(ids.shape))) {
    if (valid >= 0 && (id < 0 || id >= valid))
      throw InputRefused(cat(call.node.name, ": id ", id,
                             " is outside the table, whose ids are 0 to ", valid - 1));
    rows.push_back(id < first || id - first > INT32_MAX ? -1 : static_cast<int32_t>(id - first));
  }
  if (!call.node.matrix)
    return runGather(call, {.isLookup = true, .firstRow = first}, call.input(1), 0,
                     {&call.input(0), 1});

  expectIntact(call.node.matrix->count == 1 && !call.node.matrix->isQuantized());
  ids.shape.push_back(call.node.matrix->columns);
  Tensor out = call.create(ids.shape),
         tokens = call.space.createDense(ScalarType::I64, {std::ssize(rows)});
  StepView step{{.rows = static_cast<int32_t>(rows.size())}};
  step.tokens = reinterpret_cast<int32_t *>(tokens.data);
  Embed kernel{*call.node.matrix, false, 0, viewOf(out)};
  call.space.device.prepare(kernel, {});
  call.space.device.upload(tokens.data, rows.data(), std::ssize(rows) * sizeOf(ScalarType::I32));
  if (out.count() > 0)
    call.space.device.launch(kernel, step);
  return out;
}

Communicator &ranksOf(const Call &call) {
  expectIntact(call.communicator && isFloat(call.input(0).type) &&
               call.input(0).type == call.space.held(call.node.type));
  return *call.communicator;
}

Tensor allReduce(const Call &call) {
  Communicator &ranks = ranksOf(call);
  // The padding travels too, so it must be the tensor's own.
  Tensor in = call.space.padded(call.input(0)), out = call.create(in.shape);
  if (in.data != in.owner.get()) {
    in = call.create(in.shape);
    call.space.copy(call.input(0), in);
  }
  if (out.count() > 0)
    ranks.allReduce(in.data, out.data, rowsOf(out) * viewOf(out).stride, viewOf(out).type);
  return out;
}

/// Each rank's part of a tensor, dense, one after another. Integers: dim, then the counts.
struct Blocks {
  Blocks(const Call &call, Shape shape) {
    size_t dim = call.input(0).index(call.integer(0));
    expectIntact(std::ssize(call.node.integers) == call.group.size + 1);
    std::vector<Shape> shapes;
    for (int64_t count : std::span(call.node.integers).subspan(1)) {
      shape[dim] = count;
      counts.push_back(countElements(shapes.emplace_back(shape)));
    }
    all = call.space.createDense(call.node.type, {std::reduce(counts.begin(), counts.end())});
    int64_t end = 0;
    for (const Shape &own : shapes) {
      int64_t begin = std::exchange(end, end + countElements(own));
      parts.push_back(call.space.reshape(all.narrowed(0, begin, end), own));
    }
  }

  std::vector<int64_t> counts;
  Tensor all;
  std::vector<Tensor> parts;
};

Tensor allGather(const Call &call) {
  Communicator &ranks = ranksOf(call);
  Tensor in = call.space.dense(call.input(0));
  Blocks blocks(call, in.shape);
  expectIntact(blocks.parts[call.group.rank].shape == in.shape);
  if (blocks.all.count() > 0)
    ranks.allGather(in.data, blocks.all.data, blocks.counts, static_cast<DType>(in.type));
  return join(call, blocks.parts, call.integer(0));
}

Tensor reduceScatter(const Call &call) {
  Communicator &ranks = ranksOf(call);
  const Tensor &in = call.input(0);
  Blocks blocks(call, in.shape);
  int64_t dim = call.integer(0), end = 0;
  for (const Tensor &part : blocks.parts) {
    int64_t begin = std::exchange(end, end + part.size(dim));
    call.space.copy(in.narrowed(dim, begin, end), part);
  }
  Tensor out = call.space.createDense(in.type, blocks.parts[call.group.rank].shape);
  if (blocks.all.count() > 0)
    ranks.reduceScatter(blocks.all.data, out.data, blocks.counts, static_cast<DType>(in.type));
  return out;
}

} // namespace

Operations movementOperations() {
  return {{"all_gather", allGather},
          {"all_reduce", allReduce},
          {"broadcast", broadcast},
          {"concat", concat},
          {"constant", constant},
          {"dim", dim},
          {"embedding", embedding},
          {"flatten", flatten},
          {"gather", gather},
          {"iota", iota},
          {"reduce_scatter", reduceScatter},
          {"require", require},
          {"reshape", reshape},
          {"slice", slice},
          {"transpose", transpose},
          {"unflatten", unflatten},
          {"weight", weight}};
}

} // namespace kerf::runtime
