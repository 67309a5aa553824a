// On a reproducible device, a row's bits depend on neither the rows in a step nor the threads.
#include "Harness.h"

#include "cpu/CpuDevice.h"
#include "hal/State.h"

namespace kerf::runtime::testing {
namespace {

constexpr int32_t kRows = 70;

/// Makes the kernel's views start at `row`.
template <typename Kind>
void moveTo(Kind &kernel, int64_t row) {
  auto move = [&](View &view) { view.data += view ? row * view.stride * sizeOf(view.type) : 0; };
  move(kernel.out);
  if constexpr (requires { kernel.in; })
    move(kernel.in);
  if constexpr (requires { kernel.gates; })
    move(kernel.gates);
  if constexpr (requires { kernel.key; })
    std::ranges::for_each(std::array{&kernel.query, &kernel.key}, [&](View *view) { move(*view); });
  if constexpr (requires { kernel.value; })
    move(kernel.value);
  if constexpr (requires { kernel.weights; })
    move(kernel.weights);
  if constexpr (requires { kernel.gain; })
    std::ranges::for_each(std::array{&kernel.decay, &kernel.gain},
                          [&](View *view) { move(*view); });
}

/// Its result, for a request in steps of `each` rows.
template <typename Kind>
std::vector<std::byte> runInSteps(Device &device, const Kind &kernel, int32_t each,
                                  const StepLimits &limits) {
  const std::array<int32_t, 5> pages{1, 2, 3, 4, 5};
  for (int32_t row = 0; row < kRows; row += each) {
    StepBuilder builder(limits);
    builder.add(std::vector<int32_t>(std::min(each, kRows - row)), row, pages, 0, {}, 1);
    StepWords words;
    builder.write(words);
    std::byte *copy = device.allocate(std::ssize(words) * 4);
    device.upload(copy, words.data(), std::ssize(words) * 4);
    Kind own = kernel;
    moveTo(own, row);
    device.prepare(own, limits);
    device.launch(own, viewStep(words, reinterpret_cast<int32_t *>(copy)));
  }
  int64_t size = sizeOf(kernel.out.type), width = kernel.out.width * size;
  std::vector<std::byte> bytes(kRows * width);
  for (int64_t row = 0; row < kRows; ++row)
    device.download(&bytes[row * width], kernel.out.data + row * kernel.out.stride * size, width);
  return bytes;
}

TEST_P(KernelTest, AFusedLinearHasTheBitsOfItsTwoKernels) {
  if (onCuda()) {
    EXPECT_FALSE(device->launchFused(Norm(), Linear(), {}));
    return;
  }
  // Blocks of rows, blocks of columns too, too few panels for all threads, and an idle rank.
  for (auto [rows, inputs, outputs] :
       {std::array<int64_t, 3>{401, 37, 390}, {200, 3304, 360}, {200, 40, 33}, {200, 40, 0}}) {
    auto any = [&] { return filled(draw(rows * inputs, activations), rows, inputs, 8).view; };
    View x = any(), y = any();
    Values unused;
    Matrix coded{.rows = outputs, .columns = inputs};
    coded.coding.codes = CodeType::Int4;
    coded.coding.span = 32;
    for (const Matrix &weight : {matrix(draw(outputs * inputs, dtype), outputs, inputs),
                                 quantized(coded, unused, /*isScattered=*/true)}) {
      auto results = [&](bool isNorm, bool fuses) {
        Buffer sum(*device, activations, rows, inputs), between(*device, activations, rows, inputs),
            out(*device, activations, rows, outputs);
        Kernel first = Elementwise{x, 1, Function::Gelu, Combine::Mul, y, between.view};
        if (isNorm)
          first =
              Norm{.in = x, .residual = y, .sum = sum.view, .size = inputs, .out = between.view};
        Linear linear{between.view, weight, nullptr, out.view, /*isFused=*/true};
        if (fuses) {
          device->prepare(linear, kLimits);
          StepView step{};
          step.rows = static_cast<int32_t>(rows);
          EXPECT_TRUE(device->launchFused(first, linear, step));
        } else {
          run(first, rows);
          run(linear, rows);
        }
        return std::array{isNorm ? sum.read() : Values(), between.read(), out.read(/*spare=*/15)};
      };
      for (bool isNorm : {false, true})
        EXPECT_TRUE(results(isNorm, true) == results(isNorm, false)) << inputs << " x " << outputs;
    }
  }
}

TEST_P(KernelTest, AReproducibleRowHasTheSameBitsInAnyStep) {
  std::unique_ptr<Device> single = onCuda() ? nullptr : createCpuDevice(*group, {});
  Device &other = single ? *single : *device;
  ASSERT_EQ(device->makeReproducible(), other.makeReproducible());
  auto in = [&](int64_t width, DType type, double deviation = 1) {
    Buffer buffer(*device, type, kRows, width);
    buffer.write(draw(kRows * width, type, deviation));
    return buffer.view;
  };
  auto any = [&](int64_t width) { return in(width, activations); };
  auto check = [&](const char *name, auto kernel) {
    if constexpr (requires { kernel.cache; })
      kernel.cache = device->allocate(6 * stateOf(kernel)->bytes);
    std::vector<std::byte> want = runInSteps(*device, kernel, kRows, kLimits);
    for (int32_t each : {1, 5, 27})
      EXPECT_TRUE(runInSteps(each == 5 ? *device : other, kernel, each, kLimits) == want)
          << name << ", in steps of " << each;
  };

  check("linear",
        Linear{any(203), matrix(draw(int64_t{40} * 203, dtype), 40, 203), nullptr, any(40)});
  Values unused;
  Matrix coded{.rows = 40, .columns = 160};
  coded.coding.codes = CodeType::Int4;
  coded.coding.span = 32;
  coded.coding.hasZeros = true;
  check("codes", Linear{any(160), quantized(coded, unused), nullptr, any(40)});
  Route route{any(5), 2, true, any(5)};
  check("route", route);
  Matrix stack = matrix(draw(int64_t{5} * 24 * 40, dtype), 24, 40, 5);
  check("dispatch", Experts{any(40), route.out, stack, 2, false, any(48)});
  check("combine", Experts{any(80), route.out, stack, 2, true, any(24)});
  check("norm", Norm{.in = any(96), .size = 48, .centered = true, .out = any(96)});
  check("activation", Elementwise{.in = any(50), .function = Function::Silu, .out = any(50)});
  check("rotary", Rotary{any(16), 8, rotation({1, 0.3F, 0.1F, 0.01F}, 1), any(16)});
  for (int64_t window : {0, 21})
    check("attention", Attention{.query = any(48),
                                 .key = any(16),
                                 .value = any(16),
                                 .headSize = 16,
                                 .groupSize = 3,
                                 .window = window,
                                 .scale = 0.3F,
                                 .cacheType = dtype,
                                 .out = any(48)});
  View latent = any(40);
  check("latent", Attention{.query = any(80),
                            .key = latent,
                            .value = latent,
                            .headSize = 40,
                            .groupSize = 2,
                            .scale = 0.2F,
                            .cacheType = dtype,
                            .out = any(64),
                            .valueSize = 32,
                            .isLatent = true});
  check("selection",
        SelectKeys{any(32), any(16), in(2, DType::F32), 1, nullptr, dtype, in(18, DType::F32)});
  check("convolution",
        Convolution{any(20), uploaded(std::vector(60, 0.3F)), nullptr, 3, 1, nullptr, any(20)});
  for (bool isDelta : {false, true})
    check("recurrence",
          Recurrence{any(24), in(8, activations, 0.3), any(8), in(2, activations, 0.1),
                     in(2, activations, 0.3), 8, 12, 2, 0, isDelta, nullptr, nullptr, any(24)});
  check("scan", Recurrence{any(20), any(4), any(4), in(20, activations, 0.1), any(20), 4, 1, 20, 0,
                           false, uploaded(std::vector(80, -0.7F)), nullptr, any(20)});
}

} // namespace
} // namespace kerf::runtime::testing
