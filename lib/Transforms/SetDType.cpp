#include "kerf/Dialect/Kerf/ElementType.h"
#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Transforms/Passes.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_SETDTYPEPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

bool countsInFloats(Operation *op) {
  return isa<MapOp>(op) && llvm::any_of(op->getOperands(), [](Value operand) {
           Type element = getElementTypeOrSelf(operand);
           return element.isInteger() && !element.isInteger(1) &&
                  !operand.getDefiningOp<ConstantOp>();
         });
}

/// For a statistic such as a sum of squares, on its way through collectives.
void keepF32(Value squares) {
  squares.setType(
      cast<ShapedType>(squares.getType()).clone(Float32Type::get(squares.getContext())));
  for (Operation *user : squares.getUsers())
    if (isa<AllReduceOp, AllGatherOp, ReduceScatterOp, AwaitOp>(user))
      keepF32(user->getResult(0));
}

/// A number keeps its own type. A map takes any, but an op that only moves it needs the new one.
void restoreType(ConstantOp op) {
  RankedTensorType wanted = op.getType();
  op.getResult().setType(cast<RankedTensorType>(op.getValue().getType()));
  for (OpOperand &use : llvm::make_early_inc_range(op->getUses())) {
    if (wanted == op.getType() || isa<MapOp>(use.getOwner()))
      continue;
    OpBuilder builder(use.getOwner());
    use.set(MapOp::create(builder, op.getLoc(), wanted, Function::Convert, op.getResult()));
  }
}

struct SetDTypePass : impl::SetDTypePassBase<SetDTypePass> {
  using Base::Base;

  void runOnOperation() override {
    std::optional<DType> wanted = parseDType(dtype.getValue());
    if (!wanted) {
      emitError(getOperation().getLoc()) << "dtype '" << dtype << "' is not f32, bf16 or f16";
      signalPassFailure();
      return;
    }
    FloatType element = toElementType(*wanted, &getContext());
    AttrTypeReplacer replacer;
    replacer.addReplacement([&](RankedTensorType type) {
      return isa<FloatType>(type.getElementType()) ? type.clone(element) : type;
    });
    // Whether a foreign op means the same under another type is not Kerf's to say.
    WalkResult result = getOperation().walk([&](Operation *op) -> WalkResult {
      auto changes = [&](Type type) { return replacer.replace(type) != type; };
      if (*wanted != DType::F32 && countsInFloats(op) && changes(op->getResult(0).getType()))
        return op->emitOpError() << "makes floats of integers, such as positions, which " << dtype
                                 << " would round; convert the model before exporting it";
      if (isa_and_present<KerfDialect, func::FuncDialect>(op->getDialect()) ||
          !(llvm::any_of(op->getOperandTypes(), changes) ||
            llvm::any_of(op->getResultTypes(), changes)))
        return WalkResult::advance();
      return op->emitOpError("is of another dialect, so Kerf cannot change its element type");
    });
    if (result.wasInterrupted()) {
      signalPassFailure();
      return;
    }
    replacer.recursivelyReplaceElementsIn(getOperation(), /*replaceAttrs=*/true,
                                          /*replaceLocs=*/false, /*replaceTypes=*/true);
    getOperation().walk(restoreType);
    getOperation().walk([](SumSquaresOp op) { keepF32(op); });
    getOperation().walk([](GroupSquaresOp op) { keepF32(op); });
    getOperation().walk([](PartialAttentionOp op) { keepF32(op.getLogMass()); });
  }
};

} // namespace
} // namespace kerf
