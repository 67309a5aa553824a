#include "kerf/Target/Program.h"

#include "Parameters.h"

#include "kerf/Dialect/Runtime/Runtime.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/TypeSwitch.h"

#include <deque>
#include <map>

using namespace mlir;
using flatbuffers::Offset;

namespace kerf {
namespace {

static_assert(static_cast<int>(fb::Role::Output) == static_cast<int>(rt::Role::Output) &&
              static_cast<int>(fb::Activation::Sigmoid) == static_cast<int>(Activation::Sigmoid) &&
              static_cast<int>(fb::ElementType::F16) == static_cast<int>(DType::F16));

static_assert(static_cast<int>(fb::AlongKind::MAX) == rt::getMaxEnumValForAlongKind());

/// Of a buffer, or of a vector.
int64_t widthOf(Value value) {
  auto buffer = dyn_cast<rt::BufferType>(value.getType());
  return buffer ? buffer.getWidth() : llvm::product_of(shapeOf(value));
}

bool holdsIntegers(Value value) {
  auto buffer = dyn_cast<rt::BufferType>(value.getType());
  return (buffer ? buffer.getElementType() : getElementTypeOrSelf(value)).isInteger();
}

fb::Rows rowsOf(rt::Share share, bool outputs) {
  return static_cast<fb::Rows>(2 * static_cast<int>(share) + outputs);
}

fb::Axis axisOf(StringRef name) {
  return static_cast<fb::Axis>(parseMeshAxis(name).value_or(MeshAxis::Tp));
}

/// The names of the ops that `op` stands for, joined by "+".
std::string nameOf(Operation *op) {
  SmallVector<StringRef> names;
  op->getLoc()->walk([&](Location location) {
    if (auto named = dyn_cast<NameLoc>(location))
      names.push_back(named.getName());
    return WalkResult::advance();
  });
  return names.empty() ? getDisplayName(op) : llvm::join(names, "+");
}

// Function arguments are evaluated in no fixed order, and the bytes must be the same with every
// compiler: so no call below has two arguments that write to the builder.
class Serializer {
public:
  FailureOr<std::string> run(func::FuncOp function) {
    Value candidates;
    auto arenas = function->getAttrOfType<DenseI64ArrayAttr>(rt::kArenas).asArrayRef();
    for (ArrayRef<int64_t> rest = arenas.drop_front(4); !rest.empty(); rest = rest.drop_front(2)) {
      graphArenas.emplace_back(rest[0], rest[1]);
      arenaNumbers[rest[0]] = static_cast<int>(graphArenas.size());
    }
    isGraph = function->hasAttr(rt::kSizes);
    for (Operation &op : function.front().without_terminator()) {
      isTraced = rt::isTraced(&op);
      auto only = dyn_cast_if_present<StringAttr>(op.getDiscardableAttr(rt::kOnly));
      steps = !only ? fb::Steps::All : only == "greedy" ? fb::Steps::Greedy : fb::Steps::WithLogits;
      if (steps == fb::Steps::Greedy)
        candidates = op.getResult(0);
      if (auto probe = dyn_cast<rt::ProbeOp>(op)) {
        write(probe);
        continue;
      }
      // These only say where an operand lies.
      if (isa<WeightOp, ReshapeOp, SliceOp, rt::PackOp, rt::ViewOp>(op))
        continue;
      bool isKnown = true;
      TypeSwitch<Operation *>(&op)
          .Case([&](rt::InputOp input) { inputPorts.push_back(fb::CreatePort(out, view(input))); })
          .Case([&](rt::OutputOp output) {
            outputPorts.push_back(
                fb::CreatePort(out, view(output.getInput()), write(output.getShape())));
          })
          .Case<rt::EmbedOp, rt::LinearOp, rt::NormOp, rt::ElementwiseOp, rt::RotaryOp,
                rt::AttentionOp, rt::ConcatOp, rt::SelectOutputsOp, rt::AllReduceOp,
                rt::AllGatherOp, rt::ReduceScatterOp, rt::SumSquaresOp, rt::RouteOp, rt::ExpertsOp,
                rt::ShareOp, rt::IdsOp, rt::FormulaOp, rt::AlongOp, rt::AttentionMergeOp,
                rt::GatherRowsOp, rt::ScatterRowsOp, rt::GatherWeightOp, rt::SendOp, rt::ReceiveOp,
                rt::AwaitOp, rt::LocalArgmaxOp, rt::ConvolutionOp, rt::RecurrenceOp,
                rt::SelectKeysOp, rt::AssembleOp, rt::DenseAttentionOp, rt::CheckOp, rt::MeasureOp>(
              [&](auto kernel) {
                if (begin(kernel))
                  write(kernel);
              })
          .Default([&](Operation *) { isKnown = false; });
      if (!isKnown)
        return op.emitOpError("has no instruction in a bundle");
    }
    Operation *end = function.front().getTerminator();
    std::vector<fb::Size> sizes = sizesOf(function);
    std::vector<Offset<fb::Requirement>> requirements = writeRequirements(function);
    auto ofGraph = [&](const auto &list) { return isGraph ? &list : nullptr; };
    fb::FinishProgramBuffer(
        out, fb::CreateProgramDirect(out, arenas[0], arenas[1], &parameters, &instructions,
                                     end->getNumOperands() ? view(end->getOperand(0)) : nullptr,
                                     arenas[2], arenas[3], view(candidates), ofGraph(sizes),
                                     ofGraph(requirements), ofGraph(graphArenas),
                                     ofGraph(inputPorts), ofGraph(outputPorts)));
    return std::string(reinterpret_cast<const char *>(out.GetBufferPointer()), out.GetSize());
  }

private:
  std::vector<fb::Size> sizesOf(func::FuncOp function) const {
    std::vector<fb::Size> sizes;
    if (isGraph)
      for (auto entry :
           function->getAttrOfType<ArrayAttr>(rt::kSizes).getAsRange<DenseI64ArrayAttr>())
        sizes.emplace_back(entry[0], entry[1], entry[2], entry[3], entry[4]);
    return sizes;
  }

