#include "kerf/Target/Training.h"

#include "kerf/Analysis/PerExpert.h"
#include "kerf/Analysis/Shares.h"
#include "kerf/Target/Plan.h"
#include "kerf/Verify/Gradients.h"

#include "format/Json.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;

namespace kerf {
namespace {

using Entry = nlohmann::ordered_json;

/// JSON has no number for these, so they are text.
Entry entryOf(double number) {
  return std::isfinite(number) ? Entry(number) : Entry(std::to_string(number));
}

template <typename Items, typename Convert>
Entry listOf(Items &&items, const Convert &convert) {
  Entry list = Entry::array();
  for (auto &&item : items)
    list.push_back(convert(item));
  return list;
}

Entry entryOf(Attribute attribute) {
  auto each = [](Attribute inner) { return entryOf(inner); };
  return TypeSwitch<Attribute, Entry>(attribute)
      .Case([](UnitAttr) { return true; })
      .Case([](BoolAttr truth) { return truth.getValue(); })
      .Case([](IntegerAttr number) { return number.getValue().getSExtValue(); })
      .Case([](FloatAttr number) { return entryOf(number.getValueAsDouble()); })
      .Case([](StringAttr text) { return text.str(); })
      .Case<DenseI64ArrayAttr, DenseF32ArrayAttr>(
          [](auto array) { return Entry(array.asArrayRef().vec()); })
      .Case([&](ArrayAttr array) { return listOf(array, each); })
      .Case([&](DenseElementsAttr values) { return listOf(values.getValues<Attribute>(), each); })
      .Case([](RangesAttr set) {
        return listOf(set.getRanges(), [](Range run) { return Entry{run.begin, run.end}; });
      })
      .Case([&](DictionaryAttr entries) {
        Entry object = Entry::object();
        for (NamedAttribute entry : entries)
          object[entry.getName().str()] = each(entry.getValue());
        return object;
      })
      .Case([&](WeightPartAttr part) {
        return Entry{{"ranges", listOf(part.getRanges(), each)},
                     {"ranks", part.getRanks().vec()},
                     {"summed", part.getSummed()}};
      })
      .Default([](Attribute) { return nullptr; });
}

Entry sizesOf(Value value) {
  return listOf(shapeOf(value),
                [](int64_t size) { return ShapedType::isDynamic(size) ? Entry() : Entry(size); });
}

/// Whether the trainer's loss can take the place of this op, and read its operand as it is.
bool isPartOfLoss(Operation *op, bool returnsLogits) {
  auto gather = dyn_cast<AllGatherOp>(op);
  if (!gather || !op->hasOneUse() || op->use_begin()->getOperandNumber() != 0 ||
      (gather.getAxis() == "tp" && gather.getDim() + 1 != shapeOf(gather).size()))
    return false;
  Operation *user = *op->user_begin();
  if (auto foreign = dyn_cast<ForeignOp>(user))
    return foreign.getLoss();
  return returnsLogits && (isa<func::ReturnOp>(user) || isPartOfLoss(user, returnsLogits));
}

class TrainingWriter {
public:
  TrainingWriter(func::FuncOp original, const verifier::Holdings &holdings)
      : original(original), holdings(holdings), ranks(getRankFunctions(original)) {
    for (func::FuncOp rank : ranks)
      for (ForeignOp op : rank.getOps<ForeignOp>())
        if (op.getElementwise() && !holdings[op.getResult(0)].empty())
          boxes[op.getId()].push_back(&holdings[op.getResult(0)].front().box);
  }

  Entry describePlan() const {
    Entry plan = Entry::parse(Plan(original).toJson());
    if (int64_t replicas = original->getAttrOfType<IntegerAttr>(attr::kReplicas).getInt();
        replicas > 1)
      plan["mesh"]["dp"] = replicas;
    plan.erase("ranks");
    plan["gradients"] = Entry::object();
    for (auto part :
         original->getAttrOfType<ArrayAttr>(attr::kWeightParts).getAsRange<WeightPartAttr>())
      plan["gradients"][part.getWeight().str()].push_back(entryOf(part));
    plan["backward"] = listOf(ranks, [&](func::FuncOp rank) { return describeBackward(rank); });
    return plan;
  }

  Entry describeProgram(func::FuncOp function) {
    shares = findShares(function);
    for (DispatchOp dispatch : function.getOps<DispatchOp>())
      if (shapeOf(dispatch.getGates()).size() == 2 && !gatesOf.contains(dispatch))
        for (Value value : findPerExpert(dispatch.getGates()))
          gatesOf[value] = dispatch.getGates();
    Entry arguments = numbersOf(function.getArguments());
    Entry ops = listOf(function.front(), [&](Operation &op) { return describe(&op); });
    return {{"arguments", arguments}, {"ops", ops}, {"values", values}};
  }

private:
  Entry describeBackward(func::FuncOp rank) const {
    Entry list = Entry::array();
    for (Operation &op : llvm::reverse(rank.front())) {
      auto adjoint = op.getAttrOfType<StringAttr>(attr::kBackward);
      auto collective = dyn_cast<CollectiveOpInterface>(op);
      std::string axis = collective ? collective.getAxis().str() : "pp";
      bool isInLoss = isPartOfLoss(&op, isLanguageModel(original));
      if (adjoint && !(isInLoss && axis == "cp") &&
          getMesh(rank).value_or(Mesh())[parseMeshAxis(axis).value_or(MeshAxis::Tp)] > 1)
        list.push_back({{"collective", adjoint.str()},
                        {"axis", axis},
                        {"at", isInLoss ? "the loss" : getDisplayName(&op)}});
    }
    return list;
  }

