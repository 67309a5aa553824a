#include "serve/CacheSize.h"

namespace kerf::runtime {
namespace {

/// NCCL allocates for each captured collective, however little memory is left. The planner has the
/// same figure, in lib/Planning/Cost.cpp.
constexpr int64_t kLeastKeptForNccl = 256 << 20;

/// Beyond one for each request.
constexpr int64_t kSpareSlots = 4;

PerPool wantedPages(const SchedulerLimits &limits) {
  const StepLimits &step = limits.step;
  int64_t full = std::min<int64_t>(step.requests * step.requestPages, INT32_MAX - 1);
  return {full,
          std::min(full, step.requests * (limits.windowPages() + 1) +
                             ceilDiv(step.rows, step.pageTokens)),
          step.requests};
}

} // namespace

PerPool affordablePages(const EngineOptions &options, const SchedulerLimits &limits, Target target,
                        bool hasPeers, MemoryInfo memory, PerPool pageBytes) {
  auto [full, windowed, slot] = pageBytes;
  // A GPU keeps a tenth for graphs and libraries; a host keeps half for everything else on it.
  int64_t share = memory.free / memory.sharers;
  int64_t kept = std::max(share / 10, hasPeers ? kLeastKeptForNccl : 0);
  int64_t spare = target == Target::Cuda ? share - kept : share / 2;
  int64_t budget = options.kvMemory ? options.kvMemory : spare - full - windowed - slot;
  PerPool pages = wantedPages(limits), least{1, 1, 1};
  if (options.maxContext)
    least = {limits.step.requestPages, limits.windowPages(), 1};
  int64_t needed = bytesOf(least, pageBytes), room = std::max<int64_t>(budget, 0);
  if (slot > room)
    fail(ErrorCode::OutOfMemory, "the recurrent state of one request needs ", formatBytes(slot),
         " of memory, and there is room for ", formatBytes(room), "; raise --kv-memory");
  if (needed > room)
    fail(ErrorCode::OutOfMemory, "a KV cache for ", least[0] * limits.step.pageTokens,
         " tokens needs ", formatBytes(needed), " of memory, and there is room for ",
         formatBytes(room), "; raise --kv-memory or lower --max-context");
  // Beside pages, slots take at most half of the rest, unless they are for a batch that was asked
  // for. The planner counts on that exception.
  int64_t rest = budget - needed;
  bool isGranted = options.maxBatch && (pages[kSlotPool] - 1) * slot <= rest;
  if (slot > 0 && !isGranted)
    pages[kSlotPool] = std::min(pages[kSlotPool], 1 + rest / (full + windowed > 0 ? 2 : 1) / slot);
  budget -= pages[kSlotPool] * slot;
  // Short requests need as many pages of each kind. What the windows cannot use goes to the others.
  if (windowed > 0)
    pages[kWindowPool] = std::min({pages[kWindowPool], budget / (full + windowed),
                                   (budget - least[kFullPool] * full) / windowed});
  if (full > 0)
    pages[kFullPool] = std::min(pages[kFullPool], (budget - pages[kWindowPool] * windowed) / full);
  // What is left holds snapshots for the prefix cache.
  if (int64_t left = budget - pages[kFullPool] * full - pages[kWindowPool] * windowed;
      limits.sharesPrefixes)
    pages[kSlotPool] +=
        std::min(slot > 0 ? left / slot : INT64_MAX, limits.step.requests + kSpareSlots);
  if (bytesOf(pages, pageBytes) > share)
    fail(ErrorCode::OutOfMemory, "a KV cache of ", formatBytes(bytesOf(pages, pageBytes)),
         " does not fit the ", formatBytes(share), " of memory that is free; lower --kv-memory");
  return pages;
}

void setPages(SchedulerLimits &limits, PerPool pages) {
  auto tokensIfWindowsNeed = [&](int64_t windowPages) {
    bool suffices = limits.window == 0 || pages[kWindowPool] >= windowPages;
    return std::min(pages[kFullPool], pages[suffices ? kFullPool : kWindowPool]) *
           limits.step.pageTokens;
  };
  limits.pages = pages;
  limits.cachedTokens = tokensIfWindowsNeed(wantedPages(limits)[kWindowPool]);
  limits.cacheLimitsContext = tokensIfWindowsNeed(limits.windowPages()) < limits.maxContext;
  limits.maxContext = static_cast<int32_t>(
      std::min<int64_t>(limits.maxContext, tokensIfWindowsNeed(limits.windowPages())));
}

} // namespace kerf::runtime
