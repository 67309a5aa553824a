#include "core/Binding.h"

#include "format/Bundle.h"
#include "format/Numbers.h"
#include "format/Program_generated.h"
#include "trace/Summary.h"

#include <array>
#include <map>

namespace kerf::runtime {
namespace {

/// Far above any real size, and low enough that a product of two cannot overflow.
constexpr int64_t kMaxExtent = INT32_MAX;

void require(bool holds, const char *what) {
  if (!holds)
    fail(ErrorCode::InvalidFile, "the bundle is damaged: ", what);
}

bool isExtent(int64_t value) { return value >= 0 && value <= kMaxExtent; }

DType typeOf(fb::ElementType type) {
  require(type <= fb::ElementType::MAX, "unknown element type");
  return static_cast<DType>(type);
}

/// The arenas' bytes for each row: for tokens, then for outputs.
std::array<int64_t, 2> arenaSizes(const fb::Program &program, bool traced) {
  std::array sizes = traced
                         ? std::array{program.traced_token_arena(), program.traced_output_arena()}
                         : std::array{program.token_arena(), program.output_arena()};
  require(isExtent(sizes[0]) && isExtent(sizes[1]), "an arena has a bad size");
  return sizes;
}

class Binder {
public:
  Binder(const fb::Program &program, const StepLimits &limits, const Team &team,
         const WeightSource &weights, Device &device, bool traced)
      : device(device), team(team), weights(weights), rowBytes(arenaSizes(program, traced)),
        capacity{limits.rows, limits.outputs} {
    for (size_t kind : {0, 1})
      arenas[kind] = device.allocate(rowBytes[kind] * capacity[kind]);
    for (const fb::Parameter *parameter : *program.parameters())
      parameters.emplace_back(weights.load(*parameter, device), parameter->is_matrix());
  }

  Instruction bind(const fb::Instruction &stored) {
    Instruction instruction{stored.name() ? stored.name()->str() : "", false, Kernel()};
    if (const fb::Probe *probe = stored.operation_as_Probe()) {
      require(stored.traced(), "a probe is not marked as traced");
      Probe bound = bind(*probe);
      return {instruction.name, bound.buffer.outputs, bound};
    }
    auto attempt = [&]<typename Table>(const Table *table) {
      if (!table)
        return false;
      instruction.outputs = table->out()->rows() == fb::Rows::Outputs;
      instruction.work = bind(*table);
      return true;
    };
    require(attempt(stored.operation_as_Embed()) || attempt(stored.operation_as_Linear()) ||
                attempt(stored.operation_as_Norm()) || attempt(stored.operation_as_Elementwise()) ||
                attempt(stored.operation_as_Rotary()) || attempt(stored.operation_as_Attention()) ||
                attempt(stored.operation_as_Copy()) || attempt(stored.operation_as_AllReduce()) ||
                attempt(stored.operation_as_AllGather()) ||
                attempt(stored.operation_as_ReduceScatter()) ||
                attempt(stored.operation_as_SumSquares()) || attempt(stored.operation_as_Route()) ||
                attempt(stored.operation_as_Experts()),
            "unknown instruction");
    return instruction;
  }

  View view(const fb::View *stored) const {
    if (!stored)
      return {};
    bool outputs = stored->rows() == fb::Rows::Outputs;
    DType type = typeOf(stored->type());
    require(isExtent(stored->offset()) && isExtent(stored->stride()) &&
                isExtent(stored->column()) && isExtent(stored->width()) &&
                stored->column() + stored->width() <= stored->stride() &&
                stored->offset() % kRowAlignment == 0 &&
                stored->stride() == strideFor(stored->stride(), type) &&
                stored->offset() + stored->stride() * sizeOf(type) <= rowBytes[outputs],
            "a buffer lies outside its arena");
    return {arenas[outputs] + stored->offset() * capacity[outputs] +
                stored->column() * sizeOf(type),
            stored->stride(), stored->width(), type, outputs};
  }

private:
  /// A view that has the rows and type of `out`, and `width` columns.
  View like(const fb::View *stored, const View &out, std::optional<int64_t> width = {}) const {
    View bound = view(stored);
    require(!stored || (bound.outputs == out.outputs && bound.type == out.type &&
                        bound.width == width.value_or(out.width)),
            "an instruction's buffers do not match");
    return bound;
  }

  /// A view that is a whole buffer, so that its padding belongs to it.
  View whole(const fb::View *stored) const {
    View bound = view(stored);
    require(stored->column() == 0 && bound.stride == strideFor(bound.width, bound.type),
            "an instruction needs a whole buffer");
    return bound;
  }

  const Matrix &parameter(int index, bool isMatrix) const {
    require(index >= 0 && index < std::ssize(parameters) && parameters[index].second == isMatrix,
            "a parameter is missing");
    return parameters[index].first;
  }

