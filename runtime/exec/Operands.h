// What a stored instruction refers to, checked and placed in a device's memory.
#pragma once

#include "exec/Binding.h"
#include "format/Program_generated.h"

namespace kerf::runtime {

/// Far above any real size, and low enough that a product of two cannot overflow.
constexpr int64_t kMaxExtent = INT32_MAX;

inline bool isExtent(int64_t value) { return value >= 0 && value <= kMaxExtent; }

inline DType typeOf(fb::ElementType type) {
  requireIntact(type <= fb::ElementType::MAX, "unknown element type");
  return static_cast<DType>(type);
}

class Operands {
public:
  /// At load, there are no `arenas`.
  Operands(const Surroundings &where, const Arenas *arenas)
      : mesh(where.mesh), rank(where.rank), parameters(where.parameters), device(where.device),
        arenas(arenas) {}

  const float *floats(int index, int64_t count) const {
    return reinterpret_cast<const float *>(vector(index, count, DType::F32));
  }

  View rowsOf(fb::Rows rows) {
    auto share = static_cast<Share>(static_cast<int>(rows) / 2);
    requireIntact(rows <= fb::Rows::MAX && (share != Share::ContextShard || mesh[MeshAxis::Cp] > 1),
                  "a buffer has unknown rows");
    shares.set(static_cast<size_t>(share));
    return {.outputs = static_cast<int>(rows) % 2 == 1, .share = share};
  }

  /// The share that `share` is cut from.
  Share parentOf(Share share) const {
    return share == Share::SequenceShard && mesh[MeshAxis::Cp] > 1 ? Share::ContextShard
                                                                   : Share::Whole;
  }

  View view(const fb::View *stored) {
    if (!stored)
      return {};
    requireIntact(arenas, "a buffer is used at load");
    bool isOfAll = rowsOf(stored->rows()).share == Share::AllReplicas;
    return arenas->locate(*stored, isOfAll ? mesh[MeshAxis::Dp] : 1);
  }

  /// A view that has the rows and type of `out`, and `width` columns.
  View like(const fb::View *stored, const View &out, std::optional<int64_t> width = {}) {
    View own = view(stored);
    requireIntact(!stored || (own.outputs == out.outputs && own.share == out.share &&
                              own.count == out.count && own.type == out.type &&
                              own.width == width.value_or(out.width)),
                  "an instruction's buffers do not match");
    return own;
  }

  /// A view that is a whole buffer, so that its padding belongs to it.
  View whole(const fb::View *stored) {
    View own = view(stored);
    requireIntact(stored->column() == 0 && own.stride == strideFor(own.width, own.type),
                  "an instruction needs a whole buffer");
    return own;
  }

  const std::byte *vector(int index, int64_t size, DType type) const {
    if (index < 0)
      return nullptr;
    const Matrix &values = parameters.get(index, false);
    requireIntact(values.rows == size && values.type == type, "a vector does not match its buffer");
    return values.data;
  }

  static bool hasIds(const View &buffer) {
    return !buffer.outputs && buffer.share != Share::AllReplicas && buffer.count < 0;
  }

  static int64_t divisor(int64_t size, const View &view) {
    requireIntact(size > 0 && view.width % size == 0, "a size does not divide its buffer");
    return size;
  }

  Rotation rotation(const fb::Rotation *stored, int64_t headSize) {
    return stored ? parameters.rotation(*stored, headSize) : Rotation();
  }

  /// Columns of f32, with the rows of `other`.
  View statistic(const fb::View *stored, View other, int64_t width = 1) {
    other.type = DType::F32;
    return like(stored, other, width);
  }

  ContextShard contextShard() const {
    return {mesh.indexOf(rank, MeshAxis::Cp), mesh[MeshAxis::Cp]};
  }

  const Mesh &mesh;
  int rank;
  Parameters &parameters;
  Device &device;
  /// Those of the buffers so far.
  decltype(BoundProgram::shares) shares;

private:
  const Arenas *arenas;
};

} // namespace kerf::runtime
