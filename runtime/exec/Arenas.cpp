#include "exec/Arenas.h"

#include "format/Bundle.h"
#include "format/Program_generated.h"
#include "weights/Parameters.h"

namespace kerf::runtime {
namespace {

bool fitsInt32(int64_t value) { return value >= 0 && value <= INT32_MAX; }

} // namespace

int64_t strideFor(int64_t width, DType type) {
  return roundUp(width, kRowAlignment / sizeOf(type));
}

Arenas::Arenas(const fb::Program &program, const StepLimits &limits, bool traced) : isGraph(false) {
  add(limits.rows, traced ? program.traced_token_arena() : program.token_arena());
  add(limits.outputs, traced ? program.traced_output_arena() : program.output_arena());
}

Arenas::Arenas(const fb::Program &program, const Sizes &sizes) : isGraph(true) {
  requireIntact(program.arenas(), "a graph has no arenas");
  for (const fb::Arena *arena : *program.arenas()) {
    int64_t rows = arena->rows() >= 0 ? arena->rows() : sizes.find(~arena->rows()).value_or(0);
    if (!fitsInt32(rows) || total > int64_t{1} << 60)
      throw InputRefused(cat("the inputs make a tensor of over ", INT32_MAX,
                             " rows; run them in smaller batches"));
    add(rows, arena->row_bytes());
  }
}

void Arenas::add(int64_t rows, int64_t rowBytes) {
  requireIntact(fitsInt32(rowBytes) && rowBytes % kRowAlignment == 0, "an arena has a bad size");
  all.push_back({total, rows, rowBytes});
  total += rows * rowBytes;
}

View Arenas::locate(const fb::View &stored, int64_t copies) const {
  auto rows = static_cast<int>(stored.rows());
  int64_t index = isGraph ? int64_t{stored.arena()} - 1 : rows % 2;
  requireIntact(index >= 0 && index < std::ssize(all) && (isGraph ? rows : stored.arena()) == 0 &&
                    stored.type() <= fb::ElementType::MAX,
                "a buffer has unknown rows or an unknown type");
  const Arena &arena = all[index];
  auto type = static_cast<DType>(stored.type());
  requireIntact(fitsInt32(stored.offset()) && fitsInt32(stored.stride()) &&
                    fitsInt32(stored.column()) && fitsInt32(stored.width()) &&
                    stored.column() + stored.width() <= stored.stride() &&
                    stored.offset() % kRowAlignment == 0 &&
                    stored.stride() == strideFor(stored.stride(), type) &&
                    stored.offset() + stored.stride() * sizeOf(type) * copies <= arena.rowBytes,
                "a buffer lies outside its arena");
  return {start + arena.offset + stored.offset() * arena.rows + stored.column() * sizeOf(type),
          stored.stride(),
          stored.width(),
          type,
          rows % 2 == 1,
          static_cast<Share>(rows / 2),
          isGraph ? static_cast<int32_t>(arena.rows) : -1};
}

} // namespace kerf::runtime
