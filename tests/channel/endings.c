// Never connected, refused, too slow, died, said goodbye; and replacements.
#include <signal.h>

#include "support.h"

static pcoord_channel_options_t with_token(const char *token) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.token = token;
  return options;
}

static pcoord_status_t try_token(pcoord_channel_t *trainer, const char *token) {
  pcoord_channel_options_t options = with_token(token);
  pcoord_channel_t *simulator;
  pcoord_status_t status =
      pcoord_channel_connect(pcoord_channel_address(trainer), &options, PATIENCE_MS, &simulator);
  CHECK(simulator == NULL);
  return status;
}

TEST(never_connected_is_unreachable) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  CHECK_ERROR(receive(trainer, 0), PCOORD_ERR_UNREACHABLE, "no simulator connected");
  CHECK_ERROR(receive(trainer, 20), PCOORD_ERR_UNREACHABLE, pcoord_channel_address(trainer));
  CHECK_OK(pcoord_channel_shutdown(trainer));
  pcoord_channel_t *simulator;
  CHECK_ERROR(pcoord_channel_connect(pcoord_channel_address(trainer), NULL, 20, &simulator),
              PCOORD_ERR_UNREACHABLE, "that the trainer is running");
  pcoord_channel_destroy(trainer);
}

TEST(another_runs_token_is_refused_and_the_session_carries_on) {
  pcoord_channel_options_t options = with_token("ours");
  pcoord_channel_t *trainer = open_trainer(&options);
  CHECK_ERROR(try_token(trainer, "theirs"), PCOORD_ERR_REFUSED, "wrong token");
  CHECK_ERROR(receive(trainer, 0), PCOORD_ERR_REFUSED, "was refused: wrong token");

  pair_t pair = {trainer, open_simulator(trainer, &options)};
  CHECK_OK(send_text(pair.simulator, "one"));
  CHECK_ERROR(try_token(trainer, "theirs"), PCOORD_ERR_REFUSED, "wrong token");
  CHECK_ERROR(try_token(trainer, NULL), PCOORD_ERR_REFUSED, "needs a token");
  CHECK_ERROR(try_token(trainer, "ours"), PCOORD_ERR_REFUSED, "has a simulator already");
  expect_text(trainer, "one");
  CHECK_OK(send_text(trainer, "two"));
  expect_text(pair.simulator, "two");
  close_pair(pair);
}

TEST(a_token_does_not_open_a_channel_that_has_none) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  CHECK_ERROR(try_token(trainer, "theirs"), PCOORD_ERR_REFUSED, "has none");
  CHECK_STATUS(receive(trainer, 0), PCOORD_ERR_REFUSED);
  pcoord_channel_destroy(trainer);
}

TEST(too_slow_is_a_timeout_and_the_turn_stays) {
  pair_t pair = open_pair(NULL);
  CHECK_ERROR(receive(pair.trainer, 20), PCOORD_ERR_TIMEOUT, "is connected, but sent nothing");
  CHECK_STATUS(send_text(pair.trainer, "impatient"), PCOORD_ERR_INVALID);
  CHECK_OK(send_text(pair.simulator, "late"));
  expect_text(pair.trainer, "late");
  close_pair(pair);
}

TEST(a_goodbye_follows_the_last_message) {
  pair_t pair = open_pair(NULL);
  CHECK_OK(send_text(pair.simulator, "last words"));
  pcoord_channel_destroy(pair.simulator);
  const void *data;
  size_t len;
  CHECK_OK(pcoord_channel_recv(pair.trainer, PATIENCE_MS, &data, &len));
  CHECK_STATUS(receive(pair.trainer, PATIENCE_MS), PCOORD_DONE);
  CHECK_ERROR(receive(pair.trainer, 0), PCOORD_ERR_UNREACHABLE, "said goodbye, and none replaced");
  CHECK_OK(pcoord_channel_shutdown(pair.trainer));
  CHECK(len == 10 && memcmp(data, "last words", len) == 0);
  pcoord_channel_destroy(pair.trainer);
}

