// Turns a stored program into kernels and collectives with device pointers.
#pragma once

#include "core/Weights.h"

namespace kerf::fb {
struct Probe;
struct Program;
} // namespace kerf::fb

namespace kerf::runtime {

struct Collective {
  enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter };

  Kind kind;
  View in, out;
  /// For the last two kinds: each rank's columns, and room for their blocks.
  std::vector<int64_t> columns;
  View staging;
};

struct Probe {
  /// In the stored program, which must outlive it.
  const fb::Probe *stored;
  View buffer;
};

struct Instruction {
  std::string name;
  /// Whether it computes only the step's outputs, and so is skipped in a step without any.
  bool outputs = false;
  std::variant<Kernel, Collective, Probe> work;
};

/// An attention's `cache` is still null.
struct BoundProgram {
  std::vector<Instruction> instructions;
  View logits;
};

/// The bytes of the parameters and the arenas.
int64_t memoryNeeded(const fb::Program &program, const StepLimits &limits, bool traced);

/// Allocates the arenas, loads the parameters, and checks that every kernel's operands fit.
/// Unless `traced`, it leaves out the probes and all that only they need.
BoundProgram bindProgram(const fb::Program &program, const StepLimits &limits, const Team &team,
                         const WeightSource &weights, Device &device, bool traced);

/// The elements from one row to the next in a buffer of `width` columns.
int64_t strideFor(int64_t width, DType type);

} // namespace kerf::runtime
