// A loader's descriptor, alone and in one loop with those of a pool, a bus and a child.
#include <poll.h>

#include "../bus/nodes.h"
#include "sampler.h"

TEST(the_descriptor_announces_each_batch_and_each_end_once) {
  setup_t *setup = new_setup(101);
  setup->plot.crash_at = 21;
  setup->plot.fail_every = 50;
  pcoord_loader_t *loader = create_loader(setup);
  int fd = fd_of(loader);
  CHECK(!is_readable(fd, 0));
  const pcoord_batch_t *batch;
  for (uint64_t epoch = 0; epoch < 20; epoch++) {
    CHECK_OK(pcoord_loader_start(loader, epoch, 0));
    size_t bad = 0;
    for (uint64_t number = 0; number < 13; number++) {
      CHECK_OK(next_by_poll(loader, &batch));
      CHECK(batch->epoch == epoch && batch->number == number);
      bad += batch->bad_count;
      pcoord_batch_release(batch);
    }
    CHECK_EQ(bad, 4);
    CHECK_STATUS(next_by_poll(loader, &batch), PCOORD_DONE);
    CHECK(!is_readable(fd, 0));
  }
  CHECK_OK(pcoord_loader_start(loader, 0, 13));
  CHECK_STATUS(next_by_poll(loader, &batch), PCOORD_DONE);
  CHECK(fd_of(loader) == fd && !is_readable(fd, 0));
  CHECK_OK(pcoord_loader_shutdown(loader, PATIENCE_MS));
  CHECK(is_readable(fd, 0));
  CHECK_STATUS(pcoord_loader_next(loader, 0, &batch), PCOORD_ERR_CLOSED);
  pcoord_loader_destroy(loader);
}

TEST(the_descriptor_waits_for_the_first_batch_and_forgets_a_dropped_epoch) {
  if (is_inline()) return;
  setup_t *setup = new_setup(64);
  setup->plot.hold_at = 3;
  pcoord_loader_t *loader = create_loader(setup);
  CHECK_OK(pcoord_loader_start(loader, 0, 1));
  int fd = fd_of(loader);
  CHECK(is_readable(fd, PATIENCE_MS));
  CHECK_OK(pcoord_loader_start(loader, 1, 0));
  for (size_t ready = 0; ready == 0; pause_briefly()) {
    const pcoord_pool_stats_t *stats;
    CHECK_OK(pcoord_loader_stats(loader, &stats));
    ready = stats->ready;
    pcoord_pool_stats_release(stats);
    CHECK(!is_readable(fd, 0));
  }
  stage->go = 1;
  const pcoord_batch_t *batch;
  CHECK_OK(next_by_poll(loader, &batch));
  CHECK(batch->epoch == 1 && batch->number == 0);
  pcoord_batch_release(batch);
  pcoord_loader_destroy(loader);
}

TEST(the_descriptor_tells_a_caller_that_holds_every_batch_unless_it_releases_elsewhere) {
  for (int elsewhere = 0; elsewhere < 2; elsewhere++) {
    setup_t *setup = new_setup(64);
    setup->pool.depth = 2;
    setup->pool.flags = elsewhere ? PCOORD_POOL_RELEASE_ELSEWHERE : 0;
    pcoord_loader_t *loader = create_loader(setup);
    CHECK_OK(pcoord_loader_start(loader, 0, 0));
    const pcoord_batch_t *held[2], *batch;
    for (int i = 0; i < 2; i++) CHECK_OK(next_by_poll(loader, &held[i]));
    CHECK_EQ(is_readable(fd_of(loader), 0), !elsewhere);
    if (!elsewhere) CHECK_STATUS(next_by_poll(loader, &batch), PCOORD_ERR_LIMIT);
    pcoord_batch_release(held[0]);
    CHECK_OK(next_by_poll(loader, &batch));
    CHECK_EQ(batch->number, 2);
    pcoord_batch_release(batch);
    pcoord_batch_release(held[1]);
    pcoord_loader_destroy(loader);
  }
}

