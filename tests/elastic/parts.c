// A rank's own handles across a rejoin, and the group API. The ranks are workers.
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "../process/helpers.h"

#define IS_OLD(call) CHECK_ERROR(call, PCOORD_ERR_CLOSED, "belongs to generation 0")

static pcoord_job_t *job;
static pcoord_store_t *store;
static const pcoord_job_info_t *me;

static void look_again(void) {
  me = pcoord_job_info(job);
  store = pcoord_job_store(job);
}

static void join_job(void) {
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  look_again();
}

static void rejoin(void) {
  CHECK_OK(pcoord_job_rejoin(job, 1, PATIENCE_MS));
  look_again();
}

// A rank that rejoins first must not cut short what the others are doing.
static void await_the_others(void) {
  uint32_t verdict;
  CHECK_OK(pcoord_job_agree(job, 1, true, PATIENCE_MS, &verdict));
}

static void lose_rank(uint32_t rank) {
  await_the_others();
  if (me->rank == rank) raise(SIGKILL);
  CHECK_STATUS(pcoord_store_barrier(store, "loss", PATIENCE_MS), PCOORD_ERR_PEER_LOST);
}

static int leave(void) {
  CHECK_OK(pcoord_store_barrier(store, "end", PATIENCE_MS));
  pcoord_job_destroy(job);
  return 0;
}

static pcoord_group_options_t group_of(uint32_t ranks, const pcoord_worker_t *worker) {
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.worker = worker;
  options.ranks = ranks;
  options.restart = PCOORD_RESTART_REJOIN;
  return options;
}

static pcoord_group_t *group;

static const pcoord_group_report_t *run_group(pcoord_group_options_t options,
                                              pcoord_status_t expected) {
  const pcoord_group_report_t *report;
  pcoord_group_destroy(group);
  CHECK_OK(pcoord_group_start(&options, &group));
  CHECK_STATUS(pcoord_group_join(group, PATIENCE_MS, &report), expected);
  return report;
}

static void await_readable(int fd) {
  CHECK_EQ(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MS), 1);
}

WORKER(store_user) {
  join_job();
  const pcoord_job_info_t *old_info = me, before = *me;
  pcoord_store_t *old[4] = {store}, *made;
  CHECK_OK(pcoord_store_view(store, "view/", &old[1]));
  CHECK_OK(pcoord_store_split(store, "split", 0, 0, PATIENCE_MS, &old[2]));
  CHECK_OK(pcoord_store_view(old[2], "view/", &old[3]));
  await_the_others();
  rejoin();

  CHECK(me != old_info && memcmp(old_info, &before, sizeof before) == 0);
  for (int i = 3; i >= 0; i--) {
    const pcoord_buffer_t *value;
    pcoord_watch_t *watch;
    IS_OLD(pcoord_store_set(old[i], "key", "", 0, PCOORD_FOREVER));
    IS_OLD(pcoord_store_get(old[i], "key", PCOORD_FOREVER, &value));
    IS_OLD(pcoord_store_barrier(old[i], "old", PCOORD_FOREVER));
    IS_OLD(pcoord_store_split(old[i], "old", 0, 0, PCOORD_FOREVER, &made));
    IS_OLD(pcoord_store_view(old[i], "old/", &made));
    IS_OLD(pcoord_store_watch(old[i], "", PCOORD_FOREVER, &watch));
    if (i > 0) pcoord_store_destroy(old[i]);
  }
  CHECK_OK(pcoord_store_split(store, "split", 0, 0, PATIENCE_MS, &made));
  CHECK_OK(pcoord_store_barrier(made, "new", PATIENCE_MS));
  pcoord_store_destroy(made);
  return leave();
}

TEST(old_stores_views_and_subgroups_name_their_generation) {
  run_group(group_of(2, &store_user), PCOORD_OK);
}

