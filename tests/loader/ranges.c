// Loaders over an index range.
#include <pthread.h>
#include <unistd.h>

#include "sampler.h"

TEST(an_epoch_has_every_sample_and_workers_persist) {
  setup_t *setup = new_setup(101);
  pcoord_loader_t *loader = create_loader(setup);
  int inits = stage->inits;
  uint64_t batches;
  CHECK_OK(pcoord_loader_batches(loader, &batches));
  CHECK_EQ(batches, 13);
  for (int epoch = 0; epoch < 100; epoch++) {
    record_t seen = record(loader, epoch, 0);
    CHECK(seen.batches == 13 && seen.count == 101 && seen.bad == 0);
    for (size_t i = 0; i < 101; i++) CHECK_EQ(seen.samples[i].index, i);
  }
  CHECK_EQ(stage->inits, inits);
  pcoord_loader_destroy(loader);
}

TEST(samples_and_seeds_differ_by_epoch_and_rank_but_not_by_workers) {
  setup_t *setup = new_setup(200);
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
  setup->options.world_size = 2;
  static record_t runs[4];
  for (int run = 0; run < 4; run++) {
    setup->options.rank = run % 2;
    setup->pool.workers = 1;
    runs[run] = record_anew(setup, run / 2, 0);
    setup->pool.workers = 8;
    record_t again = record_anew(setup, run / 2, 0);
    CHECK(again.count == 100 && same_samples(again.samples, runs[run].samples, 100));
  }
  int unmoved = 0;
  for (int i = 0; i < 100; i++) unmoved += runs[0].samples[i].index == runs[2].samples[i].index;
  CHECK(unmoved < 10);
  for (int a = 0; a < 400; a++)
    for (int b = 0; b < a; b++) {
      sample_t first = runs[a / 100].samples[a % 100], second = runs[b / 100].samples[b % 100];
      CHECK(first.seed != second.seed && (a / 200 != b / 200 || first.index != second.index));
    }
}

TEST(a_resumed_epoch_has_the_same_samples_and_seeds) {
  setup_t *setup = new_setup(300);
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
  setup->options.on_bad = PCOORD_BAD_REPLACE;
  setup->plot.fail_every = 7;
  setup->pool.seed = 99;
  pcoord_loader_t *loader = create_loader(setup);
  record(loader, 0, 0);
  record_t whole = record(loader, 1, 0);
  CHECK_EQ(record(loader, 1, 38).batches, 0);
  CHECK_ERROR(pcoord_loader_start(loader, 1, 39), PCOORD_ERR_INVALID, "an epoch has 38 batches");
  pcoord_loader_destroy(loader);
  record_t rest = record_anew(setup, 1, 10);
  CHECK(rest.count == 220 && same_samples(rest.samples, whole.samples + 80, 220));
  setup->pool.seed = 100;
  CHECK(!same_samples(record_anew(setup, 1, 10).samples, rest.samples, 220));
}

TEST(every_rank_gets_as_many_batches) {
  const uint32_t flags[] = {0, PCOORD_LOADER_NO_REPEAT, PCOORD_LOADER_DROP_LAST};
  const size_t batches[] = {3, 3, 2}, totals[] = {51, 49, 48};
  for (int choice = 0; choice < 3; choice++) {
    size_t total = 0;
    for (uint32_t rank = 0; rank < 3; rank++) {
      setup_t *setup = new_setup(49);
      setup->options.flags = flags[choice];
      setup->options.rank = rank;
      setup->options.world_size = 3;
      record_t seen = record_anew(setup, 0, 0);
      CHECK_EQ(seen.batches, batches[choice]);
      total += seen.count;
    }
    CHECK_EQ(total, totals[choice]);
  }
}

TEST(an_early_restart_leaks_nothing_into_the_new_epoch) {
  setup_t *setup = new_setup(100);
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
  pcoord_loader_t *loader = create_loader(setup);
  record_t expected = record(loader, 0, 0);
  for (int round = 1; round < 200; round++) {
    CHECK_OK(pcoord_loader_start(loader, round, 0));
    const pcoord_batch_t *held = round % 2 ? next_batch(loader) : NULL;
    sample_t before[8];
    if (held) memcpy(before, held->data, sizeof before);
    record_t seen = record(loader, 0, 0);
    CHECK(seen.count == 100 && same_samples(seen.samples, expected.samples, 100));
    CHECK(!held || (held->epoch == (uint64_t)round && same_samples(held->data, before, 8)));
    pcoord_batch_release(held);
  }
  pcoord_loader_destroy(loader);
}

static void *take_first_of_epoch_one(void *loader) {
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_next(loader, PATIENCE_MS, &batch));
  CHECK_EQ(batch->epoch, 1);
  return (void *)batch;
}

