// Turns a stored program into kernels and collectives with device pointers.
#pragma once

#include "exec/Arenas.h"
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
  /// Whether its pages are in the pool for windows.
  bool hasWindowPages = false;
};

/// An input or an output of a graph: dense elements of `buffer`'s type, or integers.
struct Port {
  View buffer;
  /// Of an output.
  Shape shape;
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
  /// Whether an instruction may raise the fault flag. Its code is one more than its index.
  bool mayFault = false;
  std::vector<Port> inputs, outputs;
  /// If present, it ends early, with the value of this size in its one output.
  std::optional<int> measures;

  bool communicatesAlong(MeshAxis axis) const {
    return std::ranges::any_of(instructions, [&](const Instruction &each) {
      const auto *collective = std::get_if<Collective>(&each.work);
      return collective && collective->axis == axis;
    });
  }
};

/// What a rank's programs are bound to.
struct Surroundings {
  const Mesh &mesh;
  int rank;
  Parameters &parameters;
  Device &device;
  /// The words of a FaultFlag.
  int64_t *fault;
  /// Unless it is set, the probes and all that only they need are left out.
  bool traced = false;
};

/// The instructions that fill in computed parameters, and so run once, at load.
BoundProgram bindLoading(const fb::Program &program, const Surroundings &where);

/// All others. It checks that every kernel's operands fit.
BoundProgram bindProgram(const fb::Program &program, const Surroundings &where,
                         const Arenas &arenas, const Sizes &sizes = {});

} // namespace kerf::runtime
