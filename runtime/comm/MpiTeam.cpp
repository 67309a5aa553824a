// Ranks as MPI processes. This file is the whole of libkerf_mpi.so.
#include "core/Plugins.h"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <numeric>
#include <thread>

namespace kerf::runtime {
namespace {

/// After a failure, or while a team is alive, the others may never reach MPI_Finalize. Exiting
/// without it makes the launcher end them.
std::atomic<bool> anyAbandoned = false;
std::atomic<int> liveTeams = 0;

void check(int status, const char *call) {
  if (status == MPI_SUCCESS)
    return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::RankFailure, call, " failed: ", text.data());
}

int toCount(int64_t count) {
  if (count > INT_MAX)
    fail(ErrorCode::InvalidArgument, "a collective of ", count,
         " elements is too large for MPI; lower --step-tokens");
  return static_cast<int>(count);
}

void startMpi() {
  int started = 0, level = 0;
  MPI_Initialized(&started);
  if (started) {
    MPI_Query_thread(&level);
  } else {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "MPI_Init_thread");
    std::atexit([] {
      int ended = 0;
      MPI_Finalized(&ended);
      if (!ended && !anyAbandoned && liveTeams == 0)
        MPI_Finalize();
    });
  }
  if (level < MPI_THREAD_SERIALIZED)
    fail(ErrorCode::Unavailable, "Kerf calls MPI from a thread of its own, so MPI must be started ",
         "with MPI_THREAD_SERIALIZED or more");
}

class MpiTeam final : public Team {
public:
  MpiTeam() {
    startMpi();
    check(MPI_Comm_dup(MPI_COMM_WORLD, &world), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host),
          "MPI_Comm_split_type");
    MPI_Comm_rank(host, &localRank);
    MPI_Comm_size(host, &localSize);
    MPI_Comm_free(&host);
    sharesMemory = false;
    sizes.resize(size);
    starts.resize(size);
    ++liveTeams;
  }

  ~MpiTeam() override {
    int ended = 0;
    MPI_Finalized(&ended);
    if (!ended && !anyAbandoned)
      MPI_Comm_free(&world);
    --liveTeams;
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType) override {
    check(MPI_Allreduce(in, out, toCount(count), MPI_FLOAT, MPI_SUM, world), "MPI_Allreduce");
  }

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType) override {
    setCounts(counts);
    check(MPI_Allgatherv(in, sizes[rank], MPI_FLOAT, out, sizes.data(), starts.data(), MPI_FLOAT,
                         world),
          "MPI_Allgatherv");
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType) override {
    setCounts(counts);
    check(MPI_Reduce_scatter(in, out, sizes.data(), MPI_FLOAT, MPI_SUM, world),
          "MPI_Reduce_scatter");
  }

  void broadcast(std::vector<int32_t> &words) override {
    int count = toCount(std::ssize(words));
    // Blocking calls spin, and an idle engine should not. Non-blocking ones allocate, so the size
    // goes by plain messages that a waiting rank can probe for.
    if (rank == 0) {
      for (int peer = 1; peer < size; ++peer)
        check(MPI_Send(&count, 1, MPI_INT, peer, 0, world), "MPI_Send");
    } else {
      awaitMessage();
      check(MPI_Recv(&count, 1, MPI_INT, 0, 0, world, MPI_STATUS_IGNORE), "MPI_Recv");
    }
    words.resize(count);
    check(MPI_Bcast(words.data(), count, MPI_INT32_T, 0, world), "MPI_Bcast");
  }

  std::vector<std::string> exchange(const std::string &mine) override {
    int64_t length = std::ssize(mine);
    std::vector<int64_t> lengths(size);
    check(MPI_Allgather(&length, 1, MPI_INT64_T, lengths.data(), 1, MPI_INT64_T, world),
          "MPI_Allgather");
    std::string joined(setCounts(lengths), '\0');
    check(MPI_Allgatherv(mine.data(), sizes[rank], MPI_CHAR, joined.data(), sizes.data(),
                         starts.data(), MPI_CHAR, world),
          "MPI_Allgatherv");
    std::vector<std::string> all(size);
    for (int peer = 0; peer < size; ++peer)
      all[peer] = joined.substr(starts[peer], sizes[peer]);
    return all;
  }

  void barrier() override { check(MPI_Barrier(world), "MPI_Barrier"); }
  void abandon(const Error &) override { anyAbandoned = true; }
  void checkAbandoned() override {}

private:
  /// Returns the total.
  int setCounts(Counts counts) {
    int total = toCount(std::reduce(counts.begin(), counts.end()));
    std::ranges::transform(counts, sizes.begin(), toCount);
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    return total;
  }

  void awaitMessage() {
    using namespace std::chrono_literals;
    auto start = std::chrono::steady_clock::now();
    for (int arrived = 0;;) {
      check(MPI_Iprobe(0, 0, world, &arrived, MPI_STATUS_IGNORE), "MPI_Iprobe");
      if (arrived)
        return;
      if (std::chrono::steady_clock::now() - start > 5ms)
        std::this_thread::sleep_for(500us);
    }
  }

  MPI_Comm world = MPI_COMM_NULL;
  std::vector<int> sizes, starts;
};

std::unique_ptr<Team> join() { return std::make_unique<MpiTeam>(); }

} // namespace
} // namespace kerf::runtime

extern "C" __attribute__((visibility("default")))
const kerf::runtime::MpiPlugin kKerfMpiPlugin{KERF_VERSION, kerf::runtime::join};
