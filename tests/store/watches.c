// Watching keys: what is reported, the descriptor, and each way in which a watch ends.
#include <poll.h>
#include <sys/wait.h>

#include "rig.h"

static pcoord_watch_t *watch;

static void start_watch(pcoord_store_t *store, const char *prefix) {
  CHECK_OK(pcoord_store_watch(store, prefix, T, &watch));
}

static void expect(uint32_t kind, const char *key, const char *data, size_t offset) {
  const pcoord_change_t *change;
  CHECK_OK(pcoord_watch_next(watch, T, &change));
  CHECK_EQ(change->kind, kind);
  CHECK(strcmp(change->key, key) == 0 && strcmp(change->data, data) == 0);
  CHECK(change->len == strlen(data) && change->offset == offset);
  pcoord_change_release(change);
}

static bool is_readable(int timeout_ms) {
  struct pollfd entry = {.events = POLLIN};
  CHECK_OK(pcoord_watch_fd(watch, &entry.fd));
  return poll(&entry, 1, timeout_ms) == 1;
}

static pcoord_status_t next_forever(pcoord_store_t *unused) {
  (void)unused;
  const pcoord_change_t *change;
  return pcoord_watch_next(watch, PCOORD_FOREVER, &change);
}

static void expect_end(pcoord_status_t status, const char *part) {
  for (int again = 0; again < 2; again++) {
    CHECK(is_readable(T));
    CHECK_ERROR(next_forever(NULL), status, part);
  }
  pcoord_watch_destroy(watch);
}

TEST(a_watch_reports_every_kind_of_write_in_order) {
  start_server(NULL);
  pcoord_store_t *reader = join(0, 0), *writer = join(0, 0);
  set_text(writer, "p/old", "0");
  start_watch(reader, "p/");
  set_text(writer, "p", "outside");
  set_text(writer, "p/a", "1");
  CHECK_OK(pcoord_store_add(reader, "p/a", 2, T, NULL));
  CHECK_OK(pcoord_store_append(writer, "p/a", "4", 1, T));
  CHECK_OK(pcoord_store_append(writer, "p/b", "new", 3, T));
  CHECK_OK(pcoord_store_compare_set(writer, "p/a", "34", 2, "5", 1, T, NULL, NULL));
  CHECK_OK(pcoord_store_set_many(writer, (const char *[]){"p/d", "q", "p/c"},
                                 (const void *[]){"d", "q", ""}, (size_t[]){1, 1, 0}, 3, T));
  // None of these changes a key.
  CHECK_OK(pcoord_store_set_if_absent(writer, "p/a", "6", 1, T, NULL));
  CHECK_STATUS(pcoord_store_add(writer, "p/b", 1, T, NULL), PCOORD_ERR_INVALID);
  CHECK_OK(pcoord_store_delete(writer, "p/none", T, NULL));
  CHECK_OK(pcoord_store_queue_push(writer, "p/", "item", 4, T));
  CHECK_OK(pcoord_store_delete(writer, "p/old", T, NULL));
  CHECK_OK(pcoord_store_delete_prefix(writer, "", T, NULL));

  expect(PCOORD_CHANGE_SET, "p/a", "1", 0);
  expect(PCOORD_CHANGE_SET, "p/a", "3", 0);
  expect(PCOORD_CHANGE_APPEND, "p/a", "4", 1);
  expect(PCOORD_CHANGE_SET, "p/b", "new", 0);
  expect(PCOORD_CHANGE_SET, "p/a", "5", 0);
  expect(PCOORD_CHANGE_SET, "p/d", "d", 0);
  expect(PCOORD_CHANGE_SET, "p/c", "", 0);
  const char *deleted[] = {"p/old", "p/a", "p/b", "p/c", "p/d"};
  for (int i = 0; i < 5; i++) expect(PCOORD_CHANGE_DELETE, deleted[i], "", 0);
}

TEST(a_watch_s_descriptor_is_readable_only_while_there_is_a_change) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  start_watch(store, "");
  const pcoord_change_t *change;
  for (int round = 0; round < 3; round++) {
    CHECK_ERROR(pcoord_watch_next(watch, round * 10, &change), PCOORD_ERR_TIMEOUT,
                "timed out waiting for a change under prefix \"\"");
    CHECK(!is_readable(0));
    set_text(store, "k", "v");
    CHECK(is_readable(T));
    CHECK_OK(pcoord_watch_next(watch, 0, &change));
    pcoord_change_release(change);
  }
}

TEST(a_watch_that_falls_behind_is_told_and_goes_on) {
  pcoord_server_options_t options = PCOORD_OPTIONS(pcoord_server_options_t);
  options.max_memory = 64 << 10;
  start_server(&options);
  pcoord_store_t *store = join(0, 0);
  start_watch(store, "n");
  CHECK_OK(pcoord_store_add(store, "n", 1, T, NULL));
  CHECK(is_readable(T));
  // Far more than the store could hold, and no write fails for it.
  for (int i = 0; i < 1000; i++) CHECK_OK(pcoord_store_add(store, "n", 1, T, NULL));
  expect(PCOORD_CHANGE_SET, "n", "1", 0);
  expect(PCOORD_CHANGE_MISSED, "", "", 0);
  check_text(store, "n", "1001");
  CHECK_OK(pcoord_store_add(store, "n", 1, T, NULL));
  expect(PCOORD_CHANGE_SET, "n", "1002", 0);
}

