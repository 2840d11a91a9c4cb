// Steps that are the same on any number of ranks: of a range, a mix, a source and a sampler.
#include <math.h>

#include "sampler.h"

enum { LARGEST_STEP = 64 };

typedef struct {
  size_t count, bad;
  uint32_t step_samples;
  sample_t samples[LARGEST_STEP];  // sorted
} step_t;

static uint64_t below(uint64_t limit) { return (uint64_t)random() % limit; }

static int by_bytes(const void *a, const void *b) { return memcmp(a, b, sizeof(sample_t)); }

// Adds this rank's batches of the next step, and returns how many there are.
static size_t add_share(pcoord_loader_t *loader, uint64_t number, step_t *step) {
  for (size_t batches = 1;; batches++) {
    const pcoord_batch_t *batch = next_batch(loader);
    CHECK(batch->step == number && step->count + batch->count <= LARGEST_STEP);
    CHECK(step->step_samples == 0 || step->step_samples == batch->step_samples);
    CHECK(batch->count > 0 || batch->last_in_step || batch->bad_count > 0);
    memcpy(step->samples + step->count, batch->data, batch->count * sizeof(sample_t));
    step->count += batch->count;
    step->bad += batch->bad_count;
    step->step_samples = batch->step_samples;
    bool is_last = batch->last_in_step;
    pcoord_batch_release(batch);
    if (is_last) {
      qsort(step->samples, step->count, sizeof(sample_t), by_bytes);
      return batches;
    }
  }
}

// One loader plays each rank in turn.
static step_t seek_step(pcoord_loader_t *loader, uint64_t epoch, uint64_t number, uint32_t world) {
  step_t step = {0};
  size_t first = 0;
  for (uint32_t rank = 0; rank < world; rank++) {
    CHECK_OK(pcoord_loader_seek(loader, epoch, number, rank, world));
    size_t batches = add_share(loader, number, &step);
    CHECK(rank == 0 ? (first = batches) : batches == first);
  }
  return step;
}

static void check_same(const step_t *a, const step_t *b) {
  CHECK(a->count == b->count && a->bad == b->bad && a->step_samples == b->step_samples);
  CHECK(same_samples(a->samples, b->samples, a->count));
}

// Compares an epoch on one rank with the same on 1 to 9, read on from a step and sought step by
// step. Counts how often each index came.
static void check_worlds(const setup_t *setup, uint64_t steps, int *times) {
  static step_t alone[MOST_SAMPLES], together[MOST_SAMPLES];
  uint64_t epoch = below(3);
  const pcoord_batch_t *batch;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_seek(loader, epoch, 0, 0, 1));
  for (uint64_t number = 0; number < steps; number++) {
    alone[number] = (step_t){0};
    add_share(loader, number, &alone[number]);
    for (size_t i = 0; i < alone[number].count; i++) times[alone[number].samples[i].index]++;
  }
  CHECK_STATUS(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_DONE);
  for (uint32_t world = 1; world <= 9 && steps > 0; world++) {
    uint64_t first = below(steps), other = below(steps);
    memset(together, 0, steps * sizeof *together);
    for (uint32_t rank = 0; rank < world; rank++) {
      CHECK_OK(pcoord_loader_seek(loader, epoch, first, rank, world));
      for (uint64_t number = first; number < steps; number++)
        add_share(loader, number, &together[number]);
      CHECK_STATUS(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_DONE);
    }
    for (uint64_t number = first; number < steps; number++)
      check_same(&together[number], &alone[number]);
    step_t sought = seek_step(loader, epoch, other, world);
    check_same(&sought, &alone[other]);
  }
  pcoord_loader_destroy(loader);
}

static setup_t *any_setup(uint64_t samples) {
  setup_t *setup = new_setup(samples);
  setup->pool.seed = below(1000);
  setup->options.global_batch_size = 1 + below(40);
  setup->options.batch_size = below(6);
  setup->options.world_size = 1 + below(9);
  return setup;
}

