// Compares the ways to give a split sum one order, on the linear that ends a block and its
// collectives. All run on the same matmul tile, with their own work fused into its end.
//
// usage: kerf-sum-orders
#include "comm/ThreadGroup.h"
#include "cpu/CpuDevice.h"
#include "cpu/Host.h"
#include "cpu/Kernels.h"

#include <bit>
#include <cstdio>
#include <random>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "SumOrders.cpp"
#include <hwy/foreach_target.h>

#include "cpu/Tile-inl.h"

#ifndef KERF_BENCH_SUM_ORDERS_TYPES
#define KERF_BENCH_SUM_ORDERS_TYPES
namespace kerf::runtime::cpu {

enum class Way : uint8_t { Usual, Gather, FixedPoint, Tree };

constexpr int64_t kOutputs = 2048, kPanel = 64;

struct Span {
  int64_t begin, end;
};

/// What all ranks see. Weights are [layer][panel][word][output].
struct Job {
  Way way;
  /// A word is an f32, or a pair of bf16. No cut falls inside a block of words.
  int64_t rows, depth, block, layers;
  const float *input, *weights;
  bool hasBf16;
  /// For each rank, what it shows the others and its result.
  std::vector<std::vector<float>> shown, results;
  std::vector<std::vector<double>> fixed;
};

inline Span shareOf(int64_t count, int rank, int ranks) {
  return {count * rank / ranks, count * (rank + 1) / ranks};
}

/// The largest subtrees that make up a run of blocks.
inline std::vector<Span> nodesOf(Span blocks) {
  std::vector<Span> nodes;
  for (int64_t at = blocks.begin; at < blocks.end; at = nodes.back().end) {
    auto fitting = static_cast<int64_t>(std::bit_floor<uint64_t>(blocks.end - at));
    nodes.push_back({at, at + (at ? std::min(at & -at, fitting) : fitting)});
  }
  return nodes;
}

} // namespace kerf::runtime::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace kerf::runtime::cpu::HWY_NAMESPACE {
namespace {

constexpr int kWidth = kHas32Registers ? 4 : 2, kRows = 6;
constexpr float kUnit = 0x1p-30F;

/// One rank's work on one layer.
template <typename T>
class Layer {
public:
  Layer(Job &job, ProcessGroup &group, int64_t layer)
      : job(job), group(group), size(job.rows * kOutputs),
        weights(job.weights + layer * job.depth * kOutputs), own(blocksOf(group.rank)),
        shown(job.shown[group.rank].data()), result(job.results[group.rank].data()) {}

  void run() {
    constexpr std::array kWays{&Layer::usual, &Layer::gather, &Layer::fixedPoint, &Layer::tree};
    (this->*kWays[static_cast<size_t>(job.way)])();
    group.barrier();
  }

private:
  Span blocksOf(int rank) const { return shareOf(job.depth / job.block, rank, group.size); }

  /// Calls `use(block, place in the result, place in the tile, sums)` for each `step` blocks.
  template <typename Use>
  void multiply(const float *input, Span panels, Span blocks, int64_t step, const Use &use) {
    int64_t length = (blocks.end - blocks.begin) * job.block * kPanel;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const float *ahead = weights + ((panel + 1) * job.depth + blocks.begin * job.block) * kPanel;
      int64_t lines = job.rows > 1 ? ceilDiv(length / kLineWords, ceilDiv(job.rows, kRows)) : 0;
      for (int64_t row = 0; row < job.rows; row += kRows)
        withCount<kRows>(job.rows - row, [&](auto count) {
          for (int64_t line = 0; line < lines; ++line, ahead += kLineWords)
            __builtin_prefetch(ahead, 0, 2);
          for (int64_t lane = 0; lane < kPanel; lane += kWidth * kLanes)
            for (int64_t block = blocks.begin; block < blocks.end; block += step) {
              std::array<const float *, count> left;
              for (size_t i = 0; i < left.size(); ++i)
                left[i] = input + (row + i) * (job.depth + kLineWords) + block * job.block;
              multiplyRows<T, kWidth>(
                  left, weights + (panel * job.depth + block * job.block) * kPanel + lane, kPanel,
                  step * job.block, [=](size_t i, int64_t at, Vec sums) HWY_ATTR {
                    use(block, (row + i) * kOutputs + panel * kPanel + lane + at, i * kPanel + at,
                        sums);
                  });
            }
        });
    }
  }

  void multiplyInto(float *to, const float *input, Span panels, Span blocks) {
    multiply(input, panels, blocks, blocks.end - blocks.begin,
             [to](int64_t, int64_t place, int64_t, Vec sums) HWY_ATTR { store(sums, to + place); });
  }

