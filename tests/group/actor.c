// A rank that does what its arguments say, one after the other. Each is [WHO=]VERB[:TEXT].
// WHO is a rank, !RANK for the others, or * for all; @N limits it to the process's Nth life.
#include <fcntl.h>
#include <pcoord.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

enum { TIMEOUT_MS = 60000, STEP_US = 5000 };

static pcoord_job_t *job;
static unsigned rank, life;
static uint64_t step;
static int lock;

static void must(pcoord_status_t status) {
  if (status != PCOORD_OK) exit(pcoord_fail(pcoord_last_error()));
}

static pcoord_store_t *store(void) { return pcoord_job_store(job); }

__attribute__((noinline)) void read_bad_pointer(void) {
  int *volatile nowhere = NULL;
  printf("%d\n", *nowhere);
}

__attribute__((noinline)) void hang_for_ever(void) {
  for (;;) pause();
}

static void take_steps(int count) {
  while (count-- > 0) {
    usleep(STEP_US);
    must(pcoord_store_barrier(store(), "step", TIMEOUT_MS));
    pcoord_job_progress(job, ++step);
  }
}

static void request_stop(int signal) {
  (void)signal;
  pcoord_job_request_stop(job);
}

static void train_until_stopped(void) {
  signal(SIGTERM, request_stop);
  signal(SIGUSR1, request_stop);
  must(pcoord_store_barrier(store(), "ready", TIMEOUT_MS));
  puts("training");
  for (bool stop = false; !stop;) {
    take_steps(1);
    must(pcoord_job_should_stop(job, step, TIMEOUT_MS, &stop));
  }
  must(pcoord_store_barrier(store(), "checkpoint", TIMEOUT_MS));
  printf("stopped at %llu\n", (unsigned long long)step);
}

// Until the file exists. A request that was lost or applied twice shows in the count.
static void count_until(const char *file) {
  static unsigned char data[300000];
  int64_t size = pcoord_job_info(job)->world_size, total, sum;
  for (int64_t round = 1; data[0] != 1; round++) {
    must(pcoord_store_add(store(), "count", 1, TIMEOUT_MS, &total));
    must(pcoord_store_allreduce(store(), "highest", &total, 1, PCOORD_TYPE_INT64, PCOORD_REDUCE_MAX,
                                &sum, TIMEOUT_MS));
    if (rank == size - 1) data[0] = access(file, F_OK) == 0, data[sizeof data - 1] = round & 0xff;
    must(pcoord_store_broadcast(store(), "data", size - 1, data, sizeof data, TIMEOUT_MS));
    if (sum != round * size || data[sizeof data - 1] != (round & 0xff)) exit(pcoord_fail("wrong"));
    take_steps(1);
    if (round % 10 == 0) printf("round %lld\n", (long long)round);
  }
}

// Prints each signal that arrives, and returns after the one with this number.
static void report_signals(int last) {
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGCONT);
  sigprocmask(SIG_BLOCK, &all, NULL);
  puts("listening");
  for (int signal = 0; signal != last;)
    if (sigwait(&all, &signal) == 0) printf("signal %d\n", signal);
}

static void print_info(void) {
  const pcoord_job_info_t *me = pcoord_job_info(job);
  printf("%s rank %u/%u local %u/%u node %u/%u attempt %u restarts %u\n", me->launcher, me->rank,
         me->world_size, me->local_rank, me->local_size, me->node_rank, me->node_count, me->attempt,
         me->restarts);
}

static void print_value(const char *key, int64_t timeout_ms) {
  const pcoord_buffer_t *value;
  pcoord_status_t status = pcoord_store_get(store(), key, timeout_ms, &value);
  if (status != PCOORD_ERR_TIMEOUT) must(status);
  printf("%s is %s\n", key, value ? (const char *)value->data : "unset");
  pcoord_buffer_release(value);
}

static void set_to_life(const char *key) {
  char value[32];
  int len = snprintf(value, sizeof value, "from life %u", life);
  must(pcoord_store_set(store(), key, value, (size_t)len, TIMEOUT_MS));
}

static void upload(size_t len) {
  void *value = calloc(len, 1);
  must(pcoord_store_set(store(), "large", value, len, TIMEOUT_MS));
  free(value);
}

