// The work of work.h, with a rejoin.
#include <pcoord.h>

#include "work.h"

enum { TIMEOUT_MS = 60000 };

static void check(pcoord_status_t status) {
  if (status) exit(pcoord_fail(pcoord_last_error()));
}

static pcoord_status_t barrier(pcoord_job_t *job) {
  return pcoord_store_barrier(pcoord_job_store(job), "step", TIMEOUT_MS);
}

int main(int argc, char **argv) {
  int file = open(argv[argc - 1], O_WRONLY | O_APPEND);
  pcoord_job_t *job;
  check(pcoord_job_join(NULL, TIMEOUT_MS, &job));
  int64_t rank = pcoord_job_info(job)->rank, sum;

  bool is_replacement = pcoord_job_info(job)->generation > 0;
  if (!is_replacement) {
    for (int i = 0; i < BARRIERS_BEFORE; i++) check(barrier(job));
    if (rank == VICTIM) die(file);
    if (barrier(job) != PCOORD_ERR_PEER_LOST) return 1;
    check(pcoord_job_rejoin(job, BARRIERS_BEFORE, TIMEOUT_MS));
  }
  check(barrier(job));
  double time = now();

  check(pcoord_store_allreduce(pcoord_job_store(job), "check", &rank, 1, PCOORD_TYPE_INT64,
                               PCOORD_REDUCE_SUM, &sum, TIMEOUT_MS));
  record_recovery(file, time, (int)pcoord_job_info(job)->world_size, (int)sum);
  pcoord_job_destroy(job);
  return 0;
}
