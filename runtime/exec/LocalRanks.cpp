#include "exec/LocalRanks.h"

#include "comm/ThreadGroup.h"
#include "cpu/CpuDevice.h"
#include "format/Packed.h"
#include "hal/Plugins.h"
#include "support/Machine.h"
#include "support/Numbers.h"

#include <numeric>

namespace kerf::runtime {
namespace {

std::unique_ptr<Device> createDevice(Target target, const EngineOptions &options,
                                     ProcessGroup &group, int threads, int64_t weightBytes) {
  if (target != Target::Cuda && !options.gpus.empty())
    fail(ErrorCode::InvalidArgument,
         "GPUs were named, but the bundle is for the CPU; compile it with --target cuda");
  DeviceOptions given{.threads = threads, .gpus = options.gpus, .weightBytes = weightBytes};
  given.startSeconds = std::max(given.startSeconds, options.timeoutSeconds);
  return target == Target::Cpu ? createCpuDevice(group, given)
                               : loadCudaPlugin().createDevice(group, given);
}

/// Refuses before loading: on the CPU, running out would end with the kernel killing the process.
void checkRoom(const Device &device, MemoryInfo memory, const std::vector<int64_t> &needs,
               int rank) {
  int64_t average = std::reduce(needs.begin(), needs.end()) / std::ssize(needs);
  int64_t needed = std::max(needs[rank], memory.sharers > 1 ? average * memory.sharers : 0);
  if (needed > memory.free)
    fail(ErrorCode::OutOfMemory, "the weights and activations",
         memory.sharers > 1 ? cat(" of ", memory.sharers, " ranks") : "", " need ",
         formatBytes(needed), " of memory, and ", device.describe(), " has ",
         formatBytes(memory.free), " free; use more devices or a 16-bit --dtype");
}

/// The ranks that read one copy of the weights share the work of reading all of it.
std::string identifyWeights(ProcessGroup &group, const WeightSource *weights) {
  std::vector<std::string> copies = group.exchange(weights ? cat(weights->fingerprint()) : "");
  const std::string &own = copies[group.rank];
  auto readers = static_cast<int>(std::ranges::count(copies, own));
  if (readers == group.size)
    return own;
  auto share = static_cast<int>(std::count(copies.begin(), copies.begin() + group.rank, own));
  uint64_t part = 0, sum = 0;
  together(group, [&] { part = weights ? weights->checksum(share, readers) : 0; });
  for (int rank = 0; int64_t each : exchangeNumbers(group, static_cast<int64_t>(part)))
    sum += copies[rank++] == own ? each : 0;
  return cat(sum);
}

/// Processes may have been started with different files or options.
void checkAlike(ProcessGroup &group, const Model &model, const EngineOptions &options) {
  std::array<std::pair<const char *, std::string>, 3> facts{
      {{"another bundle", cat(model.bundle.fingerprint())},
       {"other weights", identifyWeights(group, model.weights.get())},
       {"other limits or options",
        cat(options.keepLogits, options.trace.has_value(), " ", options.maxContext, " ",
            options.maxBatch, " ", options.stepTokens)}}};
  for (const auto &[difference, own] : facts) {
    std::vector<std::string> all = group.exchange(own);
    if (auto odd = std::ranges::adjacent_find(all, std::not_equal_to()); odd != all.end())
      fail(ErrorCode::InvalidArgument, "rank ", odd - all.begin() + 1, " has ", difference,
           " than rank 0; all ranks need the same");
  }
}

} // namespace

Model::Model(const EngineOptions &options, ModelKind kind) : bundle(options.bundle) {
  if (bundle.manifest().kind != kind)
    fail(ErrorCode::InvalidArgument, options.bundle.string(),
         kind == ModelKind::Graph
             ? " is a language model, which takes --tokens"
             : " is no language model; it takes --inputs and --outputs, or kerf_graph_run");
  if (bundle.needsUpgrade())
    fail(ErrorCode::InvalidFile, options.bundle.string(),
         " is a graph of Kerf 0.1.0; upgrade it once with 'kerf-compile ", options.bundle.string(),
         " -o NEW'");
  if (options.randomWeights && !(options.weights.empty() && options.tensors.empty()))
    fail(ErrorCode::InvalidArgument, "give a folder of weights or random weights, not both");
  if (std::vector<StoredTensor> all = options.tensors; !all.empty()) {
    if (!options.weights.empty())
      for (Checkpoint stored(options.weights); const auto &[name, tensor] : stored.all())
        all.push_back(tensor);
    weights = std::make_shared<WeightSource>(
        Checkpoint(options.weights.empty() ? "memory" : options.weights, all), /*isForeign=*/true);
    return;
  }
  const auto &folder = options.weights.empty() ? bundle.manifest().weights : options.weights;
  if (folder.empty() && !options.randomWeights && bundle.manifest().needsWeights)
    fail(ErrorCode::InvalidArgument, options.bundle.string(),
         " was compiled without weights; give --weights DIR or --random-weights");
  if (options.randomWeights || folder.empty())
    weights = std::make_shared<WeightSource>();
  else if (!options.weights.empty() || !bundle.manifest().packed)
    weights = std::make_shared<WeightSource>(Checkpoint(folder), !options.weights.empty());
}

std::shared_ptr<const WeightSource> Model::weightsOf(int rank) const {
  const Manifest &manifest = bundle.manifest();
  return weights ? weights
                 : std::make_shared<WeightSource>(
                       Checkpoint(manifest.weights, readPackedFile(manifest, rank)), false);
}

LocalRanks::LocalRanks(const EngineOptions &options, ModelKind kind) {
  int cores = availableCores();
  if (options.launch == Launch::Threads && options.mpiCommunicator)
    fail(ErrorCode::InvalidArgument, "an MPI communicator was given, but the launch is by threads");
  bool wantsMpi = options.launch == Launch::Mpi || options.mpiCommunicator;
  if (wantsMpi || (options.launch == Launch::Auto && isUnderMpiLauncher()))
    processGroups.push_back(loadMpiPlugin().join(options.mpiCommunicator));
  // Batch systems start even a single process through a launcher.
  if (wantsMpi || (!processGroups.empty() && processGroups[0]->size > 1)) {
    ProcessGroup &group = *processGroups[0];
    together(group, [&] { model = std::make_unique<Model>(options, kind); });
    checkAlike(group, *model, options);
    if (const Mesh &mesh = model->bundle.manifest().mesh; mesh.ranks() != group.size)
      fail(ErrorCode::InvalidArgument, "the bundle has ", mesh.ranks(), " ranks, but MPI started ",
           group.size, " processes; use mpirun -n ", mesh.ranks(), " for the mesh ", mesh.str());
    // A launcher that binds processes has already shared out the cores.
    cores = isBoundToCores() ? cores : cores / group.localSize;
    threads = options.threads ? options.threads : std::max(cores, 1);
  } else {
    model = std::make_unique<Model>(options, kind);
    int ranks = model->bundle.manifest().mesh.ranks();
    threads = std::max(options.threads ? options.threads : cores, ranks);
    processGroups = createThreadGroups(ranks, /*spins=*/threads <= cores);
  }
  // A step of a large model can take minutes on a CPU.
  double usual = model->bundle.manifest().target == Target::Cuda ? 120 : 1200;
  timeoutSeconds = options.timeoutSeconds > 0 ? options.timeoutSeconds : usual;
}

std::unique_ptr<Device> startDevice(Target target, const EngineOptions &options,
                                    ProcessGroup &group, int threads, int64_t weightBytes,
                                    int64_t arenaBytes) {
  std::unique_ptr<Device> device;
  together(group, [&] { device = createDevice(target, options, group, threads, weightBytes); });
  std::vector<int64_t> needs = exchangeNumbers(group, weightBytes + arenaBytes);
  together(group, [&] { checkRoom(*device, device->memory(), needs, group.rank); });
  return device;
}

void untilOneFails(ProcessGroup &group, const std::function<void()> &work) {
  try {
    work();
  } catch (const std::exception &) {
    throw abandon(group);
  }
  group.barrier();
}

Error abandon(ProcessGroup &group) {
  Error own = onRank(group, currentError());
  group.abandon(own);
  try {
    group.checkAbandoned();
  } catch (const Error &first) {
    return first;
  }
  return own;
}

} // namespace kerf::runtime
