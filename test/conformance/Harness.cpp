#include "Harness.h"

#include "comm/ThreadGroup.h"
#include "cpu/CpuDevice.h"
#include "exec/Binding.h"
#include "hal/Plugins.h"
#include "support/Half.h"

#include <hwy/targets.h>

#include <cmath>
#include <numeric>

namespace kerf::runtime::testing {
namespace {

constexpr float kGuard = -768;

void upload(Device &device, std::byte *to, DType type, const std::vector<float> &values) {
  std::vector<std::byte> bytes(values.size() * sizeOf(type));
  convert(DType::F32, values.data(), type, bytes.data(), std::ssize(values));
  device.upload(to, bytes.data(), std::ssize(bytes));
}

} // namespace

bool onCuda() {
  const char *name = std::getenv("KERF_TEST_DEVICE");
  return name && std::string_view(name) == "cuda";
}

std::unique_ptr<Device> createDevice(ProcessGroup &group, const std::vector<int32_t> &gpus) {
  return onCuda() ? loadCudaPlugin().createDevice(group, {.gpus = gpus})
                  : createCpuDevice(group, {.threads = group.size == 1 ? 3 : 1});
}

double roundTo(DType type, double value) {
  auto single = static_cast<float>(value);
  uint32_t stored = 0;
  convert(DType::F32, &single, type, &stored, 1);
  convert(type, &stored, DType::F32, &single, 1);
  return single;
}

::testing::AssertionResult isClose(const Values &got, const Values &want, DType precision) {
  if (got.size() != want.size())
    return ::testing::AssertionFailure() << got.size() << " values, not " << want.size();
  constexpr std::array kTolerances{1e-5, 0x1p-7, 0x1p-10};
  double typical = std::sqrt(std::inner_product(want.begin(), want.end(), want.begin(), 0.0) /
                             static_cast<double>(want.size()));
  for (size_t i = 0; i < want.size(); ++i)
    if (!(std::abs(got[i] - want[i]) <=
          kTolerances[static_cast<size_t>(precision)] * (std::abs(want[i]) + typical)))
      return ::testing::AssertionFailure()
             << "value " << i << " is " << got[i] << ", not " << want[i];
  return ::testing::AssertionSuccess();
}

Buffer::Buffer(Device &device, DType type, int64_t rows, int64_t width, int64_t column)
    : view{nullptr, strideFor(column + width, type), width, type}, device(device), rows(rows),
      column(column), elements((rows + 2) * view.stride),
      start(device.allocate(elements * sizeOf(type))) {
  view.data = start + (view.stride + column) * sizeOf(type);
  write(Values(rows * width, NAN));
}

void Buffer::write(const Values &dense) {
  std::vector<float> all(elements, kGuard);
  for (int64_t i = 0; i < rows * view.width; ++i)
    all[(i / view.width + 1) * view.stride + column + i % view.width] =
        static_cast<float>(dense[i]);
  upload(device, start, view.type, all);
}

Values Buffer::read(int64_t spare) const {
  std::vector<std::byte> bytes(elements * sizeOf(view.type));
  std::vector<float> all(elements);
  device.download(bytes.data(), start, std::ssize(bytes));
  convert(view.type, bytes.data(), DType::F32, all.data(), elements);
  Values dense;
  int64_t overwritten = 0;
  for (int64_t i = 0; i < elements; ++i) {
    int64_t row = i / view.stride - 1, place = i % view.stride - column;
    if (row < 0 || row >= rows || place < 0 || place >= view.width + spare)
      overwritten += all[i] != kGuard;
    else if (place < view.width)
      dense.push_back(all[i]);
  }
  EXPECT_EQ(overwritten, 0) << "values outside the buffer were written";
  return dense;
}

std::vector<Target> allTargets() {
  std::vector<Target> targets;
  for (int64_t set : onCuda() ? std::vector<int64_t>{0} : hwy::SupportedAndGeneratedTargets())
    for (DType dtype : {DType::F32, DType::BF16, DType::F16})
      targets.push_back({dtype, set});
  return targets;
}

std::string label(const ::testing::TestParamInfo<Target> &info) {
  return cat(onCuda() ? "cuda" : hwy::TargetName(info.param.instructionSet), "_",
             nameOf(info.param.dtype));
}

KernelTest::KernelTest() : group(std::move(createThreadGroups(1, false)[0])) {
  hwy::SetSupportedTargetsForTest(GetParam().instructionSet);
  device = createDevice(*group);
}

KernelTest::~KernelTest() { hwy::SetSupportedTargetsForTest(0); }

Values KernelTest::draw(int64_t count, DType type, double deviation) {
  std::normal_distribution<double> normal(0, deviation);
  Values values(count);
  std::ranges::generate(values, [&] { return roundTo(type, normal(random)); });
  return values;
}

Buffer KernelTest::filled(const Values &values, int64_t rows, int64_t width, int64_t column) {
  Buffer buffer(*device, activations, rows, width, column);
  buffer.write(values);
  return buffer;
}

const std::byte *KernelTest::vector(const Values &values, DType type) {
  Buffer buffer(*device, type, 1, std::ssize(values));
  buffer.write(values);
  return buffer.view.data;
}

Matrix KernelTest::matrix(const Values &values, int64_t rows, int64_t columns, int64_t matrices) {
  std::vector<float> singles(values.begin(), values.end());
  return device->loadMatrix({nullptr, rows, columns, dtype, matrices},
                            [&](int64_t first, int64_t count, std::byte *to, int64_t stride) {
                              for (int64_t row = 0; row < count; ++row)
                                convert(DType::F32, singles.data() + (first + row) * columns, dtype,
                                        to + row * stride * sizeOf(dtype), columns);
                            },
                            {});
}

Matrix KernelTest::quantized(Matrix shape, Values &values) {
  shape.type = dtype;
  int64_t rows = shape.count * shape.rows, spans = shape.scalesInRow();
  std::vector<uint8_t> codes(rows * shape.columns);
  std::vector<float> scales(rows * spans);
  std::ranges::generate(codes, [&] { return random() % 2 * 128 + random() % 127; });
  std::ranges::generate(scales, [&] { return static_cast<float>(1 + random() % 7) / 1024; });
  values.clear();
  for (int64_t i = 0; i < std::ssize(codes); ++i)
    values.push_back(e4m3ToFloat(codes[i]) *
                     scales[i / shape.columns * spans +
                            (i % shape.columns + shape.scales.offset) / shape.scales.span]);
  auto readerOf = []<typename T>(const std::vector<T> &all, int64_t width) {
    return [&all, width](int64_t first, int64_t count, std::byte *to, int64_t stride) {
      for (int64_t row = 0; row < count; ++row)
        std::copy_n(all.data() + (first + row) * width, width,
                    reinterpret_cast<T *>(to) + row * stride);
    };
  };
  return device->loadMatrix(shape, readerOf(codes, shape.columns), readerOf(scales, spans));
}

const float *KernelTest::uploaded(const std::vector<float> &numbers) {
  return reinterpret_cast<const float *>(vector({numbers.begin(), numbers.end()}, DType::F32));
}

Rotation KernelTest::rotation(const std::vector<float> &frequencies, float scale) {
  return {uploaded(frequencies), static_cast<int32_t>(frequencies.size()), scale};
}

void KernelTest::run(const Kernel &kernel, int64_t rows) {
  StepBuilder step(kLimits);
  step.add(std::vector<int32_t>(rows), 0, std::vector<int32_t>(kLimits.requestPages));
  run(kernel, step);
}

void KernelTest::run(const Kernel &kernel, const StepBuilder &step) {
  StepWords words;
  step.write(words);
  int64_t bytes = std::ssize(words) * 4;
  std::byte *copy = device->allocate(bytes);
  device->upload(copy, words.data(), bytes);
  device->prepare(kernel, {kLimits.rows, kLimits.outputs, 16, kLimits.requestPages});
  device->launch(kernel, viewStep(words, reinterpret_cast<int32_t *>(copy)));
}

INSTANTIATE_TEST_SUITE_P(, KernelTest, ::testing::ValuesIn(allTargets()), label);

} // namespace kerf::runtime::testing
