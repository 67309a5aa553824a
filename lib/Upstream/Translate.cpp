// Goes through a function, and puts each op's translation in its place once that has been verified.
#include "ControlFlow.h"
#include "Inlining.h"
#include "Translation.h"

#include "kerf/Analysis/Constants.h"
#include "kerf/Upstream/Upstream.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Complex/IR/Complex.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Index/IR/IndexDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Shape/IR/Shape.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Tosa/IR/TosaOps.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/SetOperations.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace kerf {
namespace upstream {
namespace {

bool hasOpsOf(Operation *root, StringRef dialect) {
  auto stopAtOne = [&](Operation *op) {
    return dialectOf(op) == dialect ? WalkResult::interrupt() : WalkResult::advance();
  };
  return root->walk(stopAtOne).wasInterrupted();
}

bool hasStandIn(Operation *op) {
  return llvm::is_contained({"stablehlo", "chlo", "tm_tensor", "iree_linalg_ext"}, dialectOf(op));
}

bool isUpstreamTensorOp(Operation *op) {
  return (hasStandIn(op) ||
          llvm::is_contained({"arith", "linalg", "math", "tensor", "tosa"}, dialectOf(op))) &&
         llvm::any_of(dialectOf(op) == "linalg" ? TypeRange(op->getOperandTypes())
                                                : TypeRange(op->getResultTypes()),
                      llvm::IsaPred<TensorType>);
}

/// The message, if `op` is how JAX checks dynamic sizes. It is cut where the sizes would be filled
/// in.
StringAttr shapeAssertionOf(Operation *op) {
  auto target = op->getAttrOfType<StringAttr>("call_target_name"),
       message = op->getAttrOfType<StringAttr>("error_message");
  if (op->getName().getStringRef() != "stablehlo.custom_call" || !target ||
      target != "shape_assertion" || !message || op->getNumOperands() == 0 ||
      op->getNumResults() > 0)
    return nullptr;
  return StringAttr::get(op->getContext(), message.getValue().split(" Obtained dimension").first);
}

Values translateOp(Translation &b, Operation *op) {
  Values results;
  for (Type type : op->getResultTypes())
    elementFor(type);
  if (Attribute value = op->getNumResults() == 1 ? constantIn(op->getResult(0)) : nullptr)
    results = {b.constant(value, elementFor(op->getResult(0).getType()))};
  else if (dialectOf(op) == "linalg")
    results = translateLinalgOp(b, op);
  else if (auto apply = dyn_cast<affine::AffineApplyOp>(op))
    results = {evaluateAffine(b, apply.getMap().getResult(0), [&](AffineExpr leaf) {
      auto symbol = dyn_cast<AffineSymbolExpr>(leaf);
      return b.tensorOf(op->getOperand(symbol ? apply.getMap().getNumDims() + symbol.getPosition()
                                              : cast<AffineDimExpr>(leaf).getPosition()));
    })};
  else if (dialectOf(op) == "tensor")
    results = translateTensorOp(b, op);
  else if (op->getName().stripDialect() == "scatter" && op->getNumResults() == 1 &&
           isUpstreamTensorOp(op))
    results = {translateScatter(b, op)};
  else if (hasStandIn(op))
    results = translateStableHloOp(b, op);
  if (Value result = results.empty()
                         ? translateElementwise(b, op, [&](Value x) { return b.tensorOf(x); })
                         : nullptr)
    results = {result};
  if (results.empty() && (op->getNumResults() > 0 || !isa<linalg::LinalgOp>(op)))
    fail(ErrorCode::InvalidArgument, "Kerf does not read '", op->getName().getStringRef().str(),
         "'",
         op->hasAttr("call_target_name") ? " of " + textOf(op->getAttr("call_target_name")) : "");
  expectFit(results.size() == op->getNumResults());
  return results;
}

/// Returns why it could not, or nothing.
std::string replaceByKerfOps(Operation *op) {
  Operation *before = op->getPrevNode();
  try {
    Translation b(op);
    Values results;
    if (auto check = dyn_cast<cf::AssertOp>(op))
      RequireOp::create(b, b.tensorOf(check.getArg()), check.getMsgAttr());
    else if (StringAttr message = shapeAssertionOf(op))
      RequireOp::create(b, b.tensorOf(op->getOperand(0)), message);
    else
      results = translateOp(b, op);
    for (auto [result, old] : llvm::zip(results, op->getResults())) {
      expect(result || old.use_empty(), "Kerf reads only its first result");
      expectFit(!result || result.getType() == old.getType());
    }
    ScopedDiagnosticHandler silence(op->getContext(), [](Diagnostic &) {});
    for (Operation *made = op->getPrevNode(); made != before; made = made->getPrevNode())
      expectFit(succeeded(verify(made)));
    for (auto [result, old] : llvm::zip(results, op->getResults()))
      if (result)
        old.replaceAllUsesWith(result);
    op->erase();
    return "";
  } catch (const Error &error) {
    while (op->getPrevNode() != before)
      op->getPrevNode()->erase();
    return error.what();
  }
}

/// The functions that custom calls name. They are read as a part of those calls.
DenseSet<Attribute> findReducers(ModuleOp module) {
  DenseSet<Attribute> names;
  module.walk([&](Operation *op) {
    if (auto called = op->getAttrOfType<ArrayAttr>("called_computations"))
      names.insert_range(called);
  });
  return names;
}

class FunctionTranslator {
public:
  void run(func::FuncOp function) {
    auto isConstant = [](Operation &op) {
      return op.getNumResults() == 1 && constantIn(op.getResult(0));
    };
    for (Operation &op : llvm::make_early_inc_range(function.front()))
      translate(&op);
    unstackConstants(function);
    unflattenGathers(function);
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front())))
      if (isOpTriviallyDead(&op) || (op.use_empty() && isConstant(op)))
        op.erase();
    flattenConcats(function);
    for (Operation &op : function.front())
      if (reasons.contains(&op) && !isConstant(op))
        emitWarning(op.getLoc()) << "'" << op.getName() << "' stays as it is: " << reasons[&op];
  }

