// Hardware that nobody measured: GPUs from their data sheets, and this machine from its names.
#include "kerf/Planning/Hardware.h"

#include "support/Error.h"
#include "support/Machine.h"
#include "support/Units.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

namespace kerf {
namespace {

/// From NVIDIA's data sheets. Matmuls are dense, and summed in f32.
struct Sheet {
  std::string_view name;
  /// What the driver offers, which on cards with ECC is below the nominal size.
  double gibibytes;
  double gigabytesPerSecond, teraflops, teraflopsF32;
  /// NVLink or PCIe, in each direction.
  double linkGigabytes;
};

constexpr std::array<Sheet, 17> kSheets{{{"b200", 179, 7700, 2250, 75, 900},
                                         {"h200", 140, 4800, 989, 67, 450},
                                         {"h100", 80, 3350, 989, 67, 450},
                                         {"h100-pcie", 80, 2000, 756, 51, 64},
                                         {"a100", 80, 2039, 312, 19.5, 300},
                                         {"a100-40g", 40, 1555, 312, 19.5, 300},
                                         {"l40s", 45, 864, 362, 91.6, 32},
                                         {"l4", 22.5, 300, 121, 30.3, 32},
                                         {"a10", 22.5, 600, 125, 31.2, 32},
                                         {"rtxa6000", 48, 768, 155, 38.7, 32},
                                         {"rtx5090", 32, 1792, 209, 104.8, 64},
                                         {"rtx4090", 24, 1008, 165, 82.6, 32},
                                         {"rtx4080", 16, 717, 97.5, 48.7, 32},
                                         {"rtx4060", 8, 272, 30.2, 15.1, 16},
                                         {"rtx3090", 24, 936, 71, 35.6, 32},
                                         {"rtx3070", 8, 448, 40.6, 20.3, 32},
                                         {"rtx3060", 12, 360, 25.5, 12.7, 32}}};

// The parts of the peaks that kernels reach. The first three fit docs/performance.md's H100.
constexpr double kBandwidthShare = 0.85, kFlopsShare = 0.75, kLaunchSeconds = 1.9e-6;
constexpr double kLinkShare = 0.7;

/// The preset that a name such as "NVIDIA A100-SXM4-40GB" has all the words of.
std::optional<Hardware> matchPreset(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char any) { return std::tolower(any); });
  if (size_t at = name.find("rtx "); at != std::string::npos)
    name.erase(at + 3, 1);
  std::string_view best;
  for (const Sheet &sheet : kSheets) {
    size_t dash = std::min(sheet.name.find('-'), sheet.name.size());
    std::string_view variant = sheet.name.substr(std::min(dash + 1, sheet.name.size()));
    size_t at = name.find(sheet.name.substr(0, dash));
    // An L40 is no L4.
    if (at != std::string::npos && !std::isdigit(static_cast<unsigned char>(name[at + dash])) &&
        name.find(variant) != std::string::npos && sheet.name.size() > best.size())
      best = sheet.name;
  }
  return findPreset(best);
}

} // namespace

std::optional<Hardware> findPreset(std::string_view name) {
  const auto *sheet = std::ranges::find(
      kSheets, lowercase(name), [](const Sheet &any) { return std::string_view(any.name); });
  if (sheet == kSheets.end())
    return std::nullopt;
  Speed speed{sheet->gigabytesPerSecond * 1e9 * kBandwidthShare,
              sheet->teraflops * 1e12 * kFlopsShare, sheet->teraflopsF32 * 1e12 * kFlopsShare,
              kLaunchSeconds};
  // Nodes with NVLink usually have a 400 Gbit/s card for each GPU, and others share 100 Gbit/s.
  bool hasNvlink = sheet->linkGigabytes > 64;
  return Hardware{.devices = {{std::string(sheet->name),
                               static_cast<int64_t>(sheet->gibibytes * 0x1p30), speed}},
                  .link = {hasNvlink ? 6e-6 : 15e-6, sheet->linkGigabytes * 1e9 * kLinkShare},
                  .network = {hasNvlink ? 15e-6 : 40e-6, (hasNvlink ? 50e9 : 1.6e9) * kLinkShare},
                  .perNode = 8,
                  .source = Hardware::Source::DataSheet};
}

std::vector<std::string> presetNames() {
  std::vector<std::string> names(kSheets.size());
  std::ranges::transform(kSheets, names.begin(), &Sheet::name);
  return names;
}

Hardware describeThisCpu() {
  double lanes = 4;
#if defined(__x86_64__)
  lanes = __builtin_cpu_supports("avx512f") ? 12 : __builtin_cpu_supports("avx2") ? 8 : 2;
#endif
  // Two FMA units at 3 GHz, of which kernels reach four fifths.
  double flops = lanes * 4 * 3e9 * 0.8;
  int cores = availableCores();
  return {.devices = {{processorName(), 0, {15e9, flops, flops, 0.5e-6}}},
          .host = Hardware::Host{cores, 24e9 + 3e9 * cores, totalMemory()},
          .link = {1e-6, 5e9},
          .network = {50e-6, 1e9},
          .source = Hardware::Source::Estimate,
          .isThisMachine = true};
}

std::optional<Hardware> describeTheseGpus() {
  const char *query =
      "nvidia-smi --query-gpu=memory.total,name --format=csv,noheader,nounits 2>/dev/null";
  // NOLINTNEXTLINE(bugprone-command-processor): a fixed command
  std::unique_ptr<FILE, int (*)(FILE *)> pipe(::popen(query, "r"), ::pclose);
  std::optional<Hardware> all;
  for (std::array<char, 256> line{}; pipe && std::fgets(line.data(), line.size(), pipe.get());) {
    int64_t mebibytes = 0;
    std::string name;
    std::istringstream fields(line.data());
    if (!std::getline((fields >> mebibytes).ignore(2), name) || mebibytes <= 0)
      continue;
    std::optional<Hardware> own = matchPreset(name);
    if (!own)
      fail(ErrorCode::Unavailable, "Kerf has no data sheet of this machine's ", name,
           "; give --hardware a similar preset, or the file from 'kerf-bench --calibrate'");
    own->devices[0] = {name, mebibytes << 20, own->devices[0].speed};
    if (all)
      all->devices.push_back(own->devices[0]);
    else
      (all = own)->isThisMachine = true;
  }
  return all;
}

} // namespace kerf
