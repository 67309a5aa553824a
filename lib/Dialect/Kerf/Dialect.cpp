// The dialect, and the attributes that it puts on modules, functions and ops.
#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/Transforms/InliningUtils.h"

using namespace mlir;

#include "kerf/Dialect/Kerf/KerfDialect.cpp.inc"
#include "kerf/Dialect/Kerf/KerfInterfaces.cpp.inc"

namespace kerf {
namespace {

std::optional<int64_t> integerIn(Attribute attribute, int64_t least, int64_t most) {
  auto integer = dyn_cast_if_present<IntegerAttr>(attribute);
  if (!integer || !integer.getType().isSignlessInteger() ||
      integer.getValue().getSignificantBits() > 64 || integer.getInt() < least ||
      integer.getInt() > most)
    return std::nullopt;
  return integer.getInt();
}

template <typename Element>
bool isListOf(Attribute attribute) {
  auto list = dyn_cast<ArrayAttr>(attribute);
  return list && llvm::all_of(list, llvm::IsaPred<Element>);
}

ArrayAttr blocksAround(Operation *op) {
  auto function = op->getParentOfType<func::FuncOp>();
  return function ? function->getAttrOfType<ArrayAttr>(attr::kBlocks) : ArrayAttr();
}

BlockAttr blockOf(Operation *op) {
  ArrayAttr blocks = blocksAround(op);
  auto index = integerIn(op->getAttr(attr::kBlock), 0, blocks ? std::ssize(blocks) - 1 : -1);
  return index ? dyn_cast<BlockAttr>(blocks[*index]) : BlockAttr();
}

/// The size of a static dimension, else -1.
int64_t staticSize(Type type, unsigned dim) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && dim < tensor.getRank() && !tensor.isDynamicDim(dim) ? tensor.getDimSize(dim)
                                                                       : -1;
}

bool fits(CutAttr cut, Type type, Operation *op) {
  BlockAttr block = blockOf(op);
  int64_t size = 0;
  for (auto [axis, stride] : llvm::zip(cut.getAxes(), cut.getStrides())) {
    if (!block || axis < 0 || axis >= std::ssize(block.getAxes()))
      return false;
    size += block.getAxes()[axis].getUnits() * stride;
  }
  return size == staticSize(type, cut.getDim());
}

bool fits(SplitAttr split, Type type, Operation *op) {
  auto function = op->getParentOfType<func::FuncOp>();
  Ranges covered;
  for (RangesAttr ranges : split.getRanks())
    covered = unite(covered, ranges.getRanges());
  return function && getRankCount(function) == std::ssize(split.getRanks()) &&
         covered == Ranges{{0, staticSize(type, split.getDim())}};
}

template <typename SplitLike>
LogicalResult verifyLayouts(Operation *op, NamedAttribute attribute, StringRef requirement) {
  auto layouts = dyn_cast<ArrayAttr>(attribute.getValue());
  if (!layouts || layouts.size() != op->getNumOperands() + op->getNumResults())
    return op->emitOpError() << "expects " << attribute.getName()
                             << " to have an entry for each operand and result";
  for (auto [index, layout] : llvm::enumerate(layouts)) {
    Type type = index < op->getNumOperands()
                    ? op->getOperand(index).getType()
                    : op->getResult(index - op->getNumOperands()).getType();
    auto split = dyn_cast<SplitLike>(layout);
    if (split ? !fits(split, type, op)
              : !isa<ReplicatedAttr, PartialAttr>(layout) &&
                    !(isa<BalancedAttr>(layout) && isPerToken(type)))
      return op->emitOpError() << "has " << layout << " for " << type << "; " << requirement;
  }
  return success();
}

Attribute layoutAt(Operation *op, unsigned index) {
  auto layouts = cast_if_present<ArrayAttr>(op->getDiscardableAttr(attr::kLayouts));
  return layouts ? layouts[index] : ReplicatedAttr::get(op->getContext());
}

struct Inliner : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;

  bool isLegalToInline(Operation *op, Region *, bool, IRMapping &) const override {
    // These have a meaning only in their own function.
    return !op->hasAttr(attr::kBlock) && !op->hasAttr(attr::kLayouts);
  }
};

} // namespace

void KerfDialect::initialize() {
  addInterfaces<Inliner>();
  registerAttributes();
  registerBytecode();
  addOperations<
#define GET_OP_LIST
#include "kerf/Dialect/Kerf/KerfOps.cpp.inc"
      >();
}

