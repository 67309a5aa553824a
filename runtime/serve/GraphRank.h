// One rank of a graph: it loads in step with the others, and then runs its replica's inputs.
#pragma once

#include "exec/GraphRunner.h"
#include "exec/LocalRanks.h"

namespace kerf::runtime {

class GraphRank {
public:
  /// All ranks succeed, or all throw the same error.
  GraphRank(const Model &model, const EngineOptions &options, ProcessGroup &group, int threads);

  const fb::Program &program() const;
  std::string describeDevice() const { return device->describe(); }

  /// As GraphRunner's.
  std::vector<HostTensor> run(const std::vector<HostTensor> &inputs) {
    return runner->run(inputs, manifest.outputs);
  }

private:
  const Manifest &manifest;
  std::string stored;
  // Each uses those before it.
  std::unique_ptr<ProcessGroup> replica;
  std::shared_ptr<const WeightSource> weights;
  std::unique_ptr<Device> device;
  std::unique_ptr<Parameters> parameters;
  std::unique_ptr<Executor> executor;
  std::unique_ptr<GraphRunner> runner;
};

} // namespace kerf::runtime
