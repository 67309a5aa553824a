// Ranks as MPI processes. All goes by non-blocking messages between pairs: MPI's own collectives
// can neither time out nor be given up when a rank has died.
#include "comm/Monitor.h"
#include "hal/Plugins.h"
#include "support/Numbers.h"

#include <mpi.h>

#include <array>
#include <climits>
#include <list>
#include <numeric>

namespace kerf::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// After a failure, or while a process group is alive, the others may never reach MPI_Finalize.
/// Exiting without it makes the launcher end them.
std::atomic<bool> anyAbandoned = false;
std::atomic<int> liveWorlds = 0;

/// Open MPI sends this many bytes over TCP at once. For more it first asks the receiver, whose
/// answer may queue behind its own data, so that the two directions take turns.
constexpr int64_t kPieceBetweenHosts = 63 << 10;

/// Makes one call at a time, as MPI_THREAD_SERIALIZED asks.
template <typename Call, typename... Arguments>
void call(Call function, Arguments... arguments) {
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  int status = function(arguments...), length = 0;
  if (status == MPI_SUCCESS)
    return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::RankFailure, "MPI failed: ", text.data());
}

int toCount(int64_t count) {
  if (count > INT_MAX)
    fail(ErrorCode::InvalidArgument, "a message of ", count,
         " elements is too large for MPI; lower --step-tokens");
  return static_cast<int>(count);
}

bool hasEnded() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended;
}

