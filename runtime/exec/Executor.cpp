#include "exec/Executor.h"

#include "exec/Tracer.h"

#include <bit>

namespace kerf::runtime {
namespace {

using FaultWords = std::array<int64_t, 2>;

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

StepLimits limitsOf(const View &result, StepLimits limits) {
  // Few sizes, since a device keeps the scratch memory of each.
  if (result.count >= 0)
    limits.rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(result.count));
  if (result.share == Share::AllReplicas) {
    limits.rows *= limits.replicas;
    limits.outputs *= limits.replicas;
  }
  return limits;
}

} // namespace

Executor::Executor(ProcessGroup &group, Device &device)
    : device(device), fault(reinterpret_cast<int64_t *>(device.allocate(sizeof(FaultWords)))),
      group(group) {
  lowerFlag();
}

void Executor::lowerFlag() {
  FaultWords none{};
  device.upload(reinterpret_cast<std::byte *>(fault), none.data(), sizeof(none));
}

void Executor::prepare(const BoundProgram &program, const StepLimits &limits) {
  for (const Instruction &instruction : program.instructions)
    if (const auto *kernel = std::get_if<Kernel>(&instruction.work))
      device.prepare(*kernel, limitsOf(resultOf(*kernel), limits));
}

void Executor::runLoading(const fb::Program &program, const Surroundings &where) {
  BoundProgram loading = bindLoading(program, where);
  for (Instruction &instruction : loading.instructions)
    std::get<std::unique_ptr<StridedWork>>(instruction.work)->launch(device, {});
  device.download(nullptr, nullptr, 0);
  checkFault(loading);
}

void Executor::checkFault(const BoundProgram &program) {
  FaultWords words{};
  if (program.mayFault)
    device.download(words.data(), reinterpret_cast<std::byte *>(fault), sizeof(words));
  auto [code, value] = words;
  if (code == 0)
    return;
  lowerFlag();
  const auto &work =
      *std::get<std::unique_ptr<StridedWork>>(program.instructions.at(code - 1).work);
  throw InputRefused(work.faultSuffix.empty() ? work.fault
                                              : cat(work.fault, value, work.faultSuffix));
}

void Executor::issue(std::span<Pass> passes, Steps steps, const std::function<void()> &beforeSend) {
  takesTurns = passes.size() > 1;
  // The first half is always a turn ahead, so the second finds its keys in the cache.
  while (passes.back().next < passes.back().program->instructions.size())
    for (Pass &pass : passes)
      advance(pass, steps, beforeSend);
  exchange.joinAll();
}

void Executor::advance(Pass &pass, Steps steps, const std::function<void()> &beforeSend) {
  std::vector<Instruction> &instructions = pass.program->instructions;
  while (pass.next < instructions.size()) {
    auto &[name, work, only, owner, hasWindowPages] = instructions[pass.next++];
    if (only != Steps::All && only != steps)
      continue;
    group.checkAbandoned();
    NamedRange range(device, name.c_str());
    if (const auto *kernel = std::get_if<Kernel>(&work)) {
      bool isFused = launchWithNext(*kernel, pass);
      if (!isFused)
        launch(*kernel, hasWindowPages, *pass.step);
      if (isFused || std::holds_alternative<Linear>(*kernel))
        expectNextWeight(pass);
      if (pass.score && std::holds_alternative<LocalArgmax>(*kernel))
        launch(*pass.score, false, *pass.step);
    } else if (const auto *strided = std::get_if<std::unique_ptr<StridedWork>>(&work)) {
      (*strided)->launch(device, pass.step->view((*strided)->rows.share));
    } else if (const auto *await = std::get_if<Await>(&work)) {
      exchange.finish(std::get<Collective>(instructions[await->start].work), *pass.step);
    } else if (const auto *probe = std::get_if<Probe>(&work)) {
      if (tracer) // The warm-up has none.
        tracer->record(name, *probe,
                       pass.step->rows(probe->buffer.share, probe->buffer.outputs).numbers);
    } else {
      if (std::get<Collective>(work).kind == Collective::Kind::Send)
        beforeSend();
      communicate(std::get<Collective>(work), pass);
      if (takesTurns)
        return;
    }
  }
}

bool Executor::launchWithNext(const Kernel &kernel, Pass &pass) {
  const std::vector<Instruction> &all = pass.program->instructions;
  if (pass.next == all.size() || all[pass.next].steps != all[pass.next - 1].steps)
    return false;
  const auto *linear = std::get_if<Linear>(std::get_if<Kernel>(&all[pass.next].work));
  if (!linear || !linear->isFused || linear->in != resultOf(kernel) ||
      !device.launchFused(kernel, *linear, pass.step->view(linear->out.share)))
    return false;
  ++pass.next;
  return true;
}

void Executor::expectNextWeight(const Pass &pass) {
  for (const Instruction &later : std::span(pass.program->instructions).subspan(pass.next)) {
    if (const auto *linear = std::get_if<Linear>(std::get_if<Kernel>(&later.work))) {
      device.expect(linear->weight);
      return;
    }
  }
}

void Executor::communicate(Collective &collective, Pass &pass) {
  std::span rest = std::span(pass.program->instructions).subspan(pass.next);
  expectNextWeight(pass);
  const auto *next = rest.empty() ? nullptr : &rest.front().work;
  auto launchNorm = [&](const Norm &norm) {
    ++pass.next;
    if (!launchWithNext(norm, pass))
      launch(norm, /*hasWindowPages=*/false, *pass.step);
  };
  if (const auto *norm = std::get_if<Norm>(std::get_if<Kernel>(next));
      norm && collective.isFused && !tracer &&
      exchange.runFused(collective, *norm, *pass.step, std::cref(launchNorm)))
    return;
  const auto *await = std::get_if<Await>(next);
  bool hasTime = takesTurns || !await || await->start + 1 != pass.next;
  exchange.start(collective, *pass.step, collective.isDetached && hasTime);
  if (!collective.isDetached)
    exchange.finish(collective, *pass.step);
}

void Executor::launch(const Kernel &kernel, bool hasWindowPages, const LocalStep &step) {
  const View &out = resultOf(kernel);
  if (step.count(out) == 0)
    return;
  StepView own = step.view(out.share);
  if (hasWindowPages)
    own.firstPages = own.firstWindowPages;
  if (const auto *copy = std::get_if<Copy>(&kernel); copy && copy->in.share != out.share)
    device.launch(Copy{copy->in, out, step.rows(out.share, out.outputs).picksOnDevice}, own);
  else
    device.launch(kernel, own);
}

} // namespace kerf::runtime
