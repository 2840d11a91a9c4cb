// Loaders over a source's callbacks.
#include <pthread.h>
#include <unistd.h>

#include "sampler.h"

// Counts up from 0. Zero in the last three fields is never.
typedef struct {
  uint64_t len, item[100];
  _Atomic uint64_t position, epoch;
  atomic_int tid, stalled, go;
  uint64_t fail_at, stall_at, failing_epoch;
} counter_t;

static int next(void *user, const void **data, size_t *len) {
  counter_t *counter = user;
  uint64_t position = counter->position;
  counter->tid = gettid();
  if (counter->fail_at && position == counter->fail_at) return pcoord_fail("the disk is gone");
  if (counter->stall_at && position == counter->stall_at) {
    counter->stalled = 1;
    EVENTUALLY(counter->go);
  }
  if (position == counter->len) return 0;
  size_t words = 1 + position % 100;  // Both short and long inputs, each ending with its index.
  counter->item[words - 1] = counter->position++;
  *data = counter->item;
  *len = words * sizeof position;
  return 0;
}

static int reset(void *user, uint64_t epoch) {
  counter_t *counter = user;
  counter->position = 0;
  counter->epoch = epoch;
  return epoch && epoch == counter->failing_epoch ? pcoord_fail("cannot rewind") : 0;
}

static setup_t *stream_of(counter_t *counter) {
  static pcoord_source_t source;
  source = (pcoord_source_t){sizeof source, counter, next, reset};
  setup_t *setup = new_setup(0);
  setup->options.source = &source;
  return setup;
}

TEST(a_source_gives_its_last_item_in_every_epoch) {
  counter_t counter = {0};
  pcoord_loader_t *loader = create_loader(stream_of(&counter));
  uint64_t batches;
  CHECK_STATUS(pcoord_loader_batches(loader, &batches), PCOORD_ERR_UNSUPPORTED);
  for (uint64_t epoch = 0; epoch < 200; epoch++) {
    counter.len = epoch;
    record_t seen = record(loader, epoch, 0);
    CHECK(seen.count == epoch && seen.batches == (epoch + 7) / 8 && counter.epoch == epoch);
    for (size_t i = 0; i < seen.count; i++) CHECK_EQ(seen.samples[i].index, i);
  }
  CHECK(counter.tid != gettid());
  pcoord_loader_destroy(loader);
}

TEST(a_source_is_sharded_and_resumed_as_a_range_is) {
  const uint32_t flags[] = {0, PCOORD_LOADER_NO_REPEAT, PCOORD_LOADER_DROP_LAST};
  for (int choice = 0; choice < 9; choice++) {
    counter_t counter = {0};
    setup_t *setup = stream_of(&counter);
    setup->options.flags = flags[choice / 3];
    setup->options.rank = choice % 3;
    setup->options.world_size = 3;
    setup->pool.workers = 1;
    pcoord_loader_t *loader = create_loader(setup);
    setup->options.source = NULL;
    for (counter.len = 47; counter.len <= 50; counter.len++) {
      setup->options.samples = counter.len;
      record_t stream = record(loader, 5, 1), range = record_anew(setup, 5, 1);
      CHECK(stream.batches == range.batches && stream.count == range.count);
      // They may repeat different samples to even out the last round.
      size_t unrepeated = choice < 3 ? range.count - 1 : range.count;
      CHECK(same_samples(stream.samples, range.samples, unrepeated));
    }
    pcoord_loader_destroy(loader);
  }
}

TEST(a_sources_error_is_an_error_after_the_items_before_it) {
  counter_t counter = {.len = 100, .fail_at = 11, .failing_epoch = 1};
  pcoord_loader_t *loader = create_loader(stream_of(&counter));
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  pcoord_batch_release(next_batch(loader));
  const pcoord_batch_t *batch = next_batch(loader);
  CHECK_EQ(batch->count, 3);
  pcoord_batch_release(batch);
  for (int again = 0; again < 2; again++)
    CHECK_ERROR(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_ERR_FAILED,
                "item 11: the disk is gone");
  CHECK_OK(pcoord_loader_start(loader, 1, 0));
  CHECK_ERROR(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_ERR_FAILED, "cannot rewind");
  counter.fail_at = 0;
  CHECK_EQ(record(loader, 2, 0).count, 100);
  pcoord_loader_destroy(loader);
}

