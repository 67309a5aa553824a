// The ops that compute. Where a language model's kernel fits, they take that.
#include "graph/Call.h"
#include "hal/Portable.h"

#include <numeric>

namespace kerf::runtime {
namespace {

using namespace std::string_view_literals;

constexpr std::array kMapFunctions{
    "convert"sv, "neg"sv,       "abs"sv, "floor"sv, "exp"sv, "expm1"sv, "log"sv, "log1p"sv,
    "sqrt"sv,    "rsqrt"sv,     "sin"sv, "cos"sv,   "erf"sv, "add"sv,   "sub"sv, "mul"sv,
    "div"sv,     "floor_div"sv, "rem"sv, "pow"sv,   "min"sv, "max"sv,   "eq"sv,  "ne"sv,
    "lt"sv,      "le"sv,        "and"sv, "or"sv,    "xor"sv, "select"sv};
constexpr std::array kActivations{"identity"sv, "silu"sv, "gelu"sv,   "gelu_tanh"sv,
                                  "relu"sv,     "tanh"sv, "sigmoid"sv};
constexpr std::array kScans{"sum"sv, "mean"sv, "max"sv, "min"sv, "cumsum"sv, "softmax"sv};
static_assert(kMapFunctions.size() == static_cast<size_t>(MapFunction::Select) + 1);

void expectEqual(int64_t first, int64_t second) {
  if (first != second)
    fail(ErrorCode::InvalidArgument, "its operands have sizes ", first, " and ", second,
         " where they need the same");
}

/// An input as the padded rows of the result's type.
Tensor rowsIn(const Call &call, size_t index) {
  expectIntact(call.input(index).type == call.space.held(call.node.type) ||
               !call.input(index).data);
  if (call.input(index).data)
    return call.space.padded(call.input(index));
  Tensor filled = call.create(call.input(index).shape);
  call.space.copy(call.input(index), filled);
  return filled;
}

/// An input that may be absent, as a vector of `size`.
Tensor vectorIn(const Call &call, size_t index, int64_t size) {
  expectIntact(index >= call.inputs.size() || call.input(index).shape == Shape{size});
  return index < call.inputs.size() ? rowsIn(call, index) : Tensor();
}

Tensor launchOnRows(const Call &call, const Kernel &kernel, const Tensor &out) {
  if (rowsOf(out) > INT32_MAX)
    fail(ErrorCode::InvalidArgument, "it takes at most ", INT32_MAX, " rows, not ", rowsOf(out));
  call.space.device.prepare(kernel, {.rows = rowsOf(out)});
  if (out.count() > 0)
    call.space.device.launch(kernel, {{.rows = static_cast<int32_t>(rowsOf(out))}});
  return out;
}

/// Sizes are worked out on the host, so that no op has to wait for the device to learn its shape.
std::optional<Tensor> mapOnHost(const Call &call, MapFunction function) {
  auto isKnown = [](const Tensor &in) { return !in.data && in.shape.empty() && !isFloat(in.type); };
  if (isFloat(call.node.type) || call.inputs.size() > 3 ||
      !std::ranges::all_of(call.inputs, isKnown))
    return std::nullopt;
  std::array<int64_t, 3> operands{};
  std::ranges::transform(call.inputs, operands.begin(), &Tensor::integer);
  int64_t isBad = 0, result = portable::apply(function, operands.data(), {&isBad, 1});
  if (isBad)
    return std::nullopt;
  return Tensor::ofInteger(call.node.type == ScalarType::Bool ? result != 0 : result);
}

/// Text: the function. Integers: for each input, a bit for each dynamic dimension, from the last.
/// It also stands for kerf.add and kerf.mul.
Tensor map(const Call &call) {
  auto function = call.named<MapFunction>(kMapFunctions);
  if (std::optional<Tensor> known = mapOnHost(call, function))
    return *known;
  Shape shape;
  for (const Tensor &input : call.inputs)
    shape = commonShape(shape, input.shape);
  // A dynamic size of 1 is not repeated: a rank that leaves this addition out would not notice.
  for (size_t index = 0; index < call.inputs.size(); ++index)
    for (int64_t back = 1; back <= std::min<int64_t>(call.input(index).dims(), kMaxDims); ++back)
      if (call.integer(index) >> (back - 1) & 1)
        expectEqual(call.input(index).size(-back), shape.end()[-back]);
  ScalarType type = call.space.held(call.node.type);
  if (function == MapFunction::Convert && call.input(0).type == type &&
      call.node.type != ScalarType::Bool)
    return call.input(0);
  Tensor out = call.create(shape);
  auto isLikeResult = [&](const Tensor &in) {
    return in.data && in.type == type && in.shape == shape;
  };
  if ((function == MapFunction::Add || function == MapFunction::Mul) && isFloat(type) &&
      std::ranges::all_of(call.inputs, isLikeResult)) {
    Tensor left = rowsIn(call, 0), right = rowsIn(call, 1);
    Combine combine = function == MapFunction::Add ? Combine::Add : Combine::Mul;
    return launchOnRows(
        call, Elementwise{viewOf(left), 1, Function::Identity, combine, viewOf(right), viewOf(out)},
        out);
  }
  call.space.map(function, call.inputs, out, call.node.type == ScalarType::Bool, call.fault);
  return out;
}

/// Text: the function. Reals: a factor before it. It also stands for kerf.scale.
Tensor activation(const Call &call) {
  Tensor in = rowsIn(call, 0), out = call.create(in.shape);
  return launchOnRows(call,
                      Elementwise{viewOf(in),
                                  call.real(0),
                                  call.named<Function>(kActivations),
                                  Combine::None,
                                  {},
                                  viewOf(out)},
                      out);
}

/// Integers: whether it is a layer norm, and perhaps whether it adds 1 to its weight. Reals:
/// epsilon.
Tensor norm(const Call &call) {
  Tensor in = rowsIn(call, 0), out = call.create(in.shape);
  Tensor weight = vectorIn(call, 1, in.width()), bias = vectorIn(call, 2, in.width());
  return launchOnRows(call,
                      Norm{.in = viewOf(in),
                           .weight = weight.data,
                           .bias = bias.data,
                           .size = in.width(),
                           .epsilon = call.real(0),
                           .centered = call.integer(0) != 0,
                           .out = viewOf(out),
                           .plusOne = call.integer(1) != 0},
                      out);
}

Shape withWidth(Shape shape, int64_t width) {
  expectIntact(!shape.empty());
  shape.back() = width;
  return shape;
}

Tensor sumSquares(const Call &call) {
  expectIntact(call.node.type == ScalarType::F32 && isFloat(call.input(0).type) &&
               call.input(0).data);
  Tensor in = call.space.padded(call.input(0)), out = call.create(withWidth(in.shape, 1));
  return launchOnRows(call, SumSquares{viewOf(in), viewOf(out)}, out);
}

/// Integers: the number of squares, and whether it adds 1 to its weight. Reals: epsilon.
Tensor rmsScale(const Call &call) {
  Tensor in = rowsIn(call, 0), out = call.create(in.shape);
  expectIntact(call.input(1).type == ScalarType::F32 && call.input(1).data &&
               call.input(1).shape == withWidth(in.shape, 1));
  Tensor squares = call.space.padded(call.input(1));
  Tensor weight = vectorIn(call, 2, in.width()), bias = vectorIn(call, 3, in.width());
  return launchOnRows(call,
                      Norm{.in = viewOf(in),
                           .weight = weight.data,
                           .bias = bias.data,
                           .size = in.width(),
                           .epsilon = call.real(0),
                           .out = viewOf(out),
                           .plusOne = call.integer(1) != 0,
                           .squares = viewOf(squares),
                           .squaresSize = call.integer(0)},
                      out);
}

/// Integers: how many experts it takes, and whether it normalises.
Tensor route(const Call &call) {
  Tensor in = rowsIn(call, 0), out = call.create(in.shape);
  expectIntact(call.integer(0) > 0 && call.integer(0) <= in.width());
  return launchOnRows(call, Route{viewOf(in), call.integer(0), call.integer(1) != 0, viewOf(out)},
                      out);
}

/// Inputs: the input and the gates; the weights is the matrix. Each expert has a slot of its own.
template <bool Combines>
Tensor experts(const Call &call) {
  expectIntact(call.node.matrix.has_value());
  const Matrix &weight = *call.node.matrix;
  Tensor in = rowsIn(call, 0), gates = rowsIn(call, 1);
  Shape wanted = gates.shape, result = gates.shape;
  (Combines ? wanted : result).push_back(0);
  expectIntact(gates.dims() > 0 && gates.width() == weight.count &&
               in.dims() == std::ssize(wanted));
  wanted.back() = weight.columns;
  for (int64_t dim = 0; dim < in.dims(); ++dim)
    expectEqual(in.size(dim), wanted[dim]);
  if (Combines)
    in = call.space.padded(
        call.space.reshape(in, withWidth(gates.shape, weight.count * weight.columns)));
  Tensor out = call.create(withWidth(gates.shape, weight.rows * (Combines ? 1 : weight.count)));
  launchOnRows(
      call, Experts{viewOf(in), viewOf(gates), weight, weight.count, Combines, viewOf(out)}, out);
  return call.space.reshape(out, withWidth(result, weight.rows));
}

Tensor multiply(const Call &call, const Tensor &left, const Tensor &right) {
  expectEqual(left.size(-1), right.size(-2));
  // Each is seen from [..., row, column], at the start of its products.
  Tensor rows = left.without(-1).withUnit(left.dims() - 1),
         columns = right.without(-2).withUnit(right.dims() - 2);
  Tensor out = call.create(commonShape(rows.shape, columns.shape));
  expectIntact(isFloat(out.type));
  if (out.count() > 0)
    call.space.device.launch(Dot{extentsOf(out.shape), left.size(-1), left.strides.back(),
                                 right.strides.end()[-2], rows.repeatedTo(out.shape).strided(),
                                 columns.repeatedTo(out.shape).strided(), out.strided()});
  return out;
}

Tensor matmul(const Call &call) { return multiply(call, call.input(0), call.input(1)); }

/// Inputs: the input, the weight unless it is the matrix, and perhaps a bias. Integers: whether
/// such a weight is transposed.
Tensor linear(const Call &call) {
  if (!call.node.matrix) {
    const Tensor &in = call.input(0), &weight = call.input(1);
    Tensor product =
        multiply(call, in.withUnit(0), call.integer(0) ? weight : weight.transposed({1, 0}))
            .without(0);
    if (call.inputs.size() < 3)
      return product;
    Tensor sum = call.create(product.shape);
    call.space.map(MapFunction::Add, {product, call.input(2)}, sum);
    return sum;
  }
  const Matrix &weight = *call.node.matrix;
  Tensor in = rowsIn(call, 0), bias = vectorIn(call, 1, weight.rows);
  expectIntact(in.size(-1) == weight.columns && weight.count == 1);
  Shape shape = in.shape;
  shape.back() = weight.rows;
  Tensor out = call.create(shape);
  return launchOnRows(call, Linear{viewOf(in), weight, bias.data, viewOf(out)}, out);
}

/// Text: a reduction, "cumsum" or "softmax". Integers: dim.
Tensor scan(const Call &call) {
  const Tensor &in = call.input(0);
  auto kind = call.named<Scan::Kind>(kScans);
  size_t dim = in.index(call.integer(0));
  Shape starts = in.shape;
  starts[dim] = 1;
  Tensor out = call.create(kind >= Scan::Kind::Cumsum ? in.shape : starts);
  expectIntact(isFloat(in.type) == isFloat(out.type));
  if (in.shape[dim] == 0 && (kind == Scan::Kind::Max || kind == Scan::Kind::Min))
    fail(ErrorCode::InvalidArgument, "there is no ", call.node.text, " of no elements");
  if (out.count() > 0)
    call.space.device.launch(Scan{extentsOf(starts), kind, in.shape[dim], in.strides[dim],
                                  out.strides[dim], in.strided(), out.strided()});
  return out;
}

/// Writes the two halves of `out`, each `half` wide, from those of the others.
void turn(const Call &call, const Tensor &in, const std::array<Tensor, 2> &cos,
          const std::array<Tensor, 2> &sin, const Tensor &out) {
  int64_t half = cos[0].size(-1);
  Tensor a = in.narrowed(-1, 0, half), b = in.narrowed(-1, half, 2 * half);
  call.space.map(MapFunction::SubProducts, {a, cos[0], b, sin[0]}, out.narrowed(-1, 0, half));
  call.space.map(MapFunction::AddProducts, {b, cos[1], a, sin[1]},
                 out.narrowed(-1, half, 2 * half));
}

Tensor rotate(const Call &call) {
  Tensor out = call.create(call.input(0).shape);
  int64_t half = out.size(-1) / 2;
  expectIntact(isFloat(out.type) && out.size(-1) == 2 * half);
  auto halves = [&](const Tensor &both) {
    return std::array{both.narrowed(-1, 0, half), both.narrowed(-1, half, 2 * half)};
  };
  turn(call, call.input(0), halves(call.input(1)), halves(call.input(2)), out);
  return out;
}

/// Reals: the scale, then the frequencies.
Tensor rotary(const Call &call) {
  const Tensor &in = call.input(0), &positions = call.input(1);
  Tensor scale = Tensor::ofReal(call.real(0)), out = call.create(in.shape);
  auto bytes = std::as_bytes(std::span(call.node.reals).subspan(1));
  Tensor frequencies = call.space.upload(
      {ScalarType::F32, {std::ssize(call.node.reals) - 1}, {bytes.begin(), bytes.end()}});
  auto apply = [&](MapFunction function, const std::vector<Tensor> &operands) {
    Tensor result = call.space.create(ScalarType::F32,
                                      commonShape(operands.front().shape, operands.back().shape));
    call.space.map(function, operands, result);
    return result;
  };
  Tensor angles =
      apply(MapFunction::Mul,
            {positions.withUnit(positions.dims()).withUnit(positions.dims()), frequencies});
  Tensor cos = apply(MapFunction::Mul, {apply(MapFunction::Cos, {angles}), scale});
  Tensor sin = apply(MapFunction::Mul, {apply(MapFunction::Sin, {angles}), scale});
  call.space.copy(in, out);
  turn(call, in, {cos, cos}, {sin, sin}, out);
  return out;
}

Tensor attend(const Call &call, const std::array<Tensor, 3> &operands, const Tensor &anyMask,
              bool isCausal, float maskedScore, float softCap = 0) {
  Tensor query = call.space.withAdjacentColumns(operands[0]),
         key = call.space.withAdjacentColumns(operands[1]),
         value = call.space.withAdjacentColumns(operands[2]);
  int64_t heads = query.size(-3), groupSize = call.integer(0), offset = call.integer(1);
  Shape places = query.without(-1).shape, scores = places, shape = places;
  scores.push_back(key.size(-2));
  shape.push_back(value.size(-1));
  Tensor out = call.create(shape), mask = anyMask.repeatedTo(scores);
  if (out.count() == 0)
    return out;
  expectIntact(isFloat(out.type) && query.type == out.type && key.type == out.type &&
               value.type == out.type && query.size(-1) == key.size(-1) &&
               key.size(-3) == value.size(-3) && groupSize > 0 && offset >= 0 &&
               offset <= INT32_MAX && (heads - 1 + offset) / groupSize < key.size(-3));
  expectEqual(key.size(-2), value.size(-2));
  auto fromPlaces = [&](const Tensor &tensor) {
    Tensor batch = tensor.without(-1).without(-1).without(-1);
    return batch.withUnit(batch.dims()).withUnit(batch.dims()).repeatedTo(places).strided();
  };
  call.space.device.launch(DenseAttention{extentsOf(places),
                                          key.size(-2),
                                          key.size(-1),
                                          value.size(-1),
                                          groupSize,
                                          offset,
                                          key.strides.end()[-3],
                                          value.strides.end()[-3],
                                          key.strides.end()[-2],
                                          value.strides.end()[-2],
                                          mask.strides.back(),
                                          call.real(0),
                                          maskedScore,
                                          isCausal,
                                          query.strided(),
                                          fromPlaces(key),
                                          fromPlaces(value),
                                          mask.strided(),
                                          out.strided(),
                                          softCap});
  return out;
}

/// Integers: the group size, the head offset, and whether it is causal. Reals: the scale, and the
/// masked score.
Tensor sdpa(const Call &call) {
  return attend(call, {call.input(0), call.input(1), call.input(2)},
                call.inputs.size() > 3 ? call.input(3) : Tensor::ofReal(0), call.integer(2) != 0,
                call.real(1));
}

/// Integers: as for sdpa, but the third is the window, or 0. Reals: the scale, and perhaps a soft
/// cap.
Tensor attention(const Call &call) {
  const Tensor &positions = call.input(3);
  Shape order(call.input(0).dims());
  expectIntact(order.size() >= 3);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.end()[-3], order.end()[-2]);

