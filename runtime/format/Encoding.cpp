#include "format/Encoding.h"

#include "support/Numbers.h"

namespace kerf {
namespace {

using Layout = Encoding::Layout;
using Role = Field::Role;

constexpr std::array<std::string_view, 5> kScaleNames{"F32", "BF16", "F16", kStoredE4m3, "F8_E8M0"};
constexpr Sides kWhole{kWholeSide, kWholeSide};

/// An element for each code, or a byte for two, under the weight's own name: FP8, int8, and
/// ModelOpt's NVFP4.
std::vector<Field> plainFields(const Encoding &own) {
  std::string_view type = bitsOf(own.codes) == 4 ? "U8" : isInteger(own.codes) ? "I8" : kStoredE4m3;
  std::vector<Field> fields{{Role::Codes, "", type, {1, 1}, 8 / bitsOf(own.codes)},
                            {Role::Scales, own.suffix, storedNameOf(own.scales), own.block}};
  if (own.hasZeros)
    fields.push_back({Role::Zeros, "_zero_point", "I8", own.block});
  if (own.hasFactor())
    fields.push_back({Role::Factor, own.suffix + "_2", "F32", kWhole});
  for (Field &field : fields)
    field.isByInputs = own.isTransposed;
  return fields;
}

/// compressed-tensors. Its factor divides.
std::vector<Field> packedFields(const Encoding &own) {
  int64_t inWord = 32 / bitsOf(own.codes);
  std::vector<Field> fields{isInteger(own.codes)
                                ? Field{Role::Codes, "_packed", "I32", {1, 1}, inWord}
                                : Field{Role::Codes, "_packed", "U8", {1, 1}, 2},
                            {Role::Scales, own.suffix, storedNameOf(own.scales), own.block}};
  if (own.hasZeros)
    fields.push_back({Role::Zeros, "_zero_point", "I32", own.block, inWord, 0});
  if (own.hasFactor())
    fields.push_back({Role::Factor, "_global_scale", "F32", kWhole});
  return fields;
}

/// gpt-oss's MXFP4.
std::vector<Field> blockFields(const Encoding &own) {
  Field codes{Role::Codes, "_blocks", "U8", {1, 1}, 2};
  codes.dims = {{0, 1}, {1, own.block[1]}, {std::nullopt, own.block[1] / 2}};
  return {codes, {Role::Scales, own.suffix, storedNameOf(own.scales), own.block}};
}

/// AWQ and GPTQ. GPTQ's first version stores each zero point less one. GPTQModel subtracts from the
/// whole word, so a zero point of 0 borrows from the next.
std::vector<Field> inputMajorFields(const Encoding &own) {
  int64_t inWord = 32 / bitsOf(own.codes);
  bool isAwq = own.layout == Layout::Awq;
  std::vector<Field> fields{{Role::Codes, "qweight", "I32", {1, 1}, inWord, isAwq ? 0 : 1, isAwq},
                            {Role::Scales, own.suffix, storedNameOf(own.scales), own.block}};
  if (own.hasZeros)
    fields.push_back({Role::Zeros, "qzeros", "I32", own.block, inWord, 0, isAwq});
  if (own.hasZeros && own.layout == Layout::Gptq)
    fields.back().addend = inWord == 8 ? 0x11111111 : 0x01010101;
  for (Field &field : fields)
    field.isByInputs = field.replacesName = true;
  return fields;
}

} // namespace

Sides Encoding::sidesOf(const Shape &shape) const {
  return {shape.end()[isTransposed - 2], shape.end()[-1 - isTransposed]};
}

double Encoding::bytesPerWeight() const {
  return static_cast<double>(bitsOf(codes)) / 8 +
         static_cast<double>(sizeOf(scales) + hasZeros) / static_cast<double>(block[1]);
}

const char *Encoding::check() const {
  if (codes > CodeType::Int8 || layout > Layout::GptqV2 || scales > ScaleType::E8M0)
    return "the layout is unknown";
  for (int64_t side : block)
    if (side < 1 || (side > INT32_MAX && side != kWholeSide) || suffix.empty())
      return "a block has positive 32-bit sizes, and its factors a suffix";
  bool isNvOrMx = codes == CodeType::E2M1;
  std::array fits{codes != CodeType::Int4,
                  codes != CodeType::E4M3,
                  isNvOrMx && block[1] % 2 == 0 && block[1] != kWholeSide,
                  codes == CodeType::Int4,
                  isInteger(codes),
                  isInteger(codes)};
  if (!fits[static_cast<size_t>(layout)] ||
      (hasFactor() && (!isNvOrMx || layout == Layout::Blocks)))
    return "the layout has no such codes or scales";
  if ((hasZeros || isReordered) && !isInteger(codes))
    return "only integer codes have zero points or an order";
  if (isFromFloats && (block[0] != 1 || isReordered || isNvOrMx || layout > Layout::Packed ||
                       scales > ScaleType::F16 || hasZeros != isInteger(codes)))
    return "floats are quantised by rows, to FP8 or to integers with zero points";
  return nullptr;
}

std::string Field::nameFor(const std::string &weight) const {
  return (replacesName ? weight.substr(0, weight.rfind('.') + 1) : weight) + suffix;
}

Shape Field::shapeFor(const Encoding &encoding, const Shape &weight) const {
  Shape shape(weight.begin(), weight.end() - 2);
  for (auto [side, size] : dims)
    shape.push_back(side ? ceilDiv(encoding.sidesOf(weight)[*side], size) : size);
  return shape;
}

Box Field::boxFor(const Encoding &encoding, const Box &weight) const {
  Box box(weight.begin(), weight.end() - 2);
  for (auto [side, size] : dims) {
    auto &touched = box.emplace_back();
    if (!side) {
      touched.push_back({0, size});
      continue;
    }
    for (auto [begin, end] : weight.end()[(*side ^ int{encoding.isTransposed}) - 2]) {
      if (touched.empty() || touched.back()[1] < begin / size)
        touched.push_back({begin / size, 0});
      touched.back()[1] = ceilDiv(end, size);
    }
  }
  return box;
}

std::vector<Field> fieldsOf(const Encoding &encoding) {
  constexpr std::array kLayouts{plainFields,      packedFields,     blockFields,
                                inputMajorFields, inputMajorFields, inputMajorFields};
  std::vector<Field> fields = kLayouts.at(static_cast<size_t>(encoding.layout))(encoding);
  for (Field &field : fields) {
    if (!field.dims.empty() || field.block == kWhole)
      continue;
    for (int side : {int{field.isByInputs}, int{!field.isByInputs}})
      field.dims.push_back(
          {side, field.block[side] * (side == field.packedSide ? field.perElement : 1)});
  }
  if (encoding.isReordered)
    fields.push_back(groupsField(encoding));
  return fields;
}

Field groupsField(const Encoding &encoding) {
  bool replaces = encoding.layout >= Layout::Awq;
  return {.role = Role::Groups,
          .suffix = replaces ? "g_idx" : "_g_idx",
          .type = "I32",
          .replacesName = replaces,
          .dims = {{1, 1}}};
}

std::array<std::string, 4> namesOfCodes(const std::string &weight) {
  return {weight, weight + "_packed", weight + "_blocks",
          weight.ends_with(".weight") ? weight.substr(0, weight.rfind('.')) + ".qweight" : weight};
}

std::string_view storedNameOf(ScaleType type) { return kScaleNames.at(static_cast<size_t>(type)); }

std::optional<ScaleType> parseScaleType(std::string_view stored) {
  if (stored == "U8") // Older files have no type for E8M0.
    return ScaleType::E8M0;
  const auto *found = std::ranges::find(kScaleNames, stored);
  return found == kScaleNames.end()
             ? std::nullopt
             : std::optional(static_cast<ScaleType>(found - kScaleNames.begin()));
}

} // namespace kerf
