#include "exec/StridedWork.h"

#include "format/Program_generated.h"

namespace kerf::runtime {
namespace {

/// An operand, with the rows as its first dimension.
struct Bound {
  Strided tensor;
  Extents extents;

  /// Takes away the last dimension, and returns its size and stride.
  std::pair<int64_t, int64_t> popLast() {
    requireIntact(extents.dims > 1, "an operand has too few dimensions");
    --extents.dims;
    return {extents.sizes[extents.dims], std::exchange(tensor.strides[extents.dims], 0)};
  }

  bool isOver(const Extents &places) const {
    return std::ranges::equal(std::span(extents.sizes, extents.dims),
                              std::span(places.sizes, places.dims));
  }
};

class OperandBinder {
public:
  OperandBinder(const fb::Operand &result, const OperandSource &source)
      : source(source), work{.rows = source.view(result.view())}, out(bind(result)) {
    requireIntact(out.tensor.data && !work.ids, "an instruction has no result");
  }

  Bound bind(const fb::Operand &stored) {
    View buffer = bufferOf(stored);
    Bound own{{nullptr,
               stored.is_integer() ? ScalarType::I64 : static_cast<ScalarType>(buffer.type),
               stored.real(), stored.integer()}};
    int64_t columns = stored.is_integer() ? 2 : 1, last = stored.offset();
    requireIntact(stored.dimensions()->size() < kMaxDims && last >= 0 && last <= INT32_MAX,
                  "an operand has a bad shape");
    for (int64_t places = 1; const fb::Extent *dim : *stored.dimensions()) {
      requireIntact(dim->size() > 0 && dim->size() <= INT32_MAX &&
                        (places *= dim->size()) <= INT32_MAX && dim->stride() >= 0 &&
                        dim->stride() <= INT32_MAX,
                    "an operand has a bad shape");
      last += (dim->size() - 1) * dim->stride();
      own.extents.sizes[own.extents.dims] = dim->size();
      own.tensor.strides[own.extents.dims++] = dim->stride();
    }
    requireIntact(last < (buffer ? buffer.width / columns : 1),
                  "an operand lies outside its buffer");
    requireIntact(source.device.computesIn(buffer.type) &&
                      (!stored.is_integer() || (buffer.type == DType::F32 &&
                                                reinterpret_cast<uintptr_t>(buffer.data) % 8 == 0)),
                  "an operand has the wrong type");
    if (buffer)
      own.tensor.data = buffer.data + stored.offset() * sizeOf(own.tensor.type);
    own.tensor.strides[0] = buffer.stride / columns;
    if (stored.reads_ids()) {
      requireIntact(work.rows && !work.rows.outputs && work.rows.share != Share::AllReplicas,
                    "ids are read without their tokens");
      work.ids = stored.ids() == fb::Ids::Positions ? &StepView::positions : &StepView::tokens;
      own.tensor = {.type = ScalarType::I32, .strides = {1}};
    }
    return own;
  }

