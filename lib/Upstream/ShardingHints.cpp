// Kerf plans the sharding itself, so it drops what the writer asked of XLA's partitioners.
#include "Translation.h"

using namespace mlir;

namespace kerf::upstream {

void dropShardingHints(ModuleOp module) {
  bool needsMeshes = false;
  SmallVector<Operation *> meshes;
  module.walk([&](Operation *op) {
    StringRef name = op->getName().getStringRef();
    auto target = op->getAttrOfType<StringAttr>("call_target_name");
    bool isHint = name == "sdy.sharding_constraint" || name == "sdy.reshard" ||
                  (name == "stablehlo.custom_call" && target && target == "Sharding");
    if (isHint && llvm::equal(op->getOperandTypes(), op->getResultTypes())) {
      op->replaceAllUsesWith(op->getOperands());
      op->erase();
    } else if (name == "sdy.mesh" && op->use_empty()) {
      meshes.push_back(op);
    } else {
      needsMeshes |= dialectOf(op) == "sdy";
    }
  });
  if (needsMeshes || meshes.empty())
    return;
  auto key = StringAttr::get(module.getContext(), "sdy.sharding");
  module.walk([&](Operation *op) { op->removeDiscardableAttr(key); });
  for (auto function : module.getOps<func::FuncOp>()) {
    for (unsigned index : llvm::seq(function.getNumArguments()))
      function.removeArgAttr(index, key);
    for (unsigned index : llvm::seq(function.getNumResults()))
      function.removeResultAttr(index, key);
  }
  for (Operation *mesh : meshes)
    mesh->erase();
}

} // namespace kerf::upstream
