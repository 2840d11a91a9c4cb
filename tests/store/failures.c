// Ranks and servers that die, freeze or leave.
#include <sys/wait.h>

#include <sys/resource.h>

#include "rig.h"

// A frozen server holds a call for 250 ms past its deadline; this leaves room for a busy machine.
enum { PROMPT_MS = 5000 };

TEST(a_killed_rank_fails_every_wait_by_rank_host_and_pid) {
  start_server_process("", "");
  pid_t victim = start_idle_rank(2, 3);
  pcoord_store_t *store = join(0, 3), *outsider = join(0, 0);
  blocked_t *getting = block_in(store, get_forever), *meeting = block_in(store, barrier_forever);
  blocked_t *unconcerned = block_in(outsider, get_forever);
  kill_and_reap(victim);

  char host[128], who[256];
  CHECK(gethostname(host, sizeof host) == 0);
  snprintf(who, sizeof who, "rank 2 (host %s, pid %d) was lost", host, victim);
  check_ends_with(getting, PCOORD_ERR_PEER_LOST, who);
  check_ends_with(meeting, PCOORD_ERR_PEER_LOST, who);
  CHECK_ERROR(barrier_forever(join(1, 3)), PCOORD_ERR_PEER_LOST, who);
  set_text(store, "k", "keys still work");
  check_ends_with(unconcerned, PCOORD_OK, "");
  CHECK_OK(get_forever(store));
}

TEST(a_rank_that_leaves_fails_collectives_but_not_waits_for_keys) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 2);
  blocked_t *getting = block_in(store, get_forever), *meeting = block_in(store, barrier_forever);
  pcoord_store_destroy(join(1, 2));
  check_ends_with(meeting, PCOORD_ERR_PEER_LOST, "has left");
  set_text(store, "k", "");
  check_ends_with(getting, PCOORD_OK, "");
}

TEST(a_lost_rank_may_return_where_ranks_restart) {
  start_server_process("", "--restart-ranks");
  pid_t victim = start_idle_rank(1, 2);
  pcoord_store_t *store = join(0, 2);
  blocked_t *getting = block_in(store, get_forever);
  kill_and_reap(victim);
  CHECK_ERROR(barrier_forever(store), PCOORD_ERR_PEER_LOST, "rank 1");
  pcoord_store_t *again = join(1, 2);
  set_text(again, "k", "");
  check_ends_with(getting, PCOORD_OK, "");
  blocked_t *meeting = block_in(store, barrier_forever);
  CHECK_OK(barrier_forever(again));
  check_ends_with(meeting, PCOORD_OK, "");
}

TEST(a_frozen_rank_is_found_by_heartbeat_and_an_idle_one_is_not) {
  start_server_process("", "--heartbeat-timeout 2s");
  start_idle_rank(1, 3);
  pid_t frozen = start_idle_rank(2, 3);
  pcoord_store_t *store = join(0, 3);
  freeze(frozen);
  CHECK_ERROR(get_forever(store), PCOORD_ERR_PEER_LOST, "no heartbeat for 2 s");
  CHECK_CONTAINS(pcoord_last_error(), "rank 2 (");
  pcoord_store_options_t taken = rank_options(1, 3);
  pcoord_store_t *second;
  CHECK_STATUS(pcoord_store_connect(address, &taken, T, &second), PCOORD_ERR_REFUSED);
}

TEST(a_job_that_is_suspended_as_a_whole_loses_neither_a_rank_nor_its_server) {
  pid_t server = start_server_process("", "--heartbeat-timeout 1s"), rank = fork();
  if (rank == 0) {
    pcoord_store_t *own = join(1, 2);
    blocked_t *meeting = block_in(own, barrier_forever);
    raise(SIGSTOP);
    check_ends_with(meeting, PCOORD_OK, "");
    pcoord_store_destroy(own);
    _exit(0);
  }
  int status;
  CHECK(waitpid(rank, &status, WUNTRACED) == rank && WIFSTOPPED(status));
  freeze(server);
  usleep(2000 * 1000);
  CHECK(kill(server, SIGCONT) == 0);
  // The server looks at its timers before the rank can speak.
  pcoord_store_t *store = join(0, 2);
  CHECK(kill(rank, SIGCONT) == 0);
  CHECK_OK(barrier_forever(store));
  CHECK(waitpid(rank, &status, 0) == rank && status == 0);
}

