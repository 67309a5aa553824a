#include "exec/Binding.h"

#include "exec/StateBinding.h"
#include "format/Bundle.h"
#include "format/Program_generated.h"
#include "hal/State.h"
#include "support/Numbers.h"
#include "trace/Summary.h"

#include <array>
#include <set>

namespace kerf::runtime {
namespace {

/// The parameter that it computes at load. Negative if it runs in the steps.
int parameterMadeBy(const fb::Instruction &instruction) {
  const auto *formula = instruction.operation_as_Formula();
  const auto *along = instruction.operation_as_Along();
  return formula ? formula->out()->parameter() : along ? along->out()->parameter() : -1;
}

class Binder : Operands {
public:
  /// Without `arenas`, it takes the instructions that run at load.
  Binder(const fb::Program &program, const Surroundings &where, const Arenas *arenas,
         const Sizes &sizes)
      : Operands(where, arenas), fault(where.fault), traced(where.traced), sizes(sizes) {
    for (const fb::Instruction *instruction : *program.instructions()) {
      name = instruction->name() ? instruction->name()->str() : "";
      requireIntact(instruction->steps() <= fb::Steps::MAX, "an instruction has unknown steps");
      steps = static_cast<Steps>(instruction->steps());
      requireIntact(instruction->traced() || !instruction->operation_as_Probe(),
                    "a probe is not marked as traced");
      int made = parameterMadeBy(*instruction);
      if (made >= 0)
        computedParameters.insert(made);
      if (const auto *measure = instruction->operation_as_Measure(); measure && arenas) {
        if (!sizes.find(measure->size())) {
          bound.measures = measure->size();
          bound.outputs = {{whole(measure->in())}};
          break;
        }
      } else if ((traced || !instruction->traced()) && (made >= 0) == !arenas) {
        bindAny<fb::Embed, fb::Linear, fb::Norm, fb::Elementwise, fb::Rotary, fb::Attention,
                fb::Copy, fb::AllReduce, fb::AllGather, fb::ReduceScatter, fb::Probe,
                fb::SumSquares, fb::Route, fb::Experts, fb::AttentionMerge, fb::GatherRows,
                fb::ScatterRows, fb::Send, fb::Receive, fb::GatherWeight, fb::Await,
                fb::LocalArgmax, fb::Formula, fb::Along, fb::Convolution, fb::Recurrence,
                fb::SelectKeys, fb::DenseAttention, fb::Check>(*instruction);
      }
      ends.push_back(bound.instructions.size());
    }
    if (arenas && program.inputs())
      bindPorts(program);
    else if (arenas)
      bindLogits(program);
    bound.shares = shares;
  }

  BoundProgram bound;

private:
  void bindPorts(const fb::Program &program) {
    requireIntact(program.outputs(), "a graph has no outputs");
    for (const fb::Port *input : *program.inputs())
      bound.inputs.push_back({whole(input->buffer())});
    for (const fb::Port *output : *program.outputs()) {
      if (bound.measures)
        return;
      requireIntact(output->shape(), "an output has no shape");
      Port &port = bound.outputs.emplace_back(whole(output->buffer()));
      for (int64_t term : *output->shape())
        port.shape.push_back(sizes.ofTerm(term));
    }
  }

  void bindLogits(const fb::Program &program) {
    bound.logits = view(program.logits());
    requireIntact(mesh.isLast(rank, MeshAxis::Pp)
                      ? bound.logits.outputs && bound.logits.share == Share::Whole
                      : !bound.logits,
                  "the logits are not those of the outputs");
    bound.candidates =
        statistic(program.candidates(), bound.logits, 2 * int64_t{mesh[MeshAxis::Tp]});
  }

  template <typename... Tables>
  void bindAny(const fb::Instruction &stored) {
    auto attempt = [&](const auto *table) {
      if (table)
        add(bind(*table));
      return table != nullptr;
    };
    requireIntact((attempt(stored.operation_as<Tables>()) || ...), "unknown instruction");
  }

  void add(decltype(Instruction::work) work) {
    bound.instructions.push_back({name, std::move(work), steps, std::exchange(stateOwner, {})});
  }

  void add(StridedWork work) {
    bound.mayFault |= !work.fault.empty();
    add(std::make_unique<StridedWork>(std::move(work)));
  }