TEST(a_simulator_hears_the_trainers_goodbye_for_good) {
  pair_t pair = open_pair(NULL);
  CHECK_OK(send_text(pair.simulator, "unread"));
  CHECK_OK(pcoord_channel_shutdown(pair.trainer));
  CHECK_OK(pcoord_channel_shutdown(pair.trainer));
  CHECK_STATUS(receive(pair.trainer, 0), PCOORD_ERR_CLOSED);
  CHECK_STATUS(send_text(pair.trainer, "late"), PCOORD_ERR_CLOSED);
  CHECK_STATUS(receive(pair.simulator, PATIENCE_MS), PCOORD_DONE);
  CHECK_STATUS(receive(pair.simulator, PCOORD_FOREVER), PCOORD_DONE);
  CHECK_STATUS(send_text(pair.simulator, "late"), PCOORD_DONE);
  close_pair(pair);
}

TEST(an_unwatched_death_is_peer_lost) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
  expect_text(trainer, "hello");
  CHECK_OK(send_text(trainer, "exit"));
  CHECK_ERROR(receive(trainer, PCOORD_FOREVER), PCOORD_ERR_PEER_LOST, "gone with no goodbye");
  CHECK_STATUS(send_text(trainer, "anyone?"), PCOORD_ERR_PEER_LOST);
  pcoord_process_destroy(simulator);
  pcoord_channel_destroy(trainer);
}

static int train_and_vanish(pcoord_task_t *task) {
  pcoord_channel_t *trainer;
  CHECK_OK(pcoord_channel_listen(task->input, NULL, &trainer));
  expect_text(trainer, "hello");
  return raise(SIGKILL);
}

static const pcoord_worker_t vanishing_trainer = {
    .size = sizeof vanishing_trainer, .name = "trainer", .run = train_and_vanish};

BEFORE_MAIN(register_trainer) { CHECK_OK(pcoord_register(&vanishing_trainer)); }

TEST(a_simulator_may_start_first_and_notices_a_dead_trainer) {
  pcoord_channel_t *finder = open_trainer(NULL);
  CHECK_OK(pcoord_channel_shutdown(finder));
  pcoord_spawn_options_t options = PCOORD_OPTIONS(pcoord_spawn_options_t);
  options.worker = &vanishing_trainer;
  options.input = pcoord_channel_address(finder);
  options.input_len = strlen(options.input) + 1;
  pcoord_process_t *trainer;
  CHECK_OK(pcoord_process_spawn(&options, &trainer));
  pcoord_channel_t *simulator = open_simulator(finder, NULL);
  CHECK_OK(send_text(simulator, "hello"));
  CHECK_ERROR(receive(simulator, PCOORD_FOREVER), PCOORD_ERR_PEER_LOST, "the trainer");
  CHECK_STATUS(receive(simulator, PCOORD_FOREVER), PCOORD_ERR_PEER_LOST);
  close_pair((pair_t){finder, simulator});
  pcoord_process_destroy(trainer);
}

TEST(a_watched_death_comes_with_its_exit_details) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  const char *const cases[][2] = {{"fail", "the physics exploded"}, {"exit", "code 0"}};
  for (int i = 0; i < 2; i++) {
    pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
    CHECK_OK(pcoord_channel_watch(trainer, simulator));
    expect_text(trainer, "hello");
    CHECK_OK(send_text(trainer, cases[i][0]));
    CHECK_ERROR(receive(trainer, PCOORD_FOREVER), PCOORD_ERR_PEER_LOST, cases[i][1]);
    pcoord_process_destroy(simulator);
  }
  pcoord_channel_destroy(trainer);
}

TEST(a_watched_simulator_that_never_connects_ends_the_wait) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *simulator = spawn_simulator(trainer, "fail early");
  CHECK_OK(pcoord_channel_watch(trainer, simulator));
  CHECK_ERROR(receive(trainer, PCOORD_FOREVER), PCOORD_ERR_PEER_LOST, "before it connected");
  CHECK_CONTAINS(pcoord_last_error(), "no scene file");
  pcoord_process_destroy(simulator);
  pcoord_channel_destroy(trainer);
}

