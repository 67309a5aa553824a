// A graph's inputs and outputs on their way between ranks, and their shares for each replica.
#pragma once

#include "format/HostTensor.h"

namespace kerf::runtime {

using Tensors = std::vector<HostTensor>;

/// Appends each one's sizes and bytes.
void appendTensors(const Tensors &tensors, std::vector<int32_t> &words);
Tensors readTensors(std::span<const int32_t> words, const std::vector<TensorSpec> &specs);

/// The size of the batch. Nothing unless all inputs that have one agree.
std::optional<int64_t> batchOf(const Tensors &inputs, const std::vector<TensorSpec> &specs);
/// The inputs of the rows [begin, end) of the batch.
Tensors rowsOfBatch(const Tensors &inputs, const std::vector<TensorSpec> &specs, int64_t begin,
                    int64_t end);
/// Joins the outputs for consecutive rows.
Tensors joinBatch(std::vector<Tensors> shares, const std::vector<TensorSpec> &specs);

} // namespace kerf::runtime
