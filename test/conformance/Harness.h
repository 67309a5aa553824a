// One suite for every device and communicator. KERF_TEST_DEVICE=cuda runs it on the back end that
// the runtime would load; the default is the CPU, once for each instruction set that it has.
#pragma once

#include "hal/Device.h"

#include <gtest/gtest.h>

#include <random>

namespace kerf::runtime::testing {

bool onCuda();
std::unique_ptr<Device> createDevice(ProcessGroup &group, const std::vector<int32_t> &gpus = {});

using Values = std::vector<double>;

double roundTo(DType type, double value);

/// Each value is within a few roundings of `precision`, relative to itself plus the typical value.
::testing::AssertionResult isClose(const Values &got, const Values &want, DType precision);

/// A matrix in a device's memory, with a known value in its padding and in a row on either side.
class Buffer {
public:
  /// With `column`, it is a view that starts that far into its rows.
  Buffer(Device &device, DType type, int64_t rows, int64_t width, int64_t column = 0);

  void write(const Values &dense);
  /// Fails the test if anything else changed, beyond `spare` columns after each row.
  Values read(int64_t spare = 0) const;

  View view;

private:
  Device &device;
  int64_t rows, column, elements;
  std::byte *start;
};

struct Target {
  /// Of the weights and the cache, and on CUDA of the activations.
  DType dtype;
  /// Highway's, or 0 on CUDA.
  int64_t instructionSet;
};

std::vector<Target> allTargets();
std::string label(const ::testing::TestParamInfo<Target> &info);

class KernelTest : public ::testing::TestWithParam<Target> {
protected:
  KernelTest();
  ~KernelTest() override;

  /// Normal values that `type` holds exactly.
  Values draw(int64_t count, DType type, double deviation = 1);
  /// What a matmul keeps of its input.
  DType productInputs() const {
    return dtype == DType::BF16 && device->roundsToBf16() ? dtype : activations;
  }
  Buffer filled(const Values &values, int64_t rows, int64_t width, int64_t column = 0);
  const std::byte *vector(const Values &values, DType type);
  Matrix matrix(const Values &values, int64_t rows, int64_t columns, int64_t matrices = 1);
  /// Random codes and scales in the shape of `shape`. It writes their products to `values`, which
  /// `dtype` holds exactly. Scattered columns have an order, with padding anywhere.
  Matrix quantized(Matrix shape, Values &values, bool isScattered = false);
  const float *uploaded(const std::vector<float> &numbers);
  Rotation rotation(const std::vector<float> &frequencies, float scale);

  /// One request of `rows` tokens, from position 0.
  void run(const Kernel &kernel, int64_t rows);
  void run(const Kernel &kernel, const StepBuilder &step);

  static constexpr StepLimits kLimits{1024, 1024, 1024, 64};
  DType dtype = GetParam().dtype;
  DType activations = onCuda() ? dtype : DType::F32;
  std::mt19937 random{7}; // NOLINT(bugprone-random-generator-seed): a failure can be replayed
  std::unique_ptr<ProcessGroup> group;
  std::unique_ptr<Device> device;
};

} // namespace kerf::runtime::testing