TEST(a_sample_of_a_dropped_epoch_keeps_its_buffer_until_it_ends) {
  setup_t *setup = new_setup(16);
  setup->plot.hold_at = 3;
  setup->pool.depth = 1;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  pthread_t consumer;
  pthread_create(&consumer, NULL, take_first_of_epoch_one, loader);
  EVENTUALLY(stage->holding == 1);
  const pcoord_batch_t *batch;
  CHECK_ERROR(pcoord_loader_next(loader, 5, &batch), PCOORD_ERR_TIMEOUT, "in worker");
  CHECK_OK(pcoord_loader_start(loader, 1, 1));
  stage->go = 1;
  pthread_join(consumer, (void **)&batch);
  for (size_t i = 0; i < 8; i++) CHECK_EQ(((sample_t *)batch->data)[i].index, 8 + i);
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}

TEST(a_bad_sample_is_named_and_zeroed_and_does_not_cost_its_batch) {
  setup_t *setup = new_setup(16);
  setup->plot = (plot_t){.fail_every = 13, .crash_at = 10, .short_at = 15};
  strcpy(setup->plot.stage, open_stage());
  setup->pool.depth = 1;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  pcoord_batch_release(next_batch(loader));
  const pcoord_batch_t *batch = next_batch(loader);
  CHECK(batch->count == 8 && batch->bad_count == 2);
  const pcoord_bad_sample_t *crashed = batch->bad[0], *failed = batch->bad[1];
  CHECK(crashed->index == 10 && crashed->position == 2 && failed->index == 13 &&
        failed->position == 5);
  CHECK(failed->status == PCOORD_ERR_FAILED && strcmp(failed->error, "unreadable") == 0);
  if (variant_mode() == PCOORD_POOL_PROCESSES) {
    CHECK_EQ(crashed->status, PCOORD_ERR_CRASHED);
    CHECK_CONTAINS(crashed->error, "SIGABRT");
  }
  const sample_t *samples = batch->data;
  for (size_t i = 0; i < 8; i++) {
    CHECK_EQ(batch->indices[i], 8 + i);
    if (i == 2 || i == 5)
      CHECK(batch->lens[i] == 0 && same_samples(&samples[i], &(sample_t){0}, 1));
    else if (i == 7)
      CHECK(batch->lens[i] == 8 && same_samples(&samples[i], &(sample_t){.index = 15}, 1));
    else
      CHECK_EQ(samples[i].input, 8 + i);
  }
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}

TEST(bad_samples_are_skipped_or_replaced_and_never_end_the_epoch) {
  setup_t *setup = new_setup(100);
  setup->plot.fail_every = 3;
  setup->plot.crash_at = 98;
  setup->options.on_bad = PCOORD_BAD_SKIP;
  record_t seen = record_anew(setup, 0, 0);
  CHECK(seen.batches == 13 && seen.count == 65 && seen.bad == 35);
  for (size_t i = 1; i < seen.count; i++) CHECK(seen.samples[i - 1].index < seen.samples[i].index);
  setup->options.on_bad = PCOORD_BAD_REPLACE;
  seen = record_anew(setup, 0, 0);
  CHECK(seen.batches == 13 && seen.count == 100 && seen.bad >= 35);
  for (size_t i = 0; i < 100; i++) {
    CHECK(seen.samples[i].index % 3 != 0);
    CHECK(seen.samples[i].index == i || i % 3 == 0 || i == 98);
  }
  setup->plot.fail_every = 1;
  seen = record_anew(setup, 0, 0);
  CHECK(seen.batches == 13 && seen.count == 0);
}

TEST(batches_are_prefetched_into_one_arena_that_outlives_the_loader) {
  setup_t *setup = new_setup(100);
  setup->pool.depth = 3;
  pcoord_loader_t *loader = create_loader(setup);
  void *base;
  size_t len;
  CHECK_OK(pcoord_loader_arena(loader, &base, &len));
  CHECK((uintptr_t)base % getpagesize() == 0);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  if (!is_inline()) EVENTUALLY(stage->runs == 24);
  const pcoord_batch_t *held[4];
  for (int i = 0; i < 3; i++) {
    char *data = (held[i] = next_batch(loader))->data;
    CHECK(data >= (char *)base && data + 8 * sizeof(sample_t) <= (char *)base + len &&
          (uintptr_t)data % 64 == 0);
  }
  CHECK_ERROR(pcoord_loader_next(loader, PCOORD_FOREVER, &held[3]), PCOORD_ERR_LIMIT,
              "all 3 batches");
  const pcoord_pool_stats_t *stats;
  CHECK_OK(pcoord_loader_stats(loader, &stats));
  CHECK(stats->depth == 3 && stats->held == 3 && stats->delivered == 24 && stage->runs == 24);
  pcoord_pool_stats_release(stats);
  pcoord_loader_destroy(loader);
  for (int i = 0; i < 3; i++) {
    CHECK(((sample_t *)held[i]->data)[7].index == 8u * i + 7 && held[i]->indices[7] == 8u * i + 7);
    pcoord_batch_release(held[i]);
  }
  CHECK_EQ(pcoord_mappings(), 0);
}

