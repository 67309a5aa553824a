// Measures the CPU's read bandwidth and the peak of its matmuls' instruction, and prints them as
// JSON: once at the start, and again for each line of input.
//
// usage: kerf-cpu-limits THREADS
#include "comm/ThreadGroup.h"
#include "cpu/CpuDevice.h"
#include "cpu/Host.h"
#include "cpu/Kernels.h"

#include <iostream>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Limits.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Touches every cache line, in one of 12 ways: in 1 to 8 parts side by side, which keeps more
/// misses in flight, and with each kind of prefetch.
float readAll(const float *data, int64_t count, int way) {
  enum class Prefetch : uint8_t { None, Cached, NonTemporal };
  constexpr int64_t kLine = 16;
  int64_t streams = 1 << way / 3;
  auto prefetch = static_cast<Prefetch>(way % 3);
  Vec total = splat(0);
  for (int64_t at = 0, length = count / streams; at < length; at += kLine) {
    for (const float *line = data + at; line < data + count; line += length) {
      if (prefetch == Prefetch::Cached)
        __builtin_prefetch(line + 32 * kLine, 0, 2);
      else if (prefetch == Prefetch::NonTemporal)
        __builtin_prefetch(line + 32 * kLine, 0, 0);
      total = hn::Or(total, load(line));
    }
  }
  return sumOf(total);
}

/// Returns the operations done. The chains cover the latency of two units.
template <typename T>
double multiplyInRegisters(int64_t rounds, float *sink) {
  std::array<Vec, kHas32Registers ? 24 : 12> chains;
  for (size_t i = 0; i < chains.size(); ++i)
    chains[i] = splat(static_cast<float>(i));
  Vec factor = splat(0.5F + *sink * 0), term = splat(*sink);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vec &chain : chains)
      chain = addProduct<T>(factor, term, chain);
  }
  for (Vec chain : chains)
    *sink += sumOf(chain) * 0x1p-20F;
  return (kIsPair<T> ? 4.0 : 2.0) * chains.size() * kLanes * static_cast<double>(rounds);
}

double multiplyAtPeak(bool hasBf16, float *sink) {
  return (hasBf16 ? multiplyInRegisters<DotPair> : multiplyInRegisters<float>)(10'000'000, sink);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {
namespace {

HWY_EXPORT(readAll);
HWY_EXPORT(multiplyAtPeak);

/// Each thread returns how much it did.
template <typename Work>
double rateOf(ThreadPool &pool, const Work &work) {
  std::atomic<double> done = 0;
  auto start = std::chrono::steady_clock::now();
  pool.forEach(pool.size(), [&](int64_t part, int) { done += work(part); });
  return done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void measure(int threads) {
  // No power of two, or the streams would compete for the same cache sets and memory banks.
  constexpr int64_t kFloats = (1 << 27) + 37 * 8192 + 128, kBytes = kFloats * 4;
  ThreadPool pool(threads, true);
  HostPages pages(threads * kBytes);
  pages.preferHugePages();
  auto *data = reinterpret_cast<float *>(pages.data());
  std::fill_n(data, threads * kFloats, 1);
  auto read = [&](int way, int passes) {
    return rateOf(pool, [&](int64_t part) {
      float *own = data + part * kFloats;
      for (int pass = 0; pass < passes; ++pass)
        *own = HWY_DYNAMIC_DISPATCH(readAll)(own, kFloats, way) * 0x1p-28F;
      return static_cast<double>(kBytes) * passes;
    });
  };
  // The best way to read is found first. A limit is then a sustained rate, as a model's is.
  std::array<double, 12> totals{};
  for (int turn = 0; turn < 96; ++turn)
    totals[turn % 12] += read(turn % 12, 1);
  auto best = static_cast<int>(std::ranges::max_element(totals) - totals.begin());
  bool hasBf16 = createCpuDevice(*createThreadGroups(1, false)[0], {})->roundsToBf16();
  std::string line;
  do {
    double flops = rateOf(pool, [&](int64_t part) {
      return HWY_DYNAMIC_DISPATCH(multiplyAtPeak)(hasBf16, data + part * kFloats);
    });
    std::cout << R"({"bytes_per_s": )" << read(best, 6) << R"(, "flops": )" << flops << "}\n"
              << std::flush;
  } while (std::getline(std::cin, line));
}

} // namespace
} // namespace kerf::runtime::cpu

int main(int argc, char **argv) { kerf::runtime::cpu::measure(argc > 1 ? std::stoi(argv[1]) : 1); }
#endif
