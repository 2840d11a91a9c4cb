// Pools and loaders at each of their limits and defaults, and just beyond.
#include <sys/resource.h>

#include "../loader/sampler.h"

enum { MIB = 1 << 20, DEEPEST = 1 << 20 };

TEST(a_pool_has_1024_workers) {
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  limit.rlim_cur = limit.rlim_max;
  CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  if (limit.rlim_max < 8192) exit(77);
  pcoord_pool_options_t options = puppet_options();
  options.workers = 1024;
  pcoord_pool_t *pool = create(&options);
  CHECK(stage->inits == 1024 && stats_of(pool).depth == 4096);
  for (int tag = 0; tag < 4096; tag++) submit(pool, tag, SLEEP, 1000);
  for (int tag = 0; tag < 4096; tag++) take_tag(pool);
  pcoord_pool_destroy(pool);
}

TEST(a_pool_holds_1048576_results) {
  pcoord_pool_options_t options = puppet_options();
  pcoord_pool_t *pool;
  options.max_output = 8;
  options.depth = DEEPEST + 1;
  CHECK_ERROR(pcoord_pool_create(&options, 0, &pool), PCOORD_ERR_LIMIT, "the limit is 1048576");
  options.depth = DEEPEST;
  pool = create(&options);
  static uint64_t tags[DEEPEST + 1];
  static const pcoord_result_t *held[DEEPEST];
  size_t count;
  CHECK_OK(pcoord_pool_submit_many(pool, tags, NULL, NULL, DEEPEST + 1, PATIENCE_MS, NULL));
  CHECK_OK(pcoord_pool_wait_many(pool, DEEPEST, DEEPEST, PATIENCE_MS, held, &count));
  CHECK_ERROR(pcoord_pool_wait(pool, 0, held), PCOORD_ERR_LIMIT, "holds 1048576 results");
  pcoord_pool_destroy(pool);
}

TEST(by_default_an_output_has_1_mib_and_an_arena_256) {
  const size_t depths[][2] = {{32 * MIB, 8}, {128 * MIB, 4}, {0, 16}};
  pcoord_pool_options_t options = puppet_options();
  pcoord_pool_t *pool = NULL;
  for (int i = 0; i < 3; i++) {
    pcoord_pool_destroy(pool);
    options.max_output = depths[i][0];
    pool = create(&options);
    CHECK_EQ(stats_of(pool).depth, depths[i][1]);
  }
  submit(pool, 0, FILL, MIB);
  check_pattern(take(pool, PCOORD_OK), MIB);
  submit(pool, 1, FILL, MIB + 1);
  take(pool, PCOORD_ERR_LIMIT);
  pcoord_pool_destroy(pool);
}

static int fail_with_input(pcoord_task_t *task) { return pcoord_fail(task->input); }
static const pcoord_worker_t failer = {sizeof failer, "failer", fail_with_input, NULL, NULL};
BEFORE_MAIN(register_failer) { CHECK_OK(pcoord_register(&failer)); }

TEST(an_error_message_is_cut_shorter_in_a_deeper_pool) {
  const uint32_t lens[][2] = {{1024, 4095}, {16384, 255}};
  static char message[5000];
  memset(message, '#', sizeof message);
  pcoord_pool_options_t options = puppet_options();
  options.worker = &failer;
  for (int i = 0; i < 2; i++) {
    options.depth = lens[i][0];
    pcoord_pool_t *pool = create(&options);
    CHECK_OK(pcoord_pool_submit(pool, 0, message, sizeof message, PATIENCE_MS));
    CHECK_EQ(strspn(strchr(take(pool, PCOORD_ERR_FAILED)->error, '#'), "#"), lens[i][1]);
    pcoord_pool_destroy(pool);
  }
}

TEST(by_default_a_loader_has_4_batches_or_2_large_ones) {
  for (int large = 0; large < 2; large++) {
    setup_t *setup = new_setup(8);
    if (large) setup->options.sample_size = 16 * MIB;
    pcoord_loader_t *loader = create_loader(setup);
    const pcoord_pool_stats_t *stats;
    CHECK_OK(pcoord_loader_stats(loader, &stats));
    CHECK_EQ(stats->depth, large ? 2 : 4);
    pcoord_pool_stats_release(stats);
    pcoord_loader_destroy(loader);
  }
}

TEST(a_loader_holds_1048576_samples) {
  setup_t *setup = new_setup(DEEPEST + 1);
  pcoord_loader_t *loader;
  setup->options.batch_size = 1024;
  setup->pool.depth = 1025;
  CHECK_ERROR(pcoord_loader_create(&setup->options, 0, &loader), PCOORD_ERR_LIMIT, "1048576");
  setup->pool.depth = 1024;
  loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  for (int i = 0; i < 1024; i++) CHECK_EQ(next_batch(loader)->indices[0], 1024 * i);
  const pcoord_batch_t *batch;
  CHECK_STATUS(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_ERR_LIMIT);
  pcoord_loader_destroy(loader);
}

TEST(the_longest_epoch_has_its_last_batch) {
  const uint64_t most = (UINT64_C(1) << 62) - 1;
  setup_t *setup = new_setup(most + 1);
  pcoord_loader_t *loader;
  CHECK_ERROR(pcoord_loader_create(&setup->options, 0, &loader), PCOORD_ERR_LIMIT, "samples");
  setup->options.samples = most;
  record_t last = record_anew(setup, 0, most / 8);
  CHECK(last.count == 7 && last.samples[6].index == most - 1);
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
  CHECK_EQ(record_anew(setup, 0, most / 8).count, 7);
}
