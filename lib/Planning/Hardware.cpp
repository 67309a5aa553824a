#include "kerf/Planning/Hardware.h"

#include "format/Json.h"
#include "support/Error.h"
#include "support/File.h"
#include "support/Numbers.h"
#include "support/Sort.h"
#include "support/Units.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace kerf {
namespace {

/// "2xa,b" is a, a and b.
std::vector<std::string> expandList(const char *option, const std::string &text) {
  std::vector<std::string> items;
  std::istringstream list(text + ",");
  for (std::string item; std::getline(list, item, ',');) {
    size_t digits = item.find_first_not_of("0123456789");
    bool repeats = digits > 0 && digits < 7 && std::tolower(item[digits]) == 'x';
    size_t count = repeats ? std::stoul(item) : 1;
    if (count < 1 || items.size() + count > kMaxRanks)
      fail(ErrorCode::InvalidArgument, option, " can list from 1 to ", kMaxRanks, " devices");
    items.insert(items.end(), count, repeats ? item.substr(digits + 1) : item);
  }
  return items;
}

int64_t parseMemory(const std::string &origin, const std::string &text) try {
  int64_t bytes = parseSize(text);
  if (bytes < 1024)
    fail(ErrorCode::InvalidArgument, "'", text, "' is ", bytes, " bytes; for GiB, write ", bytes,
         "G");
  return bytes;
} catch (const Error &error) {
  fail(error.code, origin, ": ", error.what());
}

Hardware requirePreset(const std::string &name, const char *otherwise) {
  if (std::optional<Hardware> preset = findPreset(name))
    return *preset;
  std::string names;
  for (const std::string &each : presetNames())
    names += (names.empty() ? "" : ", ") + each;
  fail(ErrorCode::InvalidArgument, "the hardware '", name, "' is ", otherwise, " preset (", names,
       ")");
}

/// The devices talk at the pace of the slowest link.
void append(Hardware &all, const Hardware &more) {
  all.devices.insert(all.devices.end(), more.devices.begin(), more.devices.end());
  all.source = more.source == Hardware::Source::DataSheet ? more.source : all.source;
  for (Link Hardware::*link : {&Hardware::link, &Hardware::network})
    if ((more.*link).bytesPerSecond < (all.*link).bytesPerSecond)
      all.*link = more.*link;
}

/// One object of a profile. Each key must be read, so that a misspelt one is noticed.
class Fields {
public:
  Fields(Json json, std::string origin) : json(std::move(json)), origin(std::move(origin)) {
    if (!this->json.is_object())
      refuse("is not an object");
  }

  Json take(const char *key) {
    Json value = json.value(key, Json());
    json.erase(key);
    return value;
  }

  /// With a `fallback` of 0, the key is required.
  double number(const char *key, double fallback = 0, double most = 1e18) {
    Json value = take(key);
    if (value.is_null() && fallback > 0)
      return fallback;
    if (!value.is_number() || value.get<double>() <= 0 || value.get<double>() > most)
      refuse(cat("needs a number above 0 and up to ", most, " for \"", key, "\""));
    return value;
  }

  int count(const char *key, int fallback = 0) {
    double value = number(key, fallback, 1 << 16);
    if (value != std::floor(value))
      refuse(cat("needs a whole number for \"", key, "\""));
    return static_cast<int>(value);
  }

  int64_t bytes(const char *key, int64_t fallback = 0) {
    return json.value(key, Json()).is_string()
               ? parseMemory(cat(origin, ": ", key), take(key))
               : static_cast<int64_t>(std::ceil(number(key, static_cast<double>(fallback))));
  }

  std::string text(const char *key, const std::string &fallback) {
    Json value = take(key);
    if (!value.is_null() && !value.is_string())
      refuse(cat("needs a string for \"", key, "\""));
    return value.is_null() ? fallback : value.get<std::string>();
  }

  void readObject(const char *key, const std::function<void(Fields &)> &read) {
    if (Json value = take(key); !value.is_null()) {
      Fields inner(value, cat(origin, ": ", key));
      read(inner);
      inner.finish();
    }
  }

  void finish() const {
    if (!json.empty())
      refuse(cat("has the unknown key \"", json.begin().key(), "\""));
  }

