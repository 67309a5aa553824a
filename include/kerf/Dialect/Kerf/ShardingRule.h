// How an op may be split, stated like an einsum.
#pragma once

#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/raw_ostream.h"

#include <cstdint>
#include <optional>
#include <vector>

namespace kerf {

enum class FactorKind : uint8_t {
  /// Ranks may compute different indices independently.
  Parallel,
  /// Ranks may take disjoint indices, and each then holds a term of the result.
  Sum,
  /// Ranks may take any indices, if they pool one number for each row with an all-reduce.
  Pooled,
  /// Every rank needs all of it.
  Whole,
};

struct Factor {
  /// May be ShapedType::kDynamic.
  int64_t size;
  FactorKind kind;
};

/// A dimension: one factor, a product of terms (major first), or terms laid end to end.
struct Term {
  enum class Kind : uint8_t { Factor, Product, Concat };

  Kind kind = Kind::Factor;
  unsigned factor = 0;
  std::vector<Term> parts;

  static Term product(std::vector<Term> parts);
  static Term concat(std::vector<Term> parts);
  bool uses(unsigned index) const;
};

struct TensorRule {
  std::vector<Term> dims;
  /// A weight or the like: each use cuts it as it needs, so axes are not joined through it. A
  /// parameter without the op's Sum factor is added to the sum, as a bias is.
  bool isParameter = false;
  /// A parameter that weighs each term of the sum, and so is never one itself.
  bool isGate = false;

  bool uses(unsigned factor) const;
};

/// Index i of `queries` reads index i / (size of queries / size of keys) of `keys`. A rank holds
/// one run of each. They are one factor where the sizes are equal.
struct HeadTie {
  unsigned queries;
  unsigned keys;
};

struct ShardingRule {
  llvm::SmallVector<Factor> factors;
  std::vector<TensorRule> operands;
  std::vector<TensorRule> results;
  std::optional<HeadTie> heads;
  /// The factor that picks an expert.
  std::optional<unsigned> experts;
  /// The result says what later ops compute, so all ranks must get the same.
  bool chooses = false;
  /// The result is the sum of the operands, so partial sums may pass through.
  bool additive = false;
  /// The op is linear in all its operands together, as a transpose or a concatenation is, or in
  /// each of two, as a product is. Partial sums may pass through those operands.
  bool linear = false, bilinear = false;
  /// Each element of the result is zero or that of this operand, which may be a partial sum.
  std::optional<unsigned> masked;

  /// Adds a factor. A dynamic one is never split over the tensor-parallel ranks.
  Term add(int64_t size, FactorKind kind = FactorKind::Parallel);

  /// The first factor that the op sums over, if any.
  std::optional<unsigned> contraction() const;
  /// For an op with a contraction, the factor of its result that comes from parameters alone.
  std::optional<unsigned> outputFeatures() const;
  /// Whether an operand that is no parameter has this factor.
  bool flowsIn(unsigned factor) const;

  /// For example "(a b), param(c b) -> (a c) where a=? b=32:sum c=64".
  void print(llvm::raw_ostream &out) const;
};

} // namespace kerf