  std::vector<Offset<fb::Requirement>> writeRequirements(func::FuncOp function) {
    std::vector<Offset<fb::Requirement>> list;
    if (!isGraph)
      return list;
    for (auto entry :
         function->getAttrOfType<ArrayAttr>(rt::kRequirements).getAsRange<ArrayAttr>()) {
      auto numbers = cast<DenseI32ArrayAttr>(entry[1]);
      list.push_back(fb::CreateRequirement(out, numbers[0], numbers[1],
                                           shared(cast<StringAttr>(entry[0])), numbers[2] != 0));
    }
    return list;
  }

  /// False if `op` has nothing to compute. An idle rank still takes part in collectives.
  bool begin(Operation *op) {
    if (!isa<rt::GatherWeightOp, rt::AwaitOp, rt::CheckOp, rt::MeasureOp>(op) &&
        widthOf(isa<rt::ReduceScatterOp, rt::SendOp>(op) ? op->getOperand(0) : op->getResult(0)) ==
            0)
      return false;
    name = nameOf(op);
    if (!isa<rt::AwaitOp>(op))
      places[op] = static_cast<int>(instructions.size());
    return true;
  }

  const fb::View *view(Value value, int64_t skip = 0, std::optional<int64_t> width = {}) {
    if (!value)
      return nullptr;
    auto [buffer, column] = rt::getUnderlyingBuffer(value);
    auto type = cast<rt::BufferType>(buffer.getType());
    auto offsets =
        cast<DenseI64ArrayAttr>(buffer.getDefiningOp()->getDiscardableAttr(rt::kOffsets));
    // An integer takes two columns of f32.
    int64_t columns = holdsIntegers(value) ? 2 : 1;
    return &views.emplace_back(offsets[cast<OpResult>(buffer).getResultNumber()],
                               columns * rt::getRowBytes(type) / type.getElementBytes(),
                               columns * (column + skip), columns * width.value_or(widthOf(value)),
                               columns == 2 ? fb::ElementType::F32
                                            : elementTypeOf(type.getElementType()),
                               rowsOf(type.getShare(), type.getOutputs()),
                               type.getRows() ? arenaNumbers[*type.getRows()] : 0);
  }

