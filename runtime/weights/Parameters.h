// A program's weights and constants on a device.
#pragma once

#include "weights/Weights.h"

#include <map>

namespace kerf::fb {
struct GatherWeight;
struct Program;
struct Rotation;
} // namespace kerf::fb

namespace kerf::runtime {

/// Throws that the bundle is damaged, unless `holds`.
void requireIntact(bool holds, const char *what);

class Parameters {
public:
  /// The bytes that they will take, roughly.
  static int64_t memoryNeeded(const fb::Program &program);

  /// Loads those that are stored. It gives up once another rank has failed.
  Parameters(const fb::Program &program, const WeightSource &weights, Device &device,
             ProcessGroup &group);

  const Matrix &get(int index, bool isMatrix) const;
  Rotation rotation(const fb::Rotation &stored, int64_t headSize);

  /// A matrix, to be joined from each replica's `words` of four bytes.
  struct Gathering {
    std::byte *own, *whole;
    std::vector<int64_t> words;
  };
  /// Finds room for the result.
  Gathering gather(const fb::GatherWeight &op, int replica, int replicas);

  const WeightSource &weights;

private:
  const fb::Program &program;
  Device &device;
  /// One that is gathered is empty until then.
  std::vector<std::optional<Matrix>> loaded;
  std::map<const fb::Rotation *, std::byte *> rotations;
  /// By number and bytes.
  std::map<std::array<int64_t, 2>, std::byte *> slots;
};

} // namespace kerf::runtime
