// Bad arguments to the server, the store and the job.
#include "refusals.h"

static pcoord_server_t *server;
static pcoord_store_t *store;
static const pcoord_buffer_t *buffer;
static const pcoord_buffers_t *buffers;
static const pcoord_store_options_t member = {.size = sizeof member, .world_size = 1};

static void open_store(void) {
  CHECK_OK(pcoord_server_start("127.0.0.1:0", NULL, &server));
  CHECK_OK(pcoord_store_connect(pcoord_server_address(server), GROWN(member), PATIENCE_MS, &store));
}

// No refused call has left a key, a queue item or a half-entered round.
static void use_and_close_store(void) {
  uint64_t items;
  CHECK_OK(pcoord_store_list(store, "", PATIENCE_MS, &buffers));
  CHECK_OK(pcoord_store_queue_len(store, "k", PATIENCE_MS, &items));
  CHECK_EQ(buffers->count + items, 0);
  pcoord_buffers_release(buffers);
  CHECK_OK(pcoord_store_barrier(store, "k", PATIENCE_MS));
  pcoord_store_destroy(store);
  pcoord_server_destroy(server);
}

TEST(server_arguments) {
  const char *any = "127.0.0.1:0";
  pcoord_server_options_t good = PCOORD_OPTIONS(pcoord_server_options_t);
  CLEARS(server, pcoord_server_start(NULL, NULL, &server), INVALID, "address");
  CLEARS(server, pcoord_server_start("", NULL, &server), INVALID, "address");
  CLEARS(server, pcoord_server_start(NOT_UTF8, NULL, &server), INVALID, "address");
  CLEARS(server, pcoord_server_start("127.0.0.1:65536", NULL, &server), INVALID, "65536");
  REFUSES(pcoord_server_start(any, NULL, NULL), INVALID, "out");
  FILLING(server, 0, REFUSES_BAD_SIZES(good, "options", pcoord_server_start(any, sized, &server)));
#define SERVER_FIELD(field, value, status) \
  WITH_FIELD(good, field, value,           \
             CLEARS(server, pcoord_server_start(any, &changed, &server), status, #field))
  SERVER_FIELD(token, NOT_UTF8, INVALID);
  SERVER_FIELD(world_size, UINT32_MAX, LIMIT);
  SERVER_FIELD(flags, NOT_A_FLAG, INVALID);
  SERVER_FIELD(max_key, SIZE_MAX, INVALID);
  SERVER_FIELD(max_value, SIZE_MAX, INVALID);
  WITH_BAD_MS(SERVER_FIELD(handshake_timeout_ms, bad, INVALID));
  WITH_BAD_MS(SERVER_FIELD(heartbeat_timeout_ms, bad, INVALID));
  WITH_FIELD(good, heartbeat_timeout_ms, 1,
             REFUSES(pcoord_server_start(any, &changed, &server), INVALID, "heartbeat timeout"));

  good.max_memory = SIZE_MAX;
  good.handshake_timeout_ms = good.heartbeat_timeout_ms = INT64_MAX;
  CHECK_OK(pcoord_server_start(any, GROWN(good), &server));
  FALLS_BACK(pcoord_server_address(NULL), NULL, "server");
  REFUSES(pcoord_server_shutdown(NULL, 0), INVALID, "server");
  WITH_BAD_MS(REFUSES(pcoord_server_shutdown(server, bad), INVALID, "linger_ms"));
  pcoord_server_destroy(NULL);
  CHECK_OK(pcoord_store_connect(pcoord_server_address(server), &member, INT64_MAX, &store));
  use_and_close_store();
}

TEST(store_handle_arguments) {
  open_store();
  const char *address = pcoord_server_address(server);
  pcoord_store_t *made;
  CLEARS(made, pcoord_store_connect(NULL, NULL, 0, &made), INVALID, "address");
  CLEARS(made, pcoord_store_connect("", NULL, 0, &made), INVALID, "address");
  CLEARS(made, pcoord_store_connect(NOT_UTF8, NULL, 0, &made), INVALID, "address");
  CLEARS(made, pcoord_store_connect("127.0.0.1:65536", NULL, 0, &made), INVALID, "65536");
  WITH_BAD_MS(CLEARS(made, pcoord_store_connect(address, NULL, bad, &made), INVALID, "timeout_ms"));
  REFUSES(pcoord_store_connect(address, NULL, 0, NULL), INVALID, "out");
  pcoord_store_options_t good = PCOORD_OPTIONS(pcoord_store_options_t);
  FILLING(made, 0,
          REFUSES_BAD_SIZES(good, "options", pcoord_store_connect(address, sized, 0, &made)));
#define STORE_FIELD(field, value, status) \
  WITH_FIELD(                             \
      good, field, value,                 \
      CLEARS(made, pcoord_store_connect(address, &changed, PATIENCE_MS, &made), status, #field))
  STORE_FIELD(token, NOT_UTF8, INVALID);
  STORE_FIELD(job, NOT_UTF8, INVALID);
  STORE_FIELD(job, long_text(256), LIMIT);
  STORE_FIELD(world_size, UINT32_MAX, LIMIT);
  STORE_FIELD(flags, NOT_A_FLAG, INVALID);
  STORE_FIELD(reserved, 1, UNSUPPORTED);
  good.world_size = 2;
  STORE_FIELD(rank, 2, INVALID);
  WITH_BAD_MS(STORE_FIELD(heartbeat_timeout_ms, bad, INVALID));
  WITH_FIELD(
      good, heartbeat_timeout_ms, 1,
      REFUSES(pcoord_store_connect(address, &changed, 0, &made), INVALID, "heartbeat timeout"));

  CLEARS(made, pcoord_store_view(NULL, "p", &made), INVALID, "store");
  CLEARS(made, pcoord_store_view(store, NULL, &made), INVALID, "prefix");
  REFUSES(pcoord_store_view(store, "p", NULL), INVALID, "out");
  FALLS_BACK(pcoord_store_rank(NULL), UINT32_MAX, "store");
  FALLS_BACK(pcoord_store_world_size(NULL), 0, "store");
  REFUSES(pcoord_store_shutdown(NULL), INVALID, "store");
  pcoord_store_destroy(NULL);
  pcoord_buffer_release(NULL);
  pcoord_buffers_release(NULL);
  use_and_close_store();
}

// Repeats a check with each of `handle`, `key` and `ms` bad in turn, and `named` naming it.
#define WITH_BAD_BASICS(key_name, check)                                           \
  for (int turn = 0; turn < 4; turn++) {                                           \
    pcoord_store_t *handle = turn == 0 ? NULL : store;                             \
    const char *key = turn == 1 ? NULL : "k";                                      \
    int64_t ms = turn == 2 ? -2 : turn == 3 ? INT64_MIN : PATIENCE_MS;             \
    const char *named = turn == 0 ? "store" : turn == 1 ? key_name : "timeout_ms"; \
    check;                                                                         \
  }

TEST(store_key_arguments) {
  open_store();
  bool flag;
  int64_t total;
  uint64_t count;
  WITH_BAD_BASICS("key", {
    REFUSES(pcoord_store_set(handle, key, "v", 1, ms), INVALID, named);
    REFUSES(pcoord_store_append(handle, key, "v", 1, ms), INVALID, named);
    CLEARS(buffer, pcoord_store_get(handle, key, ms, &buffer), INVALID, named);
    CLEARS(buffer, pcoord_store_try_get(handle, key, ms, &buffer), INVALID, named);
    CLEARS(total, pcoord_store_add(handle, key, 1, ms, &total), INVALID, named);
    CLEARS(flag, pcoord_store_set_if_absent(handle, key, "v", 1, ms, &flag), INVALID, named);
    CLEARS(flag, pcoord_store_delete(handle, key, ms, &flag), INVALID, named);
    FILLING(buffer, 0,
            CLEARS(flag, pcoord_store_compare_set(handle, key, NULL, 0, "v", 1, ms, &flag, &buffer),
                   INVALID, named));
  });
  WITH_BAD_BASICS("prefix", {
    CLEARS(buffers, pcoord_store_list(handle, key, ms, &buffers), INVALID, named);
    CLEARS(count, pcoord_store_delete_prefix(handle, key, ms, &count), INVALID, named);
  });
  WITH_BAD_BASICS("name", {
    REFUSES(pcoord_store_queue_push(handle, key, "v", 1, ms), INVALID, named);
    CLEARS(buffer, pcoord_store_queue_pop(handle, key, ms, &buffer), INVALID, named);
    CLEARS(count, pcoord_store_queue_len(handle, key, ms, &count), INVALID, named);
  });
  WITH_BAD_BYTES({
    REFUSES(pcoord_store_set(store, "k", bytes, len, 0), INVALID, "value");
    REFUSES(pcoord_store_append(store, "k", bytes, len, 0), INVALID, "value");
    REFUSES(pcoord_store_queue_push(store, "k", bytes, len, 0), INVALID, "value");
    CLEARS(flag, pcoord_store_set_if_absent(store, "k", bytes, len, 0, &flag), INVALID, "value");
    CLEARS(flag, pcoord_store_compare_set(store, "k", bytes, len, "v", 1, 0, &flag, NULL), INVALID,
           "expected");
    CLEARS(flag, pcoord_store_compare_set(store, "k", NULL, 0, bytes, len, 0, &flag, NULL), INVALID,
           "desired");
  });
  REFUSES(pcoord_store_set(store, long_text(8193), "v", 1, 0), LIMIT, "key");
  REFUSES(pcoord_store_get(store, "k", 0, NULL), INVALID, "out");
  REFUSES(pcoord_store_try_get(store, "k", 0, NULL), INVALID, "out");
  REFUSES(pcoord_store_list(store, "", 0, NULL), INVALID, "out");
  REFUSES(pcoord_store_queue_pop(store, "k", 0, NULL), INVALID, "out");
  REFUSES(pcoord_store_queue_len(store, "k", 0, NULL), INVALID, "count");

  // A call that changes something need not be asked what it did.
  CHECK_OK(pcoord_store_set_if_absent(store, "k", NULL, 0, PATIENCE_MS, NULL));
  CHECK_OK(pcoord_store_compare_set(store, "k", "", 0, "1", 1, PATIENCE_MS, NULL, NULL));
  CHECK_OK(pcoord_store_add(store, "k", 1, PATIENCE_MS, NULL));
  CLEARS(total, pcoord_store_add(store, "k", INT64_MAX, PATIENCE_MS, &total), LIMIT, "64 bits");
  CHECK_OK(pcoord_store_delete(store, "k", PATIENCE_MS, NULL));
  CHECK_OK(pcoord_store_delete_prefix(store, "k", PATIENCE_MS, NULL));
  use_and_close_store();
}

TEST(store_key_list_arguments) {
  open_store();
  const char *keys[] = {"k"};
  const void *values[] = {"v"};
  size_t lens[] = {1};
  WITH_BAD_BASICS("keys[0]", {
    REFUSES(pcoord_store_wait(handle, &key, 1, ms), INVALID, named);
    REFUSES(pcoord_store_set_many(handle, &key, values, lens, 1, ms), INVALID, named);
    CLEARS(buffers, pcoord_store_get_many(handle, &key, 1, ms, &buffers), INVALID, named);
  });
  REFUSES(pcoord_store_wait(store, NULL, 1, 0), INVALID, "keys");
  REFUSES(pcoord_store_wait(store, keys, SIZE_MAX, 0), INVALID, "keys");
  CLEARS(buffers, pcoord_store_get_many(store, NULL, 1, 0, &buffers), INVALID, "keys");
  CLEARS(buffers, pcoord_store_get_many(store, keys, SIZE_MAX, 0, &buffers), INVALID, "keys");
  REFUSES(pcoord_store_get_many(store, keys, 1, 0, NULL), INVALID, "out");
  REFUSES(pcoord_store_set_many(store, NULL, values, lens, 1, 0), INVALID, "keys");
  REFUSES(pcoord_store_set_many(store, keys, NULL, lens, 1, 0), INVALID, "values");
  REFUSES(pcoord_store_set_many(store, keys, values, NULL, 1, 0), INVALID, "lens");
  REFUSES(pcoord_store_set_many(store, keys, values, lens, SIZE_MAX, 0), INVALID, "values");
  WITH_BAD_BYTES({
    const void *value = bytes;
    REFUSES(pcoord_store_set_many(store, keys, &value, &len, 1, 0), INVALID, "an entry of values");
  });

  CHECK_OK(pcoord_store_wait(store, NULL, 0, PATIENCE_MS));
  CHECK_OK(pcoord_store_set_many(store, NULL, NULL, NULL, 0, PATIENCE_MS));
  CHECK_OK(pcoord_store_get_many(store, NULL, 0, PATIENCE_MS, &buffers));
  pcoord_buffers_release(buffers);
  use_and_close_store();
}

TEST(store_collective_arguments) {
  open_store();
  char room[1] = "";
  pcoord_store_t *made;
  WITH_BAD_BASICS("name", {
    REFUSES(pcoord_store_barrier(handle, key, ms), INVALID, named);
    REFUSES(pcoord_store_broadcast(handle, key, 0, room, 1, ms), INVALID, named);
    REFUSES(pcoord_store_allgather(handle, key, "v", 1, room, ms), INVALID, named);
    CLEARS(buffers, pcoord_store_allgatherv(handle, key, "v", 1, ms, &buffers), INVALID, named);
    CLEARS(made, pcoord_store_split(handle, key, 0, 0, ms, &made), INVALID, named);
  });
  WITH_BAD_BYTES({
    REFUSES(pcoord_store_broadcast(store, "k", 0, bytes, len, 0), INVALID, "data");
    REFUSES(pcoord_store_allgather(store, "k", bytes, len, room, 0), INVALID, "mine");
    CLEARS(buffers, pcoord_store_allgatherv(store, "k", bytes, len, 0, &buffers), INVALID, "mine");
  });
  REFUSES(pcoord_store_broadcast(store, "k", 1, room, 1, PATIENCE_MS), INVALID, "root");
  REFUSES(pcoord_store_broadcast(store, "k", UINT32_MAX, room, 1, PATIENCE_MS), INVALID, "root");
  REFUSES(pcoord_store_allgather(store, "k", "v", 1, NULL, 0), INVALID, "all");
  REFUSES(pcoord_store_allgatherv(store, "k", "v", 1, 0, NULL), INVALID, "out");
  CLEARS(made, pcoord_store_split(store, "k", -2, 0, 0, &made), INVALID, "color");
  REFUSES(pcoord_store_split(store, "k", 0, 0, 0, NULL), INVALID, "out");
  CHECK_OK(pcoord_store_split(store, "k", INT32_MAX, INT32_MIN, PATIENCE_MS, &made));
  pcoord_store_destroy(made);
  use_and_close_store();
}

TEST(store_allreduce_arguments) {
  open_store();
  const uint32_t type = PCOORD_TYPE_FLOAT64, sum = PCOORD_REDUCE_SUM;
  double x = 1;
  WITH_BAD_BASICS("name", REFUSES(pcoord_store_allreduce(handle, key, &x, 1, type, sum, &x, ms),
                                  INVALID, named));
  REFUSES(pcoord_store_allreduce(store, "k", NULL, 1, type, sum, &x, 0), INVALID, "mine");
  REFUSES(pcoord_store_allreduce(store, "k", &x, 1, type, sum, NULL, 0), INVALID, "result");
  REFUSES(pcoord_store_allreduce(store, "k", &x, 1, sum, type, &x, 0), INVALID, "type");
  REFUSES(pcoord_store_allreduce(store, "k", &x, 1, type + 256, sum, &x, 0), INVALID, "type");
  REFUSES(pcoord_store_allreduce(store, "k", &x, 1, type, 0, &x, 0), INVALID, "op");
  REFUSES(pcoord_store_allreduce(store, "k", &x, 1, type, sum + 256, &x, 0), INVALID, "op");
  REFUSES(pcoord_store_allreduce(store, "k", &x, 8193, type, sum, &x, 0), LIMIT, "count");
  REFUSES(pcoord_store_allreduce(store, "k", &x, SIZE_MAX, type, sum, &x, 0), LIMIT, "count");
  CHECK_OK(pcoord_store_allreduce(store, "k", NULL, 0, type, sum, NULL, PATIENCE_MS));
  use_and_close_store();
}

TEST(watch_arguments) {
  open_store();
  pcoord_watch_t *watch;
  const pcoord_change_t *change;
  int fd;
  WITH_BAD_BASICS("prefix",
                  CLEARS(watch, pcoord_store_watch(handle, key, ms, &watch), INVALID, named));
  CLEARS(watch, pcoord_store_watch(store, long_text(8193), 0, &watch), LIMIT, "8193 bytes");
  REFUSES(pcoord_store_watch(store, "", 0, NULL), INVALID, "out");

  CHECK_OK(pcoord_store_watch(store, "", INT64_MAX, &watch));
  CLEARS(change, pcoord_watch_next(NULL, 0, &change), INVALID, "watch");
  WITH_BAD_MS(CLEARS(change, pcoord_watch_next(watch, bad, &change), INVALID, "timeout_ms"));
  REFUSES(pcoord_watch_next(watch, 0, NULL), INVALID, "out");
  GIVES_NO_FD(fd, pcoord_watch_fd(NULL, &fd), INVALID, "watch");
  REFUSES(pcoord_watch_fd(watch, NULL), INVALID, "fd");
  REFUSES(pcoord_watch_shutdown(NULL), INVALID, "watch");
  pcoord_change_release(NULL);
  pcoord_watch_destroy(NULL);
  use_and_close_store();
  pcoord_watch_destroy(watch);
}

TEST(job_arguments) {
  pcoord_job_t *job;
  pcoord_job_options_t good = PCOORD_OPTIONS(pcoord_job_options_t);
  WITH_BAD_MS(CLEARS(job, pcoord_job_join(NULL, bad, &job), INVALID, "timeout_ms"));
  REFUSES(pcoord_job_join(NULL, 0, NULL), INVALID, "out");
  FILLING(job, 0, REFUSES_BAD_SIZES(good, "options", pcoord_job_join(sized, 0, &job)));
  WITH_FIELD(good, store, NOT_UTF8,
             CLEARS(job, pcoord_job_join(&changed, 0, &job), INVALID, "store"));
  WITH_FIELD(good, store, "127.0.0.1:65536",
             CLEARS(job, pcoord_job_join(&changed, 0, &job), INVALID, "65536"));

  CHECK_OK(pcoord_job_join(GROWN(good), INT64_MAX, &job));
  bool stop;
  FALLS_BACK(pcoord_job_info(NULL), NULL, "job");
  FALLS_BACK(pcoord_job_store(NULL), NULL, "job");
  REFUSES(pcoord_job_pause(NULL, 0), INVALID, "job");
  WITH_BAD_MS(REFUSES(pcoord_job_pause(job, bad), INVALID, "duration_ms"));
  CLEARS(stop, pcoord_job_should_stop(NULL, 0, 0, &stop), INVALID, "job");
  WITH_BAD_MS(CLEARS(stop, pcoord_job_should_stop(job, 0, bad, &stop), INVALID, "timeout_ms"));
  REFUSES(pcoord_job_should_stop(job, 0, 0, NULL), INVALID, "stop");
  REFUSES(pcoord_job_abort(NULL, 1, "why", 0), INVALID, "job");
  REFUSES(pcoord_job_abort(job, 0, "why", 0), INVALID, "code");
  REFUSES(pcoord_job_abort(job, 256, "why", 0), INVALID, "code");
  REFUSES(pcoord_job_abort(job, 1, NULL, 0), INVALID, "message");
  WITH_BAD_MS(REFUSES(pcoord_job_abort(job, 1, "why", bad), INVALID, "timeout_ms"));
  REFUSES(pcoord_job_on_peer_lost(NULL, NULL, NULL), INVALID, "job");
  REFUSES(pcoord_job_shutdown(NULL, 0), INVALID, "job");
  WITH_BAD_MS(REFUSES(pcoord_job_shutdown(job, bad), INVALID, "linger_ms"));
  pcoord_job_progress(NULL, 0);
  pcoord_job_section(NULL, "forward");
  CHECK(strstr(pcoord_last_error(), "pcoord_job_section: job"));
  pcoord_job_request_stop(NULL);
  pcoord_job_destroy(NULL);
  pcoord_store_destroy(pcoord_job_store(job));

  CHECK_OK(pcoord_job_on_peer_lost(job, NULL, NULL));
  CHECK_OK(pcoord_job_pause(job, INT64_MAX));
  pcoord_job_section(job, NULL);
  pcoord_job_section(job, "\xff");
  pcoord_job_progress(job, UINT64_MAX);
  CHECK_OK(pcoord_job_should_stop(job, UINT64_MAX, INT64_MAX, &stop));
  CHECK(!stop);
  CHECK_OK(pcoord_store_barrier(pcoord_job_store(job), "still joined", PATIENCE_MS));
  CHECK_OK(pcoord_job_shutdown(job, INT64_MAX));
  pcoord_job_destroy(job);
}

TEST(vote_and_rejoin_arguments) {
  pcoord_job_t *job;
  uint32_t verdict;
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  CLEARS(verdict, pcoord_job_agree(NULL, 1, true, 0, &verdict), INVALID, "job");
  WITH_BAD_MS(
      CLEARS(verdict, pcoord_job_agree(job, 1, true, bad, &verdict), INVALID, "timeout_ms"));
  REFUSES(pcoord_job_agree(job, 1, true, 0, NULL), INVALID, "verdict");
  REFUSES(pcoord_job_rejoin(NULL, 1, 0), INVALID, "job");
  WITH_BAD_MS(REFUSES(pcoord_job_rejoin(job, 1, bad), INVALID, "timeout_ms"));
  FALLS_BACK(pcoord_job_previous_rank(NULL, 0), PCOORD_NO_RANK, "job");

  CHECK_OK(pcoord_job_agree(job, UINT64_MAX, true, INT64_MAX, &verdict));
  CHECK_EQ(verdict, PCOORD_VERDICT_COMMIT);
  CHECK_OK(pcoord_job_rejoin(job, PCOORD_NO_STEP - 1, INT64_MAX));
  CHECK(pcoord_job_info(job)->step == PCOORD_NO_STEP - 1);
  CHECK_EQ(pcoord_job_previous_rank(job, 0), 0);
  CHECK_EQ(pcoord_job_previous_rank(job, 1), PCOORD_NO_RANK);
  CHECK_EQ(pcoord_job_previous_rank(job, PCOORD_NO_RANK), PCOORD_NO_RANK);

  CHECK_OK(pcoord_job_shutdown(job, PATIENCE_MS));
  CLEARS(verdict, pcoord_job_agree(job, 1, true, 0, &verdict), PCOORD_ERR_CLOSED, "shut down");
  REFUSES(pcoord_job_rejoin(job, 1, 0), PCOORD_ERR_CLOSED, "shut down");
  pcoord_job_destroy(job);
}