static uint64_t steps_in(const setup_t *setup, uint64_t samples) {
  uint64_t size = setup->options.global_batch_size;
  return (samples + (setup->options.flags & PCOORD_LOADER_DROP_LAST ? 0 : size - 1)) / size;
}

TEST(steps_are_the_same_on_1_to_9_ranks_and_an_epoch_has_each_sample_once) {
  const uint32_t ends[] = {0, PCOORD_LOADER_NO_REPEAT, PCOORD_LOADER_DROP_LAST};
  for (int round = 0; round < 60; round++) {
    uint64_t samples = 1 + below(150), seen = 0;
    setup_t *setup = any_setup(samples);
    setup->options.flags = ends[round % 3] | (round % 4 ? PCOORD_LOADER_SHUFFLE : 0);
    int times[MOST_SAMPLES] = {0};
    check_worlds(setup, steps_in(setup, samples), times);
    for (uint64_t index = 0; index < samples; seen += times[index++]) CHECK(times[index] <= 1);
    CHECK_EQ(seen, samples - (round % 3 == 2 ? samples % setup->options.global_batch_size : 0));
  }
}

TEST(skipped_and_replaced_samples_are_the_same_on_1_to_9_ranks) {
  for (int round = 0; round < 16; round++) {
    // Of two samples, 0 fails. Of one, no replacement is left.
    uint64_t samples = 1 + (round < 4 ? (uint64_t)round / 2 : below(100));
    setup_t *setup = any_setup(samples);
    setup->options.flags = PCOORD_LOADER_SHUFFLE;
    setup->options.on_bad = round % 2 ? PCOORD_BAD_REPLACE : PCOORD_BAD_SKIP;
    setup->plot.fail_every = 2;
    int times[MOST_SAMPLES] = {0};
    check_worlds(setup, steps_in(setup, samples), times);
    for (uint64_t index = 0; index < samples; index++)
      CHECK(index % 2 ? times[index] >= 1 : times[index] == 0);
  }
}

TEST(a_step_is_cut_as_the_manual_says) {
  const size_t expected[][2] = {{2, 1}, {2, 1}, {2, 0}, {2, 0}};
  setup_t *setup = new_setup(23);
  setup->options.global_batch_size = 10;
  setup->options.batch_size = 2;
  pcoord_loader_t *loader = create_loader(setup);
  for (uint32_t rank = 0; rank < 4; rank++) {
    CHECK_OK(pcoord_loader_seek(loader, 0, 1, rank, 4));
    for (size_t i = 0; i < 3; i++) {
      const pcoord_batch_t *batch = next_batch(loader);
      CHECK_EQ(batch->count, i < 2 ? expected[rank][i] : rank < 3);
      CHECK(batch->number == 2 + i && batch->step == 1 + i / 2 && batch->last_in_step == (i > 0));
      CHECK_EQ(batch->step_samples, i < 2 ? 10 : 3);
      pcoord_batch_release(batch);
    }
  }
  uint64_t steps, batches;
  CHECK_OK(pcoord_loader_steps(loader, &steps));
  CHECK_OK(pcoord_loader_batches(loader, &batches));
  CHECK(steps == 3 && batches == 5);
  CHECK_EQ(record(loader, 0, 1).batches, 4);
  CHECK_EQ(stage->inits, is_inline() ? 1 : 2);
  pcoord_loader_destroy(loader);
}

TEST(a_whole_share_stays_one_batch_or_the_seek_is_refused) {
  setup_t *setup = new_setup(1000);
  setup->options.sample_size = 4 << 20;
  setup->options.global_batch_size = 16;
  setup->pool.max_memory = 32 << 20;
  setup->options.batch_size = 0;
  setup->options.world_size = 4;
  setup->pool.depth = 1;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_seek(loader, 0, 5, 1, 2));
  CHECK_ERROR(pcoord_loader_seek(loader, 0, 9, 0, 1), PCOORD_ERR_LIMIT, "set batch_size");
  const pcoord_batch_t *batch = next_batch(loader);
  CHECK(batch->count == 8 && batch->step == 5 && batch->last_in_step);
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}

