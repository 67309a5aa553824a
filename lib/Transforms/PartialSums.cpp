#include "PartialSums.h"

#include "kerf/Analysis/Magnitudes.h"
#include "kerf/Dialect/Kerf/Kerf.h"

using namespace mlir;

namespace kerf {
namespace {

bool mayBeSum(Value value) {
  auto op = value.getDefiningOp<ShardableOpInterface>();
  if (!op || isa<AddOp>(*op))
    return op != nullptr;
  ShardingRule rule = op.getShardingRule();
  return rule.contraction() || rule.linear || rule.bilinear || rule.masked;
}

/// How much larger a rank's term may be made. Terms can cancel, so one may overflow where the same
/// multiple of their sum would not. Only f16 has no range to spare.
double mostGrowthOf(Value term) { return getElementTypeOrSelf(term).isF16() ? 1 : kLargestF16; }

class CarrierFinder {
public:
  explicit CarrierFinder(func::FuncOp function)
      : partial(PartialAttr::get(function.getContext())), magnitudes(findMagnitudes(function)) {}

  /// Notes an op whose result would be partial if no operand were reduced. Operands come first.
  void consider(ShardableOpInterface op) {
    if (op->hasAttr(attr::kLayouts) || countTerms(op) == 0)
      return;
    ShardingRule rule = op.getShardingRule();
    MutableArrayRef<OpOperand> summands = summandsOf(op, rule);
    if (summands.empty())
      return;
    double growth = growthIn(op, rule, summands);
    if (!(growth <= mostGrowthOf(op->getResult(0))))
      return;
    growths[op->getResult(0)] = growth;
    SmallVector<Attribute> &layouts = carriers[op];
    layouts.assign(op->getNumOperands(), ReplicatedAttr::get(op->getContext()));
    for (OpOperand &summand : summands)
      layouts[summand.getOperandNumber()] = partial;
    layouts.append(op->getNumResults(), partial);
  }

  /// Those in which partial sums meet, and those that lead there.
  Carriers findUseful() const {
    Carriers useful;
    for (const auto &[op, layouts] : llvm::reverse(carriers)) {
      auto takesTerm = [&](OpOperand &use) {
        return layouts[use.getOperandNumber()] == partial && isTerm(use.get());
      };
      const auto *next = op->hasOneUse() ? useful.find(*op->user_begin()) : useful.end();
      if (llvm::count_if(op->getOpOperands(), takesTerm) > 1 ||
          (next != useful.end() && next->second[op->use_begin()->getOperandNumber()] == partial))
        useful[op] = layouts;
    }
    return useful;
  }

private:
  /// Whether it is a partial sum that only one op reads.
  bool isTerm(Value value) const {
    return value.hasOneUse() &&
           (getLayout(value) == partial || carriers.contains(value.getDefiningOp()));
  }

  size_t countTerms(Operation *op) const {
    return llvm::count_if(op->getOperands(), [&](Value value) { return isTerm(value); });
  }

  /// The operands through which partial sums can pass. The result is linear in them.
  MutableArrayRef<OpOperand> summandsOf(Operation *op, const ShardingRule &rule) const {
    MutableArrayRef<OpOperand> all = op->getOpOperands();
    if (rule.additive || (rule.linear && countTerms(op) == all.size()))
      return all;
    // The verifier follows the terms of the first factor that may have any.
    OpOperand *only = llvm::find_if(all, [&](OpOperand &use) {
      return rule.masked == use.getOperandNumber() ||
             (rule.bilinear && use.get().getType() == op->getResult(0).getType() &&
              mayBeSum(use.get()));
    });
    return only != all.end() && isTerm(only->get()) ? *only : MutableArrayRef<OpOperand>();
  }

  /// The most that a rank's terms have been multiplied by, once they have passed through `op`.
  double growthIn(Operation *op, const ShardingRule &rule,
                  MutableArrayRef<OpOperand> summands) const {
    double growth = 0;
    for (OpOperand &summand : summands)
      if (isTerm(summand.get()))
        growth = std::max(growth, growths.lookup_or(summand.get(), 1));
    if (auto scale = dyn_cast<ScaleOp>(op))
      return growth * std::abs(scale.getFactor().convertToDouble());
    if (!rule.bilinear)
      return growth;
    Value factor = op->getOperand(1 - summands[0].getOperandNumber());
    return growth * magnitudes.lookup_or(factor, INFINITY);
  }

  Attribute partial;
  Carriers carriers;
  DenseMap<Value, double> magnitudes, growths;
};

} // namespace

Carriers findCarriersOfSums(func::FuncOp function) {
  CarrierFinder finder(function);
  for (auto op : function.getOps<ShardableOpInterface>())
    finder.consider(op);
  return finder.findUseful();
}

} // namespace kerf
