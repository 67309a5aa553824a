// Collectives by device copies. The host barriers only hand over pointers and events; no host
// waits for a GPU.
#include "cuda/Link.h"

#include <list>
#include <numeric>

namespace kerf::runtime::cuda {
namespace {

/// Sums go through scratch memory in pieces of this size from each rank.
constexpr int64_t kPieceBytes = 1 << 20;

/// Gives all threads of a process group rank 0's object.
template <typename T>
std::shared_ptr<T> shareAmongThreads(ProcessGroup &group, std::shared_ptr<T> mine) {
  void *address = nullptr;
  std::istringstream(group.exchange(cat(static_cast<const void *>(&mine))).front()) >> address;
  std::shared_ptr<T> first = *static_cast<const std::shared_ptr<T> *>(address);
  group.barrier();
  return first;
}

class CopyLink final : public Communicator {
public:
  CopyLink(Links &links, ProcessGroup &group, const Context &compute, int gpu)
      : links(links), group(group), stream(links.stream.get()), context(compute),
        peers(shareAmongThreads(group, std::make_shared<std::vector<Peer>>(group.size))) {
    together(group, [&] {
      scratch = allocateOnGpu(group.size * kPieceBytes);
      self() = {gpu, nullptr, createEvent(), createEvent()};
    });
    context.stream = stream;
  }

  void allReduce(const std::byte *in, std::byte *out, int64_t count, DType type) override {
    run(in, [&] { sum(0, count, type, out); });
  }

  void allGather(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    run(in, [&] {
      for (int peer = 0; peer < group.size; out += counts[peer++] * sizeOf(type))
        pull(peer, 0, counts[peer] * sizeOf(type), out);
    });
  }

  void reduceScatter(const std::byte *in, std::byte *out, Counts counts, DType type) override {
    run(in, [&] {
      sum(std::reduce(counts.begin(), counts.begin() + group.rank), counts[group.rank], type, out);
    });
  }

  void send(const std::byte *in, int64_t, DType) override {
    links.run([&] {
      offer(in);
      group.post(group.rank + 1, {});
      group.take(group.rank + 1, nothing);
      await(stream, (*peers)[group.rank + 1].done.get());
    });
  }

  void receive(std::byte *out, int64_t count, DType type) override {
    links.run([&] {
      group.take(group.rank - 1, nothing);
      await(stream, (*peers)[group.rank - 1].ready.get());
      pull(group.rank - 1, 0, count * sizeOf(type), out);
      record(self().done, stream);
      group.post(group.rank - 1, {});
    });
  }

private:
  struct Peer {
    int gpu = 0;
    const std::byte *input = nullptr;
    /// Its input is written; it has read all inputs.
    Event ready, done;
  };

  Peer &self() { return (*peers)[group.rank]; }

  void offer(const std::byte *in) {
    self().input = in;
    record(self().ready, stream);
  }

  template <typename Work>
  void run(const std::byte *in, const Work &work) {
    links.run([&] {
      offer(in);
      group.barrier();
      for (const Peer &peer : *peers)
        await(stream, peer.ready.get());
      work();
      record(self().done, stream);
      group.barrier();
      // Later kernels may overwrite the input, so they wait for all its readers.
      for (const Peer &peer : *peers)
        await(stream, peer.done.get());
    });
  }

  void pull(int from, int64_t offset, int64_t bytes, std::byte *to) {
    const Peer &peer = (*peers)[from];
    if (bytes > 0)
      check(cudaMemcpyPeerAsync(to, self().gpu, peer.input + offset, peer.gpu, bytes, stream),
            "cudaMemcpyPeerAsync");
  }

  void sum(int64_t first, int64_t count, DType type, std::byte *out) {
    int64_t size = sizeOf(type), piece = kPieceBytes / size;
    for (int64_t start = 0; start < count; start += piece) {
      int64_t length = std::min(piece, count - start);
      for (int peer = 0; peer < group.size; ++peer)
        pull(peer, (first + start) * size, length * size, scratch.get() + peer * kPieceBytes);
      launchSum(scratch.get(), group.size, piece, length, type, out + start * size, context);
    }
  }

  Links &links;
  ProcessGroup &group;
  cudaStream_t stream;
  Context context;
  std::shared_ptr<std::vector<Peer>> peers;
  DeviceMemory scratch;
  ProcessGroup::Words nothing;
};

class CopyLinks final : public Links {
public:
  CopyLinks(const Context &context, int gpu) : Links(context.stream), context(context), gpu(gpu) {}

  Communicator &connect(ProcessGroup &group) override {
    return links.emplace_back(*this, group, context, gpu);
  }

private:
  Context context;
  int gpu;
  std::list<CopyLink> links;
};

} // namespace

std::unique_ptr<Links> createCopyLinks(const Context &context, int gpu) {
  return std::make_unique<CopyLinks>(context, gpu);
}

} // namespace kerf::runtime::cuda