// The consumer of such quick batches waits for later ones too.
TEST(batches_come_when_the_brief_samples_after_them_turn_long) {
  for (uint32_t batch_size = 32; batch_size <= 2048; batch_size *= 2) {
    setup_t *setup = new_setup(1000000);
    setup->options.batch_size = batch_size;
    setup->pool.depth = 4;
    setup->plot.hang_from = 50 * batch_size;
    pcoord_loader_t *loader = create_loader(setup);
    CHECK_OK(pcoord_loader_start(loader, 0, 0));
    for (uint64_t number = 0; number < 50; number++) {
      const pcoord_batch_t *batch = next_batch(loader);
      CHECK(batch->number == number && batch->count == batch_size && batch->bad_count == 0);
      pcoord_batch_release(batch);
    }
    pcoord_loader_destroy(loader);
  }
}

static void *release_batch(void *batch) {
  pcoord_batch_release(batch);
  return NULL;
}

TEST(next_blocks_for_a_release_elsewhere) {
  setup_t *setup = new_setup(800);
  setup->pool.depth = 1;
  setup->pool.flags = PCOORD_POOL_RELEASE_ELSEWHERE;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  const pcoord_batch_t *batch = next_batch(loader);
  for (uint64_t number = 1; number < 100; number++) {
    pthread_t thread;
    pthread_create(&thread, NULL, release_batch, (void *)batch);
    batch = next_batch(loader);
    CHECK_EQ(batch->number, number);
    pthread_join(thread, NULL);
  }
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}

TEST(bad_arguments_are_named) {
  pcoord_loader_t *loader;
#define CHECK_REFUSED(change, status, part)                                       \
  do {                                                                            \
    setup_t *setup = new_setup(10);                                               \
    setup->change;                                                                \
    CHECK_ERROR(pcoord_loader_create(&setup->options, 0, &loader), status, part); \
  } while (0)
  CHECK_REFUSED(options.size = 56, PCOORD_ERR_INVALID, "options.size");
  CHECK_REFUSED(options.pool = NULL, PCOORD_ERR_INVALID, "options.pool");
  CHECK_REFUSED(pool.mode = 9, PCOORD_ERR_INVALID, "options.pool.mode");
  CHECK_REFUSED(pool.max_output = 1, PCOORD_ERR_INVALID, "max_output");
  CHECK_REFUSED(options.samples = 0, PCOORD_ERR_INVALID, "options.samples");
  CHECK_REFUSED(options.samples = UINT64_MAX, PCOORD_ERR_LIMIT, "the limit is");
  CHECK_REFUSED(options.source = &PCOORD_OPTIONS(pcoord_source_t), PCOORD_ERR_INVALID, "both");
  CHECK_REFUSED(options.sample_size = 0, PCOORD_ERR_INVALID, "sample_size");
  CHECK_REFUSED(options.sample_size = SIZE_MAX / 3, PCOORD_ERR_LIMIT, "bytes");
  CHECK_REFUSED(options.batch_size = UINT32_MAX, PCOORD_ERR_LIMIT, "the limit is");
  CHECK_REFUSED(options.rank = 1, PCOORD_ERR_INVALID, "rank is 1");
  CHECK_REFUSED(options.flags = 8, PCOORD_ERR_INVALID, "options.flags");
  CHECK_REFUSED(options.on_bad = 3, PCOORD_ERR_INVALID, "options.on_bad");
  loader = create_loader(new_setup(10));
  const pcoord_batch_t *batch;
  CHECK_ERROR(pcoord_loader_next(loader, 0, &batch), PCOORD_ERR_INVALID,
              "no epoch has been started");
  CHECK_ERROR(pcoord_loader_start(NULL, 0, 0), PCOORD_ERR_INVALID, "loader is NULL");
  CHECK_OK(pcoord_loader_shutdown(loader, PATIENCE_MS));
  CHECK_STATUS(pcoord_loader_start(loader, 0, 0), PCOORD_ERR_CLOSED);
  pcoord_loader_destroy(loader);
  pcoord_loader_destroy(NULL);
  pcoord_batch_release(NULL);
}

static void *take_without_limit(void *loader) {
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_next(loader, PCOORD_FOREVER, &batch));
  return (void *)batch;
}

TEST(a_batch_is_delivered_when_an_early_sample_is_the_last_to_end) {
  setup_t *setup = new_setup(16);
  setup->plot.hold_at = 1;
  setup->plot.hang_from = 8;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  pthread_t consumer;
  pthread_create(&consumer, NULL, take_without_limit, loader);
  EVENTUALLY(stage->holding == (is_inline() ? 1 : 2));
  usleep(20000);  // Either order is right; this makes it likely that the consumer is asleep.
  stage->go = 1;
  void *batch;
  pthread_join(consumer, &batch);
  CHECK_EQ(((pcoord_batch_t *)batch)->count, 8);
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}
