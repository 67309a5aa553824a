#include "kerf/Dialect/Kerf/ElementType.h"
#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Target/Program.h"

using namespace mlir;

namespace kerf {

LogicalResult describeModel(func::FuncOp original, Manifest &manifest) {
  constexpr int64_t kDefaultContextLength = 4096;
  auto logits = cast<RankedTensorType>(original.getResultTypes()[0]);
  manifest.dtype = toDType(logits);
  manifest.vocabSize = logits.getShape().back();
  if (manifest.vocabSize < 1 || manifest.vocabSize > INT32_MAX)
    return emitError(original.getLoc()) << "cannot sample from " << logits;
  auto stated = original->getAttrOfType<IntegerAttr>(attr::kContextLength);
  manifest.contextLength = stated ? stated.getInt() : kDefaultContextLength;
  if (auto eos = original->getAttrOfType<DenseI32ArrayAttr>(attr::kEosTokens))
    manifest.eosTokens = eos.asArrayRef();

  for (RotaryOp rotary : original.getOps<RotaryOp>())
    if (auto length = rotary.getLongAfter();
        length && !llvm::is_contained(manifest.restartLengths, *length))
      manifest.restartLengths.push_back(static_cast<int32_t>(*length));

  // An id outside a table would silently read zeros.
  for (EmbeddingOp lookup : original.getOps<EmbeddingOp>()) {
    int64_t rows = lookup.getTable().getType().getDimSize(0);
    if (lookup.getIds() != original.getArgument(0))
      manifest.contextLength = std::clamp<int64_t>(rows, 1, manifest.contextLength);
    else if (rows < manifest.vocabSize)
      return lookup.emitOpError() << "has " << rows << " rows, but the model can generate "
                                  << manifest.vocabSize << " different tokens";
  }
  return success();
}

} // namespace kerf