TEST(room_for_a_larger_share_costs_no_depth_and_keeps_to_the_budget) {
  const size_t batch = 64 * sizeof(sample_t);
  // The global batch, the budget, the depth that is asked for and the one that is given.
  const size_t cases[][4] = {
      {0, batch, 0, 1}, {4096, batch, 0, 1}, {4096, 5 * batch, 0, 4}, {4096, 0, 512, 512}};
  for (size_t i = 0; i < 4; i++) {
    setup_t *setup = new_setup(100000);
    setup->options.global_batch_size = cases[i][0];
    setup->options.batch_size = cases[i][0] ? 0 : 64;
    setup->options.world_size = 64;
    setup->pool.max_memory = cases[i][1];
    setup->pool.depth = cases[i][2];
    pcoord_loader_t *loader = create_loader(setup);
    const pcoord_pool_stats_t *stats;
    CHECK_OK(pcoord_loader_stats(loader, &stats));
    CHECK_EQ(stats->depth, cases[i][3]);
    pcoord_pool_stats_release(stats);
    pcoord_loader_destroy(loader);
  }
}

TEST(without_a_global_batch_a_seek_is_a_start_as_another_rank) {
  setup_t *setup = new_setup(100);
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
  pcoord_loader_t *loader = create_loader(setup);
  setup->options.rank = 2;
  setup->options.world_size = 3;
  record_t expected = record_anew(setup, 4, 2);
  CHECK_OK(pcoord_loader_seek(loader, 4, 2, 2, 3));
  const pcoord_batch_t *batch = next_batch(loader);
  CHECK(batch->step == 2 && batch->step_samples == 24 && batch->last_in_step);
  CHECK(same_samples(batch->data, expected.samples, 8));
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}

TEST(every_sample_has_a_seed_of_its_own_up_to_the_last_step_there_can_be) {
  setup_t *setup = new_setup((UINT64_C(1) << 62) - 1);
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
  setup->options.global_batch_size = 4;
  pcoord_loader_t *loader = create_loader(setup);
  uint64_t last = (UINT64_C(1) << 60) - 1, seeds[15], count = 0;
  const uint64_t places[][2] = {{0, 0}, {1, 0}, {0, 1000000000}, {0, last}};
  for (size_t i = 0; i < 4; i++) {
    step_t step = seek_step(loader, places[i][0], places[i][1], 3);
    for (size_t at = 0; at < step.count; at++) seeds[count++] = step.samples[at].seed;
  }
  CHECK_EQ(count, 15);
  for (size_t i = 0; i < count; i++)
    for (size_t j = 0; j < i; j++) CHECK(seeds[i] != seeds[j]);
  pcoord_loader_destroy(loader);
}

// ---- Mixes ----

enum { MOST_SETS = 6 };

static void set_mix(setup_t *setup, size_t count, const uint64_t *sizes, const double *weights) {
  static pcoord_dataset_t sets[MOST_SETS];
  static const pcoord_dataset_t *list[MOST_SETS + 1];
  for (size_t i = 0; i < count; i++) {
    sets[i] = (pcoord_dataset_t){sizeof *sets, sizes[i], weights[i]};
    list[i] = &sets[i];
  }
  list[count] = NULL;
  setup->options.datasets = list;
  setup->options.flags = PCOORD_LOADER_SHUFFLE;
}

