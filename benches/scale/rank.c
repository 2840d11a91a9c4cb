// A rank under `pcoord run`.
//   rank BARRIERS   joins and passes that many. Rank 0 prints its launcher's CPU time for each
//   rank fail       joins; then the last rank fails while the others wait for it
#include <pcoord.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { TIMEOUT_MS = 300000, FAILURE = 3 };

static void must(pcoord_status_t status) {
  if (status != PCOORD_OK) exit(pcoord_fail(pcoord_last_error()));
}

static double launchers_cpu_ms(void) {
  clockid_t clock;
  struct timespec used;
  if (clock_getcpuclockid(getppid(), &clock) || clock_gettime(clock, &used)) abort();
  return (double)used.tv_sec * 1e3 + (double)used.tv_nsec / 1e6;
}

int main(int argc, char **argv) {
  pcoord_job_t *job;
  if (argc != 2) return 2;
  must(pcoord_job_join(NULL, TIMEOUT_MS, &job));
  const pcoord_job_info_t *me = pcoord_job_info(job);
  if (strcmp(argv[1], "fail") == 0 && me->rank == me->world_size - 1) return FAILURE;
  must(pcoord_store_barrier(pcoord_job_store(job), "up", TIMEOUT_MS));

  int barriers = atoi(argv[1]);
  double before = launchers_cpu_ms();
  for (int round = 0; round < barriers; round++) {
    must(pcoord_store_barrier(pcoord_job_store(job), "step", TIMEOUT_MS));
  }
  if (barriers > 0) {
    if (me->rank == 0) printf("cpu %f\n", (launchers_cpu_ms() - before) / barriers);
    must(pcoord_store_barrier(pcoord_job_store(job), "down", TIMEOUT_MS));
  }
  pcoord_job_destroy(job);
  return 0;
}