  size_t numberOf(Value value) {
    auto [known, isNew] = numbers.try_emplace(value, numbers.size());
    size_t number = known->second;
    if (!isNew)
      return number;
    std::string type;
    llvm::raw_string_ostream(type) << getElementTypeOrSelf(value);
    TokenShare share = shares.lookup(value);
    values.push_back({{"shape", sizesOf(value)},
                      {"type", type},
                      {"along_cp", share.contextShard},
                      {"along_tp", share.sequenceShard}});
    if (Value gates = gatesOf.lookup(value))
      values.back()["gates"] = numbers.at(gates);
    return number;
  }

  Entry numbersOf(ValueRange some) {
    return listOf(some, [&](Value value) { return numberOf(value); });
  }

  /// Whether some rank holds a part of the op's result, but not all of what this one holds.
  bool overlapsOthers(ForeignOp op, const verifier::Box &own) const {
    return llvm::any_of(boxes.lookup(op.getId()), [&](const verifier::Box *other) {
      return *other != own && llvm::none_of(llvm::zip(own, *other), [](auto pair) {
        return std::get<0>(pair).within(std::get<1>(pair)).empty();
      });
    });
  }

  /// Where the local value lies in the model's.
  Entry locate(Operation *op, Value local) const {
    const verifier::Holding &held = holdings[local].front();
    auto runsOf = [](const verifier::Indices &dim) {
      return listOf(dim.runs(),
                    [](verifier::Indices::Run run) { return Entry{run.begin, run.end}; });
    };
    auto foreign = dyn_cast<ForeignOp>(op);
    return {{"shape", sizesOf(held.of)},
            {"ranges", listOf(held.box, runsOf)},
            {"overlaps", foreign && overlapsOthers(foreign, held.box)}};
  }

  Entry describe(Operation *op) {
    Entry settings = entryOf(op->getAttrDictionary());
    TypeSwitch<Operation *>(op)
        .Case<MapOp, ActivationOp>(
            [&](auto any) { settings["function"] = stringifyEnum(any.getFunction()).str(); })
        .Case([&](ReduceOp reduce) { settings["kind"] = stringifyEnum(reduce.getKind()).str(); })
        .Case([&](EmbeddingOp lookup) { settings["place"] = locate(op, lookup.getTable()); })
        .Case<ForeignOp, SdpaOp, AttentionOp, PartialAttentionOp>([&](Operation *) {
          if (!holdings[op->getResult(0)].empty())
            settings["place"] = locate(op, op->getResult(0));
        });
    if (auto collective = dyn_cast<CollectiveOpInterface>(op))
      settings["axis"] = collective.getAxis().str();
    if (isPartOfLoss(op, isLanguageModel(original)))
      settings["in_loss"] = true;
    Entry operands = numbersOf(op->getOperands()), results = numbersOf(op->getResults());
    return {{"kind", op->getName().stripDialect().str()},
            {"name", getDisplayName(op)},
            {"operands", operands},
            {"results", results},
            {"settings", settings}};
  }

  func::FuncOp original;
  const verifier::Holdings &holdings;
  SmallVector<func::FuncOp> ranks;
  DenseMap<uint64_t, SmallVector<const verifier::Box *>> boxes;
  DenseMap<Value, TokenShare> shares;
  DenseMap<Value, Value> gatesOf;
  DenseMap<Value, size_t> numbers;
  Entry values = Entry::array();
};

} // namespace

std::optional<std::string> exportTraining(ModuleOp module, int64_t rank) {
  auto refuse = [](Operation *op, const Twine &why) {
    emitError(op->getLoc()) << "'" << op->getName() << "' " << why;
    return std::nullopt;
  };
  auto original = module.lookupSymbol<func::FuncOp>("main");
  if (!original || !llvm::all_of(std::array{attr::kTrained, attr::kWeightParts, attr::kReplicas},
                                 [&](StringRef name) { return original->hasAttr(name); }))
    return refuse(module, "needs a function @main that has been through --kerf-derive-gradients");
  verifier::Holdings holdings = verifier::deriveHoldings(original);
  if (auto fault = holdings.fault ? holdings.fault : verifier::checkGradients(original, holdings))
    return refuse(fault->op, fault->message);
  SmallVector<func::FuncOp> ranks = getRankFunctions(original);
  if (rank < 0 || rank >= std::ssize(ranks))
    return refuse(original,
                  "has " + Twine(ranks.size()) + " ranks in a replica, so no rank " + Twine(rank));
  TrainingWriter writer(original, holdings);
  Entry all{{"version", kTrainingVersion},
            {"plan", writer.describePlan()},
            {"table", Plan(original).toTable()},
            {"program", writer.describeProgram(ranks[rank])}};
  return all.dump(-1, ' ', false, Entry::error_handler_t::replace) + "\n";
}

} // namespace kerf