TEST(a_watched_simulator_that_was_refused_says_so) {
  pcoord_channel_options_t options = with_token("ours");
  pcoord_channel_t *trainer = open_trainer(&options);
  pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
  CHECK_OK(pcoord_channel_watch(trainer, simulator));
  CHECK_ERROR(receive(trainer, PCOORD_FOREVER), PCOORD_ERR_PEER_LOST, "needs a token");
  pcoord_process_destroy(simulator);
  pcoord_channel_destroy(trainer);
}

TEST(a_watched_goodbye_is_not_a_death) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *simulator = spawn_simulator(trainer, "hello");
  CHECK_OK(pcoord_channel_watch(trainer, simulator));
  expect_text(trainer, "hello");
  CHECK_OK(send_text(trainer, "goodbye"));
  CHECK_OK(pcoord_process_join(simulator, PATIENCE_MS, NULL));
  pcoord_process_destroy(simulator);
  CHECK_STATUS(receive(trainer, PATIENCE_MS), PCOORD_DONE);
  CHECK_STATUS(receive(trainer, 0), PCOORD_ERR_UNREACHABLE);
  pcoord_channel_destroy(trainer);
}

TEST(a_replacement_sees_no_old_message) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *first = spawn_simulator(trainer, "first");
  CHECK_OK(pcoord_channel_watch(trainer, first));
  expect_text(trainer, "first");
  CHECK_OK(send_text(trainer, "hang"));
  kill_and_join(first);

  pcoord_channel_t *second = open_simulator(trainer, NULL);
  CHECK_OK(send_text(second, "second"));
  CHECK_ERROR(receive(trainer, PATIENCE_MS), PCOORD_ERR_PEER_LOST, "SIGKILL");
  CHECK_STATUS(send_text(trainer, "for the first"), PCOORD_ERR_PEER_LOST);
  CHECK_STATUS(receive(second, 20), PCOORD_ERR_TIMEOUT);
  expect_text(trainer, "second");
  CHECK_OK(send_text(trainer, "fresh"));
  expect_text(second, "fresh");
  close_pair((pair_t){trainer, second});
}

TEST(watching_a_replacement_forgets_the_one_that_was_killed) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_process_t *first = spawn_simulator(trainer, "first");
  CHECK_OK(pcoord_channel_watch(trainer, first));
  expect_text(trainer, "first");
  CHECK_OK(send_text(trainer, "too late"));
  kill_and_join(first);
  pcoord_process_t *second = spawn_simulator(trainer, "second");
  CHECK_OK(pcoord_channel_watch(trainer, second));
  expect_text(trainer, "second");
  pcoord_channel_destroy(trainer);
  pcoord_process_destroy(second);
}

TEST(simulators_that_came_and_went_are_heard_in_order) {
  pcoord_channel_t *trainer = open_trainer(NULL);
  pcoord_channel_t *simulator;
  for (int i = 0; i < 16; i++) {
    simulator = open_simulator(trainer, NULL);
    CHECK_OK(send_text(simulator, (char[]){'a' + i, 0}));
    pcoord_channel_destroy(simulator);
  }
  CHECK_ERROR(
      pcoord_channel_connect(pcoord_channel_address(trainer), NULL, PATIENCE_MS, &simulator),
      PCOORD_ERR_REFUSED, "yet to hear 16");
  for (int i = 0; i < 16; i++) {
    expect_text(trainer, (char[]){'a' + i, 0});
    CHECK_STATUS(receive(trainer, PATIENCE_MS), PCOORD_DONE);
  }
  pcoord_channel_destroy(trainer);
}

TEST(a_goodbye_leaves_the_replacement_watched) {
  pair_t pair = open_pair(NULL);
  CHECK_STATUS(receive(pair.trainer, 0), PCOORD_ERR_TIMEOUT);
  pcoord_channel_destroy(pair.simulator);
  pcoord_process_t *replacement = spawn_simulator(pair.trainer, "fail early");
  CHECK_OK(pcoord_channel_watch(pair.trainer, replacement));
  CHECK_STATUS(receive(pair.trainer, PATIENCE_MS), PCOORD_DONE);
  CHECK_ERROR(receive(pair.trainer, PATIENCE_MS), PCOORD_ERR_PEER_LOST, "no scene file");
  pcoord_process_destroy(replacement);
  pcoord_channel_destroy(pair.trainer);
}