private:
  static constexpr int64_t kMostCopies = 1 << 18;

  void translate(Operation *op) {
    std::string reason;
    if (isControlFlow(op) && hasUpstreamTensorOps(op))
      reason = replaceByCopies(op);
    // An empty tensor is translated where it is read, since an op that stays may write to it.
    else if ((isUpstreamTensorOp(op) || isa<cf::AssertOp>(op) || shapeAssertionOf(op)) &&
             !isa<tensor::EmptyOp>(op))
      reason = replaceByKerfOps(op);
    if (!reason.empty())
      reasons[op] = reason;
  }

  std::string replaceByCopies(Operation *op) {
    Operation *before = op->getPrevNode();
    try {
      op->replaceAllUsesWith(unroll(op, [&](Operation *copy) {
        copy->walk([&](Operation *) { ++copies; });
        if (copies > kMostCopies)
          fail(ErrorCode::InvalidArgument, "Kerf unrolls at most ", kMostCopies, " ops");
        translate(copy);
      }));
      op->erase();
      return "";
    } catch (const Error &error) {
      while (op->getPrevNode() != before) {
        reasons.erase(op->getPrevNode());
        op->getPrevNode()->erase();
      }
      return error.what();
    }
  }

  DenseMap<Operation *, std::string> reasons;
  int64_t copies = 0;
};

} // namespace

Type elementFor(Type type) {
  Type element = getElementTypeOrSelf(type);
  if (element.isIndex() && !isa<UnrankedTensorType>(type))
    return IntegerType::get(type.getContext(), 64);
  expect(element.isIntOrFloat() &&
             isKerfTensor(isa<ShapedType>(type) ? type : RankedTensorType::get({}, element)),
         "Kerf has only ranked tensors of f32, bf16, f16, i64, i32 and i1");
  return element;
}

