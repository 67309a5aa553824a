#include "format/Safetensors.h"

#include "format/Json.h"
#include "support/Error.h"
#include "support/Numbers.h"
#include "support/Output.h"

#include <bit>

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

namespace kerf {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000; // The format's own limit.

std::optional<Shape> countsAt(const Json &entry, const char *key) {
  if (!entry.contains(key) || !entry[key].is_array())
    return std::nullopt;
  Shape counts;
  for (const Json &count : entry[key]) {
    if (!count.is_number_unsigned() || count.get<uint64_t>() > INT64_MAX)
      return std::nullopt;
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

StoredTensor parseEntry(const std::string &name, const Json &entry,
                        const std::shared_ptr<const File> &file, int64_t dataStart) {
  std::string origin = file->path().string();
  auto shape = countsAt(entry, "shape");
  auto offsets = countsAt(entry, "data_offsets");
  if (!shape || !offsets || offsets->size() != 2 || (*offsets)[0] > (*offsets)[1] ||
      !entry.contains("dtype") || !entry["dtype"].is_string())
    fail(ErrorCode::InvalidFile, origin, ": the header's entry for ", name, " is damaged");
  int64_t begin = (*offsets)[0], end = (*offsets)[1];
  if (end > file->size() - dataStart)
    fail(ErrorCode::InvalidFile, origin, " is cut short: ", name, " ends ",
         end - (file->size() - dataStart), " bytes past the end of the file; download it again");

  auto typeName = entry["dtype"].get<std::string>();
  std::optional<ScalarType> type = parseStoredType(typeName);
  auto dtype = type && isFloat(*type) ? std::optional(static_cast<DType>(*type)) : std::nullopt;
  if (int64_t bytes = bytesOfElement(typeName)) {
    bool overflow = false;
    for (int64_t size : *shape)
      overflow |= __builtin_mul_overflow(bytes, size, &bytes);
    if (overflow || bytes != end - begin)
      fail(ErrorCode::InvalidFile, origin, ": ", name, " has ", end - begin,
           " bytes, which does not fit ", typeName, " ", formatShape(*shape));
  }
  return {name, file, typeName, dtype, *shape, dataStart + begin, end - begin};
}

} // namespace

int64_t bytesOfElement(std::string_view typeName) {
  if (std::optional<ScalarType> type = parseStoredType(typeName))
    return sizeOf(*type);
  return typeName == kStoredE4m3 || typeName == "F8_E8M0" || typeName == "U8" || typeName == "I8";
}

void StoredTensor::forEachRun(int64_t begin, int64_t end,
                              const std::function<void(ByteRun)> &visit) const {
  if (!held)
    visit({begin, begin, end - begin});
  else if (bytes > 0)
    kerf::forEachRun(*held, shape, elementBytes(), begin, end, visit);
}

void StoredTensor::read(int64_t begin, void *to, int64_t count) const {
  if (compute) {
    compute(begin, static_cast<std::byte *>(to), count);
    return;
  }
  if (!held) {
    file->read(offset + begin, to, count);
    return;
  }
  ByteRun all{begin, 0, 0};
  forEachRun(begin, begin + count, [&](ByteRun run) {
    all.local = all.length == 0 ? run.local : all.local;
    all.length += run.length;
  });
  if (all.length != count)
    fail(ErrorCode::InvalidFile, file->path().string(), " lacks a part of ", name,
         " that its rank needs; pack the model again");
  file->read(offset + all.local, to, count);
}

std::vector<StoredTensor> readSafetensorsHeader(const std::filesystem::path &path,
                                                Metadata *metadata) {
  auto file = std::make_shared<const File>(path);
  std::string start(std::min<int64_t>(file->size(), 64), '\0');
  file->read(0, start.data(), std::ssize(start));
  rejectLfsPointer(start, path.string());

  uint64_t length = 0;
  if (file->size() > kLengthBytes)
    file->read(0, &length, kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes)
    fail(ErrorCode::InvalidFile, path.string(), " is not a safetensors file");
  int64_t dataStart = kLengthBytes + static_cast<int64_t>(length);
  if (dataStart > file->size())
    fail(ErrorCode::InvalidFile, path.string(), " is cut short in its header; download it again");

  std::string text(length, '\0');
  file->read(kLengthBytes, text.data(), std::ssize(text));
  Json header = parseJsonObject(text, "the header of " + path.string(), kMaxListed);
  std::vector<StoredTensor> tensors;
  for (const auto &[name, entry] : header.items())
    if (name != "__metadata__")
      tensors.push_back(parseEntry(name, entry, file, dataStart));
  if (metadata && header["__metadata__"].is_object())
    for (const auto &[key, value] : header["__metadata__"].items())
      (*metadata)[key] = value.is_string() ? value.get<std::string>() : "";
  return tensors;
}

HostTensor readTensor(const StoredTensor &tensor) {
  std::optional<ScalarType> type = parseStoredType(tensor.typeName);
  if (!type)
    fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name, " has type ",
         tensor.typeName, "; Kerf reads F32, BF16, F16, I64, I32 and BOOL");
  HostTensor host{*type, tensor.shape,
                  std::vector<std::byte>(countElements(tensor.shape) * sizeOf(*type))};
  tensor.forEachRun(0, std::ssize(host.bytes), [&](ByteRun run) {
    tensor.file->read(tensor.offset + run.local, host.bytes.data() + run.whole, run.length);
  });
  return host;
}

void HeaderWriter::add(const std::string &name, std::string_view typeName, const Shape &shape,
                       int64_t bytes) {
  Json entry = {{"dtype", typeName}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
  entries += (entries.empty() ? "" : ",") + Json(name).dump() + ":" + entry.dump();
  end += bytes;
}

std::string HeaderWriter::finish(const Metadata &metadata) const {
  std::string text = "{";
  if (!metadata.empty())
    text += R"("__metadata__":)" + Json(metadata).dump() + (entries.empty() ? "" : ",");
  text += entries + "}";
  text.resize(roundUp(std::ssize(text), 8), ' ');
  uint64_t length = text.size();
  if (length > kMaxHeaderBytes)
    fail(ErrorCode::InvalidArgument, "there are too many tensors for one safetensors file");
  return std::string(reinterpret_cast<const char *>(&length), kLengthBytes) + text;
}

void writeSafetensors(const std::filesystem::path &path, const std::vector<NamedTensor> &tensors) {
  HeaderWriter header;
  std::vector<std::string_view> parts(1);
  for (const NamedTensor &tensor : tensors) {
    header.add(tensor.name, storedNameOf(tensor.type), tensor.shape, std::ssize(tensor.bytes));
    parts.emplace_back(reinterpret_cast<const char *>(tensor.bytes.data()), tensor.bytes.size());
  }
  std::string text = header.finish({});
  parts[0] = text;
  writeFile(path, parts);
}

} // namespace kerf
