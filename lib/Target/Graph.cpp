// A rank function as a list of nodes. Its shapes are known only in a run, so it is not lowered.
#include "Parameters.h"

#include "kerf/Analysis/Shares.h"

#include "kerf/Dialect/Kerf/Quantization.h"
#include "kerf/Target/Program.h"

#include "format/Graph_generated.h"
#include "support/Error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <set>

using namespace mlir;
using flatbuffers::Offset;

namespace kerf {
namespace {

std::optional<ScalarType> scalarTypeOf(Type type) {
  std::string name;
  llvm::raw_string_ostream(name) << getElementTypeOrSelf(type);
  return isa<RankedTensorType>(type) ? parseScalarType(name) : std::nullopt;
}

Shape storedShapeOf(Type type) {
  Shape shape = cast<ShapedType>(type).getShape();
  std::ranges::replace(shape, ShapedType::kDynamic, -1);
  return shape;
}

bool isStoredFloats(Value value) {
  return isStored(value) && isa<FloatType>(getElementTypeOrSelf(value));
}

/// The rows of each table that the original looks ids up in from 0, by the lookup's location. An id
/// beyond them can only be a mistake. All ranks must refuse it alike, and some hold no rows.
DenseMap<Location, int64_t> countValidIds(func::FuncOp original) {
  DenseMap<Location, int64_t> counts;
  for (EmbeddingOp op : original.getOps<EmbeddingOp>()) {
    int64_t rows = op.getFirstRow() == 0 ? shapeOf(op.getTable())[0] : -1;
    if (auto [known, isNew] = counts.try_emplace(op.getLoc(), rows); known->second != rows)
      known->second = -1;
  }
  return counts;
}

class GraphSerializer {
public:
  GraphSerializer(func::FuncOp original, Target target)
      : target(target), validIds(countValidIds(original)) {}

  std::string run(func::FuncOp function) {
    firstNode = static_cast<int>(function.getNumArguments());
    for (BlockArgument argument : function.getArguments())
      numbers[argument] = static_cast<int>(argument.getArgNumber());
    for (Operation &op : function.front().without_terminator())
      if (op.getNumResults() != 1 || !isStoredFloats(op.getResult(0)))
        write(&op);
    std::vector<int> outputs = numbersOf(function.front().getTerminator()->getOperands());
    fb::FinishGraphBuffer(out, fb::CreateGraphDirect(out, &parameters, &nodes, &outputs));
    return {reinterpret_cast<const char *>(out.GetBufferPointer()), out.GetSize()};
  }

private:
  struct Fields {
    std::string op, text;
    Shape integers;
    std::vector<float> reals;
    int parameter = -1;
    /// By default the op's operands.
    std::optional<SmallVector<Value>> inputs;
  };

  /// Stored values get their node when they are first needed as tensors.
  std::vector<int> numbersOf(ValueRange values) {
    std::vector<int> list;
    for (Value value : values) {
      if (!numbers.contains(value))
        add(value.getDefiningOp(), value,
            {.op = "weight", .parameter = vector(value), .inputs = SmallVector<Value>()});
      list.push_back(numbers[value]);
    }
    return list;
  }

  int parameter(Piece piece, ArrayRef<int64_t> shape, bool quantized) {
    Value stored = piece.stored;
    bool isMatrix = shape.size() > 1;
    auto [known, isNew] = indices.try_emplace({stored, isMatrix + piece.transposed + 4 * quantized},
                                              parameters.size());
    if (!isNew)
      return known->second;
    bool keepsType = isStoredFloats(stored) && (isMatrix || target == Target::Cuda);
    Type element = keepsType ? getElementTypeOrSelf(stored) : Float32Type::get(stored.getContext());
    parameters.push_back(
        writeParameter(out, RankedTensorType::get(shape, element), piece, quantized));
    return known->second;
  }

  int vector(Value stored) { return parameter({stored}, llvm::product_of(shapeOf(stored)), false); }

