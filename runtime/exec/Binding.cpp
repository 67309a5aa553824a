#include "exec/Binding.h"

#include "format/Bundle.h"
#include "format/Program_generated.h"
#include "hal/State.h"
#include "support/Numbers.h"
#include "trace/Summary.h"

#include <array>

namespace kerf::runtime {
namespace {

/// Far above any real size, and low enough that a product of two cannot overflow.
constexpr int64_t kMaxExtent = INT32_MAX;

constexpr auto &require = requireIntact;

bool isExtent(int64_t value) { return value >= 0 && value <= kMaxExtent; }

DType typeOf(fb::ElementType type) {
  require(type <= fb::ElementType::MAX, "unknown element type");
  return static_cast<DType>(type);
}

bool runsAtLoad(const fb::Instruction &instruction) {
  const auto *formula = instruction.operation_as_Formula();
  const auto *along = instruction.operation_as_Along();
  return (formula && formula->out()->parameter() >= 0) || (along && along->out()->parameter() >= 0);
}

class Binder {
public:
  /// Without `arenas`, it takes the instructions that run at load.
  Binder(const fb::Program &program, const Surroundings &where, const Arenas *arenas,
         const Sizes &sizes)
      : mesh(where.mesh), rank(where.rank), parameters(where.parameters), device(where.device),
        fault(where.fault), arenas(arenas), sizes(sizes) {
    for (const fb::Instruction *instruction : *program.instructions()) {
      name = instruction->name() ? instruction->name()->str() : "";
      require(instruction->steps() <= fb::Steps::MAX, "an instruction has unknown steps");
      steps = static_cast<Steps>(instruction->steps());
      require(instruction->traced() || !instruction->operation_as_Probe(),
              "a probe is not marked as traced");
      if (const auto *measure = instruction->operation_as_Measure(); measure && arenas) {
        if (!sizes.find(measure->size())) {
          bound.measures = measure->size();
          bound.outputs = {{whole(measure->in())}};
          break;
        }
      } else if ((where.traced || !instruction->traced()) && runsAtLoad(*instruction) == !arenas) {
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
  }

  BoundProgram bound;

private:
  void bindPorts(const fb::Program &program) {
    require(program.outputs(), "a graph has no outputs");
    for (const fb::Port *input : *program.inputs())
      bound.inputs.push_back({whole(input->buffer())});
    for (const fb::Port *output : *program.outputs()) {
      if (bound.measures)
        return;
      require(output->shape(), "an output has no shape");
      Port &port = bound.outputs.emplace_back(whole(output->buffer()));
      for (int64_t term : *output->shape())
        port.shape.push_back(sizes.ofTerm(term));
    }
  }

  void bindLogits(const fb::Program &program) {
    bound.logits = view(program.logits());
    require(mesh.isLast(rank, MeshAxis::Pp)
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
    require((attempt(stored.operation_as<Tables>()) || ...), "unknown instruction");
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

  const float *floats(int index, int64_t count) const {
    return reinterpret_cast<const float *>(vector(index, count, DType::F32));
  }

  View rowsOf(fb::Rows rows) {
    auto share = static_cast<Share>(static_cast<int>(rows) / 2);
    require(rows <= fb::Rows::MAX && (share != Share::ContextShard || mesh[MeshAxis::Cp] > 1),
            "a buffer has unknown rows");
    bound.shares.set(static_cast<size_t>(share));
    return {.outputs = static_cast<int>(rows) % 2 == 1, .share = share};
  }

  /// The share that `share` is cut from.
  Share parentOf(Share share) const {
    return share == Share::SequenceShard && mesh[MeshAxis::Cp] > 1 ? Share::ContextShard
                                                                   : Share::Whole;
  }

  View view(const fb::View *stored) {
    if (!stored)
      return {};
    require(arenas, "a buffer is used at load");
    bool isOfAll = rowsOf(stored->rows()).share == Share::AllReplicas;
    return arenas->locate(*stored, isOfAll ? mesh[MeshAxis::Dp] : 1);
  }

  /// A view that has the rows and type of `out`, and `width` columns.
  View like(const fb::View *stored, const View &out, std::optional<int64_t> width = {}) {
    View own = view(stored);
    require(!stored ||
                (own.outputs == out.outputs && own.share == out.share && own.count == out.count &&
                 own.type == out.type && own.width == width.value_or(out.width)),
            "an instruction's buffers do not match");
    return own;
  }

  /// A view that is a whole buffer, so that its padding belongs to it.
  View whole(const fb::View *stored) {
    View own = view(stored);
    require(stored->column() == 0 && own.stride == strideFor(own.width, own.type),
            "an instruction needs a whole buffer");
    return own;
  }

  const std::byte *vector(int index, int64_t size, DType type) const {
    if (index < 0)
      return nullptr;
    const Matrix &values = parameters.get(index, false);
    require(values.rows == size && values.type == type, "a vector does not match its buffer");
    return values.data;
  }

  static bool hasIds(const View &buffer) {
    return !buffer.outputs && buffer.share != Share::AllReplicas && buffer.count < 0;
  }

  static int64_t divisor(int64_t size, const View &view) {
    require(size > 0 && view.width % size == 0, "a size does not divide its buffer");
    return size;
  }

  Rotation rotation(const fb::Rotation *stored, int64_t headSize) {
    return stored ? parameters.rotation(*stored, headSize) : Rotation();
  }

  /// Columns of f32, with the rows of `other`.
  View statistic(const fb::View *stored, View other, int64_t width = 1) {
    other.type = DType::F32;
    return like(stored, other, width);
  }

  ContextShard contextShard() const {
    return {mesh.indexOf(rank, MeshAxis::Cp), mesh[MeshAxis::Cp]};
  }

  Kernel bind(const fb::Embed &op) {
    Embed kernel{parameters.get(op.table(), true), op.ids() == fb::Ids::Positions, op.first_row(),
                 view(op.out())};
    if (op.id_buffer()) {
      View ids = whole(op.id_buffer());
      require(kernel.out.count >= 0 && ids.count * ids.stride * sizeOf(ids.type) >=
                                           kernel.out.count * sizeOf(ScalarType::I64),
              "a lookup has too few ids");
      kernel.ids = reinterpret_cast<const int64_t *>(ids.data);
    }
    require(kernel.table.columns == kernel.out.width && (kernel.ids || hasIds(kernel.out)) &&
                isExtent(kernel.firstRow) && kernel.table.count == 1 && !kernel.table.isQuantized(),
            "a table does not match its buffer");
    return kernel;
  }

  Kernel bind(const fb::Linear &op) {
    View in = view(op.in()), out = whole(op.out());
    const Matrix &weight = parameters.get(op.weight(), true);
    require(in.outputs == out.outputs && in.share == out.share && in.count == out.count &&
                weight.columns == in.width && weight.rows == out.width && weight.count == 1,
            "a matrix does not match its buffers");
    return Linear{in, weight, vector(op.bias(), out.width, out.type), out};
  }

  Kernel bind(const fb::Norm &op) {
    View out = view(op.out());
    require(!op.residual() == !op.sum(), "a residual has no sum");
    require(!op.squares() || (op.size() == out.width && !op.centered()),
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
    kernel.isWeightStored = true;
    return kernel;
  }

  Kernel bind(const fb::SumSquares &op) {
    View in = view(op.in());
    return SumSquares{in, statistic(op.out(), in)};
  }

  Kernel bind(const fb::LocalArgmax &op) {
    View in = view(op.in());
    require(in.outputs && op.rank() >= 0 && op.rank() < mesh[MeshAxis::Tp] &&
                isExtent(op.first_token()),
            "a local argmax does not match the mesh");
    return LocalArgmax{in, op.first_token(), op.rank(),
                       statistic(op.out(), in, 2 * int64_t{mesh[MeshAxis::Tp]})};
  }

  Kernel bind(const fb::Route &op) {
    View out = view(op.out());
    require(op.top_k() > 0 && op.top_k() <= out.width, "a route has too few experts");
    return Route{like(op.in(), out), op.top_k(), op.normalize(), out};
  }

  Kernel bind(const fb::Experts &op) {
    View out = view(op.out());
    const Matrix &weight = parameters.get(op.weight(), true);
    require(op.slots() >= 0 && op.slots() <= weight.count &&
                out.width == weight.rows * (op.combines() ? 1 : op.slots()),
            "expert weights do not match their buffers");
    require(op.gates() || (op.slots() == weight.count && !op.combines()), "experts have no gates");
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
    require(hasIds(out), "a rotation needs all tokens");
    return Rotary{like(op.in(), out), divisor(op.head_size(), out),
                  rotation(op.rotation(), op.head_size()), out};
  }

  Kernel bind(const fb::Attention &op) {
    View out = view(op.out()), own = out;
    bool isShard = contextShard().count > 1, reuses = op.cache_owner() >= 0;
    own.share = isShard ? Share::ContextShard : Share::Whole;
    View key = like(op.key(), own, op.key()->width());
    require(out.share == Share::Whole && (!isShard || op.log_sum_exps()) &&
                !((isShard || reuses) && op.rotation()),
            "an attention does not match the mesh");
    int64_t size = divisor(op.head_size(), key), kvHeads = key.width / size;
    int64_t valueSize = op.value_size() ? op.value_size() : size;
    LatentLinears linears = latentLinears(op, out);
    int64_t heads = out.width / divisor(linears ? linears.value.rows : valueSize, out);
    require(hasIds(out) && isExtent(op.window()) && (op.window() > 0 || !op.chunked()) &&
                isExtent(op.head_offset()) && isExtent(op.group_size()) && isExtent(size) &&
                isExtent(valueSize) && heads + op.head_offset() <= kvHeads * op.group_size(),
            "query heads do not match their key/value heads");
    require((!op.rotation() || (size == valueSize && !op.is_latent())) &&
                (!op.is_latent() || (kvHeads == 1 && valueSize <= size)) &&
                (!op.selection() ||
                 (!isShard && !op.window() && op.slopes() < 0 && !op.relative_bias())),
            "an attention has settings that do not go together");
    Attention kernel{.query = like(op.query(), out, heads * (linears ? linears.key.rows : size)),
                     .key = key,
                     .value = like(op.value(), key, kvHeads * valueSize),
                     .headSize = size,
                     .groupSize = op.group_size(),
                     .headOffset = op.head_offset(),
                     .window = op.window(),
                     .scale = op.scale(),
                     .rotation = rotation(op.rotation(), size),
                     .cacheType = typeOf(op.cache_type()),
                     .out = out,
                     .softCap = op.soft_cap(),
                     .contextShard = contextShard(),
                     .logSumExps = statistic(op.log_sum_exps(), out, heads),
                     .isChunked = op.chunked(),
                     .slopes = floats(op.slopes(), heads),
                     .valueSize = valueSize,
                     .isLatent = op.is_latent(),
                     .selection = positions(op.selection(), out),
                     .linears = linears};
    if (const fb::View *bias = op.relative_bias()) {
      kernel.relativeBias = statistic(bias, out, bias->width());
      divisor(heads, kernel.relativeBias);
    }
    if (!isShard && !reuses)
      return kernel;
    if (!reuses) {
      Attention append = kernel;
      append.phase = Attention::Phase::Append;
      append.query = append.out = {key.data, 0, 0, key.type, false, key.share};
      add(append);
    }
    kernel.phase = Attention::Phase::Attend;
    if (reuses)
      stateOwner = findCacheOwner(op.cache_owner(), kernel);
    return kernel;
  }

  LatentLinears latentLinears(const fb::Attention &op, const View &out) {
    const fb::LatentLinears *stored = op.linears();
    if (!stored)
      return {};
    require(op.is_latent() && op.value_size() > 0 && op.value_size() <= op.head_size() &&
                isExtent(op.head_size()) && !op.window() && op.slopes() < 0 &&
                !op.relative_bias() && !op.selection() && !op.log_sum_exps(),
            "an attention has settings that do not go together");
    const Matrix &query = parameters.get(stored->query(), true),
                 &key = parameters.get(stored->key(), true),
                 &value = parameters.get(stored->value(), true);
    int64_t heads = value.count, latent = op.value_size(), shared = op.head_size() - latent;
    require(heads > 0 && query.count == heads && key.count == heads && key.rows > 0 &&
                query.columns == key.rows && query.rows == latent && key.columns == latent &&
                value.columns == latent && heads * value.rows == out.width &&
                (stored->shared_query() || shared == 0),
            "an attention does not match its linears");
    return {query, key, value, like(stored->shared_query(), out, heads * shared)};
  }

  /// Integers, with the rows of `other`.
  View positions(const fb::View *stored, const View &other) {
    require(!stored || (stored->column() == 0 && stored->width() > 0 && stored->width() % 2 == 0),
            "a selection holds no integers");
    return stored ? statistic(stored, other, stored->width()) : View();
  }

  Kernel bind(const fb::SelectKeys &op) {
    View query = ofWholeRequests(op.query()), key = like(op.key(), query, op.key()->width());
    SelectKeys kernel{.query = query,
                      .key = key,
                      .weights =
                          statistic(op.weights(), query, query.width / divisor(key.width, query)),
                      .groupSize = op.group_size(),
                      .cacheType = typeOf(op.cache_type()),
                      .out = positions(op.out(), query)};
    require(device.computesIn(query.type) && op.group_size() > 0 && kernel.groupsWanted() > 0 &&
                (kernel.places() + 1) % op.group_size() == 0,
            "a selection does not match its groups");
    return kernel;
  }

  size_t findCacheOwner(int number, const Attention &reader) {
    Instruction *owner = boundTo(number);
    const auto *kernel =
        owner ? std::get_if<Attention>(std::get_if<Kernel>(&owner->work)) : nullptr;
    require(kernel && !owner->stateOwner && kernel->pageBytes() == reader.pageBytes() &&
                kernel->key.width == reader.key.width && kernel->window == reader.window &&
                kernel->headSize == reader.headSize && kernel->isLatent == reader.isLatent &&
                !kernel->selection == !reader.selection,
            "an attention does not match the cache that it reads");
    return owner - bound.instructions.data();
  }

  Kernel bind(const fb::AttentionMerge &op) {
    View out = view(op.out());
    int64_t heads = out.width / divisor(op.head_size(), out);
    View sinks = statistic(op.token_sinks(), out, heads);
    if (op.sinks() >= 0)
      sinks = {const_cast<std::byte *>(vector(op.sinks(), heads, DType::F32)), 0, heads};
    return AttentionMerge{like(op.in(), out),
                          statistic(op.log_sum_exps(), out, heads * contextShard().count),
                          op.head_size(),
                          contextShard(),
                          out,
                          sinks};
  }

  /// A buffer of a kernel whose state cannot be split along cp.
  View ofWholeRequests(const fb::View *stored) {
    View out = view(stored);
    require(hasIds(out) && out.share == Share::Whole && mesh[MeshAxis::Cp] == 1 && out.width > 0,
            "a layer with state needs all tokens");
    return out;
  }

  Kernel bind(const fb::Convolution &op) {
    View out = ofWholeRequests(op.out());
    require(op.weight() >= 0 && op.taps() > 0 && op.dilation() > 0 &&
                op.taps() <= kMaxStepTokens / op.dilation(),
            "a convolution has bad taps");
    return Convolution{.in = like(op.in(), out),
                       .weight = floats(op.weight(), op.taps() * out.width),
                       .bias = floats(op.bias(), out.width),
                       .taps = op.taps(),
                       .dilation = op.dilation(),
                       .out = out};
  }

  Kernel bind(const fb::Recurrence &op) {
    constexpr int64_t kMostState = 1 << 30;
    View out = ofWholeRequests(op.out());
    auto ofAnyType = [&](const fb::View *stored, int64_t width) {
      View rows = out;
      rows.type = typeOf(stored->type());
      require(device.computesIn(rows.type), "an instruction's buffers do not match");
      return like(stored, rows, width);
    };
    View key = ofAnyType(op.key(), op.key()->width());
    int64_t size = divisor(op.key_size(), key), heads = out.width / divisor(op.value_size(), out);
    require(isExtent(size) && size * out.width <= kMostState && isExtent(op.head_offset()) &&
                isExtent(op.group_size()) &&
                heads + op.head_offset() <= key.width / size * op.group_size() &&
                (op.rates() < 0 || (heads == out.width && key.width == size && !op.is_delta())),
            "a recurrence's heads do not match their keys");
    bool isByFeature = op.rates() < 0 && op.decay()->width() > heads;
    return Recurrence{.value = like(op.value(), out),
                      .key = key,
                      .query = ofAnyType(op.query(), key.width),
                      .decay = ofAnyType(op.decay(), isByFeature ? heads * size : heads),
                      .gain = ofAnyType(op.gain(), heads),
                      .keySize = size,
                      .valueSize = op.value_size(),
                      .groupSize = op.group_size(),
                      .headOffset = op.head_offset(),
                      .isDelta = op.is_delta(),
                      .rates = floats(op.rates(), size * heads),
                      .out = out};
  }

  Kernel bind(const fb::Copy &op) {
    View out = view(op.out()), in = view(op.in()), rows = out;
    require(out.share != Share::AllReplicas || (in.share == out.share && in.outputs == out.outputs),
            "a copy picks rows of other replicas");
    if (in.share == out.share)
      rows.outputs &= in.outputs;
    else
      rows.share = parentOf(out.share);
    return Copy{like(op.in(), rows), out};
  }

  /// The ranks along it must have the same rows.
  static MeshAxis axisOf(fb::Axis axis, const View &buffer) {
    require(axis == fb::Axis::Tp ? buffer.share != Share::SequenceShard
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
      require(isExtent(count), "a collective has a bad count");
      total += count;
      padded += strideFor(count, all.type);
    }
    require(std::ssize(columns) == mesh[axis] && total == all.width &&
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
      require(part.share == Share::Whole && !op.staging(), "a collective does not match the mesh");
      part.share = ofAll.share;
      like(all, part);
      return {kind, MeshAxis::Dp, whole(op.in()), whole(op.out())};
    }
    bool isContextShard = part.share == Share::ContextShard;
    require((isContextShard || part.share == Share::SequenceShard) &&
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
    require(!mesh.isLast(rank, MeshAxis::Pp), "the last stage sends");
    return {Collective::Kind::Send, MeshAxis::Pp, whole(op.in()), whole(op.in())};
  }

  Collective bind(const fb::Receive &op) {
    require(mesh.indexOf(rank, MeshAxis::Pp) > 0, "the first stage receives");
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
    require(start && !start->isDetached && instruction->steps == steps,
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
    require(op.role() <= fb::Role::MAX && buffer.share != Share::AllReplicas &&
                countHeld(*op.part(), !weight) == elements,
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

  const Mesh &mesh;
  int rank;
  Parameters &parameters;
  Device &device;
  int64_t *fault;
  const Arenas *arenas;
  const Sizes &sizes;
  /// Of the instruction that is being bound.
  std::string name;
  Steps steps = Steps::All;
  std::optional<size_t> stateOwner;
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
