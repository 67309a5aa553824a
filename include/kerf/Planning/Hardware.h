// The devices that a plan is for. docs/choosing.md describes the file format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kerf {

/// The newest format of a profile that this build reads.
constexpr int kProfileVersion = 1;

/// What kernels reach, which is below a data sheet's peaks.
struct Speed {
  double bytesPerSecond = 0;
  /// Of matmuls with 16-bit and with 32-bit weights.
  double flops = 0, flopsF32 = 0;
  double launchSeconds = 0;

  bool operator==(const Speed &) const = default;
};

struct DeviceSpec {
  std::string name;
  int64_t memory = 0;
  Speed speed;
};

struct Link {
  /// Of a small all-reduce between two ranks.
  double latency = 0;
  /// For each device, in each direction.
  double bytesPerSecond = 0;
};

struct Hardware {
  enum class Source : uint8_t { Estimate, DataSheet, Measurement, File };
  /// The ranks of a CPU node divide its cores and its bandwidth. A device's speed is one core's.
  struct Host {
    int cores = 1;
    double bytesPerSecond = 0;
    /// They divide this too. If it is 0, each device has its own.
    int64_t memory = 0;
  };

  std::vector<DeviceSpec> devices;
  std::optional<Host> host;
  Link link, network{20e-6, 8e9};
  /// 0 if all are in one.
  int perNode = 0;
  Source source = Source::File;
  bool isThisMachine = false;
  /// Whether it stands in for GPUs that this machine lacks.
  bool isAssumed = false;

  int size() const { return static_cast<int>(devices.size()); }
  /// Repeats the list of devices, or takes its start.
  void resize(int count);
  /// The device of each of so many ranks, in their own order. If one node is enough, they are the
  /// largest or the fastest that any has.
  std::vector<int> place(int ranks, bool bySpeed = false) const;
  /// What each rank of so many has on `device`, if `busy` of them work at once.
  Speed speedOf(int device, int ranks, double busy) const;
  int64_t capacityOf(int device, int ranks) const;
  /// As "7 x rtx4090 (24.0 GiB) + rtx3060 (12.0 GiB)", and where the figures come from.
  std::string describe() const;
};

/// The options that describe hardware, as kerf-compile takes them. 0 or empty is the default.
struct HardwareOptions {
  int64_t devices = 0, nodes = 0;
  /// Presets, as "2xh100,a100", or a file.
  std::string hardware;
  /// As "7x24G,12G".
  std::string memory;

  bool operator==(const HardwareOptions &) const = default;
};

/// By default this machine's CPU or, with `prefersGpus`, its GPUs. Unless the options
/// or the hardware say how many there are, there are `ranks` devices.
Hardware findHardware(const HardwareOptions &options, bool prefersGpus, int ranks);

/// One device. Nothing for a name that is no preset's.
std::optional<Hardware> findPreset(std::string_view name);
std::vector<std::string> presetNames();

/// Estimates from the processor's name and size. Nothing is timed, so compiles can be repeated.
Hardware describeThisCpu();
/// From nvidia-smi and the presets. Nothing if there is no GPU.
std::optional<Hardware> describeTheseGpus();

} // namespace kerf
