// A live rank. The first computes without a break; the others step, and are mostly asleep.
// At SIGTERM the first prints the longest that it was stopped, as opposed to preempted.
#define _GNU_SOURCE
#include <pcoord.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t is_stopping;

static void note_stop(int signal) { is_stopping = signal; }

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static long times_asleep(void) {
  struct rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

__attribute__((noinline)) void compute_step(void) {
  double longest = 0, before = milliseconds(), earlier = before;
  for (long sleeps = times_asleep(); !is_stopping;) {
    for (volatile int work = 0; work < 2000; work++) {
    }
    long now_sleeps = times_asleep();
    double now = milliseconds();
    if (now_sleeps != sleeps && now - earlier > longest) longest = now - earlier;
    sleeps = now_sleeps, earlier = before, before = now;
  }
  printf("pause %f\n", longest);
}

__attribute__((noinline)) void await_device(pcoord_job_t *job) {
  for (uint64_t step = 1; !is_stopping; step++) usleep(10000), pcoord_job_progress(job, step);
}

int main(void) {
  pcoord_job_t *job;
  if (pcoord_job_join(NULL, 60000, &job)) return pcoord_fail(pcoord_last_error());
  signal(SIGTERM, note_stop);
  printf("%d\n", getpid());
  fflush(stdout);
  if (pcoord_job_info(job)->rank == 0) compute_step();
  await_device(job);
  pcoord_job_destroy(job);
  return 0;
}
