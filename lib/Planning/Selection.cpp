// Maximum-weight independent set. Real conflict graphs are paths and stars, which folding leaves
// into their neighbours solves in linear time; what is left is searched.
#include "kerf/Planning/Selection.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>

namespace kerf {
namespace {

using Gain = decltype(Candidate::gain);
using Graph = std::map<size_t, Candidate>;

/// Bounds the search to 2^12 cases.
constexpr int kBranchDepth = 12;

template <typename Operation>
Gain combine(Gain first, const Gain &second, Operation operation) {
  std::ranges::transform(first, second, first.begin(), operation);
  return first;
}

Gain totalGain(const Graph &graph, const std::set<size_t> &chosen) {
  Gain total{};
  for (size_t index : chosen)
    total = combine(total, graph.at(index).gain, std::plus());
  return total;
}

void remove(Graph &graph, size_t index) {
  for (size_t other : graph.at(index).conflicts)
    graph.at(other).conflicts.erase(index);
  graph.erase(index);
}

/// A candidate that is taken unless its only rival is.
struct Leaf {
  size_t index;
  std::optional<size_t> rival;
};

std::vector<Leaf> foldLeaves(Graph &graph) {
  std::vector<Leaf> leaves;
  std::set<size_t> pending;
  for (const auto &entry : graph)
    pending.insert(entry.first);
  while (!pending.empty()) {
    size_t index = pending.extract(pending.begin()).value();
    const Candidate &candidate = graph.at(index);
    bool useful = candidate.gain > Gain{};
    if (useful && candidate.conflicts.size() > 1)
      continue;
    if (useful && candidate.conflicts.empty()) {
      leaves.push_back({index, std::nullopt});
    } else if (useful) {
      size_t rival = *candidate.conflicts.begin();
      graph.at(rival).gain = combine(graph.at(rival).gain, candidate.gain, std::minus());
      leaves.push_back({index, rival});
    }
    pending.insert(candidate.conflicts.begin(), candidate.conflicts.end());
    remove(graph, index);
  }
  return leaves;
}

std::set<size_t> solve(Graph graph, int depth);

/// Tries the most contested candidate both ways while `depth` lasts, and then only without it.
std::set<size_t> branch(const Graph &graph, int depth) {
  size_t pivot = std::ranges::max_element(graph, {}, [](const auto &entry) {
                   return entry.second.conflicts.size();
                 })->first;
  Graph rest = graph;
  remove(rest, pivot);
  std::set<size_t> without = solve(rest, depth - 1);
  if (depth <= 0)
    return without;
  for (size_t rival : graph.at(pivot).conflicts)
    remove(rest, rival);
  std::set<size_t> with = solve(std::move(rest), depth - 1);
  with.insert(pivot);
  return totalGain(graph, with) > totalGain(graph, without) ? with : without;
}

Graph extractComponent(Graph &graph) {
  Graph component;
  for (std::vector<size_t> pending{graph.begin()->first}; !pending.empty();) {
    auto node = graph.extract(pending.back());
    pending.pop_back();
    if (!node)
      continue;
    pending.insert(pending.end(), node.mapped().conflicts.begin(), node.mapped().conflicts.end());
    component.insert(std::move(node));
  }
  return component;
}

std::set<size_t> solve(Graph graph, int depth) {
  std::vector<Leaf> leaves = foldLeaves(graph);
  std::set<size_t> chosen;
  while (!graph.empty())
    chosen.merge(branch(extractComponent(graph), depth));
  for (; !leaves.empty(); leaves.pop_back())
    if (const Leaf &leaf = leaves.back(); !leaf.rival || !chosen.contains(*leaf.rival))
      chosen.insert(leaf.index);
  return chosen;
}

} // namespace

std::vector<bool> selectCompatible(const std::vector<Candidate> &candidates) {
  Graph graph;
  for (const Candidate &candidate : candidates)
    graph.emplace(graph.size(), candidate);
  std::vector<bool> flags(candidates.size());
  for (size_t index : solve(std::move(graph), kBranchDepth))
    flags[index] = true;
  return flags;
}

} // namespace kerf
