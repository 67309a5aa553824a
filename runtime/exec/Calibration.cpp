#include "exec/Calibration.h"

#include "comm/ThreadGroup.h"
#include "exec/LocalRanks.h"
#include "format/Json.h"
#include "hal/Plugins.h"
#include "support/Machine.h"

#include <chrono>
#include <cmath>
#include <future>

namespace kerf::runtime {
namespace {

using OrderedJson = nlohmann::ordered_json;

/// Far more than any cache, over all the ranks of a host.
constexpr int64_t kWeightBytes = 1 << 30;
constexpr int64_t kMostRows = 2048, kLargeMessage = 1 << 21;

/// One rank's measurements. All ranks of the process group run the same steps at the same time.
class Gauge {
public:
  Gauge(Target target, ProcessGroup &group)
      : group(group), isCpu(target == Target::Cpu), device(startDevice(target, {}, group, 1, 0)),
        memory(isCpu ? totalMemory() : device->memory().free) {}

  OrderedJson measure() {
    Linear tiny = makeLinear(32, DType::BF16);
    double launch = time([&] { repeat(200, tiny, 1); }) / 200;
    // A slow device is measured on less, so that it ends in seconds.
    int64_t size = 64, most = isCpu ? 2048 : 8192;
    for (; size < most; size *= 2)
      if (Linear probe = makeLinear(size, DType::BF16);
          slowest([&] { repeat(1, probe, 1); }) > 0.002)
        break;
    int64_t bytes = size * size * 2;
    int64_t count =
        size < most ? 1
                    : std::max<int64_t>(kWeightBytes / bytes / (isCpu ? group.localSize : 1), 4);
    std::vector<Linear> stack{makeLinear(size, DType::BF16)};
    while (std::ssize(stack) < count)
      stack.emplace_back(stack.front()).weight = makeMatrix(size, DType::BF16);
    auto readAll = [&] {
      for (const Linear &linear : stack)
        repeat(1, linear, 1);
    };
    double together = time(readAll),
           alone = time([&] { group.localRank == 0 ? readAll() : void(); });
    return {{"name", isCpu ? processorName() : device->describe()},
            {"memory", memory},
            {"bytes_per_s", static_cast<double>(count * bytes) / (isCpu ? alone : together)},
            {"shared_bytes_per_s", static_cast<double>(count * bytes * group.localSize) / together},
            {"flops", flopsOf(stack)},
            {"flops_f32", flopsOf({makeLinear(size, DType::F32)})},
            {"launch_s", launch}};
  }

  /// Between the members of `group`.
  OrderedJson measureLink(ProcessGroup &subgroup) {
    Communicator &link = device->connect(subgroup, /*relays=*/false);
    std::byte *in = zeros(4 * kLargeMessage), *out = zeros(4 * kLargeMessage);
    double small = time([&] {
      for (int turn = 0; turn < 50; ++turn)
        link.allReduce(in, out, 1024, DType::F32);
    });
    double large = time([&] { link.allReduce(in, out, kLargeMessage, DType::F32); });
    return {{"latency_s", small / 50 / std::log2(subgroup.size)},
            {"bytes_per_s", 2.0 * (subgroup.size - 1) / subgroup.size * 4 * kLargeMessage / large}};
  }

private:
  std::byte *zeros(int64_t bytes) {
    std::byte *data = device->allocate(bytes);
    device->upload(data, std::vector<char>(bytes).data(), bytes);
    return data;
  }

  /// GPUs run faster on zeros than on real weights, so these vary.
  Matrix makeMatrix(int64_t size, DType type) {
    std::vector<float> values(size + 64);
    for (size_t index = 0; index < values.size(); ++index)
      values[index] = std::sin(static_cast<float>(index * index)) / 64;
    std::vector<std::byte> row(values.size() * sizeOf(type));
    convert(DType::F32, values.data(), type, row.data(), std::ssize(values));
    auto read = [&](int64_t first, int64_t count, std::byte *to, int64_t stride) {
      for (int64_t index = 0; index < count; ++index)
        std::copy_n(&row[(first + index) % 64 * sizeOf(type)], size * sizeOf(type),
                    to + index * stride * sizeOf(type));
    };
    return device->loadMatrix({nullptr, size, size, type}, read);
  }

  Linear makeLinear(int64_t size, DType type) {
    DType activations = isCpu ? DType::F32 : type;
    auto view = [&] {
      return View{zeros(mostRows() * size * sizeOf(activations)), size, size, activations};
    };
    Linear linear{view(), makeMatrix(size, type), nullptr, view()};
    device->prepare(linear, {mostRows(), mostRows(), 1, 1});
    return linear;
  }

