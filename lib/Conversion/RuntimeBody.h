// The runtime ops of a function while they are being built, beside the body that they will replace.
#pragma once

#include "Packs.h"

namespace kerf {

/// It has a block for what runs at load, and one for the rest.
class RuntimeBody {
public:
  explicit RuntimeBody(mlir::func::FuncOp function)
      : function(function), builder(function.getLoc(), function.getContext()),
        packs(function.getContext()) {
    builder.setInsertionPointToEnd(kernels.get());
  }
  RuntimeBody(const RuntimeBody &) = delete;
  RuntimeBody &operator=(const RuntimeBody &) = delete;
  ~RuntimeBody() { kernels->dropAllReferences(); }

  /// An op that gives a vector runs at load.
  mlir::OpBuilder &builderFor(mlir::Type result) {
    return mlir::isa<rt::BufferType>(result) ? builder : packs.builder;
  }

  /// The new ops must end in a terminator.
  void replaceBody() {
    mlir::Block &body = function.front();
    body.clear();
    body.eraseArguments(0, body.getNumArguments());
    body.getOperations().splice(body.end(), packs.block.getOperations());
    body.getOperations().splice(body.end(), kernels->getOperations());
    function.removeArgAttrsAttr();
    function.setType(builder.getFunctionType({}, body.getTerminator()->getOperandTypes()));
  }

  mlir::func::FuncOp function;
  mlir::ImplicitLocOpBuilder builder;
  Packs packs;

private:
  std::unique_ptr<mlir::Block> kernels = std::make_unique<mlir::Block>();
};

} // namespace kerf
