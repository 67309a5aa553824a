#include "format/CodeBlock.h"

#include "support/Error.h"
#include "support/Numbers.h"

#include <cstring>

namespace kerf {
namespace {

using Role = Field::Role;

const StoredTensor *tensorOf(const StoredWeight &tensors, Role role) {
  return tensors[static_cast<size_t>(role)];
}

[[noreturn]] void refuseDamaged(const StoredTensor &tensor, std::string_view content) {
  fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name, " holds ", content,
       ", so the file is damaged; download it again");
}

/// As [outputs][inputs]. An entry that is narrower than T has zeros above it.
template <typename T>
std::vector<T> readEntries(const Field &field, const StoredTensor &tensor, Sides sides,
                           const Area &entries) {
  int64_t elementBytes = tensor.elementBytes();
  EntryPlaces place(field, elementBytes, entries);
  Sides grid{1, 1};
  for (auto [side, size] : field.dims)
    grid[side.value_or(1) ^ int{field.isByInputs}] *= side ? ceilDiv(sides[*side], size) : size;
  int64_t rowBytes = place.size[1] * elementBytes;
  int64_t together = place.size[1] == grid[1] ? place.size[0] : 1;
  std::vector<uint8_t> raw(place.size[0] * rowBytes + sizeof(T));
  for (int64_t row = 0; row < place.size[0]; row += together)
    tensor.read(((entries.matrix * grid[0] + place.first[0] + row) * grid[1] + place.first[1]) *
                    elementBytes,
                &raw[row * rowBytes], together * rowBytes);
  for (size_t at = 0; field.addend != 0 && at + sizeof(uint32_t) <= raw.size();
       at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, &raw[at], sizeof(word));
    word += field.addend;
    std::memcpy(&raw[at], &word, sizeof(word));
  }

  auto [outputs, inputs] = entries.size;
  if constexpr (sizeof(T) == 1) {
    if (elementBytes == field.perElement && field.packedSide == 1 && !field.isByInputs &&
        rowBytes == inputs) {
      raw.pop_back();
      return raw;
    }
  }
  std::vector<T> result(outputs * inputs);
  auto mask = static_cast<T>((uint64_t{1} << 8 * elementBytes / field.perElement) - 1);
  // In runs of inputs, so that stored rows stay in the cache when they are the inputs.
  for (int64_t first = 0, run = field.isByInputs ? 128 : inputs; first < inputs; first += run) {
    for (int64_t output = 0; output < outputs; ++output) {
      const int64_t *along = place.bits[1].data();
      const uint8_t *from = raw.data();
      T *to = &result[output * inputs];
      for (int64_t input = first, start = place.bits[0][output],
                   end = std::min(first + run, inputs);
           input < end; ++input) {
        int64_t bit = start + along[input];
        T entry;
        std::memcpy(&entry, from + (bit >> 3), sizeof(T));
        to[input] = entry >> (bit & 7) & mask;
      }
    }
  }
  return result;
}

/// Tools that lack FP8 save its codes in a wider type, beside their scales.
std::vector<uint8_t> narrowCodes(const StoredTensor &tensor, DType type,
                                 const std::vector<uint32_t> &stored) {
  std::vector<uint8_t> codes;
  codes.reserve(stored.size());
  for (uint32_t bits : stored) {
    float value = scaleToFloat(static_cast<ScaleType>(type), bits);
    if (e4m3ToFloat(codes.emplace_back(floatToE4m3(value))) != value)
      fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name,
           " has scales as if it held FP8 codes, but ", value,
           " is no such code; if the scales have been applied already, remove them");
  }
  return codes;
}

/// From signed bytes to the unsigned codes that mean as much.
void removeSigns(const StoredTensor &tensor, std::vector<uint8_t> &codes) {
  if (tensor.typeName == "I8")
    for (uint8_t &code : codes)
      code ^= 0x80;
}

/// From a row for each block of outputs to one for each output.
template <typename T>
std::vector<T> spreadRows(std::vector<T> blocks, int64_t height, const Area &area, int64_t width) {
  if (height == 1)
    return blocks;
  std::vector<T> rows(area.size[0] * width);
  for (int64_t row = 0; row < area.size[0]; ++row)
    std::copy_n(&blocks[((area.first[0] + row) / height - area.first[0] / height) * width], width,
                &rows[row * width]);
  return rows;
}

} // namespace

EntryPlaces::EntryPlaces(const Field &field, int64_t elementBytes, const Area &entries) {
  Sides inElement{1, 1};
  inElement[field.packedSide] = field.perElement;
  for (int side : {0, 1}) {
    int dim = side ^ int{field.isByInputs};
    first[dim] = entries.first[side] / inElement[side];
    size[dim] = ceilDiv(entries.first[side] + entries.size[side], inElement[side]) - first[dim];
  }
  for (int side : {0, 1}) {
    int dim = side ^ int{field.isByInputs};
    bits[side].reserve(entries.size[side]);
    for (int64_t index = 0; index < entries.size[side]; ++index) {
      auto [element, slot] = std::div(entries.first[side] + index, inElement[side]);
      if (field.isInterleaved)
        slot = slot / 2 + slot % 2 * inElement[side] / 2;
      bits[side].push_back((element - first[dim]) * (dim == 0 ? size[1] : 1) * 8 * elementBytes +
                           slot * 8 * elementBytes / field.perElement);
    }
  }
}