  template <typename T>
  Offset<flatbuffers::Vector<T>> write(ArrayRef<T> values) {
    return out.CreateVector(values.data(), values.size());
  }

  /// FlatBuffers' own pool of strings is a tree, and slow.
  Offset<flatbuffers::String> shared(StringRef text) {
    auto [known, isNew] = strings.try_emplace(text);
    return isNew ? known->second = out.CreateString(text.data(), text.size()) : known->second;
  }

  /// Without a look at the text, once it is known.
  Offset<flatbuffers::String> shared(StringAttr text) {
    auto [known, isNew] = attributes.try_emplace(text);
    return isNew ? known->second = shared(text.getValue()) : known->second;
  }

  int parameter(Value value) {
    if (!value)
      return -1;
    value = rt::getUnderlyingBuffer(value).first;
    auto [known, isNew] = indices.try_emplace(value, parameters.size());
    if (auto pack = value.getDefiningOp<rt::PackOp>(); isNew)
      parameters.push_back(
          pack ? describe(pack)
               : writeParameter(out, cast<RankedTensorType>(value.getType()), {}, false));
    return known->second;
  }

  /// `layout` is as in kerf_rt.formula. `array` may be null.
  fb::OperandBuilder startOperand(Value array, ArrayRef<int64_t> layout) {
    std::vector<fb::Extent> extents;
    std::vector<int64_t> rowSteps;
    size_t each = 2 + isGraph;
    for (size_t at = each - 1; at < layout.size(); at += each)
      extents.emplace_back(layout[at], array ? layout[at + each - 1] : 0);
    for (size_t at = 0; isGraph && at < layout.size(); at += each)
      rowSteps.push_back(array ? layout[at] : 0);
    auto steps = isGraph ? out.CreateVector(rowSteps) : 0;
    bool isBuffer = array && isa<rt::BufferType>(array.getType());
    int index = isBuffer ? -1 : parameter(array);
    auto dimensions = out.CreateVectorOfStructs(extents);
    fb::OperandBuilder operand(out);
    operand.add_dimensions(dimensions);
    operand.add_view(isBuffer ? view(array) : nullptr);
    operand.add_parameter(index);
    operand.add_row_steps(steps);
    if (array) {
      operand.add_offset(layout[isGraph]);
      operand.add_is_integer(holdsIntegers(array));
    }
    return operand;
  }

  /// It takes the next of `arrays` unless `entry` is a number, whose layout is by default `common`.
  Offset<fb::Operand> operandOf(Attribute entry, ValueRange &arrays, Attribute common) {
    if (auto layout = dyn_cast<DenseI64ArrayAttr>(entry))
      return startOperand(std::exchange(arrays, arrays.drop_front()).front(), layout).Finish();
    if (auto pair = dyn_cast<ArrayAttr>(entry))
      return operandOf(pair[0], arrays, pair[1]);
    fb::OperandBuilder operand = startOperand(nullptr, cast<DenseI64ArrayAttr>(common));
    auto integer = dyn_cast<IntegerAttr>(entry);
    operand.add_is_integer(integer != nullptr);
    if (!integer)
      operand.add_real(cast<FloatAttr>(entry).getValue().convertToFloat());
    else if (integer.getType().isIndex())
      operand.add_size(static_cast<int>(integer.getInt()));
    else
      operand.add_integer(integer.getInt());
    return operand.Finish();
  }

  /// The inputs, and then the result if there is one.
  std::vector<Offset<fb::Operand>> operandsOf(Operation *op, ArrayAttr layouts) {
    auto arrays = llvm::to_vector(llvm::concat<Value>(op->getOperands(), op->getResults()));
    std::vector<Offset<fb::Operand>> operands;
    for (ValueRange rest = arrays; Attribute entry : layouts)
      operands.push_back(operandOf(entry, rest, layouts.getValue().back()));
    return operands;
  }

