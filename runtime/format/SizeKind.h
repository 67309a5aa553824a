// What the sizes of a graph's program are made of.
#pragma once

#include <cstdint>

namespace kerf {

/// A number; a dimension of an input; a MapFunction of earlier sizes; an integer that the program
/// computes on the device. Bundles store them.
enum class SizeKind : uint8_t { Number, Input, Function, Measured };

} // namespace kerf
