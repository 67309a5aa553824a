// The pages, or the slots, of one kind: who holds them, and which is the next to be given out.
#pragma once

#include "hal/Step.h"

namespace kerf::runtime {

struct Prefix;

class Pool {
public:
  /// With `mostIdle` idle pages, it takes one of those before one that has never been used.
  Pool(int64_t size, int64_t mostIdle);

  /// Those that no request holds.
  int64_t free() const { return size - held; }
  int64_t heldPages() const { return held; }
  /// A page is idle if no request holds it, and a prefix keeps it.
  int64_t idlePages() const { return idle; }

  /// The idle page that should be forgotten before the next `take`, or kScratchPage.
  int32_t victim() const;
  /// Pages that were given back come first, so that those in use stay few and warm.
  int32_t take();
  void hold(int32_t page);
  void release(int32_t page);

  Prefix *keeperOf(int32_t page) const { return pages[page].keeper; }
  /// For a page that is held.
  void keep(int32_t page, Prefix &prefix) { pages[page].keeper = &prefix; }
  /// For an idle one.
  void forget(int32_t page);

private:
  struct Page {
    Prefix *keeper = nullptr;
    int32_t holders = 0;
    /// The idle pages form a ring through the scratch page, from the least recently used on.
    int32_t before = kScratchPage, after = kScratchPage;
  };

  void unlink(int32_t page);

  int64_t size, mostIdle, held = 0, idle = 0;
  /// Those that have been used.
  std::vector<Page> pages{1};
  std::vector<int32_t> returned;
};

} // namespace kerf::runtime