TEST(a_frozen_server_holds_no_call_past_its_deadline) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *store = join(0, 0), *member = join(0, 2), *leaver = join(0, 0), *late;
  blocked_t *getting = block_in(leaver, get_forever);
  CHECK_OK(pcoord_store_queue_push(store, "q", "item", 4, T));
  freeze(server);

  int64_t start = monotonic_ms();
  const pcoord_buffer_t *value;
  char *big = calloc(1, 32 << 20);
  CHECK_ERROR(pcoord_store_queue_pop(store, "q", 20, &value), PCOORD_ERR_TIMEOUT, "did not answer");
  CHECK_STATUS(pcoord_store_set(store, "big", big, 32 << 20, 20), PCOORD_ERR_TIMEOUT);
  CHECK_STATUS(pcoord_store_get(store, "big", 20, &value), PCOORD_ERR_TIMEOUT);
  CHECK_ERROR(pcoord_store_barrier(member, "b", 20), PCOORD_ERR_TIMEOUT, "may still count");
  CHECK_ERROR(pcoord_store_connect(address, NULL, 20, &late), PCOORD_ERR_TIMEOUT, "frozen");
  CHECK_OK(pcoord_store_shutdown(leaver));
  check_ends_with(getting, PCOORD_ERR_CLOSED, "");
  CHECK(monotonic_ms() - start < 2 * PROMPT_MS);
  free(big);

  // The half-sent set is finished, and the item that the abandoned pop took is put back.
  CHECK(kill(server, SIGCONT) == 0);
  CHECK_OK(pcoord_store_get(store, "big", T, &value));
  CHECK_EQ(value->len, 32 << 20);
  pcoord_buffer_release(value);
  CHECK_OK(pcoord_store_queue_pop(store, "q", T, &value));
  CHECK(strcmp(value->data, "item") == 0);
  pcoord_buffer_release(value);
  set_text(member, "still", "a member");
}

TEST(a_rank_that_gave_up_connecting_to_a_stalled_server_is_not_lost) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *early = join(0, 2), *late;
  blocked_t *meeting = block_in(early, barrier_forever);
  pcoord_store_options_t options = rank_options(1, 2);
  freeze(server);
  CHECK_STATUS(pcoord_store_connect(address, &options, 20, &late), PCOORD_ERR_TIMEOUT);
  CHECK(kill(server, SIGCONT) == 0);
  CHECK_OK(barrier_forever(join(1, 2)));
  check_ends_with(meeting, PCOORD_OK, "");
}

static pcoord_status_t barrier_for_2_s(pcoord_store_t *store) {
  return pcoord_store_barrier(store, "k", 2000);
}

TEST(a_server_that_reads_a_request_late_still_confirms_its_timeout) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *store = join(0, 2), *clock = join(0, 0);
  freeze(server);
  blocked_t *meeting = block_in(store, barrier_for_2_s);
  CHECK_STATUS(pcoord_store_set(clock, "k", "", 0, 400), PCOORD_ERR_TIMEOUT);
  CHECK(kill(server, SIGCONT) == 0);
  check_ends_with(meeting, PCOORD_ERR_TIMEOUT, "rank 1 of 2");
}

TEST(a_wait_with_no_limit_notices_a_silent_server) {
  pid_t server = start_server_process("", "");
  pcoord_store_options_t options = rank_options(0, 0);
  options.heartbeat_timeout_ms = 200;
  pcoord_store_t *store;
  CHECK_OK(pcoord_store_connect(address, &options, T, &store));
  freeze(server);
  CHECK_ERROR(get_forever(store), PCOORD_ERR_PEER_LOST, "silent for 200 ms");
}