Value Translation::tensorOf(Value value) {
  constexpr int kDeepest = 512;
  Type element = elementFor(value.getType());
  if (isKerfTensor(value.getType()) && !value.getDefiningOp<tensor::EmptyOp>())
    return value;
  if (Value known = scalars.lookup(value))
    return known;
  llvm::SaveAndRestore deeper(depth, depth + 1);
  Operation *op = value.getDefiningOp();
  expect(op && op->getNumResults() == 1 && depth < kDeepest, "it reads a scalar that Kerf cannot");
  Value own = translateOp(*this, op).front();
  expectFit(own && getElementTypeOrSelf(own) == element);
  return scalars[value] = own;
}

Size Translation::sizeOf(OpFoldResult size) {
  std::optional<int64_t> fixed = getConstantIntValue(size);
  return fixed ? *fixed : Size(tensorOf(cast<Value>(size)));
}

Size Translation::offsetOf(OpFoldResult offset) {
  Size own = sizeOf(offset);
  std::optional<int64_t> known = own.value ? integerOf(own.value) : std::nullopt;
  return known ? *known : own;
}

} // namespace upstream

void registerUpstreamDialects(DialectRegistry &registry) {
  registry
      .insert<affine::AffineDialect, arith::ArithDialect, bufferization::BufferizationDialect,
              cf::ControlFlowDialect, complex::ComplexDialect, func::FuncDialect,
              index::IndexDialect, linalg::LinalgDialect, math::MathDialect, memref::MemRefDialect,
              scf::SCFDialect, shape::ShapeDialect, tensor::TensorDialect, tosa::TosaDialect>();
}

bool hasUpstreamTensorOps(Operation *root) {
  return root
      ->walk([](Operation *op) {
        return upstream::isUpstreamTensorOp(op) ? WalkResult::interrupt() : WalkResult::advance();
      })
      .wasInterrupted();
}

FailureOr<SmallVector<func::FuncOp>> translateToKerf(ModuleOp module) {
  SmallVector<func::FuncOp> translated;
  // The verifier pairs each op of a rank with one of the original, so both stay as they are.
  if (!hasUpstreamTensorOps(module) ||
      llvm::any_of(module.getOps<func::FuncOp>(), [](func::FuncOp function) {
        return function->hasAttr(attr::kBlocks) || function->hasAttr(attr::kMesh);
      }))
    return translated;
  // MLIR's verifier takes any op that is not registered for a terminator.
  for (auto function : module.getOps<func::FuncOp>())
    if (function.getBody().hasOneBlock() && !function.front().back().isRegistered())
      return emitError(function.front().back().getLoc(), "the function ends without a return");
  bool hasOwnOps = upstream::hasOpsOf(module, "kerf");
  upstream::dropShardingHints(module);
  auto replace = [](Operation *op) {
    return upstream::isTopK(op) && upstream::replaceByKerfOps(op).empty();
  };
  if (failed(upstream::inlineCalls(module, replace)))
    return failure();
  DenseSet<Attribute> reducers = upstream::findReducers(module);
  for (auto function : module.getOps<func::FuncOp>()) {
    if (!function.getBody().hasOneBlock() || !hasUpstreamTensorOps(function) ||
        reducers.contains(SymbolRefAttr::get(function)))
      continue;
    if (upstream::hasOpsOf(function, "tosa") && failed(upstream::convertTosa(function)))
      return failure();
    upstream::spellOutShapes(function);
    upstream::splitComplexNumbers(function);
    upstream::splitComplexNumbersOfLinalg(function);
    upstream::widenBytes(function);
    upstream::narrowDoubles(function);
    upstream::FunctionTranslator().run(function);
    // It has no positions and no cache, so it is called as any other graph is.
    if (!hasOwnOps && isLanguageModel(function))
      function.setArgAttr(0, attr::kName, StringAttr::get(function.getContext(), "input.0"));
    translated.push_back(function);
  }
  llvm::set_subtract(reducers, upstream::findReducers(module));
  for (auto function : llvm::make_early_inc_range(module.getOps<func::FuncOp>()))
    if (reducers.contains(SymbolRefAttr::get(function)) && function.symbolKnownUseEmpty(module))
      function.erase();
  return translated;
}

} // namespace kerf