  template <OneOf<fb::Along, fb::Check, fb::DenseAttention, fb::Formula> Table>
  StridedWork bind(const Table &op) {
    return bindStrided(op, {name,
                            [this](const fb::View *stored) { return view(stored); },
                            parameters,
                            sizes,
                            device,
                            {fault, std::ssize(bound.instructions) + 1}});
  }

  /// The last instruction that stored instruction `number` was bound to, if any.
  Instruction *boundTo(int number) {
    size_t end = number >= 0 && number < std::ssize(ends) ? ends[number] : 0;
    return end ? &bound.instructions[end - 1] : nullptr;
  }

  Kernel bind(const fb::Embed &op) {
    Embed kernel{parameters.get(op.table(), true), op.ids() == fb::Ids::Positions, op.first_row(),
                 view(op.out())};
    if (op.id_buffer()) {
      View ids = whole(op.id_buffer());
      requireIntact(kernel.out.count >= 0 && ids.count * ids.stride * sizeOf(ids.type) >=
                                                 kernel.out.count * sizeOf(ScalarType::I64),
                    "a lookup has too few ids");
      kernel.ids = reinterpret_cast<const int64_t *>(ids.data);
    }
    requireIntact(kernel.table.columns == kernel.out.width && (kernel.ids || hasIds(kernel.out)) &&
                      isExtent(kernel.firstRow) && kernel.table.count == 1 &&
                      !kernel.table.isQuantized(),
                  "a table does not match its buffer");
    return kernel;
  }

  Kernel bind(const fb::Linear &op) {
    View in = view(op.in()), out = whole(op.out());
    const Matrix &weight = parameters.get(op.weight(), true);
    requireIntact(in.outputs == out.outputs && in.share == out.share && in.count == out.count &&
                      weight.columns == in.width && weight.rows == out.width && weight.count == 1,
                  "a matrix does not match its buffers");
    return Linear{in, weight, vector(op.bias(), out.width, out.type), out, op.fused() && !traced};
  }

