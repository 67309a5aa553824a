// How a program says which parts of which stored tensors it loads.
#pragma once

#include "kerf/Dialect/Kerf/ElementType.h"
#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Program_generated.h"

namespace kerf {

inline fb::ElementType elementTypeOf(mlir::Type type) {
  return static_cast<fb::ElementType>(toDType(type));
}

/// Whether `value` is some rows and columns of a stored tensor, whose first dimension has the rows.
bool isStoredMatrix(mlir::Value value);

flatbuffers::Offset<flatbuffers::Vector<const fb::Range *>>
writeRanges(flatbuffers::FlatBufferBuilder &out, llvm::ArrayRef<Range> ranges);

/// A stored matrix, or any stored value as a vector.
flatbuffers::Offset<fb::Piece> writePiece(flatbuffers::FlatBufferBuilder &out, mlir::Value stored,
                                          bool isMatrix, bool transposed, int64_t firstRow);

} // namespace kerf