  const OperandSource &source;
  StridedWork work;
  Bound out;

private:
  View bufferOf(const fb::Operand &stored) const {
    if (stored.parameter() >= 0) {
      const Matrix &values = source.parameters.get(stored.parameter(), /*isMatrix=*/false);
      requireIntact(!stored.view(), "an operand has two sources");
      return {values.data, 0, values.rows, values.type};
    }
    View own = source.view(stored.view());
    requireIntact(
        !own || (work.rows && own.outputs == work.rows.outputs && own.share == work.rows.share),
        "an instruction's buffers do not match");
    return own;
  }
};

Map integralMap(const Formula &formula, FaultFlag fault) {
  requireIntact(formula.count == 1 && formula.out.type == ScalarType::I64,
                "a formula of integers has a bad form");
  Map map{.extents = formula.extents,
          .function = formula.steps[0].function,
          .isIntegral = true,
          .count = 3,
          .out = formula.out,
          .fault = fault};
  for (int index = 0; index < map.count; ++index)
    map.in[index] = formula.in[formula.steps[0].operands[index]];
  return map;
}

/// The indices of a Take have the result's last dimension, and its input has another.
Gather gatherOf(Bound in, const Bound &indices, const Bound &out, FaultFlag fault) {
  auto [size, stride] = in.popLast();
  Gather gather{
      .extents = out.extents, .count = 1, .in = in.tensor, .out = out.tensor, .fault = fault};
  gather.indices[0] = {indices.tensor, size, stride};
  // Places run fastest along the last dimension, so that should be one that is copied as it is.
  if (int last = out.extents.dims - 1; last > 1 && gather.out.strides[last - 1] == 1)
    for (int64_t *list : {gather.extents.sizes, gather.in.strides, gather.out.strides,
                          gather.indices[0].values.strides})
      std::swap(list[last - 1], list[last]);
  return gather;
}

} // namespace

void StridedWork::launch(Device &device, const StepView &step) {
  std::visit([&](auto &any) { any.extents.sizes[0] = rows ? rows.rows(step) : 1; }, kernel);
  if (ids)
    std::get<Map>(kernel).in[0].data =
        reinterpret_cast<std::byte *>(const_cast<int32_t *>(step.*ids));
  device.launch(kernel);
}

StridedWork bindStrided(const fb::Formula &stored, const OperandSource &source) {
  OperandBinder operands(*stored.out(), source);
  Formula formula{.extents = operands.out.extents, .out = operands.out.tensor};
  requireIntact(stored.inputs()->size() <= kMaxFormulaInputs && stored.steps()->size() > 0 &&
                    stored.steps()->size() <= kMaxFormulaSteps,
                "a formula is too long");
  for (const fb::Operand *input : *stored.inputs()) {
    Bound own = operands.bind(*input);
    requireIntact(own.isOver(formula.extents), "a formula's operands do not match");
    formula.in[formula.inputs++] = own.tensor;
  }
  for (const fb::FormulaStep *step : *stored.steps()) {
    requireIntact(step->function() <= static_cast<int>(MapFunction::Sigmoid) &&
                      std::max({step->first(), step->second(), step->third()}) <
                          formula.inputs + formula.count,
                  "a formula has an unknown step");
    formula.steps[formula.count++] = {static_cast<MapFunction>(step->function()),
                                      {step->first(), step->second(), step->third()}};
  }
  StridedWork &work = operands.work;
  requireIntact(!work.ids || (stored.is_integral() && formula.inputs == 1),
                "ids are not read alone");
  if (!stored.is_integral()) {
    work.kernel = formula;
    return work;
  }
  Map &map = work.kernel.emplace<Map>(integralMap(formula, source.fault));
  map.count = work.ids ? 1 : map.count;
  work.mayFault = map.function == MapFunction::FloorDiv || map.function == MapFunction::Rem;
  return work;
}

StridedWork bindStrided(const fb::Along &stored, const OperandSource &source) {
  using enum fb::AlongKind;
  fb::AlongKind kind = stored.kind();
  requireIntact(kind <= MAX && stored.inputs()->size() == 1U + (kind >= Scatter),
                "an op along a dimension has the wrong operands");
  OperandBinder operands(*stored.out(), source);
  StridedWork &work = operands.work;
  Bound out = operands.out, first = operands.bind(*stored.inputs()->Get(0));
  Bound second = operands.bind(*stored.inputs()->Get(stored.inputs()->size() - 1));
  Bound wholeFirst = first, wholeSecond = second;
  auto [length, inStep] = first.popLast();
  auto [secondLength, secondStep] = second.popLast();
  auto [outLength, outStep] = out.popLast();
  bool givesIntegers = out.tensor.type == ScalarType::I64;
  requireIntact(!work.ids && first.isOver(out.extents) && second.isOver(out.extents) &&
                    secondLength == (kind == Take ? outLength : length) &&
                    (kind == TopK ? givesIntegers && outLength <= length
                                  : (kind != Cumsum && kind != Softmax) || outLength == length),
                "an op along a dimension has the wrong operands");
  if (kind == TopK)
    work.kernel =
        runtime::TopK{out.extents, length, outLength, inStep, outStep, first.tensor, out.tensor};
  else if (kind == Scatter)
    work.kernel =
        runtime::Scatter{out.extents, length,       outLength,     inStep,     secondStep,
                         outStep,     first.tensor, second.tensor, out.tensor, source.fault};
  else if (kind == Take)
    work.kernel = gatherOf(wholeFirst, wholeSecond, operands.out, source.fault);
  else if (kind == Dot)
    work.kernel = runtime::Dot{out.extents,  length,        inStep,    secondStep,
                               first.tensor, second.tensor, out.tensor};
  else
    work.kernel =
        Scan{out.extents, static_cast<Scan::Kind>(kind), length, inStep, outStep, first.tensor,
             out.tensor};
  work.mayFault = kind == Scatter || kind == Take;
  return work;
}

} // namespace kerf::runtime