  const std::byte *vector(int index, int64_t size, DType type) const {
    if (index < 0)
      return nullptr;
    const Matrix &values = parameter(index, false);
    require(values.rows == size && values.type == type, "a vector does not match its buffer");
    return values.data;
  }

  static int64_t divisor(int64_t size, const View &view) {
    require(size > 0 && view.width % size == 0, "a size does not divide its buffer");
    return size;
  }

  Rotation rotation(const fb::Rotation *stored, int64_t headSize) {
    if (!stored)
      return {};
    std::vector<float> frequencies(stored->frequencies()->begin(), stored->frequencies()->end());
    int64_t pairs = std::ssize(frequencies);
    const auto *more = stored->long_frequencies();
    require(2 * pairs <= headSize && (!more || more->size() == pairs),
            "a rotation is wider than its heads");
    std::byte *&copy = rotations[stored];
    if (!copy) {
      if (more)
        frequencies.insert(frequencies.end(), more->begin(), more->end());
      int64_t bytes = std::ssize(frequencies) * sizeOf(DType::F32);
      copy = device.allocate(bytes);
      device.upload(copy, frequencies.data(), bytes);
    }
    return {reinterpret_cast<float *>(copy), static_cast<int32_t>(pairs), stored->scale(),
            more ? stored->long_after() : INT32_MAX};
  }

  /// One column of f32, with the rows of `other`.
  View statistic(const fb::View *stored, View other) const {
    other.type = DType::F32;
    return like(stored, other, 1);
  }

  Kernel bind(const fb::Embed &op) const {
    Embed kernel{parameter(op.table(), true), op.ids() == fb::Ids::Positions, op.first_row(),
                 view(op.out())};
    require(kernel.table.columns == kernel.out.width && !kernel.out.outputs &&
                isExtent(kernel.firstRow) && kernel.table.count == 1 && !kernel.table.isQuantized(),
            "a table does not match its buffer");
    return kernel;
  }

  Kernel bind(const fb::Linear &op) const {
    View in = view(op.in()), out = whole(op.out());
    const Matrix &weight = parameter(op.weight(), true);
    require(in.outputs == out.outputs && weight.columns == in.width && weight.rows == out.width &&
                weight.count == 1,
            "a matrix does not match its buffers");
    return Linear{in, weight, vector(op.bias(), out.width, out.type), out};
  }

  Kernel bind(const fb::Norm &op) const {
    View out = view(op.out());
    require(!op.residual() == !op.sum(), "a residual has no sum");
    require(!op.squares() || (op.size() == out.width && !op.centered()),
            "a norm does not match its squares");
    return Norm{like(op.in(), out),
                like(op.residual(), out),
                like(op.sum(), out),
                vector(op.weight(), op.size(), out.type),
                vector(op.bias(), op.size(), out.type),
                divisor(op.size(), out),
                op.epsilon(),
                op.centered(),
                out,
                op.plus_one(),
                statistic(op.squares(), out),
                op.squares_size()};
  }

  Kernel bind(const fb::SumSquares &op) const {
    View in = view(op.in());
    return SumSquares{in, statistic(op.out(), in)};
  }

  Kernel bind(const fb::Route &op) const {
    View out = view(op.out());
    require(op.top_k() > 0 && op.top_k() <= out.width, "a route has too few experts");
    return Route{like(op.in(), out), op.top_k(), op.normalize(), out};
  }

  Kernel bind(const fb::Experts &op) const {
    View out = view(op.out());
    const Matrix &weight = parameter(op.weight(), true);
    require(op.slots() >= 0 && op.slots() <= weight.count &&
                out.width == weight.rows * (op.combines() ? 1 : op.slots()),
            "a stack does not match its buffers");
    return Experts{like(op.in(), out, weight.columns * (op.combines() ? op.slots() : 1)),
                   like(op.gates(), out, weight.count),
                   weight,
                   op.slots(),
                   op.combines(),
                   out};
  }

  Kernel bind(const fb::Elementwise &op) const {
    View out = view(op.out()), other = like(op.other(), out);
    if (op.other_vector() >= 0) {
      const Matrix &values = parameter(op.other_vector(), false);
      vector(op.other_vector(), divisor(values.rows, out), out.type);
      other = {values.data, 0, values.rows, out.type, out.outputs};
    }
    require(op.activation() <= fb::Activation::MAX && op.combine() <= fb::Combine::MAX &&
                !other == (op.combine() == fb::Combine::None),
            "unknown elementwise operation");
    return Elementwise{like(op.in(), out),
                       op.scale(),
                       static_cast<Function>(op.activation()),
                       static_cast<Combine>(op.combine()),
                       other,
                       out};
  }

