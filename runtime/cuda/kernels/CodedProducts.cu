// A few rows times a quantised matrix, which is bound by reading the codes. A block takes 16 output
// features, its warps share out the inputs, and each thread decodes 16 bytes of two features
// straight into a tensor core's operand. A product's terms may come in any order, so no thread
// needs another's.
#include "cuda/kernels/Stack.cuh"

namespace kerf::runtime::cuda {
namespace {

constexpr int kMostWarps = 8, kFeatures = 16, kTileRows = 8;

/// A run of 16-bit elements.
struct Pairs {
  uint32_t at[kRun / 2];
};

template <typename T>
__device__ inline Pairs pack(const Floats<kRun> &values) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < kRun / 2; ++i)
    pairs.at[i] = packPair<T>(values.at[2 * i], values.at[2 * i + 1]);
  return pairs;
}

/// For scales that T holds, two codes at a time. It rounds as `decodeRun` and `pack` do.
template <typename T>
__device__ inline Pairs decodeNibbles(uint32_t word, Affine group) {
  constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
  // The first is a power of two whose last place is 1.
  constexpr uint32_t kBoth = 0x10001, kWhole = (kIsBf16 ? 0x4300 : 0x6400) * kBoth,
                     kOne = (kIsBf16 ? 0x3f80 : 0x3c00) * kBoth, kSign = 0x8000 * kBoth;
  uint32_t scale = packPair<T>(group.scale, group.scale),
           start = kSign | kWhole | group.zero * kBoth;
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < kRun / 2; ++i) {
    uint32_t codes = (word >> (4 * i) & 15 * kBoth) | kWhole;
    pairs.at[i] = ptx::multiplyAddPairs<kIsBf16>(ptx::multiplyAddPairs<kIsBf16>(codes, kOne, start),
                                                 scale, kSign);
  }
  return pairs;
}

template <typename T, CodeType Type, int Tiles>
class CodeTile {
public:
  __device__ CodeTile(const Product &op, int first, int count) : op(op), first(first) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      records[half] = op.weight.rowAt(op.matrix(), min(featureOf(half), op.weight.rows - 1));
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      int row = first + tile * kTileRows + lane() / 4;
      inputs[tile] = row < count ? op.startOf<T>(op.in, row) : nullptr;
    }
  }

  __device__ void run() {
    int runs = op.weight.depth / kRun, stride = threadCount() / kWarp * 4 * kLoadRuns;
    int own = lane() % 4 * kLoadRuns, start = threadIndex() / kWarp * 4 * kLoadRuns;
    for (Loaded next = fetch(start + own); start < runs; start += stride) {
      Loaded codes = next;
      next = fetch(start + stride + own);
      multiply(codes, start + own, runs);
    }
    finish();
  }

