// How ranks are arranged along the four axes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kerf {

constexpr int kMaxRanks = 4096;

/// Innermost first: ranks that differ only along tp are neighbours.
enum class MeshAxis : uint8_t { Tp, Cp, Pp, Dp };
constexpr std::array kMeshAxes{MeshAxis::Tp, MeshAxis::Cp, MeshAxis::Pp, MeshAxis::Dp};

constexpr const char *nameOf(MeshAxis axis) {
  return std::array{"tp", "cp", "pp", "dp"}[static_cast<size_t>(axis)];
}

inline std::optional<MeshAxis> parseMeshAxis(std::string_view name) {
  for (MeshAxis axis : kMeshAxes)
    if (name == nameOf(axis))
      return axis;
  return std::nullopt;
}

struct Mesh {
  std::array<int, kMeshAxes.size()> sizes{1, 1, 1, 1};

  int &operator[](MeshAxis axis) { return sizes[static_cast<size_t>(axis)]; }
  int operator[](MeshAxis axis) const { return sizes[static_cast<size_t>(axis)]; }
  bool operator==(const Mesh &) const = default;

  int ranks() const { return stride(MeshAxis::Dp) * (*this)[MeshAxis::Dp]; }
  /// Whether each size is positive, and there are at most kMaxRanks in all.
  bool isValid() const {
    int64_t all = 1;
    for (int size : sizes)
      if (all *= size; size < 1 || all > kMaxRanks)
        return false;
    return true;
  }

  /// From one rank to the next along `axis`.
  int stride(MeshAxis axis) const {
    int inner = 1;
    for (size_t index = 0; index < static_cast<size_t>(axis); ++index)
      inner *= sizes[index];
    return inner;
  }
  int indexOf(int rank, MeshAxis axis) const { return rank / stride(axis) % (*this)[axis]; }
  bool isLast(int rank, MeshAxis axis) const { return indexOf(rank, axis) + 1 == (*this)[axis]; }

  /// The ranks that differ from `rank` only along `axis`, itself included.
  std::vector<int> groupOf(int rank, MeshAxis axis) const {
    std::vector<int> group((*this)[axis]);
    for (int index = 0; int &member : group)
      member = rank + (index++ - indexOf(rank, axis)) * stride(axis);
    return group;
  }

  /// Those that formats list: tp, and any other with more than one rank.
  std::vector<MeshAxis> statedAxes() const {
    std::vector<MeshAxis> axes;
    for (MeshAxis axis : kMeshAxes)
      if (axis == MeshAxis::Tp || (*this)[axis] > 1)
        axes.push_back(axis);
    return axes;
  }

  /// As `--mesh` takes it: "tp=2,pp=3".
  std::string str() const {
    std::string text;
    for (MeshAxis axis : statedAxes())
      text += (text.empty() ? "" : ",") + (nameOf(axis) + ("=" + std::to_string((*this)[axis])));
    return text;
  }
};

} // namespace kerf
