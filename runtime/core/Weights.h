// Builds a program's parameters on a device, reading only the slices that the rank holds.
#pragma once

#include "core/Device.h"

#include <array>
#include <filesystem>

namespace kerf {
class Checkpoint;
namespace fb {
struct Parameter;
} // namespace fb
} // namespace kerf

namespace kerf::runtime {

/// Checks the sizes, type and slices of `parameter`, and adds its bytes to `total`.
void addBytesOf(const fb::Parameter &parameter, int64_t &total);

/// Where the values come from. All ranks of a process share one.
class WeightSource {
public:
  explicit WeightSource(const std::filesystem::path &folder);
  /// Pseudo-random values that depend only on a tensor's name and the place in it.
  WeightSource();
  ~WeightSource();

  /// Throws if a tensor is missing, or has another shape than the program was compiled for.
  void check(const fb::Parameter &parameter) const;

  /// Reads the values of `parameter`, which must outlive it, in its type. A vector has one column.
  RowReader reader(const fb::Parameter &parameter) const;

  /// A vector is returned as a dense matrix of one column.
  Matrix load(const fb::Parameter &parameter, Device &device) const;

  /// The whole stored tensor that `parameter` names, which is one of integers.
  HostTensor readIntegers(const fb::Parameter &parameter) const;

private:
  std::unique_ptr<Checkpoint> checkpoint;
  /// Without a checkpoint: the RandomPools.
  std::array<std::vector<std::byte>, 4> pools;
};

} // namespace kerf::runtime