  void addCopy(Offset<fb::Operand> from, Value result, ArrayRef<int64_t> layout) {
    std::vector inputs{from};
    std::vector steps{fb::FormulaStep()};
    Offset<fb::Operand> to = startOperand(result, layout).Finish();
    add(fb::CreateFormulaDirect(out, &inputs, &steps, holdsIntegers(result), to));
  }

  Offset<fb::Parameter> describe(rt::PackOp pack) {
    SmallVector<Piece> pieces;
    for (auto [source, firstRow, transposed] :
         llvm::zip(pack.getWeights(), pack.getFirstRows(), pack.getTransposed()))
      pieces.push_back({source, firstRow, transposed});
    return writeParameter(out, pack.getType(), pieces, pack.getQuantized());
  }

  template <typename Table>
  void add(Offset<Table> operation, StringAttr ownName = nullptr) {
    instructions.push_back(fb::CreateInstruction(out, ownName ? shared(ownName) : shared(name),
                                                 fb::OperationTraits<Table>::enum_value,
                                                 operation.Union(), isTraced, steps));
  }

  template <typename RotatingOp>
  Offset<fb::Rotation> rotation(RotatingOp op) {
    DenseF32ArrayAttr frequencies = op.getFrequenciesAttr(), others = op.getLongFrequenciesAttr();
    if (!frequencies)
      return 0;
    Offset<fb::Rotation> &known = rotations[{frequencies, op.getRotaryScaleAttr(), others,
                                             op.getLongAfterAttr(), op.getInterleavedAttr()}];
    if (!known.IsNull())
      return known;
    auto first = write(frequencies.asArrayRef()), second = others ? write(others.asArrayRef()) : 0;
    return known = fb::CreateRotation(out, first, op.getRotaryScale().convertToFloat(), second,
                                      static_cast<int32_t>(op.getLongAfter().value_or(0)),
                                      op.getInterleaved());
  }

  static int64_t value(IntegerAttr attribute) { return attribute.getInt(); }

  void write(rt::EmbedOp op) {
    add(fb::CreateEmbed(out, parameter(op.getTable()),
                        op.getPositions() ? fb::Ids::Positions : fb::Ids::Tokens,
                        value(op.getFirstRowAttr()), view(op), view(op.getIds())));
  }

  void write(rt::LinearOp op) {
    int weight = parameter(op.getWeight());
    add(fb::CreateLinear(out, view(op.getInput()), weight, parameter(op.getBias()), view(op),
                         op.getFused()));
  }

  void write(rt::NormOp op) {
    std::array affine{-1, -1};
    for (auto [index, vector] : llvm::zip(affine, op.getAffine()))
      index = parameter(vector);
    // A sum that nothing reads is overwritten by the result while it is still in the cache.
    Value sum = op.getSum() && op.getSum().use_empty() ? op.getResult() : op.getSum();
    add(fb::CreateNorm(out, view(op.getInput()), view(op.getResidual()), view(sum), affine[0],
                       affine[1], value(op.getSizeAttr()), op.getEpsilon().convertToFloat(),
                       op.getCentered(), view(op.getResult()), op.getPlusOne(),
                       view(op.getSquares()), static_cast<int64_t>(op.getSquaresSize())));
  }

  void write(rt::SumSquaresOp op) { add(fb::CreateSumSquares(out, view(op.getInput()), view(op))); }

  void write(rt::LocalArgmaxOp op) {
    add(fb::CreateLocalArgmax(out, view(op.getInput()), value(op.getFirstTokenAttr()),
                              value(op.getRankAttr()), view(op)));
  }

  void write(rt::RouteOp op) {
    add(fb::CreateRoute(out, view(op.getInput()), value(op.getTopKAttr()), op.getNormalize(),
                        view(op)));
  }

  void write(rt::ExpertsOp op) {
    add(fb::CreateExperts(out, view(op.getInput()), view(op.getGates()), parameter(op.getWeight()),
                          value(op.getSlotsAttr()), op.getCombines(), view(op)));
  }