TEST(a_mix_is_the_same_on_1_to_9_ranks_and_keeps_its_shares_when_samples_are_replaced) {
  for (int round = 0; round < 12; round++) {
    uint64_t sizes[] = {20 + below(40), 20 + below(40), 20 + below(40)};
    uint64_t total = sizes[0] + sizes[1] + sizes[2], first = 0;
    double weights[] = {round % 2 * 0.7, round % 2 * 0.2, round % 2 * 0.1};
    setup_t *setup = any_setup(0);
    set_mix(setup, 3, sizes, weights);
    setup->options.on_bad = PCOORD_BAD_REPLACE;
    setup->plot.fail_every = round < 6 ? 0 : 7;
    int times[MOST_SAMPLES] = {0};
    check_worlds(setup, steps_in(setup, total), times);
    // A later epoch begins, and not only ends, within one sample of each weight's share.
    for (size_t set = 0; set < 3; first += sizes[set++]) {
      int drawn = 0;
      for (uint64_t i = first; i < first + sizes[set]; drawn += times[i++])
        CHECK(round % 2 || round >= 6 || times[i] == 1);
      CHECK(fabs(drawn - (round % 2 ? weights[set] * total : sizes[set])) < (round % 2 ? 2 : 1));
    }
  }
}

TEST(each_rank_has_a_mix_of_its_own) {
  setup_t *setup = new_setup(0);
  set_mix(setup, 2, (uint64_t[]){900, 100}, (double[]){3, 1});
  for (uint64_t global = 0; global <= 32; global += 32) {
    setup->options.global_batch_size = global;
    pcoord_loader_t *loader = create_loader(setup);
    for (uint32_t rank = 0; rank < 4; rank++) {
      CHECK_OK(pcoord_loader_seek(loader, 0, 3, rank, 4));
      const pcoord_batch_t *batch = next_batch(loader);
      size_t second = 0;
      for (size_t i = 0; i < batch->count; i++) second += batch->datasets[i];
      CHECK(batch->count == 8 && second == 2);
      pcoord_batch_release(batch);
    }
    pcoord_loader_destroy(loader);
  }
}

// Unshuffled, an index says how many samples its set gave before, wherever the reading began.
TEST(a_mix_is_within_one_sample_at_every_step_and_after_a_billion) {
  const uint64_t size = UINT64_C(1) << 40, sizes[] = {size, size, size, size, size, size};
  const double weights[] = {0.5, 0, 0.3, 0.199, 0.000999, 0.000001};
  setup_t *setup = new_setup(0);
  set_mix(setup, 6, sizes, weights);
  setup->options.flags = 0;
  setup->options.global_batch_size = 1;
  pcoord_loader_t *loader = create_loader(setup);
  for (uint64_t first = 0; first <= 1000000000; first += 1000000000) {
    CHECK_OK(pcoord_loader_seek(loader, 0, first, 0, 1));
    uint64_t next[6] = {0};
    for (uint64_t step = first; step < first + 3000; step++) {
      const pcoord_batch_t *batch = next_batch(loader);
      uint64_t set = batch->datasets[0], before = batch->indices[0] % size;
      CHECK(set == batch->indices[0] / size && (next[set] == 0 || next[set] == before));
      CHECK(weights[set] * step - before < 1 && before + 1 - weights[set] * (step + 1) < 1);
      next[set] = before + 1;
      pcoord_batch_release(batch);
    }
    CHECK(next[1] == 0 && next[4] > 0);
  }
  pcoord_loader_destroy(loader);
}

// ---- Sources and samplers ----

typedef struct {
  uint64_t len, next, item, fail_at;
} counter_t;

static int count_up(void *user, const void **data, size_t *len) {
  counter_t *counter = user;
  if (counter->fail_at && counter->next == counter->fail_at) return pcoord_fail("torn");
  if (counter->next == counter->len) return 0;
  counter->item = counter->next++;
  *data = &counter->item;
  *len = sizeof counter->item;
  return 0;
}

static int count_anew(void *user, uint64_t epoch) {
  ((counter_t *)user)->next = 0 * epoch;
  return 0;
}

