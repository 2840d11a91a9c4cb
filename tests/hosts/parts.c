// A short use of each part of the library.
#include "parts.h"

#include "../process/helpers.h"

char refusal[4096];
int64_t connect_ms = PATIENCE_MS;
void (*while_open)(void);

static pcoord_status_t first_failure;

static bool ok(pcoord_status_t status) {
  if (status == PCOORD_OK) return true;
  first_failure = status;
  snprintf(refusal, sizeof refusal, "%s", pcoord_last_error());
  return false;
}

static bool opened(pcoord_status_t status) {
  if (ok(status) && while_open) while_open();
  return status == PCOORD_OK;
}

static void check_word(const void *data, size_t len) {
  CHECK(len == 4 && !memcmp(data, "word", 4));
}

WORKER(speaker) {
  memcpy(pcoord_task_output(task, 4), "word", 4);
  return 0;
}

WORKER(member) {
  pcoord_job_t *job;
  int code = pcoord_job_join(NULL, PATIENCE_MS, &job) ? pcoord_fail(pcoord_last_error()) : 0;
  pcoord_job_destroy(job);
  return code;
}

static void set_and_get(pcoord_store_t *store) {
  const pcoord_buffer_t *value;
  if (ok(pcoord_store_set(store, "key", "word", 4, PATIENCE_MS)) &&
      ok(pcoord_store_barrier(store, "set", PATIENCE_MS)) &&
      ok(pcoord_store_get(store, "key", PATIENCE_MS, &value))) {
    check_word(value->data, value->len);
    pcoord_buffer_release(value);
  }
}

static void use_store(void) {
  pcoord_server_t *server;
  pcoord_store_t *store = NULL;
  pcoord_store_options_t options = PCOORD_OPTIONS(pcoord_store_options_t);
  options.world_size = 1;
  if (ok(pcoord_server_start("127.0.0.1:0", NULL, &server)) &&
      opened(pcoord_store_connect(pcoord_server_address(server), &options, connect_ms, &store)))
    set_and_get(store);
  pcoord_store_destroy(store);
  pcoord_server_destroy(server);
}

static void use_job(void) {
  pcoord_job_t *job;
  uint32_t verdict;
  if (opened(pcoord_job_join(NULL, connect_ms, &job)) &&
      ok(pcoord_job_agree(job, 1, true, PATIENCE_MS, &verdict)) &&
      ok(pcoord_job_rejoin(job, 1, connect_ms)))
    set_and_get(pcoord_job_store(job));
  pcoord_job_destroy(job);
}

static void save_and_restore(pcoord_checkpoint_t *checkpoint) {
  const pcoord_checkpoint_info_t *info;
  char word[4];
  void *part;
  if (ok(pcoord_checkpoint_begin(checkpoint, 1, 4, PATIENCE_MS, &part)) &&
      memcpy(part, "word", 4) && ok(pcoord_checkpoint_commit(checkpoint)) &&
      ok(pcoord_checkpoint_flush(checkpoint, PATIENCE_MS)) &&
      ok(pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &info)) &&
      ok(pcoord_checkpoint_read(checkpoint, 0, word, 4, PATIENCE_MS)))
    check_word(word, info->len);
}

static void use_checkpoint(void) {
  char directory[] = "/tmp/pcoord-test-XXXXXX";
  pcoord_checkpoint_options_t options = PCOORD_OPTIONS(pcoord_checkpoint_options_t);
  CHECK((options.directory = mkdtemp(directory)));
  pcoord_job_t *job;
  pcoord_checkpoint_t *checkpoint = NULL;
  if (ok(pcoord_job_join(NULL, connect_ms, &job)) &&
      opened(pcoord_checkpoint_open(job, &options, connect_ms, &checkpoint)))
    save_and_restore(checkpoint);
  pcoord_checkpoint_destroy(checkpoint);
  pcoord_job_destroy(job);
  remove_tree(directory);
}

static pcoord_pool_options_t two_speakers(uint32_t mode) {
  pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
  options.worker = &speaker;
  options.mode = mode;
  options.workers = 2;
  return options;
}

static void use_pool(uint32_t mode) {
  pcoord_pool_options_t options = two_speakers(mode);
  pcoord_pool_t *pool;
  const pcoord_result_t *result;
  if (opened(pcoord_pool_create(&options, PATIENCE_MS, &pool)) &&
      ok(pcoord_pool_submit(pool, 7, NULL, 0, PATIENCE_MS)) &&
      ok(pcoord_pool_wait(pool, PATIENCE_MS, &result))) {
    check_word(result->data, result->len);
    pcoord_result_release(result);
  }
  pcoord_pool_destroy(pool);
}

