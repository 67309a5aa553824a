// Which pages and slots of a replica's cache each request has. Requests that begin alike share the
// pages of that prefix, which stay until their room is needed.
//
// Every stage runs the steps in order. So a page can be shared as soon as the step that fills it
// is planned, and used again while earlier steps that read it are still under way.
#pragma once

#include "serve/Limits.h"
#include "serve/Pool.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string>

namespace kerf::runtime {

/// Some whole pages of tokens, as a node of a tree. Whoever holds its page in the first pool also
/// holds those of its ancestors, and gives them back later, so only leaves are ever evicted.
struct Prefix {
  /// The tokens of its last page, and for a first page also its scope. They are compared, and not
  /// hashed, so no collision can show a request another's state.
  struct Key {
    const Prefix *parent;
    std::string_view scope;
    std::span<const int32_t> tokens;

    bool operator<(const Key &other) const;
  };

  const Prefix *parent;
  std::string scope;
  std::vector<int32_t> tokens;
  /// In each pool, or kScratchPage. The slot is a snapshot of the state after the last token.
  std::array<int32_t, 3> pages{};

  Key key() const { return {parent, scope, tokens}; }
};

/// What one request has.
struct Holding {
  /// Only requests of the same scope share pages.
  std::string scope;
  std::array<std::vector<int32_t>, 2> pages;
  int32_t stateSlot = kScratchPage;
  /// The leading pages of the second pool, which it has given back.
  int64_t passed = 0;
  /// Its leading pages that are in the tree, and the last of them.
  int64_t shared = 0;
  Prefix *last = nullptr;
};

class Cache {
public:
  explicit Cache(const SchedulerLimits &limits);

  struct Match {
    /// The leading pages that the tree has, and those after which a request can go on.
    int64_t known = 0, usable = 0;
  };
  Match match(std::string_view scope, std::span<const int32_t> tokens);

  /// Gives a request its slot and the pages for `tokens` tokens, the first from the last match. It
  /// fails, and gives none, if fewer than `spare` would be left. `most` is what it may grow to.
  bool open(Holding &holding, int64_t matched, int64_t tokens, int64_t most, PerPool spare);
  /// Takes pages for the positions before `end`, and returns how far they reach.
  int32_t extend(Holding &holding, int32_t end);
  /// Gives back the pages that no token from `position` on has in its window.
  void passWindow(Holding &holding, int32_t position);
  /// Adds the whole pages of `fed` to the tree. No step may be in the making, as it can free pages.
  void share(Holding &holding, std::span<const int32_t> fed);
  /// Keeps its state, which must be that at the end of its shared pages.
  void snapshot(const Holding &holding);
  void close(Holding &holding);

  /// What a request of so many tokens holds between steps.
  PerPool pagesFor(int64_t tokens) const;
  const Pool &pool(size_t number) const { return pools[number]; }

  /// For the next step to run first.
  std::vector<SlotCopy> copies;

private:
  int32_t take(size_t pool);
  int64_t pagesBehindWindow(int64_t position) const;
  Prefix::Key keyOf(const Prefix *parent, std::string_view scope, std::span<const int32_t> tokens,
                    int64_t page) const;

  SchedulerLimits limits;
  std::array<Pool, 3> pools;
  /// The keys point into their prefixes.
  std::map<Prefix::Key, std::unique_ptr<Prefix>> prefixes;
  /// Of the last match.
  std::vector<Prefix *> path;
};

} // namespace kerf::runtime