  int64_t mostRows() const { return isCpu ? 128 : kMostRows; }

  void repeat(int count, const Linear &linear, int64_t rows) {
    StepView step;
    step.rows = static_cast<int32_t>(rows);
    while (count-- > 0)
      device->launch(linear, step);
  }

  double flopsOf(const std::vector<Linear> &stack) {
    int64_t rows = 16;
    while (rows < mostRows() && slowest([&] { repeat(1, stack[0], rows); }) < 0.02)
      rows *= 2;
    size_t turn = 0;
    double seconds = time([&] { repeat(1, stack[turn++ % stack.size()], rows); });
    return 2 * static_cast<double>(rows * stack[0].weight.rows * stack[0].weight.columns) / seconds;
  }

  double once(const std::function<void()> &work) {
    device->download(nullptr, nullptr, 0);
    group.barrier();
    auto start = std::chrono::steady_clock::now();
    work();
    device->download(nullptr, nullptr, 0);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  /// The same on all ranks, so that they can branch on it. A run may be cold or disturbed, so each
  /// rank gives its best of three.
  double slowest(const std::function<void()> &work) {
    double own = std::min({once(work), once(work), once(work)});
    return 1e-9 *
           static_cast<double>(std::ranges::max(exchangeNumbers(group, std::llround(1e9 * own))));
  }

  /// The median of runs that take about half a second in all.
  double time(const std::function<void()> &work) {
    std::vector<double> runs(
        static_cast<size_t>(std::clamp(0.5 / (slowest(work) + 1e-9), 3.0, 41.0)));
    std::ranges::generate(runs, [&] { return once(work); });
    std::ranges::sort(runs);
    return runs[runs.size() / 2] + 1e-9;
  }

  ProcessGroup &group;
  bool isCpu;
  std::unique_ptr<Device> device;
  int64_t memory;
};

std::string calibrateOn(Target target, ProcessGroup &group) {
  // The device goes before the process groups that it has joined.
  std::vector<std::unique_ptr<ProcessGroup>> subgroups;
  Gauge gauge(target, group);
  OrderedJson own = gauge.measure(), profile = {{"version", 1}, {"source", "measured"}};
  OrderedJson shared = own["shared_bytes_per_s"];
  own.erase("shared_bytes_per_s");
  std::vector<std::string> all = group.exchange(own.dump());
  if (target == Target::Cpu) {
    profile["host"] = {
        {"cores", group.localSize}, {"bytes_per_s", shared}, {"memory", own["memory"]}};
    own.erase("memory");
    all = {own.dump()};
  }
  for (const std::string &device : all)
    profile["devices"].push_back(OrderedJson::parse(device));

  std::vector<int64_t> sizes = exchangeNumbers(group, group.localSize),
                       places = exchangeNumbers(group, group.localRank);
  for (int rank = 0; rank < group.size; ++rank)
    if (sizes[rank] != sizes[0] || places[rank] != rank % sizes[0])
      fail(ErrorCode::InvalidArgument,
           "calibration needs equally many consecutive ranks on each host");
  Mesh hosts{{group.localSize, group.size / group.localSize, 1, 1}};
  for (auto [key, axis] : {std::pair("link", MeshAxis::Tp), {"network", MeshAxis::Cp}})
    if (hosts[axis] > 1)
      profile[key] =
          gauge.measureLink(*subgroups.emplace_back(group.split(hosts.groupOf(group.rank, axis))));
  if (group.size > group.localSize)
    profile["devices_per_node"] = group.localSize;
  return group.rank == 0 ? profile.dump(2) + "\n" : "";
}

} // namespace

std::string calibrate(Target target) {
  std::vector<std::unique_ptr<ProcessGroup>> processGroups;
  if (isUnderMpiLauncher())
    processGroups.push_back(loadMpiPlugin().join(nullptr));
  else
    processGroups =
        createThreadGroups(target == Target::Cpu ? availableCores() : loadCudaPlugin().countGpus(),
                           /*spins=*/true);
  std::vector<std::future<std::string>> results;
  results.reserve(processGroups.size());
  for (const std::unique_ptr<ProcessGroup> &group : processGroups) {
    results.push_back(std::async(std::launch::async, [&] {
      try {
        return calibrateOn(target, *group);
      } catch (const std::exception &) {
        throw abandon(*group);
      }
    }));
  }
  return results.front().get();
}

} // namespace kerf::runtime
