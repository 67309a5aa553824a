#include "OtherDialects.h"

#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "mlir/Interfaces/IndexingMapOpInterface.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// An op whose work at one index of a loop does not depend on that at another.
struct Loops {
  static constexpr int64_t kNone = -1;

  /// For each operand and then each result, the loop of each dimension.
  SmallVector<SmallVector<int64_t>> dims;
  /// Those for which that is not so.
  DenseSet<int64_t> whole{kNone};
};

Loops loopsOfMaps(IndexingMapOpInterface op, DestinationStyleOpInterface outputs) {
  Loops loops;
  for (AffineMap map : op.getIndexingMapsArray()) {
    auto &own = loops.dims.emplace_back();
    for (AffineExpr index : map.getResults()) {
      auto plain = dyn_cast<AffineDimExpr>(index);
      own.push_back(plain ? int64_t{plain.getPosition()} : Loops::kNone);
      index.walk([&](AffineExpr part) {
        if (auto loop = dyn_cast<AffineDimExpr>(part); loop && !plain)
          loops.whole.insert(loop.getPosition());
      });
    }
  }
  for (OpOperand &init : outputs.getDpsInitsMutable())
    loops.dims.push_back(SmallVector<int64_t>(loops.dims[init.getOperandNumber()]));
  op->walk([&](Operation *inner) {
    if (inner->getName().getStringRef() == "linalg.index" &&
        inner->getParentOfType<IndexingMapOpInterface>() == op)
      loops.whole.insert(inner->getAttrOfType<IntegerAttr>("dim").getInt());
  });
  return loops;
}

/// Only its host knows what such an op means, so its rule is taken as that meaning.
Loops loopsOfRule(const ShardingRule &rule) {
  Loops loops;
  for (const TensorRule &tensor : llvm::concat<const TensorRule>(rule.operands, rule.results))
    loops.dims.push_back(llvm::map_to_vector(tensor.dims, [](const Term &dim) {
      return dim.kind == Term::Kind::Factor ? int64_t{dim.factor} : Loops::kNone;
    }));
  for (auto [index, factor] : llvm::enumerate(rule.factors))
    for (const TensorRule &tensor : llvm::concat<const TensorRule>(rule.operands, rule.results))
      for (const Term &dim : tensor.dims)
        if (dim.uses(index) &&
            (factor.kind != FactorKind::Parallel || dim.kind != Term::Kind::Factor))
          loops.whole.insert(static_cast<int64_t>(index));
  return loops;
}

std::optional<Loops> loopsOf(Operation *op) {
  if (auto shardable = dyn_cast<ShardableOpInterface>(op))
    return isa<KerfDialect>(op->getDialect()) || isa<SequenceOpInterface>(op)
               ? std::nullopt
               : std::optional(loopsOfRule(shardable.getShardingRule()));
  auto outputs = dyn_cast<DestinationStyleOpInterface>(op);
  if (auto mapped = dyn_cast<IndexingMapOpInterface>(op); mapped && outputs)
    return loopsOfMaps(mapped, outputs);
  if (!op->hasTrait<OpTrait::Elementwise>())
    return std::nullopt;
  Loops loops;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    loops.dims.push_back(llvm::to_vector(llvm::seq(std::ssize(extentsOf(value)))));
  return loops;
}

} // namespace

std::optional<HoldingList> applyAlongLoops(const Original &original, Operation *local,
                                           Operation *counterpart,
                                           ArrayRef<const Holding *> operands) {
  std::optional<Loops> loops = loopsOf(counterpart);
  if (!loops || loops->dims.size() != operands.size() + counterpart->getNumResults())
    return std::nullopt;
  auto results = ArrayRef(loops->dims).drop_front(operands.size());
  DenseMap<int64_t, Indices> held;
  for (auto [operand, dims] : llvm::zip(operands, loops->dims)) {
    if (!operand->hasAllTerms() || dims.size() != operand->box.size())
      return std::nullopt;
    for (auto [loop, indices, size] : llvm::zip(dims, operand->box, extentsOf(operand->of))) {
      bool isSplittable =
          !loops->whole.contains(loop) &&
          llvm::all_of(results, [&](const auto &own) { return llvm::count(own, loop) == 1; });
      if (isSplittable ? held.try_emplace(loop, indices).first->second != indices
                       : indices != Indices(0, size))
        return std::nullopt;
    }
  }
  HoldingList holdings;
  for (auto [own, whole, dims] :
       llvm::zip(local->getResults(), counterpart->getResults(), results)) {
    Holding &holding = holdings.emplace_back(original.everything(whole));
    for (auto [loop, indices] : llvm::zip(dims, holding.box))
      indices = held.lookup_or(loop, indices);
    if (getElementTypeOrSelf(own) != getElementTypeOrSelf(whole) ||
        !llvm::equal(extentsOf(own), holding.box,
                     [](int64_t size, const Indices &dim) { return size == dim.size(); }))
      return std::nullopt;
  }
  return holdings;
}

} // namespace kerf::verifier
