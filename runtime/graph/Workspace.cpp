#include "graph/Workspace.h"

#include "exec/Binding.h"
#include "format/Bundle.h"
#include "support/Numbers.h"

#include <bit>
#include <utility>

namespace kerf::runtime {
namespace {

int64_t paddedWidth(const Shape &shape, ScalarType type) {
  int64_t width = shape.empty() ? 1 : shape.back();
  return isFloat(type) ? strideFor(width, static_cast<DType>(type)) : width;
}

int64_t countRows(const Shape &shape) {
  return countElements({shape.begin(), shape.end() - !shape.empty()});
}

} // namespace

ScalarType Workspace::held(ScalarType type) const {
  return !isFloat(type) ? ScalarType::I64 : widensFloats ? ScalarType::F32 : type;
}

Tensor Workspace::allocate(ScalarType type, const Shape &shape, int64_t rowStride) {
  // Few sizes, so that runs of many lengths share them.
  uint64_t needed =
      std::max(countElements({countRows(shape), rowStride}) * sizeOf(held(type)), kRowAlignment);
  auto bytes = static_cast<int64_t>(std::bit_ceil(needed));
  std::vector<std::byte *> &pool = unused[bytes];
  if (pool.empty()) {
    if (bytes > (1 << 26) && std::cmp_greater(needed, device.memory().free))
      fail(ErrorCode::OutOfMemory, "a tensor of shape ", formatShape(shape), " needs ",
           formatBytes(static_cast<int64_t>(needed)), " of memory, which ", device.describe(),
           " does not have free");
    pool.push_back(device.allocate(bytes));
  }
  std::byte *data = pool.back();
  pool.pop_back();
  return {.type = held(type),
          .shape = shape,
          .strides = stridesOf(shape, rowStride),
          .data = data,
          .owner =
              std::shared_ptr<std::byte>(data, [&pool](std::byte *done) { pool.push_back(done); })};
}

Tensor Workspace::create(ScalarType type, const Shape &shape) {
  countElements(shape);
  return allocate(type, shape, paddedWidth(shape, held(type)));
}

Tensor Workspace::createDense(ScalarType type, const Shape &shape) {
  return allocate(type, shape, shape.empty() ? 1 : shape.back());
}

void Workspace::map(MapFunction function, const std::vector<Tensor> &inputs, const Tensor &out,
                    bool givesTruth, FaultFlag fault) {
  Map kernel{.extents = extentsOf(out.shape),
             .function = function,
             .isIntegral = !isFloat(out.type),
             .givesTruth = givesTruth,
             .out = out.strided(),
             .fault = fault};
  expectIntact(inputs.size() <= std::size(kernel.in));
  for (const Tensor &input : inputs) {
    kernel.isIntegral &= !isFloat(input.type);
    kernel.in[kernel.count++] = input.repeatedTo(out.shape).strided();
  }
  if (out.count() > 0)
    device.launch(kernel);
}

Tensor Workspace::dense(const Tensor &tensor) {
  if (tensor.hasStrides(stridesOf(tensor.shape, tensor.width())))
    return tensor;
  Tensor result = createDense(tensor.type, tensor.shape);
  copy(tensor, result);
  return result;
}

Tensor Workspace::padded(const Tensor &tensor) {
  expectIntact(isFloat(tensor.type));
  if (tensor.hasStrides(stridesOf(tensor.shape, paddedWidth(tensor.shape, tensor.type))) &&
      reinterpret_cast<uintptr_t>(tensor.data) % kRowAlignment == 0)
    return tensor;
  Tensor result = create(tensor.type, tensor.shape);
  copy(tensor, result);
  return result;
}

Tensor Workspace::withAdjacentColumns(const Tensor &tensor) {
  return tensor.data && tensor.strides[tensor.index(-1)] == 1 ? tensor : dense(tensor);
}

Tensor Workspace::reshape(const Tensor &tensor, const Shape &shape) {
  std::optional<Tensor> view = tensor.reshaped(shape);
  return view ? *view : dense(tensor).reshaped(shape).value();
}

Tensor Workspace::upload(const HostTensor &host) {
  Tensor tensor = createDense(host.type, host.shape);
  HostTensor converted = host.convertedTo(tensor.type);
  device.upload(tensor.data, converted.bytes.data(), std::ssize(converted.bytes));
  return tensor;
}

HostTensor Workspace::download(const Tensor &tensor) {
  Tensor source = dense(tensor);
  HostTensor host{source.type, source.shape,
                  std::vector<std::byte>(source.count() * sizeOf(source.type))};
  device.download(host.bytes.data(), source.data, std::ssize(host.bytes));
  return host;
}

View viewOf(const Tensor &padded) {
  return {padded.data, paddedWidth(padded.shape, padded.type), padded.width(),
          static_cast<DType>(padded.type)};
}

int64_t rowsOf(const Tensor &tensor) { return countRows(tensor.shape); }

} // namespace kerf::runtime
