#include "exec/StridedWork.h"

#include "format/Program_generated.h"

namespace kerf::runtime {
namespace {

struct Dim {
  int64_t size, stride;
};

/// An operand, with the step's rows as its first dimension.
struct Bound {
  Strided first;
  std::vector<Dim> dims;

  Dim popLast() {
    requireIntact(dims.size() > 1, "an operand has too few dimensions");
    Dim last = dims.back();
    dims.pop_back();
    return last;
  }

  bool isOver(const Bound &other) const {
    return std::ranges::equal(dims, other.dims, {}, &Dim::size, &Dim::size);
  }

  Extents extents() const {
    requireIntact(dims.size() <= kMaxKernelDims, "an operand has too many dimensions");
    Extents places{static_cast<int32_t>(dims.size())};
    std::ranges::transform(dims, places.sizes, &Dim::size);
    return places;
  }

  Strided tensor() const {
    Strided seen = first;
    std::ranges::transform(std::span(dims).first(extents().dims), seen.strides, &Dim::stride);
    return seen;
  }
};

/// `sum + count * each`, of numbers that a damaged program may have made anything.
int64_t advanced(int64_t sum, int64_t count, int64_t each) {
  int64_t product = 0;
  requireIntact(sum >= 0 && count >= 0 && each >= 0 &&
                    !__builtin_mul_overflow(count, each, &product) &&
                    !__builtin_add_overflow(sum, product, &sum),
                "an operand has a bad shape");
  return sum;
}

class OperandBinder {
public:
  explicit OperandBinder(const OperandSource &source) : source(source) {}

  Bound bindResult(const fb::Operand &stored) {
    if (!stored.row_steps())
      work.rows = source.view(stored.view());
    Bound out = bind(stored);
    requireIntact(out.first.data && !work.ids, "an instruction has no result");
    return out;
  }

  Bound bind(const fb::Operand &stored) {
    View buffer = bufferOf(stored);
    const auto *steps = stored.row_steps();
    requireIntact(!steps || steps->size() == stored.dimensions()->size() + 1,
                  "an operand has a bad shape");
    int64_t columns = stored.is_integer() ? 2 : 1, pitch = buffer.stride / columns;
    auto distance = [&](size_t index, int64_t term) {
      return advanced(source.sizes.ofTerm(term), steps ? source.sizes.ofTerm(steps->Get(index)) : 0,
                      pitch);
    };
    Bound own{
        {nullptr, stored.is_integer() ? ScalarType::I64 : static_cast<ScalarType>(buffer.type),
         stored.real(), stored.size() < 0 ? stored.integer() : source.sizes.at(stored.size())},
        {{1, pitch}}};
    int64_t offset = distance(0, stored.offset()), last = offset, places = 1;
    for (const fb::Extent *extent : *stored.dimensions()) {
      Dim dim{source.sizes.ofTerm(extent->size()), distance(own.dims.size(), extent->stride())};
      places = advanced(0, places, dim.size);
      last = advanced(last, std::max<int64_t>(dim.size - 1, 0), dim.stride);
      own.dims.push_back(dim);
    }
    requireIntact(steps || places <= INT32_MAX, "an operand has a bad shape");
    int64_t rows = buffer.count >= 0 ? buffer.count : 1;
    requireIntact(places == 0 || last < (buffer ? (rows - 1) * pitch + buffer.width / columns : 1),
                  "an operand lies outside its buffer");
    requireIntact(source.device.computesIn(buffer.type) &&
                      (!stored.is_integer() || (buffer.type == DType::F32 &&
                                                reinterpret_cast<uintptr_t>(buffer.data) % 8 == 0)),
                  "an operand has the wrong type");
    if (buffer)
      own.first.data = buffer.data + (places > 0 ? offset : 0) * sizeOf(own.first.type);
    if (stored.reads_ids()) {
      requireIntact(work.rows && work.rows.count < 0 && !work.rows.outputs &&
                        work.rows.share != Share::AllReplicas,
                    "ids are read without their tokens");
      work.ids = stored.ids() == fb::Ids::Positions ? &StepView::positions : &StepView::tokens;
      own.first = {.type = ScalarType::I32};
      own.dims.front().stride = 1;
    }
    return own;
  }

  std::vector<Bound> bind(const flatbuffers::Vector<flatbuffers::Offset<fb::Operand>> &list) {
    std::vector<Bound> all;
    for (const fb::Operand *stored : list)
      all.push_back(bind(*stored));
    return all;
  }

