#include "exec/StepRunner.h"

#include "exec/Tracer.h"
#include "hal/State.h"

#include <bit>
#include <cmath>
#include <utility>

namespace kerf::runtime {
namespace {

/// In a shorter step, reading the weights twice would cost more than overlapping saves.
constexpr int64_t kRowsToSplit = 128;

/// That which it keeps itself.
std::optional<KernelState> stateIn(const Instruction &instruction) {
  return instruction.stateOwner ? std::nullopt : findState(std::get_if<Kernel>(&instruction.work));
}

size_t poolOf(const KernelState &state, int32_t window) {
  if (state.isSlot)
    return kSlotPool;
  return state.window > 0 && state.window <= window ? kWindowPool : kFullPool;
}

/// In many rows, so that a copy keeps a GPU busy.
View viewOfSlot(std::byte *data, int64_t bytes) {
  int64_t width = std::gcd(bytes / kWordBytes, 1024);
  return {.data = data,
          .stride = width,
          .width = width,
          .count = static_cast<int32_t>(bytes / kWordBytes / width)};
}

/// The ranks' tokens ascend, so a tie goes to the lowest, as in Sample.
int32_t globalArgmax(std::span<const float> candidates) {
  size_t best = 0;
  for (size_t entry = 0; entry < candidates.size(); entry += 2) {
    if (std::isnan(candidates[entry]))
      return kNotFinite;
    best = candidates[entry] > candidates[best] ? entry : best;
  }
  return static_cast<int32_t>(std::lround(candidates[best + 1]));
}

} // namespace

StepRunner::StepRunner(std::vector<BoundProgram> copies, const StepLimits &limits, const Mesh &mesh,
                       ProcessGroup &group, Executor &executor)
    : limits(limits), executor(executor), device(executor.device),
      samples(mesh.isLast(group.rank, MeshAxis::Pp) &&
              group.rank % mesh.stride(MeshAxis::Pp) == 0) {
  for (BoundProgram &program : copies) {
    LocalStep step(limits, mesh, group.rank, program.shares, device);
    Sample sample{program.logits,
                  reinterpret_cast<int32_t *>(device.allocate(limits.outputs * kWordBytes))};
    Scorer scorer(program, sample, limits.outputs, mesh[MeshAxis::Tp], device);
    microBatches.push_back({std::move(program), std::move(step), sample, std::move(scorer)});
  }
  executor.prepare(program(), limits);
  if (samples)
    device.prepare(microBatches.front().sample, limits);
  servesOtherReplicas = program().communicatesAlong(MeshAxis::Dp);
  outcome.reserve(2 + limits.outputs * (1 + int64_t{sizeof(Logprobs)} / kWordBytes));
  hostCandidates.resize(limits.outputs * program().candidates.stride);
}

int32_t StepRunner::windowBelow(int32_t context) const {
  int32_t widest = 0;
  for (const Instruction &instruction : program().instructions)
    if (std::optional<KernelState> state = stateIn(instruction); state && state->window < context)
      widest = std::max(widest, static_cast<int32_t>(state->window));
  return widest;
}

PerPool StepRunner::pageBytes(int32_t window) const {
  PerPool bytes{};
  for (const Instruction &instruction : program().instructions)
    if (std::optional<KernelState> state = stateIn(instruction); state && !state->borrowsPages)
      bytes[poolOf(*state, window)] += state->bytes;
  return bytes;
}

void StepRunner::allocateCache(PerPool pages, int32_t window) {
  PerPool bytes = pageBytes(window);
  for (int64_t &count : pages)
    ++count; // The scratch page or slot.
  std::byte *start = device.allocate(bytesOf(pages, bytes));
  for (MicroBatch &batch : microBatches) {
    std::byte *next = start;
    std::vector<std::byte *> places;
    slots.clear();
    for (Instruction &instruction : batch.program.instructions) {
      places.push_back(next);
      if (std::optional<KernelState> own = findState(std::get_if<Kernel>(&instruction.work)))
        instruction.hasWindowPages = poolOf(*own, window) == kWindowPool;
      if (instruction.stateOwner)
        placeState(std::get<Kernel>(instruction.work), places[*instruction.stateOwner]);
      if (std::optional<KernelState> state = stateIn(instruction)) {
        placeState(std::get<Kernel>(instruction.work), next);
        if (state->isSlot && state->bytes > 0)
          slots.push_back(viewOfSlot(next, state->bytes));
        if (!state->borrowsPages)
          next += pages[poolOf(*state, window)] * state->bytes;
      }
    }
  }
}

void StepRunner::warmUp(int32_t context) {
  // More rows than the kernels for a few rows take.
  constexpr int64_t kRows = 9;
  std::vector<int32_t> zeros(std::min<int64_t>({kRows, limits.rows, context}));
  StepBuilder builder(limits);
  builder.addOutput(builder.add(zeros, 0, {&kScratchPage, 1}), {});
  builder.addCopies(std::array{SlotCopy{kScratchPage, 1}});
  std::vector<StepWords> round(limits.replicas);
  for (StepWords &words : round)
    builder.write(words);
  appendReplicaCounts(round);
  NamedRange range(device, kStartUpRange);
  run(round.front(), [] {});
  MicroBatch &batch = microBatches.front();
  batch.scorer.warmUp(batch.step.view(Share::Whole));
  device.download(nullptr, nullptr, 0);
}

void StepRunner::capture(std::span<const int32_t> batchSizes, bool greedy) {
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
        if (auto replay = device.capture([&] { issue(/*scores=*/false); }))
          captured[{rows, kind}] = std::move(replay);
  }
}

