#include "hal/Step.h"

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
  StepView step{{words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]}};
  const int32_t *cursor = copy + kWords<StepCounts>;
  take(cursor, step.tokens, step.rows);
  take(cursor, step.positions, step.rows);
  take(cursor, step.lengths, step.rows);
  take(cursor, step.firstPages, step.rows);
  take(cursor, step.firstWindowPages, step.rows);
  take(cursor, step.stateSlots, step.rows);
  take(cursor, step.outputRows, step.outputs);
  take(cursor, step.sampling, step.outputs);
  take(cursor, step.chunkList, step.chunks);
  take(cursor, step.copyList, step.slotCopies);
  step.pages = cursor;
  return step;
}

void appendReplicaCounts(std::span<StepWords> round) {
  for (StepWords &words : round) {
    for (const StepWords &other : round) {
      StepCounts counts = viewStep(other, other.data());
      words.insert(words.end(), {counts.rows, counts.outputs});
    }
  }
}

int32_t countOfReplica(const StepWords &words, int replica, int replicas, bool outputs) {
  return words.end()[2 * (replica - replicas) + outputs];
}

int64_t StepLimits::words() const {
  return kWords<StepCounts> + 6 * rows + (1 + kWords<Sampling>)*outputs +
         (kWords<Chunk> + 2 * kWords<SlotCopy> + 2 * requestPages) * requests +
         kWords<Adjustment> * adjustments + 2 * replicas;
}

StepBuilder::StepBuilder(const StepLimits &limits)
    : pageTokens(limits.pageTokens), maxAdjustments(limits.adjustments) {
  for (auto *perRow :
       {&tokens, &positions, &lengths, &firstPages, &firstWindowPages, &stateSlots, &outputRows})
    perRow->reserve(limits.rows);
  sampling.reserve(limits.outputs);
  chunks.reserve(limits.requests);
  copies.reserve(2 * limits.requests);
  pages.reserve(2 * limits.requests * limits.requestPages +
                kWords<Adjustment> * limits.adjustments);
}

void StepBuilder::clear() {
  sizes = {};
  adjustmentCount = slots = 0;
  for (auto *list : {&tokens, &positions, &lengths, &firstPages, &firstWindowPages, &stateSlots,
                     &outputRows, &pages})
    list->clear();
  sampling.clear();
  chunks.clear();
  copies.clear();
}

int32_t StepBuilder::add(std::span<const int32_t> newTokens, int32_t position,
                         std::span<const int32_t> requestPages, int32_t later,
                         std::span<const int32_t> windowPages, int32_t stateSlot) {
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
  stateSlots.insert(stateSlots.end(), count, stateSlot);
  for (int32_t token : newTokens) {
    tokens.push_back(token);
    positions.push_back(position++);
  }
  int32_t used = (position + pageTokens - 1) / pageTokens;
  auto start = static_cast<int32_t>(pages.size());
  firstPages.insert(firstPages.end(), count, start);
  firstWindowPages.insert(firstWindowPages.end(), count,
                          windowPages.empty() ? start : start + used);
  for (std::span<const int32_t> list : {requestPages, windowPages})
    if (!list.empty())
      pages.insert(pages.end(), list.begin(), list.begin() + used);
  sizes.rows += count;
  return firstRow;
}

void StepBuilder::addOutput(int32_t row, Sampling how, std::span<const Adjustment> adjustments,
                            std::span<const uint32_t> mask) {
  if (!adjustments.empty()) {
    how.adjustments = static_cast<int32_t>(adjustments.size());
    how.firstAdjustment = static_cast<int32_t>(pages.size());
    append(pages, adjustments);
  }
  if (!mask.empty()) {
    how.firstMaskWord = static_cast<int32_t>(pages.size());
    append(pages, mask);
  }
  if (!adjustments.empty() || !mask.empty())
    how.slot = slots++;
  adjustmentCount += how.adjustments + StepLimits::costOfMask(std::ssize(mask));
  sizes.scores |= how.likeliest >= 0;
  outputRows.push_back(row);
  sampling.push_back(how);
  ++sizes.outputs;
}

void StepBuilder::addCopies(std::span<const SlotCopy> list) {
  copies.insert(copies.end(), list.begin(), list.end());
  sizes.slotCopies = static_cast<int32_t>(copies.size());
}

void StepBuilder::pad(int32_t rows) {
  constexpr int32_t kToken = 0;
  while (sizes.rows < rows)
    addOutput(add({&kToken, 1}, 0, {&kScratchPage, 1}), {});
}

void StepBuilder::write(StepWords &words) const {
  words.clear();
  append<StepCounts>(words, {&sizes, 1});
  for (const auto *list :
       {&tokens, &positions, &lengths, &firstPages, &firstWindowPages, &stateSlots, &outputRows})
    append<int32_t>(words, *list);
  append<Sampling>(words, sampling);
  append<Chunk>(words, chunks);
  append<SlotCopy>(words, copies);
  append<int32_t>(words, pages);
}

} // namespace kerf::runtime