LogicalResult KerfDialect::verifyOperationAttribute(Operation *op, NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  auto expect = [&](bool holds, const Twine &what) -> LogicalResult {
    if (holds)
      return success();
    return op->emitOpError() << "expects '" << name << "' to be " << what;
  };
  if (name == attr::kVersion)
    return expect(integerIn(value, 1, kIrVersion).has_value(),
                  "at most " + Twine(kIrVersion) + "; a newer Kerf wrote this file");
  if (name == attr::kBlock)
    return expect(blockOf(op) != nullptr, "an index into its function's 'kerf.blocks'");
  if (name == attr::kLayer)
    return expect(integerIn(value, 0, INT32_MAX).has_value(), "a number from 0 on");
  if (name == attr::kPin)
    return expect(getPin(op).has_value(),
                  "columns, gathered, rows, sliced, experts, whole or tokens");
  if (name == attr::kBackward)
    return expect(isa<StringAttr>(value) && isa<CollectiveOpInterface, SendOp, ReceiveOp>(op),
                  "the name of a collective, on another");
  if (name == attr::kDropout)
    return expect(isa<DictionaryAttr>(value), "{p = PROBABILITY, id = NUMBER}");
  if (name == attr::kCuts)
    return verifyLayouts<CutAttr>(op, attribute, "a cut must span a static dimension");
  if (name == attr::kLayouts)
    return verifyLayouts<SplitAttr>(
        op, attribute, "a split must cover a static dimension, with ranges for each rank");

  auto function = dyn_cast<func::FuncOp>(op);
  if (function && name == attr::kContextLength)
    return expect(integerIn(value, 1, INT32_MAX).has_value(), "a positive 32-bit integer");
  if (function && name == attr::kEosTokens) {
    auto tokens = dyn_cast<DenseI32ArrayAttr>(value);
    return expect(tokens && llvm::all_of(tokens.asArrayRef(), [](int id) { return id >= 0; }),
                  "an array<i32> of token ids");
  }
  if (function && name == attr::kBlocks)
    return expect(isListOf<BlockAttr>(value), "a list of blocks");
  if (function && name == attr::kTrained)
    return expect(isListOf<StringAttr>(value), "a list of weights' names");
  if (function && name == attr::kWeightParts)
    return expect(isListOf<WeightPartAttr>(value), "a list of #kerf.weight_part");
  if (function && name == attr::kReplicas)
    return expect(integerIn(value, 1, kMaxRanks).has_value(), "from 1 to " + Twine(kMaxRanks));
  if (function && name == attr::kReproducible)
    return expect(isa<UnitAttr>(value), "a unit attribute");
  if (function && name == attr::kWhole) {
    auto reasons = dyn_cast<DictionaryAttr>(value);
    auto isText = [](NamedAttribute entry) { return isa<StringAttr>(entry.getValue()); };
    return expect(reasons && llvm::all_of(reasons, isText), "a reason for each op's name");
  }
  if (function && name == attr::kMesh)
    return expect(getRankCount(function).has_value(),
                  "{tp = N}, with N from 1 to " + Twine(kMaxRanks) +
                      "; cp, pp and dp may stand beside it, within that many ranks");
  if (function && name == attr::kStages)
    return expect(isa<DenseI64ArrayAttr>(value), "an array<i64> of layers");
  if (function && name == attr::kOriginal)
    return expect(isa<FlatSymbolRefAttr>(value) && op->hasAttr(attr::kMesh),
                  "a function's symbol, beside a 'kerf.mesh'");
  if (function && name == attr::kRank)
    return expect(integerIn(value, 0, getRankCount(function).value_or(0) - 1) &&
                      op->hasAttr(attr::kOriginal),
                  "a rank of its 'kerf.mesh', beside a 'kerf.original'");
  return op->emitOpError() << "has an unknown attribute '" << name << "'";
}

LogicalResult KerfDialect::verifyRegionArgAttribute(Operation *op, unsigned, unsigned,
                                                    NamedAttribute attribute) {
  if (attribute.getName() == attr::kName
          ? isa<StringAttr>(attribute.getValue())
          : attribute.getName() == attr::kPart && isa<DictionaryAttr>(attribute.getValue()))
    return success();
  return op->emitOpError() << "has an argument or result with an unknown or ill-formed "
                           << attribute.getName();
}

