// Attention to a latent, with the linears around it. It has two equal forms. Folded, the linears
// apply to each query and result, and all heads read the wide latent. Expanded, they make each
// head's narrow keys and values anew, which is less work where many queries share them.
#include "cpu/Kernels.h"

#include <numeric>
#include <utility>

namespace kerf::runtime::cpu {
namespace {

/// So many keys are expanded at a time, which keeps them in the second-level cache.
constexpr int64_t kSegmentKeys = 3 * kBlockRows;
static_assert(kBlockRows % kPageTokens == 0);

constexpr auto kCounting = [] {
  std::array<int32_t, kSegmentKeys> numbers{};
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}();

View floatRows(float *data, int64_t width) {
  return {reinterpret_cast<std::byte *>(data), roundUp(width, 16), width};
}

/// The first `width` of the columns that belong to `head`.
View headOf(View all, int64_t heads, int64_t head, int64_t width) {
  all.data += head * (all.width / heads) * sizeOf(DType::F32);
  all.width = width;
  return all;
}

int64_t sharedSize(const Attention &kernel) { return kernel.headSize - kernel.valueSize; }

const float *sharedQueryOf(const Attention &kernel, int64_t row, int64_t head) {
  return rowOf(kernel.linears.sharedQuery, row) + head * sharedSize(kernel);
}

/// One head of the expanded form, without its buffers.
Attention expandedForm(const Attention &kernel) {
  return {.headSize = kernel.linears.key.rows + sharedSize(kernel),
          .scale = kernel.scale,
          .cacheType = kernel.cacheType,
          .softCap = kernel.softCap,
          .valueSize = kernel.linears.value.rows};
}

/// A thread's scratch memory, for up to `rows` queries. It starts with what other kernels use.
struct Workspace {
  /// Without `start`, it only counts the floats.
  Workspace(const Attention &kernel, int64_t rows, float *start) : head(expandedForm(kernel)) {
    auto take = [&](int64_t count) {
      int64_t first = std::exchange(floats, floats + roundUp(count, 16));
      return start ? start + first : nullptr;
    };
    auto takeRows = [&](int64_t count, int64_t width) {
      return floatRows(take(count * roundUp(width, 16)), width);
    };
    take(std::max({scratchFloats(kernel), scratchFloats(head), kDecodedFloats}));
    packed = take(kPackedFloats);
    latents = takeRows(kBlockRows, kernel.headSize);
    head.key = takeRows(kBlockRows, head.headSize);
    head.value = takeRows(kBlockRows, head.valueSize);
    head.query = takeRows(rows, head.headSize);
    head.out = takeRows(rows, head.valueSize);
    head.logSumExps = takeRows(rows, 2);
    head.cache = reinterpret_cast<std::byte *>(
        take(kSegmentKeys / kPageTokens * head.pageBytes() / sizeOf(DType::F32)));
    positions = reinterpret_cast<int32_t *>(take(rows));
    zeros = reinterpret_cast<int32_t *>(take(std::max(rows, kBlockRows)));
  }

