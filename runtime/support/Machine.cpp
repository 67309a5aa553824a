#include "support/Machine.h"

#include "support/Numbers.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sched.h>
#include <sstream>
#include <unistd.h>

namespace kerf {
namespace {

/// The rest of the first line that starts with `key`.
std::string lineAfter(const char *path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);)
    if (line.starts_with(key))
      return line.substr(key.size());
  return "";
}

std::optional<int64_t> numberAfter(const char *path, std::string_view key = "") {
  int64_t number = 0;
  return std::istringstream(lineAfter(path, key)) >> number ? std::optional(number) : std::nullopt;
}

int coresInMask() {
  cpu_set_t mask;
  return ::sched_getaffinity(0, sizeof(mask), &mask) == 0
             ? CPU_COUNT(&mask)
             : static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
}

} // namespace

int availableCores() {
  int64_t cores = coresInMask(), quota = 0, period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0)
    cores = std::min(cores, ceilDiv(quota, period));
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

bool isBoundToCores() { return coresInMask() < ::sysconf(_SC_NPROCESSORS_ONLN); }

int64_t totalMemory() {
  return std::min<int64_t>(::sysconf(_SC_PHYS_PAGES) * ::getpagesize(),
                           numberAfter("/sys/fs/cgroup/memory.max").value_or(INT64_MAX));
}

int64_t availableMemory() {
  auto kibibytes = numberAfter("/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : ::sysconf(_SC_PHYS_PAGES) * ::getpagesize();
  if (auto limit = numberAfter("/sys/fs/cgroup/memory.max"))
    bytes =
        std::min(bytes, *limit - numberAfter("/sys/fs/cgroup/memory.stat", "anon ").value_or(0));
  return bytes;
}

std::string processorName() {
  std::string name = lineAfter("/proc/cpuinfo", "model name\t: ");
  return name.empty() ? "CPU" : name;
}

} // namespace kerf
