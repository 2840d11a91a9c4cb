// unity:// as a channel of serialized messages.
#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "client.h"

static pcoord_channel_t *listen_for_unity(size_t max_message) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = max_message;
  pcoord_channel_t *channel;
  CHECK_OK(pcoord_channel_listen("unity://:0", &options, &channel));
  CHECK_CONTAINS(pcoord_channel_address(channel), "unity://127.0.0.1:");
  return channel;
}

static pcoord_status_t receive(pcoord_channel_t *channel, int64_t timeout_ms) {
  const void *data;
  size_t len;
  return pcoord_channel_recv(channel, timeout_ms, &data, &len);
}

static void expect_call(pcoord_channel_t *channel, const char *hex) {
  unsigned char expected[256];
  const void *data;
  size_t len;
  CHECK_OK(pcoord_channel_recv(channel, PATIENCE_MS, &data, &len));
  CHECK(len == from_hex(hex, expected) && memcmp(data, expected, len) == 0);
}

static void round_trip(pcoord_channel_t *channel, client_t *unity, const char *call,
                       const char *reply) {
  unsigned char bytes[256];
  client_call(unity, call);
  expect_call(channel, call);
  CHECK_OK(pcoord_channel_send(channel, bytes, from_hex(reply, bytes), PATIENCE_MS));
  CHECK(strcmp(client_reply(unity), reply) == 0);
}

TEST(messages_pass_whole_and_shutdown_answers_400) {
  pcoord_channel_t *channel = listen_for_unity(0);
  CHECK_STATUS(receive(channel, 0), PCOORD_ERR_UNREACHABLE);
  client_t unity = client_connect(pcoord_channel_address(channel));
  round_trip(channel, &unity, HELLO, HELLO_REPLY);
  CHECK_STATUS(receive(channel, 10), PCOORD_ERR_TIMEOUT);
  CHECK_STATUS(pcoord_channel_send(channel, "", 0, 0), PCOORD_ERR_INVALID);
  client_call(&unity, EMPTY);
  expect_call(channel, EMPTY);
  pcoord_channel_destroy(channel);
  CHECK(strcmp(client_reply(&unity), GOODBYE) == 0);
  client_close(&unity);
}

TEST(a_call_after_shutdown_gets_400_and_the_port_is_free) {
  pcoord_channel_t *channel = listen_for_unity(0), *next;
  client_t unity = client_connect(pcoord_channel_address(channel));
  round_trip(channel, &unity, HELLO, HELLO_REPLY);
  CHECK_OK(pcoord_channel_shutdown(channel));
  CHECK_OK(pcoord_channel_listen(pcoord_channel_address(channel), NULL, &next));
  client_call(&unity, EMPTY);
  CHECK(strcmp(client_reply(&unity), GOODBYE) == 0);
  client_close(&unity);
  pcoord_channel_destroy(channel);
  pcoord_channel_destroy(next);
}

TEST(any_status_but_200_is_a_goodbye_and_a_hang_up_is_not) {
  pcoord_channel_t *channel = listen_for_unity(0);
  const char *const farewells[] = {GOODBYE, "0a0308f403", "", NULL};
  for (int i = 0; i < 4; i++) {
    client_t unity = client_connect(pcoord_channel_address(channel));
    round_trip(channel, &unity, HELLO, HELLO_REPLY);
    if (farewells[i]) {
      client_call(&unity, farewells[i]);
      CHECK(strcmp(client_reply(&unity), GOODBYE) == 0);
    }
    client_close(&unity);
    CHECK_STATUS(receive(channel, PATIENCE_MS), farewells[i] ? PCOORD_DONE : PCOORD_ERR_PEER_LOST);
  }
  pcoord_channel_destroy(channel);
}

TEST(a_goodbye_is_answered_though_the_trainer_exits_at_once) {
  for (int run = 0; run < 20; run++) {
    int ends[2];
    char address[64] = "";
    CHECK_EQ(pipe(ends), 0);
    pid_t trainer = fork();
    if (trainer == 0) {
      pcoord_channel_t *channel = listen_for_unity(0);
      dprintf(ends[1], "%s", pcoord_channel_address(channel));
      CHECK_STATUS(receive(channel, PATIENCE_MS), PCOORD_DONE);
      pcoord_channel_destroy(channel);
      _exit(0);
    }
    CHECK(read(ends[0], address, sizeof address - 1) > 0);
    client_t unity = client_connect(address);
    client_call(&unity, GOODBYE);
    CHECK(strcmp(client_reply(&unity), GOODBYE) == 0);
    client_close(&unity);
    int status;
    CHECK(waitpid(trainer, &status, 0) == trainer && status == 0);
    CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
  }
}

TEST(a_second_unity_is_turned_away) {
  pcoord_channel_t *channel = listen_for_unity(0);
  client_t first = client_connect(pcoord_channel_address(channel));
  client_t second = client_connect(pcoord_channel_address(channel));
  round_trip(channel, &first, HELLO, HELLO_REPLY);
  client_call(&second, HELLO);
  CHECK(strcmp(client_reply(&second), "") == 0);
  round_trip(channel, &first, EMPTY, RESET_REPLY);
  client_close(&first);
  client_close(&second);
  pcoord_channel_destroy(channel);
}

TEST(oversize_and_malformed_calls_fail_on_both_sides) {
  pcoord_channel_t *channel = listen_for_unity(20);
  client_t unity = client_connect(pcoord_channel_address(channel));
  client_call(&unity, HELLO);
  CHECK(strcmp(client_reply(&unity), "") == 0);
  CHECK_ERROR(receive(channel, PATIENCE_MS), PCOORD_ERR_LIMIT, "30 bytes; the limit is 20");
  client_call(&unity, "0aff");
  CHECK(strcmp(client_reply(&unity), "") == 0);
  CHECK_ERROR(receive(channel, PATIENCE_MS), PCOORD_ERR_PROTOCOL, "UnityMessageProto");
  client_close(&unity);
  pcoord_channel_destroy(channel);
}

static int thread_count(void) {
  DIR *tasks = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
  closedir(tasks);
  return count;
}

TEST(a_listener_takes_3_descriptors_and_so_does_the_thread) {
  int before = open_descriptor_count();
  for (int count = 1; count <= 2; count++) {
    listen_for_unity(0);
    CHECK_EQ(open_descriptor_count() - before, 3 + 3 * count);
  }
}

TEST(one_thread_serves_all_simulators) {
  enum { COUNT = 16 };
  int before = thread_count();
  pcoord_channel_t *channels[COUNT];
  client_t clients[COUNT];
  for (int i = 0; i < COUNT; i++) {
    channels[i] = listen_for_unity(0);
    clients[i] = client_connect(pcoord_channel_address(channels[i]));
    client_call(&clients[i], HELLO);
  }
  size_t ready[COUNT], ready_count;
  CHECK_OK(pcoord_channel_wait_many(channels, COUNT, COUNT, PATIENCE_MS, ready, &ready_count));
  CHECK_EQ(thread_count(), before + 1);
  for (int i = 0; i < COUNT; i++) {
    expect_call(channels[i], HELLO);
    client_close(&clients[i]);
    pcoord_channel_destroy(channels[i]);
  }
}