TEST(a_killed_server_is_named) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *store = join(0, 2), *idle = join(1, 2);
  blocked_t *reading = block_in(store, get_forever), *sleeping = block_in(store, barrier_forever);
  kill_and_reap(server);
  check_ends_with(reading, PCOORD_ERR_PEER_LOST, address);
  check_ends_with(sleeping, PCOORD_ERR_PEER_LOST, address);
  // SIGPIPE has its default action here, so raising it would end the test.
  for (int i = 0; i < 3; i++)
    CHECK_STATUS(pcoord_store_set(idle, "k", "", 0, T), PCOORD_ERR_PEER_LOST);
}

TEST(a_rank_that_was_busy_still_learns_which_loss_came_first) {
  pid_t server = start_server_process("", "");
  pid_t victim = start_idle_rank(2, 3);
  pcoord_store_t *waiting = join(0, 3), *busy = join(1, 3);
  kill_and_reap(victim);
  CHECK_STATUS(get_forever(waiting), PCOORD_ERR_PEER_LOST);
  set_text(waiting, "the server", "has sent all its news");
  kill_and_reap(server);
  CHECK_ERROR(barrier_forever(busy), PCOORD_ERR_PEER_LOST, "rank 2 (host");
  CHECK_CONTAINS(pcoord_last_error(), "; then the store at");
}

TEST(shutdown_wakes_blocked_calls) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 2);
  blocked_t *reading = block_in(store, get_forever), *sleeping = block_in(store, barrier_forever);
  CHECK_OK(pcoord_store_shutdown(store));
  CHECK_OK(pcoord_store_shutdown(store));
  check_ends_with(reading, PCOORD_ERR_CLOSED, "shut down");
  check_ends_with(sleeping, PCOORD_ERR_CLOSED, "shut down");
  CHECK_STATUS(pcoord_store_set(store, "k", "", 0, T), PCOORD_ERR_CLOSED);
}

static _Atomic uint64_t popped;

static pcoord_status_t pop_until_closed(pcoord_store_t *store) {
  const pcoord_buffer_t *item;
  pcoord_status_t status;
  while ((status = pcoord_store_queue_pop(store, "q", PCOORD_FOREVER, &item)) == PCOORD_OK) {
    popped++;
    pcoord_buffer_release(item);
  }
  return status;
}

static void *push_200(void *store) {
  for (int i = 0; i < 200; i++) CHECK_OK(pcoord_store_queue_push(store, "q", "", 0, T));
  return NULL;
}

TEST(shutdown_beside_blocked_pops_loses_no_item) {
  start_server(NULL);
  pcoord_store_t *producer = join(0, 0);
  for (int round = 0; round < 10; round++) {
    pcoord_store_t *consumer = join(0, 0);
    blocked_t *poppers[4];
    for (int i = 0; i < 4; i++) poppers[i] = block_in(consumer, pop_until_closed);
    uint64_t before = popped, left;
    pthread_t pusher;
    CHECK(pthread_create(&pusher, NULL, push_200, producer) == 0);
    while (popped == before) usleep(50);
    CHECK_OK(pcoord_store_shutdown(consumer));
    for (int i = 0; i < 4; i++) check_ends_with(poppers[i], PCOORD_ERR_CLOSED, "shut down");
    pthread_join(pusher, NULL);
    pcoord_store_destroy(consumer);
    CHECK_OK(pcoord_store_queue_len(producer, "q", T, &left));
    CHECK_EQ(popped + left, 200 * (round + 1));
  }
}

