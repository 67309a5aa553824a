#include "kerf/Target/Plan.h"

#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Import/Weights.h"

#include "format/Checkpoint.h"
#include "format/Json.h"
#include "support/Numbers.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf {
namespace {

using OrderedJson = nlohmann::ordered_json;

int64_t elementBytes(RankedTensorType type) { return type.getElementTypeBitWidth() / 8; }

/// Records that a rank holds `held` of a stored tensor, and returns the number of those elements.
int64_t addTensor(Plan &plan, WeightOp op, const Field *field, const Shape &shape, size_t rank,
                  std::vector<Ranges> held) {
  Plan::Weight &weight =
      plan.weights[field ? StringAttr::get(op.getContext(), field->nameFor(op.getName().str()))
                         : op.getNameAttr()];
  if (weight.names.empty()) {
    weight = {op.getNames(), shape, op.getStacked(), {plan.ranks.size(), std::nullopt}};
    for (std::string &name : weight.names)
      name = field ? field->nameFor(name) : name;
  }
  int64_t elements = 1;
  for (const Ranges &ranges : held)
    elements *= totalSize(ranges);
  if (elements == 0)
    return 0;
  for (auto [ranges, earlier] : llvm::zip(held, weight.ranks[rank].value_or(std::vector<Ranges>())))
    ranges = unite(ranges, earlier);
  weight.ranks[rank] = std::move(held);
  return elements;
}

/// Returns the bytes of the rank's part of each stored tensor.
int64_t addCodes(Plan &plan, WeightOp op, const Encoding &encoding, size_t rank,
                 const std::vector<Ranges> &held) {
  Shape shape = op.getFullShape();
  if (encoding.isFromFloats)
    return std::llround(static_cast<double>(addTensor(plan, op, nullptr, shape, rank, held)) *
                        encoding.bytesPerWeight());
  int64_t bytes = 0;
  for (const Field &field : fieldsOf(encoding)) {
    Box box = toBox(held);
    // Any input may be in any group.
    if (encoding.isReordered &&
        (field.role == Field::Role::Scales || field.role == Field::Role::Zeros))
      box.end()[-1 - encoding.isTransposed] = {{0, encoding.sidesOf(shape)[1]}};
    std::vector<Ranges> touched;
    for (const auto &runs : field.boxFor(encoding, box)) {
      touched.emplace_back();
      for (auto [begin, end] : runs)
        touched.back().push_back({begin, end});
    }
    // A rank with no part of the weight has none of its scales either.
    if (op.getType().getNumElements() == 0)
      touched = {{}};
    bytes += addTensor(plan, op, &field, field.shapeFor(encoding, shape), rank, touched) *
             bytesOfElement(field.type);
  }
  return bytes;
}

void addWeights(Plan &plan, func::FuncOp function, size_t rank) {
  DenseSet<std::tuple<Attribute, Attribute, Type>> counted;
  int64_t &bytes = plan.ranks[rank].weightBytes;
  for (WeightOp op : function.getOps<WeightOp>()) {
    if (!counted.insert({op.getNameAttr(), op.getSliceAttr(), op.getType()}).second)
      continue;
    if (op.getValuesAttr()) {
      bytes += op.getType().getNumElements() * elementBytes(op.getType());
      continue;
    }
    std::vector<Ranges> held;
    for (unsigned dim : llvm::seq<unsigned>(op.getType().getRank()))
      held.push_back(op.getHeld(dim));
    std::optional<Encoding> encoding = encodingOf(op);
    bytes += encoding ? addCodes(plan, op, *encoding, rank, held)
                      : addTensor(plan, op, nullptr, op.getFullShape(), rank, held) *
                            elementBytes(op.getType());
  }
}

OrderedJson toJson(Range range) { return {range.begin, range.end}; }

OrderedJson describe(BlockAttr block, size_t ranks) {
  OrderedJson json = {{"kind", stringifyBlockKind(block.getKind()).str()},
                      {"strategy", stringifyStrategy(block.getStrategy()).str()},
                      {"min_local_size", getMinLocalSize(block)}};
  if (block.getReason())
    json["reason"] = block.getReason().str();
  for (size_t rank : llvm::seq(ranks)) {
    BlockShare share(block, rank);
    OrderedJson &entry = json["ranks"][rank];
    if (share.heads && share.kvHeads)
      entry = {{"heads", toJson(*share.heads)}, {"kv_heads", toJson(*share.kvHeads)}};
    else if (share.experts)
      entry = {{"experts", toJson(*share.experts)}};
    else
      entry = {{"features", share.features}};
  }
  return json;
}

std::string dump(const OrderedJson &json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

void addState(Plan::Rank &rank, func::FuncOp function, int contextShards) {
  for (SequenceOpInterface op : function.getOps<SequenceOpInterface>()) {
    SequenceState state = op.getState();
    if (state.kind == SequenceState::Kind::Slot) {
      rank.stateBytesPerRequest += state.bytes;
    } else if (!state.isShared) {
      rank.kvBytesPerToken += state.bytes;
      rank.growingBytesPerToken += state.window ? 0 : state.bytes;
      rank.stateBytesPerRequest += state.bytes * std::min<int64_t>(state.window, INT32_MAX);
    }
  }
  for (int64_t *bytes :
       {&rank.kvBytesPerToken, &rank.growingBytesPerToken, &rank.stateBytesPerRequest})
    *bytes = ceilDiv(*bytes, contextShards);
}

/// Calls `print` with the entry of each stored tensor. A model may have tens of thousands of
/// experts' tensors, so each rank's part is formatted only once.
void printEntries(StringRef name, const Plan::Weight &weight,
                  function_ref<void(const std::string &)> print) {
  SmallVector<std::string> parts;
  for (const auto &held : weight.ranks) {
    OrderedJson dims = held ? OrderedJson::array() : OrderedJson();
    for (const Ranges &ranges :
         held ? ArrayRef(*held).drop_front(weight.isStacked) : ArrayRef<Ranges>()) {
      OrderedJson &list = dims.emplace_back();
      for (Range range : ranges)
        list.push_back(toJson(range));
    }
    parts.push_back(dump(dims));
  }
  std::string shape = dump(ArrayRef(weight.shape).drop_front(weight.isStacked).vec());
  for (int64_t index : llvm::seq(weight.isStacked ? weight.shape[0] : 1)) {
    std::string entry = dump(weight.isStacked ? nameInStack(name.str(), index) : name.str()) +
                        R"(: {"shape":)" + shape + R"(,"ranks":[)";
    auto hasIndex = [&](Range range) { return range.begin <= index && index < range.end; };
    llvm::ListSeparator comma(",");
    for (auto [held, part] : llvm::zip(weight.ranks, parts))
      entry.append(StringRef(comma))
          .append(weight.isStacked && held && llvm::none_of(held->front(), hasIndex)
                      ? StringRef("null")
                      : StringRef(part));
    print(entry + "]}");
  }
}

} // namespace

Box toBox(const std::vector<Ranges> &held) {
  Box box;
  for (const Ranges &ranges : held) {
    box.emplace_back();
    for (Range range : ranges)
      box.back().push_back({range.begin, range.end});
  }
  return box;
}

BlockShare::BlockShare(BlockAttr block, size_t rank) {
  auto share = [&](size_t axis, int64_t total) {
    ArrayRef<Range> runs = block.getDeals()[axis].getRanks()[rank].getRanges();
    int64_t scale = total / block.getAxes()[axis].getUnits();
    return runs.empty() ? Range{total, total} : Range{runs[0].begin * scale, runs[0].end * scale};
  };
  for (auto [index, axis] : llvm::enumerate(block.getAxes())) {
    if (block.getStrategy() == Strategy::ExpertParallel && index == 0)
      experts = share(index, axis.getUnits() * axis.getUnitSize());
    else if (!axis.getHeads() && !axis.getKvHeads())
      features += share(index, axis.getUnits() * axis.getUnitSize()).size();
    if (!axis.getHeads() || heads)
      continue;
    heads = share(index, axis.getHeads());
    for (auto [keys, other] : llvm::enumerate(block.getAxes()))
      if (!kvHeads && other.getKvHeads() && (keys == index || other.getLeader() == index))
        kvHeads = share(keys, other.getKvHeads());
    if (!kvHeads) // A latent is the one key/value head.
      kvHeads = Range{heads->empty(), 1};
  }
}

int64_t getMinLocalSize(BlockAttr block) {
  for (AxisAttr axis : block.getAxes())
    if (axis.getHeads())
      return axis.getUnitSize();
  return block.getAxes().front().getUnitSize();
}

LogicalResult Plan::checkSize(func::FuncOp original) {
  constexpr int64_t kMaxEntries = 1 << 25;
  int64_t tensors = 0, ranks = std::ssize(getRankFunctions(original));
  for (WeightOp op : original.getOps<WeightOp>())
    tensors += op.getStacked() ? op.getFullShape()[0] : 1;
  if (tensors * ranks > kMaxEntries)
    return diagnose(original.getContext(), "the model has ", tensors,
                    " weights, and the limit for weights ", "times ranks is ", kMaxEntries,
                    "; it can have up to ", kMaxEntries / tensors, " ranks");
  return success();
}

Plan::Plan(func::FuncOp original) {
  SmallVector<func::FuncOp> functions = getRankFunctions(original);
  mesh = getMesh(functions.front()).value_or(Mesh());
  if (auto layers = original->getAttrOfType<DenseI64ArrayAttr>(attr::kStages);
      layers && layers.size() == mesh[MeshAxis::Pp])
    stages = layers.asArrayRef();
  // IR that was sharded by hand has no blocks, or stale ones.
  if (auto planned = original->getAttrOfType<ArrayAttr>(attr::kBlocks))
    for (BlockAttr block : planned.getAsRange<BlockAttr>())
      if (!block.getDeals().empty() && llvm::all_of(block.getDeals(), [&](SplitAttr assignment) {
            return std::ssize(assignment.getRanks()) == mesh[MeshAxis::Tp];
          }))
        blocks.push_back(block);
  if (auto reasons = original->getAttrOfType<DictionaryAttr>(attr::kWhole);
      reasons && mesh[MeshAxis::Tp] > 1)
    for (NamedAttribute entry : reasons)
      whole[cast<StringAttr>(entry.getValue()).str()].push_back(entry.getName().str());
  isReproducible = original->hasAttr(attr::kReproducible);
  ranks.resize(functions.size());
  int64_t most = -1;
  for (auto [rank, function] : llvm::enumerate(functions)) {
    addWeights(*this, function, rank);
    addState(ranks[rank], function, mesh[MeshAxis::Cp]);
    int64_t count = 0;
    std::map<StringRef, int64_t> own;
    for (Operation &op : function.getOps()) {
      if (isa<CollectiveOpInterface, SendOp, ReceiveOp>(op)) {
        ++own[op.getName().stripDialect()];
        ++count;
      }
    }
    if (count > std::exchange(most, std::max(most, count)))
      collectives = {own.begin(), own.end()};
  }
}

std::string Plan::toJson() const {
  // One line for each block, weight and rank: compact, yet fit for grep and diff.
  std::string text;
  llvm::raw_string_ostream out(text);
  auto lines = [&](auto &&entries, auto print) {
    llvm::ListSeparator separator(",");
    for (const auto &entry : entries)
      out << separator << "\n    " << print(entry);
  };
  out << "{\n  \"version\": " << kPlanVersion << ",\n  \"mesh\": {";
  llvm::interleaveComma(mesh.statedAxes(), out,
                        [&](MeshAxis axis) { out << '"' << nameOf(axis) << "\": " << mesh[axis]; });
  out << "}" << (stages.empty() ? "" : ",\n  \"stages\": " + dump(stages)) << ",\n  \"blocks\": [";
  lines(blocks, [&](BlockAttr block) { return dump(describe(block, mesh[MeshAxis::Tp])); });
  out << "\n  ]" << (whole.empty() ? "" : ",\n  \"whole\": " + dump(whole))
      << (isReproducible ? ",\n  \"reproducible\": true" : "") << ",\n  \"weights\": {";
  llvm::ListSeparator separator(",");
  for (const auto &[name, weight] : weights)
    printEntries(name, weight,
                 [&](const std::string &entry) { out << separator << "\n    " << entry; });
  out << "\n  },\n  \"collectives\": " << dump(collectives) << ",\n  \"ranks\": [";
  lines(ranks, [](const Rank &rank) {
    return dump({{"weight_bytes", rank.weightBytes},
                 {"kv_bytes_per_token", rank.kvBytesPerToken},
                 {"growing_bytes_per_token", rank.growingBytesPerToken},
                 {"state_bytes_per_request", rank.stateBytesPerRequest}});
  });
  out << "\n  ]\n}\n";
  return text;
}

} // namespace kerf
