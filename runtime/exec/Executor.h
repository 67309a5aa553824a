// Issues the instructions of bound programs to one rank's device.
#pragma once

#include "exec/Exchange.h"

namespace kerf::runtime {

class Tracer;

class Executor {
public:
  /// A program on its way through a step.
  struct Pass {
    BoundProgram *program = nullptr;
    const LocalStep *step = nullptr;
    /// If present, it runs right after the local argmax, whose logits then give up their memory.
    const Score *score = nullptr;
    size_t next = 0;
  };

  Executor(ProcessGroup &group, Device &device);

  void connect(MeshAxis axis, Communicator &ranks) { exchange.connect(axis, ranks); }
  Communicator &along(MeshAxis axis) const { return exchange.ranksAlong(axis); }
  /// Sets aside what its kernels need. A graph's have no limits but their own rows.
  void prepare(const BoundProgram &program, const StepLimits &limits = {});

  /// Several passes take turns at each collective. It calls `beforeSend` before each send.
  void issue(
      std::span<Pass> passes, Steps steps = Steps::All,
      const std::function<void()> &beforeSend = [] {});
  /// Throws InputRefused if a kernel met a bad index, id or divisor, and lowers the flag.
  void checkFault(const BoundProgram &program);
  /// Runs those instructions of `program` that depend only on weights.
  void runLoading(const fb::Program &program, const Surroundings &where);

  Device &device;
  /// For the programs' FaultFlag.
  int64_t *const fault;
  /// For programs that were bound with their probes.
  Tracer *tracer = nullptr;

private:
  void lowerFlag();
  /// Runs to the end or, if another pass takes turns with it, past its next collective.
  void advance(Pass &pass, Steps steps, const std::function<void()> &beforeSend);
  /// Runs `kernel` and the instruction after it as one, if the device gains by that.
  bool launchWithNext(const Kernel &kernel, Pass &pass);
  void expectNextWeight(const Pass &pass);
  void communicate(Collective &collective, Pass &pass);
  void launch(const Kernel &kernel, bool hasWindowPages, const LocalStep &step);

  ProcessGroup &group;
  Exchange exchange{device};
  bool takesTurns = false;
};

} // namespace kerf::runtime