void StepRunner::select(const StepWords &words, bool splits) {
  int32_t rows = viewStep(words, words.data()).rows, middle = splits ? (rows + 1) / 2 : rows;
  active = std::span(microBatches).first(1 + splits);
  active.front().step.select(words, 0, middle);
  if (splits)
    active.back().step.select(words, middle, rows);
}

void StepRunner::run(const StepWords &words, const std::function<void()> &relay) {
  StepView step = viewStep(words, words.data());
  pendingRelay = &relay;
  Tracer *tracer = executor.tracer;
  bool isGreedy = hasGreedy && !tracer && !step.keepsLogits && !(step.scores && scoresWhole) &&
                  std::all_of(step.sampling, step.sampling + step.outputs, [](const Sampling &how) {
                    return how.temperature == 0 && how.adjustments == 0 && how.firstMaskWord < 0;
                  });
  steps = isGreedy ? Steps::Greedy : Steps::WithLogits;
  if (tracer) {
    relayOnce();
    tracer->beginStep(step);
  }
  select(words, microBatches.size() > 1 && step.chunks > 0 &&
                    step.rows >= std::clamp<int64_t>(limits.rows / 2, 2, kRowsToSplit));
  // A replica without requests still has weights or experts that the others need.
  if (step.rows > 0 || servesOtherReplicas) {
    for (MicroBatch &batch : active)
      batch.step.upload();
    bool isDecode = step.chunks == 0 && step.outputs == step.rows;
    NamedRange range(device, isDecode ? "decode step" : "prefill step");
    copySlots(step);
    if (auto replay = captured.find({step.rows, steps});
        isDecode && !step.scores && replay != captured.end())
      replay->second();
    else
      issue(step.scores);
    for (MicroBatch &batch : active)
      if (step.scores && (samples || steps == Steps::Greedy))
        batch.scorer.launch(batch.step.view(Share::Whole), steps, executor);
  }
  relayOnce();
  collect(step);
  if (tracer)
    tracer->endStep();
}

void StepRunner::copySlots(const StepView &step) {
  for (auto [from, to] : std::span(step.copyList, step.slotCopies)) {
    for (const View &first : slots) {
      Copy copy{first, first};
      copy.in.data += first.stride * first.count * kWordBytes * from;
      copy.out.data += first.stride * first.count * kWordBytes * to;
      device.launch(copy, active.front().step.view(Share::Whole));
    }
  }
}

void StepRunner::relayOnce() {
  if (const auto *relay = std::exchange(pendingRelay, nullptr))
    (*relay)();
}

void StepRunner::collectTokens(const MicroBatch &batch, std::span<int32_t> tokens) {
  if (steps == Steps::WithLogits) {
    device.download(tokens.data(), reinterpret_cast<std::byte *>(batch.sample.tokens),
                    std::ssize(tokens) * kWordBytes);
    return;
  }
  const View &candidates = batch.program.candidates;
  device.download(hostCandidates.data(), candidates.data,
                  ((std::ssize(tokens) - 1) * candidates.stride + candidates.width) * kWordBytes);
  for (size_t row = 0; row < tokens.size(); ++row)
    tokens[row] =
        globalArgmax(std::span(hostCandidates).subspan(row * candidates.stride, candidates.width));
}

void StepRunner::collect(const StepView &step) {
  if (!samples || step.outputs == 0)
    device.download(nullptr, nullptr, 0);
  std::ranges::for_each(active,
                        [&](const MicroBatch &batch) { executor.checkFault(batch.program); });
  outcome = {step.rows, step.outputs};
  for (const MicroBatch &batch : active) {
    int64_t count = samples ? batch.step.view(Share::Whole).outputs : 0;
    outcome.resize(outcome.size() + count);
    if (count > 0)
      collectTokens(batch, std::span(outcome).last(count));
  }
  for (int64_t first = 0; MicroBatch &batch : active) {
    // `outcome` has the room, so that its tokens stay where they are.
    if (size_t count = batch.step.view(Share::Whole).outputs; samples && step.scores && count > 0)
      batch.scorer.collect({step.sampling + first, count}, {&outcome[2 + first], count}, outcome);
    first += batch.step.view(Share::Whole).outputs;
  }
  if (!samples || !step.keepsLogits)
    return;
  std::vector<float> row;
  outcome.reserve(outcome.size() + step.outputs * logits().width);
  for (const MicroBatch &batch : active) {
    for (int64_t output = 0; output < batch.step.view(Share::Whole).outputs; ++output) {
      row.clear();
      downloadRows(device, batch.program.logits, output, 1, row);
      std::ranges::transform(row, std::back_inserter(outcome), std::bit_cast<int32_t, float>);
    }
  }
}

void StepRunner::issue(bool scores) {
  std::array<Executor::Pass, 2> passes;
  for (size_t index = 0; index < active.size(); ++index)
    passes[index] = {&active[index].program, &active[index].step,
                     scores ? &active[index].scorer.ofOwnPart() : nullptr};
  executor.issue(std::span(passes).first(active.size()), steps, [this] { relayOnce(); });
  for (MicroBatch &batch : active) {
    if (samples && steps == Steps::WithLogits && batch.step.count(batch.sample.logits) > 0) {
      NamedRange range(device, "sample");
      device.launch(batch.sample, batch.step.view(Share::Whole));
    }
  }
}

} // namespace kerf::runtime
