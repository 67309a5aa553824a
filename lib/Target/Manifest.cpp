#include "kerf/Dialect/Kerf/ElementType.h"
#include "kerf/Dialect/Kerf/Kerf.h"
#include "kerf/Target/Program.h"
#include "kerf/Verify/Batch.h"

#include "support/Error.h"

#include "mlir/IR/TypeUtilities.h"
#include "mlir/Support/DebugStringHelper.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace kerf {
namespace {

LogicalResult describeTensors(func::FuncOp function, bool ofResults,
                              std::vector<TensorSpec> &specs) {
  llvm::StringSet<> names;
  for (auto [index, type] :
       llvm::enumerate(ofResults ? function.getResultTypes() : function.getArgumentTypes())) {
    auto stated = ofResults ? function.getResultAttrOfType<StringAttr>(index, attr::kName)
                            : function.getArgAttrOfType<StringAttr>(index, attr::kName);
    std::string name = stated ? stated.str() : cat(ofResults ? "output." : "input.", index);
    std::optional<ScalarType> element = parseScalarType(debugString(getElementTypeOrSelf(type)));
    if (!element || !isa<RankedTensorType>(type))
      return emitError(function.getLoc())
             << name << " is " << type
             << ", and a bundle takes and gives only tensors of f32, bf16, f16, i64, i32 and i1";
    if (!names.insert(name).second)
      return emitError(function.getLoc())
             << "two arguments or results have the name '" << name << "'";
    specs.push_back({name, *element, cast<ShapedType>(type).getShape()});
    std::ranges::replace(specs.back().shape, ShapedType::kDynamic, -1);
  }
  return success();
}

} // namespace

LogicalResult describeGraph(func::FuncOp original, Manifest &manifest) {
  if (manifest.mesh[MeshAxis::Cp] > 1 || manifest.mesh[MeshAxis::Pp] > 1)
    return emitError(original.getLoc())
           << "only a language model can have the mesh " << manifest.mesh.str();
  if (original->hasAttr(attr::kReproducible))
    return emitError(original.getLoc())
           << "only a language model's bundle can be reproducible, since a graph's kernels are "
              "chosen by its sizes";
  manifest.kind = ModelKind::Graph;
  manifest.needsWeights = !getCheckpointWeights(original).empty();
  for (LinearOp linear : original.getOps<LinearOp>())
    manifest.dtype = toDType(linear.getType());
  if (failed(describeTensors(original, false, manifest.inputs)) ||
      failed(describeTensors(original, true, manifest.outputs)))
    return failure();
  if (manifest.mesh[MeshAxis::Dp] == 1)
    return success();
  verifier::Batch batch = verifier::findBatch(original);
  if (!batch.problem.empty())
    return emitError(original.getLoc())
           << "the mesh " << manifest.mesh.str() << " " << batch.problem;
  for (auto [spec, dim] :
       llvm::zip(llvm::concat<TensorSpec>(manifest.inputs, manifest.outputs), batch.dims))
    spec.batchDim = dim;
  return success();
}

LogicalResult describeModel(func::FuncOp original, Manifest &manifest) {
  constexpr int64_t kDefaultContextLength = 4096;
  auto logits = cast<RankedTensorType>(original.getResultTypes()[0]);
  manifest.dtype = toDType(logits);
  manifest.isReproducible = original->hasAttr(attr::kReproducible);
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