  [[noreturn]] void refuse(const std::string &why) const {
    fail(ErrorCode::InvalidFile, origin, " ", why);
  }

private:
  Json json;
  std::string origin;
};

Hardware readDevice(Fields fields, int64_t hostMemory) {
  std::string preset = fields.text("preset", "");
  Hardware own = preset.empty()
                     ? Hardware{.devices = {{"device", hostMemory}}, .link = {10e-6, 20e9}}
                     : requirePreset(preset, "no");
  auto &[name, memory, speed] = own.devices[0];
  Speed ofSheet = speed;
  name = fields.text("name", name);
  memory = fields.bytes("memory", memory);
  speed.bytesPerSecond = fields.number("bytes_per_s", speed.bytesPerSecond);
  speed.flops = fields.number("flops", speed.flops);
  speed.flopsF32 = fields.number("flops_f32", preset.empty() ? speed.flops : speed.flopsF32);
  speed.launchSeconds = fields.number("launch_s", preset.empty() ? 2e-6 : speed.launchSeconds);
  own.source = speed == ofSheet ? own.source : Hardware::Source::File;
  own.resize(fields.count("count", 1));
  fields.finish();
  return own;
}

Hardware readProfile(const std::string &path) {
  Fields file(readJsonObject(path), path);
  if (int version = file.count("version", 1); version > kProfileVersion)
    file.refuse(
        cat("has format version ", version, ", and this Kerf reads up to ", kProfileVersion));
  std::optional<Hardware::Host> host;
  file.readObject("host", [&](Fields &fields) {
    host = {fields.count("cores"), fields.number("bytes_per_s"), fields.bytes("memory")};
  });
  Json devices = file.take("devices");
  if (!devices.is_array() || devices.empty())
    file.refuse("needs a list of \"devices\"");
  Hardware all;
  for (size_t index = 0; index < devices.size(); ++index) {
    Hardware own =
        readDevice({devices[index], cat(path, ": device ", index)}, host ? host->memory : 0);
    if (index == 0)
      all = own;
    else
      append(all, own);
    if (all.size() > kMaxRanks)
      file.refuse(cat("has over ", kMaxRanks, " devices"));
  }
  for (auto [key, link] : {std::pair("link", &all.link), {"network", &all.network}})
    file.readObject(key, [&](Fields &fields) {
      *link = {fields.number("latency_s", link->latency),
               fields.number("bytes_per_s", link->bytesPerSecond)};
    });
  all.host = host;
  all.perNode = file.count("devices_per_node", all.perNode ? all.perNode : kMaxRanks);
  if (file.text("source", "") == "measured")
    all.source = Hardware::Source::Measurement;
  file.finish();
  return all;
}

Hardware readHardware(const std::string &text, bool prefersGpus) {
  if (text.empty()) {
    if (!prefersGpus)
      return describeThisCpu();
    Hardware standIn = requirePreset("a100", "no");
    standIn.isAssumed = true;
    return describeTheseGpus().value_or(standIn);
  }
  if (!findPreset(text) && (isListed(text) || text.ends_with(".json")))
    return readProfile(text);
  std::vector<std::string> names = expandList("--hardware", text);
  Hardware all = requirePreset(names[0], "neither a file nor a");
  for (const std::string &name : std::span(names).subspan(1))
    append(all, requirePreset(name, "no"));
  return all;
}

} // namespace

Hardware findHardware(const HardwareOptions &options, bool prefersGpus, int ranks) {
  if (options.devices < 0 || options.devices > kMaxRanks)
    fail(ErrorCode::InvalidArgument, "devices must be from 1 to ", kMaxRanks, ", not ",
         options.devices);
  Hardware hardware = readHardware(options.hardware, prefersGpus);
  std::vector<std::string> sizes;
  if (!options.memory.empty())
    sizes = expandList("--memory", options.memory);
  int64_t nodes = std::clamp<int64_t>(options.nodes, 1, kMaxRanks);
  int64_t listed = std::max<int64_t>(hardware.size(), std::ssize(sizes));
  int64_t count = options.devices ? options.devices : listed > 1 || !ranks ? listed * nodes : ranks;
  if (count > kMaxRanks || options.nodes < 0 || (options.nodes && count % options.nodes != 0))
    fail(ErrorCode::InvalidArgument, count, " devices cannot be in ", options.nodes,
         " nodes; each node has equally many, and there are at most ", kMaxRanks, " in all");
  // A list may also be that of each node. Of a machine's devices, the largest may be enough.
  auto fits = [&](int64_t length) {
    return length <= 1 || length == count || length * nodes == count;
  };
  if (!fits(std::ssize(sizes)) || (!fits(hardware.size()) && hardware.size() < count))
    fail(ErrorCode::InvalidArgument,
         fits(std::ssize(sizes)) ? "the hardware has " : "--memory has ",
         fits(std::ssize(sizes)) ? hardware.size() : std::ssize(sizes), " devices, but there are ",
         count, "; list one for all, each of a node, or all");
  if (count < hardware.size()) {
    Hardware all = hardware;
    all.perNode = all.size();
    std::ranges::transform(all.place(static_cast<int>(count)), hardware.devices.begin(),
                           [&](int device) { return all.devices[device]; });
  }
  hardware.resize(static_cast<int>(count));
  hardware.perNode =
      static_cast<int>(options.nodes      ? count / options.nodes
                       : hardware.perNode ? std::min<int64_t>(hardware.perNode, count)
                                          : count);
  for (size_t index = 0; index < hardware.devices.size() && !sizes.empty(); ++index)
    hardware.devices[index].memory = parseMemory("--memory", sizes[index % sizes.size()]);
  if (hardware.host && !sizes.empty())
    hardware.host->memory = 0;
  return hardware;
}

