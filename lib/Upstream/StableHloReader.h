// StableHLO's ops are known by their names and the text of their attributes. With no StableHLO
// library, nothing has verified them, so each rank and dimension is checked before it is used.
#pragma once

#include "Translation.h"

namespace kerf::upstream {

using Numbers = llvm::SmallVector<int64_t>;

/// The number or list that follows `key =` in the text of a struct. Empty lists are not printed.
Numbers fieldOf(mlir::Attribute attribute, llvm::StringRef key);

/// The dimensions of that rank that are in none of the lists, whose own must be distinct.
inline Numbers otherDims(int64_t rank, llvm::ArrayRef<int64_t> first,
                         llvm::ArrayRef<int64_t> second = {}) {
  auto others = llvm::filter_to_vector(llvm::seq(rank), [&](int64_t dim) {
    return !llvm::is_contained(first, dim) && !llvm::is_contained(second, dim);
  });
  expectFit(others.size() + first.size() + second.size() == static_cast<size_t>(rank));
  return others;
}

class StableHloReader {
public:
  StableHloReader(Translation &b, mlir::Operation *op) : b(b), op(op) {}

protected:
  mlir::Value operand(size_t index) {
    expectFit(index < op->getNumOperands());
    return b.tensorOf(op->getOperand(index));
  }

  mlir::Type element() { return elementFor(op->getResult(0).getType()); }

  int64_t rank() { return rankOf(op->getResult(0)); }

  Numbers numbers(llvm::StringRef name, std::optional<int64_t> count = std::nullopt) {
    Numbers found;
    if (auto array = op->getAttrOfType<mlir::DenseI64ArrayAttr>(name))
      llvm::append_range(found, array.asArrayRef());
    else if (auto one = op->getAttrOfType<mlir::IntegerAttr>(name);
             one && one.getType().isSignlessInteger(64))
      found.push_back(one.getInt());
    else
      fail(ErrorCode::InvalidArgument, "it lacks the integers '", name.str(), "'");
    expectFit(std::ssize(found) == count.value_or(found.size()));
    return found;
  }

  Numbers orOnes(llvm::StringRef name, int64_t count) {
    return op->getAttr(name) ? numbers(name, count) : Numbers(count, 1);
  }

  /// The dimension along which a gather's or scatter's index vectors lie. If that is left implicit,
  /// `vectors` gets it.
  int64_t findVectorDim(mlir::Attribute dimensionNumbers, mlir::Value &vectors) {
    Numbers stated = fieldOf(dimensionNumbers, "index_vector_dim");
    int64_t dim = stated.empty() ? 0 : stated[0];
    if (dim == rankOf(vectors))
      vectors = b.withUnit(vectors, dim);
    return dim;
  }

  Translation &b;
  mlir::Operation *op;
};

bool isStableHloReduction(mlir::Operation *op);
mlir::Value translateStableHloReduction(Translation &b, mlir::Operation *op);

} // namespace kerf::upstream