TEST(a_watch_in_a_subgroup_s_view_uses_its_names_and_ends_with_it) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 1), *group, *view;
  CHECK_OK(pcoord_store_split(store, "s", 0, 0, T, &group));
  CHECK_OK(pcoord_store_view(group, "v/", &view));
  start_watch(view, "k");
  pcoord_store_destroy(view);
  set_text(store, "v/key", "the job's");
  set_text(group, "v/key", "the subgroup's");
  expect(PCOORD_CHANGE_SET, "key", "the subgroup's", 0);
  pcoord_store_destroy(group);
  expect_end(PCOORD_ERR_CLOSED, "the watch on prefix \"v/k\"");
}

TEST(a_shutdown_of_a_watch_or_its_store_wakes_its_caller) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  start_watch(store, "");
  blocked_t *waiting = block_in(store, next_forever);
  CHECK_OK(pcoord_watch_shutdown(watch));
  check_ends_with(waiting, PCOORD_ERR_CLOSED, "shut down");
  set_text(store, "k", "v");
  expect_end(PCOORD_ERR_CLOSED, "shut down");

  start_watch(store, "");
  waiting = block_in(store, next_forever);
  pcoord_store_destroy(store);
  check_ends_with(waiting, PCOORD_ERR_CLOSED, "shut down");
  expect_end(PCOORD_ERR_CLOSED, "shut down");
}

TEST(a_member_s_watch_names_a_lost_rank_after_the_changes_before_it) {
  start_server_process("", "");
  pid_t other = start_idle_rank(1, 2);
  pcoord_store_t *member = join(0, 2), *outsider = join(0, 0);
  pcoord_watch_t *of_outsider;
  CHECK_OK(pcoord_store_watch(outsider, "", T, &of_outsider));
  start_watch(member, "");
  set_text(member, "a", "1");
  set_text(member, "b", "2");
  kill_and_reap(other);
  CHECK_STATUS(get_forever(member), PCOORD_ERR_PEER_LOST);
  expect(PCOORD_CHANGE_SET, "a", "1", 0);
  expect(PCOORD_CHANGE_SET, "b", "2", 0);
  expect_end(PCOORD_ERR_PEER_LOST, "rank 1 (host");

  watch = of_outsider;
  expect(PCOORD_CHANGE_SET, "a", "1", 0);
  expect(PCOORD_CHANGE_SET, "b", "2", 0);
  set_text(outsider, "c", "3");
  expect(PCOORD_CHANGE_SET, "c", "3", 0);
}

TEST(a_watch_ends_when_its_server_is_killed_or_frozen) {
  pid_t server = start_server_process("", "");
  start_watch(join(0, 0), "");
  kill_and_reap(server);
  expect_end(PCOORD_ERR_PEER_LOST, "was lost");

  server = start_server_process("", "--heartbeat-timeout 1s");
  pcoord_store_t *store = join(0, 0);
  pcoord_watch_t *other;
  CHECK_OK(pcoord_store_watch(store, "", T, &other));
  start_watch(store, "");
  freeze(server);
  pcoord_watch_destroy(other);
  expect_end(PCOORD_ERR_PEER_LOST, "frozen or cut off");
}

TEST(a_forked_child_cannot_take_or_end_its_parent_s_watch) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  start_watch(store, "");
  set_text(store, "k", "1");
  CHECK(is_readable(T));
  int status, fd;
  if (fork() == 0) {
    CHECK_ERROR(next_forever(NULL), PCOORD_ERR_INVALID, "forked");
    CHECK_ERROR(pcoord_watch_fd(watch, &fd), PCOORD_ERR_INVALID, "forked");
    CHECK_ERROR(pcoord_watch_shutdown(watch), PCOORD_ERR_INVALID, "forked");
    pcoord_watch_destroy(watch);
    CHECK_ERROR(pcoord_store_watch(store, "", T, &watch), PCOORD_ERR_INVALID, "forked");
    _exit(0);
  }
  CHECK(wait(&status) > 0 && status == 0 && is_readable(0));
  set_text(store, "k", "2");
  expect(PCOORD_CHANGE_SET, "k", "1", 0);
  expect(PCOORD_CHANGE_SET, "k", "2", 0);
}

TEST(destroyed_watches_leave_nothing_here_or_on_the_server) {
  start_server_process("", "");
  pcoord_store_t *store = join(0, 0);
  start_watch(store, "");
  set_text(store, "k", "v");
  expect(PCOORD_CHANGE_SET, "k", "v", 0);
  pcoord_watch_destroy(watch);
  int descriptors = open_descriptor_count();
  // More than a connection may have at once, each with or without a change that is not taken.
  for (int i = 0; i < 1100; i++) {
    start_watch(store, "");
    if (i % 2) set_text(store, "k", "v");
    pcoord_watch_destroy(watch);
  }
  CHECK_EQ(open_descriptor_count(), descriptors);
}