WORKER(watcher) {
  join_job();
  pcoord_watch_t *watch;
  const pcoord_change_t *change;
  int fd;
  CHECK_OK(pcoord_store_watch(store, "", PATIENCE_MS, &watch));
  CHECK_OK(pcoord_store_set(store, "key", "", 0, PATIENCE_MS));
  CHECK_OK(pcoord_watch_fd(watch, &fd));
  await_readable(fd);
  rejoin();

  IS_OLD(pcoord_watch_next(watch, PCOORD_FOREVER, &change));
  await_readable(fd);
  pcoord_watch_destroy(watch);
  return leave();
}

TEST(an_old_watch_gives_no_change_that_it_holds) { run_group(group_of(1, &watcher), PCOORD_OK); }

static pcoord_bus_t *open_bus(void) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.job = job;
  options.flags = PCOORD_BUS_HEAR_SELF;
  options.subscribe = (const char *const[]){"*", NULL};
  options.max_queued_bytes = 4096;
  pcoord_bus_t *bus;
  CHECK_OK(pcoord_bus_open(&options, PATIENCE_MS, &bus));
  return bus;
}

static void *emit_for_ever(void *bus) {
  while (pcoord_bus_emit(bus, "more", "", 0, PCOORD_FOREVER) == PCOORD_OK) continue;
  CHECK_CONTAINS(pcoord_last_error(), "belongs to generation 0");
  return NULL;
}

static void ignore_event(const pcoord_event_t *event, void *user) { (void)event, (void)user; }

WORKER(bus_user) {
  join_job();
  pcoord_bus_t *full = open_bus(), *dispatching = open_bus();
  pthread_t emitter;
  CHECK_OK(pcoord_bus_start_dispatch(dispatching));
  while (pcoord_bus_emit(full, "more", "", 0, 0) == PCOORD_OK) continue;
  CHECK_EQ(pthread_create(&emitter, NULL, emit_for_ever, full), 0);
  await_the_others();
  rejoin();

  CHECK_EQ(pthread_join(emitter, NULL), 0);
  for (int i = 0; i < 2; i++) {
    pcoord_bus_t *bus = i ? full : dispatching;
    const pcoord_event_t *event;
    int fd;
    IS_OLD(pcoord_bus_recv(bus, PCOORD_FOREVER, &event));
    IS_OLD(pcoord_bus_poll(bus, PCOORD_FOREVER, NULL));
    IS_OLD(pcoord_bus_emit(bus, "old", "", 0, PCOORD_FOREVER));
    IS_OLD(pcoord_bus_send(bus, 0, "old", "", 0, PCOORD_FOREVER));
    IS_OLD(pcoord_bus_subscribe(bus, "old", PCOORD_FOREVER));
    IS_OLD(pcoord_bus_unsubscribe(bus, "*"));
    IS_OLD(pcoord_bus_on(bus, "old", ignore_event, NULL, PCOORD_FOREVER, NULL));
    IS_OLD(pcoord_bus_start_dispatch(bus));
    IS_OLD(pcoord_bus_wait_for_peers(bus, 9, PCOORD_FOREVER));
    CHECK_OK(pcoord_bus_fd(bus, &fd));
    await_readable(fd);
    CHECK_OK(pcoord_bus_shutdown(bus, PCOORD_FOREVER));
    pcoord_bus_destroy(bus);
  }
  return leave();
}

TEST(every_call_on_an_old_bus_names_its_generation) {
  for (uint32_t ranks = 1; ranks <= 2; ranks++) run_group(group_of(ranks, &bus_user), PCOORD_OK);
}

WORKER(tell_pid) {
  pid_t pid = getpid();
  memcpy(pcoord_task_output(task, sizeof pid), &pid, sizeof pid);
  return 0;
}

static pid_t pid_of_pool(pcoord_pool_t *pool) {
  const pcoord_result_t *result;
  CHECK_OK(pcoord_pool_wait(pool, PATIENCE_MS, &result));
  pid_t pid = *(pid_t *)result->data;
  pcoord_result_release(result);
  return pid;
}

