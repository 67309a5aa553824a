#include "kerf/Analysis/Sizes.h"

#include "kerf/Dialect/Runtime/Runtime.h"

#include <numeric>

using namespace mlir;

namespace kerf::graph {
namespace {

/// Past this, a polynomial is kept as one entry, since products of sums grow exponentially.
constexpr size_t kMostTerms = 8;

bool isSmall(const Count &count) {
  return count.terms.size() <= kMostTerms && llvm::all_of(count.terms, [](const auto &term) {
           return term.first.size() <= kMostTerms;
         });
}

// Integers wrap round in a program too.
int64_t wrappedSum(uint64_t a, uint64_t b) { return static_cast<int64_t>(a + b); }
int64_t wrappedProduct(uint64_t a, uint64_t b) { return static_cast<int64_t>(a * b); }

} // namespace

Count::Count(int64_t number) {
  if (number != 0)
    terms[{}] = number;
}

Count Count::ofEntry(int entry) {
  Count count;
  count.terms[{entry}] = 1;
  return count;
}

std::optional<int64_t> Count::number() const {
  if (terms.empty())
    return 0;
  return terms.rbegin()->first.empty() ? std::optional(terms.begin()->second) : std::nullopt;
}

std::optional<int> Count::entry() const {
  if (terms.size() != 1 || terms.begin()->first.size() != 1 || terms.begin()->second != 1)
    return std::nullopt;
  return terms.begin()->first.front();
}

std::optional<Count> Count::dividedBy(const Count &divisor) const {
  if (divisor.terms.size() != 1 || divisor.terms.begin()->second < 0)
    return std::nullopt;
  const auto &[removed, by] = *divisor.terms.begin();
  Count quotient;
  for (const auto &[factors, coefficient] : terms) {
    if (coefficient % by != 0 || !std::ranges::includes(factors, removed))
      return std::nullopt;
    std::vector<int> rest;
    std::ranges::set_difference(factors, removed, std::back_inserter(rest));
    quotient.terms[rest] = coefficient / by;
  }
  return quotient;
}

Count operator+(Count first, const Count &second) {
  for (const auto &[factors, coefficient] : second.terms)
    first.terms[factors] = wrappedSum(first.terms[factors], coefficient);
  std::erase_if(first.terms, [](const auto &term) { return term.second == 0; });
  return first;
}

Count operator*(const Count &first, const Count &second) {
  Count sum;
  for (const auto &[left, a] : first.terms) {
    for (const auto &[right, b] : second.terms) {
      std::vector<int> factors;
      std::ranges::merge(left, right, std::back_inserter(factors));
      Count term;
      term.terms[factors] = wrappedProduct(a, b);
      sum = std::move(sum) + term;
    }
  }
  return sum;
}

Count productOf(ArrayRef<Count> counts) {
  return std::accumulate(counts.begin(), counts.end(), Count(1), std::multiplies());
}

int SizeTable::add(SizeKind kind, MapFunction function, ArrayRef<int64_t> operands) {
  Entry entry{static_cast<int64_t>(kind), static_cast<int64_t>(function)};
  llvm::copy(operands, entry.begin() + 2);
  auto [place, isNew] = known.try_emplace(entry, entries.size());
  if (isNew)
    entries.push_back(entry);
  return place->second;
}

int SizeTable::representativeOf(int entry) const {
  auto alias = aliases.find(entry);
  return alias == aliases.end() ? entry : representativeOf(alias->second);
}

Count SizeTable::ofInput(int64_t argument, int64_t dim) {
  return Count::ofEntry(representativeOf(add(SizeKind::Input, {}, {argument, dim})));
}

std::optional<std::pair<int64_t, int64_t>> SizeTable::inputOf(int entry) const {
  if (static_cast<SizeKind>(entries[entry][0]) != SizeKind::Input)
    return std::nullopt;
  return std::pair(entries[entry][2], entries[entry][3]);
}

bool SizeTable::isNeverNegative(const Count &count) const {
  // With a larger coefficient, or more factors, a term could wrap round.
  return llvm::all_of(count.terms, [&](const auto &term) {
    return term.second > 0 && term.second <= INT32_MAX && term.first.size() <= 4 &&
           llvm::all_of(term.first, [&](int entry) { return inputOf(entry).has_value(); });
  });
}

/// The result, if the operands' signs or values settle it.
std::optional<Count> SizeTable::decide(MapFunction function, ArrayRef<Count> x) const {
  using enum MapFunction;
  std::optional<int64_t> first = x[0].number();
  if (function == Neg)
    return x[0] * -1;
  if (function == Abs && isNeverNegative(x[0]))
    return x[0];
  if (function == Select && (first || x[1] == x[2]))
    return x[first == 0 ? 2 : 1];
  if (x.size() != 2)
    return std::nullopt;
  if (std::optional<int64_t> second = x[1].number(); first && second) {
    if (function == And || function == Or || function == Xor)
      return function == And  ? *first & *second
             : function == Or ? *first | *second
                              : *first ^ *second;
  }
  auto isAtMost = [&](const Count &a, const Count &b, int64_t margin = 0) {
    auto isModest = [&](const Count &own) {
      return isNeverNegative(own) || isNeverNegative(own * -1);
    };
    return isModest(a) && isModest(b) && isNeverNegative(b + a * -1 + -margin);
  };
  if (function == Eq || function == Ne) {
    if (x[0] == x[1] || isAtMost(x[0], x[1], 1) || isAtMost(x[1], x[0], 1))
      return (x[0] == x[1]) == (function == Eq);
  } else if (function == Lt || function == Le) {
    if (bool holds = isAtMost(x[0], x[1], function == Lt);
        holds || isAtMost(x[1], x[0], function == Le))
      return holds;
  } else if (function == Min || function == Max) {
    if (bool isOrdered = isAtMost(x[0], x[1]); isOrdered || isAtMost(x[1], x[0]))
      return x[isOrdered == (function == Max)];
  }
  return std::nullopt;
}

Count SizeTable::measured() {
  return Count::ofEntry(add(SizeKind::Measured, {}, std::ssize(entries)));
}

Count SizeTable::apply(MapFunction function, ArrayRef<Count> operands) {
  using enum MapFunction;
  if (function == Convert)
    return operands[0];
  if ((function == Add || function == Sub || function == Mul) && llvm::all_of(operands, isSmall))
    return function == Mul ? operands[0] * operands[1]
                           : operands[0] + operands[1] * (function == Add ? 1 : -1);
  if (std::optional<Count> settled = decide(function, operands))
    return *settled;
  if (function == FloorDiv && (operands[1].number() || cancelsSizes))
    if (std::optional<Count> quotient = operands[0].dividedBy(operands[1]))
      return *quotient;
  SmallVector<int64_t> numbers;
  for (const Count &operand : operands)
    numbers.push_back(entryOf(operand));
  numbers.resize(3, int64_t{numbers.front()});
  return Count::ofEntry(add(SizeKind::Function, function, numbers));
}

Count SizeTable::ceilDiv(const Count &count, int64_t divisor) {
  if (std::optional<int64_t> number = count.number())
    return llvm::divideCeilSigned(*number, divisor);
  std::optional<Count> quotient = count.dividedBy(divisor);
  return quotient ? *quotient : apply(MapFunction::FloorDiv, {count + (divisor - 1), divisor});
}

int SizeTable::entryOf(const Count &count) {
  auto combine = [&](MapFunction function, std::optional<int> first, int second) {
    return first ? add(SizeKind::Function, function, {*first, second, second}) : second;
  };
  std::optional<int> sum;
  for (const auto &[factors, coefficient] : count.terms) {
    std::optional<int> product;
    if (coefficient != 1 || factors.empty())
      product = add(SizeKind::Number, {}, coefficient);
    for (int factor : factors)
      product = combine(MapFunction::Mul, product, factor);
    sum = combine(MapFunction::Add, sum, product.value_or(0));
  }
  return sum ? *sum : add(SizeKind::Number, {}, int64_t{0});
}

int64_t SizeTable::termOf(const Count &count) {
  std::optional<int64_t> number = count.number();
  return number && *number >= 0 ? *number : ~int64_t{entryOf(count)};
}

Count SizeTable::asProduct(const Count &count) {
  bool isPlain = count.isProduct() && (count.terms.empty() || count.terms.begin()->second > 0);
  if (isPlain)
    return count;
  Count sum = expanded(count);
  if (sum != count && sum.isProduct())
    return asProduct(sum);
  int entry = entryOf(sum);
  sums.try_emplace(entry, sum);
  return Count::ofEntry(entry);
}

Count SizeTable::expanded(const Count &count) const {
  Count all;
  for (const auto &[factors, coefficient] : count.terms) {
    Count term = coefficient;
    for (int factor : factors) {
      auto sum = sums.find(factor);
      term = term * (sum == sums.end() ? Count::ofEntry(factor) : sum->second);
      if (!isSmall(term))
        return count;
    }
    all = all + term;
  }
  return all;
}

void SizeTable::requireEqual(const Count &first, const Count &second, const std::string &message,
                             bool showsSizes) {
  if (first == second)
    return;
  int a = entryOf(first), b = entryOf(second);
  if (required.insert({a, b}).second)
    requirements.push_back({a, b, message, showsSizes});
  a = representativeOf(a);
  b = representativeOf(b);
  if (a != b && inputOf(a) && inputOf(b))
    aliases[std::max(a, b)] = std::min(a, b);
}

void SizeTable::attachTo(Operation *function) const {
  Builder builder(function);
  function->setAttr(rt::kSizes,
                    builder.getArrayAttr(llvm::map_to_vector(entries, [&](const Entry &entry) {
                      return Attribute(builder.getDenseI64ArrayAttr(entry));
                    })));
  SmallVector<Attribute> list;
  for (const auto &[first, second, message, showsSizes] : requirements)
    list.push_back(
        builder.getArrayAttr({builder.getStringAttr(message),
                              builder.getDenseI32ArrayAttr({first, second, showsSizes})}));
  function->setAttr(rt::kRequirements, builder.getArrayAttr(list));
}

} // namespace kerf::graph
