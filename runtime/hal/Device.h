// The runtime's view of a processor. One thread creates a device and makes all calls to it.
#pragma once

#include "hal/Kernels.h"
#include "hal/ProcessGroup.h"
#include "hal/TensorKernels.h"

#include <functional>

namespace kerf::runtime {

struct DeviceOptions {
  /// For the CPU: this rank's threads.
  int threads = 1;
  /// For CUDA: the GPU of each rank on this host, or empty.
  std::vector<int32_t> gpus;
  /// For CUDA: the limit of each wait for other ranks outside steps. In a step, the process group's
  /// holds.
  double startSeconds = 300;
  /// Without `gpus`, a rank with more weights gets a larger card.
  int64_t weightBytes = 0;
};

/// Writes `count` rows of a matrix from `first` on, `stride` elements apart, to host memory. Of
/// a quantised one, they are records, `stride` bytes apart. The rows of expert weights count on
/// from one matrix to the next. Several threads may call it at once.
using RowReader = std::function<void(int64_t first, int64_t count, std::byte *to, int64_t stride)>;

struct MemoryInfo {
  int64_t free = 0;
  /// The ranks that draw on the same memory, this one included.
  int sharers = 1;
};

/// Work is done in the order of the calls, but may still be under way when a call returns.
class Device {
public:
  virtual ~Device() = default;

  virtual std::string describe() const = 0;
  virtual MemoryInfo memory() const = 0;
  /// Whether it rounds an f32 input to bf16 for a matmul with a bf16 matrix.
  virtual bool roundsToBf16() const { return false; }

  /// From now on, a row's result has the same bits whatever else is in the step, and however a
  /// request is cut into chunks. Returns what else those bits depend on, in words.
  virtual std::string makeReproducible() = 0;

  /// Whether its kernels take activations of this type.
  virtual bool computesIn(DType /*type*/) const { return true; }

  /// Memory that lasts as long as the device, aligned for any kernel, with unknown contents.
  virtual std::byte *allocate(int64_t bytes) = 0;
  /// Gives back a result of `allocate` that no work uses any more.
  virtual void release(std::byte *memory) = 0;
  /// Fills in the data of `matrix`.
  virtual Matrix loadMatrix(Matrix matrix, const RowReader &read) = 0;
  /// What `loadMatrix` fills.
  virtual int64_t bytesOf(const Matrix &matrix) const = 0;
  /// `from` may be reused as soon as this returns.
  virtual void upload(std::byte *to, const void *from, int64_t bytes) = 0;
  /// Waits for all earlier work, even if `bytes` is 0.
  virtual void download(void *to, const std::byte *from, int64_t bytes) = 0;

  /// Sets aside what `kernel` needs for steps within `limits`, so that a launch allocates nothing.
  virtual void prepare(const Kernel &kernel, const StepLimits &limits) = 0;
  /// Times the ways that it has to run the prepared kernels, which may overwrite their results. All
  /// ranks of the engine call it, before their devices are connected.
  virtual void tune() {}
  virtual void launch(const Kernel &kernel, const StepView &step) = 0;
  /// Runs a Norm or an Elementwise, and the linear of its result, which overwrites none of the
  /// first's buffers. It does nothing and returns false for so few rows that this gains nothing.
  virtual bool launchFused(const Kernel & /*first*/, const Linear &, const StepView &) {
    return false;
  }
  /// It needs no preparing, and has at least one place.
  virtual void launch(const TensorKernel &kernel) = 0;
  /// A hint, after a matmul or before a collective: this is the next matrix to be read.
  virtual void expect(const Matrix & /*weight*/) {}
  /// Names the work between the two calls, for a profiler.
  virtual void enterRange(const char * /*name*/) {}
  virtual void leaveRange() {}

  /// Joins the devices of a process group's ranks, which all call it. `relays` says that they will
  /// send and receive. The result lasts as long as the device, and the process group must too.
  virtual Communicator &connect(ProcessGroup &group, bool relays) = 0;
  /// Lets the collective that `issue` starts run beside later work, up to `join` of the result.
  /// Until then `issue` may still be called, and no collective may start but through this.
  virtual int64_t detach(const std::function<void()> &issue) = 0;
  /// Also joins all that were detached before it.
  virtual void join(int64_t ticket) = 0;

  /// Captures the launches and collectives that `work` issues, without running them, and returns a
  /// function that runs them. It is empty if the device gains nothing by that, and must not
  /// outlive the device.
  virtual std::function<void()> capture(const std::function<void()> & /*work*/) { return {}; }
};

/// The range around the work that checks and warms up a device.
constexpr const char *kStartUpRange = "start-up";

class NamedRange {
public:
  NamedRange(Device &device, const char *name) : device(device) { device.enterRange(name); }
  NamedRange(const NamedRange &) = delete;
  NamedRange &operator=(const NamedRange &) = delete;
  ~NamedRange() { device.leaveRange(); }

private:
  Device &device;
};

/// Appends `count` rows of `view`, from `first` on, as f32.
inline void downloadRows(Device &device, const View &view, int64_t first, int64_t count,
                         std::vector<float> &to) {
  std::vector<std::byte> row(view.width * sizeOf(view.type));
  for (int64_t index = first; index < first + count && view.width > 0; ++index) {
    device.download(row.data(), view.data + index * view.stride * sizeOf(view.type),
                    std::ssize(row));
    to.resize(to.size() + view.width);
    convert(view.type, row.data(), DType::F32, &to[to.size() - view.width], view.width);
  }
}

} // namespace kerf::runtime