  void add(Operation *op, Value result, const Fields &fields) {
    std::vector<int> inputs =
        numbersOf(fields.inputs ? ValueRange(*fields.inputs) : ValueRange(op->getOperands()));
    Shape shape = storedShapeOf(result.getType());
    std::string type(nameOf(*scalarTypeOf(result.getType())));
    std::string mnemonic = fields.op.empty() ? op->getName().stripDialect().str() : fields.op;
    if (result.getDefiningOp() == op)
      numbers[result] = firstNode + static_cast<int>(nodes.size());
    nodes.push_back(fb::CreateNodeDirect(out, getDisplayName(op).c_str(), mnemonic.c_str(), &inputs,
                                         type.c_str(), &shape, fields.text.c_str(),
                                         &fields.integers, &fields.reals, fields.parameter));
  }

  /// Makes the second input the node's matrix, or its stack, if it can be loaded as one.
  Fields withMatrix(Operation *op, Fields fields, SmallVector<Value> inputs,
                    bool transposed = false) {
    auto weight = inputs[1].getDefiningOp<WeightOp>();
    if (weight || isStoredMatrix(inputs[1])) {
      SmallVector<int64_t> shape(shapeOf(inputs[1]));
      std::swap(shape.end()[-2], shape.end()[transposed - 2]);
      fields.parameter = parameter({inputs[1], 0, transposed}, shape,
                                   keepsCodes(weight, transposed) && !isa<EmbeddingOp>(op));
      inputs.erase(inputs.begin() + 1);
    }
    fields.inputs = inputs;
    return fields;
  }

  static Fields slice(uint64_t dim, ArrayRef<Range> ranges) {
    Fields fields{.op = "slice", .integers = {static_cast<int64_t>(dim)}};
    for (Range range : ranges)
      llvm::append_range(fields.integers, std::array{range.begin, range.end});
    return fields;
  }

  static Fields constant(ConstantOp op) {
    auto value = cast<DenseElementsAttr>(op.getValue());
    if (value.getElementType().isF32())
      return {.reals = {value.getSplatValue<float>()}};
    return {.integers = {static_cast<int64_t>(value.getSplatValue<APInt>().getZExtValue())}};
  }

  /// For each operand, a bit for each dynamic dimension, from the last.
  static Shape dynamicDimsOf(Operation *op) {
    Shape masks;
    for (Value operand : op->getOperands()) {
      int64_t &mask = masks.emplace_back();
      for (int64_t size : shapeOf(operand))
        mask = 2 * mask + ShapedType::isDynamic(size);
    }
    return masks;
  }