void Hardware::resize(int count) {
  size_t period = devices.size();
  devices.resize(count);
  for (size_t index = period; index < devices.size(); ++index)
    devices[index] = devices[index - period];
}

std::vector<int> Hardware::place(int ranks, bool bySpeed) const {
  using Merit = std::pair<double, double>;
  auto meritOf = [&](int device) {
    auto memory = static_cast<double>(devices[device].memory);
    double speed = devices[device].speed.bytesPerSecond;
    return bySpeed ? Merit(speed, memory) : Merit(memory, speed);
  };
  std::vector<int> best(ranks), own;
  std::iota(best.begin(), best.end(), 0);
  Merit most;
  for (int first = 0; ranks <= perNode && first + ranks <= size(); first += perNode) {
    own.resize(std::min(perNode, size() - first));
    std::iota(own.begin(), own.end(), first);
    if (first > 0 && std::ranges::all_of(own, [&](int device) {
          return meritOf(device) == meritOf(device - perNode);
        }))
      continue;
    sortStably(own, std::greater(), meritOf);
    own.resize(ranks);
    Merit total;
    for (int device : own)
      total = {total.first + meritOf(device).first, total.second + meritOf(device).second};
    if (total > std::exchange(most, std::max(most, total)))
      best = own;
  }
  std::ranges::sort(best);
  return best;
}

Speed Hardware::speedOf(int device, int ranks, double busy) const {
  Speed speed = devices[device].speed;
  if (!host)
    return speed;
  int local = std::min(ranks, perNode);
  double working = std::max(1.0, local * busy / ranks);
  double threads = local <= host->cores ? std::floor(1.0 * host->cores / local)
                                        : std::min(1.0, host->cores / working);
  speed.bytesPerSecond = std::min(speed.bytesPerSecond * threads, host->bytesPerSecond / working);
  speed.flops *= threads;
  speed.flopsF32 *= threads;
  // Each kernel of a rank with several threads wakes them and waits for them.
  speed.launchSeconds += threads > 1 ? link.latency : 0;
  return speed;
}

int64_t Hardware::capacityOf(int device, int ranks) const {
  return host && host->memory ? host->memory / std::min(ranks, perNode) : devices[device].memory;
}

std::string Hardware::describe() const {
  bool sharesMemory = host && host->memory;
  std::string text;
  for (auto first = devices.begin(); first != devices.end() && !sharesMemory;) {
    auto end = std::find_if(first, devices.end(), [&](const DeviceSpec &other) {
      return other.name != first->name || other.memory != first->memory;
    });
    text += cat(text.empty() ? "" : " + ", end - first > 1 ? cat(end - first, " x ") : "",
                host ? "" : first->name + " of ", formatBytes(first->memory));
    first = end;
  }
  if (host)
    text = cat(sharesMemory ? cat("up to ", size(), " rank(s)") : text, " on ", host->cores,
               " core(s) of ", devices[0].name,
               sharesMemory ? " with " + formatBytes(host->memory) : "");
  constexpr std::array kSources{"estimated; 'kerf-bench --calibrate' measures them",
                                "from data sheets, not measured", "measured", "from the file"};
  return cat(isThisMachine ? "this machine, " : "",
             isAssumed ? "this machine has no GPU, so name yours with --hardware; this assumes "
                       : "",
             text, perNode < size() ? cat(", in ", ceilDiv(size(), perNode), " nodes") : "",
             ". Speeds are ", kSources[static_cast<size_t>(source)]);
}

} // namespace kerf
