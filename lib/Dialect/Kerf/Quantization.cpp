#include "kerf/Dialect/Kerf/Quantization.h"

#include "kerf/Dialect/Kerf/Matrices.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf {
namespace {

/// By CodeType.
std::array<Type, 4> codeTypes(MLIRContext *context) {
  return {Float8E4M3FNType::get(context), Float4E2M1FNType::get(context),
          IntegerType::get(context, 4, IntegerType::Unsigned),
          IntegerType::get(context, 8, IntegerType::Unsigned)};
}

/// By ScaleType.
std::array<Type, 5> scaleTypes(MLIRContext *context) {
  return {Float32Type::get(context), BFloat16Type::get(context), Float16Type::get(context),
          Float8E4M3FNType::get(context), Float8E8M0FNUType::get(context)};
}

template <typename Enum>
Enum placeIn(ArrayRef<Type> types, Type type) {
  return static_cast<Enum>(type ? llvm::find(types, type) - types.begin() : 0);
}

Encoding toEncoding(Type codes, int64_t rows, int64_t columns, StringAttr suffix,
                    StoredLayout layout, Type scales, bool zeros, bool reordered, bool transposed,
                    bool fromFloats) {
  MLIRContext *context = codes.getContext();
  return {placeIn<CodeType>(codeTypes(context), codes),
          {rows ? rows : kWholeSide, columns ? columns : kWholeSide},
          suffix.str(),
          static_cast<Encoding::Layout>(layout),
          placeIn<ScaleType>(scaleTypes(context), scales),
          zeros,
          reordered,
          transposed,
          fromFloats};
}

bool isMatmul(Operation *op) { return isa<LinearOp, HeadLinearOp, DispatchOp, CombineOp>(op); }

/// The last linears before the experts' gates, and those that weigh the experts' biases by them.
DenseSet<Operation *> findRouters(func::FuncOp function) {
  llvm::SetVector<Operation *> before;
  DenseSet<Operation *> routers;
  for (CombineOp op : function.getOps<CombineOp>())
    routers.insert_range(
        llvm::make_filter_range(op.getGates().getUsers(), llvm::IsaPred<LinearOp>));
  for (DispatchOp op : function.getOps<DispatchOp>())
    before.insert(op.getGates().getDefiningOp());
  for (size_t next = 0; next < before.size(); ++next) {
    Operation *op = before[next];
    if (isa_and_present<LinearOp>(op))
      routers.insert(op);
    else if (op && !isMatmul(op))
      for (Value operand : op->getOperands())
        before.insert(operand.getDefiningOp());
  }
  return routers;
}

} // namespace

LogicalResult BlockScaledAttr::verify(function_ref<InFlightDiagnostic()> emitError, Type codes,
                                      int64_t rows, int64_t columns, StringAttr suffix,
                                      StoredLayout layout, Type scales, bool zeros, bool reordered,
                                      bool transposed, bool fromFloats) {
  if (!llvm::is_contained(codeTypes(codes.getContext()), codes))
    return emitError() << "the codes must be f8E4M3FN, f4E2M1FN, ui4 or ui8, not " << codes;
  if (scales && !llvm::is_contained(scaleTypes(codes.getContext()), scales))
    return emitError() << "the scales must be f32, bf16, f16, f8E4M3FN or f8E8M0FNU, not "
                       << scales;
  const char *fault = toEncoding(codes, rows, columns, suffix, layout, scales, zeros, reordered,
                                 transposed, fromFloats)
                          .check();
  return fault ? emitError() << fault : success();
}

std::optional<Encoding> encodingOf(WeightOp weight) {
  BlockScaledAttr own = weight ? weight.getQuantizationAttr() : nullptr;
  if (!own)
    return std::nullopt;
  return toEncoding(own.getCodes(), own.getRows(), own.getColumns(), own.getSuffix(),
                    own.getLayout(), own.getScales(), own.getZeros(), own.getReordered(),
                    own.getTransposed(), own.getFromFloats());
}

void setEncoding(WeightOp weight, const Encoding &encoding) {
  MLIRContext *context = weight.getContext();
  auto scales = static_cast<size_t>(encoding.scales);
  weight.setQuantizationAttr(BlockScaledAttr::get(
      context, codeTypes(context)[static_cast<size_t>(encoding.codes)],
      encoding.block[0] % kWholeSide, encoding.block[1] % kWholeSide,
      StringAttr::get(context, encoding.suffix), static_cast<StoredLayout>(encoding.layout),
      scales ? scaleTypes(context)[scales] : Type(), encoding.hasZeros, encoding.isReordered,
      encoding.isTransposed, encoding.isFromFloats));
}

bool keepsCodes(WeightOp weight, bool isTransposed) {
  std::optional<Encoding> own = encodingOf(weight);
  return own && (own->isTransposed == isTransposed || (own->canBeTurned() && own->block[0] >= 8));
}

bool isUsedTransposed(Value weight) {
  return llvm::any_of(weight.getUsers(), [](Operation *user) {
    return TypeSwitch<Operation *, bool>(user)
        .Case([](ReshapeOp stack) { return getMatrixWeight(stack) && isUsedTransposed(stack); })
        .Case([](ConcatOp joined) { return isUsedTransposed(joined); })
        .Case<LinearOp, DispatchOp, CombineOp>([](auto op) { return op.getTransposed(); })
        .Default(false);
  });
}

SmallVector<WeightOp> findLayerMatrices(func::FuncOp function) {
  DenseSet<Operation *> wide = findRouters(function);
  if (auto linears = llvm::to_vector(function.getOps<LinearOp>());
      !linears.empty() && isLanguageModel(function))
    wide.insert(linears.back());
  // One that is stored in parts, or in another shape, passes through other ops first.
  auto isMultiplied = [&](auto &again, Operation *op) -> bool {
    return !op->use_empty() && llvm::all_of(op->getUses(), [&](OpOperand &use) {
      Operation *user = use.getOwner();
      if (isa<ReshapeOp, SliceOp, SplitOp, TransposeOp, ConcatOp>(user))
        return again(again, user);
      return isMatmul(user) && use.getOperandNumber() == 1 && !wide.contains(user);
    });
  };
  return llvm::filter_to_vector<6>(getCheckpointWeights(function), [&](WeightOp weight) {
    return std::ssize(shapeOf(weight)) >= 2 + weight.getStacked() &&
           isMultiplied(isMultiplied, weight);
  });
}

} // namespace kerf
