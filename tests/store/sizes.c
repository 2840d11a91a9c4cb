// A server that is asked for much: it runs out of neither memory nor time for others.
#include "rig.h"

enum { BATCH = 1 << 15, NAME_LEN = 16 };

// Sets BATCH keys, "k/" and a number from `first` on.
static pcoord_status_t set_batch(pcoord_store_t *store, int first) {
  static char names[BATCH][NAME_LEN];
  static const char *keys[BATCH];
  static const void *values[BATCH];
  static size_t lens[BATCH];
  for (int i = 0; i < BATCH; i++) {
    snprintf(names[i], NAME_LEN, "k/%09d", first + i);
    keys[i] = values[i] = names[i];
    lens[i] = 8;
  }
  return pcoord_store_set_many(store, keys, values, lens, BATCH, T);
}

TEST(a_capped_server_replaces_a_value_of_a_quarter_of_its_cap) {
  enum { LEN = 128 << 20 };
  start_server_process("ulimit -v 524288", "--max-memory 130MiB");
  pcoord_store_t *store = join(0, 0);
  char *value = calloc(1, LEN);
  for (char turn = 1; turn <= 4; turn++) {
    value[LEN - 1] = turn;
    CHECK_OK(pcoord_store_set(store, "k", value, LEN, T));
  }
  const pcoord_buffer_t *held;
  CHECK_OK(pcoord_store_get(store, "k", T, &held));
  CHECK(held->len == LEN && memcmp(held->data, value, LEN) == 0);
  pcoord_buffer_release(held);
  free(value);
}

static bool is_refusal(pcoord_status_t status) {
  if (status == PCOORD_OK) return false;
  CHECK(status == PCOORD_ERR_LIMIT || status == PCOORD_ERR_SYSTEM);
  CHECK_CONTAINS(pcoord_last_error(), "memory");
  return true;
}

TEST(a_capped_server_refuses_what_does_not_fit_and_serves_on) {
  enum { LEN = 24 << 20, MOST_TRIES = 1000 };
  start_server_process("ulimit -v 262144", "");
  pcoord_store_t *store = join(0, 1);
  char *value = calloc(10, LEN), key[NAME_LEN];
  const pcoord_buffer_t *item;
  uint64_t deleted;
  CHECK(is_refusal(pcoord_store_set(store, "huge", value, 10 * LEN, T)));
  for (int way = 0; way < 5; way++) {
    for (int tries = 0;; tries++) {
      CHECK(tries < MOST_TRIES);
      snprintf(key, sizeof key, "k/%d", tries);
      if (way == 0 && is_refusal(pcoord_store_set(store, key, value, LEN, T))) break;
      if (way == 1 && is_refusal(pcoord_store_append(store, "k/", value, LEN, T))) break;
      if (way == 2 && is_refusal(pcoord_store_queue_push(store, "q", value, LEN, T))) break;
      if (way == 3 && is_refusal(pcoord_store_set_if_absent(store, key, value, LEN, T, NULL)))
        break;
      if (way == 4 && is_refusal(set_batch(store, tries * BATCH))) break;
    }
    CHECK_OK(pcoord_store_delete_prefix(store, "k/", T, &deleted));
    while (pcoord_store_queue_pop(store, "q", 0, &item) == PCOORD_OK) pcoord_buffer_release(item);
    set_text(store, "small", "fits");
  }
  free(value);
}

static pcoord_status_t delete_all(pcoord_store_t *store) {
  uint64_t deleted;
  pcoord_status_t status = pcoord_store_delete_prefix(store, "k/", T, &deleted);
  CHECK_EQ(deleted, 8 * BATCH);
  return status;
}

TEST(a_long_deletion_keeps_its_place_among_its_clients_requests) {
  pid_t server = start_server_process("", "");
  pcoord_store_t *store = join(0, 0);
  for (int batch = 0; batch < 8; batch++) CHECK_OK(set_batch(store, batch * BATCH));
  const pcoord_buffers_t *keys;
  CHECK_OK(pcoord_store_list(store, "k/", T, &keys));
  CHECK_EQ(keys->count, 8 * BATCH);
  for (size_t i = 0; i < keys->count; i++)
    CHECK_EQ(atol((const char *)keys->items[i]->data + 2), i);
  pcoord_buffers_release(keys);

  // The server finds both requests waiting.
  freeze(server);
  blocked_t *deleting = block_in(store, delete_all);
  CHECK_STATUS(pcoord_store_set(store, "k/last", "stays", 5, 0), PCOORD_ERR_TIMEOUT);
  CHECK(kill(server, SIGCONT) == 0);
  check_ends_with(deleting, PCOORD_OK, "");
  check_text(store, "k/last", "stays");
}