  void write(rt::ElementwiseOp op) {
    Value other = op.getOther();
    bool isBuffer = other && isa<rt::BufferType>(other.getType());
    fb::Combine combine = op.getMultiply() ? fb::Combine::Mul : fb::Combine::Add;
    std::optional<Activation> function = op.getFunction();
    add(fb::CreateElementwise(out, view(op.getInput()), op.getScale().convertToFloat(),
                              function ? static_cast<fb::Activation>(*function)
                                       : fb::Activation::Identity,
                              other ? combine : fb::Combine::None, isBuffer ? view(other) : nullptr,
                              isBuffer ? -1 : parameter(other), view(op)));
  }

  void write(rt::RotaryOp op) {
    add(fb::CreateRotary(out, view(op.getInput()), value(op.getHeadSizeAttr()), rotation(op),
                         view(op)));
  }

  void write(rt::AttentionOp op) {
    int owner = op.getReuses() ? cacheOwners.lookup_or(op.getCacheAttr(), -1) : -1;
    if (op.getCacheAttr())
      cacheOwners.try_emplace(op.getCacheAttr(), instructions.size());
    int slopes = parameter(op.getSlopes());
    auto stacks = llvm::map_to_vector(op.getLinears(), [&](Value v) { return parameter(v); });
    auto linears = stacks.size() != 3
                       ? 0
                       : fb::CreateLatentLinears(out, stacks[0], stacks[1], stacks[2],
                                                 view(op.getSharedQuery()));
    add(fb::CreateAttention(
        out, view(op.getQuery()), view(op.getKey()), view(op.getValue()),
        value(op.getHeadSizeAttr()), value(op.getGroupSizeAttr()), value(op.getHeadOffsetAttr()),
        value(op.getWindowAttr()), op.getScale().convertToFloat(), rotation(op),
        elementTypeOf(op.getCacheType()), view(op.getResult()),
        op.getSoftCap().value_or(APFloat(0.0F)).convertToFloat(), view(op.getLogSumExp()),
        op.getChunked(), slopes, owner, value(op.getValueSizeAttr()), op.getLatent(),
        view(op.getRelativeBias()), view(op.getSelection()), linears));
  }

  void write(rt::SelectKeysOp op) {
    add(fb::CreateSelectKeys(out, view(op.getQuery()), view(op.getKey()), view(op.getWeights()),
                             static_cast<int>(op.getGroupSize()), elementTypeOf(op.getCacheType()),
                             view(op)));
  }

  void write(rt::AttentionMergeOp op) {
    Value sinks = op.getSinks();
    bool isBuffer = sinks && isa<rt::BufferType>(sinks.getType());
    add(fb::CreateAttentionMerge(
        out, view(op.getInput()), view(op.getLogSumExps()), value(op.getHeadSizeAttr()), view(op),
        isBuffer ? -1 : parameter(sinks), isBuffer ? view(sinks) : nullptr));
  }

  void write(rt::ConvolutionOp op) {
    int weight = parameter(op.getWeight());
    add(fb::CreateConvolution(out, view(op.getInput()), weight, parameter(op.getBias()),
                              static_cast<int>(op.getTaps()), static_cast<int>(op.getDilation()),
                              view(op)));
  }

  void write(rt::RecurrenceOp op) {
    add(fb::CreateRecurrence(out, view(op.getValue()), view(op.getKey()), view(op.getQuery()),
                             view(op.getDecay()), view(op.getGain()), parameter(op.getRates()),
                             value(op.getKeySizeAttr()), value(op.getValueSizeAttr()),
                             value(op.getGroupSizeAttr()), value(op.getHeadOffsetAttr()),
                             op.getDelta(), view(op)));
  }

  void write(rt::IdsOp op) {
    fb::OperandBuilder ids = startOperand(nullptr, {});
    ids.add_reads_ids(true);
    ids.add_ids(op.getPositions() ? fb::Ids::Positions : fb::Ids::Tokens);
    addCopy(ids.Finish(), op, {0});
  }

  void write(rt::FormulaOp op) {
    std::vector<Offset<fb::Operand>> inputs = operandsOf(op, op.getLayouts());
    Offset<fb::Operand> result = inputs.back();
    inputs.pop_back();
    std::vector<fb::FormulaStep> list;
    for (ArrayRef<int8_t> rest = op.getSteps(); rest.size() >= 4; rest = rest.drop_front(4))
      list.emplace_back(rest[0], rest[1], rest[2], rest[3]);
    add(fb::CreateFormulaDirect(out, &inputs, &list, op.getIntegral(), result));
  }

