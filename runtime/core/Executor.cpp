#include "core/Executor.h"

#include "trace/Tracer.h"

namespace kerf::runtime {
namespace {

constexpr int64_t kWordBytes = sizeof(int32_t);

template <typename AnyInstruction>
auto *attentionOf(AnyInstruction &instruction) {
  return std::get_if<Attention>(std::get_if<Kernel>(&instruction.work));
}

} // namespace

Executor::Executor(BoundProgram bound, const StepLimits &limits, Team &team, Device &device)
    : program(std::move(bound)), limits(limits), team(team), device(device),
      stepCopy(device.allocate(limits.words() * kWordBytes)),
      sample{program.logits,
             reinterpret_cast<int32_t *>(device.allocate(limits.outputs * kWordBytes))},
      sampled(limits.outputs), counts(team.size) {
  for (const Instruction &instruction : program.instructions)
    if (const auto *kernel = std::get_if<Kernel>(&instruction.work))
      device.prepare(*kernel, limits);
  if (team.rank == 0)
    device.prepare(sample, limits);
}

int64_t Executor::pageBytes() const {
  int64_t bytes = 0;
  for (const Instruction &instruction : program.instructions)
    if (const Attention *attention = attentionOf(instruction))
      bytes += attention->pageBytes();
  return bytes;
}

bool Executor::communicates() const {
  return std::ranges::any_of(program.instructions, [](const Instruction &instruction) {
    return std::holds_alternative<Collective>(instruction.work);
  });
}

void Executor::allocateCache(int64_t pages) {
  std::byte *next = device.allocate(pages * pageBytes());
  for (Instruction &instruction : program.instructions) {
    if (Attention *attention = attentionOf(instruction)) {
      attention->cache = next;
      next += pages * attention->pageBytes();
    }
  }
}

void Executor::record(std::span<const int32_t> batchSizes) {
  StepBuilder builder(limits);
  StepWords words;
  for (int32_t rows : batchSizes) {
    builder.clear();
    builder.pad(rows, 0);
    builder.write(words);
    StepView step = viewStep(words, reinterpret_cast<int32_t *>(stepCopy));
    if (auto replay = device.record([&] { issue(step); }))
      recorded[rows] = std::move(replay);
  }
}

std::span<const int32_t> Executor::run(const StepWords &words) {
  device.upload(stepCopy, words.data(), std::ssize(words) * kWordBytes);
  StepView step = viewStep(words, reinterpret_cast<int32_t *>(stepCopy));
  bool isDecode = step.chunks == 0 && step.outputs == step.rows;
  NamedRange range(device, isDecode ? "decode step" : "prefill step");
  if (tracer)
    tracer->beginStep(viewStep(words, words.data()));
  if (auto replay = recorded.find(step.rows); isDecode && replay != recorded.end())
    replay->second();
  else
    issue(step);
  if (tracer)
    tracer->endStep();
  size_t tokens = team.rank == 0 ? step.outputs : 0;
  device.download(sampled.data(), reinterpret_cast<std::byte *>(sample.tokens),
                  static_cast<int64_t>(tokens) * kWordBytes);
  return {sampled.data(), tokens};
}

void Executor::appendLogits(int64_t first, int64_t count, std::vector<float> &to) {
  downloadRows(device, program.logits, first, count, to);
}

void Executor::issue(const StepView &step) {
  for (const Instruction &instruction : program.instructions) {
    if (instruction.outputs && step.outputs == 0)
      continue;
    NamedRange range(device, instruction.name.c_str());
    if (const auto *kernel = std::get_if<Kernel>(&instruction.work))
      device.launch(*kernel, step);
    else if (const auto *collective = std::get_if<Collective>(&instruction.work))
      issue(*collective, step);
    else
      tracer->record(instruction.name, std::get<Probe>(instruction.work));
  }
  if (team.rank == 0 && step.outputs > 0) {
    NamedRange range(device, "sample");
    device.launch(sample, step);
  }
}

void Executor::issue(const Collective &collective, const StepView &step) {
  const View &in = collective.in, &out = collective.out;
  int64_t rows = in.rows(step);
  if (collective.kind == Collective::Kind::AllReduce) {
    communicator->allReduce(in.data, out.data, rows * in.stride, in.type);
    return;
  }

  // A rank's columns are not contiguous, so they travel as blocks of whole rows in `staging`.
  bool gathers = collective.kind == Collective::Kind::AllGather;
  for (int rank = 0; rank < team.size; ++rank)
    counts[rank] = rows * strideFor(collective.columns[rank], in.type);
  if (gathers)
    communicator->allGather(in.data, collective.staging.data, counts, in.type);
  View block = collective.staging, columns = gathers ? out : in;
  for (int rank = 0; rank < team.size; ++rank) {
    block.width = columns.width = collective.columns[rank];
    block.stride = strideFor(block.width, in.type);
    if (block.width > 0)
      device.launch(gathers ? Copy{block, columns} : Copy{columns, block}, step);
    block.data += counts[rank] * sizeOf(in.type);
    columns.data += columns.width * sizeOf(in.type);
  }
  if (!gathers)
    communicator->reduceScatter(collective.staging.data, out.data, counts, in.type);
}

} // namespace kerf::runtime
