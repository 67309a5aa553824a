// Finds the best layout for some devices, by branch and bound over the meshes.
#pragma once

#include "kerf/Planning/Cost.h"

namespace kerf {

/// What the search may not change.
struct Constraints {
  /// The size of each axis, or 0 to search it.
  Mesh mesh{{0, 0, 0, 0}};
  bool wholeGroups = false;
  std::vector<int64_t> split, stages;
};

struct Outcome {
  Layout layout;
  MemoryUse memory;
  Times times;
};

class Search {
public:
  Search(CostModel &costs, Constraints constraints);

  /// Those within the devices, the constraints and the model's limits.
  std::vector<Mesh> meshes() const;
  /// Each way to detect and to assign, with shares and stages by speed and by memory.
  std::vector<Layout> layoutsOf(const Mesh &mesh);
  /// The objective. A tenth of a percent for each option and each doubling of ranks breaks ties.
  double scoreOf(const Outcome &outcome) const;

  /// The best layout that fits of each of the best `count` meshes, the best first.
  std::vector<Outcome> best(const std::vector<Mesh> &meshes, size_t count);
  /// The layout with the lowest peak memory use. `meshes` is not empty.
  Outcome closest(const std::vector<Mesh> &meshes);
  /// Shares and stages in proportion to capacity or, if only that fits, to what is left of it.
  Outcome byCapacity(const Mesh &mesh);
  /// Whether a search finds a plan that fits or, without one, whether the given mesh does.
  bool fits(bool searches);
  /// Nothing if the layout has that option already, or no groups to keep whole.
  std::optional<Outcome> withWholeGroups(const Outcome &outcome);
  Outcome evaluate(const Layout &layout);

private:
  enum class Balance : uint8_t { Speed, Capacity, Room };

  Layout plainOn(const Mesh &mesh) const;
  Layout balanced(Layout layout, Balance balance);

  CostModel &costs;
  Constraints constraints;
  bool hasGroups = false;
  int mostTp = 16;
};

} // namespace kerf
