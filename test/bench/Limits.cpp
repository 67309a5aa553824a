// Measures the CPU's read bandwidth and f32 FMA peak, and prints them as JSON.
//
// usage: kerf-cpu-limits THREADS
#include "cpu/Host.h"
#include "cpu/Kernels.h"

#include <iostream>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Limits.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

/// Touches every cache line, in `streams` parts side by side, which keeps more misses in flight.
float readAll(const float *data, int64_t count, int64_t streams, bool prefetches) {
  constexpr int64_t kLine = 16;
  Vec total = splat(0);
  for (int64_t at = 0, length = count / streams; at < length; at += kLine) {
    for (const float *line = data + at; line < data + count; line += length) {
      if (prefetches)
        __builtin_prefetch(line + 16 * kLine, 0, 2);
      total = hn::Or(total, load(line));
    }
  }
  return sumOf(total);
}

/// Returns the operations done. Twelve chains cover the latency of two FMA units.
double multiplyInRegisters(int64_t rounds, float *sink) {
  std::array<Vec, 12> chains;
  for (size_t i = 0; i < chains.size(); ++i)
    chains[i] = splat(static_cast<float>(i));
  Vec factor = splat(0.5F + *sink * 0), term = splat(*sink);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vec &chain : chains)
      chain = hn::MulAdd(chain, factor, term);
  }
  for (Vec chain : chains)
    *sink += sumOf(chain) * 0x1p-20F;
  return 2.0 * chains.size() * kLanes * static_cast<double>(rounds);
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {
namespace {

HWY_EXPORT(readAll);
HWY_EXPORT(multiplyInRegisters);

/// The best of several runs, in which each thread returns how much it did.
template <typename Work>
double bestRate(ThreadPool &pool, const Work &work) {
  double best = 0;
  for (int run = 0; run < 5; ++run) {
    std::atomic<double> done = 0;
    auto start = std::chrono::steady_clock::now();
    pool.forEach(pool.size(), [&](int64_t part, int) { done += work(part); });
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, done / took.count());
  }
  return best;
}

void measure(int threads) {
  // No power of two, or the streams would compete for the same cache sets and memory banks.
  constexpr int64_t kFloats = (1 << 28) + 37 * 8192 + 128, kBytes = kFloats * 4;
  ThreadPool pool(threads, true);
  HostPages pages(threads * kBytes);
  pages.preferHugePages();
  auto *data = reinterpret_cast<float *>(pages.data());
  std::fill_n(data, threads * kFloats, 1);
  double bandwidth = 0;
  for (int64_t streams : {1, 2, 4, 8}) {
    for (bool prefetches : {false, true}) {
      auto read = [&](int64_t part) {
        float *own = data + part * kFloats;
        *own = HWY_DYNAMIC_DISPATCH(readAll)(own, kFloats, streams, prefetches) * 0x1p-28F;
        return static_cast<double>(kBytes);
      };
      bandwidth = std::max(bandwidth, bestRate(pool, read));
    }
  }
  double flops = bestRate(pool, [&](int64_t part) {
    return HWY_DYNAMIC_DISPATCH(multiplyInRegisters)(20'000'000, data + part * kFloats);
  });
  std::cout << R"({"bytes_per_s": )" << bandwidth << R"(, "flops": )" << flops << "}\n";
}

} // namespace
} // namespace kerf::runtime::cpu

int main(int argc, char **argv) { kerf::runtime::cpu::measure(argc > 1 ? std::stoi(argv[1]) : 1); }
#endif