  int64_t floats = 0;
  /// Its cache has one segment. Beside a segment's log-sum-exp stands that of all before it.
  Attention head;
  View latents;
  float *packed;
  int32_t *positions, *zeros;
};

/// Calls `body(head, workspace, alone)`, where `alone` runs kernels on the calling thread.
template <typename Body>
void forEachHead(const Attention &kernel, int64_t rows, Context &context, const Body &body) {
  context.pool.forEach(kernel.heads(), [&](int64_t head, int thread) {
    Workspace workspace(kernel, rows, context.scratchOf(thread));
    ThreadPool caller(1, /*spins=*/false);
    Context alone{caller, context.roundsInputs, context.isReproducible, workspace.packed,
                  context.scratchOf(thread)};
    body(head, workspace, alone);
  });
}

/// A matmul writes whole vectors, so its results go through `spare`.
void project(const Matrix &weight, std::span<const int32_t> rows, const View &in, const View &out,
             View spare, Context &context) {
  spare.width = out.width;
  std::array<float *, kBlockRows> inputs;
  for (size_t first = 0; first < rows.size(); first += kBlockRows) {
    std::span some = rows.subspan(first, std::min<size_t>(rows.size() - first, kBlockRows));
    std::ranges::transform(some, inputs.begin(), [&](int32_t row) { return rowOf(in, row); });
    multiply({{in, weight, nullptr, spare}, inputs.data()}, std::ssize(some), context);
    for (int64_t index = 0; index < std::ssize(some); ++index)
      std::copy_n(rowOf(spare, index), out.width, rowOf(out, some[index]));
  }
}

void foldQueries(const Attention &kernel, const View &folded, Context &context) {
  const Matrix &stack = kernel.linears.query;
  forEachHead(kernel, 0, context, [&](int64_t head, Workspace &workspace, Context &alone) {
    View out = headOf(folded, stack.count, head, stack.rows);
    project(matrixOf(stack, head), context.foldedRows,
            headOf(kernel.query, stack.count, head, stack.columns), out, workspace.latents, alone);
    for (int32_t row : context.foldedRows)
      std::copy_n(sharedQueryOf(kernel, row, head), sharedSize(kernel),
                  rowOf(out, row) + out.width);
  });
}

void unfoldResults(const Attention &kernel, const View &folded, Context &context) {
  const Matrix &stack = kernel.linears.value;
  forEachHead(kernel, 0, context, [&](int64_t head, Workspace &workspace, Context &alone) {
    project(matrixOf(stack, head), context.foldedRows,
            headOf(folded, stack.count, head, stack.columns),
            headOf(kernel.out, stack.count, head, stack.rows), workspace.head.value, alone);
  });
}

/// Fills the workspace's cache with the keys and values of the positions [begin, end).
void expand(const Attention &kernel, const HeadPages &pages, int64_t head, int64_t begin,
            int64_t end, const Workspace &workspace, Context &alone) {
  const auto &[query, key, value, sharedQuery] = kernel.linears;
  View latents = workspace.latents, ownKeys = workspace.head.key;
  latents.width = kernel.valueSize;
  ownKeys.width = key.rows;
  int64_t bytes = kernel.headSize * sizeOf(kernel.cacheType);
  for (int64_t first = begin; first < end; first += kBlockRows) {
    int64_t count = std::min(kBlockRows, end - first);
    for (int64_t slot = first; slot < first + count; ++slot)
      convert(kernel.cacheType, pages.at<std::byte>(slot) + slot % kPageTokens * bytes, DType::F32,
              rowOf(latents, slot - first), kernel.headSize);
    multiply({{latents, matrixOf(key, head), nullptr, ownKeys}}, count, alone);
    multiply({{latents, matrixOf(value, head), nullptr, workspace.head.value}}, count, alone);
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(rowOf(latents, row) + latents.width, sharedSize(kernel),
                  rowOf(ownKeys, row) + ownKeys.width);
    StepView step{{.rows = static_cast<int32_t>(count)}};
    step.positions = step.lengths = &kCounting[first - begin];
    step.firstPages = workspace.zeros;
    step.pages = kCounting.data();
    appendToCache(workspace.head, step, alone);
  }
}

/// Joins the softmax of a segment with that of the keys before it.
void mergeSegment(const Attention &head, int64_t row, float *total) {
  float *logSumExps = rowOf(head.logSumExps, row), own = logSumExps[0], earlier = logSumExps[1];
  logSumExps[1] = std::max(own, earlier) + std::log1p(std::exp(-std::abs(own - earlier)));
  float share = std::exp(own - logSumExps[1]), rest = std::exp(earlier - logSumExps[1]);
  std::transform(total, total + head.valueSize, rowOf(head.out, row), total,
                 [=](float old, float added) { return old * rest + added * share; });
}

void attendExpanded(const Attention &kernel, const StepView &step, Chunk chunk, Context &context) {
  int64_t start = step.positions[chunk.firstRow], keys = start + chunk.rows;
  HeadPages pages(kernel, step, chunk.firstRow, 0);
  forEachHead(kernel, chunk.rows, context, [&](int64_t head, Workspace &workspace, Context &alone) {
    Attention &own = workspace.head;
    own.phase = Attention::Phase::Attend;
    View queries = headOf(kernel.query, kernel.heads(), head, kernel.linears.key.rows);
    View out = headOf(kernel.out, kernel.heads(), head, own.valueSize);
    std::fill_n(workspace.zeros, std::max<int64_t>(chunk.rows, kBlockRows), 0);
    for (int32_t row = 0; row < chunk.rows; ++row) {
      std::copy_n(
          sharedQueryOf(kernel, chunk.firstRow + row, head), sharedSize(kernel),
          std::copy_n(rowOf(queries, chunk.firstRow + row), queries.width, rowOf(own.query, row)));
      std::fill_n(rowOf(out, chunk.firstRow + row), out.width, 0);
      rowOf(own.logSumExps, row)[1] = -INFINITY;
    }
    for (int64_t begin = 0; begin < keys; begin += kSegmentKeys) {
      int64_t end = std::min(keys, begin + kSegmentKeys);
      expand(kernel, pages, head, begin, end, workspace, alone);
      // A query that comes after the segment sees as much of it as its last token does.
      auto first = static_cast<int32_t>(std::max<int64_t>(begin - start, 0));
      for (int32_t row = first; row < chunk.rows; ++row)
        workspace.positions[row] = static_cast<int32_t>(std::min(start + row, end - 1) - begin);
      Chunk seeing{first, chunk.rows - first};
      StepView segment{{.rows = chunk.rows, .chunks = 1}};
      segment.positions = workspace.positions;
      segment.firstPages = workspace.zeros;
      segment.pages = kCounting.data();
      segment.chunkList = &seeing;
      run(own, segment, alone);
      for (int32_t row = first; row < chunk.rows; ++row)
        mergeSegment(own, row, rowOf(out, chunk.firstRow + row));
    }
  });
}

/// By the multiplications of the busiest thread.
bool isFasterExpanded(const Attention &kernel, int64_t start, int64_t rows,
                      const Context &context) {
  Attention head = expandedForm(kernel);
  auto count = [&](int64_t projected, const Attention &form) {
    int64_t linears = kernel.valueSize * (kernel.linears.key.rows + kernel.linears.value.rows);
    int64_t pairs = rows * start + rows * rows / 2;
    return static_cast<double>(projected * linears) +
           static_cast<double>(pairs) * static_cast<double>(form.headSize + form.valueSize);
  };
  return !context.isReproducible &&
         count(start + rows, head) *
                 static_cast<double>(roundUp(kernel.heads(), context.pool.size())) <
             count(rows, kernel) * static_cast<double>(kernel.heads());
}

} // namespace

int64_t scratchFloats(const Attention &kernel, int64_t rows) {
  return Workspace(kernel, rows, nullptr).floats;
}

int64_t foldedFloats(const Attention &kernel, int64_t rows) {
  return rows * (roundUp(kernel.heads() * kernel.headSize, 16) +
                 roundUp(kernel.heads() * kernel.valueSize, 16));
}

void attendThroughLinears(const Attention &kernel, const StepView &step, Context &context) {
  Attention folded = kernel;
  folded.linears = {};
  folded.query = floatRows(context.folded, kernel.heads() * kernel.headSize);
  folded.out = floatRows(rowOf(folded.query, step.rows), kernel.heads() * kernel.valueSize);
  if (std::exchange(folded.phase, Attention::Phase::Attend) != Attention::Phase::Attend)
    appendToCache(folded, step, context);

  auto expands = [&](Chunk chunk) {
    return isFasterExpanded(kernel, step.positions[chunk.firstRow], chunk.rows, context);
  };
  std::vector<int32_t> &rows = context.foldedRows;
  auto fold = [&](Chunk chunk) {
    rows.resize(rows.size() + chunk.rows);
    std::iota(rows.end() - chunk.rows, rows.end(), chunk.firstRow);
  };
  rows.clear();
  fold({0, step.singles});
  std::span chunks(step.chunkList, step.chunks);
  for (Chunk chunk : chunks) {
    if (expands(chunk))
      attendExpanded(kernel, step, chunk, context);
    else
      fold(chunk);
  }
  if (rows.empty())
    return;

  foldQueries(kernel, folded.query, context);
  StepView part = step;
  part.chunks = 0;
  run(folded, part, context);
  part.singles = 0;
  part.chunks = 1;
  for (const Chunk &chunk : chunks) {
    part.chunkList = &chunk;
    if (!expands(chunk))
      run(folded, part, context);
  }
  unfoldResults(kernel, folded.out, context);
}

} // namespace kerf::runtime::cpu
