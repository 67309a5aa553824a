// How a program says which parts of which stored tensors it loads.
#pragma once

#include "kerf/Dialect/Kerf/ElementType.h"
#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Program_generated.h"

namespace kerf {

inline fb::ElementType elementTypeOf(mlir::Type type) {
  return static_cast<fb::ElementType>(toDType(type));
}

flatbuffers::Offset<flatbuffers::Vector<const fb::Range *>>
writeRanges(flatbuffers::FlatBufferBuilder &out, llvm::ArrayRef<Range> ranges);

/// Rows of a parameter, from `firstRow` on.
struct Piece {
  mlir::Value stored;
  int64_t firstRow = 0;
  bool transposed = false;
};

/// `type` is that of a vector, a matrix or a stack of them. A vector may be made of any stored
/// values, a matrix of stored matrices, and a stack of one weight.
flatbuffers::Offset<fb::Parameter> writeParameter(flatbuffers::FlatBufferBuilder &out,
                                                  mlir::RankedTensorType type,
                                                  llvm::ArrayRef<Piece> pieces, bool quantized,
                                                  int slot = -1);

} // namespace kerf
