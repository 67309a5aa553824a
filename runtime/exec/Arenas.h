// Where a program's buffers lie, in one block of a device's memory.
#pragma once

#include "exec/Sizes.h"
#include "hal/Kernels.h"

namespace kerf::fb {
struct View;
} // namespace kerf::fb

namespace kerf::runtime {

/// The elements from one row to the next in a buffer of `width` columns.
int64_t strideFor(int64_t width, DType type);

class Arenas {
public:
  /// Of a language model.
  Arenas(const fb::Program &program, const StepLimits &limits, bool traced);
  /// Of a graph.
  Arenas(const fb::Program &program, const Sizes &sizes);

  int64_t bytes() const { return total; }
  /// `memory` has `bytes()`.
  void place(std::byte *memory) { start = memory; }

  /// Checks that the view stays inside its arena, where it has `copies` times the rows.
  View locate(const fb::View &stored, int64_t copies) const;

private:
  struct Arena {
    int64_t offset, rows, rowBytes;
  };

  void add(int64_t rows, int64_t rowBytes);

  /// For a language model: the tokens, then the outputs.
  std::vector<Arena> all;
  bool isGraph;
  int64_t total = 0;
  std::byte *start = nullptr;
};

} // namespace kerf::runtime