  Fields fieldsOf(Operation *any) {
    auto dimOf = [](auto op) { return Shape{static_cast<int64_t>(op.getDim())}; };
    auto headsOf = [](auto op, int64_t third) {
      return Shape{op.getEffectiveGroupSize(), static_cast<int64_t>(op.getHeadOffset()), third};
    };
    return TypeSwitch<Operation *, Fields>(any)
        .Case([&](WeightOp op) { return Fields{.parameter = vector(op)}; })
        .Case([&](ConstantOp op) { return constant(op); })
        .Case([&](LinearOp op) {
          return withMatrix(op, {.integers = {op.getTransposed()}}, op.getOperands(),
                            op.getTransposed());
        })
        .Case([&](EmbeddingOp op) {
          return withMatrix(op,
                            {.integers = {static_cast<int64_t>(op.getFirstRow()),
                                          validIds.lookup_or(op.getLoc(), -1)}},
                            {op.getIds(), op.getTable()});
        })
        .Case<DispatchOp, CombineOp>(
            [&](auto op) { return withMatrix(op, {}, op->getOperands(), op.getTransposed()); })
        .Case([](RouteOp op) {
          return Fields{.integers = {static_cast<int64_t>(op.getTopK()), op.getNormalize()}};
        })
        .Case([](RmsScaleOp op) {
          return Fields{.integers = {static_cast<int64_t>(op.getSize()), op.getPlusOne()},
                        .reals = {op.getEpsilon().convertToFloat()}};
        })
        .Case<RmsNormOp, LayerNormOp>([&](auto op) {
          return Fields{.op = "norm",
                        .integers = {isa<LayerNormOp>(any), op.getPlusOne()},
                        .reals = {op.getEpsilon().convertToFloat()}};
        })
        .Case([](RotaryOp op) {
          Fields fields{.reals = {op.getScale().convertToFloat()}};
          llvm::append_range(fields.reals, op.getFrequencies());
          return fields;
        })
        .Case([&](AttentionOp op) {
          return Fields{.integers = headsOf(op, static_cast<int64_t>(op.getWindow().value_or(0))),
                        .reals = {op.getEffectiveScale(),
                                  op.getSoftCap().value_or(APFloat(0.0F)).convertToFloat()}};
        })
        .Case([&](SdpaOp op) {
          return Fields{
              .integers = headsOf(op, op.getCausal()),
              .reals = {op.getScale().convertToFloat(),
                        op.getMaskedScore().value_or(APFloat(-INFINITY)).convertToFloat()}};
        })
        .Case<AddOp, MulOp>([&](auto) {
          return Fields{"map", any->getName().stripDialect().str(), dynamicDimsOf(any)};
        })
        .Case([](MapOp op) {
          return Fields{"map", stringifyFunction(op.getFunction()).str(), dynamicDimsOf(op)};
        })
        .Case([](ActivationOp op) {
          return Fields{.text = stringifyActivation(op.getFunction()).str(), .reals = {1}};
        })
        .Case([](ScaleOp op) {
          return Fields{"activation", "identity", {}, {op.getFactor().convertToFloat()}};
        })
        .Case([&](ReduceOp op) {
          return Fields{"scan", stringifyReduction(op.getKind()).str(), dimOf(op)};
        })
        .Case<CumsumOp, SoftmaxOp>(
            [&](auto op) { return Fields{"scan", any->getName().stripDialect().str(), dimOf(op)}; })
        .Case<ReshapeOp, BroadcastOp>(
            [](auto op) { return Fields{.integers = storedShapeOf(op.getInput().getType())}; })
        .Case([](TransposeOp op) { return Fields{.integers = op.getPermutation()}; })
        .Case([](SliceOp op) { return slice(op.getDim(), op.getRanges().getRanges()); })
        .Case<DimOp, ConcatOp, FlattenOp, UnflattenOp, GatherOp>(
            [&](auto op) { return Fields{.integers = dimOf(op)}; })
        .Case<AllGatherOp, ReduceScatterOp>([&](auto op) {
          Fields fields{.integers = dimOf(op)};
          llvm::append_range(fields.integers, op.getCounts());
          return fields;
        })
        .Default([](Operation *) { return Fields(); });
  }

  void write(Operation *op) {
    if (auto split = dyn_cast<SplitOp>(op)) {
      Range range;
      for (Value part : split.getParts()) {
        range = {range.end, range.end + shapeOf(part)[split.getDim()]};
        add(op, part, slice(split.getDim(), range));
      }
    } else if (auto require = dyn_cast<RequireOp>(op)) {
      add(op, require.getCondition(), {.text = require.getMessage().str()});
    } else {
      add(op, op->getResult(0), fieldsOf(op));
    }
  }

