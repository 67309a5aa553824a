#include "core/Executor.h"

#include "trace/Tracer.h"

#include <bit>
#include <cmath>
#include <utility>

namespace kerf::runtime {
namespace {

constexpr int64_t kWordBytes = sizeof(int32_t);
/// In a shorter step, reading the weights twice would cost more than overlapping saves.
constexpr int64_t kRowsToSplit = 128;

template <typename AnyInstruction>
auto *attentionOf(AnyInstruction &instruction) {
  return std::get_if<Attention>(std::get_if<Kernel>(&instruction.work));
}

size_t poolOf(const Attention &attention, int32_t window) {
  return attention.window > 0 && attention.window <= window ? kWindowPool : kFullPool;
}

const View &resultOf(const Kernel &kernel) {
  return std::visit(
      [](const auto &any) -> const View & {
        if constexpr (requires { any.out; })
          return any.out;
        else
          return any.logits;
      },
      kernel);
}

/// The ranks' tokens ascend, so a tie goes to the lowest, as in Sample.
int32_t elect(std::span<const float> ballot) {
  size_t best = 0;
  for (size_t entry = 0; entry < ballot.size(); entry += 2) {
    if (std::isnan(ballot[entry]))
      return kNotFinite;
    best = ballot[entry] > ballot[best] ? entry : best;
  }
  return static_cast<int32_t>(std::lround(ballot[best + 1]));
}

} // namespace

Executor::Executor(std::vector<BoundProgram> copies, const StepLimits &limits, const Mesh &mesh,
                   Team &team, Device &device)
    : limits(limits), team(team), device(device),
      samples(mesh.isLast(team.rank, MeshAxis::Pp) && team.rank % mesh.stride(MeshAxis::Pp) == 0) {
  for (BoundProgram &program : copies) {
    LocalStep step(limits, mesh, team.rank, program.hasRuns, device);
    Sample sample{program.logits,
                  reinterpret_cast<int32_t *>(device.allocate(limits.outputs * kWordBytes))};
    lanes.push_back({std::move(program), std::move(step), sample});
  }
  for (const Instruction &instruction : lanes.front().program.instructions)
    if (const auto *kernel = std::get_if<Kernel>(&instruction.work))
      device.prepare(*kernel, limits);
  if (samples)
    device.prepare(lanes.front().sample, limits);
  gathersWeights = communicatesAlong(MeshAxis::Dp);
  outcome.reserve(2 + limits.outputs);
  ballots.resize(limits.outputs * lanes.front().program.ballot.stride);
}

int32_t Executor::windowBelow(int32_t context) const {
  int32_t widest = 0;
  for (const Instruction &instruction : lanes.front().program.instructions)
    if (const Attention *attention = attentionOf(instruction);
        attention && attention->window < context)
      widest = std::max(widest, static_cast<int32_t>(attention->window));
  return widest;
}

PerPool Executor::pageBytes(int32_t window) const {
  PerPool bytes{};
  for (const Instruction &instruction : lanes.front().program.instructions)
    if (const Attention *attention = attentionOf(instruction))
      if (attention->phase != Attention::Phase::Append)
        bytes[poolOf(*attention, window)] += attention->pageBytes();
  return bytes;
}

bool Executor::communicatesAlong(MeshAxis axis) const {
  return std::ranges::any_of(lanes.front().program.instructions, [&](const Instruction &each) {
    const auto *collective = std::get_if<Collective>(&each.work);
    return collective && collective->axis == axis;
  });
}

void Executor::allocateCache(PerPool pages, int32_t window) {
  pooledWindow = window;
  PerPool bytes = pageBytes(window);
  for (int64_t &count : pages)
    ++count; // The scratch page.
  std::byte *start = device.allocate(pages[0] * bytes[0] + pages[1] * bytes[1]);
  for (Lane &lane : lanes) {
    std::byte *next = start;
    for (Instruction &instruction : lane.program.instructions) {
      if (Attention *attention = attentionOf(instruction)) {
        attention->cache = next;
        if (attention->phase != Attention::Phase::Append)
          next += pages[poolOf(*attention, window)] * attention->pageBytes();
      }
    }
  }
}

void Executor::warmUp(int32_t context) {
  // More rows than the kernels for a few rows take.
  constexpr int64_t kRows = 9;
  std::vector<int32_t> zeros(std::min<int64_t>({kRows, limits.rows, context}));
  StepBuilder builder(limits);
  builder.addOutput(builder.add(zeros, 0, {&kScratchPage, 1}), {});
  StepWords words;
  builder.write(words);
  NamedRange range(device, kStartUpRange);
  run(words, [] {});
}

void Executor::record(std::span<const int32_t> batchSizes, bool greedy) {
  hasGreedy = greedy;
  StepBuilder builder(limits);
  StepWords words;
  for (int32_t rows : batchSizes) {
    builder.clear();
    builder.pad(rows);
    builder.write(words);
    select(words, /*splits=*/false);
    for (Steps kind : {Steps::WithLogits, Steps::Greedy})
      if (steps = kind; kind == Steps::WithLogits || hasGreedy)
        if (auto replay = device.record([&] { issue(); }))
          recorded[{rows, kind}] = std::move(replay);
  }
}

void Executor::select(const StepWords &words, bool splits) {
  int32_t rows = viewStep(words, words.data()).rows, middle = splits ? (rows + 1) / 2 : rows;
  active = std::span(lanes).first(1 + splits);
  active.front().step.select(words, 0, middle);
  if (splits)
    active.back().step.select(words, middle, rows);
}

void Executor::run(const StepWords &words, const std::function<void()> &relay) {
  StepView step = viewStep(words, words.data());
  pendingRelay = &relay;
  bool isGreedy = hasGreedy && !tracer && !step.keepsLogits &&
                  std::all_of(step.sampling, step.sampling + step.outputs, [](const Sampling &how) {
                    return how.temperature == 0 && how.adjustments == 0;
                  });
  steps = isGreedy ? Steps::Greedy : Steps::WithLogits;
  if (tracer) {
    relayOnce();
    tracer->beginStep(step);
  }
  select(words, lanes.size() > 1 && step.chunks > 0 &&
                    step.rows >= std::clamp<int64_t>(limits.rows / 2, 2, kRowsToSplit));
  // A replica without requests still has weights that the others need.
  if (step.rows > 0 || gathersWeights) {
    for (Lane &lane : active)
      lane.step.upload();
    bool isDecode = step.chunks == 0 && step.outputs == step.rows;
    NamedRange range(device, isDecode ? "decode step" : "prefill step");
    if (auto replay = recorded.find({step.rows, steps}); isDecode && replay != recorded.end())
      replay->second();
    else
      issue();
  }
  relayOnce();
  collect(step);
  if (tracer)
    tracer->endStep();
}

void Executor::relayOnce() {
  if (const auto *relay = std::exchange(pendingRelay, nullptr))
    (*relay)();
}

void Executor::collectTokens(const Lane &lane, std::span<int32_t> tokens) {
  if (steps == Steps::WithLogits) {
    device.download(tokens.data(), reinterpret_cast<std::byte *>(lane.sample.tokens),
                    std::ssize(tokens) * kWordBytes);
    return;
  }
  const View &ballot = lane.program.ballot;
  device.download(ballots.data(), ballot.data,
                  ((std::ssize(tokens) - 1) * ballot.stride + ballot.width) * kWordBytes);
  for (size_t row = 0; row < tokens.size(); ++row)
    tokens[row] = elect(std::span(ballots).subspan(row * ballot.stride, ballot.width));
}

void Executor::collect(const StepCounts &step) {
  if (!samples || step.outputs == 0)
    device.download(nullptr, nullptr, 0);
  outcome = {step.rows, step.outputs};
  for (const Lane &lane : active) {
    int64_t count = samples ? lane.step.view(Share::Whole).outputs : 0;
    outcome.resize(outcome.size() + count);
    if (count > 0)
      collectTokens(lane, std::span(outcome).last(count));
  }
  if (!samples || !step.keepsLogits)
    return;
  std::vector<float> row;
  outcome.reserve(outcome.size() + step.outputs * logits().width);
  for (const Lane &lane : active) {
    for (int64_t output = 0; output < lane.step.view(Share::Whole).outputs; ++output) {
      row.clear();
      downloadRows(device, lane.program.logits, output, 1, row);
      std::ranges::transform(row, std::back_inserter(outcome), std::bit_cast<int32_t, float>);
    }
  }
}

void Executor::issue() {
  for (Lane &lane : active)
    lane.next = 0;
  // The first half is always a turn ahead, so the second finds its keys in the cache.
  while (active.back().next < active.back().program.instructions.size())
    for (Lane &lane : active)
      advance(lane);
  exchange.joinAll();
  for (Lane &lane : active) {
    if (samples && steps == Steps::WithLogits && lane.step.count(lane.sample.logits) > 0) {
      NamedRange range(device, "sample");
      device.launch(lane.sample, lane.step.view(Share::Whole));
    }
  }
}

void Executor::advance(Lane &lane) {
  std::vector<Instruction> &instructions = lane.program.instructions;
  while (lane.next < instructions.size()) {
    auto &[name, work, only] = instructions[lane.next++];
    if (only != Steps::All && only != steps)
      continue;
    team.checkAbandoned();
    NamedRange range(device, name.c_str());
    if (const auto *kernel = std::get_if<Kernel>(&work)) {
      launch(*kernel, lane.step);
    } else if (const auto *await = std::get_if<Await>(&work)) {
      exchange.finish(std::get<Collective>(instructions[await->start].work), lane.step);
    } else if (const auto *probe = std::get_if<Probe>(&work)) {
      if (tracer) // The warm-up has none.
        tracer->record(name, *probe,
                       lane.step.rows(probe->buffer.share, probe->buffer.outputs).numbers);
    } else {
      communicate(std::get<Collective>(work), lane);
      if (active.size() > 1)
        return;
    }
  }
}

void Executor::communicate(Collective &collective, Lane &lane) {
  std::span rest = std::span(lane.program.instructions).subspan(lane.next);
  for (const Instruction &later : rest) {
    if (const auto *linear = std::get_if<Linear>(std::get_if<Kernel>(&later.work))) {
      device.expect(linear->weight);
      break;
    }
  }
  if (collective.kind == Collective::Kind::Send)
    relayOnce();
  const auto *next = rest.empty() ? nullptr : &rest.front().work;
  if (const auto *norm = std::get_if<Norm>(std::get_if<Kernel>(next));
      norm && collective.isFused && !tracer && exchange.runFused(collective, *norm, lane.step)) {
    ++lane.next;
    return;
  }
  const auto *await = std::get_if<Await>(next);
  bool hasTime = active.size() > 1 || !await || await->start + 1 != lane.next;
  exchange.start(collective, lane.step, collective.isDetached && hasTime);
  if (!collective.isDetached)
    exchange.finish(collective, lane.step);
}

void Executor::launch(const Kernel &kernel, const LocalStep &step) {
  const View &out = resultOf(kernel);
  if (step.count(out) == 0)
    return;
  StepView own = step.view(out.share);
  if (const auto *attention = std::get_if<Attention>(&kernel))
    if (poolOf(*attention, pooledWindow) == kWindowPool)
      own.firstPages = own.firstWindowPages;
  if (const auto *copy = std::get_if<Copy>(&kernel); copy && copy->in.share != out.share)
    device.launch(Copy{copy->in, out, step.rows(out.share, out.outputs).picksOnDevice}, own);
  else
    device.launch(kernel, own);
}

} // namespace kerf::runtime
