// Connections that are not clients, and clients that misbehave, cost only themselves.
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "rig.h"

static void put(int fd, const void *bytes, size_t len) { send(fd, bytes, len, MSG_NOSIGNAL); }

static void check_gets_closed(int fd) {
  struct timeval patience = {.tv_sec = T / 1000};
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  char ignored[4096];
  ssize_t got;
  while ((got = read(fd, ignored, sizeof ignored)) > 0) continue;
  CHECK(got == 0 || errno == ECONNRESET);
  close(fd);
}

// The handshake of docs/protocol.md, for a client with no rank and no token.
static int greet(int fd) {
  unsigned char hello[9 + 47] = {'P', 'C', 'S', 'T', 1, 47, 0, 0, 0, 1, 0}, welcome[9 + 32 + 24];
  memset(hello + sizeof hello - 9, 0xff, 8);
  put(fd, hello, sizeof hello);
  CHECK(recv(fd, welcome, sizeof welcome, MSG_WAITALL) == sizeof welcome && welcome[4] == 4);
  return fd;
}

static int dial_and_greet(void) { return greet(dial()); }

static void send_garbage(unsigned rounds) {
  static unsigned char noise[65536];
  for (unsigned round = 0; round < rounds; round++) {
    for (size_t i = 0; i < sizeof noise; i++) noise[i] = (unsigned char)rand();
    noise[0] = (unsigned char)round;
    int fd = dial();
    put(fd, noise, sizeof noise);
    check_gets_closed(fd);
  }
  int fd = dial();
  put(fd, "PCST\x01\xff\xff\xff\x7f", 9);
  check_gets_closed(fd);
  fd = dial_and_greet();
  put(fd, "\xff\xff\xff\xff", 4);
  check_gets_closed(fd);
  fd = dial_and_greet();
  put(fd, "\x05\0\0\0\x01\0\0\0\x01", 9);
  check_gets_closed(fd);
}

TEST(garbage_and_huge_lengths_cost_under_a_mebibyte) {
  pid_t server = start_server_process("", "--handshake-timeout 2s");
  pcoord_store_t *store = join(0, 1);
  set_text(store, "k", "before");
  long before_kib = status_field(server, "RssAnon");
  send_garbage(256);
  // A length within the limit reserves nothing until its bytes come.
  for (int i = 0; i < 8; i++) put(dial_and_greet(), "\0\0\0\x0f\x01\0\0\0\x01", 9);
  check_text(store, "k", "before");
  CHECK(status_field(server, "RssAnon") - before_kib < 1024);
}

static void meet(pcoord_store_t *store, uint32_t rank) {
  uint32_t all[4];
  CHECK_OK(pcoord_store_allgather(store, "who", &rank, sizeof rank, all, T));
  CHECK(memcmp(all, (uint32_t[]){0, 1, 2, 3}, sizeof all) == 0);
}

TEST(ranks_meet_among_a_hundred_strangers) {
  start_server(NULL);
  const char *openings[] = {"", "PC", "GET / HTTP/1.1\r\n\r\n", "POST / HTTP/1.1\r\n\r\n",
                            "PCST\x01\x30"};
  for (int i = 0; i < 100; i++) {
    int fd = dial();
    put(fd, openings[i % 5], strlen(openings[i % 5]));
    if (i % 3 == 0) close(fd);
  }
  run_ranks(4, meet);
}

TEST(a_silent_connection_is_closed_when_its_time_is_up) {
  pcoord_server_options_t options = PCOORD_OPTIONS(pcoord_server_options_t);
  options.handshake_timeout_ms = 300;
  start_server(&options);
  pcoord_store_t *admitted = join(0, 0);
  int silent = dial(), slow = dial();
  put(slow, "PCS", 3);
  check_gets_closed(silent);
  check_gets_closed(slow);
  set_text(admitted, "is", "unaffected");
}

TEST(a_handshake_is_not_charged_for_the_time_that_the_server_was_suspended) {
  pid_t server = start_server_process("", "--handshake-timeout 2s");
  int silent = dial(), suspended = dial();
  // Callers are accepted in order, so the server is timing both by now.
  close(dial_and_greet());
  freeze(server);
  usleep(2500 * 1000);
  CHECK(kill(server, SIGCONT) == 0);
  // By this answer it has looked at its timers.
  close(dial_and_greet());
  close(greet(suspended));
  check_gets_closed(silent);
}

TEST(a_client_that_never_reads_is_not_read_from) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *store = join(0, 0);
  static char value[2000];
  CHECK_OK(pcoord_store_set(store, "k", value, sizeof value, T));
  long before_kib = status_field(server, "RssAnon");

  // Asks for "k" until the server's back-pressure has filled the socket.
  static const char get[] = "\x12\0\0\0\x01\0\0\0\x02\x01\0\0\0k\0\0\0\0\0\0\0";
  int fd = dial_and_greet(), small = 4096;
  setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &small, sizeof small);
  size_t sent = 0;
  for (int refusals = 0; refusals < 20;) {
    size_t at = sent % sizeof get;
    ssize_t len = send(fd, get + at, sizeof get - at, MSG_DONTWAIT);
    CHECK(sent < 64 << 20 && (len > 0 || errno == EAGAIN));
    refusals = len > 0 ? 0 : refusals + 1;
    if (len > 0)
      sent += (size_t)len;
    else
      set_text(store, "others", "are served");
  }
  CHECK(status_field(server, "RssAnon") - before_kib < 2048);

  // When it does read, no reply is missing.
  static char reply[9 + sizeof value];
  for (size_t i = 0; i < sent / sizeof get; i++) {
    CHECK(recv(fd, reply, sizeof reply, MSG_WAITALL) == sizeof reply && reply[8] == 2);
  }
}

static struct {
  int client, server;
  char seen[1 << 16];
  size_t len;
} tap;

static void *relay(void *listener) {
  tap.client = accept(*(int *)listener, NULL, NULL);
  for (;;) {
    struct pollfd ends[] = {{.fd = tap.client, .events = POLLIN},
                            {.fd = tap.server, .events = POLLIN}};
    poll(ends, 2, -1);
    int from = ends[0].revents ? 0 : 1;
    ssize_t len = read(ends[from].fd, tap.seen + tap.len, sizeof tap.seen - tap.len);
    if (len <= 0) return close(tap.client), NULL;
    put(ends[1 - from].fd, tap.seen + tap.len, (size_t)len);
    tap.len += (size_t)len;
  }
}

TEST(the_token_never_crosses_the_wire) {
  const char *token = "correct horse battery staple";
  pcoord_server_options_t guarded = PCOORD_OPTIONS(pcoord_server_options_t);
  guarded.token = token;
  start_server(&guarded);
  tap.server = dial();
  int listener = bind_loopback();
  pthread_t thread;
  CHECK(listen(listener, 1) == 0 && pthread_create(&thread, NULL, relay, &listener) == 0);

  pcoord_store_options_t options = rank_options(0, 1);
  options.token = token;
  pcoord_store_t *store;
  CHECK_OK(pcoord_store_connect(address, &options, T, &store));
  set_text(store, "k", "a plain value");
  pcoord_store_destroy(store);
  pthread_join(thread, NULL);
  CHECK(memmem(tap.seen, tap.len, "a plain value", 13) && !memmem(tap.seen, tap.len, "horse", 5));
}
