#include "serve/Pool.h"

#include <algorithm>

namespace kerf::runtime {

Pool::Pool(int64_t size, int64_t mostIdle) : size(size), mostIdle(mostIdle) {
  constexpr int64_t kMostReserved = 1 << 18;
  pages.reserve(1 + std::min(size, kMostReserved));
  returned.reserve(std::min(size, kMostReserved));
}

int32_t Pool::victim() const {
  bool hasOther = !returned.empty() || (std::ssize(pages) <= size && idle < mostIdle);
  return hasOther ? kScratchPage : pages[kScratchPage].after;
}

int32_t Pool::take() {
  if (returned.empty()) {
    returned.push_back(static_cast<int32_t>(pages.size()));
    pages.emplace_back();
  }
  int32_t page = returned.back();
  returned.pop_back();
  pages[page].holders = 1;
  ++held;
  return page;
}

void Pool::hold(int32_t page) {
  if (pages[page].holders++ > 0)
    return;
  unlink(page);
  ++held;
}

void Pool::release(int32_t page) {
  Page &own = pages[page];
  if (--own.holders > 0)
    return;
  --held;
  if (!own.keeper) {
    returned.push_back(page);
    return;
  }
  own.before = pages[kScratchPage].before;
  own.after = kScratchPage;
  pages[own.before].after = pages[kScratchPage].before = page;
  ++idle;
}

void Pool::forget(int32_t page) {
  unlink(page);
  pages[page].keeper = nullptr;
  returned.push_back(page);
}

void Pool::unlink(int32_t page) {
  pages[pages[page].before].after = pages[page].after;
  pages[pages[page].after].before = pages[page].before;
  --idle;
}

} // namespace kerf::runtime
