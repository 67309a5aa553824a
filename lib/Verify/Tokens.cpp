#include "Tokens.h"

#include "Alignment.h"
#include "Arithmetic.h"

#include "support/Error.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

bool hasTokens(Value value) {
  auto tensor = dyn_cast<RankedTensorType>(value.getType());
  return !tensor || !tensor.hasStaticShape();
}

bool treatsTokensOneByOne(Operation *op) {
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    if (hasTokens(value) && !isPerToken(value.getType()))
      return false;
  if (isa<LinearOp, EmbeddingOp, RotaryOp, ReshapeOp, SliceOp, SplitOp, DispatchOp, CombineOp,
          SumSquaresOp, RmsScaleOp, AwaitOp, HeadLinearOp, GroupNormOp, GroupSquaresOp,
          GroupScaleOp>(op))
    return true;
  if (isa<RmsNormOp, LayerNormOp>(op) || !isArithmetic(op) ||
      isa<AttentionOp, HeadMatmulOp, SdpaOp>(op))
    return isa<RmsNormOp, LayerNormOp>(op);
  return llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
    return !hasTokens(operand.get()) || alignmentOf(op, operand.getOperandNumber()).front() == 0;
  });
}

} // namespace

void Tokens::set(ValueRange locals, Axes axes) {
  for (Value local : locals)
    if (axes.any())
      shared[local] = axes;
}

std::optional<MeshAxis> Tokens::findAxis(StringRef name) const {
  std::optional<MeshAxis> axis = parseMeshAxis(name);
  return axis && (axis == MeshAxis::Tp || mesh[*axis] > 1) ? axis : std::nullopt;
}

std::string Tokens::describe(Axes axes) {
  std::string names;
  for (MeshAxis axis : llvm::reverse(kMeshAxes))
    if ((axes & only(axis)).any())
      names += cat(names.empty() ? "" : ", ", nameOf(axis));
  return names.empty() ? "all tokens" : "a share of the tokens along " + names;
}

std::string Tokens::runAlong(Operation *op, StringRef axisName) {
  std::optional<MeshAxis> axis = findAxis(axisName);
  if (!axis)
    return cat("the mesh has no axis '", axisName.str(), "'");
  Axes given = of(op->getOperand(0)), own = only(*axis), inner(own.to_ulong() - 1);
  auto counts = op->getAttrOfType<DenseI64ArrayAttr>("counts");
  bool changes = isa<ShareOp, MergeAttentionOp>(op) || (counts && counts.empty());
  bool gathers = changes && isa<AllGatherOp>(op);
  set(op->getResults(), changes ? given ^ own : given);
  if ((given & own).any() == gathers &&
      (!changes || ((given & inner).none() && axis != MeshAxis::Pp)))
    return "";
  return cat(gathers   ? "gathers"
             : changes ? "shares out"
                       : "combines",
             " along ", axisName.str(), " a value that has ", describe(given));
}

std::string Tokens::runPartial(PartialAttentionOp op) {
  Axes queries = of(op.getQuery()), keys = queries | only(MeshAxis::Cp);
  set(op->getResults(), queries);
  if ((queries & ~only(MeshAxis::Dp)).any() || of(op.getPositions()) != queries)
    return "needs the queries and positions of whole requests";
  for (Value extra : llvm::make_filter_range(op.getExtras(), hasTokens))
    if (of(extra) != queries)
      return cat("pairs ", describe(of(extra)), " with ", describe(queries));
  for (Value operand : {op.getKey(), op.getValue()})
    if (of(operand) != keys)
      return cat("attends to ", describe(of(operand)), ", but needs ", describe(keys));
  return "";
}

std::string Tokens::run(Operation *op) {
  if (auto share = dyn_cast<ShareOp>(op))
    return runAlong(op, share.getAxis());
  if (auto collective = dyn_cast<CollectiveOpInterface>(op))
    return runAlong(op, collective.getAxis());
  if (auto partial = dyn_cast<PartialAttentionOp>(op))
    return runPartial(partial);
  Axes axes;
  if (!shared.empty())
    for (Value operand : op->getOperands())
      axes |= of(operand);
  if (axes.none())
    return "";
  set(op->getResults(), axes);
  for (Value operand : llvm::make_filter_range(op->getOperands(), hasTokens))
    if (of(operand) != axes)
      return cat("pairs ", describe(of(operand)), " with ", describe(axes));
  bool keepsRequestsApart =
      isa<AttentionOp, CausalConvOp, LinearAttentionOp, SelectiveScanOp, SelectKeysOp>(op);
  if (keepsRequestsApart ? axes == only(MeshAxis::Dp) : treatsTokensOneByOne(op))
    return "";
  return cat("reads ", describe(axes), ", but does not treat them one by one");
}

} // namespace kerf::verifier
