// In hexadecimal, MLIR 22 has a bit for each i1, and the later versions in JAX and IREE a byte.
#include "kerf/Upstream/Upstream.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf {
namespace {

/// Whether `type` starts with that of `count` elements of i1.
bool isOfBooleans(StringRef type, uint64_t count) {
  if (!type.consume_front("\"> : tensor<"))
    return false;
  for (uint64_t size = 0; !type.consumeInteger(10, size); count /= size)
    if (size == 0 || count % size != 0 || !type.consume_front("x"))
      return false;
  return count == 1 && type.starts_with("i1>");
}

} // namespace

std::unique_ptr<llvm::MemoryBuffer> packBooleans(std::unique_ptr<llvm::MemoryBuffer> file) {
  constexpr StringRef kOpening = "dense<\"0x";
  StringRef text = file->getBuffer();
  if (isBytecode(*file))
    return file;
  std::string changed;
  for (size_t at = text.find(kOpening); at != StringRef::npos; at = text.find(kOpening, at)) {
    at += kOpening.size();
    StringRef digits = text.substr(at).take_while(llvm::isHexDigit);
    size_t count = digits.size() / 2;
    if (count < 2 || !isOfBooleans(text.substr(at + 2 * count), count))
      continue;
    std::vector<uint8_t> bits(llvm::divideCeil(count, 8));
    for (size_t index = 0; index < count; ++index)
      bits[index / 8] |= (digits.substr(2 * index, 2) != "00") << index % 8;
    if (changed.empty())
      changed = text;
    // Spaces fill the rest, so that all that follows keeps its location.
    std::string packed = llvm::toHex(bits) + '"';
    packed.resize(digits.size() + 1, ' ');
    changed.replace(at, packed.size(), packed);
  }
  return changed.empty()
             ? std::move(file)
             : llvm::MemoryBuffer::getMemBufferCopy(changed, file->getBufferIdentifier());
}

} // namespace kerf
