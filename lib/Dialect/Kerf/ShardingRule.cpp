#include "kerf/Dialect/Kerf/ShardingRule.h"

#include "mlir/IR/BuiltinTypeInterfaces.h"
#include "llvm/ADT/STLExtras.h"

namespace kerf {
namespace {

Term compound(Term::Kind kind, std::vector<Term> parts) {
  return parts.size() == 1 ? parts.front() : Term{kind, 0, std::move(parts)};
}

std::string factorName(unsigned factor) {
  return factor < 26 ? std::string(1, static_cast<char>('a' + factor))
                     : "f" + std::to_string(factor);
}

void printTerm(llvm::raw_ostream &out, const Term &term, bool nested) {
  if (term.kind == Term::Kind::Factor) {
    out << factorName(term.factor);
    return;
  }
  out << (nested ? "(" : "");
  llvm::interleave(
      term.parts, out, [&](const Term &part) { printTerm(out, part, true); },
      term.kind == Term::Kind::Product ? "*" : "+");
  out << (nested ? ")" : "");
}

void printTensors(llvm::raw_ostream &out, const std::vector<TensorRule> &tensors) {
  llvm::interleaveComma(tensors, out, [&](const TensorRule &tensor) {
    out << (tensor.isGate ? "gate(" : tensor.isParameter ? "param(" : "(");
    llvm::interleave(tensor.dims, out, [&](const Term &dim) { printTerm(out, dim, false); }, " ");
    out << ")";
  });
}

} // namespace

Term Term::product(std::vector<Term> parts) { return compound(Kind::Product, std::move(parts)); }

Term Term::concat(std::vector<Term> parts) { return compound(Kind::Concat, std::move(parts)); }

bool Term::uses(unsigned index) const {
  if (kind == Kind::Factor)
    return factor == index;
  return llvm::any_of(parts, [&](const Term &part) { return part.uses(index); });
}

bool TensorRule::uses(unsigned factor) const {
  return llvm::any_of(dims, [&](const Term &dim) { return dim.uses(factor); });
}

Term ShardingRule::add(int64_t size, FactorKind kind) {
  factors.push_back({size, kind});
  return {Term::Kind::Factor, static_cast<unsigned>(factors.size() - 1), {}};
}

std::optional<unsigned> ShardingRule::contraction() const {
  for (auto [index, factor] : llvm::enumerate(factors))
    if (factor.kind == FactorKind::Sum)
      return index;
  return std::nullopt;
}

std::optional<unsigned> ShardingRule::outputFeatures() const {
  if (!contraction())
    return std::nullopt;
  for (auto [index, factor] : llvm::enumerate(factors))
    if (factor.kind == FactorKind::Parallel && !flowsIn(index))
      return index;
  return std::nullopt;
}

bool ShardingRule::flowsIn(unsigned factor) const {
  return llvm::any_of(operands, [&](const TensorRule &operand) {
    return !operand.isParameter && operand.uses(factor);
  });
}

void ShardingRule::print(llvm::raw_ostream &out) const {
  printTensors(out, operands);
  out << " -> ";
  printTensors(out, results);
  out << " where";
  for (auto [index, factor] : llvm::enumerate(factors)) {
    out << " " << factorName(index) << "=";
    out << (mlir::ShapedType::isDynamic(factor.size) ? "?" : std::to_string(factor.size));
    out << std::array{"", ":sum", ":pooled", ":whole"}[static_cast<size_t>(factor.kind)];
  }
  if (heads)
    out << ", heads " << factorName(heads->queries) << " read " << factorName(heads->keys);
  if (experts)
    out << ", experts " << factorName(*experts);
  if (chooses)
    out << ", chooses";
  if (additive)
    out << ", additive";
  if (linear)
    out << ", linear";
  if (bilinear)
    out << ", bilinear";
  if (masked)
    out << ", masks operand " << *masked;
}

} // namespace kerf
