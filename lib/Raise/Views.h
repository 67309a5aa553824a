// Writers put reshapes, transposes and broadcasts in different places. A view holds them back, so
// that the ops around them meet in one layout.
#pragma once

#include "kerf/Dialect/Kerf/TensorBuilder.h"

#include <map>

namespace kerf::raising {

/// A factor of a dimension. Its size is not 1.
struct Atom {
  static constexpr int64_t kRepeated = -1;

  Size size;
  /// The dimension of the base that it is, unless the base is repeated along it.
  int64_t dim = kRepeated;
  /// Whether it comes from the outputs of a linear, as heads do and tokens do not.
  bool isFeature = false;
};

inline bool isRepeated(const Atom &atom) { return atom.dim == Atom::kRepeated; }

using Atoms = llvm::SmallVector<Atom, 2>;
/// For each dimension of a result, the numbers of what is joined in it, the major one first.
using Groups = llvm::SmallVector<llvm::SmallVector<int64_t, 2>, 4>;

/// Each dimension of `base` is one of the atoms, or has size 1.
struct View {
  mlir::Value base;
  llvm::SmallVector<Atoms, 4> dims;
};

/// An operand of an op whose atoms have been numbered, as its *loops*.
struct Operand {
  mlir::Value base;
  /// For each loop, as in Atom.
  llvm::SmallVector<int64_t> dims;

  bool has(int64_t loop) const { return dims[loop] != Atom::kRepeated; }
};

struct Aligned {
  Atoms loops;
  /// The loops of each of the views' dimensions.
  Groups dims;
  llvm::SmallVector<Operand, 3> operands;

  /// The view with these dimensions of a `base` that has one dimension for each of `layout`.
  View viewOf(TensorBuilder &b, mlir::Value base, const Groups &layout, const Groups &wanted) const;
};

/// Where a value comes from.
struct Origin {
  /// The longest chain of ops that leads to it.
  int64_t depth = 0;
  /// How much it looks like a weight, from 0 to 3.
  int likeness = 0;
  /// Whether it follows from a matmul or a linear, and whether it is attention's scores or weights.
  bool isActivation = false, isScores = false;
  /// The likeness that it would have if norms and one linear kept that, and whether a weight of its
  /// own size goes into it elementwise, as into `w + a @ b` or `w / norm(w)`.
  int looseLikeness = 0;
  bool changesWeight = false;
};

/// Builds ops on views, at one place after another of a function.
class ViewBuilder : public TensorBuilder {
public:
  explicit ViewBuilder(mlir::func::FuncOp function);

  /// From here on, views of `value` have that size.
  void noteSize(mlir::Value value, int64_t dim, mlir::Value size) {
    dynamicSizes[{value, dim}] = size;
  }
  /// Of `value` itself.
  View viewOf(mlir::Value value);
  /// With a dimension of its base for each of its own.
  View settled(const View &view);
  mlir::Value valueOf(const View &view);
  using TensorBuilder::valueOf;
  Size sizeOf(llvm::ArrayRef<Atom> atoms);
  using TensorBuilder::sizeOf;

  /// Takes atoms of so many elements from the end of a dimension. Nothing if they do not divide.
  std::optional<Atoms> takeMinor(View &view, size_t dim, int64_t size);
  View reshaped(const View &view, llvm::ArrayRef<int64_t> shape);
  /// Of views of one rank. An empty dimension is repeated.
  Aligned align(llvm::SmallVector<View, 3> views);

  /// The operand with a dimension for each group of loops, of size 1 if it has none of them.
  mlir::Value arrange(const Aligned &all, const Operand &operand, const Groups &layout,
                      bool recomputes = false);
  /// `value` with a dimension for each group of its own. The elementwise ops that gave it are made
  /// again in that layout.
  mlir::Value recompute(mlir::Value value, const Groups &groups);

  Origin originOf(mlir::Value value);

  /// For each batched matmul with weights, as views of its dimensions and then the summed one: the
  /// activation and the weights.
  llvm::DenseMap<mlir::Value, std::array<View, 2>> factors;

private:
  void split(View &view, size_t dim, size_t index, int64_t minor);
  bool unify(llvm::MutableArrayRef<View> views, size_t dim);
  mlir::Value regroup(mlir::Value value, const Groups &groups, bool swapsMatmul = false);
  mlir::Value recompute(mlir::Value value, const Groups &groups, int limit);
  mlir::Value recomputeReshape(ReshapeOp op, const Groups &groups, int limit);
  mlir::Value recomputeOp(mlir::Operation *op, const Groups &groups, int limit);

  llvm::DenseMap<std::pair<mlir::Value, int64_t>, mlir::Value> dynamicSizes;
  llvm::DenseMap<mlir::Value, std::map<Groups, mlir::Value>> recomputed;
  llvm::DenseMap<mlir::Value, Origin> origins;
  /// Of the value that is being recomputed.
  int64_t rootElements = 0;
};

/// A copy of an elementwise op on views of its result's rank, or what that simplifies to.
View applyToElements(ViewBuilder &b, mlir::Operation *op, llvm::SmallVector<View, 3> views);
/// A copy of an op that works along `dim`. A gather also has its `indices`.
View applyAlong(ViewBuilder &b, mlir::Operation *op, llvm::SmallVector<View, 3> parts, size_t dim,
                mlir::Value indices);

/// Those indices of a dimension, if they repeat each index in place, or take one of each run, as
/// every second feature is one half of each pair.
std::optional<View> pick(ViewBuilder &b, View view, size_t dim, llvm::ArrayRef<int64_t> indices);
/// Where each tensor of indices varies along its own dimension alone, as in TOSA's strided
/// slices.
std::optional<View> gatherOneByOne(ViewBuilder &b, GatherOp op, const View &input,
                                   llvm::ArrayRef<View> all);
/// A gather without its first dimension, if that is only counted through, and
/// the other indices are the same all along it, as relative positions are for all heads.
std::optional<View> leaveOutBatch(ViewBuilder &b, GatherOp op, const View &input,
                                  llvm::ArrayRef<View> all);

/// A matmul as a linear if one side is a weight, and else in the layout of attention.
View multiply(ViewBuilder &b, View lhs, View rhs);
/// The sum of `lhs * rhs` along `dim`, if that is a matmul of matrices.
std::optional<View> sumProducts(ViewBuilder &b, View lhs, View rhs, size_t dim);

/// The sum along `dim` of `terms`, times `gates` if given, as one linear. Nothing unless each term
/// is a matmul with its own weights, as those of experts are.
std::optional<View> sumMatmuls(ViewBuilder &b, const View &terms, std::optional<View> gates,
                               size_t dim);

} // namespace kerf::raising
