// Builds a program's parameters on a device, reading only the slices that the rank holds.
#pragma once

#include "hal/Device.h"

#include <filesystem>
#include <mutex>
#include <set>

namespace kerf {
class Checkpoint;
struct StoredTensor;
namespace fb {
struct Parameter;
struct Piece;
} // namespace fb
} // namespace kerf

namespace kerf::runtime {

class RandomWeights;

/// Checks the sizes, type and slices of `parameter`, and adds its bytes to `total`.
void addBytesOf(const fb::Parameter &parameter, int64_t &total);

/// Where the values come from. Several ranks may share one.
class WeightSource {
public:
  /// `isForeign` says that the compiler did not see this checkpoint.
  WeightSource(Checkpoint stored, bool isForeign);
  /// Pseudo-random values that depend only on a tensor's name and the place in it.
  WeightSource();
  ~WeightSource();

  /// As Checkpoint's, and 0 for made-up values.
  uint64_t fingerprint() const;
  uint64_t checksum(int share, int shares) const;

  /// Those that a language model must not leave unread, as format/Unread.h says.
  std::vector<const StoredTensor *> essentialTensors() const;

  /// Throws if a tensor is missing, or has another shape than the program was compiled for.
  void check(const fb::Parameter &parameter) const;

  /// Reads the values of `parameter`, which must outlive it, in its type. A vector has one column.
  RowReader reader(const fb::Parameter &parameter) const;

  /// A vector is returned as a dense matrix of one column.
  Matrix load(const fb::Parameter &parameter, Device &device) const;

private:
  HostTensor readIntegers(const fb::Parameter &parameter) const;
  void checkForeign(const fb::Piece &piece) const;

  std::unique_ptr<Checkpoint> checkpoint;
  bool isForeign = false;
  mutable std::mutex mutex;
  /// The tied weights whose names have been compared.
  mutable std::set<std::string> compared;
  /// Without a checkpoint.
  std::unique_ptr<RandomWeights> random;
};

} // namespace kerf::runtime