  // A token sees as many earlier ones as its position says, and the window allows.
  Tensor tokens = call.space.createDense(ScalarType::I64, {positions.size(-1)});
  call.space.device.launch(Scan{{},
                                Scan::Kind::Cumsum,
                                tokens.count(),
                                0,
                                1,
                                Tensor::ofInteger(1).strided(),
                                tokens.strided()});
  Tensor back = call.space.create(ScalarType::I64, {tokens.count(), tokens.count()});
  call.space.map(MapFunction::Sub, {tokens.withUnit(1), tokens}, back);
  Tensor reach = call.space.create(ScalarType::I64, positions.shape);
  call.space.map(
      MapFunction::Min,
      {positions, Tensor::ofInteger(call.integer(2) > 0 ? call.integer(2) - 1 : INT64_MAX)}, reach);
  reach = reach.withUnit(reach.dims() - 1).withUnit(reach.dims() + 1);
  Tensor mask = call.space.create(ScalarType::Bool, commonShape(back.shape, reach.shape));
  call.space.map(MapFunction::Le, {back, reach}, mask);
  return attend(call,
                {call.input(0).transposed(order), call.input(1).transposed(order),
                 call.input(2).transposed(order)},
                mask, true, -INFINITY, call.real(1))
      .transposed(order);
}

} // namespace

Operations arithmeticOperations() {
  return {{"activation", activation},
          {"attention", attention},
          {"combine", experts<true>},
          {"dispatch", experts<false>},
          {"linear", linear},
          {"map", map},
          {"matmul", matmul},
          {"norm", norm},
          {"rms_scale", rmsScale},
          {"rotary", rotary},
          {"rotate", rotate},
          {"route", route},
          {"scan", scan},
          {"sdpa", sdpa},
          {"sum_squares", sumSquares}};
}

} // namespace kerf::runtime
