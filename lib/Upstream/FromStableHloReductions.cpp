// StableHLO's ops that reduce along dimensions or windows.
#include "StableHloReader.h"

#include "kerf/Analysis/Constants.h"

#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

class ReducingOp : StableHloReader {
public:
  using StableHloReader::StableHloReader;

  using Method = Value (ReducingOp::*)();
  static Method methodFor(Operation *op) {
    auto target = op->getAttrOfType<StringAttr>("call_target_name");
    if (target && target == "stablehlo.dynamic_reduce_window")
      return &ReducingOp::dynamicRunningSum;
    return llvm::StringSwitch<Method>(op->getName().stripDialect())
        .Case("batch_norm_training", &ReducingOp::batchNorm)
        .Case("reduce", &ReducingOp::reduce)
        .Case("reduce_window", &ReducingOp::runningSum)
        .Case("scan", &ReducingOp::scan)
        .Default(nullptr);
  }

private:
  /// The one op of its region, or of the function that it calls.
  Operation &findCombiner() {
    const char *why = "it reduces in another way than by a sum, a maximum, a minimum, any or all";
    auto called = op->getAttrOfType<ArrayAttr>("called_computations");
    auto name = called && called.size() == 1 ? dyn_cast<SymbolRefAttr>(called[0]) : nullptr;
    Operation *owner = name ? SymbolTable::lookupNearestSymbolFrom(op->getParentOp(), name) : op;
    expect(owner && owner->getNumRegions() == 1 && owner->getRegion(0).hasOneBlock(), why);
    Block &body = owner->getRegion(0).front();
    expect(body.getOperations().size() == 2 && body.getNumArguments() == 2, why);
    Operation &combiner = body.front();
    auto isRead = [&](Value own) { return llvm::is_contained(combiner.getOperands(), own); };
    expect(combiner.getNumResults() == 1 && combiner.getNumOperands() == 2 &&
               llvm::equal(body.back().getOperands(), combiner.getResults()) &&
               llvm::all_of(body.getArguments(), isRead),
           why);
    return combiner;
  }

  bool isSum() {
    return llvm::is_contained({"stablehlo.add", "arith.addi", "arith.addf"},
                              findCombiner().getName().getStringRef()) &&
           !element().isInteger(1);
  }

  /// torch-mlir's.
  Value scan() {
    expect(isSum() && op->getAttr("inclusive") == b.getBoolAttr(true), "it is no running sum");
    return CumsumOp::create(b, operand(0), numbers("dimension", 1)[0]);
  }

  /// A window of a whole dimension, which is padded in front so that it ends at each element.
  Value runningSum() {
    Numbers window = numbers("window_dimensions", rank()), wanted(2 * rank());
    int64_t dim = llvm::max_element(window) - window.begin();
    expect(rank() > 0 && rankOf(operand(0)) == rank() && isSum(), "it is no running sum");
    wanted[2 * dim] = shapeOf(operand(0))[dim] - 1;
    auto padding = op->getAttrOfType<DenseIntElementsAttr>("padding");
    expect(uniformNumberIn(operand(1)) == 0 && window[dim] == wanted[2 * dim] + 1 &&
               llvm::count(window, 1) >= rank() - 1 && padding &&
               padding.getElementType().isSignlessInteger(64) &&
               llvm::equal(padding.getValues<int64_t>(), wanted) &&
               llvm::all_of(
                   std::array{"window_strides", "base_dilations", "window_dilations"},
                   [&](StringRef name) { return orOnes(name, rank()) == Numbers(rank(), 1); }),
           "it is no running sum");
    return CumsumOp::create(b, operand(0), dim);
  }

  /// The same, with the window, its strides, both dilations and the padding as operands.
  Value dynamicRunningSum() {
    constexpr const char *kOther = "it is no running sum";
    Value x = operand(0);
    expect(op->getNumOperands() == 7 && rankOf(x) == rank() && isSum() &&
               uniformNumberIn(operand(1)) == 0,
           kOther);
    auto open = llvm::filter_to_vector(llvm::seq(rank()), [&](int64_t dim) {
      return integerOf(entryOf(b, operand(2), dim)) != 1;
    });
    expect(open.size() == 1, kOther);
    Value size = b.valueOf(b.sizeOf(x, open[0]));
    auto check = [&](Value entry, Value wanted) {
      expect(!integerOf(entry) || integerOf(entry) == integerOf(wanted), kOther);
      RequireOp::create(b, b.map(Function::Eq, {entry, wanted}),
                        "a reduction of windows must be a running sum");
    };
    check(entryOf(b, operand(2), open[0]), size);
    expectFit(shapeOf(operand(6)) == ArrayRef<int64_t>{rank(), 2});
    for (int64_t dim : llvm::seq(rank())) {
      for (size_t steps : {3, 4, 5})
        expect(integerOf(entryOf(b, operand(steps), dim)) == 1, kOther);
      auto rows = operand(6).getDefiningOp<ConcatOp>();
      bool isListed = rows && rows.getDim() == 0 && std::ssize(rows.getParts()) == rank() &&
                      shapeOf(rows.getParts()[dim])[0] == 1;
      expect(isListed || rank() == 1, kOther);
      Value row = b.reshape(isListed ? rows.getParts()[dim] : operand(6), 2);
      check(entryOf(b, row, 0), dim == open[0] ? b.sub(size, b.integer(1)) : b.integer(0));
      check(entryOf(b, row, 1), b.integer(0));
    }
    return CumsumOp::create(b, x, open[0]);
  }

  Value reduce() {
    Operation &combiner = findCombiner();
    Numbers dims = numbers("dimensions");
    Value x = operand(0);
    otherDims(rankOf(x), dims);
    llvm::sort(dims);
    Value result = translateReduction(b, &combiner, operand(1), x, dims);
    for (int64_t dim : llvm::reverse(dims))
      result = b.withoutUnit(result, dim);
    return result;
  }

  /// torch-mlir writes a layer norm in this way.
  Value batchNorm() {
    auto epsilon = op->getAttrOfType<FloatAttr>("epsilon");
    int64_t dim = numbers("feature_index", 1)[0];
    expectFit(epsilon != nullptr);
    auto meanOf = [&](Value x) {
      for (int64_t other : otherDims(rank(), dim))
        x = b.reduce(Reduction::Mean, x, other);
      return x;
    };
    Value x = operand(0), centered = b.sub(x, meanOf(x));
    Value variance = meanOf(b.mul(centered, centered));
    x = b.mul(centered,
              b.map(Function::Rsqrt, b.add(variance, b.real(epsilon.getValueAsDouble()))));
    x = b.mul(x, b.place(operand(1), dim, rank()));
    return b.add(x, b.place(operand(2), dim, rank()));
  }
};

} // namespace

bool isStableHloReduction(Operation *op) { return ReducingOp::methodFor(op) != nullptr; }

Value translateStableHloReduction(Translation &b, Operation *op) {
  return (ReducingOp(b, op).*ReducingOp::methodFor(op))();
}

} // namespace kerf::upstream
