#include "kerf/Dialect/Kerf/Matrices.h"
#include "kerf/Dialect/Kerf/Quantization.h"
#include "kerf/Transforms/Passes.h"

#include "support/Units.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_QUANTIZEPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// Both are layouts of compressed-tensors, so that a packed bundle merges to such a checkpoint.
Encoding encodingFor(WeightOp weight, bool isInt4) {
  Encoding encoding{
      .suffix = "_scale", .isTransposed = isUsedTransposed(weight), .isFromFloats = true};
  if (isInt4) {
    encoding.codes = CodeType::Int4;
    encoding.block = {1, 64};
    encoding.layout = Encoding::Layout::Packed;
    encoding.scales = weight.getType().getElementType().isF16() ? ScaleType::F16 : ScaleType::BF16;
    encoding.hasZeros = true;
  }
  return encoding;
}

/// Only a matmul of its own keeps the codes. One with very few outputs saves nothing, and each of
/// them tends to steer many features, as a gate does.
bool gainsFrom(Value matrix, const Encoding &encoding) {
  auto weight = matrix.getDefiningOp<WeightOp>();
  auto [outputs, inputs] = encoding.sidesOf(weight ? weight.getFullShape() : shapeOf(matrix));
  return llvm::all_of(matrix.getUsers(), [&](Operation *user) {
    if (auto stack = dyn_cast<ReshapeOp>(user))
      return getMatrixWeight(stack) && gainsFrom(stack, encoding);
    if (auto joined = dyn_cast<ConcatOp>(user))
      return llvm::all_of(joined->getUsers(), hasJoinedWeights) && gainsFrom(joined, encoding);
    return outputs * 32 >= inputs && isa<LinearOp, DispatchOp, CombineOp>(user);
  });
}

struct QuantizePass : impl::QuantizePassBase<QuantizePass> {
  using Base::Base;

  void runOnOperation() override {
    if (lowercase(to.getValue()) != "int4" && lowercase(to.getValue()) != "fp8") {
      emitError(getOperation().getLoc())
          << "weights are quantised to int4 or fp8, not '" << to << "'";
      signalPassFailure();
      return;
    }
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(quantize(function)))
        return signalPassFailure();
  }

  LogicalResult quantize(func::FuncOp function) {
    Location nowhere = UnknownLoc::get(&getContext());
    if (getRank(function))
      return emitError(nowhere, "the model is sharded already; quantise it before that");
    for (WeightOp weight : function.getOps<WeightOp>())
      if (weight.getQuantization())
        return emitError(nowhere) << "the model is quantised already, as " << weight.getName()
                                  << " shows; --quantize is for a checkpoint of floats";
    // A stored tensor is quantised for all that read it, or for none.
    DenseMap<Attribute, int64_t> readers;
    for (WeightOp weight : function.getOps<WeightOp>())
      ++readers[weight.getNameAttr()];
    SmallVector<std::pair<WeightOp, Encoding>> chosen;
    for (WeightOp weight : findLayerMatrices(function)) {
      if (Encoding encoding = encodingFor(weight, lowercase(to.getValue()) == "int4");
          gainsFrom(weight, encoding)) {
        chosen.emplace_back(weight, encoding);
        --readers[weight.getNameAttr()];
      }
    }
    for (auto &[weight, encoding] : chosen)
      if (readers[weight.getNameAttr()] == 0)
        setEncoding(weight, encoding);
    return success();
  }
};

} // namespace
} // namespace kerf
