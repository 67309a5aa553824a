// MLIR's bytecode lists an op's attributes without their names, so an op that gains one could no
// longer be read from older files. These ops write their new attributes last, and files say which
// version they are, so a reader can skip the attributes that came after it.
#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/Bytecode/BytecodeImplementation.h"

using namespace mlir;

namespace kerf {
namespace {

struct Version : DialectVersion {
  explicit Version(uint64_t number) : number(number) {}
  uint64_t number;
};

struct Bytecode : BytecodeDialectInterface {
  explicit Bytecode(Dialect *dialect) : BytecodeDialectInterface(dialect) {}

  void writeVersion(DialectBytecodeWriter &writer) const override {
    writer.writeVarInt(kIrVersion);
  }

  std::unique_ptr<DialectVersion> readVersion(DialectBytecodeReader &reader) const override {
    uint64_t number = 0;
    if (failed(reader.readVarInt(number)))
      return nullptr;
    if (number <= kIrVersion)
      return std::make_unique<Version>(number);
    reader.emitError() << "the file has version " << number << "; a newer Kerf wrote it";
    return nullptr;
  }
};

/// The lists of attributes below go through one of these two.
struct Reader {
  explicit Reader(DialectBytecodeReader &reader) : reader(reader) {
    FailureOr<const DialectVersion *> stated = reader.getDialectVersion<KerfDialect>();
    if (isIntact = succeeded(stated); isIntact)
      version = static_cast<const Version *>(*stated)->number;
    else
      reader.emitError("the file states no version of the kerf dialect");
  }

  template <typename T>
  void required(T &attribute) {
    isIntact = isIntact && succeeded(reader.readAttribute(attribute));
  }
  template <typename T>
  void optional(T &attribute) {
    isIntact = isIntact && succeeded(reader.readOptionalAttribute(attribute));
  }

  DialectBytecodeReader &reader;
  bool isIntact = true;
  uint64_t version = 0;
};

struct Writer {
  void required(Attribute attribute) const { writer.writeAttribute(attribute); }
  void optional(Attribute attribute) const { writer.writeOptionalAttribute(attribute); }

  DialectBytecodeWriter &writer;
  uint64_t version = kIrVersion;
};

void listWeight(auto &&file, auto &op) {
  file.optional(op.aliases);
  file.required(op.name);
  file.optional(op.slice);
  file.optional(op.stored_shape);
  file.optional(op.quantization);
  file.optional(op.stacked);
  if (file.version >= 3)
    file.optional(op.values);
}

void listNorm(auto &&file, auto &op) {
  file.required(op.epsilon);
  file.optional(op.plus_one);
}

void listRotary(auto &&file, auto &op) {
  file.required(op.frequencies);
  file.optional(op.scale);
  file.optional(op.long_frequencies);
  file.optional(op.long_after);
  if (file.version >= 3)
    file.optional(op.interleaved);
}

void listScoring(auto &file, auto &op) {
  if (file.version < 3)
    return;
  file.optional(op.chunked);
  file.optional(op.alibi);
  file.optional(op.sinks);
  file.optional(op.relative);
  file.optional(op.sparse);
}

/// Stored files have its window and soft cap in the other order than those of kerf.attention.
void listPartialAttention(auto &&file, auto &op) {
  file.optional(op.group_size);
  file.optional(op.head_offset);
  file.optional(op.scale);
  file.optional(op.soft_cap);
  file.optional(op.window);
  listScoring(file, op);
}

void listAttention(auto &&file, auto &op) {
  file.optional(op.group_size);
  file.optional(op.head_offset);
  file.optional(op.scale);
  file.optional(op.window);
  file.optional(op.soft_cap);
  listScoring(file, op);
}

void listSdpa(auto &&file, auto &op) {
  file.optional(op.causal);
  file.optional(op.group_size);
  file.optional(op.head_offset);
  file.optional(op.masked_score);
  file.required(op.scale);
  if (file.version >= 3)
    file.optional(op.soft_cap);
}

} // namespace

void KerfDialect::registerBytecode() { addInterfaces<Bytecode>(); }

#define KERF_LIST_PROPERTIES(Op, list)                                                             \
  LogicalResult Op::readProperties(DialectBytecodeReader &reader, OperationState &state) {         \
    Reader file(reader);                                                                           \
    list(file, state.getOrAddProperties<Properties>());                                            \
    return success(file.isIntact);                                                                 \
  }                                                                                                \
  void Op::writeProperties(DialectBytecodeWriter &writer) { list(Writer{writer}, getProperties()); }

KERF_LIST_PROPERTIES(WeightOp, listWeight)
KERF_LIST_PROPERTIES(RmsNormOp, listNorm)
KERF_LIST_PROPERTIES(LayerNormOp, listNorm)
KERF_LIST_PROPERTIES(SdpaOp, listSdpa)
KERF_LIST_PROPERTIES(RotaryOp, listRotary)
KERF_LIST_PROPERTIES(AttentionOp, listAttention)
KERF_LIST_PROPERTIES(PartialAttentionOp, listPartialAttention)

} // namespace kerf
