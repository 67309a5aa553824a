// Predicts the times and memory of a plan, without partitioning it.
#pragma once

#include "kerf/Planning/RankLoads.h"
#include "kerf/Planning/Roofline.h"

#include <functional>

namespace kerf {

/// The requests that the engine runs at once in a replica, unless it is told otherwise.
constexpr int64_t kDefaultBatch = 64;

enum class Objective : uint8_t { Latency, Throughput };

struct Workload {
  /// The tokens of each request, and the requests that run at once over all replicas.
  int64_t prompt = 1, generate = 0, batch = 1;
  Objective objective = Objective::Latency;
};

/// The same model with smaller weights.
struct NarrowerModel {
  /// What a user would do to get it.
  std::string remedy;
  std::vector<ModelWork> works;
};

struct Problem {
  /// One for each way of detecting that may be chosen, the plainest first.
  std::vector<ModelWork> works;
  Hardware hardware;
  Workload workload;
  int64_t minLocalSize = 1;
  bool shardWeights = false, overlap = false;
  /// Called only if nothing fits. The least narrow comes first.
  std::function<std::vector<NarrowerModel>()> findNarrower;
};

/// Which devices the ranks get. The last is the largest, matched to the shares as loading does.
enum class Placement : uint8_t { Largest, Fastest, ByShares };

struct Layout {
  Mesh mesh;
  /// An index into the problem's works.
  int work = 0;
  bool wholeGroups = false;
  /// Empty for equal shares, and for the default stages.
  std::vector<int64_t> split, stages;
  Placement placement = Placement::Largest;

  bool operator==(const Layout &) const = default;
};

/// In bytes. `reserve` is what the driver, the libraries and the runtime keep.
struct RankMemory {
  int rank = 0, device = 0;
  double weights = 0, cache = 0, arena = 0, reserve = 0, capacity = 1;

  double needed() const { return weights + cache + arena + reserve; }
  double load() const { return needed() / capacity; }
};

struct MemoryUse {
  RankMemory peak;
  /// With the workload's batch, and within the model's own limit.
  int64_t longestContext = 0;
  /// Of the workload's length, over all replicas.
  int64_t mostRequests = 0;

  bool fits() const { return peak.load() <= 1; }
};

/// In seconds.
struct Times {
  /// Of one prompt alone, of all the batch's, and of a step of decoding.
  double firstToken = 0, prefill = 0, perToken = 0;
  /// What the objective counts, and the part of that which goes to communication.
  double objective = 0, communication = 0;
  /// Generated tokens a second, over the whole run.
  double throughput = 0;
};

class CostModel {
public:
  /// A stretch of one rank's time in one layer.
  struct Span {
    int rank;
    std::string name;
    bool isTransfer;
    double start, seconds;
  };

  explicit CostModel(Problem problem);

  Times timesOf(const Layout &layout);
  /// For each rank.
  std::vector<int> devicesOf(const Layout &layout) const;
  /// Also gives each rank's to `ranks`, if that is not null.
  MemoryUse memoryOf(const Layout &layout, std::vector<RankMemory> *ranks = nullptr);
  /// Of the first stage's ranks along tp, in a layer in the middle of the model.
  std::vector<Span> timelineOf(const Layout &layout, bool ofPrefill);

  /// No layout on `mesh` has a shorter objective, or a lower load on any of its ranks.
  double leastObjective(const Mesh &mesh) const;
  double leastLoad(const Mesh &mesh) const;

  /// For each layer, the bytes of its weights and its cache, and its time in a step of decoding.
  std::vector<int64_t> layerBytes(const Mesh &mesh) const;
  std::vector<int64_t> layerNanoseconds(const Layout &layout) const;

  /// The hardware and the workload may be changed between calls.
  Problem problem;

private:
  /// So many steps of one shape, of which `inFlight` are under way at once.
  struct Phase {
    StepShape step;
    double steps = 1, inFlight = 1;
  };
  struct Duration {
    double work = 0, transfer = 0;

    double total() const { return work + transfer; }
  };
  /// Gives the sum of the stages' times, and the longest.
  using StageTimer = std::function<std::pair<Duration, double>(const Phase &)>;

  const RankLoads &rankLoadsOf(const Layout &layout);
  std::vector<int> edgesOf(const Layout &layout) const;
  Phase prefillOf(const Mesh &mesh, int64_t requests) const;
  Phase decodeOf(const Mesh &mesh) const;
  int64_t requestsOf(const Mesh &mesh) const;
  double requestBytes(Footprint size, const Mesh &mesh) const;
  double cacheBytes(Footprint size, const Mesh &mesh) const;
  double stepTokens(const Mesh &mesh) const;
  Times combine(const Mesh &mesh, const StageTimer &timer) const;
  Duration timeLayer(const ModelWork &work, const Roofline &roofline, const Phase &phase,
                     const Mesh &mesh,
                     std::span<const std::pair<const RankLoad *, const Speed *>> ranks) const;

  std::map<std::pair<int, AssignmentOptions>, RankLoads> assigned;
  /// Of the whole model on one rank, and the widest window.
  Footprint total;
  int64_t window = 0;
};

} // namespace kerf