  void write(rt::AlongOp op) {
    std::vector<Offset<fb::Operand>> inputs = operandsOf(op, op.getLayouts());
    Offset<fb::Operand> result = inputs.back();
    inputs.pop_back();
    add(fb::CreateAlongDirect(out, static_cast<fb::AlongKind>(op.getKind()), &inputs, result));
  }

  void write(rt::AssembleOp op) {
    ValueRange arrays = op.getInputs();
    for (ArrayRef<Attribute> rest = op.getLayouts().getValue(); !rest.empty();
         rest = rest.drop_front(2))
      addCopy(operandOf(rest[0], arrays, nullptr), op, cast<DenseI64ArrayAttr>(rest[1]));
  }

  void write(rt::DenseAttentionOp op) {
    std::vector<Offset<fb::Operand>> inputs = operandsOf(op, op.getLayouts());
    Offset<fb::Operand> result = inputs.back();
    inputs.pop_back();
    add(fb::CreateDenseAttentionDirect(
        out, &inputs, value(op.getGroupSizeAttr()), value(op.getHeadOffsetAttr()),
        op.getScale().convertToFloat(), op.getMaskedScore().convertToFloat(), op.getCausal(),
        result, op.getMayRound(), op.getSoftCap().value_or(APFloat(0.0F)).convertToFloat()));
  }

  void write(rt::CheckOp op) {
    Offset<fb::Operand> checked = operandsOf(op, op.getLayouts()).front();
    std::array<Offset<flatbuffers::String>, 2> texts;
    for (auto [text, part] : llvm::zip(texts, op.getMessage()))
      text = shared(cast<StringAttr>(part));
    add(fb::CreateCheck(out, checked, value(op.getLeastAttr()), value(op.getMostAttr()), texts[0],
                        texts[1]));
  }

  void write(rt::MeasureOp op) {
    add(fb::CreateMeasure(out, view(op.getInput()), static_cast<int>(op.getEntry())));
  }

  void write(rt::ConcatOp op) {
    auto repeats = static_cast<int64_t>(op.getRepeats());
    int64_t column = 0;
    for (Value input : op.getInputs()) {
      int64_t run = widthOf(input) / repeats;
      if (run > 0 && repeats == 1 && isa<rt::BufferType>(op.getType()))
        add(fb::CreateCopy(out, view(input), view(op, column, run)));
      else if (run > 0)
        addCopy(startOperand(input, {0, repeats, run, run, 1}).Finish(), op,
                {column, repeats, widthOf(op) / repeats, run, 1});
      column += run;
    }
  }

  void write(rt::SelectOutputsOp op) { add(fb::CreateCopy(out, view(op.getInput()), view(op))); }

  void write(rt::ShareOp op) { add(fb::CreateCopy(out, view(op.getInput()), view(op))); }

  void write(rt::AllReduceOp op) {
    add(fb::CreateAllReduce(out, view(op.getInput()), view(op), axisOf(op.getAxis()),
                            op.getFused()));
  }

  void write(rt::AllGatherOp op) {
    add(fb::CreateAllGather(out, view(op.getInput()), write(op.getCounts()), view(op.getStaging()),
                            view(op.getResult()), axisOf(op.getAxis())));
  }

  void write(rt::ReduceScatterOp op) {
    add(fb::CreateReduceScatter(out, view(op.getInput()), write(op.getCounts()),
                                view(op.getStaging()), view(op.getResult()), axisOf(op.getAxis())));
  }

  void write(rt::GatherRowsOp op) {
    add(fb::CreateGatherRows(out, view(op.getInput()), view(op.getStaging()),
                             view(op.getResult())));
  }

  void write(rt::ScatterRowsOp op) {
    add(fb::CreateScatterRows(out, view(op.getInput()), view(op.getStaging()),
                              view(op.getResult())));
  }

