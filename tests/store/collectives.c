// Barriers, broadcasts, gathers and subgroups.
#include "rig.h"

enum { RANKS = 6 };

static void reuse_one_name(pcoord_store_t *store, uint32_t rank) {
  for (uint32_t round = 0; round < 100; round++) {
    int64_t arrived;
    CHECK_OK(pcoord_store_add(store, "arrived", 1, T, NULL));
    CHECK_OK(pcoord_store_barrier(store, "same", T));
    CHECK_OK(pcoord_store_add(store, "arrived", 0, T, &arrived));
    CHECK_EQ(arrived, (round + 1) * RANKS);

    uint32_t root = round % RANKS, word = rank == root ? round : 0, all[RANKS];
    CHECK_OK(pcoord_store_broadcast(store, "same", root, &word, sizeof word, T));
    CHECK_EQ(word, round);
    all[rank] = round + rank;
    CHECK_OK(pcoord_store_allgather(store, "same", &all[rank], sizeof *all, all, T));
    for (uint32_t peer = 0; peer < RANKS; peer++) CHECK_EQ(all[peer], round + peer);
  }
  CHECK_OK(pcoord_store_allgather(store, "same", NULL, 0, NULL, T));
}

TEST(a_name_serves_round_after_round) {
  start_server(NULL);
  run_ranks(RANKS, reuse_one_name);
}

static void gather_unequal(pcoord_store_t *store, uint32_t rank) {
  enum { UNIT = 300001 };
  char *mine = memset(malloc(RANKS * UNIT), 'a' + (int)rank, RANKS * UNIT);
  const pcoord_buffers_t *all;
  CHECK_OK(pcoord_store_allgatherv(store, "v", mine, rank * UNIT, T, &all));
  CHECK_EQ(all->count, RANKS);
  for (uint32_t peer = 0; peer < RANKS; peer++) {
    CHECK_EQ(all->items[peer]->len, peer * UNIT);
    CHECK_EQ(strspn(all->items[peer]->data, (char[]){(char)('a' + peer), 0}), peer * UNIT);
  }
  pcoord_buffers_release(all);
  free(mine);
}

TEST(allgatherv_carries_unequal_lengths) {
  start_server(NULL);
  run_ranks(RANKS, gather_unequal);
}

static void reduce_in_place(pcoord_store_t *store, uint32_t rank) {
  enum { MOST = 16384 };
  float *floats = malloc((MOST + 1) * sizeof *floats);
  // In any order, a running total would lose the small terms.
  for (int i = 0; i < MOST; i++) floats[i] = rank == 0 ? 1e30f : rank == 5 ? -1e30f : (float)i;
  const uint32_t type = PCOORD_TYPE_FLOAT32, sum = PCOORD_REDUCE_SUM;
  CHECK_ERROR(pcoord_store_allreduce(store, "r", floats, MOST + 1, type, sum, floats, T),
              PCOORD_ERR_LIMIT, "count is 16385, and the limit is 16384 elements of float32");
  CHECK_OK(pcoord_store_allreduce(store, "r", floats, MOST, type, sum, floats, T));
  for (int i = 0; i < MOST; i++) CHECK(floats[i] == 4.0f * (float)i);
  free(floats);

  int32_t counts[] = {1, INT32_MAX};
  CHECK_ERROR(pcoord_store_allreduce(store, "r", counts, 2, PCOORD_TYPE_INT32, sum, counts, T),
              PCOORD_ERR_LIMIT, "index 1, 12884901882, does not fit in int32");
  CHECK_EQ(counts[0], 1);
}

TEST(allreduce_is_exact_up_to_its_limit) {
  start_server(NULL);
  run_ranks(RANKS, reduce_in_place);
}

