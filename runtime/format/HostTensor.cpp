#include "format/HostTensor.h"

#include "support/Error.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace kerf {
namespace {

using Names = std::array<std::string_view, 6>;

constexpr Names kScalarNames{"f32", "bf16", "f16", "i64", "i32", "i1"};
constexpr Names kStoredNames{"F32", "BF16", "F16", "I64", "I32", "BOOL"};

std::optional<ScalarType> find(const Names &names, std::string_view name) {
  const auto *found = std::ranges::find(names, name);
  if (found == names.end())
    return std::nullopt;
  return static_cast<ScalarType>(found - names.begin());
}

} // namespace

std::string formatShape(const Shape &shape) {
  std::string text;
  for (int64_t size : shape)
    text += cat(text.empty() ? "" : ", ", size == -1 ? "?" : cat(size));
  return "[" + text + "]";
}

int64_t countElements(const Shape &shape) {
  // Zeros are left out of the check, so that no product of some of the sizes can overflow either.
  constexpr int64_t kMost = int64_t{1} << 48;
  int64_t count = 1, bound = 1;
  for (int64_t size : shape) {
    if (size < 0 || size > kMost / bound)
      fail(ErrorCode::InvalidArgument, "no tensor can have the shape ", formatShape(shape));
    count *= size;
    bound *= std::max<int64_t>(size, 1);
  }
  return count;
}

int64_t sizeOf(ScalarType type) { return std::array{4, 2, 2, 8, 4, 1}[static_cast<size_t>(type)]; }

std::string_view nameOf(ScalarType type) { return kScalarNames[static_cast<size_t>(type)]; }

std::optional<ScalarType> parseScalarType(std::string_view name) {
  return find(kScalarNames, name);
}

std::string_view storedNameOf(ScalarType type) { return kStoredNames[static_cast<size_t>(type)]; }

std::optional<ScalarType> parseStoredType(std::string_view name) {
  return find(kStoredNames, name);
}

HostTensor HostTensor::convertedTo(ScalarType other) const {
  int64_t count = countElements(shape);
  HostTensor result{other, shape, std::vector<std::byte>(count * sizeOf(other))};
  if (isFloat(type) && count > 0)
    convert(static_cast<DType>(type), bytes.data(), static_cast<DType>(other), result.bytes.data(),
            count);
  for (int64_t index = 0; index < count && !isFloat(type); ++index) {
    int64_t value = 0;
    std::memcpy(&value, &bytes[index * sizeOf(type)], sizeOf(type));
    value = type == ScalarType::I32 ? static_cast<int32_t>(value) : value;
    value = type == ScalarType::Bool || other == ScalarType::Bool ? value != 0 : value;
    if (other == ScalarType::I32 && value != static_cast<int32_t>(value))
      fail(ErrorCode::InvalidArgument, value, " does not fit in a tensor of i32");
    std::memcpy(&result.bytes[index * sizeOf(other)], &value, sizeOf(other));
  }
  return result;
}

} // namespace kerf