static void use_loader(void) {
  pcoord_pool_options_t pool = two_speakers(PCOORD_POOL_PROCESSES);
  pcoord_loader_options_t options = PCOORD_OPTIONS(pcoord_loader_options_t);
  options.pool = &pool;
  options.samples = 8;
  options.sample_size = 4;
  pcoord_loader_t *loader;
  const pcoord_batch_t *batch;
  if (opened(pcoord_loader_create(&options, PATIENCE_MS, &loader)) &&
      ok(pcoord_loader_start(loader, 0, 0)) &&
      ok(pcoord_loader_next(loader, PATIENCE_MS, &batch))) {
    check_word(batch->data, batch->sample_size);
    pcoord_batch_release(batch);
  }
  pcoord_loader_destroy(loader);
}

static void use_process(void) {
  pcoord_spawn_options_t options = worker(&speaker);
  options.max_output = 4;
  pcoord_process_t *process;
  const pcoord_exit_t *how;
  if (opened(pcoord_process_spawn(&options, &process)) &&
      ok(pcoord_process_join(process, PATIENCE_MS, &how)))
    check_word(how->output, how->output_len);
  pcoord_process_destroy(process);
}

static void use_group(void) {
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.worker = &member;
  options.ranks = 2;
  pcoord_group_t *group;
  const pcoord_group_report_t *report;
  if (opened(pcoord_group_start(&options, &group)) &&
      ok(pcoord_group_join(group, PATIENCE_MS, &report)))
    CHECK(report->rank_count == 2 && !report->cause);
  pcoord_group_destroy(group);
}

static void hear_word(pcoord_bus_t *bus) {
  const pcoord_event_t *event;
  for (bool heard = false; !heard && ok(pcoord_bus_recv(bus, PATIENCE_MS, &event));) {
    heard = event->kind != PCOORD_EVENT_JOINED;
    if (heard) check_word(event->data, event->len);
    pcoord_event_release(event);
  }
}

static void use_bus(uint32_t transport) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.transport = transport;
  options.listen = "127.0.0.1:0";
  pcoord_bus_t *listener, *caller = NULL;
  if (ok(pcoord_bus_open(&options, PATIENCE_MS, &listener))) {
    options.id = 1;
    options.listen = NULL;
    options.attach = (const char *const[]){pcoord_bus_address(listener), NULL};
    if (opened(pcoord_bus_open(&options, PATIENCE_MS, &caller)) &&
        ok(pcoord_bus_send(caller, 0, "news", "word", 4, PATIENCE_MS)))
      hear_word(listener);
  }
  pcoord_bus_destroy(caller);
  pcoord_bus_destroy(listener);
}

static void use_channel(const char *address) {
  pcoord_channel_options_t options = PCOORD_OPTIONS(pcoord_channel_options_t);
  options.max_message = 4096;
  pcoord_channel_t *trainer, *simulator = NULL;
  const void *data;
  size_t len;
  if (ok(pcoord_channel_listen(address, &options, &trainer)) &&
      opened(
          pcoord_channel_connect(pcoord_channel_address(trainer), NULL, PATIENCE_MS, &simulator)) &&
      ok(pcoord_channel_send(simulator, "word", 4, PATIENCE_MS)) &&
      ok(pcoord_channel_recv(trainer, PATIENCE_MS, &data, &len)))
    check_word(data, len);
  pcoord_channel_destroy(simulator);
  pcoord_channel_destroy(trainer);
}

static void use_unity(void) {
  pcoord_unity_options_t options = PCOORD_OPTIONS(pcoord_unity_options_t);
  options.address = "127.0.0.1:0";
  pcoord_unity_t *unity;
  const pcoord_unity_state_t *state;
  if (opened(pcoord_unity_start(&options, &unity)))
    CHECK_STATUS(pcoord_unity_reset(unity, 10, &state), PCOORD_ERR_UNREACHABLE);
  pcoord_unity_destroy(unity);
}

static bool is(const char *part) { return strcmp(test_variant, part) == 0; }

pcoord_status_t use_part(void) {
  first_failure = PCOORD_OK;
  refusal[0] = '\0';
  if (is("store")) {
    use_store();
  } else if (is("job")) {
    use_job();
  } else if (is("checkpoint")) {
    use_checkpoint();
  } else if (is("threads") || is("processes")) {
    use_pool(is("threads") ? PCOORD_POOL_THREADS : PCOORD_POOL_PROCESSES);
  } else if (is("loader")) {
    use_loader();
  } else if (is("process")) {
    use_process();
  } else if (is("group")) {
    use_group();
  } else if (is("local_bus") || is("tcp_bus")) {
    use_bus(is("local_bus") ? PCOORD_BUS_LOCAL : PCOORD_BUS_TCP);
  } else if (is("shm_channel") || is("tcp_channel")) {
    use_channel(is("shm_channel") ? "shm://" : "127.0.0.1:0");
  } else {
    CHECK(is("unity"));
    use_unity();
  }
  return first_failure;
}
