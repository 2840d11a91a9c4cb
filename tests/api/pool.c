// Bad arguments to workers, pools and loaders.
#include "refusals.h"

WORKER(answer) {
  FALLS_BACK(pcoord_task_output(NULL, 1), NULL, "task");
  FALLS_BACK(pcoord_task_field(NULL, 0, 1), NULL, "task");
  FALLS_BACK(pcoord_task_cancelled(NULL), true, "task");
  char *output = pcoord_task_output(task, task->tag == UINT64_MAX ? SIZE_MAX : 1);
  if (!output) return pcoord_fail(NULL);
  *output = 42;
  return 0;
}

static int other_run(pcoord_task_t *task) { return task == NULL; }

static pcoord_pool_t *pool;
static pcoord_loader_t *loader;
static const pcoord_result_t *result;
static const pcoord_pool_stats_t *stats;
static void *base;
static size_t count;

static pcoord_pool_options_t pool_options(uint32_t mode) {
  pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
  options.worker = &answer;
  options.mode = mode;
  options.workers = 1;
  return options;
}

TEST(worker_arguments) {
  pcoord_worker_t good = {.size = sizeof good, .name = "fresh", .run = other_run};
  REFUSES(pcoord_register(NULL), INVALID, "worker");
  REFUSES_BAD_SIZES(good, "worker", pcoord_register(sized));
#define WORKER_FIELD(field, value, status) \
  WITH_FIELD(good, field, value, REFUSES(pcoord_register(&changed), status, #field))
  WORKER_FIELD(name, NULL, INVALID);
  WORKER_FIELD(name, "", INVALID);
  WORKER_FIELD(name, NOT_UTF8, INVALID);
  WORKER_FIELD(name, long_text(257), LIMIT);
  WORKER_FIELD(run, NULL, INVALID);
  CHECK_OK(pcoord_register(GROWN(good)));
  pcoord_dispatch();
  CHECK_EQ(pcoord_fail(NULL), 1);
}

// Pools and loaders read the same struct, so `create` makes either from `&changed`.
#define CHECK_POOL_OPTIONS(good, name, create)                                                   \
  do {                                                                                           \
    pcoord_pool_options_t changed = (good);                                                      \
    REFUSES_BAD_SIZES(answer, name ".worker", (changed.worker = sized, create));                 \
    POOL_FIELD(good, worker, NULL, create, INVALID, name ".worker");                             \
    POOL_FIELD(good, worker, &(pcoord_worker_t){.size = sizeof answer}, create, INVALID, "run"); \
    POOL_FIELD(good, mode, 3, create, INVALID, name ".mode");                                    \
    POOL_FIELD(good, workers, 1025, create, LIMIT, "workers");                                   \
    POOL_FIELD(good, workers, UINT32_MAX, create, LIMIT, "workers");                             \
    POOL_FIELD(good, depth, UINT32_MAX, create, LIMIT, "depth");                                 \
    POOL_FIELD(good, flags, NOT_A_FLAG, create, INVALID, name ".flags");                         \
    POOL_FIELD(good, config_len, 1, create, INVALID, name ".config");                            \
    WITH_BAD_MS(POOL_FIELD(good, task_timeout_ms, bad, create, INVALID, "task_timeout_ms"));     \
    POOL_FIELD(good, max_memory, 1, create, LIMIT, "memory budget");                             \
    POOL_FIELD(good, max_memory_text, "lots", create, INVALID, name ".max_memory_text");         \
    POOL_FIELD(good, max_memory_text, NOT_UTF8, create, INVALID, name ".max_memory_text");       \
    changed = (good);                                                                            \
    changed.max_restarts = 1;                                                                    \
    changed.flags = PCOORD_POOL_NO_RESTART;                                                      \
    REFUSES(create, INVALID, "max_restarts");                                                    \
    CHECK_CONTAINS(pcoord_last_error(), "PCOORD_POOL_NO_RESTART");                               \
    changed = (good);                                                                            \
    changed.config = "";                                                                         \
    changed.config_len = SIZE_MAX;                                                               \
    REFUSES(create, INVALID, name ".config");                                                    \
  } while (0)

#define POOL_FIELD(good, field, value, create, status, named) \
  WITH_FIELD(good, field, value, REFUSES(create, status, named))

TEST(pool_options) {
  CLEARS(pool, pcoord_pool_create(NULL, 0, &pool), INVALID, "options");
  for (uint32_t mode = PCOORD_POOL_THREADS; mode <= PCOORD_POOL_INLINE; mode++) {
    pcoord_pool_options_t good = pool_options(mode);
    WITH_BAD_MS(CLEARS(pool, pcoord_pool_create(&good, bad, &pool), INVALID, "timeout_ms"));
    REFUSES(pcoord_pool_create(&good, 0, NULL), INVALID, "out");
    FILLING(pool, 0, REFUSES_BAD_SIZES(good, "options", pcoord_pool_create(sized, 0, &pool)));
#define CREATE_POOL pcoord_pool_create(&changed, PATIENCE_MS, &pool)
    FILLING(pool, 0, CHECK_POOL_OPTIONS(good, "options", CREATE_POOL));
    POOL_FIELD(good, max_output, SIZE_MAX, CREATE_POOL, LIMIT, "bytes of results");
    if (mode == PCOORD_POOL_PROCESSES) {
      POOL_FIELD(good, user, &good, CREATE_POOL, INVALID, "user");
      POOL_FIELD(good, env, LIST("=1"), CREATE_POOL, INVALID, "env");
    } else {
      POOL_FIELD(good, task_timeout_ms, 1, CREATE_POOL, UNSUPPORTED, "task_timeout_ms");
    }
  }
}

static void refuse_bad_submissions(void) {
  uint64_t tags[] = {0};
  const void *inputs[] = {"v"};
  size_t lens[] = {1};
  REFUSES(pcoord_pool_submit(NULL, 0, "v", 1, 0), INVALID, "pool");
  WITH_BAD_MS(REFUSES(pcoord_pool_submit(pool, 0, "v", 1, bad), INVALID, "timeout_ms"));
  WITH_BAD_BYTES({
    const void *input = bytes;
    REFUSES(pcoord_pool_submit(pool, 0, input, len, 0), INVALID, "input");
    CLEARS(count, pcoord_pool_submit_many(pool, tags, &input, &len, 1, 0, &count), INVALID,
           "an entry of inputs");
  });
  CLEARS(count, pcoord_pool_submit_many(NULL, tags, inputs, lens, 1, 0, &count), INVALID, "pool");
  CLEARS(count, pcoord_pool_submit_many(pool, tags, inputs, lens, SIZE_MAX, 0, &count), INVALID,
         "tags");
  CLEARS(count, pcoord_pool_submit_many(pool, NULL, inputs, lens, 1, 0, &count), INVALID, "tags");
  CLEARS(count, pcoord_pool_submit_many(pool, tags, NULL, lens, 1, 0, &count), INVALID, "inputs");
  CLEARS(count, pcoord_pool_submit_many(pool, tags, inputs, NULL, 1, 0, &count), INVALID, "lens");
  WITH_BAD_MS(CLEARS(count, pcoord_pool_submit_many(pool, tags, inputs, lens, 1, bad, &count),
                     INVALID, "timeout_ms"));
  CHECK_OK(pcoord_pool_submit_many(pool, NULL, NULL, NULL, 0, 0, NULL));
}

static void refuse_bad_waits(void) {
  CLEARS(result, pcoord_pool_wait(NULL, 0, &result), INVALID, "pool");
  WITH_BAD_MS(CLEARS(result, pcoord_pool_wait(pool, bad, &result), INVALID, "timeout_ms"));
  REFUSES(pcoord_pool_wait(pool, 0, NULL), INVALID, "out");
  CLEARS(count, pcoord_pool_wait_many(NULL, 1, 1, 0, &result, &count), INVALID, "pool");
  CLEARS(count, pcoord_pool_wait_many(pool, 0, 1, 0, &result, &count), INVALID, "min_count");
  CLEARS(count, pcoord_pool_wait_many(pool, SIZE_MAX, 1, 0, &result, &count), INVALID, "min_count");
  CLEARS(count, pcoord_pool_wait_many(pool, 1, 0, 0, &result, &count), INVALID, "max_count");
  CLEARS(count, pcoord_pool_wait_many(pool, 1, SIZE_MAX, 0, &result, &count), INVALID, "out");
  WITH_BAD_MS(CLEARS(count, pcoord_pool_wait_many(pool, 1, 1, bad, &result, &count), INVALID,
                     "timeout_ms"));
  CLEARS(count, pcoord_pool_wait_many(pool, 1, 1, 0, NULL, &count), INVALID, "out");
  REFUSES(pcoord_pool_wait_many(pool, 1, 1, 0, &result, NULL), INVALID, "count");
}

static void refuse_bad_questions(void) {
  int fd;
  CLEARS(count, pcoord_pool_outstanding(NULL, &count), INVALID, "pool");
  REFUSES(pcoord_pool_outstanding(pool, NULL), INVALID, "count");
  FALLS_BACK(pcoord_pool_workers(NULL), 0, "pool");
  GIVES_NO_FD(fd, pcoord_pool_fd(NULL, &fd), INVALID, "pool");
  REFUSES(pcoord_pool_fd(pool, NULL), INVALID, "fd");
  CLEARS(stats, pcoord_pool_stats(NULL, &stats), INVALID, "pool");
  REFUSES(pcoord_pool_stats(pool, NULL), INVALID, "out");
  FILLING(base, 0, CLEARS(count, pcoord_pool_arena(NULL, &base, &count), INVALID, "pool"));
  CLEARS(count, pcoord_pool_arena(pool, NULL, &count), INVALID, "base");
  CLEARS(base, pcoord_pool_arena(pool, &base, NULL), INVALID, "len");
  CHECK(pcoord_pool_suggest_workers(0, 0) >= 1 && pcoord_pool_suggest_workers(UINT64_MAX, 0) >= 1);
  CHECK_EQ(pcoord_pool_suggest_workers(1, UINT32_MAX), 1);
}

TEST(pool_arguments) {
  for (uint32_t mode = PCOORD_POOL_THREADS; mode <= PCOORD_POOL_INLINE; mode++) {
    pcoord_pool_options_t good = pool_options(mode);
    good.max_queued = good.max_memory = SIZE_MAX;
    good.max_restarts = UINT32_MAX;
    good.task_timeout_ms = mode == PCOORD_POOL_PROCESSES ? INT64_MAX : PCOORD_FOREVER;
    CHECK_OK(pcoord_pool_create(GROWN(good), INT64_MAX, &pool));
    CHECK_OK(pcoord_pool_submit(pool, 1, NULL, 0, INT64_MAX));
    refuse_bad_submissions();
    refuse_bad_waits();
    refuse_bad_questions();
    REFUSES(pcoord_pool_clear(NULL), INVALID, "pool");
    REFUSES(pcoord_pool_shutdown(NULL, 0), INVALID, "pool");
    WITH_BAD_MS(REFUSES(pcoord_pool_shutdown(pool, bad), INVALID, "grace_ms"));
    pcoord_result_release(NULL);
    pcoord_pool_stats_release(NULL);
    pcoord_pool_destroy(NULL);

    CHECK_OK(pcoord_pool_wait(pool, INT64_MAX, &result));
    CHECK(result->tag == 1 && result->len == 1 && *(char *)result->data == 42);
    pcoord_result_release(result);
    CHECK_OK(pcoord_pool_submit(pool, UINT64_MAX, NULL, 0, 0));
    CHECK_OK(pcoord_pool_wait(pool, PATIENCE_MS, &result));
    CHECK_EQ(result->status, LIMIT);
    CHECK_CONTAINS(result->error, "max_output");
    pcoord_result_release(result);
    CHECK_STATUS(pcoord_pool_wait(pool, 0, &result), PCOORD_DONE);
    CHECK_OK(pcoord_pool_shutdown(pool, INT64_MAX));
    pcoord_pool_destroy(pool);
  }
}

static int no_items(void *user, const void **data, size_t *len) {
  (void)user, (void)data, (void)len;
  return 0;
}

static pcoord_loader_options_t loader_options(const pcoord_pool_options_t *workers) {
  pcoord_loader_options_t options = PCOORD_OPTIONS(pcoord_loader_options_t);
  options.pool = workers;
  options.samples = 1;
  options.sample_size = 1;
  return options;
}

TEST(loader_options) {
  pcoord_pool_options_t workers = pool_options(PCOORD_POOL_THREADS);
  pcoord_loader_options_t good = loader_options(&workers), given = good;
  CLEARS(loader, pcoord_loader_create(NULL, 0, &loader), INVALID, "options");
  WITH_BAD_MS(CLEARS(loader, pcoord_loader_create(&good, bad, &loader), INVALID, "timeout_ms"));
  REFUSES(pcoord_loader_create(&good, 0, NULL), INVALID, "out");
  FILLING(loader, 0, REFUSES_BAD_SIZES(good, "options", pcoord_loader_create(sized, 0, &loader)));
#define CREATE_LOADER pcoord_loader_create(&given, PATIENCE_MS, &loader)
  REFUSES_BAD_SIZES(workers, "options.pool", (given.pool = sized, CREATE_LOADER));
  CHECK_POOL_OPTIONS(workers, "options.pool", (given.pool = &changed, CREATE_LOADER));
  POOL_FIELD(workers, max_output, SIZE_MAX, (given.pool = &changed, CREATE_LOADER), INVALID,
             "max_output");

#define LOADER_FIELD(field, value, status) \
  WITH_FIELD(good, field, value,           \
             CLEARS(loader, pcoord_loader_create(&changed, PATIENCE_MS, &loader), status, #field))
  pcoord_source_t source = {.size = sizeof source, .next = no_items};
  LOADER_FIELD(pool, NULL, INVALID);
  LOADER_FIELD(samples, 0, INVALID);
  LOADER_FIELD(samples, UINT64_MAX, LIMIT);
  LOADER_FIELD(source, &source, INVALID);
  LOADER_FIELD(sample_size, 0, INVALID);
  WITH_FIELD(good, sample_size, SIZE_MAX,
             REFUSES(pcoord_loader_create(&changed, 0, &loader), LIMIT, "bytes of results"));
  WITH_FIELD(good, batch_size, UINT32_MAX,
             REFUSES(pcoord_loader_create(&changed, 0, &loader), LIMIT, "4294967295 tasks"));
  LOADER_FIELD(rank, 1, INVALID);
  LOADER_FIELD(flags, NOT_A_FLAG, INVALID);
  LOADER_FIELD(flags, PCOORD_POOL_ORDERED, INVALID);
  POOL_FIELD(workers, flags, PCOORD_LOADER_SHUFFLE, (given.pool = &changed, CREATE_LOADER), INVALID,
             "flags");
  LOADER_FIELD(on_bad, 3, INVALID);
  LOADER_FIELD(reserved, 1, UNSUPPORTED);
  good.samples = 0;
  LOADER_FIELD(source, &(pcoord_source_t){.size = sizeof source}, INVALID);
  given = good;
  REFUSES_BAD_SIZES(source, "options.source", (given.source = sized, CREATE_LOADER));

  const pcoord_batch_t *batch;
  workers.max_queued = SIZE_MAX;
  given.source = GROWN(source);
  given.world_size = UINT32_MAX;
  CHECK_OK(CREATE_LOADER);
  CHECK_OK(pcoord_loader_start(loader, UINT64_MAX, UINT64_MAX));
  CHECK_STATUS(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_DONE);
  pcoord_loader_destroy(loader);
}

#define ONE(type, ...) ((const type *const[]){&(type){.size = sizeof(type), __VA_ARGS__}, NULL})
#define NONE(type) ((const type *const[]){NULL})
#define LOADER_SAYS(field, value, status, named) \
  WITH_FIELD(good, field, value, REFUSES(pcoord_loader_create(&changed, 0, &loader), status, named))

static int no_choice(void *user, uint64_t epoch, uint64_t step, uint64_t seed, uint64_t *indices,
                     size_t *len) {
  return user || epoch || step || seed || indices || len;
}

TEST(loader_steps_fields_and_data_sets) {
  pcoord_pool_options_t workers = pool_options(PCOORD_POOL_THREADS);
  pcoord_loader_options_t good = loader_options(&workers), given = good;
  pcoord_sampler_t sampler = {.size = sizeof sampler, .choose = no_choice};
  LOADER_FIELD(global_batch_size, UINT64_C(1) << 32, LIMIT);
  LOADER_FIELD(reserved2, 1, UNSUPPORTED);
  LOADER_FIELD(sequence_length, 1, INVALID);
  LOADER_FIELD(flags, PCOORD_LOADER_PACK, INVALID);
  LOADER_FIELD(tokens, ONE(pcoord_tokens_t, .path = "x"), INVALID);
  LOADER_FIELD(datasets, ONE(pcoord_dataset_t, .samples = 1), INVALID);
  LOADER_FIELD(fields, ONE(pcoord_field_t, .sample_size = 1), INVALID);
  LOADER_SAYS(sampler, &sampler, INVALID, "global_batch_size");
  LOADER_FIELD(sampler, &(pcoord_sampler_t){.size = sizeof sampler}, INVALID);
  REFUSES_BAD_SIZES(sampler, "options.sampler", (given.sampler = sized, CREATE_LOADER));

  good.sample_size = 0;
  LOADER_FIELD(fields, NONE(pcoord_field_t), INVALID);
  LOADER_SAYS(fields, ONE(pcoord_field_t, .flags = 1), INVALID, "sample_size of field 0");
  LOADER_SAYS(fields, ONE(pcoord_field_t, .flags = 2), INVALID, "fields[0].flags");
  LOADER_SAYS(fields, ONE(pcoord_field_t, .reserved = 1), UNSUPPORTED, "fields[0].reserved");
  const pcoord_field_t huge = {.size = sizeof huge, .sample_size = SIZE_MAX};
  LOADER_SAYS(fields, ((const pcoord_field_t *[]){&huge, &huge, NULL}), LIMIT, "bytes of results");

  good.sample_size = 1;
  good.samples = 0;
  const pcoord_dataset_t half = {.size = sizeof half, .samples = UINT64_C(1) << 61};
  LOADER_FIELD(datasets, NONE(pcoord_dataset_t), INVALID);
  LOADER_FIELD(datasets, ONE(pcoord_dataset_t, .samples = 0), INVALID);
  LOADER_FIELD(datasets, ONE(pcoord_dataset_t, .samples = 1, .weight = -1), INVALID);
  LOADER_SAYS(datasets, ((const pcoord_dataset_t *[]){&half, &half, NULL}), LIMIT, "samples");
  given = good;
  const pcoord_dataset_t *one[] = {NULL, NULL};
  given.datasets = one;
  REFUSES_BAD_SIZES(half, "options.datasets[0]", (one[0] = sized, CREATE_LOADER));

  good.sampler = &sampler;
  good.global_batch_size = 1;
  LOADER_SAYS(source, &(pcoord_source_t){0}, INVALID, "both source and sampler");
  LOADER_SAYS(datasets, ONE(pcoord_dataset_t, .samples = 1, .weight = 1), INVALID, "has a weight");
  good.samples = 1;
  LOADER_SAYS(flags, PCOORD_LOADER_SHUFFLE, INVALID, "a sampler chooses");
  LOADER_SAYS(flags, PCOORD_LOADER_DROP_LAST, INVALID, "a sampler chooses");

  good = loader_options(&workers);
  good.batch_size = 1;
  good.global_batch_size = UINT32_MAX;
  CHECK_OK(pcoord_loader_create(&good, PATIENCE_MS, &loader));
  pcoord_loader_destroy(loader);
}

TEST(loader_tokens) {
  pcoord_pool_options_t workers = pool_options(PCOORD_POOL_THREADS);
  pcoord_loader_options_t good = PCOORD_OPTIONS(pcoord_loader_options_t);
  enter_scratch_folder();
  FILE *file = fopen("raw", "w");
  CHECK(fputs("four", file) >= 0 && fclose(file) == 0);
  good.tokens = ONE(pcoord_tokens_t, .path = "raw", .token_size = 2);
  good.sequence_length = 1;
  LOADER_FIELD(sequence_length, 0, INVALID);
  LOADER_FIELD(sample_size, 8, INVALID);
  LOADER_FIELD(fields, ONE(pcoord_field_t, .sample_size = 1), INVALID);
  LOADER_SAYS(pool, &workers, INVALID, "pool.worker");
  LOADER_FIELD(tokens, NONE(pcoord_tokens_t), INVALID);
  LOADER_SAYS(tokens, ONE(pcoord_tokens_t, .path = NULL), INVALID, "tokens[0].path");
  LOADER_SAYS(tokens, ONE(pcoord_tokens_t, .path = ""), NOT_FOUND, "no file matches");
  LOADER_SAYS(tokens, ONE(pcoord_tokens_t, .path = NOT_UTF8 "*"), NOT_FOUND, "no file matches");
  LOADER_SAYS(tokens, ONE(pcoord_tokens_t, .reserved = 1), UNSUPPORTED, "tokens[0].reserved");
  LOADER_SAYS(tokens, ONE(pcoord_tokens_t, .delimiter = 9), INVALID, "delimiter_place is 0");
  LOADER_SAYS(tokens, ONE(pcoord_tokens_t, .delimiter_place = 3), INVALID, "delimiter_place is 3");
  CHECK_OK(pcoord_loader_create(&good, PATIENCE_MS, &loader));
  pcoord_loader_destroy(loader);
}

TEST(loader_arguments) {
  pcoord_pool_options_t workers = pool_options(PCOORD_POOL_THREADS);
  pcoord_loader_options_t good = loader_options(&workers);
  good.world_size = UINT32_MAX;
  good.rank = UINT32_MAX - 1;
  CHECK_OK(pcoord_loader_create(GROWN(good), INT64_MAX, &loader));
  CHECK_OK(pcoord_loader_start(loader, UINT64_MAX, 0));
  const pcoord_batch_t *batch;
  uint64_t batches;
  REFUSES(pcoord_loader_start(NULL, 0, 0), INVALID, "loader");
  REFUSES(pcoord_loader_start(loader, 0, UINT64_MAX), INVALID, "first_batch");
  REFUSES(pcoord_loader_seek(NULL, 0, 0, 0, 1), INVALID, "loader");
  REFUSES(pcoord_loader_seek(loader, 0, 2, 0, 1), INVALID, "step");
  REFUSES(pcoord_loader_seek(loader, 0, 0, 1, 1), INVALID, "rank");
  REFUSES(pcoord_loader_seek(loader, 0, 0, 0, 0), INVALID, "world_size");
  CLEARS(batches, pcoord_loader_steps(NULL, &batches), INVALID, "loader");
  REFUSES(pcoord_loader_steps(loader, NULL), INVALID, "count");
  CLEARS(batches, pcoord_loader_samples(NULL, 0, &batches), INVALID, "loader");
  CLEARS(batches, pcoord_loader_samples(loader, 1, &batches), INVALID, "dataset");
  REFUSES(pcoord_loader_samples(loader, 0, NULL), INVALID, "count");
  CLEARS(batch, pcoord_loader_next(NULL, 0, &batch), INVALID, "loader");
  WITH_BAD_MS(CLEARS(batch, pcoord_loader_next(loader, bad, &batch), INVALID, "timeout_ms"));
  REFUSES(pcoord_loader_next(loader, 0, NULL), INVALID, "out");
  CLEARS(batches, pcoord_loader_batches(NULL, &batches), INVALID, "loader");
  REFUSES(pcoord_loader_batches(loader, NULL), INVALID, "count");
  int fd;
  GIVES_NO_FD(fd, pcoord_loader_fd(NULL, &fd), INVALID, "loader");
  REFUSES(pcoord_loader_fd(loader, NULL), INVALID, "fd");
  FILLING(base, 0, CLEARS(count, pcoord_loader_arena(NULL, &base, &count), INVALID, "loader"));
  CLEARS(count, pcoord_loader_arena(loader, NULL, &count), INVALID, "base");
  CLEARS(base, pcoord_loader_arena(loader, &base, NULL), INVALID, "len");
  CLEARS(stats, pcoord_loader_stats(NULL, &stats), INVALID, "loader");
  REFUSES(pcoord_loader_stats(loader, NULL), INVALID, "out");
  REFUSES(pcoord_loader_shutdown(NULL, 0), INVALID, "loader");
  WITH_BAD_MS(REFUSES(pcoord_loader_shutdown(loader, bad), INVALID, "grace_ms"));
  pcoord_batch_release(NULL);
  pcoord_loader_destroy(NULL);

  CHECK_OK(pcoord_loader_next(loader, INT64_MAX, &batch));
  CHECK(batch->epoch == UINT64_MAX && batch->count == 1 && *(char *)batch->data == 42);
  pcoord_batch_release(batch);
  CHECK_OK(pcoord_loader_shutdown(loader, INT64_MAX));
  pcoord_loader_destroy(loader);
}