  void write(rt::GatherWeightOp op) {
    int shard = parameter(op.getShard()),
        result = indices[op] = static_cast<int>(parameters.size());
    parameters.push_back(writeParameter(out, op.getType(), {},
                                        op.getShard().getDefiningOp<rt::PackOp>().getQuantized(),
                                        static_cast<int>(op.getSlot().value_or(0))));
    add(fb::CreateGatherWeight(out, shard, write(op.getCounts()), result));
  }

  void write(rt::SendOp op) { add(fb::CreateSend(out, view(op.getInput()))); }
  void write(rt::ReceiveOp op) { add(fb::CreateReceive(out, view(op))); }

  void write(rt::AwaitOp op) {
    if (auto start = places.find(op.getInput().getDefiningOp()); start != places.end())
      add(fb::CreateAwait(out, start->second));
  }

  Offset<fb::Part> part(rt::ProbeOp op) {
    auto [known, isNew] =
        parts.try_emplace({op.getShapeAttr(), op.getRanges(), op.getTerms(), op.getTermCountAttr(),
                           op.getCutDimAttr(), op.getCutsAttr()});
    if (!isNew)
      return known->second;
    std::vector<Offset<fb::Dimension>> dimensions;
    for (auto [size, ranges] : llvm::zip(op.getShape(), op.getRanges().getAsRange<RangesAttr>()))
      dimensions.push_back(fb::CreateDimension(out, size, writeRanges(out, ranges.getRanges())));
    auto list = out.CreateVector(dimensions);
    auto terms = writeRanges(out, op.getTerms().getRanges());
    return known->second = fb::CreatePart(out, list, terms, value(op.getTermCountAttr()),
                                          static_cast<int>(op.getCutDim()), write(op.getCuts()));
  }

  void write(rt::ProbeOp op) {
    Value probed = op.getValue();
    auto pack = probed ? probed.getDefiningOp<rt::PackOp>() : nullptr;
    auto kind = shared(op.getKindAttr());
    auto tensor = shared(op.getTensorAttr());
    auto weight = pack ? describe(pack) : 0;
    add(fb::CreateProbe(out, kind, static_cast<int>(op.getOrder()),
                        static_cast<fb::Role>(op.getRole()), static_cast<int>(op.getIndex()),
                        tensor, part(op), pack ? nullptr : view(probed), weight,
                        op.getArgument() == 1 ? fb::Ids::Positions : fb::Ids::Tokens,
                        rowsOf(op.getShare().value_or(rt::Share::Whole), false)),
        op.getOpNameAttr());
  }

  /// Untouched room costs nothing, and growing would copy.
  flatbuffers::FlatBufferBuilder out{4 << 20};
  std::vector<Offset<fb::Parameter>> parameters;
  std::vector<Offset<fb::Instruction>> instructions;
  // Of a graph:
  bool isGraph = false;
  std::vector<fb::Arena> graphArenas;
  std::map<int64_t, int> arenaNumbers;
  std::vector<Offset<fb::Port>> inputPorts, outputPorts;
  // Of the op that is being written.
  std::string name;
  bool isTraced = false;
  fb::Steps steps = fb::Steps::All;
  DenseMap<std::tuple<Attribute, Attribute, Attribute, Attribute, Attribute, Attribute>,
           Offset<fb::Part>>
      parts;
  llvm::StringMap<Offset<flatbuffers::String>> strings;
  DenseMap<StringAttr, Offset<flatbuffers::String>> attributes;
  std::deque<fb::View> views;
  DenseMap<Value, int> indices;
  /// Of each op that has work, its first instruction.
  DenseMap<Operation *, int> places;
  DenseMap<std::tuple<Attribute, Attribute, Attribute, Attribute, Attribute>, Offset<fb::Rotation>>
      rotations;
  /// Of each cache that is shared, the instruction that fills it.
  DenseMap<Attribute, int> cacheOwners;
};

} // namespace

FailureOr<std::string> serializeProgram(func::FuncOp function) {
  try {
    return Serializer().run(function);
  } catch (const Error &error) {
    return emitError(function.getLoc(), error.what());
  }
}

} // namespace kerf
