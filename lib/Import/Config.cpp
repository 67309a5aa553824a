#include "Config.h"

#include <cmath>

namespace kerf {

Config::Config(const std::filesystem::path &path)
    : json(readJsonObject(path)), origin(path.string()) {}

bool Config::isSet(const std::string &key) const {
  return has(key) && !json[key].is_null() && json[key] != Json::object();
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> all;
  for (const auto &[key, value] : json.items())
    all.push_back(key);
  return all;
}

std::string Config::spelling(const std::string &key) const {
  return has(key) ? json[key].dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 80) : "missing";
}

int64_t Config::integer(const std::string &key, int64_t fallback, int64_t least,
                        int64_t most) const {
  if (!isSet(key))
    return fallback;
  const Json &value = json[key];
  double real = value.is_number() ? value.get<double>() : NAN;
  if (real != std::floor(real) || real < static_cast<double>(least) ||
      real > static_cast<double>(most))
    refuse(key, ", but must be a whole number from ", least, " to ", most);
  return static_cast<int64_t>(real);
}

double Config::number(const std::string &key, std::optional<double> fallback,
                      bool mayBeZero) const {
  if (!isSet(key) && fallback)
    return *fallback;
  double value = isSet(key) && json[key].is_number() ? json[key].get<double>() : NAN;
  if (!std::isfinite(static_cast<float>(value)) || value < 0 || (value == 0 && !mayBeZero))
    refuse(key, ", but must be a ", mayBeZero ? "number that is not negative" : "positive number");
  return value;
}

bool Config::flag(const std::string &key, bool fallback) const {
  if (!isSet(key))
    return fallback;
  if (!json[key].is_boolean())
    refuse(key, ", but must be true or false");
  return json[key].get<bool>();
}

std::string Config::text(const std::string &key, const std::string &fallback) const {
  if (!isSet(key))
    return fallback;
  if (!json[key].is_string())
    refuse(key, ", but must be a string");
  return json[key].get<std::string>();
}

std::vector<std::string> Config::texts(const std::string &key) const {
  if (!isSet(key))
    return {};
  if (!json[key].is_array() ||
      !std::all_of(json[key].begin(), json[key].end(), std::mem_fn(&Json::is_string)))
    refuse(key, ", but must be a list of strings");
  return json[key].get<std::vector<std::string>>();
}

std::vector<double> Config::numbers(const std::string &key, size_t count) const {
  auto isPositive = [](const Json &value) {
    return value.is_number() && std::isnormal(value.get<float>()) && value > 0;
  };
  if (!isSet(key) || !json[key].is_array() || json[key].size() != count ||
      !std::all_of(json[key].begin(), json[key].end(), isPositive))
    refuse(key, ", but must be a list of ", count, " positive numbers");
  return json[key].get<std::vector<double>>();
}

std::vector<int64_t> Config::integers(const std::string &key, int64_t least, int64_t most) const {
  auto fits = [&](const Json &value) {
    return value.is_number_integer() && value.get<double>() >= static_cast<double>(least) &&
           value.get<double>() <= static_cast<double>(most);
  };
  if (!isSet(key))
    return {};
  if (!json[key].is_array() || !std::all_of(json[key].begin(), json[key].end(), fits))
    refuse(key, ", but must be a list of whole numbers from ", least, " to ", most);
  return json[key].get<std::vector<int64_t>>();
}

std::vector<int32_t> Config::tokenIds(const std::string &key) const {
  std::vector<int32_t> ids;
  if (!isSet(key))
    return ids;
  for (const Json &id : json[key]) { // A lone value iterates over itself.
    if (!id.is_number_integer() || id.get<double>() > INT32_MAX)
      refuse(key, ", but must be a token id or a list of them");
    if (id >= 0) // Some configs write -1 for none.
      ids.push_back(id.get<int32_t>());
  }
  return ids;
}

Config Config::section(const std::string &key) const {
  if (isSet(key) && !json[key].is_object())
    refuse(key, ", but must be an object");
  Config nested = *this;
  nested.json = isSet(key) ? json[key] : Json::object();
  nested.prefix += key + ".";
  return nested;
}

Config Config::over(const Config &base) const {
  Config both = json.empty() ? base : *this;
  both.json = base.json;
  both.json.update(json);
  return both;
}

} // namespace kerf
