// A rank that takes its orders from a test, through the Unix socket in its argument. Each order is
// a line of words, and each answer a line with a status and then the result or the error.
// An order that begins with & runs on a thread of its own, and its answer begins with & too.
#include <errno.h>
#include <pcoord.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { PATIENCE_MS = 60000, LINE = 4096 };

static int test;
static pcoord_job_t *job;
static pcoord_bus_t *bus;
static sem_t released;
static _Thread_local char result[LINE];

#define RESULT(...) snprintf(result, sizeof result, __VA_ARGS__)
#define ON(name) if (strcmp(verb, name) == 0)

#include "../checkpoint/orders.h"

__attribute__((noinline)) void hang_for_ever(void) {
  for (;;) pause();
}

static void request_stop(int signal) {
  (void)signal;
  pcoord_job_request_stop(job);
  if (write(test, "!signal\n", 8) < 0) abort();
}

static void tell_of_loss(uint32_t rank, const char *why, void *user) {
  (void)user;
  dprintf(test, "!lost %d %s\n", (int)rank, why);
}

// Tries to rejoin, and then blocks until it is released.
static void misbehave(uint32_t rank, const char *why, void *user) {
  (void)rank, (void)why, (void)user;
  dprintf(test, "!callback %s\n", pcoord_status_name(pcoord_job_rejoin(job, 0, 0)));
  sem_wait(&released);
}

// PCOORD_NO_RANK is -1 here.
static void describe(void) {
  const pcoord_job_info_t *me = pcoord_job_info(job);
  int len = RESULT(
      "{\"rank\": %u, \"world_size\": %u, \"local_rank\": %u, \"local_size\": %u, "
      "\"node_rank\": %u, \"node_count\": %u, \"attempt\": %u, \"generation\": %llu, "
      "\"step\": %llu, \"donor\": %d, \"stale_ranks\": %u, \"previous_rank\": %d, "
      "\"previous_world_size\": %u, \"previous_ranks\": [",
      me->rank, me->world_size, me->local_rank, me->local_size, me->node_rank, me->node_count,
      me->attempt, (unsigned long long)me->generation, (unsigned long long)me->step, (int)me->donor,
      me->stale_ranks, (int)me->previous_rank, me->previous_world_size);
  for (uint32_t rank = 0; rank < me->world_size; rank++)
    len +=
        snprintf(result + len, sizeof result - len, "%d%s",
                 (int)pcoord_job_previous_rank(job, rank), rank + 1 < me->world_size ? ", " : "]}");
}

static pcoord_status_t described(pcoord_status_t status) {
  if (!status) describe();
  return status;
}

static pcoord_status_t vote(uint64_t step, bool ok, int64_t timeout_ms) {
  uint32_t verdict = UINT32_MAX;
  pcoord_status_t status = pcoord_job_agree(job, step, ok, timeout_ms, &verdict);
  if (status && verdict) abort();
  RESULT("%u", verdict);
  return status;
}

static pcoord_status_t list_keys(void) {
  const pcoord_buffers_t *keys;
  pcoord_status_t status = pcoord_store_list(pcoord_job_store(job), "", PATIENCE_MS, &keys);
  if (!status) RESULT("%zu", keys->count);
  pcoord_buffers_release(keys);
  return status;
}

static pcoord_status_t await_change(void) {
  pcoord_watch_t *watch;
  const pcoord_change_t *change;
  pcoord_status_t status = pcoord_store_watch(pcoord_job_store(job), "", PATIENCE_MS, &watch);
  dprintf(test, "!watching\n");
  return status ? status : pcoord_watch_next(watch, PATIENCE_MS, &change);
}

static pcoord_status_t open_bus(uint32_t transport) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.job = job;
  options.transport = transport;
  options.subscribe = (const char *const[]){"*", NULL};
  pcoord_bus_destroy(bus);
  return pcoord_bus_open(&options, PATIENCE_MS, &bus);
}