  Target target;
  DenseMap<Location, int64_t> validIds;
  flatbuffers::FlatBufferBuilder out;
  std::vector<Offset<fb::Parameter>> parameters;
  std::vector<Offset<fb::Node>> nodes;
  int firstNode = 0;
  DenseMap<Value, int> numbers;
  DenseMap<std::pair<Value, int>, int> indices;
};

LogicalResult describeTensors(func::FuncOp function, bool ofResults,
                              std::vector<TensorSpec> &specs) {
  llvm::StringSet<> names;
  for (auto [index, type] :
       llvm::enumerate(ofResults ? function.getResultTypes() : function.getArgumentTypes())) {
    auto stated = ofResults ? function.getResultAttrOfType<StringAttr>(index, attr::kName)
                            : function.getArgAttrOfType<StringAttr>(index, attr::kName);
    std::string name = stated ? stated.str() : cat(ofResults ? "output." : "input.", index);
    if (!scalarTypeOf(type))
      return emitError(function.getLoc())
             << name << " is " << type
             << ", and a bundle takes and gives only tensors of f32, bf16, f16, i64, i32 and i1";
    if (!names.insert(name).second)
      return emitError(function.getLoc())
             << "two arguments or results have the name '" << name << "'";
    specs.push_back({name, *scalarTypeOf(type), storedShapeOf(type)});
  }
  return success();
}

std::optional<std::string> whyNotRunnable(Operation *op) {
  if (!isa<ActivationOp, AddOp, AllGatherOp, AllReduceOp, AttentionOp, BroadcastOp, CombineOp,
           ConcatOp, ConstantOp, CumsumOp, DimOp, DispatchOp, EmbeddingOp, FlattenOp, GatherOp,
           IotaOp, LayerNormOp, LinearOp, MapOp, MatmulOp, MulOp, ReduceOp, ReduceScatterOp,
           RequireOp, ReshapeOp, RmsNormOp, RmsScaleOp, RotaryOp, RotateOp, RouteOp, ScaleOp,
           SdpaOp, SliceOp, SoftmaxOp, SplitOp, SumSquaresOp, TransposeOp, UnflattenOp, WeightOp>(
          op) ||
      movesTokens(op))
    return op->getName().getStringRef().str();
  if (isa<DispatchOp, CombineOp>(op) && !op->getOperand(1).getDefiningOp<WeightOp>())
    return cat(op->getName().getStringRef().str(),
               " of expert weights that are not directly a kerf.weight");
  if (isa<RotaryOp>(op) && cast<RotaryOp>(op).getLongAfter())
    return "kerf.rotary with long frequencies, outside a language model";
  if (auto attention = dyn_cast<AttentionOp>(op);
      attention && attention.getValueSize() != attention.getHeadSize())
    return "kerf.attention with values of another size than its keys, outside a language model";
  for (const char *setting : {"interleaved", "chunked", "alibi", "sinks", "relative", "sparse"})
    if (op->getInherentAttr(setting).value_or(nullptr))
      return cat(op->getName().getStringRef().str(), " with '", setting,
                 "', outside a language model");
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    if (shapeOf(value).size() > kMaxDims)
      return cat(op->getName().getStringRef().str(), " of more than ", kMaxDims, " dimensions");
  return std::nullopt;
}

} // namespace

LogicalResult describeGraph(func::FuncOp original, Manifest &manifest) {
  if (!original.getBody().hasOneBlock())
    return emitError(original.getLoc()) << "a bundle can hold only a function of one block";
  if (manifest.mesh.ranks() != manifest.mesh[MeshAxis::Tp])
    return emitError(original.getLoc())
           << "only a language model can have the mesh " << manifest.mesh.str();
  manifest.kind = ModelKind::Graph;
  manifest.needsWeights = !getCheckpointWeights(original).empty();
  for (LinearOp linear : original.getOps<LinearOp>())
    manifest.dtype = toDType(linear.getType());
  std::set<std::string> refused;
  for (func::FuncOp rank : getRankFunctions(original))
    for (Operation &op : rank.front().without_terminator())
      if (std::optional<std::string> reason = whyNotRunnable(&op))
        refused.insert(cat("\n  ", *reason, " (", getDisplayName(&op), ")"));
  if (!refused.empty())
    return emitError(original.getLoc())
           << "a bundle can hold only the kerf dialect's ops, and not these:"
           << llvm::join(refused, "");
  return success(succeeded(describeTensors(original, false, manifest.inputs)) &&
                 succeeded(describeTensors(original, true, manifest.outputs)));
}

std::string serializeGraph(func::FuncOp original, func::FuncOp function, Target target) {
  return GraphSerializer(original, target).run(function);
}

} // namespace kerf
