#include "Harness.h"

#include "comm/ThreadGroup.h"
#include "cpu/CpuDevice.h"
#include "exec/Binding.h"
#include "hal/Plugins.h"
#include "support/Half.h"

#include <hwy/targets.h>

#include <cmath>
#include <cstring>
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
                            });
}

Matrix KernelTest::quantized(Matrix shape, Values &values, bool isScattered) {
  shape.type = dtype;
  Coding &coding = shape.coding;
  coding.depth = roundUp(shape.columns * (isScattered ? 5 : 4) / 4, kRunCodes);
  coding.orderStride = isScattered ? coding.depth : 0;
  std::vector<int32_t> order(shape.count * coding.depth, -1);
  for (int64_t index = 0; index < shape.count; ++index) {
    auto own = std::span(order).subspan(index * coding.depth, coding.depth);
    std::iota(own.begin(), own.begin() + shape.columns, 0);
    if (isScattered)
      std::ranges::shuffle(own, random);
  }
  if (isScattered)
    coding.order = reinterpret_cast<const int32_t *>(
        uploaded({reinterpret_cast<float *>(order.data()),
                  reinterpret_cast<float *>(order.data() + order.size())}));

  int64_t rows = shape.count * shape.rows, size = coding.recordBytes();
  auto anyCode = [&] {
    auto code = static_cast<uint8_t>(random() % (1 << bitsOf(coding.codes)));
    return coding.codes == CodeType::E4M3 && isE4m3Nan(code) ? uint8_t{0} : code;
  };
  std::vector<std::byte> records(rows * size);
  values.assign(rows * shape.columns, 0);
  for (int64_t row = 0; row < rows && size > 0; ++row) {
    std::byte *record = &records[row * size];
    std::vector<uint8_t> codes(coding.depth);
    std::ranges::generate(codes, anyCode);
    coding.writeCodes(codes.data(), record);
    float factor = coding.hasFactor ? std::ldexp(1.0F, -static_cast<int>(random() % 3)) : 1;
    std::memcpy(record + coding.factorAt(), &factor, coding.hasFactor ? sizeof(float) : 0);
    for (int64_t group = 0, position = 0; group < coding.groups(); ++group) {
      int odd = coding.codes == CodeType::Int8 ? 1 : static_cast<int>(1 + random() % 7);
      uint32_t bits = floatToScale(
          coding.scales, std::ldexp(static_cast<float>(odd), -7 - static_cast<int>(random() % 3)));
      std::memcpy(record + coding.scalesAt() + group * sizeOf(coding.scales), &bits,
                  sizeOf(coding.scales));
      int zero = coding.hasZeros ? anyCode() : middleOf(coding.codes);
      if (coding.hasZeros)
        record[coding.zerosAt() + group] = static_cast<std::byte>(zero);
      for (; position < std::min((group + 1) * coding.span - coding.offset, coding.depth);
           ++position)
        if (int32_t column = order[row / shape.rows * coding.depth + position]; column >= 0)
          values[row * shape.columns + column] =
              (meaningOf(coding.codes, codes[position]) - static_cast<float>(zero)) *
              scaleToFloat(coding.scales, bits) * factor;
    }
  }
  return device->loadMatrix(shape,
                            [&](int64_t first, int64_t count, std::byte *to, int64_t stride) {
                              ASSERT_EQ(stride, size);
                              std::copy_n(&records[first * size], count * size, to);
                            });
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
