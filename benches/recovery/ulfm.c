// The work of work.h, with Open MPI's revoke and shrink.
#include <mpi.h>
// It needs mpi.h first.
#include <mpi-ext.h>

#include "work.h"

static void check(int status) {
  if (status != MPI_SUCCESS) MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
  int file = open(argv[argc - 1], O_WRONLY | O_APPEND), rank, size, sum;
  MPI_Comm survivors;
  check(MPI_Init(&argc, &argv));
  check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
  check(MPI_Comm_rank(MPI_COMM_WORLD, &rank));

  for (int i = 0; i < BARRIERS_BEFORE; i++) check(MPI_Barrier(MPI_COMM_WORLD));
  if (rank == VICTIM) die(file);
  if (MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS) return 1;
  check(MPIX_Comm_revoke(MPI_COMM_WORLD));
  check(MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors));
  check(MPI_Barrier(survivors));
  double time = now();

  check(MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, survivors));
  check(MPI_Comm_size(survivors, &size));
  record_recovery(file, time, size, sum);
  // After a loss, MPI_Finalize sometimes hangs. This keeps each rank until all have written.
  MPI_Barrier(survivors);
  _exit(0);
}
