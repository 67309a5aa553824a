#include "Original.h"

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include "support/Error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace kerf::verifier {
namespace {

/// A sum of more terms, as repeated doubling makes, counts as one.
constexpr int64_t kMaxTerms = int64_t{1} << 48;
/// A value of more terms that is read twice passes on only one, so that counts do not double.
constexpr int64_t kMaxSharedTerms = 1 << 24;
/// Repeated doubling makes a value a term in ever more ways; only so many are followed.
constexpr size_t kMaxWays = 8;

bool repeatsRight(AddOp add) { return add.getRhs().getType() != add.getType(); }

bool isProduct(Operation *op) {
  auto map = dyn_cast<MapOp>(op);
  return map ? map.getFunction() == Function::Mul : isa<MulOp>(op);
}

/// The operand of a select whose other choice is zero.
OpOperand *maskedBy(Operation *op) {
  auto map = dyn_cast<MapOp>(op);
  for (unsigned kept : {1, 2})
    if (map && map.getFunction() == Function::Select && getNumber(op->getOperand(3 - kept)) == 0 &&
        op->getOperand(kept).getType() == map.getType())
      return &op->getOpOperand(kept);
  return nullptr;
}

bool hasTerms(Operation *op) {
  return op && (isProduct(op) || maskedBy(op) ||
                isa<AddOp, CombineOp, ConcatOp, DispatchOp, EmbeddingOp, LinearOp, ReshapeOp,
                    ScaleOp, TransposeOp>(op));
}

/// The operands whose terms, one after another, are those of an op other than an addition.
MutableArrayRef<OpOperand> sourcesOfTerms(Operation *op) {
  if (isa<ConcatOp, ReshapeOp, ScaleOp, TransposeOp>(op))
    return op->getOpOperands();
  if (OpOperand *kept = maskedBy(op))
    return *kept;
  for (OpOperand &factor : isProduct(op) ? op->getOpOperands() : MutableArrayRef<OpOperand>())
    if (factor.get().getType() == op->getResult(0).getType() &&
        hasTerms(factor.get().getDefiningOp()))
      return factor;
  return {};
}

bool isOnlyAdded(Value value) { return llvm::all_of(value.getUsers(), llvm::IsaPred<AddOp>); }

} // namespace

SmallVector<int64_t> extentsOf(Value value) {
  auto tensor = dyn_cast<RankedTensorType>(value.getType());
  return llvm::map_to_vector(tensor ? tensor.getShape() : ArrayRef<int64_t>(),
                             [](int64_t size) { return ShapedType::isDynamic(size) ? 1 : size; });
}

bool isEverything(const Holding &holding) {
  return holding.hasAllTerms() &&
         llvm::equal(holding.box, extentsOf(holding.of),
                     [](const Indices &dim, int64_t size) { return dim == Indices(0, size); });
}

Indices toIndices(RangesAttr ranges) {
  Indices indices;
  for (Range range : ranges.getRanges())
    indices.append(range.begin, range.end);
  return indices;
}

void addOnce(HoldingList &holdings, Holding holding) {
  if (!llvm::is_contained(holdings, holding))
    holdings.push_back(std::move(holding));
}

std::string getValueName(Value original) {
  auto result = dyn_cast<OpResult>(original);
  if (!result && !original.getParentBlock()->getParent())
    return cast<NameLoc>(original.getLoc()).getName().str();
  if (!result)
    return cat("argument ", cast<BlockArgument>(original).getArgNumber());
  Operation *op = result.getOwner();
  if (auto weight = dyn_cast<WeightOp>(op))
    return weight.getName().str();
  return getDisplayName(op) + (op->getNumResults() > 1 ? cat(":", result.getResultNumber()) : "");
}

Original::Original(func::FuncOp function, Holdings &holdings) : body(function.front()) {
  Builder builder(function);
  auto addSquares = [&](Value input, int64_t groups) {
    if (squaresOf(input, groups))
      return;
    holdings.squared.push_back(input);
    Value sum = holdings.statistics->addArgument(
        resized(input, shapeOf(input).size() - 1, groups),
        NameLoc::get(builder.getStringAttr("the squares of " + getValueName(input))));
    squares[{input, groups}] = sum;
    termCounts[sum] = shapeOf(input).back();
  };
  for (Operation &op : body.without_terminator()) {
    if (isa<RmsNormOp>(op))
      addSquares(op.getOperand(0), 1);
    else if (auto norm = dyn_cast<GroupNormOp>(op))
      addSquares(norm.getInput(), shapeOf(norm).back() / norm.getSizeAttr().getInt());
    if (int64_t count = countTerms(&op); count != 1 && count <= kMaxTerms)
      termCounts[op.getResult(0)] = count;
    if (auto split = dyn_cast<SplitOp>(op)) {
      int64_t end = 0;
      splitEnds[&op] = llvm::map_to_vector(
          split.getParts(), [&](Value part) { return end += shapeOf(part)[split.getDim()]; });
    }
    if (auto weight = dyn_cast<WeightOp>(op))
      weights[weight.getNameAttr()].push_back(&op);
    else if (!isMemoryEffectFree(&op))
      effectOps.push_back(&op);
    else if (op.getNumOperands() == 0)
      constantOps.push_back(&op);
  }
}

