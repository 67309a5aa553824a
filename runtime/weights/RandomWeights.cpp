#include "weights/RandomWeights.h"

#include "support/Numbers.h"
#include "support/Random.h"

#include <cstring>

namespace kerf::runtime {
namespace {

constexpr int64_t kPoolElements = 1 << 18;
/// Uniform with this bound has the deviation that transformers initialises with, 0.02.
constexpr float kBound = 0.035F;
/// By CodeType: what gives its random codes about that deviation too.
constexpr std::array kScales{1e-4F, 7e-3F, 4.6e-3F, 2.7e-4F};

void copyWindow(const std::vector<std::byte> &pool, const std::string &name, int64_t row,
                int64_t column, int64_t count, void *to) {
  int64_t size = std::ssize(pool) / kPoolElements;
  auto start = static_cast<int64_t>((randomAt(fingerprint(name), row) + column) % kPoolElements);
  for (int64_t done = 0, part = 0; done < count; done += part, start = 0) {
    part = std::min(count - done, kPoolElements - start);
    std::memcpy(static_cast<std::byte *>(to) + done * size, &pool[start * size], part * size);
  }
}

} // namespace

RandomWeights::RandomWeights() {
  std::vector<float> values(kPoolElements);
  for (int64_t i = 0; i < kPoolElements; ++i) {
    values[i] = (2 * uniformAt(0, i) - 1) * kBound;
    uint64_t bits = randomAt(1, i);
    // Integers leave out 0, so that they have no mean.
    std::array<uint64_t, 4> codes{(values[i] < 0 ? 0x80 : 0) | (0x60 + bits % 31), bits % 16,
                                  1 + bits % 15, 1 + bits % 255};
    for (size_t type = 0; type < codes.size(); ++type)
      codePools[type].push_back(static_cast<std::byte>(codes[type]));
  }
  for (DType type : {DType::F32, DType::BF16, DType::F16}) {
    std::vector<std::byte> &pool = floats[static_cast<size_t>(type)];
    pool.resize(kPoolElements * sizeOf(type));
    convert(DType::F32, values.data(), type, pool.data(), kPoolElements);
  }
}

void RandomWeights::writeRow(const std::string &name, int64_t row, int64_t column, int64_t count,
                             DType type, void *to) const {
  copyWindow(floats[static_cast<size_t>(type)], name, row, column, count, to);
}

float RandomWeights::vectorElement(const std::string &name, int64_t index) {
  return 0.75F + uniformAt(fingerprint(name), index) / 2;
}

CodeBlock RandomWeights::codes(const std::string &name, const CodeReader &form,
                               const Area &area) const {
  const Encoding &encoding = form.encoding;
  auto type = static_cast<size_t>(encoding.codes);
  auto [outputs, inputs] = area.size;
  CodeBlock block{.codes = std::vector<uint8_t>(outputs * inputs), .scaleType = encoding.scales};
  for (int64_t row = 0; row < outputs; ++row)
    copyWindow(codePools[type], name, area.matrix * form.sides[0] + area.first[0] + row,
               area.first[1], inputs, &block.codes[row * inputs]);
  block.setGroups(encoding, area);
  block.factor = encoding.hasFactor() ? kScales[type] : 1;
  block.scales.assign(outputs * block.groups,
                      floatToScale(encoding.scales, kScales[type] / block.factor));
  return block;
}

} // namespace kerf::runtime
