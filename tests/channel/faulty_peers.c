// Peers that write nonsense, and strangers.
#include <arpa/inet.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

static pcoord_channel_t *listen_on_loopback(void) {
  pcoord_channel_t *trainer;
  CHECK_OK(pcoord_channel_listen("127.0.0.1:0", NULL, &trainer));
  return trainer;
}

static int dial(pcoord_channel_t *trainer) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  address.sin_port = htons((uint16_t)atoi(strchr(pcoord_channel_address(trainer), ':') + 1));
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  CHECK_EQ(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
  return fd;
}

// Sends version 1's hello under any version number, and returns the kind of the answer.
static int say_hello(int fd, unsigned char version) {
  unsigned char hello[36] = {'P', 'C', 'c', 'h', 1, 27, 0, 0, 0, version}, answer[512];
  CHECK_EQ(write(fd, hello, sizeof hello), sizeof hello);
  CHECK(read(fd, answer, sizeof answer) > 9);
  return answer[4];
}

enum { WELCOME = 4, REFUSAL = 5 };

TEST(a_wrong_version_is_refused) {
  pcoord_channel_t *trainer = listen_on_loopback();
  int fd = dial(trainer);
  CHECK_EQ(say_hello(fd, 9), REFUSAL);
  CHECK_ERROR(receive(trainer, 0), PCOORD_ERR_REFUSED, "version 9");
  close(fd);
  pcoord_channel_destroy(trainer);
}

TEST(strangers_do_not_keep_the_simulator_out) {
  pcoord_channel_t *trainer = listen_on_loopback();
  int silent[100], browser = dial(trainer);
  char answer[256];
  CHECK_EQ(write(browser, "GET / HTTP/1.1\r\n", 16), 16);
  CHECK(read(browser, answer, sizeof answer) > 0);
  CHECK_ERROR(receive(trainer, 0), PCOORD_ERR_UNREACHABLE, "not a pcoord channel");
  for (int i = 0; i < 100; i++) silent[i] = dial(trainer);
  pcoord_channel_t *simulator = open_simulator(trainer, NULL);
  CHECK_OK(send_text(simulator, "real"));
  expect_text(trainer, "real");
  for (int i = 0; i < 100; i++) close(silent[i]);
  close(browser);
  close_pair((pair_t){trainer, simulator});
}

TEST(a_channel_keeps_the_latest_32_handshakes) {
  pcoord_channel_t *trainer = listen_on_loopback();
  int silent[33];
  for (int i = 0; i < 33; i++) silent[i] = dial(trainer);
  CHECK_EQ(read(silent[0], &(char){0}, 1), 0);
  CHECK_EQ(say_hello(silent[1], 1), WELCOME);
  pcoord_channel_destroy(trainer);
}

TEST(a_bad_frame_ends_only_that_session) {
  pcoord_channel_t *trainer = listen_on_loopback();
  const unsigned char frames[][9] = {{1, 0, 0, 0, 0, 0, 0, 0, 0x7f}, {77}};
  for (int i = 0; i < 2; i++) {
    int fd = dial(trainer);
    CHECK_EQ(say_hello(fd, 1), WELCOME);
    CHECK_EQ(write(fd, frames[i], 9), 9);
    CHECK_ERROR(receive(trainer, PATIENCE_MS), PCOORD_ERR_PROTOCOL, "broke the protocol");
    close(fd);
  }
  int fd = dial(trainer);
  CHECK_EQ(say_hello(fd, 1), WELCOME);
  CHECK_EQ(write(fd, "\1\5\0\0\0\0\0\0\0ha", 11), 11);
  close(fd);
  CHECK_STATUS(receive(trainer, PATIENCE_MS), PCOORD_ERR_PEER_LOST);
  pcoord_channel_destroy(trainer);
}

TEST(a_corrupt_region_cannot_crash_the_other_side) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = 5000;
  int caught = 0;
  for (unsigned seed = 0; seed < 300; seed++) {
    pair_t pair = open_pair(&options);
    void *message;
    CHECK_OK(pcoord_channel_reserve(pair.simulator, 1, &message));
    unsigned char *mailboxes = (unsigned char *)message - 4096;
    CHECK_OK(pcoord_channel_send(pair.simulator, message, 1, 0));
    srand(seed);
    for (int left = 1 << seed % 12; left > 0; left--)
      mailboxes[seed % 2 ? rand() % 4096 : 256 + rand() % 24] = (unsigned char)rand();

    const void *data;
    size_t len;
    pcoord_status_t status = pcoord_channel_recv(pair.trainer, 0, &data, &len);
    caught += status == PCOORD_ERR_PROTOCOL;
    if (status == PCOORD_OK) {
      CHECK(len <= options.max_message);
      status = pcoord_channel_send(pair.trainer, data, len, 0);
    }
    CHECK(status != PCOORD_ERR_INTERNAL);
    close_pair(pair);
  }
  CHECK(caught > 50);
}

TEST(a_file_size_limit_is_an_error_on_both_sides) {
  CHECK_EQ(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20}), 0);
  pcoord_channel_t *trainer = open_trainer(NULL), *simulator;
  CHECK_ERROR(
      pcoord_channel_connect(pcoord_channel_address(trainer), NULL, PATIENCE_MS, &simulator),
      PCOORD_ERR_LIMIT, "ulimit -f");
  CHECK_ERROR(receive(trainer, 0), PCOORD_ERR_UNREACHABLE, "ulimit -f");
  pcoord_channel_destroy(trainer);
}

TEST(another_user_is_refused) {
  if (geteuid() != 0) exit(77);  // Skipped: only root can become another user.
  pcoord_channel_t *trainer = open_trainer(NULL), *simulator;
  pid_t child = fork();
  if (child == 0) {
    if (setuid(65534) != 0) _exit(77);
    CHECK_ERROR(
        pcoord_channel_connect(pcoord_channel_address(trainer), NULL, PATIENCE_MS, &simulator),
        PCOORD_ERR_REFUSED, "one user's processes");
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
  if (status != 0) exit(WEXITSTATUS(status));
  for (int64_t end = monotonic_ms() + PATIENCE_MS; receive(trainer, 5) != PCOORD_ERR_REFUSED;)
    CHECK(monotonic_ms() < end);
  CHECK_CONTAINS(pcoord_last_error(), "65534");
  pcoord_channel_destroy(trainer);
}

TEST(a_message_that_does_not_fit_in_memory_is_an_error) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = (size_t)16 << 30;
  pcoord_channel_t *trainer;
  CHECK_OK(pcoord_channel_listen("127.0.0.1:0", &options, &trainer));
  int fd = dial(trainer);
  CHECK_EQ(say_hello(fd, 1), WELCOME);
  CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){(rlim_t)4 << 30, (rlim_t)4 << 30}), 0);
  CHECK_EQ(write(fd, "\1\0\0\0\0\2\0\0\0", 9), 9);
  CHECK_ERROR(receive(trainer, PATIENCE_MS), PCOORD_ERR_SYSTEM, "bytes: Out of memory");
  close(fd);
  pcoord_channel_destroy(trainer);
}
