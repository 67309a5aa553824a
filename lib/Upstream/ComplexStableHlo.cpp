// StableHLO's complex numbers, as rotary encodings use them, become their real and imaginary parts.
#include "Complex.h"
#include "Translation.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

class ComplexSplitter {
public:
  explicit ComplexSplitter(MLIRContext *context) : builder(context) {}

  /// An op of any other kind keeps its complex operands, and so the ops that make them stay too.
  void run(func::FuncOp function) {
    SmallVector<Operation *> replaced;
    function.walk<WalkOrder::PreOrder>([&](Operation *op) {
      if (op->getName().getStringRef() == "stablehlo.while")
        captureInvariants(op);
      if (op->getName().getDialectNamespace() != "stablehlo" || op->getNumResults() != 1 ||
          llvm::any_of(op->getOperands(), [&](Value x) {
            return hasComplexFloats(x.getType()) && !parts.contains(x);
          }))
        return;
      builder.setInsertionPoint(current = op);
      if (hasComplexFloats(op->getResult(0).getType()) ? split() : takePart())
        replaced.push_back(op);
    });
    eraseUnused(replaced);
  }

private:
  using Parts = ComplexParts;

  StringRef name() const { return current->getName().stripDialect(); }

  ShapedType partType() {
    return cast<ShapedType>(current->getResult(0).getType()).clone(builder.getF32Type());
  }

  Value make(StringRef mnemonic, ValueRange operands, ArrayRef<NamedAttribute> attributes = {}) {
    return builder
        .create(current->getLoc(), builder.getStringAttr("stablehlo." + mnemonic), operands,
                partType(), attributes)
        ->getResult(0);
  }

  /// A loop that hands a table on unchanged reads it from outside, and carries its real part idly.
  void captureInvariants(Operation *loop) {
    auto fits = [&](Region &region) {
      return region.hasOneBlock() && !region.front().empty() &&
             llvm::equal(region.getArgumentTypes(), loop->getOperandTypes());
    };
    if (loop->getNumRegions() != 2 || !llvm::all_of(loop->getRegions(), fits) ||
        !llvm::equal(loop->getOperandTypes(), loop->getResultTypes()))
      return;
    Block &test = loop->getRegion(0).front(), &body = loop->getRegion(1).front();
    for (OpOperand &handed : body.back().getOpOperands()) {
      unsigned index = handed.getOperandNumber();
      if (index >= body.getNumArguments() || handed.get() != body.getArgument(index) ||
          !parts.contains(loop->getOperand(index)))
        continue;
      Value table = loop->getOperand(index), real = parts[table][0];
      for (Value own :
           {Value(test.getArgument(index)), handed.get(), Value(loop->getResult(index))}) {
        own.replaceUsesWithIf(table, [&](OpOperand &use) { return &use != &handed; });
        own.setType(real.getType());
      }
      loop->setOperand(index, real);
    }
  }

  bool takePart() {
    if ((name() != "real" && name() != "imag") || current->getNumOperands() != 1)
      return false;
    Value part = parts.lookup(current->getOperand(0))[name() == "imag"];
    if (!part || part.getType() != current->getResult(0).getType())
      return false;
    current->getResult(0).replaceAllUsesWith(part);
    return true;
  }

  bool split() {
    std::optional<Parts> own = compute();
    if (own)
      parts[current->getResult(0)] = *own;
    return own.has_value();
  }

  std::optional<Parts> compute() {
    constexpr StringRef kPartByPart =
        "add broadcast_in_dim concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_reshape "
        "dynamic_slice gather negate real_dynamic_slice reshape select slice subtract transpose";
    OperandRange given = current->getOperands();
    size_t count = llvm::count_if(given.getTypes(), hasComplexFloats);
    auto is = [&](StringRef wanted, size_t operands, size_t complex) {
      return name() == wanted && given.size() == operands && count == complex;
    };
    if (count > 0 && llvm::is_contained(llvm::split(kPartByPart, ' '), name()))
      return Parts{copyFor(0), copyFor(1)};
    if (auto values = dyn_cast_if_present<DenseElementsAttr>(constantIn(current->getResult(0)));
        values && values.getType() == current->getResult(0).getType())
      return Parts{constantFor(values, 0), constantFor(values, 1)};
    if (is("complex", 2, 0))
      return Parts{given[0], given[1]};
    if (is("convert", 1, 0)) {
      Value real = make("convert", given);
      return Parts{real, make("subtract", {real, real})};
    }
    if (is("exponential", 1, 1)) {
      auto [real, angle] = parts[given[0]];
      Value size = make("exponential", real);
      return Parts{make("multiply", {size, make("cosine", angle)}),
                   make("multiply", {size, make("sine", angle)})};
    }
    if (!is("multiply", 2, 2))
      return std::nullopt;
    auto product = [&](int left, int right) {
      return make("multiply", {parts[given[0]][left], parts[given[1]][right]});
    };
    return Parts{make("subtract", {product(0, 0), product(1, 1)}),
                 make("add", {product(0, 1), product(1, 0)})};
  }

  Value copyFor(int part) { return copyForPart(builder, current, part, parts)->getResult(0); }

  Value constantFor(DenseElementsAttr values, int part) {
    return make("constant", {}, builder.getNamedAttr("value", complexPart(values, part)));
  }

  OpBuilder builder;
  Operation *current = nullptr;
  DenseMap<Value, Parts> parts;
};

} // namespace

void splitComplexNumbers(func::FuncOp function) {
  ComplexSplitter(function.getContext()).run(function);
}

} // namespace kerf::upstream
