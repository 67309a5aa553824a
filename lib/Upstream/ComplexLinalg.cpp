// Tensors of complex numbers in linalg, as torch-mlir writes rotary encodings, become their real
// and imaginary parts. Upstream's own conversion spells out the arithmetic in the bodies.
#include "Complex.h"
#include "Translation.h"

#include "mlir/Conversion/ComplexToStandard/ComplexToStandard.h"
#include "mlir/Dialect/Complex/IR/Complex.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

bool isComplex(Value value) { return hasComplexFloats(value.getType()); }

class Splitter {
public:
  explicit Splitter(MLIRContext *context) : b(context) {}

  /// An op of any other kind keeps its complex operands, and so the ops that make them stay too.
  void run(func::FuncOp function) {
    SmallVector<Operation *> replaced;
    for (Operation &op : llvm::make_early_inc_range(function.front())) {
      b.setInsertionPoint(&op);
      if (op.getNumResults() == 1 && canSplit(&op) && split(&op))
        replaced.push_back(&op);
    }
    eraseUnused(replaced);
  }

private:
  /// Whether it has complex tensors, and the parts of all that it reads are known.
  bool canSplit(Operation *root) const {
    bool hasAny = isComplex(root->getResult(0)), lacksAny = false;
    root->walk([&](Operation *op) {
      for (Value operand : llvm::make_filter_range(op->getOperands(), isComplex)) {
        hasAny = true;
        lacksAny |= !parts.contains(operand) || (op != root && !isa<tensor::ExtractOp>(op));
      }
    });
    return hasAny && !lacksAny;
  }

  bool split(Operation *op) {
    Value result = op->getResult(0);
    auto generic = dyn_cast<linalg::GenericOp>(op);
    if (generic && !isComplex(result)) {
      result.replaceAllUsesWith(partOf(generic, 0));
    } else if (generic && generic.getRegionOutputArgs()[0].use_empty()) {
      parts[result] = {partOf(generic, 0), partOf(generic, 1)};
    } else if (DenseElementsAttr values =
                   constantIn(result) ? findDense(constantIn(result)) : nullptr;
               values && values.getType() == result.getType()) {
      parts[result] = {arith::ConstantOp::create(b, op->getLoc(), complexPart(values, 0)),
                       arith::ConstantOp::create(b, op->getLoc(), complexPart(values, 1))};
    } else if (isa<tensor::CastOp, tensor::CollapseShapeOp, tensor::ConcatOp, tensor::EmptyOp,
                   tensor::ExpandShapeOp, tensor::ExtractSliceOp, tensor::InsertSliceOp>(op)) {
      parts[result] = {copyForPart(b, op, 0, parts)->getResult(0),
                       copyForPart(b, op, 1, parts)->getResult(0)};
    } else if (auto size = dyn_cast<tensor::DimOp>(op)) {
      size.getSourceMutable().assign(parts[size.getSource()][0]);
      return false;
    } else {
      return false;
    }
    return true;
  }

  /// A copy that reads both parts of each input, and gives one of its result if that is complex.
  Value partOf(linalg::GenericOp op, int part) {
    auto copy = cast<linalg::GenericOp>(copyForPart(b, op, part, parts));
    OpBuilder::InsertionGuard outside(b);
    Block *body = copy.getBody();
    b.setInsertionPointToStart(body);
    SmallVector<AffineMap> maps = op.getIndexingMapsArray();
    for (auto [index, input] : llvm::enumerate(op.getInputs())) {
      if (!isComplex(input))
        continue;
      Value own = body->getArgument(index);
      Value other = body->insertArgument(body->getNumArguments() - 1, b.getF32Type(), own.getLoc());
      copy.getInputsMutable().append(parts[input][1 - part]);
      maps.insert(maps.end() - 1, AffineMap(maps[index]));
      auto number = complex::CreateOp::create(b, own.getLoc(), own.getType(), part ? other : own,
                                              part ? own : other);
      own.replaceAllUsesExcept(number, number);
      own.setType(b.getF32Type());
    }
    copy.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));
    body->walk([&](tensor::ExtractOp read) { readParts(read); });
    if (isComplex(op->getResult(0))) {
      body->getArguments().back().setType(b.getF32Type());
      OpOperand &given = body->getTerminator()->getOpOperand(0);
      b.setInsertionPoint(given.getOwner());
      given.set(part ? Value(complex::ImOp::create(b, op.getLoc(), given.get()))
                     : complex::ReOp::create(b, op.getLoc(), given.get()));
    }
    spellOutArithmetic(copy);
    return copy->getResult(0);
  }

  void readParts(tensor::ExtractOp op) {
    if (!isComplex(op.getTensor()))
      return;
    b.setInsertionPoint(op);
    auto own = llvm::map_to_vector(parts[op.getTensor()], [&](Value part) -> Value {
      return tensor::ExtractOp::create(b, op.getLoc(), part, op.getIndices());
    });
    op.replaceAllUsesWith(
        complex::CreateOp::create(b, op.getLoc(), op.getType(), own[0], own[1]).getResult());
    op.erase();
  }

  /// What cannot be spelled out stays, and keeps its op from being read.
  static void spellOutArithmetic(linalg::GenericOp op) {
    RewritePatternSet patterns(op.getContext());
    populateComplexToStandardConversionPatterns(patterns);
    ConversionTarget target(*op.getContext());
    target.addLegalDialect("arith", "math");
    target.addLegalOp<complex::CreateOp, complex::ImOp, complex::ReOp>();
    (void)applyPartialConversion(op, target, std::move(patterns));
    SmallVector<Operation *> inner;
    op.getBody()->walk([&](Operation *own) { inner.push_back(own); });
    (void)applyOpPatternsGreedily(
        inner, {}, GreedyRewriteConfig().setScope(&op.getRegion()).enableConstantCSE(false));
  }

  OpBuilder b;
  DenseMap<Value, ComplexParts> parts;
};

} // namespace

void splitComplexNumbersOfLinalg(func::FuncOp function) {
  Splitter(function.getContext()).run(function);
}

} // namespace kerf::upstream
