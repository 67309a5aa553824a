#include "serve/Cache.h"

#include <ranges>
#include <utility>

namespace kerf::runtime {

bool Prefix::Key::operator<(const Key &other) const {
  if (parent != other.parent)
    return std::less()(parent, other.parent);
  return scope != other.scope ? scope < other.scope
                              : std::ranges::lexicographical_compare(tokens, other.tokens);
}

Cache::Cache(const SchedulerLimits &limits)
    : limits(limits), pools{Pool(limits.pages[kFullPool], limits.idlePages[kFullPool]),
                            Pool(limits.pages[kWindowPool], limits.idlePages[kWindowPool]),
                            Pool(limits.pages[kSlotPool], limits.idlePages[kSlotPool])} {
  copies.reserve(2 * limits.step.requests);
}

PerPool Cache::pagesFor(int64_t tokens) const {
  int64_t pages = ceilDiv(tokens, limits.step.pageTokens);
  return {pages, std::min(pages, limits.windowPages())};
}

int64_t Cache::pagesBehindWindow(int64_t position) const {
  return std::max<int64_t>(position + 1 - limits.window, 0) / limits.step.pageTokens;
}

Prefix::Key Cache::keyOf(const Prefix *parent, std::string_view scope,
                         std::span<const int32_t> tokens, int64_t page) const {
  return {parent, parent ? std::string_view() : scope,
          tokens.subspan(page * limits.step.pageTokens, limits.step.pageTokens)};
}

Cache::Match Cache::match(std::string_view scope, std::span<const int32_t> tokens) {
  Match found;
  path.clear();
  int64_t firstOfRun = 0; // From there on, all have their pages for windows.
  while (found.known < std::ssize(tokens) / limits.step.pageTokens) {
    auto next =
        prefixes.find(keyOf(path.empty() ? nullptr : path.back(), scope, tokens, found.known));
    if (next == prefixes.end())
      break;
    const Prefix &prefix = *path.emplace_back(next->second.get());
    ++found.known;
    if (prefix.pages[kWindowPool] == kScratchPage)
      firstOfRun = found.known;
    if ((limits.window == 0 ||
         firstOfRun <= pagesBehindWindow(found.known * limits.step.pageTokens)) &&
        (!limits.hasSlots() || prefix.pages[kSlotPool] != kScratchPage))
      found.usable = found.known;
  }
  return found;
}

int32_t Cache::take(size_t pool) {
  int32_t victim = pools[pool].victim();
  if (victim == kScratchPage)
    return pools[pool].take();
  Prefix &prefix = *pools[pool].keeperOf(victim);
  for (size_t other = 0; other < pools.size(); ++other)
    if ((other == pool || pool == kFullPool) && prefix.pages[other] != kScratchPage)
      pools[other].forget(std::exchange(prefix.pages[other], kScratchPage));
  if (pool == kFullPool)
    prefixes.erase(prefixes.find(prefix.key()));
  return pools[pool].take();
}

bool Cache::open(Holding &holding, int64_t matched, int64_t tokens, int64_t most, PerPool spare) {
  if (limits.hasSlots() && pools[kSlotPool].free() == 0)
    return false;
  size_t lastPool = limits.window ? kWindowPool : kFullPool;
  holding.shared = matched;
  holding.last = matched ? path[matched - 1] : nullptr;
  holding.passed = limits.window ? pagesBehindWindow(matched * limits.step.pageTokens) : 0;
  PerPool wanted = pagesFor(tokens);
  wanted[kWindowPool] = std::min(wanted[kFullPool], holding.passed + limits.windowPages());
  for (size_t pool = 0; pool <= lastPool; ++pool) {
    holding.pages[pool].reserve(pagesFor(most)[kFullPool]);
    holding.pages[pool].resize(pool == kWindowPool ? holding.passed : 0, kScratchPage);
    for (int64_t page = std::ssize(holding.pages[pool]); page < matched; ++page)
      pools[pool].hold(holding.pages[pool].emplace_back(path[page]->pages[pool]));
    if (wanted[pool] - matched + spare[pool] > pools[pool].free()) {
      close(holding);
      return false;
    }
  }
  for (size_t pool = 0; pool <= lastPool; ++pool)
    while (std::ssize(holding.pages[pool]) < wanted[pool])
      holding.pages[pool].push_back(take(pool));
  if (!limits.hasSlots())
    return true;
  int32_t saved = matched ? holding.last->pages[kSlotPool] : kScratchPage;
  if (matched) { // That counts as a use.
    pools[kSlotPool].hold(saved);
    pools[kSlotPool].release(saved);
  }
  holding.stateSlot = take(kSlotPool);
  // If the snapshot had the last slot, the request has just taken it over.
  if (matched && holding.stateSlot != saved)
    copies.push_back({saved, holding.stateSlot});
  return true;
}

int32_t Cache::extend(Holding &holding, int32_t end) {
  int64_t needed = ceilDiv(end, limits.step.pageTokens), held = needed;
  for (size_t pool = 0; pool <= (limits.window ? kWindowPool : kFullPool); ++pool) {
    while (std::ssize(holding.pages[pool]) < needed && pools[pool].free() > 0)
      holding.pages[pool].push_back(take(pool));
    held = std::min(held, std::ssize(holding.pages[pool]));
  }
  return static_cast<int32_t>(std::min<int64_t>(end, held * limits.step.pageTokens));
}

void Cache::passWindow(Holding &holding, int32_t position) {
  while (limits.window > 0 && holding.passed < pagesBehindWindow(position))
    pools[kWindowPool].release(
        std::exchange(holding.pages[kWindowPool][holding.passed++], kScratchPage));
}

void Cache::share(Holding &holding, std::span<const int32_t> fed) {
  for (; limits.sharesPrefixes && holding.shared < std::ssize(fed) / limits.step.pageTokens;
       ++holding.shared) {
    Prefix::Key key = keyOf(holding.last, holding.scope, fed, holding.shared);
    auto found = prefixes.find(key);
    if (found == prefixes.end()) {
      auto added = std::make_unique<Prefix>(key.parent, std::string(key.scope),
                                            std::vector(key.tokens.begin(), key.tokens.end()));
      key = added->key();
      found = prefixes.emplace(key, std::move(added)).first;
    }
    Prefix &prefix = *(holding.last = found->second.get());
    for (size_t pool = 0; pool <= (limits.window ? kWindowPool : kFullPool); ++pool) {
      int32_t &own = holding.pages[pool][holding.shared], &kept = prefix.pages[pool];
      if (own == kScratchPage)
        continue;
      if (kept == kScratchPage) {
        pools[pool].keep(kept = own, prefix);
      } else { // Another request has computed the same.
        pools[pool].hold(kept);
        pools[pool].release(std::exchange(own, kept));
      }
    }
  }
}

void Cache::snapshot(const Holding &holding) {
  if (!holding.last || holding.last->pages[kSlotPool] != kScratchPage ||
      pools[kSlotPool].free() == 0)
    return;
  int32_t slot = holding.last->pages[kSlotPool] = take(kSlotPool);
  pools[kSlotPool].keep(slot, *holding.last);
  pools[kSlotPool].release(slot);
  copies.push_back({holding.stateSlot, slot});
}

void Cache::close(Holding &holding) {
  for (size_t pool : {kFullPool, kWindowPool}) {
    for (int32_t page : std::views::reverse(holding.pages[pool]))
      if (page != kScratchPage)
        pools[pool].release(page);
    holding.pages[pool].clear();
  }
  if (int32_t slot = std::exchange(holding.stateSlot, kScratchPage); slot != kScratchPage) {
    // A state that no step has used need not be restored.
    auto touches = [&](SlotCopy copy) { return copy.from == slot || copy.to == slot; };
    if (auto last = std::find_if(copies.rbegin(), copies.rend(), touches);
        last != copies.rend() && last->to == slot)
      copies.erase(std::next(last).base());
    pools[kSlotPool].release(slot);
  }
  holding.passed = holding.shared = 0;
  holding.last = nullptr;
}

} // namespace kerf::runtime
