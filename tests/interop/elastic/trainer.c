// A trainer that goes on through rejoins until it is asked to stop. It appends all that it does to
// the file that it is given, for record.py to check.
#include <fcntl.h>
#include <inttypes.h>
#include <pcoord.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// A line never crosses a page, so SIGKILL cannot cut one short.
enum { LINE_BYTES = 128, SAMPLES_IN_A_STEP = 24, TIMEOUT_MS = 60000 };

static pcoord_job_t *job;
static int record;
static uint64_t id;
static struct {
  uint64_t done, weights;
} state = {PCOORD_NO_STEP, 0};

__attribute__((format(printf, 1, 2))) static void note(const char *format, ...) {
  char text[LINE_BYTES], line[LINE_BYTES + 1];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  snprintf(line, sizeof line, "%20" PRIu64 " %-106.106s\n", id, text);
  if (write(record, line, LINE_BYTES) != LINE_BYTES) abort();
}

// Any failure but a loss ends the rank.
static bool succeeded(pcoord_status_t status) {
  if (status == PCOORD_OK || status == PCOORD_ERR_PEER_LOST) return status == PCOORD_OK;
  note("error %s", pcoord_last_error());
  exit(1);
}

// Takes time, so that faults find the ranks at different places in their loop.
static void work(int most_us) { usleep(rand() % most_us); }

static bool copy_state_from(const pcoord_job_info_t *me) {
  __auto_type copy = state;
  work(5000);
  pcoord_store_t *store = pcoord_job_store(job);
  if (!succeeded(pcoord_store_broadcast(store, "state", me->donor, &copy, sizeof copy, TIMEOUT_MS)))
    return false;
  // A rank that is said to be up to date keeps its own state, so that a wrong claim shows.
  if (state.done != me->step) state = copy;
  return true;
}

static bool sum_gradients(const pcoord_job_info_t *me, int64_t *sum) {
  int64_t mine = 0;
  for (int64_t sample = me->rank; sample < SAMPLES_IN_A_STEP; sample += me->world_size)
    mine += (sample + (int64_t)state.done) * (sample + 1);
  work(2000);
  return succeeded(pcoord_store_allreduce(pcoord_job_store(job), "gradients", &mine, 1,
                                          PCOORD_TYPE_INT64, PCOORD_REDUCE_SUM, sum, TIMEOUT_MS));
}

// True if the job has stopped, and false if it must rejoin.
static bool train_for_a_generation(void) {
  const pcoord_job_info_t *me = pcoord_job_info(job);
  note("enter %" PRIu64 " %u %u %" PRIu64 " %d", me->generation, me->rank, me->world_size, me->step,
       (int)me->previous_rank);
  bool ok = true;
  if (me->donor == PCOORD_NO_RANK)
    state.done = state.weights = 0;
  else if (me->stale_ranks)
    ok = copy_state_from(me);

  uint32_t verdict;
  do {
    int64_t sum = 0;
    ok = ok && sum_gradients(me, &sum);
    if (ok) note("vote %" PRIu64, state.done + 1);
    succeeded(pcoord_job_agree(job, state.done + 1, ok, TIMEOUT_MS, &verdict));
    if (!(verdict & PCOORD_VERDICT_COMMIT)) break;
    state.weights = state.weights * 6364136223846793005u + (uint64_t)sum + me->generation;
    note("apply %" PRIu64 " %" PRIu64, ++state.done, state.weights);
    if (verdict & PCOORD_VERDICT_STOP) return true;
  } while (!(verdict & PCOORD_VERDICT_REJOIN));
  return false;
}

static void request_stop(int number) {
  (void)number;
  pcoord_job_request_stop(job);
}

int main(int argc, char **argv) {
  char host[64];
  struct timespec now;
  if (argc != 2 || (record = open(argv[1], O_WRONLY | O_APPEND)) < 0) return 2;
  gethostname(host, sizeof host);
  clock_gettime(CLOCK_MONOTONIC, &now);
  id = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
  srand((unsigned)id);
  signal(SIGTERM, request_stop);
  signal(SIGUSR1, request_stop);
  note("start %s %d", host, getpid());

  pcoord_status_t status = pcoord_job_join(NULL, TIMEOUT_MS, &job);
  while (status != PCOORD_DONE) {
    if (!succeeded(status)) return pcoord_fail(pcoord_last_error());
    if (train_for_a_generation()) break;
    work(20000);
    note("rejoin");
    status = pcoord_job_rejoin(job, state.done, TIMEOUT_MS);
  }
  note("%s %" PRIu64 " %" PRIu64, status == PCOORD_DONE ? "leave" : "finish", state.done,
       state.weights);
  pcoord_job_destroy(job);
  return 0;
}