private:
  static constexpr int kLoadRuns = kHasNibbles<Type> ? 4 : 2;
  static constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;

  struct Loaded {
    uint32_t words[2][4];
    Affine groups[2];
  };

  __device__ static int lane() { return threadIndex() % kWarp; }
  __device__ static int featureOf(int half) {
    return static_cast<int>(blockIdx.x) * kFeatures + half * 8 + lane() / 4;
  }

  __device__ Loaded fetch(int run) const {
    Loaded loaded{};
    if (run * kRun >= op.weight.depth)
      return loaded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 raw = reinterpret_cast<const uint4 *>(records[half])[run / kLoadRuns];
      loaded.words[half][0] = raw.x;
      loaded.words[half][1] = raw.y;
      loaded.words[half][2] = raw.z;
      loaded.words[half][3] = raw.w;
      loaded.groups[half] = op.weight.groupOf(records[half], run);
    }
    return loaded;
  }

  __device__ Pairs decode(const uint32_t (&words)[4], int index, Affine group) const {
    if (Type == CodeType::Int4 &&
        op.weight.scaleType == (kIsBf16 ? ScaleType::BF16 : ScaleType::F16))
      return decodeNibbles<T>(words[index], group);
    return pack<T>(
        decodeRun<Type>(words[index * 4 / kLoadRuns], words[(2 * index + 1) % 4], group));
  }

  __device__ Pairs readInputs(const T *row, int position) const {
    if (!row)
      return {};
    if (op.weight.order || position + kRun > op.weight.columns ||
        reinterpret_cast<uintptr_t>(row) % 16 != 0)
      return pack<T>(op.weight.readInputs(op.matrix(), row, position));
    uint4 raw = *reinterpret_cast<const uint4 *>(row + position);
    return {{raw.x, raw.y, raw.z, raw.w}};
  }

  __device__ void multiply(Loaded &codes, int firstRun, int runs) {
#pragma unroll
    for (int index = 0; index < kLoadRuns; ++index) {
      int run = firstRun + index;
      Pairs weights[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (index > 0 && !op.weight.isCoarse && run < runs)
          codes.groups[half] = op.weight.groupOf(records[half], run);
        weights[half] = decode(codes.words[half], index, codes.groups[half]);
      }
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        Pairs x = readInputs(inputs[tile], run * kRun);
#pragma unroll
        for (int i = 0; i < kRun / 2; i += 2) {
          uint32_t left[] = {weights[0].at[i], weights[1].at[i], weights[0].at[i + 1],
                             weights[1].at[i + 1]};
          ptx::multiplyAdd<kIsBf16>(sums[tile], left, x.at[i], x.at[i + 1]);
        }
      }
    }
  }

  /// Adds up the warps' sums, in their order.
  __device__ void finish() const {
    __shared__ float partial[kMostWarps][Tiles * 4][kWarp];
    int warp = threadIndex() / kWarp, warps = threadCount() / kWarp;
    __syncthreads(); // The rows before these may still be read.
#pragma unroll
    for (int i = 0; i < Tiles * 4; ++i)
      partial[warp][i][lane()] = sums[i / 4][i % 4];
    __syncthreads();
    for (int i = warp; i < Tiles * 4; i += warps) {
      float sum = 0;
      for (int other = 0; other < warps; ++other)
        sum += partial[other][i][lane()];
      op.write<T>(first + i / 4 * kTileRows + lane() % 4 * 2 + i % 2, featureOf(i % 4 / 2), sum);
    }
  }

  const Product &op;
  int first;
  const std::byte *records[2];
  const T *inputs[Tiles];
  float sums[Tiles][4] = {};
};

template <typename T, CodeType Type, int Tiles>
__global__ void __launch_bounds__(kMostWarps *kWarp, 2) multiplyCodes(Product op) {
  ptx::awaitPredecessor();
  for (int first = 0, count = op.count(); first < count; first += Tiles * kTileRows)
    CodeTile<T, Type, Tiles>(op, first, count).run();
}

template <typename T, int Tiles>
auto kernelFor(CodeType type) {
  return std::array{
      multiplyCodes<T, CodeType::E4M3, Tiles>, multiplyCodes<T, CodeType::E2M1, Tiles>,
      multiplyCodes<T, CodeType::Int4, Tiles>, multiplyCodes<T, CodeType::Int8, Tiles>}
      .at(static_cast<size_t>(type));
}

} // namespace

void launchCodes(const Product &op, int64_t matrices, const Context &context) {
  auto choose = [&]<typename T>(T) {
    return op.groups.capacity <= kTileRows ? kernelFor<T, 1>(op.weight.codes)
                                           : kernelFor<T, 3>(op.weight.codes);
  };
  // A warp has at least two loads, so that one is under way while it works on the other.
  int64_t warps = ceilDiv(op.weight.depth * bitsOf(op.weight.codes) / 8, 128);
  start(op.in.view.type == DType::BF16 ? choose(Bf16()) : choose(F16()),
        gridOf(ceilDiv(op.weight.rows, kFeatures), matrices),
        threadsFor(warps * kWarp, int64_t{kMostWarps} * kWarp), 0, context, op);
}

} // namespace kerf::runtime::cuda