LogicalResult KerfDialect::verifyRegionResultAttribute(Operation *op, unsigned region,
                                                       unsigned index, NamedAttribute attribute) {
  return verifyRegionArgAttribute(op, region, index, attribute);
}

std::optional<Mesh> getMesh(func::FuncOp function) {
  auto axes = function->getAttrOfType<DictionaryAttr>(attr::kMesh);
  if (!axes || !axes.contains("tp"))
    return std::nullopt;
  Mesh mesh;
  for (NamedAttribute entry : axes) {
    std::optional<MeshAxis> axis = parseMeshAxis(entry.getName().getValue());
    std::optional<int64_t> size = integerIn(entry.getValue(), 1, kMaxRanks);
    if (!axis || !size)
      return std::nullopt;
    mesh[*axis] = static_cast<int>(*size);
  }
  return mesh.isValid() ? std::optional(mesh) : std::nullopt;
}

void setMesh(func::FuncOp function, const Mesh &mesh) {
  Builder builder(function);
  SmallVector<NamedAttribute> axes;
  for (MeshAxis axis : mesh.statedAxes())
    axes.emplace_back(nameOf(axis), builder.getI64IntegerAttr(mesh[axis]));
  function->setAttr(attr::kMesh, builder.getDictionaryAttr(axes));
}

std::optional<int64_t> getRankCount(func::FuncOp function) {
  std::optional<Mesh> mesh = getMesh(function);
  return mesh ? std::optional(mesh->ranks()) : std::nullopt;
}

std::optional<int64_t> getRank(func::FuncOp function) {
  return integerIn(function->getAttr(attr::kRank), 0, kMaxRanks);
}

bool isOriginal(func::FuncOp function) {
  return !function.isExternal() && !function->hasAttr(attr::kOriginal);
}

func::FuncOp deriveDeclaration(func::FuncOp function, const Twine &name) {
  auto symbol = StringAttr::get(function.getContext(), name);
  if (Operation *taken = SymbolTable::lookupSymbolIn(function->getParentOp(), symbol)) {
    emitError(taken->getLoc()) << "sharding needs the name @" << name << ", which is taken";
    return nullptr;
  }
  OpBuilder builder(function.getContext());
  builder.setInsertionPointAfter(function);
  auto copy = cast<func::FuncOp>(builder.cloneWithoutRegions(*function));
  copy.setName(symbol);
  copy->removeAttr(attr::kTrained);
  // Nothing calls it, so a host's symbol DCE would drop a private one.
  copy.setPublic();
  return copy;
}

func::FuncOp deriveFunction(func::FuncOp function, const Twine &name) {
  func::FuncOp copy = deriveDeclaration(function, name);
  if (IRMapping values; copy)
    function.getBody().cloneInto(&copy.getBody(), values);
  return copy;
}

std::optional<Pin> getPin(Operation *op) {
  auto name = dyn_cast_if_present<StringAttr>(op->getDiscardableAttr(attr::kPin));
  return name ? symbolizePin(name) : std::nullopt;
}

void removeShardingAnnotations(Operation *op) {
  for (StringRef name : {attr::kBlock, attr::kCuts, attr::kLayouts})
    op->removeDiscardableAttr(name);
}

SmallVector<func::FuncOp> getRankFunctions(func::FuncOp original) {
  SmallVector<func::FuncOp> ranks;
  for (auto function : original->getBlock()->getOps<func::FuncOp>()) {
    std::optional<int64_t> rank = getRank(function);
    if (!rank || function->getAttr(attr::kOriginal) != SymbolRefAttr::get(original))
      continue;
    ranks.resize(std::max<size_t>(ranks.size(), getRankCount(function).value_or(0)));
    ranks[*rank] = function;
  }
  return ranks;
}

Attribute getLayout(OpOperand &operand) {
  return layoutAt(operand.getOwner(), operand.getOperandNumber());
}

Attribute getLayout(Value value) {
  auto result = dyn_cast<OpResult>(value);
  if (!result)
    return ReplicatedAttr::get(value.getContext());
  Operation *op = result.getOwner();
  return layoutAt(op, op->getNumOperands() + result.getResultNumber());
}

std::string getDisplayName(Operation *op) {
  if (auto named = op->getLoc()->findInstanceOf<NameLoc>())
    return named.getName().str();
  std::string name = op->getName().stripDialect().str();
  if (auto place = op->getLoc()->findInstanceOf<FileLineColLoc>())
    name += "@" + std::to_string(place.getLine());
  return name;
}

} // namespace kerf
