#include "core/Step.h"

#include <algorithm>
#include <cstring>

namespace kerf::runtime {
namespace {

template <typename T>
constexpr int64_t kWords = sizeof(T) / sizeof(int32_t); // NOLINT(bugprone-sizeof-expression)

template <typename T>
void append(StepWords &words, std::span<const T> items) {
  size_t start = words.size();
  words.resize(start + items.size() * kWords<T>);
  if (!items.empty())
    std::memcpy(&words[start], items.data(), items.size_bytes());
}

template <typename T>
void take(const int32_t *&cursor, const T *&array, int64_t count) {
  array = reinterpret_cast<const T *>(cursor);
  cursor += count * kWords<T>;
}

} // namespace

StepView viewStep(const StepWords &words, const int32_t *copy) {
  StepView step{{words[0], words[1], words[2], words[3], words[4]}};
  const int32_t *cursor = copy + kWords<StepCounts>;
  take(cursor, step.tokens, step.rows);
  take(cursor, step.positions, step.rows);
  take(cursor, step.lengths, step.rows);
  take(cursor, step.firstPages, step.rows);
  take(cursor, step.outputRows, step.outputs);
  take(cursor, step.sampling, step.outputs);
  take(cursor, step.chunkList, step.chunks);
  step.pages = cursor;
  return step;
}

int64_t StepLimits::words() const {
  return kWords<StepCounts> + 4 * rows + (1 + kWords<Sampling>)*outputs +
         (kWords<Chunk> + requestPages) * requests;
}

StepBuilder::StepBuilder(const StepLimits &limits) {
  for (auto *perRow : {&tokens, &positions, &lengths, &firstPages, &outputRows})
    perRow->reserve(limits.rows);
  sampling.reserve(limits.outputs);
  chunks.reserve(limits.requests);
  pages.reserve(limits.requests * limits.requestPages);
}

void StepBuilder::clear() {
  sizes = {};
  for (auto *list : {&tokens, &positions, &lengths, &firstPages, &outputRows, &pages})
    list->clear();
  sampling.clear();
  chunks.clear();
}

int32_t StepBuilder::add(std::span<const int32_t> newTokens, int32_t position,
                         std::span<const int32_t> requestPages, int32_t later) {
  int32_t firstRow = sizes.rows;
  auto count = static_cast<int32_t>(newTokens.size());
  if (count == 1 && chunks.empty()) {
    ++sizes.singles;
  } else {
    chunks.push_back({firstRow, count});
    ++sizes.chunks;
    sizes.longestChunk = std::max(sizes.longestChunk, count);
  }
  lengths.insert(lengths.end(), count, position + count + later);
  for (int32_t token : newTokens) {
    tokens.push_back(token);
    positions.push_back(position++);
    firstPages.push_back(static_cast<int32_t>(pages.size()));
  }
  auto used = requestPages.first((position + kPageTokens - 1) / kPageTokens);
  pages.insert(pages.end(), used.begin(), used.end());
  sizes.rows += count;
  return firstRow;
}

void StepBuilder::addOutput(int32_t row, const Sampling &how) {
  outputRows.push_back(row);
  sampling.push_back(how);
  ++sizes.outputs;
}

void StepBuilder::pad(int32_t rows, int32_t scratchPage) {
  constexpr int32_t kToken = 0;
  while (sizes.rows < rows)
    addOutput(add({&kToken, 1}, 0, {&scratchPage, 1}), {});
}

void StepBuilder::write(StepWords &words) const {
  words.clear();
  append<StepCounts>(words, {&sizes, 1});
  for (const auto *list : {&tokens, &positions, &lengths, &firstPages, &outputRows})
    append<int32_t>(words, *list);
  append<Sampling>(words, sampling);
  append<Chunk>(words, chunks);
  append<int32_t>(words, pages);
}

} // namespace kerf::runtime
