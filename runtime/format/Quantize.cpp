#include "format/Quantize.h"

#include "support/Error.h"
#include "support/Numbers.h"

#include <cstring>

namespace kerf {
namespace {

/// The least and the greatest of the values and 0. One is not finite if a value is not.
std::array<float, 2> rangeOf(std::span<const float> values) {
  // As integers, floats of one sign are in the order of their sizes, with NaN last.
  int32_t positive = 0;
  uint32_t negative = 0x80000000;
  for (float value : values) {
    positive = std::max(positive, std::bit_cast<int32_t>(value));
    negative = std::max(negative, std::bit_cast<uint32_t>(value));
  }
  return {std::bit_cast<float>(negative), std::bit_cast<float>(positive)};
}

/// To the nearest, for the sizes that a code has.
int roundToInteger(float value) { return static_cast<int>(value + 0x1.8p23F - 0x1.8p23F); }

/// Appends a scale and any zero point for `group`, and writes the codes of its part `wanted`.
void quantizeGroup(const Encoding &encoding, std::span<const float> group,
                   std::span<const float> wanted, uint8_t *codes, CodeBlock &block,
                   const std::string &name) {
  auto [least, most] = rangeOf(group);
  int last = (1 << bitsOf(encoding.codes)) - 1;
  float step = isInteger(encoding.codes) ? (most - least) / static_cast<float>(last)
                                         : std::max(most, -least) / 448;
  step = scaleToFloat(encoding.scales,
                      block.scales.emplace_back(floatToScale(encoding.scales, std::abs(step))));
  if (!std::isfinite(step + least + most))
    fail(ErrorCode::InvalidFile, name, " holds NaN or infinity, so it cannot be quantised");
  float inverse = std::isnormal(step) ? 1 / step : 0;
  if (!isInteger(encoding.codes)) {
    std::ranges::transform(wanted, codes,
                           [=](float value) { return floatToE4m3(value * inverse); });
    return;
  }
  int zero = block.zeros.emplace_back(std::min(roundToInteger(-least * inverse), last));
  std::ranges::transform(wanted, codes, [=](float value) {
    return std::clamp(roundToInteger(value * inverse) + zero, 0, last);
  });
}

/// The bytes of one field for a whole matrix.
std::vector<uint8_t> encode(const CodeReader &form, const Field &field, const StoredTensor &floats,
                            int64_t elementBytes, int64_t matrix) {
  constexpr int64_t kRows = 64;
  Sides grid{form.sides[0], ceilDiv(form.sides[1], field.block[1])};
  EntryPlaces place(field, elementBytes, {0, {}, grid});
  std::vector<uint8_t> bytes(place.size[0] * place.size[1] * elementBytes);
  auto write = [&]<typename T>(const std::vector<T> &entries, int64_t first) {
    for (int64_t at = 0, row = first; at < std::ssize(entries); ++row) {
      for (int64_t along : place.bits[1]) {
        int64_t bit = place.bits[0][row] + along;
        if constexpr (sizeof(T) == 1)
          bytes[bit >> 3] |= (entries[at++] ^ (field.type == "I8" ? 0x80 : 0)) << (bit & 7);
        else
          std::memcpy(&bytes[bit >> 3], &entries[at++], elementBytes);
      }
    }
  };
  for (int64_t first = 0; first < grid[0]; first += kRows) {
    Area rows{matrix, {first, 0}, {std::min(kRows, grid[0] - first), form.sides[1]}};
    CodeBlock block = quantize(form, rows, floatsOf(floats), floats.name);
    if (field.role == Field::Role::Scales)
      write(block.scales, first);
    else
      write(field.role == Field::Role::Codes ? block.codes : block.zeros, first);
  }
  return bytes;
}

StoredTensor computedTensor(const StoredTensor &floats, const std::string &name,
                            std::string_view type, const Shape &shape) {
  StoredTensor tensor{name, floats.file, std::string(type), std::nullopt, shape};
  if (std::optional<ScalarType> known = parseStoredType(type); known && isFloat(*known))
    tensor.dtype = static_cast<DType>(*known);
  tensor.bytes = countElements(shape) * tensor.elementBytes();
  return tensor;
}

/// It keeps a matrix until its last byte has been read.
StoredTensor fieldOf(const StoredTensor &floats, const Encoding &encoding, const Field &field) {
  StoredTensor tensor = computedTensor(floats, field.nameFor(floats.name), field.type,
                                       field.shapeFor(encoding, floats.shape));
  int64_t each =
      tensor.bytes /
      std::max<int64_t>(countElements({floats.shape.begin(), floats.shape.end() - 2}), 1);
  auto kept = std::make_shared<std::map<int64_t, std::vector<uint8_t>>>();
  tensor.compute = [=, &floats, size = tensor.elementBytes()](int64_t begin, std::byte *to,
                                                              int64_t count) {
    for (int64_t done = 0, part = 0; done < count; done += part) {
      auto [matrix, start] = std::div(begin + done, each);
      std::vector<uint8_t> &bytes = (*kept)[matrix];
      if (bytes.empty())
        bytes = encode({encoding, floats.shape}, field, floats, size, matrix);
      part = std::min(count - done, each - start);
      std::memcpy(to + done, &bytes[start], part);
      if (start + part == each)
        kept->erase(matrix);
    }
  };
  return tensor;
}

/// Kerf does not need it, but compressed-tensors does.
StoredTensor shapeTensorOf(const StoredTensor &floats) {
  StoredTensor tensor =
      computedTensor(floats, floats.name + "_shape", "I64", {std::ssize(floats.shape)});
  tensor.compute = [&floats](int64_t begin, std::byte *to, int64_t count) {
    std::copy_n(std::as_bytes(std::span(floats.shape)).begin() + begin, count, to);
  };
  return tensor;
}

} // namespace

FloatReader floatsOf(const StoredTensor &tensor) {
  return [&tensor](const Area &area, float *to) {
    DType type = tensor.dtype.value_or(DType::F32);
    int64_t rows = tensor.shape.end()[-2], columns = tensor.shape.back();
    int64_t together = area.size[1] == columns ? area.size[0] : 1;
    std::vector<std::byte> stored(together * area.size[1] * sizeOf(type));
    for (int64_t row = 0; row < area.size[0]; row += together) {
      tensor.read(((area.matrix * rows + area.first[0] + row) * columns + area.first[1]) *
                      sizeOf(type),
                  stored.data(), std::ssize(stored));
      convert(type, stored.data(), DType::F32, to + row * area.size[1], together * area.size[1]);
    }
  };
}

CodeBlock quantize(const CodeReader &form, const Area &area, const FloatReader &read,
                   const std::string &name) {
  const Encoding &encoding = form.encoding;
  CodeBlock block{.codes = std::vector<uint8_t>(area.size[0] * area.size[1]),
                  .scaleType = encoding.scales};
  block.setGroups(encoding, area);
  int64_t groupSize = encoding.block[1], skipped = area.first[1] % groupSize;
  int64_t start = area.first[1] - skipped;
  int64_t width = std::min(block.groups * groupSize, form.sides[1] - start);
  constexpr int64_t kRows = 32;
  std::vector<float> values(kRows * width), flipped(encoding.isTransposed ? values.size() : 0);
  for (int64_t first = 0; first < area.size[0]; first += kRows) {
    int64_t rows = std::min(kRows, area.size[0] - first);
    if (encoding.isTransposed) {
      read({area.matrix, {start, area.first[0] + first}, {width, rows}}, flipped.data());
      for (int64_t row = 0; row < rows; ++row)
        for (int64_t input = 0; input < width; ++input)
          values[row * width + input] = flipped[input * rows + row];
    } else {
      read({area.matrix, {area.first[0] + first, start}, {rows, width}}, values.data());
    }
    for (int64_t row = 0; row < rows; ++row) {
      std::span own(&values[row * width], width);
      for (int64_t input = 0; input < width; input += groupSize) {
        int64_t end = std::min(input + groupSize, width), from = std::max(input, skipped);
        quantizeGroup(encoding, own.subspan(input, end - input),
                      own.subspan(from, std::min(end, skipped + area.size[1]) - from),
                      &block.codes[(first + row) * area.size[1] + from - skipped], block, name);
      }
    }
  }
  return block;
}

Checkpoint quantized(const Checkpoint &stored, std::span<const WeightSpec> weights) {
  std::map<const StoredTensor *, Encoding> encodings;
  for (const WeightSpec &weight : weights)
    if (weight.encoding && weight.encoding->isFromFloats)
      for (const StoredWeight &tensors : stored.require(weight))
        encodings[tensors.front()] = *weight.encoding;
  std::vector<StoredTensor> all;
  for (const auto &[name, tensor] : stored.all()) {
    auto found = encodings.find(&tensor);
    if (found == encodings.end()) {
      all.push_back(tensor);
      continue;
    }
    for (const Field &field : fieldsOf(found->second))
      all.push_back(fieldOf(tensor, found->second, field));
    if (found->second.layout == Encoding::Layout::Packed)
      all.push_back(shapeTensorOf(tensor));
  }
  return {stored.path(), all};
}

} // namespace kerf
