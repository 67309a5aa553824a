// Runs one rank of a graph. It binds the program once for each set of sizes.
#pragma once

#include "exec/Executor.h"

namespace kerf::runtime {

class GraphRunner {
public:
  /// `replica` has the ranks that run the same inputs.
  GraphRunner(const fb::Program &program, const Surroundings &where, ProcessGroup &replica,
              Executor &executor);

  /// All of the replica's ranks call it with the same inputs, and all throw InputRefused if one
  /// does. Only the first returns the outputs, as floats or integers like those of `specs`.
  std::vector<HostTensor> run(const std::vector<HostTensor> &inputs,
                              const std::vector<TensorSpec> &specs);

private:
  struct Binding {
    BoundProgram program;
    int64_t runs = 0;
    std::function<void()> replay;
  };

  void refuseTogether(const std::function<void()> &work);
  Binding &bind(const Sizes::Given &given);
  void reserve(int64_t bytes);
  void issue(Binding &binding);
  void upload(const HostTensor &input, const Port &port);
  HostTensor download(const Port &port, bool isOfFloats);

  const fb::Program &program;
  Surroundings where;
  ProcessGroup &replica;
  Executor &executor;
  /// Of no rows, since each buffer has its own.
  LocalStep step;
  /// The arenas of all bindings take turns in it.
  std::byte *memory = nullptr;
  int64_t capacity = -1;
  std::map<Sizes::Given, Binding> bindings;
};

} // namespace kerf::runtime