TEST(the_descriptor_announces_that_the_workers_are_gone) {
  if (variant_mode() != PCOORD_POOL_PROCESSES) return;
  setup_t *setup = new_setup(64);
  setup->plot.crash_at = 3;
  setup->pool.workers = 1;
  setup->pool.flags = PCOORD_POOL_NO_RESTART;
  pcoord_loader_t *loader = create_loader(setup);
  int fd = fd_of(loader);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  const pcoord_batch_t *batch;
  CHECK_ERROR(next_by_poll(loader, &batch), PCOORD_ERR_CRASHED, "SIGABRT");
  CHECK(is_readable(fd, 0));
  pcoord_loader_destroy(loader);
}

// Each part is set going only by another's news, so one missed wake-up stops the loop. And each
// wake-up must have something to give, so the loop cannot spin.
TEST(one_poll_loop_drives_a_loader_a_pool_a_bus_and_a_child) {
  enum { LOADER, POOL, BUS, CHILD, PARTS, EPOCHS = 30, BATCHES = 5 };
  pcoord_loader_t *loader = create_loader(new_setup(8 * BATCHES));
  pcoord_pool_options_t pool_options = puppet_options();
  pcoord_pool_t *pool = create(&pool_options);
  pcoord_bus_options_t near = node_options(0), far = node_options(1);
  near.transport = far.transport = is_inline() ? PCOORD_BUS_TCP : PCOORD_BUS_LOCAL;
  pair_t pair = link_pair(near, far);
  pcoord_spawn_options_t spawn = PCOORD_OPTIONS(pcoord_spawn_options_t);
  spawn.argv = LIST("true");
  pcoord_process_t *child = NULL;

  struct pollfd parts[PARTS] = {{fd_of(loader), POLLIN, 0}, {0, POLLIN, 0}, {0, POLLIN, 0}};
  parts[CHILD] = (struct pollfd){-1, POLLIN, 0};
  CHECK_OK(pcoord_pool_fd(pool, &parts[POOL].fd));
  CHECK_OK(pcoord_bus_fd(pair.a, &parts[BUS].fd));
  uint64_t epoch = 0, heard = 0, ends = 0;
  CHECK_OK(pcoord_loader_start(loader, epoch, 0));
  while (epoch < EPOCHS) {
    CHECK(poll(parts, PARTS, PATIENCE_MS) > 0);
    if (parts[LOADER].revents) {
      const pcoord_batch_t *batch;
      pcoord_status_t status = pcoord_loader_next(loader, 0, &batch);
      if (status == PCOORD_DONE) {
        CHECK_EQ(ends++, epoch);
        submit(pool, BATCHES, FILL, 8);
      } else if (status != PCOORD_ERR_TIMEOUT || !is_inline()) {
        CHECK_OK(status);
        submit(pool, batch->number, FILL, 8);
        pcoord_batch_release(batch);
      }
    }
    if (parts[POOL].revents) {
      const pcoord_result_t *result;
      CHECK_OK(pcoord_pool_wait(pool, 0, &result));
      CHECK_OK(pcoord_bus_emit(pair.b, "result", NULL, 0, 0));
      pcoord_result_release(result);
    }
    if (parts[BUS].revents) {
      const pcoord_event_t *event;
      CHECK_OK(pcoord_bus_recv(pair.a, 0, &event));
      CHECK_EQ(event->kind, PCOORD_EVENT_MESSAGE);
      pcoord_event_release(event);
      if (++heard % (BATCHES + 1) == 0) {
        CHECK_OK(pcoord_process_spawn(&spawn, &child));
        CHECK_OK(pcoord_process_fd(child, &parts[CHILD].fd));
      }
    }
    if (parts[CHILD].revents) {
      const pcoord_exit_t *how;
      CHECK_OK(pcoord_process_join(child, 0, &how));
      pcoord_process_destroy(child);
      parts[CHILD].fd = -1;
      CHECK_EQ(poll(parts, PARTS, 0), 0);
      if (++epoch < EPOCHS) CHECK_OK(pcoord_loader_start(loader, epoch, 0));
    }
  }
  CHECK(heard == EPOCHS * (BATCHES + 1) && ends == EPOCHS);
  close_pair(pair);
  pcoord_pool_destroy(pool);
  pcoord_loader_destroy(loader);
}