  StridedWork work;

private:
  View bufferOf(const fb::Operand &stored) const {
    if (stored.parameter() >= 0) {
      const Matrix &values = source.parameters.get(stored.parameter(), /*isMatrix=*/false);
      requireIntact(!stored.view(), "an operand has two sources");
      return {values.data, 0, values.rows, values.type};
    }
    View own = source.view(stored.view());
    requireIntact(!own || (stored.row_steps() ? own.count >= 0 && !work.rows
                                              : work.rows && own.outputs == work.rows.outputs &&
                                                    own.share == work.rows.share && own.count < 0),
                  "an instruction's buffers do not match");
    return own;
  }

  const OperandSource &source;
};

Map integralMap(const Formula &formula, FaultFlag fault) {
  requireIntact(formula.count == 1 && formula.out.type == ScalarType::I64,
                "a formula of integers has a bad form");
  Map map{.extents = formula.extents,
          .function = formula.steps[0].function,
          .count = 3,
          .out = formula.out,
          .fault = fault};
  for (int index = 0; index < map.count; ++index)
    map.in[index] = formula.in[formula.steps[0].operands[index]];
  return map;
}

/// `in` ends with a dimension for each of the `indices`.
Gather gatherOf(Bound in, std::span<const Bound> indices, const Bound &out, FaultFlag fault) {
  requireIntact(indices.size() <= kMaxDims, "a gather has too many indices");
  Gather gather{.extents = out.extents(),
                .count = static_cast<int32_t>(indices.size()),
                .out = out.tensor(),
                .fault = fault};
  for (size_t index = indices.size(); index-- > 0;) {
    auto [size, stride] = in.popLast();
    requireIntact(indices[index].isOver(out), "a gather's operands do not match");
    gather.indices[index] = {indices[index].tensor(), size, stride};
  }
  requireIntact(in.isOver(out), "a gather's operands do not match");
  gather.in = in.tensor();
  return gather;
}

/// The indices have the result's last dimension, and the input has another.
Gather takeOf(Bound in, Bound indices, Bound out, FaultFlag fault) {
  requireIntact(in.dims.size() > 1 && in.dims.size() == out.dims.size() && indices.isOver(out),
                "a gather's operands do not match");
  in.dims.insert(in.dims.end() - 1, {out.dims.back().size, 0});
  // Places run fastest along the last dimension, so that should be one that is copied as it is.
  if (size_t last = out.dims.size() - 1; last > 1 && out.dims[last - 1].stride == 1)
    for (Bound *each : {&in, &indices, &out})
      std::swap(each->dims[last - 1], each->dims[last]);
  return gatherOf(in, {&indices, 1}, out, fault);
}

TensorKernel alongOf(fb::AlongKind kind, Bound first, Bound second, Bound out, FaultFlag fault) {
  using enum fb::AlongKind;
  auto [length, inStep] = first.popLast();
  auto [secondLength, secondStep] = second.popLast();
  auto [outLength, outStep] = out.popLast();
  requireIntact(first.isOver(out) && second.isOver(out) && secondLength == length &&
                    (kind == TopK ? out.first.type == ScalarType::I64 && outLength <= length &&
                                        length <= INT32_MAX
                     : kind == Cumsum || kind == Softmax ? outLength == length
                                                         : kind == Scatter || outLength == 1),
                "an op along a dimension has the wrong operands");
  Extents places = out.extents();
  if (kind == TopK)
    return runtime::TopK{places, length, outLength, inStep, outStep, first.tensor(), out.tensor()};
  if (kind == Scatter)
    return runtime::Scatter{places,  length,         outLength,       inStep,       secondStep,
                            outStep, first.tensor(), second.tensor(), out.tensor(), fault};
  if (kind == Dot)
    return runtime::Dot{places,         length,          inStep,      secondStep,
                        first.tensor(), second.tensor(), out.tensor()};
  return Scan{places,      static_cast<Scan::Kind>(kind), length, inStep, outStep, first.tensor(),
              out.tensor()};
}

} // namespace

void StridedWork::launch(Device &device, const StepView &step) {
  Extents &places = std::visit([](auto &any) -> Extents & { return any.extents; }, kernel);
  places.sizes[0] = rows ? rows.rows(step) : 1;
  if (ids)
    std::get<Map>(kernel).in[0].data =
        reinterpret_cast<std::byte *>(const_cast<int32_t *>(step.*ids));
  if (std::count(places.sizes, places.sizes + places.dims, 0) == 0)
    device.launch(kernel);
}

StridedWork bindStrided(const fb::Formula &stored, const OperandSource &source) {
  OperandBinder operands(source);
  Bound out = operands.bindResult(*stored.out());
  Formula formula{.extents = out.extents(), .out = out.tensor()};
  requireIntact(stored.inputs()->size() <= kMaxFormulaInputs && stored.steps()->size() > 0 &&
                    stored.steps()->size() <= kMaxFormulaSteps,
                "a formula is too long");
  for (const Bound &input : operands.bind(*stored.inputs())) {
    requireIntact(input.isOver(out), "a formula's operands do not match");
    formula.in[formula.inputs++] = input.tensor();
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
  map.count = work.ids || map.function == MapFunction::Convert ? 1 : map.count;
  if (map.function == MapFunction::FloorDiv || map.function == MapFunction::Rem)
    work.fault = source.name + ": an integer is divided by 0";
  return work;
}

StridedWork bindStrided(const fb::Along &stored, const OperandSource &source) {
  using enum fb::AlongKind;
  fb::AlongKind kind = stored.kind();
  OperandBinder operands(source);
  Bound out = operands.bindResult(*stored.out());
  std::vector<Bound> in = operands.bind(*stored.inputs());
  StridedWork &work = operands.work;
  requireIntact(kind <= MAX && !work.ids &&
                    (kind == Gather ? !in.empty() : in.size() == 1U + (kind >= Scatter)),
                "an op along a dimension has the wrong operands");
  work.kernel = kind == Gather ? gatherOf(in.front(), std::span(in).subspan(1), out, source.fault)
                : kind == Take ? takeOf(in.front(), in.back(), out, source.fault)
                               : alongOf(kind, in.front(), in.back(), out, source.fault);
  if (kind == Scatter || kind == Take || kind == Gather)
    work.fault = source.name + ": an index is outside its tensor";
  return work;
}

StridedWork bindStrided(const fb::DenseAttention &stored, const OperandSource &source) {
  OperandBinder operands(source);
  Bound out = operands.bindResult(*stored.out());
  std::vector<Bound> in = operands.bind(*stored.inputs());
  requireIntact(in.size() == 5 && !operands.work.rows && out.dims.size() > 3 &&
                    isFloat(out.first.type),
                "an attention has the wrong operands");
  Bound &query = in[0], &key = in[1], &value = in[2], &mask = in[3], &bias = in[4];
  Dim size = query.popLast(), width = out.popLast(), scores = mask.popLast(),
      terms = bias.popLast();
  Dim heads = out.dims.end()[-2], queries = out.dims.back();
  if (width.size == 0 || out.extents().count() == 0)
    return {DenseAttention{.extents = {2, {1, 0}}}};
  // Each gives its heads, keys and features, and is then seen from the result's places.
  auto takeApart = [&](Bound &operand, int64_t features) {
    Dim last = operand.popLast(), keys = operand.popLast(), own = operand.popLast();
    operand.dims.insert(operand.dims.end(), {{heads.size, 0}, {queries.size, 0}});
    requireIntact(last.size == features && (last.stride == 1 || features < 2) &&
                      keys.size == scores.size && operand.first.data &&
                      operand.first.type == out.first.type && operand.isOver(out) &&
                      (heads.size - 1 + stored.head_offset()) / stored.group_size() < own.size,
                  "an attention's keys do not match its queries");
    return std::pair(own.stride, keys.stride);
  };
  requireIntact(query.isOver(out) && mask.isOver(out) && bias.isOver(out) &&
                    terms.size == scores.size && !isFloat(mask.first.type) &&
                    isFloat(bias.first.type) && query.first.data &&
                    query.first.type == out.first.type && (size.stride == 1 || size.size < 2) &&
                    (width.stride == 1 || width.size < 2) && stored.group_size() > 0 &&
                    stored.head_offset() >= 0 && stored.head_offset() <= INT32_MAX,
                "an attention has the wrong operands");
  auto [keyHeadStep, keyStep] = takeApart(key, size.size);
  auto [valueHeadStep, valueStep] = takeApart(value, width.size);
  return {DenseAttention{out.extents(),      scores.size,           size.size,
                         width.size,         stored.group_size(),   stored.head_offset(),
                         keyHeadStep,        valueHeadStep,         keyStep,
                         valueStep,          scores.stride,         terms.stride,
                         stored.scale(),     stored.masked_score(), stored.causal(),
                         query.tensor(),     key.tensor(),          value.tensor(),
                         mask.tensor(),      bias.tensor(),         out.tensor(),
                         stored.may_round(), stored.soft_cap()}};
}

StridedWork bindStrided(const fb::Check &stored, const OperandSource &source) {
  Bound in = OperandBinder(source).bind(*stored.in());
  return {.kernel = Check{in.extents(), stored.least(), stored.most(), in.tensor(), source.fault},
          .fault = stored.message()->size() > 0 ? stored.message()->str() : source.name + " failed",
          .faultSuffix = flatbuffers::GetString(stored.suffix())};
}

} // namespace kerf::runtime
