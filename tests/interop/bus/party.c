// One node of a bus, which obeys the lines of a Unix socket and answers each with one line.
//   party SOCKET
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pcoord.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { PATIENCE_MS = 60000, LARGEST = 1 << 16, MOST_PEERS = 8 };

static pcoord_job_t *job;
static pcoord_bus_t *bus;
static FILE *answers;

static void check(pcoord_status_t status) {
  if (!status) return;
  fprintf(answers, "%s\n", pcoord_last_error());
  exit(1);
}

// `place` is "mesh" or "star" in a job, an address to listen on for id 0, or one to attach to.
static void open_bus(const char *place, uint32_t id, int64_t link_timeout_ms) {
  const char *const names[] = {"*", NULL}, *const attach[] = {place, NULL};
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.subscribe = names;
  options.transport = PCOORD_BUS_TCP;
  options.max_queued_bytes = 32 << 20;
  options.link_timeout_ms = link_timeout_ms;
  if (strchr(place, ':')) {
    options.id = id;
    options.token = "secret";
    options.listen = id ? NULL : place;
    options.attach = id ? attach : NULL;
  } else {
    options.job = job;
    options.topology = strcmp(place, "star") ? PCOORD_BUS_MESH : PCOORD_BUS_STAR;
  }
  check(pcoord_bus_open(&options, PATIENCE_MS, &bus));
}

static void emit(long count, long len) {
  static uint64_t event[LARGEST / sizeof(uint64_t)];
  for (long i = 0; i < count; i++, event[0]++)
    check(pcoord_bus_emit(bus, "numbered", event, len, PATIENCE_MS));
}

// Takes events in order, and stops early at any news but a join.
static void take(long count) {
  static uint64_t next[MOST_PEERS];
  for (bool is_over = false; count > 0 && !is_over;) {
    const pcoord_event_t *event;
    check(pcoord_bus_recv(bus, PATIENCE_MS, &event));
    if (event->kind == PCOORD_EVENT_MESSAGE) {
      is_over = *(const uint64_t *)event->data != next[event->sender]++;
      if (is_over) fputs("an event is out of order", answers);
      count--;
    } else if ((is_over = event->kind != PCOORD_EVENT_JOINED)) {
      fputs(event->data, answers);
    }
    pcoord_event_release(event);
  }
}

int main(int argc, char **argv) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (argc != 2) return 2;
  strncpy(address.sun_path, argv[1], sizeof address.sun_path - 1);
  if (connect(fd, (struct sockaddr *)&address, sizeof address)) return 2;
  FILE *orders = fdopen(fd, "r");
  answers = fdopen(fd, "w");
  for (char line[256], place[128]; fgets(line, sizeof line, orders); fflush(answers)) {
    long first, second;
    if (!strcmp(line, "release\n")) {
      fputs(dlsym(RTLD_DEFAULT, "pcoord_loader_fd") ? "today's" : "first", answers);
    } else if (!strcmp(line, "join\n")) {
      check(pcoord_job_join(NULL, PATIENCE_MS, &job));
    } else if (sscanf(line, "open %127s %ld %ld", place, &first, &second) == 3) {
      open_bus(place, first, second);
    } else if (sscanf(line, "emit %ld %ld", &first, &second) == 2) {
      emit(first, second);
    } else if (sscanf(line, "take %ld", &first) == 1) {
      take(first);
    } else if (!strcmp(line, "leave\n")) {
      check(pcoord_bus_shutdown(bus, PATIENCE_MS));
    } else if (sscanf(line, "leave %ld", &first) == 1) {
      if (pcoord_bus_shutdown(bus, first)) fputs(pcoord_last_error(), answers);
    } else {
      return 2;
    }
    fputc('\n', answers);
  }
  pcoord_bus_destroy(bus);
  pcoord_job_destroy(job);
  return 0;
}
