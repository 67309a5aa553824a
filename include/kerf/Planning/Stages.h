// Assigns consecutive layers to pipeline stages.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kerf {

/// `costs` are those of the embedding, each layer and the head; the first and the last belong to
/// the stages at the ends. Returns each stage's layers, so that the greatest ratio of cost to
/// capacity is the least. Each stage gets a layer if there are enough, and else the last ones do.
std::vector<int64_t> assignLayers(std::span<const int64_t> costs,
                                  std::span<const double> capacities);

/// What is wrong with an assignment by hand, if anything. An empty one is none.
std::optional<std::string> checkStages(std::span<const int64_t> assignment, int64_t stages,
                                       int64_t layers);

} // namespace kerf
