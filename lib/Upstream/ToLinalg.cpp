// Takes a module's kerf ops apart until only upstream's are left.
#include "Primitives.h"
#include "Translation.h"
#include "kerf/Upstream/Decompose.h"

#include "kerf/Upstream/Upstream.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace kerf {
namespace upstream {
namespace {

/// Each range's first index, and the one after its last.
Attribute boundsOf(Builder &builder, RangesAttr ranges) {
  SmallVector<int64_t> bounds;
  for (Range range : ranges.getRanges())
    bounds.append({range.begin, range.end});
  return builder.getDenseI64ArrayAttr(bounds);
}

DictionaryAttr withoutKerf(DictionaryAttr given, MLIRContext *context) {
  NamedAttrList attributes(given);
  if (Attribute name = attributes.erase(attr::kName))
    attributes.append("io.name", name);
  auto part = dyn_cast_if_present<DictionaryAttr>(attributes.erase(attr::kPart));
  auto whole = part ? part.getAs<TypeAttr>("of") : nullptr;
  auto type = whole ? dyn_cast<RankedTensorType>(whole.getValue()) : nullptr;
  if (type && part.getAs<IntegerAttr>("dim") && part.getAs<RangesAttr>("ranges")) {
    attributes.append("slice.of", whole);
    attributes.append("slice.dim", part.get("dim"));
    Builder builder(context);
    attributes.append("slice.ranges", boundsOf(builder, part.getAs<RangesAttr>("ranges")));
  }
  return attributes.getDictionary(context);
}

class Converter {
public:
  explicit Converter(ModuleOp module) : module(module) {}

  LogicalResult run() {
    SmallVector<Operation *> left;
    auto collect = [&] {
      left.clear();
      module.walk([&](Operation *op) {
        if (op->getName().getDialectNamespace().starts_with("kerf"))
          left.push_back(op);
      });
    };
    for (collect(); !left.empty(); collect())
      for (Operation *op : left)
        if (failed(convert(op)))
          return failure();
    module.walk([&](Operation *op) { removeAttributes(op); });
    IRRewriter rewriter(module.getContext());
    DominanceInfo dominance;
    eliminateCommonSubExpressions(rewriter, dominance, module);
    return success();
  }

private:
  LogicalResult convert(Operation *op) {
    TensorBuilder b(op);
    if (auto require = dyn_cast<RequireOp>(op)) {
      cf::AssertOp::create(b, elementIn(b, require.getCondition(), b.getI1Type()),
                           require.getMessage());
    } else if (!isOpTriviallyDead(op)) {
      if (!llvm::all_of(llvm::concat<Value>(op->getOperands(), op->getResults()),
                        [](Value value) { return isKerfTensor(value.getType()); }))
        return op->emitOpError("has no form in upstream's dialects for these types");
      Values results = decompose(b, op);
      auto weight = dyn_cast<WeightOp>(op);
      if (weight && failed(checkWeight(weight)))
        return failure();
      if (results.empty())
        results = {weight ? valueFor(b, weight) : lowerPrimitive(b, op)};
      results[0] = results[0] ? results[0] : lowerCollective(b, op);
      if (!results[0])
        return op->emitOpError()
               << "has no form in upstream's dialects. --kerf-to-linalg takes rank "
                  "functions of tensor parallelism alone, without sequence "
                  "parallelism, an indexer or long rotary frequencies";
      op->replaceAllUsesWith(results);
    }
    op->erase();
    return success();
  }

  LogicalResult checkWeight(WeightOp op) {
    if (op.getQuantization())
      return op.emitOpError("is quantised, and upstream's dialects would take it as floats");
    auto function = op->getParentOfType<func::FuncOp>();
    if (!op.getValuesAttr() && (!function || isCalled(function)))
      return op.emitOpError("becomes an argument, so it must be in a function that no other calls");
    return success();
  }

  bool isCalled(func::FuncOp function) {
    auto [known, isNew] = called.try_emplace(function, false);
    if (isNew)
      module.walk(
          [&](func::CallOp call) { known->second |= call.getCallee() == function.getName(); });
    return known->second;
  }

  /// A table's values, or an argument for a tensor of the checkpoint.
  Value valueFor(TensorBuilder &b, WeightOp op) {
    ArrayRef<int64_t> shape = op.getFullShape();
    auto held = llvm::map_to_vector(llvm::seq<unsigned>(shape.size()), [&](unsigned dim) {
      return RangesAttr::get(b.getContext(), op.getHeld(dim));
    });
    if (op.getValuesAttr()) {
      Value table = arith::ConstantOp::create(b, cast<TypedAttr>(op.getValuesAttr()));
      for (auto [dim, ranges] : llvm::enumerate(held))
        table = ranges.size() == shape[dim] ? table : SliceOp::create(b, table, dim, ranges);
      return b.convert(table, op.getType().getElementType());
    }
    NamedAttrList attributes;
    attributes.append("weight.names",
                      b.getStrArrayAttr(llvm::to_vector_of<StringRef>(op.getNames())));
    if (op.getStacked())
      attributes.append("weight.stacked", b.getUnitAttr());
    if (op.getSliceAttr()) {
      attributes.append("weight.shape", b.getDenseI64ArrayAttr(shape));
      attributes.append("weight.ranges",
                        b.getArrayAttr(llvm::map_to_vector(
                            held, [&](RangesAttr own) { return boundsOf(b, own); })));
    }
    auto function = op->getParentOfType<func::FuncOp>();
    DictionaryAttr description = attributes.getDictionary(b.getContext());
    Value &argument = weights[{function, description, op.getType()}];
    if (!argument) {
      argument = function.front().addArgument(op.getType(), op.getLoc());
      added[function].push_back(description);
    }
    return argument;
  }

  void removeAttributes(Operation *op) {
    MLIRContext *context = op->getContext();
    for (NamedAttribute attribute : op->getDiscardableAttrDictionary())
      if (attribute.getName().strref().starts_with("kerf."))
        op->removeDiscardableAttr(attribute.getName());
    auto function = dyn_cast<func::FuncOp>(op);
    if (!function || function.isExternal())
      return;
    SmallVector<DictionaryAttr> arguments, results;
    function.getAllArgAttrs(arguments);
    function.getAllResultAttrs(results);
    for (DictionaryAttr &attributes : llvm::concat<DictionaryAttr>(arguments, results))
      attributes = withoutKerf(attributes, context);
    arguments.append(added.lookup(function));
    function.setType(
        FunctionType::get(context, function.front().getArgumentTypes(), function.getResultTypes()));
    function.setAllArgAttrs(arguments);
    function.setAllResultAttrs(results);
  }

  ModuleOp module;
  DenseMap<Operation *, bool> called;
  DenseMap<std::tuple<Operation *, Attribute, Type>, Value> weights;
  DenseMap<Operation *, SmallVector<DictionaryAttr>> added;
};

} // namespace
} // namespace upstream

LogicalResult convertToLinalg(ModuleOp module) { return upstream::Converter(module).run(); }

} // namespace kerf