int64_t Original::countTerms(Operation *any) const {
  if (MutableArrayRef<OpOperand> sources = sourcesOfTerms(any); !sources.empty()) {
    int64_t count = 0;
    for (OpOperand &source : sources)
      count = std::min(count + countPassedOn(source.get()), kMaxTerms + 1);
    return count;
  }
  return TypeSwitch<Operation *, int64_t>(any)
      .Case([](LinearOp op) { return shapeOf(op.getInput()).back() + (op.getBias() ? 1 : 0); })
      .Case([](EmbeddingOp op) { return shapeOf(op.getTable())[0]; })
      .Case([](DispatchOp op) { return shapeOf(op.getInput()).back(); })
      .Case([](CombineOp op) { return shapeOf(op.getWeight())[0] * shapeOf(op.getInput()).back(); })
      .Case([&](AddOp op) {
        return termCount(op.getLhs()) + (repeatsRight(op) ? 1 : termCount(op.getRhs()));
      })
      .Default([](Operation *) { return 1; });
}

int64_t Original::countPassedOn(Value value) const {
  return termCount(value) > kMaxSharedTerms && !value.hasOneUse() ? 1 : termCount(value);
}

std::optional<Indices> Original::carryTerms(Operation *op,
                                            ArrayRef<const Holding *> operands) const {
  MutableArrayRef<OpOperand> sources = sourcesOfTerms(op);
  Indices terms;
  int64_t first = 0, partial = llvm::count_if(operands, std::not_fn(&Holding::hasAllTerms));
  for (OpOperand &source : sources) {
    const Holding &own = *operands[source.getOperandNumber()];
    int64_t count = countPassedOn(source.get());
    bool keepsTerms = count == own.termCount;
    terms.append(keepsTerms ? own.terms : Indices(0, 1), std::exchange(first, first + count));
    partial -= keepsTerms && !own.hasAllTerms();
  }
  return partial == 0 && first <= kMaxTerms ? std::optional(terms) : std::nullopt;
}

Holding Original::part(Value value, Box box) const {
  return {value, std::move(box), {0, termCount(value)}, termCount(value)};
}

Holding Original::everything(Value value) const {
  Box box;
  for (int64_t size : extentsOf(value))
    box.emplace_back(0, size);
  return part(value, std::move(box));
}

Value Original::repeatedTerm(Value value) {
  if (auto linear = value.getDefiningOp<LinearOp>())
    return linear.getBias();
  auto add = value.getDefiningOp<AddOp>();
  return add && repeatsRight(add) ? add.getRhs() : Value();
}

void Original::addParts(const Holding &holding, Operation *user, HoldingList &to) const {
  auto keep = [&](Value result, uint64_t dim, const Indices &kept) {
    if (std::optional<Indices> positions = holding.box[dim].positionsIn(kept)) {
      Holding inner = part(result, holding.box);
      inner.box[dim] = *positions;
      addOnce(to, inner);
    }
  };
  if (auto slice = dyn_cast<SliceOp>(user))
    keep(slice, slice.getDim(), toIndices(slice.getRanges()));
  if (auto split = dyn_cast<SplitOp>(user)) {
    // Only the part with its first index can have all of it, but any part has all of nothing.
    ArrayRef<int64_t> ends = splitEnds.at(user);
    const Indices &held = holding.box[split.getDim()];
    size_t first = held.empty() ? 0 : llvm::upper_bound(ends, held[0]) - ends.begin();
    for (size_t part :
         llvm::seq(first, held.empty() ? ends.size() : std::min(first + 1, ends.size())))
      keep(split.getResult(part), split.getDim(), {part ? ends[part - 1] : 0, ends[part]});
  }
}

