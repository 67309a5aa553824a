// A config.json, read with the types and limits that importers expect.
#pragma once

#include "format/Json.h"
#include "support/Error.h"

#include <optional>
#include <vector>

namespace kerf {

/// A null counts as absent, unless `has` is asked. Every getter throws an Error that names the file
/// and the key.
class Config {
public:
  static constexpr int64_t kMaxLayers = 4096;
  static constexpr int64_t kMaxHeads = 1 << 16;
  static constexpr int64_t kMaxHeadSize = 1 << 16;
  static constexpr int64_t kMaxSize = 1 << 24;

  explicit Config(const std::filesystem::path &path);

  bool has(const std::string &key) const { return json.contains(key); }
  /// Present, and neither null nor an empty object.
  bool isSet(const std::string &key) const;
  /// For the keys where null means "none", and only absence means the default.
  bool isNull(const std::string &key) const { return has(key) && json[key].is_null(); }
  /// For a key whose values have several types.
  bool is(const std::string &key, const Json &value) const {
    return has(key) && json[key] == value;
  }
  std::vector<std::string> keys() const;
  /// The first of two names for one setting, unless only the second is set.
  const char *either(const char *key, const char *other) const {
    return !isSet(key) && isSet(other) ? other : key;
  }

  int64_t integer(const std::string &key, int64_t fallback, int64_t least, int64_t most) const;
  int64_t size(const std::string &key, int64_t fallback, int64_t most = kMaxSize) const {
    return integer(key, fallback, 1, most);
  }
  /// Finite and above zero, or at least zero if `mayBeZero`. Without a fallback it is required.
  double number(const std::string &key, std::optional<double> fallback,
                bool mayBeZero = false) const;
  bool flag(const std::string &key, bool fallback) const;
  std::string text(const std::string &key, const std::string &fallback) const;
  std::vector<std::string> texts(const std::string &key) const;
  /// Exactly `count` positive ones.
  std::vector<double> numbers(const std::string &key, size_t count) const;
  std::vector<int64_t> integers(const std::string &key, int64_t least, int64_t most) const;
  /// One id or a list of them.
  std::vector<int32_t> tokenIds(const std::string &key) const;
  /// A nested object; empty if absent.
  Config section(const std::string &key) const;
  /// With the keys of `base` that it lacks.
  Config over(const Config &base) const;

  template <typename... Parts>
  [[noreturn]] void refuse(const std::string &key, const Parts &...why) const {
    fail(ErrorCode::InvalidFile, origin, ": ", prefix, key, " is ", spelling(key), why...);
  }

  /// For a setting that is valid, and that transformers' own code may serve.
  /// python/kerf/frontends.py knows such an error by its ending.
  template <typename... Parts>
  [[noreturn]] void leaveToExport(const std::string &key, const Parts &...why) const {
    refuse(key, why..., "; `kerf compile` can try the export");
  }

private:
  std::string spelling(const std::string &key) const;

  Json json;
  std::string origin;
  std::string prefix;
};

} // namespace kerf
