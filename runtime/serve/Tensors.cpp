#include "serve/Tensors.h"

#include "support/Numbers.h"
#include "weights/Parameters.h"

namespace kerf::runtime {

void appendTensors(const Tensors &tensors, std::vector<int32_t> &words) {
  for (const HostTensor &tensor : tensors) {
    for (std::span<const std::byte> bytes :
         {std::as_bytes(std::span(tensor.shape)), std::span(tensor.bytes)}) {
      size_t start = words.size();
      words.resize(start + ceilDiv(std::ssize(bytes), sizeof(int32_t)));
      std::ranges::copy(bytes, reinterpret_cast<std::byte *>(words.data() + start));
    }
  }
}

Tensors readTensors(std::span<const int32_t> words, const std::vector<TensorSpec> &specs) {
  auto fill = [&](std::span<std::byte> bytes) {
    std::ranges::copy(std::as_bytes(words).first(bytes.size()), bytes.begin());
    words = words.subspan(ceilDiv(std::ssize(bytes), sizeof(int32_t)));
  };
  Tensors tensors;
  for (const TensorSpec &spec : specs) {
    HostTensor &tensor = tensors.emplace_back(spec.type, spec.shape);
    fill(std::as_writable_bytes(std::span(tensor.shape)));
    tensor.bytes.resize(countElements(tensor.shape) * sizeOf(spec.type));
    fill(tensor.bytes);
  }
  return tensors;
}

std::optional<int64_t> batchOf(const Tensors &inputs, const std::vector<TensorSpec> &specs) {
  std::optional<int64_t> batch;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (specs[index].batchDim < 0)
      continue;
    requireIntact(specs[index].batchDim == 0, "an input's batch is not its first dimension");
    if (batch && batch != inputs[index].shape[0])
      return std::nullopt;
    batch = inputs[index].shape[0];
  }
  return batch;
}

Tensors rowsOfBatch(const Tensors &inputs, const std::vector<TensorSpec> &specs, int64_t begin,
                    int64_t end) {
  Tensors share;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const auto &[type, shape, bytes] = inputs[index];
    if (specs[index].batchDim < 0) {
      share.push_back(inputs[index]);
      continue;
    }
    int64_t rowBytes = std::ssize(bytes) / shape[0];
    share.push_back(
        {type, shape, {bytes.begin() + begin * rowBytes, bytes.begin() + end * rowBytes}});
    share.back().shape[0] = end - begin;
  }
  return share;
}

Tensors joinBatch(std::vector<Tensors> shares, const std::vector<TensorSpec> &specs) {
  Tensors outputs;
  for (size_t index = 0; index < specs.size(); ++index) {
    HostTensor &first = shares.front()[index];
    int dim = specs[index].batchDim;
    if (dim < 0 || shares.size() == 1) {
      outputs.push_back(std::move(first));
      continue;
    }
    HostTensor &all = outputs.emplace_back(first.type, first.shape);
    all.shape[dim] = 0;
    for (const Tensors &share : shares)
      all.shape[dim] += share[index].shape[dim];
    int64_t repeats = countElements({all.shape.begin(), all.shape.begin() + dim});
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      for (const Tensors &share : shares) {
        int64_t run = std::ssize(share[index].bytes) / repeats;
        auto start = share[index].bytes.begin() + repeat * run;
        all.bytes.insert(all.bytes.end(), start, start + run);
      }
    }
    requireIntact(std::ssize(all.bytes) == countElements(all.shape) * sizeOf(all.type),
                  "the replicas' outputs do not match");
  }
  return outputs;
}

} // namespace kerf::runtime
