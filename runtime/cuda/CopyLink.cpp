// Collectives by device copies. The host barriers only hand over pointers and events; no host
// waits for a GPU.
#include "cuda/Link.h"

#include <numeric>

namespace kerf::runtime::cuda {
namespace {

/// Sums go through scratch memory in pieces of this size from each rank.
constexpr int64_t kPieceBytes = 1 << 20;

class CopyLink final : public Link {
public:
  CopyLink(Team &team, const Context &compute, int gpu)
      : team(team), compute(compute.stream), context(compute),
        peers(shareAmongThreads(team, std::make_shared<std::vector<Peer>>(team.size))) {
    together(team, [&] {
      stream = createStream();
      scratch = allocateOnGpu(team.size * kPieceBytes);
      self() = {gpu, nullptr, createEvent(), createEvent()};
    });
    context.stream = stream.get();
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType type) override {
    run(in, [&] { sum(0, count, type, out); });
  }

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    run(in, [&] {
      for (int peer = 0; peer < team.size; out += counts[peer++] * sizeOf(type))
        pull(peer, 0, counts[peer] * sizeOf(type), out);
    });
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    run(in, [&] {
      sum(std::reduce(counts.begin(), counts.begin() + team.rank), counts[team.rank], type, out);
    });
  }

private:
  struct Peer {
    int gpu = 0;
    const std::byte *input = nullptr;
    /// Its input is written; it has read all inputs.
    Event ready, done;
  };

  Peer &self() { return (*peers)[team.rank]; }

  template <typename Work>
  void run(const std::byte *in, const Work &work) {
    self().input = in;
    record(self().ready, compute);
    team.barrier();
    for (const Peer &peer : *peers)
      await(stream.get(), peer.ready.get());
    work();
    record(self().done, stream.get());
    team.barrier();
    // Later kernels may overwrite the input, so they wait for all its readers.
    for (const Peer &peer : *peers)
      await(compute, peer.done.get());
  }

  void pull(int from, int64_t offset, int64_t bytes, std::byte *to) {
    const Peer &peer = (*peers)[from];
    if (bytes > 0)
      check(cudaMemcpyPeerAsync(to, self().gpu, peer.input + offset, peer.gpu, bytes, stream.get()),
            "cudaMemcpyPeerAsync");
  }

  void sum(int64_t first, int64_t count, DType type, std::byte *out) {
    int64_t size = sizeOf(type), piece = kPieceBytes / size;
    for (int64_t start = 0; start < count; start += piece) {
      int64_t length = std::min(piece, count - start);
      for (int peer = 0; peer < team.size; ++peer)
        pull(peer, (first + start) * size, length * size, scratch.get() + peer * kPieceBytes);
      launchSum(scratch.get(), team.size, piece, length, type, out + start * size, context);
    }
  }

  Team &team;
  cudaStream_t compute;
  Context context;
  std::shared_ptr<std::vector<Peer>> peers;
  Stream stream;
  DeviceMemory scratch;
};

} // namespace

std::unique_ptr<Link> createCopyLink(Team &team, const Context &context, int gpu) {
  return std::make_unique<CopyLink>(team, context, gpu);
}

} // namespace kerf::runtime::cuda
