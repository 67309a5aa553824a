// Runs a program's collectives: the copies that line up their data, and the transfers between.
#pragma once

#include "exec/Binding.h"
#include "exec/LocalStep.h"

namespace kerf::runtime {

class Exchange {
public:
  explicit Exchange(Device &device) : device(device) {}
  Exchange(const Exchange &) = delete;
  Exchange &operator=(const Exchange &) = delete;
  ~Exchange();

  void connect(MeshAxis axis, Communicator &ranks) { along[static_cast<size_t>(axis)] = &ranks; }

  Communicator &ranksAlong(MeshAxis axis) const { return *along[static_cast<size_t>(axis)]; }

  /// If it `detaches`, later kernels run beside it, up to `finish`.
  void start(Collective &collective, const LocalStep &step, bool detaches);
  void finish(const Collective &collective, const LocalStep &step);
  /// In place of an all-reduce, calls `launch` with a norm that adds up the ranks' terms itself. If
  /// that cannot be done, it does nothing.
  bool runFused(const Collective &collective, Norm norm, const LocalStep &step,
                const std::function<void(const Norm &)> &launch);
  void joinAll() { join(issued); }

private:
  void count(Collective &collective, const LocalStep &step) const;
  void copyColumns(const Collective &collective, const LocalStep &step);
  void transfer(const Collective &collective) const;
  void join(int64_t ticket);

  Device &device;
  std::array<Communicator *, kMeshAxes.size()> along{};
  /// The device's last tickets.
  int64_t issued = 0, joined = 0;
};

} // namespace kerf::runtime