// Listens for a simulator, which dies with no goodbye.
static void lose_simulator(void) {
  pcoord_channel_t *channel;
  const void *data;
  size_t len;
  must(pcoord_channel_listen("shm://", NULL, &channel));
  if (fork() == 0) {
    must(pcoord_channel_connect(pcoord_channel_address(channel), NULL, TIMEOUT_MS, &channel));
    _exit(9);
  }
  if (pcoord_channel_recv(channel, TIMEOUT_MS, &data, &len) != PCOORD_ERR_PEER_LOST) abort();
}

// A store that is this rank's own affair, and not the job's.
static void lose_own_store(void) {
  pcoord_server_t *server;
  pcoord_store_t *own;
  must(pcoord_server_start("127.0.0.1:0", NULL, &server));
  must(pcoord_store_connect(pcoord_server_address(server), NULL, TIMEOUT_MS, &own));
  must(pcoord_server_shutdown(server, 0));
  if (pcoord_store_set(own, "k", "", 0, TIMEOUT_MS) != PCOORD_ERR_PEER_LOST) abort();
}

// Goes on after a collective has told of a lost rank.
static void await_loss(void) {
  if (pcoord_store_barrier(store(), "loss", TIMEOUT_MS) != PCOORD_ERR_PEER_LOST) abort();
}

static void meet_within(int64_t timeout_ms) {
  puts("waiting");
  must(pcoord_store_barrier(store(), "soon", timeout_ms));
}

static void act(const char *verb, const char *text) {
#define ON(name) if (strcmp(verb, name) == 0 && ++known)
  int known = 0, number = atoi(text);
  ON("join") must(pcoord_job_join(NULL, TIMEOUT_MS, &job));
  ON("leave") must(pcoord_job_shutdown(job, TIMEOUT_MS));
  ON("info") print_info();
  ON("barrier") must(pcoord_store_barrier(store(), text, TIMEOUT_MS));
  ON("meet-within") meet_within(number);
  ON("await-loss") await_loss();
  ON("lose-simulator") lose_simulator();
  ON("lose-own-store") lose_own_store();
  ON("set") set_to_life(text);
  ON("upload") upload((size_t)number << 20);
  ON("get") print_value(text, TIMEOUT_MS);
  ON("peek") print_value(text, 0);
  ON("steps") take_steps(number);
  ON("progress") pcoord_job_progress(job, ++step);
  ON("pause") must(pcoord_job_pause(job, number));
  ON("train") train_until_stopped();
  ON("count-until") count_until(text);
  ON("abort-job") must(pcoord_job_abort(job, 42, text, TIMEOUT_MS));
  ON("say") puts(text);
  ON("complain") fprintf(stderr, "%s\n", text);
  ON("pid") printf("pid %d\n", getpid());
  ON("await-file") while (access(text, F_OK) != 0) usleep(STEP_US);
  ON("unlock") close(lock);
  ON("sleep") usleep((useconds_t)number * 1000);
  ON("lock") flock(lock = open(text, O_RDWR | O_CREAT, 0600), LOCK_EX);
  ON("ignore-term") signal(SIGTERM, SIG_IGN);
  ON("signals") report_signals(number);
  ON("report") pcoord_fail(text);
  ON("fail") exit(pcoord_fail(text));
  ON("exit") exit(number);
  ON("raise") raise(number);
  ON("segfault") read_bad_pointer();
  ON("hang") hang_for_ever();
  if (!known) exit(pcoord_fail("unknown verb"));
}

static bool is_meant(const char *who) {
  const char *at = strchr(who, '@');
  if (at && (unsigned)atoi(at + 1) != life) return false;
  if (*who == '*') return true;
  return *who == '!' ? (unsigned)atoi(who + 1) != rank : (unsigned)atoi(who) == rank;
}

static unsigned variable(const char *name) {
  const char *value = getenv(name);
  return value ? (unsigned)atoi(value) : 0;
}

int main(int argc, char **argv) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  rank = variable("RANK");
  life = variable("PCOORD_ATTEMPT") + variable("PCOORD_RESTARTS");
  for (int i = 1; i < argc; i++) {
    char *text = strdup(argv[i]);
    char *verb = strsep(&text, ":"), *whole = verb;
    const char *who = strchr(verb, '=') ? strsep(&verb, "=") : "*";
    if (is_meant(who)) act(verb, text ? text : "");
    free(whole);
  }
  return 0;
}
