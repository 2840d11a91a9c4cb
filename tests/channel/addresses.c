// Addresses and arguments.
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

TEST(a_taken_port_names_the_base_and_the_worker_id) {
  pcoord_channel_t *first, *second, *simulator;
  CHECK_OK(pcoord_channel_listen("127.0.0.1:0", NULL, &first));
  int base = atoi(strchr(pcoord_channel_address(first), ':') + 1) - 3;
  char address[64], expected[64];
  snprintf(address, sizeof address, "127.0.0.1:%d", base);
  snprintf(expected, sizeof expected, "base port %d + worker id 3", base);
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.worker_id = 3;
  CHECK_ERROR(pcoord_channel_listen(address, &options, &second), PCOORD_ERR_ADDRESS_IN_USE,
              expected);
  CHECK(second == NULL);
  CHECK_OK(pcoord_channel_connect(address, &options, PATIENCE_MS, &simulator));
  CHECK(strcmp(pcoord_channel_address(simulator), pcoord_channel_address(first)) == 0);
  close_pair((pair_t){first, simulator});
}

TEST(a_taken_name_is_in_use) {
  pcoord_channel_t *first = open_trainer(NULL), *second;
  const char *address = pcoord_channel_address(first);
  CHECK_ERROR(pcoord_channel_listen(address, NULL, &second), PCOORD_ERR_ADDRESS_IN_USE, address);
  pcoord_channel_destroy(first);
}

TEST(a_name_has_64_bytes) {
  char address[128];
  pcoord_channel_t *trainer;
  snprintf(address, sizeof address, "shm://%065d", getpid());
  CHECK_ERROR(pcoord_channel_listen(address, NULL, &trainer), PCOORD_ERR_INVALID, "up to 64");
  snprintf(address, sizeof address, "shm://%064d", getpid());
  CHECK_OK(pcoord_channel_listen(address, NULL, &trainer));
  close_pair((pair_t){trainer, open_simulator(trainer, NULL)});
}

TEST(bad_arguments_are_named) {
  pcoord_channel_t *channel;
  CHECK_ERROR(pcoord_channel_listen(NULL, NULL, &channel), PCOORD_ERR_INVALID, "address");
  CHECK_ERROR(pcoord_channel_listen("ipc://x", NULL, &channel), PCOORD_ERR_INVALID, "shm://NAME");
  CHECK_ERROR(pcoord_channel_listen("shm://", NULL, NULL), PCOORD_ERR_INVALID, "out");
  CHECK_ERROR(pcoord_channel_connect("shm://", NULL, 0, &channel), PCOORD_ERR_INVALID, "address");
  CHECK_ERROR(pcoord_channel_connect("unity://", NULL, 0, &channel), PCOORD_ERR_INVALID,
              "listening");
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = SIZE_MAX;
  CHECK_ERROR(pcoord_channel_listen("shm://", &options, &channel), PCOORD_ERR_LIMIT, "max_message");
  options = (pcoord_channel_options_t){.size = sizeof options, .flags = 1};
  CHECK_ERROR(pcoord_channel_listen("shm://", &options, &channel), PCOORD_ERR_INVALID, "flags");
  options = (pcoord_channel_options_t){.size = sizeof options, .token = "secret"};
  CHECK_ERROR(pcoord_channel_listen("unity://0", &options, &channel), PCOORD_ERR_UNSUPPORTED,
              "token");

  channel = open_trainer(NULL);
  size_t len = 1;
  CHECK_ERROR(pcoord_channel_send(channel, NULL, 1, 0), PCOORD_ERR_INVALID, "data");
  CHECK_ERROR(pcoord_channel_recv(channel, 0, NULL, &len), PCOORD_ERR_INVALID, "data");
  CHECK_EQ(len, 0);
  CHECK_ERROR(receive(channel, -2), PCOORD_ERR_INVALID, "timeout_ms");
  CHECK_ERROR(receive(NULL, 0), PCOORD_ERR_INVALID, "channel");
  CHECK_ERROR(pcoord_channel_watch(channel, NULL), PCOORD_ERR_INVALID, "simulator");
  CHECK(pcoord_channel_address(NULL) == NULL);
  pcoord_channel_destroy(channel);
  pcoord_channel_destroy(NULL);
}

TEST(a_forked_child_can_be_the_simulator) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pid_t child = fork();
  if (child == 0) {
    pcoord_channel_t *simulator = open_simulator(trainer, NULL);
    CHECK_OK(send_text(simulator, "forked"));
    CHECK_STATUS(receive(simulator, PATIENCE_MS), PCOORD_DONE);
    CHECK_ERROR(receive(trainer, PATIENCE_MS), PCOORD_ERR_INVALID, "forked");
    for (int turn = 0; turn < 2; turn++) {
      pcoord_channel_destroy(trainer);
      CHECK_ERROR(pcoord_channel_shutdown(trainer), PCOORD_ERR_INVALID, "forked");
    }
    pcoord_channel_destroy(trainer);
    _exit(0);
  }
  expect_text(trainer, "forked");
  pcoord_channel_destroy(trainer);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}
