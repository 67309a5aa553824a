// Turns a stored program into kernels and collectives with device pointers.
#pragma once

#include "exec/StridedWork.h"
#include "format/Mesh.h"

#include <bitset>

namespace kerf::fb {
struct Probe;
} // namespace kerf::fb

namespace kerf::runtime {

/// Each is the table of that name in Program.fbs.
struct Collective {
  enum class Kind : uint8_t {
    AllReduce,
    AllGather,
    ReduceScatter,
    GatherRows,
    ScatterRows,
    Send,
    Receive,
    GatherWeight
  };

  Kind kind;
  MeshAxis axis;
  View in, out;
  /// Each rank's columns, or its words of a weight.
  std::vector<int64_t> columns;
  View staging;
  /// Whether an Await ends it.
  bool isDetached = false;
  bool isFused = false;

  // While it runs:
  std::vector<int64_t> counts;
  int64_t ticket = 0;
};

struct Await {
  /// The index of its instruction.
  size_t start;
};

struct Probe {
  /// In the stored program, which must outlive it.
  const fb::Probe *stored;
  /// Of ids, it says only which rows they are.
  View buffer;
};

/// As in Program.fbs.
enum class Steps : uint8_t { All, Greedy, WithLogits };

struct Instruction {
  std::string name;
  std::variant<Kernel, Collective, Await, Probe, std::unique_ptr<StridedWork>> work;
  Steps steps = Steps::All;
  /// The earlier instruction whose state it reads, if it keeps none of its own.
  std::optional<size_t> stateOwner;
};

/// The kernels' state is not yet placed.
struct BoundProgram {
  std::vector<Instruction> instructions;
  /// Null before the last stage.
  View logits;
  /// Null if greedy steps compute the logits too.
  View candidates;
  /// A bit for each Share that a buffer has.
  std::bitset<4> shares;
  /// If present, a word on the device: 0, or one more than an instruction that met a bad index.
  std::byte *fault = nullptr;
};

/// The bytes of the arenas.
int64_t arenaBytes(const fb::Program &program, const StepLimits &limits, bool traced);

/// Allocates the arenas, and checks that every kernel's operands fit. Unless `traced`, it leaves
/// out the probes and all that only they need.
BoundProgram bindProgram(const fb::Program &program, const StepLimits &limits, const Mesh &mesh,
                         int rank, Parameters &parameters, Device &device, bool traced);

/// The elements from one row to the next in a buffer of `width` columns.
int64_t strideFor(int64_t width, DType type);

} // namespace kerf::runtime
