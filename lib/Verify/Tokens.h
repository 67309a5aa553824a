// Which tokens each local value has. An op on a share of them must treat them one by one.
#pragma once

#include "kerf/Dialect/Kerf/Kerf.h"

#include <bitset>

namespace kerf::verifier {

class Tokens {
public:
  /// The axes along which a value is shared. Ranks whose indices along those agree have the same.
  using Axes = std::bitset<kMeshAxes.size()>;

  explicit Tokens(const Mesh &mesh) : mesh(mesh) {}

  Axes of(mlir::Value local) const { return shared.lookup(local); }
  void set(mlir::ValueRange locals, Axes axes);

  /// Works out those of the results of an op that is no receive. Returns what is wrong, if
  /// anything.
  std::string run(mlir::Operation *op);

  /// Whether the mesh has an axis of this name.
  std::optional<MeshAxis> findAxis(llvm::StringRef name) const;

  static Axes only(MeshAxis axis) { return Axes().set(static_cast<size_t>(axis)); }
  /// "all tokens", or "a share along dp, cp".
  static std::string describe(Axes axes);

private:
  std::string runAlong(mlir::Operation *op, llvm::StringRef axisName);
  std::string runPartial(PartialAttentionOp op);

  Mesh mesh;
  llvm::DenseMap<mlir::Value, Axes> shared;
};

} // namespace kerf::verifier