TEST(a_source_has_the_same_steps_on_1_to_9_ranks) {
  for (int round = 0; round < 16; round++) {
    counter_t counter = {.len = 1 + below(100)};
    setup_t *setup = any_setup(0);
    setup->options.source =
        &(pcoord_source_t){sizeof(pcoord_source_t), &counter, count_up, count_anew};
    setup->options.flags = round % 4 == 3 ? PCOORD_LOADER_DROP_LAST : 0;
    setup->options.on_bad = PCOORD_BAD_REPLACE;
    setup->plot.fail_every = round % 2 * 3;
    int times[MOST_SAMPLES] = {0};
    check_worlds(setup, steps_in(setup, counter.len), times);
    for (uint64_t i = 0; i < counter.len && round % 2 == 0; i++) CHECK_EQ(times[i], 1);
  }
}

TEST(a_step_in_which_the_source_fails_is_not_delivered) {
  counter_t counter = {.len = 100, .fail_at = 15};
  setup_t *setup = new_setup(0);
  setup->options.source =
      &(pcoord_source_t){sizeof(pcoord_source_t), &counter, count_up, count_anew};
  setup->options.global_batch_size = 10;
  setup->options.batch_size = 1;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_EQ(seek_step(loader, 0, 0, 2).count, 10);
  const pcoord_batch_t *batch;
  CHECK_ERROR(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_ERR_FAILED, "item 15: torn");
  pcoord_loader_destroy(loader);
}

enum { WORKS, FAILS, GIVES_TOO_MANY, GIVES_A_STRANGER };

// Odd indices, in steps of any length. An epoch ends at step 20, unless a seek has passed that.
static int choose_odd(void *user, uint64_t epoch, uint64_t step, uint64_t seed, uint64_t *indices,
                      size_t *count) {
  int fault = user && step == 1 ? *(int *)user : WORKS;
  size_t room = *count;
  *count = step == 20 ? 0 : 1 + seed % room;
  for (size_t i = 0; i < *count; i++) indices[i] = (seed / room + epoch + i) % 50 * 2 + 1;
  if (fault == GIVES_TOO_MANY) *count = room + 1;
  if (fault == GIVES_A_STRANGER) indices[0] = 100;
  return fault == FAILS ? pcoord_fail("no bucket") : 0;
}

TEST(a_sampler_chooses_the_same_steps_on_1_to_9_ranks) {
  for (int round = 0; round < 10; round++) {
    setup_t *setup = any_setup(100);
    setup->options.sampler = &(pcoord_sampler_t){sizeof(pcoord_sampler_t), NULL, choose_odd};
    int times[MOST_SAMPLES] = {0}, distinct = 0;
    check_worlds(setup, 20, times);
    for (int index = 0; index < 100; distinct += times[index++] > 0)
      CHECK(index % 2 || !times[index]);
    CHECK(distinct > 5);
  }
}

TEST(a_sampler_seeks_at_once_and_its_faults_end_the_epoch) {
  const char *messages[] = {NULL, "step 1 of epoch 3: no bucket", "9 indices", "the index 100"};
  int fault = WORKS;
  setup_t *setup = new_setup(100);
  setup->options.global_batch_size = 8;
  setup->options.sampler = &(pcoord_sampler_t){sizeof(pcoord_sampler_t), &fault, choose_odd};
  const pcoord_batch_t *batch;
  for (fault = FAILS; fault <= GIVES_A_STRANGER; fault++) {
    pcoord_loader_t *loader = create_loader(setup);
    seek_step(loader, 3, 0, 1);
    CHECK_ERROR(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_ERR_FAILED,
                messages[fault]);
    uint64_t last = UINT64_C(1) << 59, steps;
    CHECK(seek_step(loader, 3, last, 2).count > 0);
    CHECK_ERROR(pcoord_loader_seek(loader, 3, last + 1, 0, 1), PCOORD_ERR_LIMIT, "step is");
    CHECK_ERROR(pcoord_loader_start(loader, 3, UINT64_MAX), PCOORD_ERR_LIMIT, "step is");
    CHECK_STATUS(pcoord_loader_steps(loader, &steps), PCOORD_ERR_UNSUPPORTED);
    pcoord_loader_destroy(loader);
  }
}