void startMpi() {
  int started = 0, level = 0;
  MPI_Initialized(&started);
  if (hasEnded())
    fail(ErrorCode::Unavailable, "MPI has been finalised");
  if (started) {
    MPI_Query_thread(&level);
  } else {
    call(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
    std::atexit([] {
      if (!hasEnded() && !anyAbandoned && liveWorlds == 0)
        MPI_Finalize();
    });
  }
  if (level < MPI_THREAD_SERIALIZED)
    fail(ErrorCode::Unavailable, "Kerf calls MPI from a thread of its own, so MPI must be started ",
         "with MPI_THREAD_SERIALIZED or more");
}

/// What a rank's process groups share.
struct World {
  explicit World(MPI_Comm given) {
    call(MPI_Comm_dup, given, &communicator);
    MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
    ++liveWorlds;
  }
  World(const World &) = delete;
  World &operator=(const World &) = delete;

  ~World() {
    anyAbandoned = anyAbandoned || (monitor && monitor->hasFailed());
    if (!hasEnded() && !anyAbandoned)
      MPI_Comm_free(&communicator);
    --liveWorlds;
  }

  MPI_Comm communicator = MPI_COMM_NULL;
  bool spansHosts = false;
  std::unique_ptr<Monitor> monitor;
};

class MpiGroup final : public ProcessGroup {
public:
  explicit MpiGroup(MPI_Comm given) : world(std::make_shared<World>(given)) {
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_rank(world->communicator, &rank);
    MPI_Comm_size(world->communicator, &size);
    call(MPI_Comm_split_type, world->communicator, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL,
         &host);
    MPI_Comm_rank(host, &localRank);
    MPI_Comm_size(host, &localSize);
    MPI_Comm_free(&host);
    world->spansHosts = localSize < size;
    sharesMemory = false;
    state = std::make_shared<RankState>();
    members.resize(size);
    std::iota(members.begin(), members.end(), 0);
    world->monitor = std::make_unique<Monitor>(*this);
  }

  MpiGroup(const MpiGroup &whole, std::vector<int> ranks)
      : world(whole.world), tag(2 * whole.splits) {
    members = std::move(ranks);
    rank = static_cast<int>(std::ranges::find(members, whole.rank) - members.begin());
    size = static_cast<int>(members.size());
    localRank = whole.localRank;
    localSize = whole.localSize;
    sharesMemory = false;
    state = whole.state;
  }

  std::unique_ptr<ProcessGroup> split(std::vector<int> ranks) override {
    ++splits;
    return std::make_unique<MpiGroup>(*this, std::move(ranks));
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType type) override {
    if (isSmallSum(size, count)) {
      sum(swapWhole(in, count), count, asFloats(out));
      return;
    }
    shares.clear();
    for (int64_t peer = 0, each = ceilDiv(count, size); peer < size; ++peer)
      shares.push_back(std::clamp<int64_t>(count - peer * each, 0, each));
    std::byte *own = out + std::reduce(shares.begin(), shares.begin() + rank) * sizeOf(type);
    reduceScatter(in, own, shares, type);
    allGather(own, out, shares, type);
  }

  bool showTerms(const std::byte *in, int64_t count,
                 const std::function<void(Terms)> &use) override {
    if (isSmallSum(size, count))
      use(swapWhole(in, count));
    return isSmallSum(size, count);
  }

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType) override {
    gather(asFloats(in), asFloats(out), counts);
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType) override {
    auto partOf = [&](int peer) {
      return std::pair(std::reduce(counts.begin(), counts.begin() + peer), counts[peer]);
    };
    sum(swap(asFloats(in), counts[rank], partOf), counts[rank], asFloats(out));
  }

  void post(int to, std::span<const int32_t> words) override {
    auto free = std::ranges::find_if(letters, isDelivered);
    Letter &letter = free == letters.end() ? letters.emplace_back() : *free;
    letter.words.assign(words.begin(), words.end());
    call(MPI_Isend, letter.words.data(), toCount(std::ssize(words)), MPI_INT32_T, members[to],
         tag + 1, world->communicator, &letter.request);
  }

  void flush() override {
    await(/*maySleep=*/false, [&] { return std::ranges::all_of(letters, isDelivered); });
  }

  void take(int from, Words &words) override {
    MPI_Status status{};
    int count = 0;
    await(/*maySleep=*/true, [&] {
      int arrived = 0;
      call(MPI_Iprobe, members[from], tag + 1, world->communicator, &arrived, &status);
      return arrived;
    });
    call(MPI_Get_count, &status, MPI_INT32_T, &count);
    words.resize(count);
    call(MPI_Irecv, words.data(), count, MPI_INT32_T, members[from], tag + 1, world->communicator,
         &requests.emplace_back());
    complete();
  }

  std::vector<std::string> exchange(const std::string &mine) override {
    int64_t length = std::ssize(mine);
    std::vector<int64_t> lengths(size);
    gather(&length, lengths.data(), std::vector<int64_t>(size, 1));
    std::string joined(std::reduce(lengths.begin(), lengths.end()), '\0');
    gather(mine.data(), joined.data(), lengths);
    std::vector<std::string> all;
    all.reserve(size);
    for (int64_t start = 0; int64_t each : lengths)
      all.push_back(joined.substr(std::exchange(start, start + each), each));
    return all;
  }

  void abandon(const Error &error) override {
    anyAbandoned = true;
    world->monitor->abandon(error);
  }

  void checkAbandoned() override {
    if (world->monitor)
      world->monitor->checkAbandoned();
  }

  std::vector<int> findStalled() override { return world->monitor->findStalled(); }

private:
  struct Letter {
    Words words;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  static const float *asFloats(const std::byte *at) { return reinterpret_cast<const float *>(at); }
  static float *asFloats(std::byte *at) { return reinterpret_cast<float *>(at); }

  static bool isDelivered(Letter &letter) {
    int done = 0;
    call(MPI_Test, &letter.request, &done, MPI_STATUS_IGNORE);
    return done;
  }

  /// `start` is MPI_Isend or MPI_Irecv.
  template <typename Start, typename T>
  void transfer(Start start, T *data, int64_t count, int peer) {
    int64_t piece = (world->spansHosts ? kPieceBetweenHosts : 1 << 30) / sizeof(T);
    for (int64_t first = 0; first < count && peer != rank; first += piece)
      call(start, data + first, toCount(std::min(piece, count - first) * sizeof(T)), MPI_BYTE,
           members[peer], tag, world->communicator, &requests.emplace_back());
  }

  template <typename T>
  void gather(const T *in, T *out, Counts counts) {
    T *own = out + std::reduce(counts.begin(), counts.begin() + rank);
    for (int peer = 0; peer < size; out += counts[peer++])
      transfer(MPI_Irecv, out, counts[peer], peer);
    for (int step = 1; step < size; ++step)
      transfer(MPI_Isend, in, counts[rank], (rank + step) % size);
    if (own != in)
      std::copy_n(in, counts[rank], own);
    complete();
  }

  /// Sends each peer the start and length `partOf(peer)` of `in`, and gets `count` elements back.
  template <typename PartOf>
  Terms swap(const float *in, int64_t count, const PartOf &partOf) {
    received.resize(std::max<size_t>(received.size(), count * size));
    terms.resize(size);
    for (int peer = 0; peer < size; ++peer) {
      float *place = received.data() + peer * count;
      terms[peer] =
          reinterpret_cast<const std::byte *>(peer == rank ? in + partOf(rank).first : place);
      transfer(MPI_Irecv, place, count, peer);
    }
    for (int step = 1; step < size; ++step) {
      auto [start, length] = partOf((rank + step) % size);
      transfer(MPI_Isend, in + start, length, (rank + step) % size);
    }
    complete();
    return terms;
  }

  Terms swapWhole(const std::byte *in, int64_t count) {
    return swap(asFloats(in), count, [&](int) { return std::pair(int64_t{0}, count); });
  }

  /// In rank order, so that ranks which sum the same get the same bits.
  static void sum(Terms all, int64_t count, float *out) {
    if (all.size() == 1)
      std::copy_n(asFloats(all[0]), count, out);
    for (size_t peer = 1; peer < all.size(); ++peer) {
      const float *sofar = peer == 1 ? asFloats(all[0]) : out;
      std::transform(sofar, sofar + count, asFloats(all[peer]), out, std::plus());
    }
  }

  void complete() {
    try {
      await(/*maySleep=*/false, [&] {
        int done = 0;
        call(MPI_Testall, static_cast<int>(requests.size()), requests.data(), &done,
             MPI_STATUSES_IGNORE);
        return done;
      });
    } catch (const Error &) {
      // Their buffers are about to be freed.
      for (MPI_Request &request : std::exchange(requests, {}))
        if (request != MPI_REQUEST_NULL)
          call(MPI_Cancel, &request);
      throw;
    }
    requests.clear();
  }

  /// Data moves only while both sides poll, so only a wait for a message to start sleeps early.
  template <typename IsDone>
  void await(bool maySleep, const IsDone &isDone) {
    Waiting waiting(*this);
    Clock::time_point start;
    for (int64_t polls = 1; !isDone(); ++polls) {
      if (!state->isInBackground)
        state->prefetch.fetchSome(32);
      if (polls % 16 != 0)
        continue;
      checkAbandoned();
      start = polls == 16 ? Clock::now() : start;
      std::chrono::duration<double> waited = Clock::now() - start;
      if (double seconds = state->timeout; seconds > 0 && waited.count() > seconds)
        failOfTimeout(*this, seconds);
      if (state->isInBackground)
        std::this_thread::sleep_for(100us);
      else if (waited > (maySleep ? 5ms : 1s))
        std::this_thread::sleep_for(std::min<decltype(waited)>(waited / 64, 1ms));
      else if (waited > 50us)
        std::this_thread::yield();
    }
  }

  std::shared_ptr<World> world;
  /// Of its collectives. The next is that of its posts.
  int tag = 0;
  int splits = 0;
  std::list<Letter> letters;
  std::vector<MPI_Request> requests;
  std::vector<int64_t> shares;
  std::vector<float> received;
  std::vector<const std::byte *> terms;
};

std::unique_ptr<ProcessGroup> join(const void *communicator) {
  startMpi();
  MPI_Comm given = communicator ? *static_cast<const MPI_Comm *>(communicator) : MPI_COMM_WORLD;
  if (given == MPI_COMM_NULL)
    fail(ErrorCode::InvalidArgument, "the MPI communicator is MPI_COMM_NULL");
  return std::make_unique<MpiGroup>(given);
}

} // namespace
} // namespace kerf::runtime

extern "C" __attribute__((visibility("default")))
const kerf::runtime::MpiPlugin kKerfMpiPlugin{KERF_VERSION, kerf::runtime::join};
