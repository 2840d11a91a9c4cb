// The cost of a section mark, or with an argument that of reading the clock.
#include <pcoord.h>
#include <stdio.h>
#include <time.h>

enum { CALLS = 20000000 };

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char **words) {
  (void)words;
  pcoord_job_t *job;
  if (pcoord_job_join(NULL, 60000, &job)) return pcoord_fail(pcoord_last_error());
  const char *names[] = {"forward", "backward", "allreduce", "optimizer"};
  struct timespec now;
  double start = seconds();
  if (count > 1)
    for (int call = 0; call < CALLS; call++) clock_gettime(CLOCK_MONOTONIC, &now);
  else
    for (int call = 0; call < CALLS; call++) pcoord_job_section(job, names[call % 4]);
  printf("call %f\n", (seconds() - start) * 1e9 / CALLS);
  pcoord_job_destroy(job);
  return 0;
}