static pcoord_status_t receive(void) {
  for (;;) {
    const pcoord_event_t *event;
    pcoord_status_t status = pcoord_bus_recv(bus, PATIENCE_MS, &event);
    if (status) return status;
    uint32_t kind = event->kind;
    RESULT("%s from %u", event->name, event->sender);
    pcoord_event_release(event);
    if (kind != PCOORD_EVENT_JOINED) return PCOORD_OK;
  }
}

static pcoord_status_t emit(const char *name, size_t len) {
  void *data = calloc(len + 1, 1);
  pcoord_status_t status = pcoord_bus_emit(bus, name, data, len, PATIENCE_MS);
  free(data);
  return status;
}

static pcoord_status_t obey(const char *verb, const char *text, int64_t second) {
  int64_t first = atoll(text);
  ON("join") return described(pcoord_job_join(NULL, *text ? first : PATIENCE_MS, &job));
  ON("rejoin") return described(pcoord_job_rejoin(job, (uint64_t)first, second));
  ON("yes") return vote((uint64_t)first, true, second);
  ON("no") return vote((uint64_t)first, false, second);
  ON("request-stop") return pcoord_job_request_stop(job), PCOORD_OK;
  ON("stop-on-term") return signal(SIGTERM, request_stop), PCOORD_OK;
  ON("ignore-term") return signal(SIGTERM, SIG_IGN), PCOORD_OK;
  ON("tell-of-losses") return pcoord_job_on_peer_lost(job, tell_of_loss, NULL);
  ON("misbehave-on-loss") return pcoord_job_on_peer_lost(job, misbehave, NULL);
  ON("release") return sem_post(&released), PCOORD_OK;
  ON("abort") return pcoord_job_abort(job, 42, text, PATIENCE_MS);
  ON("barrier") return pcoord_store_barrier(pcoord_job_store(job), "all", PATIENCE_MS);
  ON("set") return pcoord_store_set(pcoord_job_store(job), text, "", 0, PATIENCE_MS);
  ON("count-keys") return list_keys();
  ON("await-change") return await_change();
  ON("open-bus") return open_bus((uint32_t)first);
  ON("emit") return emit(text, (size_t)second);
  ON("receive") return receive();
  ON("shut-bus") return pcoord_bus_shutdown(bus, PCOORD_FOREVER);
  ON("say") return dprintf(STDOUT_FILENO, "%s\n", text), PCOORD_OK;
  ON("hang") hang_for_ever();
  ON("fail") exit((pcoord_fail(text), 1));
  ON("exit") exit((int)first);
  return obey_about_checkpoints(verb, text, second);
}

static void *answer(void *line) {
  char verb[LINE], text[LINE] = "";
  long long second = PATIENCE_MS;
  if (sscanf(line, "%s %s %lld", verb, text, &second) < 1) abort();
  free(line);
  *result = 0;
  pcoord_status_t status = obey(verb + (*verb == '&'), text, second);
  dprintf(test, "%s%s %s\n", *verb == '&' ? "&" : "", pcoord_status_name(status),
          status ? pcoord_last_error() : result);
  return NULL;
}

int main(int argc, char **argv) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[argc - 1]);
  sem_init(&released, 0, 0);
  test = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(test, (struct sockaddr *)&address, sizeof address)) return 2;
  for (char **variable = environ; *variable; variable++)
    if (!strchr(*variable, '\n')) dprintf(test, "%s\n", *variable);
  dprintf(test, "\n");

  FILE *orders = fdopen(test, "r");
  for (char line[LINE]; !feof(orders);) {
    // Under ThreadSanitizer a signal interrupts the read.
    if (!fgets(line, sizeof line, orders)) {
      if (errno != EINTR) break;
      continue;
    }
    pthread_t thread;
    if (*line != '&')
      answer(strdup(line));
    else if (pthread_create(&thread, NULL, answer, strdup(line)) || pthread_detach(thread))
      abort();
  }
  return 2;
}
