// Messages, turns and limits.
#include <pthread.h>
#include <signal.h>

#include "support.h"

enum { MIB = 1 << 20 };

static unsigned char *patterned(size_t len) {
  unsigned char *bytes = malloc(len);
  CHECK(bytes);
  for (size_t i = 0; i < len; i += 61) bytes[i] = (unsigned char)(i / 61);
  return bytes;
}

TEST(messages_of_every_size_make_the_round_trip) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
  expect_text(trainer, "hello");
  unsigned char *bytes = patterned(64 * MIB + 16);
  const size_t sizes[] = {0, 1, 64, 4095, 4096, 4097, 32768, 32769, MIB, 64 * MIB, 3, 0};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    const void *reply;
    size_t len;
    CHECK_OK(pcoord_channel_exchange(trainer, bytes + i, sizes[i], PATIENCE_MS, &reply, &len));
    CHECK_EQ(len, sizes[i]);
    CHECK(memcmp(reply, bytes + i, len) == 0);
    CHECK_EQ((uintptr_t)reply % 64, 0);
  }
  CHECK_ERROR(pcoord_channel_send(trainer, bytes, 64 * MIB + 1, 0), PCOORD_ERR_LIMIT,
              "67108865 bytes; the limit is 67108864");
  CHECK_STATUS(pcoord_process_join(simulator, PATIENCE_MS, NULL), PCOORD_ERR_FAILED);
  CHECK_CONTAINS(pcoord_last_error(), "67108865 bytes; the limit is 67108864");
  pcoord_process_destroy(simulator);
  pcoord_channel_destroy(trainer);
  free(bytes);
}

static void *send_1_gib(void *channel) {
  char *bytes = calloc(1024, MIB);
  bytes[1024 * MIB - 1] = 'z';
  CHECK_OK(pcoord_channel_send(channel, bytes, 1024 * MIB, PATIENCE_MS));
  return NULL;
}

TEST(a_message_has_1_gib_under_a_limit_of_16) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  pcoord_channel_t *refused;
  options.max_message = ((size_t)16 << 30) + 1;
  CHECK_ERROR(pcoord_channel_listen("shm://", &options, &refused), PCOORD_ERR_LIMIT, "max_message");
  options.max_message--;
  pair_t pair = open_pair(&options);
  pthread_t thread;
  pthread_create(&thread, NULL, send_1_gib, pair.simulator);
  const void *data;
  size_t len;
  CHECK_OK(pcoord_channel_recv(pair.trainer, PATIENCE_MS, &data, &len));
  CHECK(len == 1024 * MIB && ((const char *)data)[len - 1] == 'z');
  pthread_join(thread, NULL);
  close_pair(pair);
}

TEST(no_wake_up_is_lost) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
  expect_text(trainer, "hello");
  int64_t end = monotonic_ms() + 500;
  for (uint64_t step = 0; step < 200 || monotonic_ms() < end; step++) {
    // Answers land before, at and after the moment when the peer stops spinning.
    for (volatile uint64_t work = step * 7919 % 60000; work > 0;) work = work - 1;
    const void *reply;
    size_t len;
    CHECK_OK(pcoord_channel_exchange(trainer, &step, sizeof step, PATIENCE_MS, &reply, &len));
    CHECK(len == sizeof step && memcmp(reply, &step, len) == 0);
  }
  pcoord_channel_destroy(trainer);
  CHECK_OK(pcoord_process_join(simulator, PATIENCE_MS, NULL));
  pcoord_process_destroy(simulator);
}

TEST(a_call_out_of_turn_is_invalid_and_harmless) {
  pair_t pair = open_pair(NULL);
  void *place;
  CHECK_ERROR(send_text(pair.trainer, "early"), PCOORD_ERR_INVALID, "simulator's turn");
  CHECK_ERROR(receive(pair.simulator, PCOORD_FOREVER), PCOORD_ERR_INVALID, "this side's turn");
  CHECK_OK(send_text(pair.simulator, "one"));
  CHECK_ERROR(send_text(pair.simulator, "twice"), PCOORD_ERR_INVALID, "trainer's turn");
  CHECK_ERROR(pcoord_channel_reserve(pair.simulator, 1, &place), PCOORD_ERR_INVALID, "turn");
  CHECK_ERROR(send_text(pair.trainer, "unread"), PCOORD_ERR_INVALID, "receive its message first");
  expect_text(pair.trainer, "one");
  CHECK_STATUS(receive(pair.trainer, PCOORD_FOREVER), PCOORD_ERR_INVALID);
  CHECK_OK(send_text(pair.trainer, "two"));
  expect_text(pair.simulator, "two");
  close_pair(pair);
}

