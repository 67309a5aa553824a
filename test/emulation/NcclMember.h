// One rank of an emulated NCCL communicator. Data moves over a shared memory segment, so that ranks
// may be threads or processes of one host. Ranks that disagree on a collective fail, where the real
// library would hang or give garbage.
#pragma once

#include "Emulation.h"

#include "format/DType.h"

#include <nccl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <sys/mman.h>
#include <thread>
#include <vector>

namespace emulation::nccl {

using kerf::DType;

constexpr size_t kChunk = 1 << 15;

enum class Kind : uint8_t { AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Send, Receive };

struct Call {
  Kind kind;
  DType type;
  size_t count;
  int root;
  /// 0 if it is not captured, and else the number of its capture among the communicator's.
  int64_t capture = 0;
  /// Of its input and its output in a symmetric window, or -1.
  std::array<int64_t, 2> offsets{-1, -1};

  bool operator==(const Call &) const = default;
};

struct Slot {
  std::atomic<uint64_t> arrivals;
  /// The collectives that it has queued outside captures.
  std::atomic<uint64_t> queued;
  int device, process;
  Call call;
  std::array<float, kChunk> values;
  /// A piece of a message for this rank, from the one before it, and the bytes of the whole.
  std::atomic<size_t> messageBytes;
  int64_t messageCapture;
  std::array<char, kChunk> message;
};

class Member {
public:
  Member(Slot *slots, int size, int rank) : slots(slots), size(size), rank(rank) {}
  Member(const Member &) = delete;
  Member &operator=(const Member &) = delete;
  ~Member() { ::munmap(slots, size * sizeof(Slot)); }

  /// Waits for all ranks, with the global lock released. False once aborted.
  bool meet(bool joins = true) {
    uint64_t round = joins ? ++slots[rank].arrivals : UINT64_MAX;
    return await([&] {
      return std::none_of(slots, slots + size,
                          [&](const Slot &slot) { return slot.arrivals < round; });
    });
  }

  void run(const Call &call, const void *in, void *out, bool mayFail) {
    if (mayFail && hasFault(kerf::cat("error:", rank)))
      state = ncclRemoteError;
    if (state != ncclSuccess || (mayFail && hasFault(kerf::cat("stall:", rank))))
      meet(false);
    if (aborted)
      return;
    markComputed(out);
    if (call.kind == Kind::Send || call.kind == Kind::Receive) {
      relay(call, static_cast<const char *>(in), static_cast<char *>(out));
      return;
    }
    slots[rank].call = call;
    if (!meet())
      return;
    for (int peer = 0; peer < size; ++peer) {
      requireSameCapture(call, peer, slots[peer].call.capture);
      if (slots[peer].call != call)
        throw Fault(kerf::cat("ranks ", rank, " and ", peer, " disagree on a collective"));
    }

    // Everything is a series of transfers: from one rank or the sum of all, to one rank or to all.
    size_t bytes = call.count * sizeOf(call.type);
    bool byParts = call.kind == Kind::AllGather || call.kind == Kind::ReduceScatter;
    bool sums = call.kind != Kind::AllGather && call.kind != Kind::Broadcast;
    for (int part = 0; part < (byParts ? size : 1); ++part) {
      int root = byParts ? part : call.root;
      bool receives = !sums || call.kind == Kind::AllReduce || root == rank;
      transfer(call, sums ? -1 : root,
               static_cast<const char *>(in) +
                   (call.kind == Kind::ReduceScatter ? part * bytes : 0),
               receives ? static_cast<char *>(out) + (sums ? 0 : part * bytes) : nullptr);
    }
  }

  Slot *slots;
  int size, rank, device = currentDevice();
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> state = ncclSuccess;

private:
  void requireSameCapture(const Call &call, int peer, int64_t capture) const {
    if (capture != call.capture)
      throw Fault(kerf::cat("ranks ", rank, " and ", peer, " meet in calls ",
                            capture && call.capture ? "of different captures"
                                                    : "of which only one is captured"));
  }

  template <typename Condition>
  bool await(const Condition &holds) {
    globalLock().unlock();
    while (!aborted && !holds())
      std::this_thread::sleep_for(std::chrono::microseconds(30));
    globalLock().lock();
    return !aborted;
  }

  /// A send ends only once it has been received, as a large one does in NCCL.
  void relay(const Call &call, const char *in, char *out) {
    size_t bytes = call.count * sizeOf(call.type);
    if (call.root != rank + (in ? 1 : -1))
      throw Fault("the emulation sends only to the next rank");
    requireAccess(in ? in : out, bytes, device, "a message");
    Slot &box = slots[in ? call.root : rank];
    for (size_t start = 0; start < bytes; start += kChunk) {
      size_t length = std::min(kChunk, bytes - start);
      if (in) {
        std::copy_n(in + start, length, box.message.begin());
        box.messageCapture = call.capture;
        box.messageBytes = bytes;
      }
      if (!await([&] { return (box.messageBytes == 0) == (in != nullptr); }))
        return;
      if (in)
        continue;
      requireSameCapture(call, call.root, box.messageCapture);
      if (box.messageBytes != bytes)
        throw Fault(kerf::cat("ranks ", call.root, " and ", rank, " disagree on a message"));
      std::copy_n(box.message.begin(), length, out + start);
      box.messageBytes = 0;
    }
  }

  void transfer(const Call &call, int source, const char *in, char *out) {
    size_t width = sizeOf(call.type);
    for (size_t start = 0; start < call.count; start += kChunk) {
      auto count = static_cast<int64_t>(std::min(kChunk, call.count - start));
      if (source < 0 || source == rank) {
        requireAccess(in + start * width, count * width, device, "a collective's input");
        convert(call.type, in + start * width, DType::F32, slots[rank].values.data(), count);
      }
      if (!meet())
        return;
      std::vector<float> total(
          count, (hasFault("corrupt") || (call.offsets[0] >= 0 && hasFault("corrupt-window")))
                     ? 1.0F
                     : 0.0F);
      for (int peer = 0; peer < size && source < 0; ++peer)
        std::ranges::transform(total, slots[peer].values, total.begin(), std::plus());
      if (source >= 0) // Bit for bit: a weight's words need not be numbers.
        std::copy_n(slots[source].values.begin(), count, total.begin());
      if (out) {
        requireAccess(out + start * width, count * width, device, "a collective's output");
        convert(DType::F32, total.data(), call.type, out + start * width, count);
      }
      meet();
    }
  }
};

} // namespace emulation::nccl