  void usual() {
    multiplyInto(shown, job.input, {0, kOutputs / kPanel}, own);
    group.barrier();
    fillRow(result, size, [&](int64_t i) HWY_ATTR {
      Vec sum = splat(0);
      for (const std::vector<float> &term : job.shown)
        sum += load(term.data() + i);
      return sum;
    });
  }

  /// Copies each rank's columns, in units of `unit`, of rows that are `pitch` apart.
  void allGather(float *to, int64_t offset, int64_t units, int64_t unit, int64_t pitch) {
    group.barrier();
    for (int rank = 0; rank < group.size; ++rank)
      for (int64_t row = 0; row < job.rows; ++row) {
        auto [begin, end] = shareOf(units, rank, group.size);
        std::copy_n(&job.shown[rank][offset + row * pitch + begin * unit], (end - begin) * unit,
                    to + row * pitch + begin * unit);
      }
  }

  void gather() {
    int64_t pitch = job.depth + kLineWords, blocks = job.depth / job.block;
    for (int64_t row = 0; row < job.rows; ++row)
      std::copy_n(job.input + row * pitch + own.begin * job.block,
                  (own.end - own.begin) * job.block,
                  shown + size + row * pitch + own.begin * job.block);
    allGather(result + size, size, blocks, job.block, pitch);
    multiplyInto(shown, result + size, shareOf(kOutputs / kPanel, group.rank, group.size),
                 {0, blocks});
    allGather(result, 0, kOutputs / kPanel, kPanel, kOutputs);
  }

  /// Doubles hold whole numbers of kUnit exactly, and add as fast as integers.
  void fixedPoint() {
    multiply(job.input, {0, kOutputs / kPanel}, own, 1,
             [own = own, totals = job.fixed[group.rank].data(),
              tile = wide.data()](int64_t block, int64_t place, int64_t at, Vec sums) HWY_ATTR {
               std::array<float, kLanes> units;
               store(hn::Round(sums * splat(1 / kUnit)), units.data());
               double *to = block + 1 == own.end ? totals + place : tile + at;
               std::array<double, kLanes> next;
               for (int64_t i = 0; i < kLanes; ++i)
                 next[i] = units[i] + (block == own.begin ? 0 : tile[at + i]);
               std::ranges::copy(next, to);
             });
    group.barrier();
    for (int64_t at = 0; at < size; at += kLanes) {
      std::array<double, kLanes> sums{};
      for (const std::vector<double> &term : job.fixed)
        for (int64_t i = 0; i < kLanes; ++i)
          sums[i] += term[at + i];
      for (int64_t i = 0; i < kLanes; ++i)
        result[at + i] = static_cast<float>(sums[i]) * kUnit;
    }
  }

  void tree() {
    // For each block, the node that it ends, or -1, and the levels that it completes.
    std::array<std::pair<int64_t, int>, 128> roles;
    for (int64_t number = 0; Span node : nodesOf(own)) {
      for (int64_t block = node.begin; block < node.end; ++block)
        roles[block] = {block + 1 == node.end ? number : -1,
                        std::countr_one<uint64_t>(block - node.begin)};
      ++number;
    }
    multiply(job.input, {0, kOutputs / kPanel}, own, 1,
             [&roles, shown = shown, size = size,
              stack = levels.data()](int64_t block, int64_t place, int64_t at, Vec sums) HWY_ATTR {
               auto [node, height] = roles[block];
               for (int level = 0; level < height; ++level)
                 sums += load(stack + level * kRows * kPanel + at);
               store(sums, node >= 0 ? shown + node * size + place
                                     : stack + height * kRows * kPanel + at);
             });
    group.barrier();
    // All ranks' nodes, each with the number of earlier ones that it then joins.
    std::vector<std::pair<const float *, int>> nodes;
    std::vector<int64_t> open;
    for (int rank = 0; rank < group.size; ++rank)
      for (int64_t number = 0; Span node : nodesOf(blocksOf(rank))) {
        nodes.emplace_back(&job.shown[rank][number++ * size], 0);
        int64_t width = node.end - node.begin;
        for (; !open.empty() && open.back() == width; open.pop_back(), width *= 2)
          ++nodes.back().second;
        open.push_back(width);
      }
    nodes.back().second += static_cast<int>(open.size()) - 1;
    fillRow(result, size, [&](int64_t i) HWY_ATTR {
      std::array<Vec, 8> stack;
      size_t count = 0;
      for (auto [values, joins] : nodes) {
        Vec sum = load(values + i);
        for (; joins > 0; --joins)
          sum += stack[--count];
        stack[count++] = sum;
      }
      return stack[0];
    });
  }

