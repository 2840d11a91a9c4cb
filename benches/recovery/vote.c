// Times votes and barriers in short turns, so that both meet the same noise. Rank 0 prints the
// median turn of each, in microseconds a call.
#include <pcoord.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { TURNS = 41, CALLS_IN_A_TURN = 50, TIMEOUT_MS = 60000 };

static pcoord_job_t *job;

static void check(pcoord_status_t status) {
  if (status) exit(pcoord_fail(pcoord_last_error()));
}

static void vote(void) {
  static uint64_t step;
  uint32_t verdict;
  check(pcoord_job_agree(job, ++step, true, TIMEOUT_MS, &verdict));
  if (verdict != PCOORD_VERDICT_COMMIT) exit(pcoord_fail("a vote did not commit"));
}

static void barrier(void) {
  check(pcoord_store_barrier(pcoord_job_store(job), "step", TIMEOUT_MS));
}

static double time_turn(void (*call)(void)) {
  struct timespec from, to;
  clock_gettime(CLOCK_MONOTONIC, &from);
  for (int i = 0; i < CALLS_IN_A_TURN; i++) call();
  clock_gettime(CLOCK_MONOTONIC, &to);
  return ((to.tv_sec - from.tv_sec) * 1e6 + (to.tv_nsec - from.tv_nsec) / 1e3) / CALLS_IN_A_TURN;
}

static int compare(const void *a, const void *b) {
  double difference = *(const double *)a - *(const double *)b;
  return (difference > 0) - (difference < 0);
}

static double median(double *turns) {
  qsort(turns, TURNS, sizeof *turns, compare);
  return turns[TURNS / 2];
}

int main(void) {
  double votes[TURNS], barriers[TURNS];
  check(pcoord_job_join(NULL, TIMEOUT_MS, &job));
  for (int turn = 0; turn < TURNS; turn++) {
    votes[turn] = time_turn(vote);
    barriers[turn] = time_turn(barrier);
  }
  const pcoord_job_info_t *me = pcoord_job_info(job);
  if (me->rank == 0)
    printf("ranks %u\nvote %f\nbarrier %f\n", me->world_size, median(votes), median(barriers));
  pcoord_job_destroy(job);
  return 0;
}
