// Votes on step after step. At its first commit in a generation it appends "SIZE SECONDS" to a
// file. Where a rejoin cannot follow a loss, as under torchrun, it fails and is started again.
#include <fcntl.h>
#include <pcoord.h>
#include <stdio.h>
#include <unistd.h>

#include "clock.h"

enum { TIMEOUT_MS = 60000, STEP_US = 1000 };

int main(int argc, char **argv) {
  int file = open(argv[argc - 1], O_WRONLY | O_APPEND);
  pcoord_job_t *job;
  pcoord_status_t status = pcoord_job_join(NULL, TIMEOUT_MS, &job);
  while (!status) {
    const pcoord_job_info_t *me = pcoord_job_info(job);
    uint64_t done = me->step;
    uint32_t verdict;
    while (!pcoord_job_agree(job, done + 1, true, TIMEOUT_MS, &verdict) &&
           verdict == PCOORD_VERDICT_COMMIT) {
      if (done++ == me->step) dprintf(file, "%u %.9f\n", me->world_size, now());
      usleep(STEP_US);
    }
    status = pcoord_job_rejoin(job, done, TIMEOUT_MS);
  }
  return pcoord_fail(pcoord_last_error());
}
