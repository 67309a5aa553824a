#include "serve/GraphRank.h"

#include "format/Program_generated.h"

namespace kerf::runtime {

GraphRank::GraphRank(const Model &model, const EngineOptions &options, ProcessGroup &group,
                     int threads)
    : manifest(model.bundle.manifest()),
      replica(group.split(manifest.mesh.groupOf(group.rank, MeshAxis::Tp))) {
  int64_t bytes = 0;
  together(group, [&] {
    stored = model.bundle.readProgram(group.rank);
    requireIntact(program().inputs(), "its program is not that of a graph");
    bytes = Parameters::memoryNeeded(program());
    weights = model.weightsOf(group.rank);
    for (const fb::Parameter *parameter : *program().parameters())
      weights->check(*parameter);
  });
  device = startDevice(manifest.target, options, group, threads, bytes);
  untilOneFails(group, [&] {
    parameters = std::make_unique<Parameters>(program(), *weights, *device, group);
    executor = std::make_unique<Executor>(group, *device);
    Surroundings where{manifest.mesh, group.rank, *parameters, *device, executor->fault};
    executor->runLoading(program(), where);
    runner = std::make_unique<GraphRunner>(program(), where, *replica, *executor);
  });
  bool communicates =
      std::ranges::any_of(*program().instructions(), [](const fb::Instruction *each) {
        return each->operation_as_AllReduce() || each->operation_as_AllGather() ||
               each->operation_as_ReduceScatter();
      });
  if (replica->size > 1 || communicates)
    together(group,
             [&] { executor->connect(MeshAxis::Tp, device->connect(*replica, /*relays=*/false)); });
}

const fb::Program &GraphRank::program() const { return *fb::GetProgram(stored.data()); }

} // namespace kerf::runtime
