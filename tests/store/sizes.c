// A server that is asked for much: it serves up to each limit, and runs out of neither memory nor
// time for others.
#include "rig.h"

enum { BATCH = 1 << 15, NAME_LEN = 16, MIB = 1 << 20 };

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

// Zeros that take no memory, between a first and a last byte that are not. One more byte follows.
static char *sparse(size_t len) {
  char *bytes = calloc(1, len + 1);
  bytes[0] = bytes[len - 1] = 1;
  return bytes;
}

static void check_key_and_value_limits(size_t max_key, size_t max_value) {
  pcoord_store_t *store = join(0, 0);
  char *key = memset(calloc(1, max_key + 2), 'k', max_key), *value = sparse(max_value);
  // Through a queue, so that the server keeps no copy beside ours.
  CHECK_OK(pcoord_store_queue_push(store, key, value, max_value, T));
  const pcoord_buffer_t *held;
  CHECK_OK(pcoord_store_queue_pop(store, key, T, &held));
  CHECK(held->len == max_value && memcmp(held->data, value, max_value) == 0);
  CHECK_ERROR(pcoord_store_set(store, key, value, max_value + 1, T), PCOORD_ERR_LIMIT, "the value");
  key[max_key] = 'k';
  CHECK_ERROR(pcoord_store_set(store, key, "", 0, T), PCOORD_ERR_LIMIT, "the key");
}

TEST(by_default_a_key_has_8_kib_and_a_value_256_mib) {
  start_server(NULL);
  check_key_and_value_limits(8192, 256 * MIB);
}

TEST(at_most_a_key_has_1_mib_and_a_value_1_gib) {
  pcoord_server_options_t options = PCOORD_OPTIONS(pcoord_server_options_t);
  pcoord_server_t *server;
  options.max_key = MIB + 1;
  CHECK_ERROR(pcoord_server_start("127.0.0.1:0", &options, &server), PCOORD_ERR_INVALID, "max_key");
  options.max_key = MIB;
  options.max_value = 1024 * MIB + 1;
  CHECK_ERROR(pcoord_server_start("127.0.0.1:0", &options, &server), PCOORD_ERR_INVALID,
              "max_value");
  options.max_value--;
  start_server(&options);
  check_key_and_value_limits(options.max_key, options.max_value);
}

TEST(by_default_a_server_holds_2_gib) {
  enum { LEN = 64 * MIB - 128 - 2 };
  start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  char *value = sparse(LEN), key[NAME_LEN];
  for (int i = 0; i < 32; i++) {
    snprintf(key, sizeof key, "%02d", i);
    CHECK_OK(pcoord_store_set(store, key, value, LEN, T));
  }
  CHECK_ERROR(pcoord_store_append(store, key, "x", 1, T), PCOORD_ERR_LIMIT, "limit is 2147483648");
}

enum { HALF = (256 + 16) * MIB / 2 };

static void gather_halves(pcoord_store_t *store, uint32_t rank) {
  char *part = sparse(HALF);
  const pcoord_buffers_t *parts;
  CHECK_OK(pcoord_store_allgatherv(store, "g", part, HALF - 4, T, &parts));
  CHECK(memcmp(parts->items[1 - rank]->data, part, HALF - 4) == 0);
  pcoord_buffers_release(parts);
  CHECK_STATUS(pcoord_store_allgatherv(store, "g", part, HALF + rank, T, &parts), PCOORD_ERR_LIMIT);
}

TEST(a_request_a_reply_and_a_gather_have_272_mib) {
  start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  const char *keys[] = {"a", "b"};
  const void *half = sparse(HALF), *values[] = {half, half};
  const pcoord_buffers_t *got;
  // A request counts its keys, and a reply 4 bytes for each value.
  CHECK_ERROR(pcoord_store_set_many(store, keys, values, (size_t[]){HALF, HALF - 1}, 2, T),
              PCOORD_ERR_LIMIT, "the request");
  CHECK_OK(pcoord_store_set_many(store, keys, values, (size_t[]){HALF, HALF - 2}, 2, T));
  CHECK_OK(pcoord_store_set(store, "b", half, HALF - 7, T));
  CHECK_ERROR(pcoord_store_get_many(store, keys, 2, T, &got), PCOORD_ERR_LIMIT, "the reply");
  CHECK_OK(pcoord_store_set(store, "b", half, HALF - 8, T));
  CHECK_OK(pcoord_store_get_many(store, keys, 2, T, &got));
  CHECK(memcmp(got->items[1]->data, half, HALF - 8) == 0);
  pcoord_buffers_release(got);
  CHECK_OK(pcoord_store_delete_prefix(store, "", T, NULL));
  run_ranks(2, gather_halves);
}

TEST(a_call_has_131072_keys) {
  enum { MOST = 1 << 17 };
  static const char *keys[MOST + 1];
  for (int i = 0; i <= MOST; i++) keys[i] = "k";
  start_server(NULL);
  pcoord_store_t *store = join(0, 0);
  set_text(store, "k", "v");
  const pcoord_buffers_t *got;
  CHECK_ERROR(pcoord_store_get_many(store, keys, MOST + 1, T, &got), PCOORD_ERR_LIMIT, "131073");
  CHECK_OK(pcoord_store_get_many(store, keys, MOST, T, &got));
  CHECK(got->count == MOST && strcmp(got->items[MOST - 1]->data, "v") == 0);
}

TEST(a_job_takes_a_world_size_of_1048576_and_a_name_of_255_bytes) {
  start_server(NULL);
  char name[256] = "";
  pcoord_store_options_t options = rank_options((1 << 20) - 1, 1 << 20);
  options.job = memset(name, 'j', 255);
  pcoord_store_t *store;
  CHECK_OK(pcoord_store_connect(address, &options, T, &store));
  CHECK_ERROR(pcoord_store_barrier(store, "b", 1), PCOORD_ERR_TIMEOUT, "ranks 0-1048574");
  options.world_size++;
  CHECK_ERROR(pcoord_store_connect(address, &options, T, &store), PCOORD_ERR_LIMIT, "1048577");
}
