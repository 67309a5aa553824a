// The functions that the output of --kerf-to-linalg calls, by the names that MLIR's C interface
// gives them. libkerf_collectives_mpi has them over MPI_COMM_WORLD, and a host may supply its own.
//
// All ranks make the same calls in the same order. `rank` and `ranks` say what the caller was
// compiled for. Nothing can take an error, so a failure ends the job.
#ifndef KERF_COLLECTIVES_H
#define KERF_COLLECTIVES_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)
// NOLINTBEGIN(modernize-use-using, bugprone-reserved-identifier, readability-identifier-naming)

/// A `memref<?xf32>`. Its `size` elements start at `aligned + offset`, and `stride` is 1.
typedef struct {
  float *allocated, *aligned;
  int64_t offset, size, stride;
} kerf_floats;

/// A `memref<?xi64>`, with a number of elements for each rank. Any may be 0.
typedef struct {
  int64_t *allocated, *aligned;
  int64_t offset, size, stride;
} kerf_counts;

/// Replaces `values` by the sum of all ranks'.
void _mlir_ciface_kerf_all_reduce(int32_t rank, int32_t ranks, const kerf_floats *values);

/// Writes all ranks' `part` to `whole`, in rank order.
void _mlir_ciface_kerf_all_gather(int32_t rank, int32_t ranks, const kerf_floats *part,
                                  const kerf_floats *whole, const kerf_counts *counts);

/// Writes this rank's run of the sum of all ranks' `whole` to `part`.
void _mlir_ciface_kerf_reduce_scatter(int32_t rank, int32_t ranks, const kerf_floats *whole,
                                      const kerf_floats *part, const kerf_counts *counts);

// NOLINTEND(modernize-use-using, bugprone-reserved-identifier, readability-identifier-naming)
#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