void Original::addImplied(HoldingList &holdings, bool thorough) const {
  // The places in `holdings` of each value's terms.
  llvm::SmallDenseMap<Value, SmallVector<size_t, 2>> ways;
  size_t given = holdings.size(), runs = 0;
  for (size_t place : llvm::seq(given))
    ways[holdings[place].of].push_back(place);
  for (size_t next = 0; next != holdings.size(); ++next) {
    Holding holding = holdings[next]; // The list grows on the way.
    bool isDirect = next < given || holding.hasAllTerms();
    bool followsSums = isDirect || thorough || isOnlyAdded(holding.of);
    for (OpOperand &use : holding.of.getUses()) {
      if (use.getOwner()->getBlock() != &body)
        continue;
      if (holding.hasAllTerms())
        addParts(holding, use.getOwner(), holdings);
      auto add = dyn_cast<AddOp>(use.getOwner());
      bool isRight = use.getOperandNumber() == 1;
      if (!add || !followsSums || (isRight && repeatsRight(add)) || countTerms(add) > kMaxTerms ||
          (!thorough && runs > (isDirect ? 2 : 1) * kFewRuns))
        continue;
      Holding term{add, holding.box, holding.terms.shifted(isRight ? termCount(add.getLhs()) : 0),
                   termCount(add)};
      SmallVector<size_t, 2> &known = ways[add];
      if (known.size() >= (isDirect ? kFewRuns : kMaxWays) ||
          llvm::any_of(known, [&](size_t place) { return holdings[place] == term; }))
        continue;
      runs += std::max<size_t>(term.terms.runs().size(), 1);
      known.push_back(holdings.size());
      holdings.push_back(std::move(term));
    }
  }
}

std::string Original::describe(const Holding &holding) {
  SmallVector<std::string> dims;
  for (auto [dim, size] : llvm::zip(holding.box, extentsOf(holding.of)))
    dims.push_back(dim == Indices(0, size) ? ":" : dim.str());
  bool isWhole = llvm::all_of(dims, [](const std::string &dim) { return dim == ":"; });
  return cat(holding.hasAllTerms() ? "" : "a partial sum of ", getValueName(holding.of),
             isWhole ? "" : "[" + llvm::join(dims, ", ") + "]");
}

std::string Original::describeTerms(Value value, const Indices &terms) const {
  int64_t count = termCount(value);
  Operation *op = value.getDefiningOp();
  if (count == 1 || terms.size() == count || terms.empty())
    return "all of " + getValueName(value);
  if (!op || isa<DispatchOp>(op))
    return cat(op ? "input features " : "features ", terms.str(), " of ", getValueName(value));
  if (isa<CombineOp>(op)) {
    int64_t width = shapeOf(op->getOperand(0)).back(), expert = terms[0] / width;
    return cat("input features ", terms.shifted(-expert * width).within({0, width}).str(),
               " of expert ", expert, " of ", getValueName(value));
  }
  if (isa<EmbeddingOp>(op))
    return cat("rows ", terms.str(), " of ", getValueName(value));
  if (isa<LinearOp>(op)) {
    Indices products = terms.within({0, shapeOf(op->getOperand(0)).back()});
    return products.empty() ? "the bias of " + getValueName(value)
                            : cat("input features ", products.str(), " of ", getValueName(value));
  }
  int64_t first = 0;
  for (OpOperand &source : sourcesOfTerms(op)) {
    int64_t passed = countPassedOn(source.get());
    if (Indices own = terms.shifted(-std::exchange(first, first + passed)).within({0, passed});
        !own.empty())
      return passed == 1 ? "all of " + getValueName(source.get())
                         : describeTerms(source.get(), own);
  }
  int64_t leftCount = termCount(op->getOperand(0));
  if (Indices left = terms.within({0, leftCount}); !left.empty())
    return describeTerms(op->getOperand(0), left);
  if (Value repeated = repeatedTerm(value))
    return getValueName(repeated);
  return describeTerms(op->getOperand(1), terms.shifted(-leftCount));
}

ArrayRef<Operation *> Original::weightsNamed(StringAttr name) const {
  auto found = weights.find(name);
  return found == weights.end() ? ArrayRef<Operation *>() : found->second;
}

Operation *Original::namesake(Operation *local) const {
  auto matches = llvm::make_filter_range(body, [&](Operation &op) {
    return op.getLoc() == local->getLoc() && op.getName() == local->getName();
  });
  return llvm::hasSingleElement(matches) ? &*matches.begin() : nullptr;
}

} // namespace kerf::verifier