void CodeBlock::setGroups(const Encoding &encoding, const Area &area) {
  int64_t width = encoding.block[1];
  groupOf.resize(area.size[1]);
  for (int64_t input = 0; input < area.size[1]; ++input)
    groupOf[input] = static_cast<int32_t>((area.first[1] % width + input) / width);
  groups = groupOf.back() + 1;
}

std::vector<float> CodeBlock::values(CodeType type) const {
  std::array<float, 256> meanings{};
  for (size_t code = 0; code < meanings.size(); ++code)
    meanings[code] = meaningOf(type, code);
  std::vector<float> result(codes.size());
  for (size_t at = 0, row = 0; at < codes.size(); ++row) {
    for (int32_t group : groupOf) {
      size_t own = row * groups + group;
      auto zero = static_cast<float>(zeros.empty() ? middleOf(type) : zeros[own]);
      result[at] = (meanings[codes[at]] - zero) * (scaleToFloat(scaleType, scales[own]) * factor);
      ++at;
    }
  }
  return result;
}

CodeReader::CodeReader(const Encoding &encoding, const Shape &shape)
    : encoding(encoding), sides(encoding.sidesOf(shape)), fields(fieldsOf(encoding)) {}

const Field &CodeReader::fieldOf(Role role) const {
  return *std::ranges::find(fields, role, &Field::role);
}

std::vector<int32_t> CodeReader::readGroups(const StoredWeight &tensors, const Area &area) const {
  const StoredTensor *table = tensorOf(tensors, Role::Groups);
  if (!table) {
    CodeBlock block;
    block.setGroups(encoding, area);
    return block.groupOf;
  }
  std::vector<int32_t> groups(area.size[1]);
  table->read((area.matrix * sides[1] + area.first[1]) * 4, groups.data(), 4 * area.size[1]);
  int64_t count = ceilDiv(sides[1], encoding.block[1]);
  for (int32_t group : groups)
    if (group < 0 || group >= count)
      refuseDamaged(*table, cat("the group ", group, " where there are ", count));
  return groups;
}

void CodeReader::readCodes(const StoredTensor &tensor, const Area &area, CodeBlock &block) const {
  const Field &field = fields.front();
  block.codes = tensor.dtype ? narrowCodes(tensor, *tensor.dtype,
                                           readEntries<uint32_t>(field, tensor, sides, area))
                             : readEntries<uint8_t>(field, tensor, sides, area);
  removeSigns(tensor, block.codes);
  if (encoding.codes != CodeType::E4M3)
    return;
  uint8_t largest = 0; // The kernels decode without a test for NaN.
  for (uint8_t code : block.codes)
    largest = std::max<uint8_t>(largest, code & 0x7f);
  if (isE4m3Nan(largest))
    refuseDamaged(tensor, "NaN");
}

void CodeReader::readScales(const StoredWeight &tensors, const Area &area, int64_t firstGroup,
                            CodeBlock &block) const {
  int64_t height = encoding.block[0], firstRow = area.first[0] / height;
  Area entries{area.matrix,
               {firstRow, firstGroup},
               {ceilDiv(area.first[0] + area.size[0], height) - firstRow, block.groups}};
  const StoredTensor &scales = *tensorOf(tensors, Role::Scales);
  block.scaleType = parseScaleType(scales.typeName).value_or(ScaleType::F32);
  block.scales = readEntries<uint32_t>(fieldOf(Role::Scales), scales, sides, entries);
  for (uint32_t bits : block.scales)
    if (!std::isfinite(scaleToFloat(block.scaleType, bits)))
      refuseDamaged(scales, "NaN or infinity");
  block.scales = spreadRows(std::move(block.scales), height, area, block.groups);

  if (const StoredTensor *zeros = tensorOf(tensors, Role::Zeros)) {
    block.zeros = spreadRows(readEntries<uint8_t>(fieldOf(Role::Zeros), *zeros, sides, entries),
                             height, area, block.groups);
    removeSigns(*zeros, block.zeros);
  }
  if (const StoredTensor *factor = tensorOf(tensors, Role::Factor)) {
    float stored = scaleToFloat(
        parseScaleType(factor->typeName).value_or(ScaleType::F32),
        readEntries<uint32_t>(fieldOf(Role::Factor), *factor, sides, {area.matrix, {}, {1, 1}})[0]);
    block.factor = encoding.layout == Encoding::Layout::Packed ? 1 / stored : stored;
    if (!std::isfinite(stored) || !std::isfinite(block.factor))
      refuseDamaged(*factor, cat("the factor ", stored));
  }
}

CodeBlock CodeReader::read(const StoredWeight &tensors, const Area &area) const {
  CodeBlock block;
  readCodes(*tensorOf(tensors, Role::Codes), area, block);
  block.groupOf = readGroups(tensors, area);
  bool hasAllGroups = tensorOf(tensors, Role::Groups) != nullptr;
  block.groups = hasAllGroups ? ceilDiv(sides[1], encoding.block[1]) : block.groupOf.back() + 1;
  readScales(tensors, area, hasAllGroups ? 0 : area.first[1] / encoding.block[1], block);
  return block;
}

} // namespace kerf