  Kernel bind(const fb::Rotary &op) {
    View out = view(op.out());
    require(!out.outputs, "a rotation needs all tokens");
    return Rotary{like(op.in(), out), divisor(op.head_size(), out),
                  rotation(op.rotation(), op.head_size()), out};
  }

  Kernel bind(const fb::Attention &op) {
    View out = view(op.out()), key = like(op.key(), out, op.key()->width());
    int64_t size = divisor(divisor(op.head_size(), out), key);
    require(!out.outputs && isExtent(op.window()) && isExtent(op.head_offset()) &&
                isExtent(op.group_size()) &&
                out.width / size + op.head_offset() <= key.width / size * op.group_size(),
            "query heads do not match their key/value heads");
    return Attention{like(op.query(), out),
                     key,
                     like(op.value(), key),
                     size,
                     op.group_size(),
                     op.head_offset(),
                     op.window(),
                     op.scale(),
                     rotation(op.rotation(), size),
                     nullptr,
                     typeOf(op.cache_type()),
                     out,
                     op.soft_cap()};
  }

  Kernel bind(const fb::Copy &op) const {
    View out = view(op.out()), rows = out;
    rows.outputs &= op.in()->rows() == fb::Rows::Outputs;
    return Copy{like(op.in(), rows), out};
  }

  Collective bind(const fb::AllReduce &op) const {
    View out = whole(op.out());
    like(op.in(), out);
    return {Collective::Kind::AllReduce, whole(op.in()), out, {}, {}};
  }

  template <typename Table>
  Collective counted(Collective::Kind kind, const Table &op, const View &all,
                     const View &part) const {
    std::vector<int64_t> columns(op.counts()->begin(), op.counts()->end());
    int64_t total = 0, padded = 0;
    for (int64_t count : columns) {
      require(isExtent(count), "a collective has a bad count");
      total += count;
      padded += strideFor(count, all.type);
    }
    require(std::ssize(columns) == team.size && total == all.width &&
                columns[team.rank] == part.width,
            "a collective's counts do not match its buffers");
    View staging = like(op.staging(), all, padded);
    whole(op.staging());
    like(op.in(), view(op.out()), op.in()->width());
    bool gathers = kind == Collective::Kind::AllGather;
    return {kind, gathers ? part : all, gathers ? all : part, std::move(columns), staging};
  }

  Collective bind(const fb::AllGather &op) const {
    return counted(Collective::Kind::AllGather, op, view(op.out()), whole(op.in()));
  }

  Collective bind(const fb::ReduceScatter &op) const {
    return counted(Collective::Kind::ReduceScatter, op, view(op.in()), whole(op.out()));
  }

  Probe bind(const fb::Probe &op) const {
    const fb::Parameter *weight = op.weight();
    View buffer = view(op.buffer());
    int64_t elements = op.buffer() ? buffer.width : 1;
    if (weight) {
      int64_t bytes = 0;
      addBytesOf(*weight, bytes);
      weights.check(*weight);
      elements = weight->rows() * weight->columns() * std::abs(weight->matrices());
    }
    require(op.role() <= fb::Role::MAX && countHeld(*op.part(), !weight) == elements,
            "a probe does not match its tensor");
    if (weight && elements > 0) {
      size_t rowDims = rowDimsOf(*weight);
      require(!weight->is_matrix() ||
                  (op.part()->dimensions()->size() == rowDims + 1 &&
                   Summary(*op.part(), 0, rowDims).width() == weight->columns()),
              "a probe does not match its weight");
    }
    return {&op, buffer};
  }

  Device &device;
  const Team &team;
  const WeightSource &weights;
  // For tokens, then for outputs.
  std::array<int64_t, 2> rowBytes, capacity;
  std::array<std::byte *, 2> arenas{};
  std::vector<std::pair<Matrix, bool>> parameters;
  std::map<const fb::Rotation *, std::byte *> rotations;
};

} // namespace

int64_t strideFor(int64_t width, DType type) {
  return roundUp(width, kRowAlignment / sizeOf(type));
}

int64_t memoryNeeded(const fb::Program &program, const StepLimits &limits, bool traced) {
  auto [perToken, perOutput] = arenaSizes(program, traced);
  int64_t bytes = perToken * limits.rows + perOutput * limits.outputs;
  for (const fb::Parameter *parameter : *program.parameters())
    addBytesOf(*parameter, bytes);
  return bytes;
}

BoundProgram bindProgram(const fb::Program &program, const StepLimits &limits, const Team &team,
                         const WeightSource &weights, Device &device, bool traced) {
  Binder binder(program, limits, team, weights, device, traced);
  BoundProgram bound{{}, binder.view(program.logits())};
  require(bound.logits.outputs, "the logits are not those of the outputs");
  for (const fb::Instruction *instruction : *program.instructions())
    if (traced || !instruction->traced())
      bound.instructions.push_back(binder.bind(*instruction));
  return bound;
}

} // namespace kerf::runtime