TEST(an_early_restart_leaks_no_item_of_the_source) {
  counter_t counter = {.len = 100};
  pcoord_loader_t *loader = create_loader(stream_of(&counter));
  record_t expected = record(loader, 0, 0);
  for (int round = 1; round < 150; round++) {
    CHECK_OK(pcoord_loader_start(loader, round, round % 5));
    for (int i = 0; i < round % 3; i++) pcoord_batch_release(next_batch(loader));
    record_t seen = record(loader, 0, 0);
    CHECK(seen.count == 100 && same_samples(seen.samples, expected.samples, 100));
  }
  pcoord_loader_destroy(loader);
}

TEST(an_endless_source_is_read_a_bounded_way_ahead_and_stops_on_full_queues) {
  counter_t counter = {.len = UINT64_MAX};
  setup_t *setup = stream_of(&counter);
  setup->pool.depth = 2;
  setup->pool.max_queued = 24;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  enum { AHEAD = 2 * 8 + 24 + 8 };  // in buffers, in the queue, and in the producer's hands
  EVENTUALLY(counter.position >= AHEAD);
  pcoord_batch_release(next_batch(loader));
  EVENTUALLY(counter.position >= AHEAD + 8);
  CHECK_OK(pcoord_loader_shutdown(loader, PATIENCE_MS));
  CHECK_EQ(counter.position, AHEAD + 8);
  pcoord_loader_destroy(loader);
}

static void *next_until_closed(void *loader) {
  const pcoord_batch_t *batch;
  CHECK_STATUS(pcoord_loader_next(loader, PCOORD_FOREVER, &batch), PCOORD_ERR_CLOSED);
  return NULL;
}

TEST(a_stalled_source_is_named) {
  counter_t counter = {.len = 100, .stall_at = 9};
  pcoord_loader_t *loader = create_loader(stream_of(&counter));
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  pcoord_batch_release(next_batch(loader));
  for (uint32_t bottleneck = 0; bottleneck != PCOORD_BOTTLENECK_SOURCE;) {
    const pcoord_batch_t *batch;
    CHECK_ERROR(pcoord_loader_next(loader, 20, &batch), PCOORD_ERR_TIMEOUT, "the source has not");
    const pcoord_pool_stats_t *stats;
    CHECK_OK(pcoord_loader_stats(loader, &stats));
    bottleneck = stats->bottleneck;
    pcoord_pool_stats_release(stats);
  }
  EVENTUALLY(counter.stalled);
  pthread_t consumer;
  pthread_create(&consumer, NULL, next_until_closed, loader);
  CHECK_ERROR(pcoord_loader_shutdown(loader, 10), PCOORD_ERR_TIMEOUT, "had not returned");
  pthread_join(consumer, NULL);
  counter.go = 1;
  pcoord_loader_destroy(loader);
}

TEST(a_bad_item_is_replaced_from_its_own_batch) {
  counter_t counter = {.len = 40};
  setup_t *setup = stream_of(&counter);
  setup->plot.fail_every = 3;
  setup->options.on_bad = PCOORD_BAD_REPLACE;
  record_t seen = record_anew(setup, 0, 0);
  CHECK(seen.count == 40 && seen.bad == 14);
  for (size_t i = 0; i < 40; i++)
    CHECK(seen.samples[i].index % 3 != 0 && seen.samples[i].index / 8 == i / 8);
}

TEST(the_descriptor_follows_a_source_that_stalls_ends_and_fails) {
  counter_t counter = {.len = 20, .stall_at = 12, .failing_epoch = 1};
  pcoord_loader_t *loader = create_loader(stream_of(&counter));
  int fd = fd_of(loader);
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  for (uint64_t number = 0; number < 3; number++) {
    CHECK_OK(next_by_poll(loader, &batch));
    CHECK_EQ(batch->number, number);
    pcoord_batch_release(batch);
    if (number > 0) continue;
    EVENTUALLY(counter.stalled);
    CHECK(!is_readable(fd, 0));
    counter.go = 1;
  }
  CHECK_STATUS(next_by_poll(loader, &batch), PCOORD_DONE);
  CHECK(!is_readable(fd, 0));

  CHECK_OK(pcoord_loader_start(loader, 1, 0));
  CHECK_ERROR(next_by_poll(loader, &batch), PCOORD_ERR_FAILED, "cannot rewind");
  CHECK(!is_readable(fd, 0));

  for (uint64_t epoch = 2; epoch < 100; epoch++) {
    counter.len = epoch - 2;
    CHECK_OK(pcoord_loader_start(loader, epoch, 0));
    size_t count = 0;
    pcoord_status_t status;
    while ((status = next_by_poll(loader, &batch)) == PCOORD_OK) {
      count += batch->count;
      pcoord_batch_release(batch);
    }
    CHECK(status == PCOORD_DONE && count == counter.len && !is_readable(fd, 0));
  }
  pcoord_loader_destroy(loader);
}
