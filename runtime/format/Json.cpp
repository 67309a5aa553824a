#include "format/Json.h"

#include "support/Error.h"
#include "support/File.h"

namespace kerf {
namespace {

constexpr int kMaxDepth = 64;
constexpr int64_t kMaxFileBytes = 100 << 20;

/// Quotes the non-finite literals, and bounds the nesting and the size before the parser sees them.
std::string toStrictJson(std::string_view text, const std::string &origin, int64_t maxValues) {
  std::string strict;
  strict.reserve(text.size());
  int depth = 0;
  int64_t values = 0;
  while (!text.empty()) {
    size_t length = 1;
    char first = text.front();
    if (first == '"') {
      while (length < text.size() && text[length] != '"')
        length += text[length] == '\\' ? 2 : 1;
      length = std::min(length + 1, text.size());
    } else if ((first == '[' || first == '{') && ++depth > kMaxDepth) {
      fail(ErrorCode::InvalidFile, origin, " is nested more than ", kMaxDepth, " levels deep");
    } else if (first == ']' || first == '}') {
      --depth;
    }
    if ((first == ',' || first == '[' || first == '{') && ++values > maxValues)
      fail(ErrorCode::InvalidFile, origin, " has more than ", maxValues,
           " values, which is the limit for such a file");
    bool nonFinite = false;
    for (std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (text.starts_with(word)) {
        nonFinite = true;
        length = word.size();
      }
    }
    strict.append(nonFinite, '"').append(text.substr(0, length)).append(nonFinite, '"');
    text.remove_prefix(length);
  }
  return strict;
}

} // namespace

nlohmann::ordered_json toJson(const Mesh &mesh) {
  nlohmann::ordered_json json;
  for (MeshAxis axis : mesh.statedAxes())
    json[nameOf(axis)] = mesh[axis];
  return json;
}

std::optional<Mesh> readMesh(const Json &json) {
  Mesh mesh;
  for (const auto &[name, size] : json.items()) {
    std::optional<MeshAxis> axis = parseMeshAxis(name);
    if (!axis || !size.is_number_integer() || size < 1 || size > kMaxRanks)
      return std::nullopt;
    mesh[*axis] = size;
  }
  return json.contains("tp") && mesh.isValid() ? std::optional(mesh) : std::nullopt;
}

void rejectLfsPointer(std::string_view start, const std::string &origin) {
  if (start.starts_with("version https://git-lfs"))
    fail(ErrorCode::InvalidFile, origin,
         " is a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder");
}

Json parseJsonObject(std::string_view text, const std::string &origin, int64_t maxValues) {
  rejectLfsPointer(text, origin);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail(ErrorCode::InvalidFile, origin, " is in UTF-16; save it as UTF-8");
  Json json;
  try {
    json = Json::parse(toStrictJson(text, origin, maxValues));
  } catch (const Json::exception &error) {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2); // "[json.exception.parse_error.101] "
    fail(ErrorCode::InvalidFile, origin, " is not valid JSON: ", reason.substr(0, 200));
  }
  if (!json.is_object())
    fail(ErrorCode::InvalidFile, origin, " must hold a JSON object, not ", json.type_name());
  return json;
}

Json readJsonObject(const std::filesystem::path &path, int64_t maxValues) {
  return parseJsonObject(readFile(path, kMaxFileBytes), path.string(), maxValues);
}

} // namespace kerf