  Kernel bind(const fb::Norm &op) {
    View out = view(op.out());
    requireIntact(!op.residual() == !op.sum(), "a residual has no sum");
    requireIntact(!op.squares() || (op.size() == out.width && !op.centered()),
                  "a norm does not match its squares");
    Norm kernel{like(op.in(), out),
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
    kernel.isWeightStored = !computedParameters.contains(op.weight());
    return kernel;
  }

  Kernel bind(const fb::SumSquares &op) {
    View in = view(op.in());
    return SumSquares{in, statistic(op.out(), in)};
  }

  Kernel bind(const fb::LocalArgmax &op) {
    View in = view(op.in());
    requireIntact(in.outputs && op.rank() >= 0 && op.rank() < mesh[MeshAxis::Tp] &&
                      isExtent(op.first_token()),
                  "a local argmax does not match the mesh");
    return LocalArgmax{in, op.first_token(), op.rank(),
                       statistic(op.out(), in, 2 * int64_t{mesh[MeshAxis::Tp]})};
  }

  Kernel bind(const fb::Route &op) {
    View out = view(op.out());
    requireIntact(op.top_k() > 0 && op.top_k() <= out.width, "a route has too few experts");
    return Route{like(op.in(), out), op.top_k(), op.normalize(), out};
  }

  Kernel bind(const fb::Experts &op) {
    View out = view(op.out());
    const Matrix &weight = parameters.get(op.weight(), true);
    requireIntact(op.slots() >= 0 && op.slots() <= weight.count &&
                      out.width == weight.rows * (op.combines() ? 1 : op.slots()),
                  "expert weights do not match their buffers");
    requireIntact(op.gates() || (op.slots() == weight.count && !op.combines()),
                  "experts have no gates");
    return Experts{
        like(op.in(), out, weight.columns * (op.combines() || !op.gates() ? op.slots() : 1)),
        like(op.gates(), out, weight.count),
        weight,
        op.slots(),
        op.combines(),
        out};
  }

  Kernel bind(const fb::Elementwise &op) {
    View out = view(op.out()), other = like(op.other(), out);
    if (op.other_vector() >= 0) {
      const Matrix &values = parameters.get(op.other_vector(), false);
      vector(op.other_vector(), divisor(values.rows, out), out.type);
      other = {values.data, 0, values.rows, out.type, out.outputs};
    }
    requireIntact(op.activation() <= fb::Activation::MAX && op.combine() <= fb::Combine::MAX &&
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
    requireIntact(hasIds(out), "a rotation needs all tokens");
    return Rotary{like(op.in(), out), divisor(op.head_size(), out),
                  rotation(op.rotation(), op.head_size()), out};
  }

  Kernel bind(const fb::Attention &op) {
    Attention kernel = bindState(op, *this);
    bool isShard = contextShard().count > 1, reuses = op.cache_owner() >= 0;
    if (!isShard && !reuses)
      return kernel;
    if (!reuses) {
      Attention append = kernel;
      append.phase = Attention::Phase::Append;
      append.query = append.out = {kernel.key.data, 0, 0, kernel.key.type, false, kernel.key.share};
      add(append);
    }
    kernel.phase = Attention::Phase::Attend;
    if (reuses)
      stateOwner = findCacheOwner(op.cache_owner(), kernel);
    return kernel;
  }

  template <OneOf<fb::AttentionMerge, fb::Convolution, fb::Recurrence, fb::SelectKeys> Table>
  Kernel bind(const Table &op) {
    return bindState(op, *this);
  }

  size_t findCacheOwner(int number, const Attention &reader) {
    Instruction *owner = boundTo(number);
    const auto *kernel =
        owner ? std::get_if<Attention>(std::get_if<Kernel>(&owner->work)) : nullptr;
    requireIntact(kernel && !owner->stateOwner && kernel->pageBytes() == reader.pageBytes() &&
                      kernel->key.width == reader.key.width && kernel->window == reader.window &&
                      kernel->headSize == reader.headSize && kernel->isLatent == reader.isLatent &&
                      !kernel->selection == !reader.selection,
                  "an attention does not match the cache that it reads");
    return owner - bound.instructions.data();
  }

  Kernel bind(const fb::Copy &op) {
    View out = view(op.out()), in = view(op.in()), rows = out;
    requireIntact(out.share != Share::AllReplicas ||
                      (in.share == out.share && in.outputs == out.outputs),
                  "a copy picks rows of other replicas");
    if (in.share == out.share)
      rows.outputs &= in.outputs;
    else
      rows.share = parentOf(out.share);
    return Copy{like(op.in(), rows), out};
  }

  /// The ranks along it must have the same rows.
  static MeshAxis axisOf(fb::Axis axis, const View &buffer) {
    requireIntact(axis == fb::Axis::Tp ? buffer.share != Share::SequenceShard
                                       : axis == fb::Axis::Cp && buffer.share == Share::Whole,
                  "a collective does not match the mesh");
    return static_cast<MeshAxis>(axis);
  }

  Collective bind(const fb::AllReduce &op) {
    View out = whole(op.out());
    like(op.in(), out);
    return {.kind = Collective::Kind::AllReduce,
            .axis = axisOf(op.axis(), out),
            .in = whole(op.in()),
            .out = out,
            .isFused = op.fused()};
  }

  template <typename Table>
  Collective counted(Collective::Kind kind, const Table &op, const View &all, const View &part) {
    MeshAxis axis = axisOf(op.axis(), all);
    std::vector<int64_t> columns(op.counts()->begin(), op.counts()->end());
    int64_t total = 0, padded = 0;
    for (int64_t count : columns) {
      requireIntact(isExtent(count), "a collective has a bad count");
      total += count;
      padded += strideFor(count, all.type);
    }
    requireIntact(std::ssize(columns) == mesh[axis] && total == all.width &&
                      columns[mesh.indexOf(rank, axis)] == part.width,
                  "a collective's counts do not match its buffers");
    View staging = like(op.staging(), all, padded);
    whole(op.staging());
    like(op.in(), view(op.out()), op.in()->width());
    bool gathers = kind == Collective::Kind::AllGather;
    return {kind, axis, gathers ? part : all, gathers ? all : part, std::move(columns), staging};
  }

  Collective bind(const fb::AllGather &op) {
    return counted(Collective::Kind::AllGather, op, view(op.out()), whole(op.in()));
  }

  Collective bind(const fb::ReduceScatter &op) {
    return counted(Collective::Kind::ReduceScatter, op, view(op.in()), whole(op.out()));
  }

  template <typename Table>
  Collective byRows(Collective::Kind kind, const Table &op, const fb::View *all, View part) {
    if (View ofAll = view(all); ofAll.share == Share::AllReplicas) {
      requireIntact(part.share == Share::Whole && !op.staging(),
                    "a collective does not match the mesh");
      part.share = ofAll.share;
      like(all, part);
      return {kind, MeshAxis::Dp, whole(op.in()), whole(op.out())};
    }
    bool isContextShard = part.share == Share::ContextShard;
    requireIntact((isContextShard || part.share == Share::SequenceShard) &&
                      isContextShard == (op.staging() != nullptr),
                  "a collective does not match the mesh");
    part.share = parentOf(part.share);
    like(all, part);
    like(op.staging(), part);
    return {kind, isContextShard ? MeshAxis::Cp : MeshAxis::Tp, whole(op.in()), whole(op.out()),
            {},   isContextShard ? whole(op.staging()) : View()};
  }

  Collective bind(const fb::GatherRows &op) {
    return byRows(Collective::Kind::GatherRows, op, op.out(), view(op.in()));
  }

  Collective bind(const fb::ScatterRows &op) {
    return byRows(Collective::Kind::ScatterRows, op, op.in(), view(op.out()));
  }

  Collective bind(const fb::Send &op) {
    requireIntact(!mesh.isLast(rank, MeshAxis::Pp), "the last stage sends");
    return {Collective::Kind::Send, MeshAxis::Pp, whole(op.in()), whole(op.in())};
  }

  Collective bind(const fb::Receive &op) {
    requireIntact(mesh.indexOf(rank, MeshAxis::Pp) > 0, "the first stage receives");
    return {Collective::Kind::Receive, MeshAxis::Pp, whole(op.out()), whole(op.out())};
  }

  Collective bind(const fb::GatherWeight &op) {
    auto [own, all, words] =
        parameters.gather(op, mesh.indexOf(rank, MeshAxis::Dp), mesh[MeshAxis::Dp]);
    return {Collective::Kind::GatherWeight, MeshAxis::Dp, {own}, {all}, std::move(words)};
  }

  Await bind(const fb::Await &op) {
    Instruction *instruction = boundTo(op.start());
    auto *start = instruction ? std::get_if<Collective>(&instruction->work) : nullptr;
    requireIntact(start && !start->isDetached && instruction->steps == steps,
                  "an await has no collective");
    start->isDetached = true;
    return {static_cast<size_t>(instruction - bound.instructions.data())};
  }

  Probe bind(const fb::Probe &op) {
    const fb::Parameter *weight = op.weight();
    View buffer = op.buffer() ? view(op.buffer()) : rowsOf(op.rows());
    int64_t elements = op.buffer() ? buffer.width : 1;
    if (weight) {
      int64_t bytes = 0;
      addBytesOf(*weight, bytes);
      parameters.weights.check(*weight);
      elements = weight->rows() * weight->columns() * std::abs(weight->matrices());
    }
    requireIntact(op.role() <= fb::Role::MAX && buffer.share != Share::AllReplicas &&
                      countHeld(*op.part(), !weight) == elements,
                  "a probe does not match its tensor");
    if (weight && elements > 0) {
      size_t rowDims = rowDimsOf(*weight);
      requireIntact(!weight->is_matrix() ||
                        (op.part()->dimensions()->size() == rowDims + 1 &&
                         Summary(*op.part(), 0, rowDims).width() == weight->columns()),
                    "a probe does not match its weight");
    }
    return {&op, buffer};
  }

  int64_t *fault;
  bool traced;
  const Sizes &sizes;
  /// Of the instruction that is being bound.
  std::string name;
  Steps steps = Steps::All;
  std::optional<size_t> stateOwner;
  std::set<int> computedParameters;
  /// For each stored instruction, the number of bound ones after it.
  std::vector<size_t> ends;
};

} // namespace

BoundProgram bindLoading(const fb::Program &program, const Surroundings &where) {
  return std::move(Binder(program, where, nullptr, {}).bound);
}

BoundProgram bindProgram(const fb::Program &program, const Surroundings &where,
                         const Arenas &arenas, const Sizes &sizes) {
  return std::move(Binder(program, where, &arenas, sizes).bound);
}

} // namespace kerf::runtime
