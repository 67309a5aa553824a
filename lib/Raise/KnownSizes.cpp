#include "KnownSizes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace kerf::raising {

bool hasSizesToInfer(func::FuncOp function) {
  auto isReadable = [](Operation &op) {
    return (isa_and_present<KerfDialect>(op.getDialect()) || isa<arith::ConstantOp>(op)) &&
           llvm::all_of(op.getResultTypes(), isKerfTensor);
  };
  return llvm::all_of(function.getArgumentTypes(), isKerfTensor) &&
         llvm::any_of(function.getArguments(),
                      [](Value x) { return !ShapedType::isStaticShape(shapeOf(x)); }) &&
         llvm::all_of(function.front().without_terminator(), isReadable);
}

KnownSizes::KnownSizes(func::FuncOp function, TensorBuilder &b) : function(function), b(b) {
  table.cancelsSizes = true;
  if (hasSizesToInfer(function))
    shapes.emplace(function, table);
}

void KnownSizes::requireEqualInputs() {
  if (!shapes)
    return;
  for (BlockArgument argument : function.getArguments()) {
    for (int64_t dim : llvm::seq(rankOf(argument))) {
      std::optional<int> entry = shapes->of(argument)[dim].entry();
      auto source = entry ? table.inputOf(*entry) : std::nullopt;
      if (source && *source != std::pair<int64_t, int64_t>(argument.getArgNumber(), dim))
        RequireOp::create(
            b, b.map(Function::Eq, {b.sizeOf(argument, dim).value, sizeOf(argument, dim)}),
            llvm::formatv("dimension {0} of input {1} must equal dimension {2} of input {3}", dim,
                          argument.getArgNumber(), source->second, source->first)
                .str());
    }
  }
}

Value KnownSizes::valueOf(Value scalar) {
  std::optional<graph::Count> count = shapes ? shapes->valueOf(scalar) : std::nullopt;
  Type element = getElementTypeOrSelf(scalar);
  if (count && element.isInteger(1))
    return count->number() ? b.truth(*count != 0) : nullptr;
  Value wide = count ? build(table.expanded(*count)) : nullptr;
  return wide ? b.convert(wide, element) : nullptr;
}

void KnownSizes::note(Value scalar, Value copy) {
  std::optional<graph::Count> count = shapes ? shapes->valueOf(scalar) : std::nullopt;
  if (count && count->entry() && !built[*count] && !getElementTypeOrSelf(scalar).isInteger(1))
    built[*count] = b.convert(copy, b.getI64Type());
}

void KnownSizes::noteCheck(RequireOp check) {
  auto test = check.getCondition().getDefiningOp<MapOp>();
  if (!shapes || !test || test.getFunction() != Function::Eq)
    return;
  std::optional<graph::Count> first = shapes->valueOf(test.getOperand(0)),
                              second = shapes->valueOf(test.getOperand(1));
  if (Value size = first && second && !first->number() && !second->number()
                       ? build(table.expanded(*first))
                       : nullptr)
    built[table.expanded(*second)] = size;
}

Value KnownSizes::sizeOf(Value tensor, int64_t dim) {
  return shapes && !shapes->of(tensor)[dim].number()
             ? build(table.expanded(shapes->of(tensor)[dim]))
             : nullptr;
}

Value KnownSizes::build(const graph::Count &count) {
  if (std::optional<int64_t> number = count.number())
    return b.integer(*number);
  if (auto known = built.find(count); known != built.end() && known->second)
    return known->second;
  if (std::optional<int> entry = count.entry()) {
    auto source = table.inputOf(*entry);
    return built[count] = source
                              ? b.sizeOf(function.getArgument(source->first), source->second).value
                              : nullptr;
  }
  if (!count.isProduct()) {
    graph::Count rest = count, term;
    term.terms.insert(rest.terms.extract(rest.terms.begin()));
    Value first = build(rest), second = build(term);
    return built[count] = first && second ? b.add(first, second) : nullptr;
  }
  graph::Count last = graph::Count::ofEntry(count.terms.begin()->first.back());
  Value rest = build(count.dividedBy(last).value_or(0)), factor = build(last);
  return built[count] = rest && factor ? b.mul(factor, rest) : nullptr;
}

} // namespace kerf::raising