TEST(a_message_is_written_in_place) {
  pair_t pair = open_pair(NULL);
  CHECK_OK(send_text(pair.simulator, "observation"));
  const void *seen;
  size_t len;
  CHECK_OK(pcoord_channel_recv(pair.trainer, PATIENCE_MS, &seen, &len));
  void *place;
  CHECK_OK(pcoord_channel_reserve(pair.trainer, 100000, &place));
  CHECK_EQ((uintptr_t)place % 64, 0);
  memset(place, 'a', 100000);
  CHECK(memcmp(seen, "observation", len) == 0);
  CHECK_OK(pcoord_channel_send(pair.trainer, place, 3, PATIENCE_MS));
  CHECK_OK(pcoord_channel_recv(pair.simulator, PATIENCE_MS, &seen, &len));
  CHECK(len == 3 && memcmp(seen, "aaa", 3) == 0);
  if (!over_tcp()) {
    *(char *)place = 'b';
    CHECK(*(const volatile char *)seen == 'b');
  }
  close_pair(pair);
}

TEST(a_message_over_the_limit_fails_on_both_sides) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = 10;
  pair_t pair = {open_trainer(&options), NULL};
  pair.simulator = open_simulator(pair.trainer, NULL);
  CHECK_ERROR(send_text(pair.simulator, "eleven byte"), PCOORD_ERR_LIMIT,
              "11 bytes; the limit is 10");
  CHECK_ERROR(receive(pair.trainer, PATIENCE_MS), PCOORD_ERR_LIMIT, "11 bytes; the limit is 10");
  CHECK_OK(send_text(pair.simulator, "ten bytes!"));
  expect_text(pair.trainer, "ten bytes!");

  void *place;
  CHECK_ERROR(pcoord_channel_reserve(pair.trainer, 12, &place), PCOORD_ERR_LIMIT, "12 bytes");
  CHECK_STATUS(send_text(pair.trainer, "far too long again"), PCOORD_ERR_LIMIT);
  CHECK_OK(send_text(pair.trainer, "short"));
  CHECK_ERROR(receive(pair.simulator, PATIENCE_MS), PCOORD_ERR_LIMIT, "12 bytes; the limit is 10");
  expect_text(pair.simulator, "short");
  close_pair(pair);
}

TEST(the_smaller_limit_holds) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = 2;
  pair_t pair = {open_trainer(NULL), NULL};
  pair.simulator = open_simulator(pair.trainer, &options);
  CHECK_OK(send_text(pair.simulator, "ab"));
  expect_text(pair.trainer, "ab");
  CHECK_ERROR(send_text(pair.trainer, "abc"), PCOORD_ERR_LIMIT, "the limit is 2");
  close_pair(pair);
}

TEST(memory_is_used_only_as_needed) {
  close_pair(open_pair(NULL));
  long before = resident_kib();
  pair_t pairs[16];
  for (int i = 0; i < 16; i++) {
    pairs[i] = open_pair(NULL);
    CHECK_OK(send_text(pairs[i].simulator, "small"));
    expect_text(pairs[i].trainer, "small");
  }
  CHECK(resident_kib() - before < 16 * 1024);
  for (int i = 0; i < 16; i++) close_pair(pairs[i]);
}

TEST(a_frozen_peer_cannot_hold_a_large_send) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
  expect_text(trainer, "hello");
  CHECK_EQ(kill(pcoord_process_pid(simulator), SIGSTOP), 0);
  unsigned char *bytes = patterned(48 * MIB);
  CHECK_STATUS(pcoord_channel_send(trainer, bytes, 48 * MIB, 50),
               over_tcp() ? PCOORD_ERR_TIMEOUT : PCOORD_OK);
  CHECK_ERROR(receive(trainer, 20), PCOORD_ERR_TIMEOUT, "slow, paused or stuck");

  CHECK_EQ(kill(pcoord_process_pid(simulator), SIGCONT), 0);
  const void *reply;
  size_t len;
  CHECK_OK(pcoord_channel_recv(trainer, PATIENCE_MS, &reply, &len));
  CHECK(len == 48 * MIB && memcmp(reply, bytes, len) == 0);
  pcoord_channel_destroy(trainer);
  pcoord_process_destroy(simulator);
  free(bytes);
}

TEST(a_channel_takes_2_or_3_descriptors_and_listeners_share_4) {
  int before = open_descriptor_count();
  pair_t pair = open_pair(NULL);
  CHECK_OK(send_text(pair.simulator, "here"));
  expect_text(pair.trainer, "here");
  // This waits for the thread that accepts to finish its turn.
  pcoord_channel_t *lonely = open_trainer(NULL);
  CHECK_EQ(open_descriptor_count() - before, 2 + 3 + 2 + 4);
  pcoord_channel_destroy(lonely);
  close_pair(pair);
}

TEST(nothing_is_left_open) {
  int before = open_descriptor_count();
  pair_t pair = open_pair(NULL);
  CHECK_OK(send_text(pair.simulator, "unread"));
  char address[128];
  snprintf(address, sizeof address, "%s", pcoord_channel_address(pair.trainer));
  close_pair(pair);
  CHECK_EQ(open_descriptor_count(), before);
  CHECK_OK(pcoord_channel_listen(address, NULL, &pair.trainer));
  pcoord_channel_destroy(pair.trainer);
}
