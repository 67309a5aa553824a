// What the formulas of a program are made of.
#pragma once

#include <cstdint>

namespace kerf {

constexpr int kMaxFormulaInputs = 12, kMaxFormulaSteps = 20;

/// Those of kerf.map, then those of kerf.activation. Bundles store them.
enum class MapFunction : uint8_t {
  Convert,
  Neg,
  Abs,
  Floor,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sqrt,
  Rsqrt,
  Sin,
  Cos,
  Erf,
  Add,
  Sub,
  Mul,
  Div,
  FloorDiv,
  Rem,
  Pow,
  Min,
  Max,
  Eq,
  Ne,
  Lt,
  Le,
  And,
  Or,
  Xor,
  Select,
  Silu,
  Gelu,
  GeluTanh,
  Relu,
  Tanh,
  Sigmoid
};

} // namespace kerf