  Job &job;
  ProcessGroup &group;
  int64_t size;
  const float *weights;
  Span own;
  float *shown, *result;
  HWY_ALIGN std::array<double, kRows * kPanel> wide;
  HWY_ALIGN std::array<float, 8 * kRows * kPanel> levels;
};

void runLayers(Job &job, ProcessGroup &group) {
  for (int64_t layer = 0; layer < job.layers; ++layer)
    job.hasBf16 ? Layer<DotPair>(job, group, layer).run() : Layer<float>(job, group, layer).run();
}

} // namespace
} // namespace kerf::runtime::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kerf::runtime::cpu {
namespace {

HWY_EXPORT(runLayers);

/// Returns the seconds, and leaves the last layer's result in `job`.
double runOn(Job &job, int ranks) {
  int64_t size = job.rows * kOutputs;
  job.shown.resize(ranks, std::vector<float>(12 * size));
  job.results.resize(ranks, std::vector<float>(3 * size));
  job.fixed.resize(ranks, std::vector<double>(size));
  auto groups = createThreadGroups(ranks, /*spins=*/ranks <= 2);
  auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (auto &group : groups)
      threads.emplace_back([&] { HWY_DYNAMIC_DISPATCH(runLayers)(job, *group); });
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<float> resultOf(const Job &like, Way way, int ranks) {
  Job job{way, like.rows, like.depth, like.block, 1, like.input, like.weights, like.hasBf16};
  runOn(job, ranks);
  job.results[0].resize(job.rows * kOutputs);
  return job.results[0];
}

bool hasSameBits(const Job &like, Way way) {
  std::vector<float> own = resultOf(like, way, 1);
  if (!std::ranges::equal(own, resultOf(like, Way::Usual, 1),
                          [](float a, float b) { return std::abs(a - b) < 1e-3; }))
    fail(ErrorCode::DeviceFailure, "way ", static_cast<int>(way), " gives other sums");
  return std::ranges::all_of(std::array{2, 3, 5, 7},
                             [&](int ranks) { return resultOf(like, way, ranks) == own; });
}

void measure() {
  constexpr int64_t kWords = 1 << 27, kRounds = 21;
  HostPages pages(4 * kWords);
  pages.preferHugePages();
  // Each word is a number of up to 2 in size, as an f32 and as both of its halves.
  std::generate_n(reinterpret_cast<uint32_t *>(pages.data()), kWords,
                  [dice = std::minstd_rand(std::random_device()())]() mutable {
                    return (dice() * 3 & 0x83ff83ff) | 0x3c003c00;
                  });
  const auto *words = reinterpret_cast<const float *>(pages.data());
  bool hasBf16 = createCpuDevice(*createThreadGroups(1, false)[0], {})->roundsToBf16();
  std::puts("The time at tp=2 over the usual way's. * marks other bits on 1, 2, 3, 5 or 7 ranks.\n"
            "| Inputs | Block | Rows | Usual | Gather | Fixed point | Tree |");
  for (auto [inputs, block] : {std::pair(2048, 64), {5632, 64}, {5632, 256}}) {
    for (int64_t rows : {1, 128}) {
      int64_t depth = inputs / 2, layers = (kWords / (depth * kOutputs) - 1) / (rows > 1 ? 2 : 1);
      Job job{Way::Usual, rows, depth, block / 2, layers, words, words + depth * kOutputs, hasBf16};
      std::array<std::vector<double>, 4> ratios;
      for (int round = 0; round < kRounds; ++round) {
        std::array<double, 4> seconds;
        for (size_t turn = 0; turn < 4; ++turn) {
          job.way = static_cast<Way>((round + turn) % 4);
          seconds[(round + turn) % 4] = runOn(job, 2);
        }
        for (size_t way = 0; way < 4; ++way)
          ratios[way].push_back(seconds[way] / seconds[0]);
      }
      std::printf("| %d | %d | %ld |", inputs, block, rows);
      for (size_t way = 0; way < 4; ++way) {
        std::ranges::sort(ratios[way]);
        std::printf(" %.2f (%.2f to %.2f)%s |", ratios[way][kRounds / 2], ratios[way].front(),
                    ratios[way].back(), hasSameBits(job, static_cast<Way>(way)) ? "" : " *");
      }
      std::puts("");
    }
  }
}

} // namespace
} // namespace kerf::runtime::cpu

int main() { kerf::runtime::cpu::measure(); } // NOLINT(bugprone-exception-escape): a fault ends it
#endif
