#include "weights/Arrangement.h"

#include <map>

namespace kerf::runtime {
namespace {

using Members = std::vector<std::vector<int32_t>>;

/// Calls `visit(group, position)`, and returns the depth.
template <typename Visit>
int64_t place(const Members &groups, const Coding &coding, const Visit &visit) {
  int64_t end = 0;
  for (const std::vector<int32_t> &group : groups) {
    int64_t start = end == 0 ? 0 : roundUp(end + coding.offset, coding.span) - coding.offset;
    visit(group, start);
    end = start + std::ssize(group);
  }
  return roundUp(end, kRunCodes);
}

Coding withSpan(const std::vector<Members> &matrices, Coding coding, int64_t span) {
  coding.span = span;
  coding.offset = coding.depth = 0;
  // A rank's first group is often the end of one.
  if (matrices.size() == 1 && matrices[0].size() > 1)
    coding.offset = (span - roundUp(std::ssize(matrices[0][0]), kRunCodes) % span) % span;
  for (const Members &groups : matrices)
    coding.depth = std::max(coding.depth, place(groups, coding, [](auto &&...) {}));
  return coding;
}

int64_t costOf(const Coding &coding) {
  constexpr int64_t kWorkOfAGroup = 2; // In bytes that would take as long to read.
  return coding.depth * bitsOf(coding.codes) / 8 +
         coding.groups() * (sizeOf(coding.scales) + coding.hasZeros + kWorkOfAGroup);
}

} // namespace

void ColumnGroups::refine(std::span<const int32_t> others) {
  std::map<std::pair<int32_t, int32_t>, int32_t> numbers;
  auto last = numbers.end();
  for (size_t column = 0; column < groups.size(); ++column) {
    last = numbers.try_emplace(last, {groups[column], others[column]}, numbers.size());
    groups[column] = last->second;
  }
}

Members ColumnGroups::members() const {
  Members result(groups.empty() ? 0 : std::ranges::max(groups) + 1);
  for (int32_t column = 0; int32_t group : groups)
    result[group].push_back(column++);
  return result;
}

std::vector<int32_t> arrange(std::span<const ColumnGroups> matrices, Coding &coding) {
  std::vector<Members> all;
  for (const ColumnGroups &matrix : matrices)
    all.push_back(matrix.members());
  coding = withSpan(all, coding, kMostSpan);
  for (int64_t span = kMostSpan - kRunCodes; span > 0; span -= kRunCodes)
    if (Coding other = withSpan(all, coding, span); costOf(other) < costOf(coding))
      coding = other;
  std::vector<int32_t> order(all.size() * coding.depth, -1);
  for (int64_t matrix = 0; matrix < std::ssize(all); ++matrix)
    place(all[matrix], coding, [&](const std::vector<int32_t> &group, int64_t position) {
      std::ranges::copy(group, &order[matrix * coding.depth + position]);
    });
  return order;
}

} // namespace kerf::runtime
