// What the writer and the readers of a trace folder agree on. docs/traces.md describes the format.
#pragma once

#include "support/Error.h"

#include <array>
#include <cstdint>

namespace kerf {

/// The newest format that this build reads, and the one that it writes.
constexpr int kTraceVersion = 1;
constexpr const char *kTraceFormat = "kerf-trace";
constexpr const char *kTraceHeaderFile = "trace.json";
constexpr const char *kTraceStepsFile = "steps.jsonl";

inline std::string traceRecordsFile(int rank) { return cat("rank-", rank, ".jsonl"); }
inline std::string traceIndexFile(int rank) { return cat("rank-", rank, ".index"); }
inline std::string traceValuesFile(int rank) { return cat("rank-", rank, ".f32"); }

/// A count sketch: each element is added to one entry, with a sign, both chosen by its place in the
/// whole tensor. So the sketches of parts and of partial sums add up to that of the whole, and the
/// distance between two sketches estimates that between their tensors.
using Sketch = std::array<double, 16>;

} // namespace kerf
