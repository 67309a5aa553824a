#include "weights/Parameters.h"

#include "format/Bundle.h"
#include "format/Program_generated.h"

#include <numeric>

namespace kerf::runtime {

void requireIntact(bool holds, const char *what) {
  if (!holds)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: ", what);
}

int64_t Parameters::memoryNeeded(const fb::Program &program) {
  int64_t bytes = 0;
  std::set<int> slots;
  for (const fb::Parameter *parameter : *program.parameters())
    if (parameter->slot() < 0 || slots.insert(parameter->slot()).second)
      addBytesOf(*parameter, bytes);
  return bytes;
}

Parameters::Parameters(const fb::Program &program, const WeightSource &weights, Device &device,
                       ProcessGroup &group)
    : weights(weights), program(program), device(device) {
  for (const fb::Parameter *parameter : *program.parameters()) {
    group.checkAbandoned();
    loaded.push_back(parameter->slot() < 0 ? std::optional(weights.load(*parameter, device))
                                           : std::nullopt);
  }
}

const Matrix &Parameters::get(int index, bool isMatrix) const {
  requireIntact(index >= 0 && index < std::ssize(loaded) && loaded[index] &&
                    program.parameters()->Get(index)->is_matrix() == isMatrix,
                "a parameter is missing");
  return *loaded[index];
}

Rotation Parameters::rotation(const fb::Rotation &stored, int64_t headSize) {
  std::vector<float> frequencies(stored.frequencies()->begin(), stored.frequencies()->end());
  int64_t pairs = std::ssize(frequencies);
  const auto *more = stored.long_frequencies();
  requireIntact(2 * pairs <= headSize && (!more || more->size() == pairs),
                "a rotation is wider than its heads");
  std::byte *&copy = rotations[&stored];
  if (!copy) {
    if (more)
      frequencies.insert(frequencies.end(), more->begin(), more->end());
    int64_t bytes = std::ssize(frequencies) * sizeOf(DType::F32);
    copy = device.allocate(bytes);
    device.upload(copy, frequencies.data(), bytes);
  }
  return {reinterpret_cast<float *>(copy), static_cast<int32_t>(pairs), stored.scale(),
          more ? stored.long_after() : INT32_MAX, stored.interleaved()};
}

Parameters::Gathering Parameters::gather(const fb::GatherWeight &op, int replica, int replicas) {
  const Matrix &shard = get(op.shard(), true);
  requireIntact(op.result() >= 0 && op.result() < std::ssize(loaded) && !loaded[op.result()] &&
                    std::cmp_equal(op.counts()->size(), replicas),
                "a gathered weight has no place");
  const fb::Parameter &result = *program.parameters()->Get(op.result());
  bool isStack = result.matrices() >= 0;
  int64_t Matrix::*cut = isStack ? &Matrix::count : &Matrix::rows;
  Gathering gathering{shard.data};

  Matrix whole = shard, part = shard;
  whole.*cut = 0;
  for (int64_t count : *op.counts()) {
    requireIntact(count >= 0 && count <= INT32_MAX &&
                      (isStack || count == 0 || whole.rows % kShardRows == 0),
                  "a weight is cut between its blocks");
    whole.*cut += part.*cut = count;
    gathering.words.push_back(whole.*cut <= INT32_MAX ? device.bytesOf(part) / 4 : 0);
  }
  requireIntact(op.counts()->Get(replica) == shard.*cut && whole.rows == result.rows() &&
                    whole.columns == result.columns() &&
                    whole.count == std::abs(result.matrices()) && shard.coding.orderStride == 0,
                "a gathered weight does not match its shards");
  int64_t bytes = device.bytesOf(whole);
  std::byte *&memory = slots[{result.slot(), bytes}];
  whole.data = gathering.whole = memory = memory ? memory : device.allocate(bytes);
  loaded[op.result()] = whole;
  return gathering;
}

} // namespace kerf::runtime
