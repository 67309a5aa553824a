// kerf/collectives.h over MPI, whose default handler ends the job on an error.
#include <kerf/collectives.h>

#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace {

void endJob() {
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::abort();
}

/// Starts MPI unless the host has. Code for another rank would give wrong sums with no error.
void join(int32_t rank, int32_t ranks) {
  int isStarted = 0, own = 0, count = 0;
  MPI_Initialized(&isStarted);
  if (!isStarted) {
    MPI_Init(nullptr, nullptr);
    std::atexit([] {
      int isDone = 0;
      if (MPI_Finalized(&isDone); !isDone)
        MPI_Finalize();
    });
  }
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm_size(MPI_COMM_WORLD, &count);
  if (own == rank && count == ranks)
    return;
  std::fprintf(stderr, "kerf: process %d of %d runs the code of rank %d of %d\n", own, count, rank,
               ranks);
  endJob();
}

int countOf(const kerf_floats &buffer) {
  if (buffer.size > INT32_MAX) {
    std::fputs("kerf: a collective has more than 2,147,483,647 elements, MPI's limit\n", stderr);
    endJob();
  }
  return static_cast<int>(buffer.size);
}

/// They add up to the size of `whole`.
std::vector<int> countsOf(const kerf_counts &counts, const kerf_floats &whole) {
  countOf(whole);
  return {counts.aligned + counts.offset, counts.aligned + counts.offset + counts.size};
}

float *dataOf(const kerf_floats &buffer) { return buffer.aligned + buffer.offset; }

} // namespace

void _mlir_ciface_kerf_all_reduce(int32_t rank, int32_t ranks, const kerf_floats *values) {
  join(rank, ranks);
  MPI_Allreduce(MPI_IN_PLACE, dataOf(*values), countOf(*values), MPI_FLOAT, MPI_SUM,
                MPI_COMM_WORLD);
}

void _mlir_ciface_kerf_all_gather(int32_t rank, int32_t ranks, const kerf_floats *part,
                                  const kerf_floats *whole, const kerf_counts *counts) {
  join(rank, ranks);
  std::vector<int> sizes = countsOf(*counts, *whole), starts(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
  MPI_Allgatherv(dataOf(*part), countOf(*part), MPI_FLOAT, dataOf(*whole), sizes.data(),
                 starts.data(), MPI_FLOAT, MPI_COMM_WORLD);
}

void _mlir_ciface_kerf_reduce_scatter(int32_t rank, int32_t ranks, const kerf_floats *whole,
                                      const kerf_floats *part, const kerf_counts *counts) {
  join(rank, ranks);
  MPI_Reduce_scatter(dataOf(*whole), dataOf(*part), countsOf(*counts, *whole).data(), MPI_FLOAT,
                     MPI_SUM, MPI_COMM_WORLD);
}