static pid_t pid_of_loader(pcoord_loader_t *loader) {
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_next(loader, PATIENCE_MS, &batch));
  pid_t pid = *(pid_t *)batch->data;
  pcoord_batch_release(batch);
  return pid;
}

WORKER(pool_user) {
  join_job();
  if (me->generation > 0) return leave();
  if (me->rank == 0) lose_rank(0);
  pcoord_pool_options_t workers = PCOORD_OPTIONS(pcoord_pool_options_t);
  workers.worker = &tell_pid;
  workers.mode = PCOORD_POOL_PROCESSES;
  workers.workers = 1;
  pcoord_loader_options_t samples = PCOORD_OPTIONS(pcoord_loader_options_t);
  samples.pool = &workers;
  samples.samples = 100;
  samples.sample_size = sizeof(pid_t);
  samples.batch_size = 1;
  pcoord_pool_t *pool;
  pcoord_loader_t *loader;
  CHECK_OK(pcoord_pool_create(&workers, PATIENCE_MS, &pool));
  CHECK_OK(pcoord_loader_create(&samples, PATIENCE_MS, &loader));
  CHECK_OK(pcoord_pool_submit(pool, 0, "", 0, PATIENCE_MS));
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  pid_t of_pool = pid_of_pool(pool), of_loader = pid_of_loader(loader);
  lose_rank(0);
  rejoin();

  CHECK_OK(pcoord_pool_submit(pool, 1, "", 0, PATIENCE_MS));
  CHECK_OK(pcoord_loader_start(loader, 1, 0));
  CHECK_EQ(pid_of_pool(pool), of_pool);
  CHECK_EQ(pid_of_loader(loader), of_loader);
  pcoord_pool_destroy(pool);
  pcoord_loader_destroy(loader);
  return leave();
}

TEST(pools_and_loaders_keep_their_workers) {
  pcoord_group_options_t options = group_of(2, &pool_user);
  options.max_restarts = 1;
  const pcoord_group_report_t *report = run_group(options, PCOORD_OK);
  CHECK(!report->cause && report->restarts == 1 && report->rank_count == 2);
  CHECK(report->ranks[0]->restarts == 1 && report->ranks[1]->restarts == 0);
  CHECK_CONTAINS(report->json, "\"generation\": 1");
}

WORKER(survivor_of_rank_0) {
  join_job();
  lose_rank(0);
  pcoord_status_t status = pcoord_job_rejoin(job, 1, PATIENCE_MS);
  if (status) return status == PCOORD_DONE ? 0 : pcoord_fail(pcoord_last_error());
  look_again();
  return leave();
}

TEST(a_group_shrinks_to_its_minimum_and_its_multiple) {
  pcoord_group_options_t options = group_of(4, &survivor_of_rank_0);
  CHECK_EQ(run_group(options, PCOORD_ERR_CRASHED)->cause->rank, 0);
  options.min_ranks = 2;
  CHECK_EQ(run_group(options, PCOORD_OK)->rank_count, 3);
  options.rank_multiple = 2;
  CHECK_EQ(run_group(options, PCOORD_OK)->rank_count, 2);
}

WORKER(late_unless_rank_0) {
  join_job();
  await_the_others();
  if (me->rank > 0) pause();
  rejoin();
  return leave();
}

TEST(a_group_goes_on_without_a_rank_that_misses_its_rejoin_timeout) {
  pcoord_group_options_t options = group_of(2, &late_unless_rank_0);
  options.min_ranks = 1;
  options.rejoin_timeout_ms = 200;
  const pcoord_group_report_t *report = run_group(options, PCOORD_OK);
  CHECK_EQ(report->rank_count, 1);
  CHECK_CONTAINS(report->json, "did not rejoin within 200 ms");
}