static void disagree(pcoord_store_t *store, uint32_t rank) {
  char data[8] = "", all[8 * RANKS];
  bool odd = rank == 4;
  CHECK_ERROR(
      odd ? pcoord_store_barrier(store, "x", T) : pcoord_store_broadcast(store, "x", 0, data, 8, T),
      PCOORD_ERR_INVALID, "but rank 4 called barrier");
  CHECK_ERROR(pcoord_store_broadcast(store, "x", odd, data, 8, T), PCOORD_ERR_INVALID, "root 1");
  CHECK_ERROR(pcoord_store_broadcast(store, "x", 0, data, 8 - odd, T), PCOORD_ERR_INVALID,
              "7 bytes");
  CHECK_ERROR(pcoord_store_allgather(store, "x", data, 8 - odd, all, T), PCOORD_ERR_INVALID,
              "7 bytes");
  CHECK_OK(pcoord_store_barrier(store, "x", T));
}

TEST(a_mismatch_is_invalid_for_all) {
  start_server(NULL);
  run_ranks(RANKS, disagree);
}

TEST(a_timeout_lists_the_absent_and_withdraws_the_arrival) {
  start_server(NULL);
  pcoord_store_t *waiting = join(3, 8), *hasty = join(0, 8);
  block_in(waiting, barrier_forever);
  set_text(waiting, "its arrival", "is ahead of this");
  CHECK_ERROR(pcoord_store_barrier(hasty, "k", 20), PCOORD_ERR_TIMEOUT,
              "barrier \"k\": timed out waiting for ranks 1-2, 4-7 of 8");

  start_server(NULL);
  pcoord_store_t *first = join(0, 2), *second = join(1, 2);
  CHECK_ERROR(pcoord_store_barrier(first, "k", 0), PCOORD_ERR_TIMEOUT, "for rank 1 of 2");
  CHECK_ERROR(pcoord_store_barrier(second, "k", 20), PCOORD_ERR_TIMEOUT, "for rank 0 of 2");
  blocked_t *retry = block_in(first, barrier_forever);
  CHECK_ERROR(pcoord_store_barrier(first, "k", T), PCOORD_ERR_INVALID, "another thread");
  CHECK_OK(pcoord_store_barrier(second, "k", T));
  pcoord_store_destroy(second);
  check_ends_with(retry, PCOORD_OK, "");
}

static void split_in_two(pcoord_store_t *store, uint32_t rank) {
  // Ranks 0, 2 and 4 make one subgroup, and 1 and 3 another, both in reverse order.
  int32_t color = rank == 5 ? PCOORD_NO_COLOR : (int32_t)rank % 2;
  pcoord_store_t *half, *alone, *view;
  CHECK_OK(pcoord_store_split(store, "halves", color, -(int32_t)rank, T, &half));
  CHECK((half == NULL) == (rank == 5));
  if (!half) return;
  uint32_t size = pcoord_store_world_size(half), place = pcoord_store_rank(half);
  CHECK(size == 3 - rank % 2 && place == size - 1 - rank / 2);

  for (int round = 0; round < 50; round++) {
    char id[128] = "", expected[128];
    snprintf(expected, sizeof expected, "color %d, round %d", color, round);
    if (place == 0) strcpy(id, expected);
    CHECK_OK(pcoord_store_broadcast(half, "id", 0, id, sizeof id, T));
    CHECK(strcmp(id, expected) == 0);
  }
  if (place == 0) set_text(half, "k", color ? "odd" : "even");
  check_text(half, "k", color ? "odd" : "even");
  const pcoord_buffers_t *keys;
  CHECK_OK(pcoord_store_list(store, "", T, &keys));
  CHECK_EQ(keys->count, 0);
  pcoord_buffers_release(keys);

  CHECK_OK(pcoord_store_view(half, "v/", &view));
  CHECK_OK(pcoord_store_split(view, "again", (int32_t)place, 0, T, &alone));
  pcoord_store_destroy(half);
  CHECK_STATUS(pcoord_store_barrier(view, "b", T), PCOORD_ERR_CLOSED);
  CHECK_OK(pcoord_store_barrier(alone, "b", T));
  pcoord_store_destroy(alone);
  pcoord_store_destroy(view);
}

TEST(subgroups_work_at_once_with_no_cross_talk) {
  start_server(NULL);
  run_ranks(RANKS, split_in_two);
}
