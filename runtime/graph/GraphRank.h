// One rank of a graph: its device and weights, and the walk through its nodes.
#pragma once

#include "exec/LocalRanks.h"
#include "graph/Call.h"

namespace kerf::runtime {

class GraphRank {
public:
  /// All ranks succeed, or all throw the same error.
  GraphRank(const Model &model, const EngineOptions &options, ProcessGroup &group, int threads);

  /// All ranks call it with the same inputs. Only rank 0 returns the outputs.
  std::vector<HostTensor> run(const std::vector<HostTensor> &inputs);

  std::unique_ptr<Device> device;

private:
  void load(const Model &model, const std::string &stored);
  void evaluate(std::vector<Tensor> &values);

  ProcessGroup &group;
  std::optional<Workspace> space;
  Communicator *communicator = nullptr;
  std::vector<Node> nodes;
  std::vector<int32_t> outputs;
  /// For each value, the index of the last node that reads it.
  std::vector<size_t> lastUses;
  bool communicates = false;
  int64_t *faultWord = nullptr;
};

} // namespace kerf::runtime