TEST(an_item_for_a_pop_that_was_given_up_goes_back_with_no_further_call) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *quitter = join(0, 0), *other = join(0, 0);
  const pcoord_buffer_t *item;
  CHECK_OK(pcoord_store_queue_push(other, "q", "only", 4, T));
  freeze(server);
  CHECK_STATUS(pcoord_store_queue_pop(quitter, "q", 1, &item), PCOORD_ERR_TIMEOUT);
  CHECK_EQ(kill(server, SIGCONT), 0);
  // Lets the server reach the first pop before this one.
  set_text(other, "k", "v");
  CHECK_OK(pcoord_store_queue_pop(other, "q", T, &item));
  CHECK_CONTAINS(item->data, "only");
  pcoord_buffer_release(item);
}

TEST(a_value_that_does_not_fit_in_memory_is_an_error) {
  enum { LEN = 200 << 20 };
  start_server_process("", "");
  pcoord_store_t *store = join(0, 0);
  const pcoord_buffer_t *got;
  char *value = calloc(1, LEN);
  CHECK_OK(pcoord_store_set(store, "k", value, LEN, T));
  rlim_t cap = (status_field(getpid(), "VmSize") << 10) + LEN / 2;
  CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){cap, cap}), 0);
  CHECK_ERROR(pcoord_store_set(store, "k", value, LEN, T), PCOORD_ERR_SYSTEM, "Out of memory");
  set_text(store, "small", "fits");
  CHECK_ERROR(pcoord_store_get(store, "k", T, &got), PCOORD_ERR_SYSTEM, "Out of memory");
  free(value);
}

static pcoord_server_t *lingering;

static pcoord_status_t linger(pcoord_store_t *unused) {
  (void)unused;
  return pcoord_server_shutdown(lingering, PCOORD_FOREVER);
}

TEST(a_server_lingers_for_its_clients) {
  lingering = start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  blocked_t *stopping = block_in(NULL, linger);
  set_text(store, "still", "served");
  pcoord_store_destroy(store);
  check_ends_with(stopping, PCOORD_OK, "");
  CHECK_OK(pcoord_server_shutdown(lingering, 0));

  pcoord_server_t *impatient = start_server(NULL);
  blocked_t *getting = block_in(join(0, 0), get_forever);
  CHECK_OK(pcoord_server_shutdown(impatient, 20));
  check_ends_with(getting, PCOORD_ERR_PEER_LOST, "it was shut down");
}

TEST(a_forked_child_cannot_make_its_parent_leave) {
  pcoord_server_t *server = start_server(NULL);
  pcoord_store_t *store = join(0, 1);
  int status;
  if (fork() == 0) {
    CHECK_ERROR(pcoord_store_set(store, "k", "", 0, T), PCOORD_ERR_INVALID, "forked");
    pcoord_store_destroy(store);
    pcoord_server_destroy(server);
    _exit(0);
  }
  CHECK(wait(&status) > 0 && status == 0);
  CHECK_OK(pcoord_store_barrier(store, "alone", T));
}

TEST(idle_handles_use_no_cpu_and_destroyed_ones_leave_nothing) {
  int descriptors = open_descriptor_count();
  long threads = status_field(getpid(), "Threads");
  pcoord_server_t *server = start_server(NULL);
  pcoord_store_t *store = join(0, 2), *other = join(1, 2), *view;
  CHECK_OK(pcoord_store_view(store, "v", &view));
  int64_t before = cpu_ms(getpid());
  CHECK_STATUS(pcoord_store_barrier(view, "idle", 500), PCOORD_ERR_TIMEOUT);
  CHECK(cpu_ms(getpid()) - before < 100);
  pcoord_store_destroy(store);
  pcoord_store_destroy(view);
  pcoord_store_destroy(other);
  pcoord_server_destroy(server);
  CHECK_EQ(open_descriptor_count(), descriptors);
  // A thread that has been joined may be counted for a moment longer.
  for (int64_t end = monotonic_ms() + T; status_field(getpid(), "Threads") > threads;
       usleep(1000)) {
    CHECK(monotonic_ms() < end);
  }
}
