#include "sampler.h"

#include <poll.h>

static int init(pcoord_task_t *task) {
  const plot_t *plot = task->state = (void *)task->input;
  join_stage(plot->stage);
  stage->inits++;
  return 0;
}

static int run(pcoord_task_t *task) {
  const plot_t *plot = task->state;
  uint64_t index = task->tag;
  stage->runs++;
  if (plot->hold_at && index == plot->hold_at) {
    stage->holding++;
    EVENTUALLY(stage->go);
  }
  if (plot->hang_from && index >= plot->hang_from) {
    stage->holding++;
    while (!pcoord_task_cancelled(task)) pause_briefly();
  }
  bool is_short = plot->short_at && index == plot->short_at;
  sample_t *sample = pcoord_task_output(task, is_short ? sizeof index : sizeof *sample);
  sample->index = index;
  if (is_short) return 0;
  sample->seed = task->seed;
  if (plot->fail_every && index % plot->fail_every == 0) return pcoord_fail("unreadable");
  if (plot->crash_at && index == plot->crash_at) {
    if (variant_mode() == PCOORD_POOL_PROCESSES) abort();
    return 1;
  }
  CHECK(task->input_len >= sizeof sample->input);
  memcpy(&sample->input, (const char *)task->input + task->input_len - sizeof index, sizeof index);
  return 0;
}

static const pcoord_worker_t sampler = {sizeof sampler, "sampler", run, init, NULL};

BEFORE_MAIN(register_sampler) { CHECK_OK(pcoord_register(&sampler)); }

setup_t *new_setup(uint64_t samples) {
  static setup_t setup;
  setup = (setup_t){.pool = puppet_options(), .options = PCOORD_OPTIONS(pcoord_loader_options_t)};
  strcpy(setup.plot.stage, open_stage());
  setup.pool.worker = &sampler;
  setup.pool.max_output = 0;
  setup.pool.config = &setup.plot;
  setup.pool.config_len = sizeof setup.plot;
  setup.options.pool = &setup.pool;
  setup.options.samples = samples;
  setup.options.sample_size = sizeof(sample_t);
  setup.options.batch_size = 8;
  return &setup;
}

pcoord_loader_t *create_loader(const setup_t *setup) {
  pcoord_loader_t *loader;
  CHECK_OK(pcoord_loader_create(&setup->options, PATIENCE_MS, &loader));
  return loader;
}

const pcoord_batch_t *next_batch(pcoord_loader_t *loader) {
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_next(loader, PATIENCE_MS, &batch));
  return batch;
}

int fd_of(pcoord_loader_t *loader) {
  int fd;
  CHECK_OK(pcoord_loader_fd(loader, &fd));
  return fd;
}

bool is_readable(int fd, int timeout_ms) {
  return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

pcoord_status_t next_by_poll(pcoord_loader_t *loader, const pcoord_batch_t **batch) {
  for (;;) {
    CHECK(is_readable(fd_of(loader), PATIENCE_MS));
    int runs = stage->runs;
    pcoord_status_t status = pcoord_loader_next(loader, 0, batch);
    if (status != PCOORD_ERR_TIMEOUT) return status;
    CHECK(is_inline() && stage->runs > runs);
  }
}

record_t record(pcoord_loader_t *loader, uint64_t epoch, uint64_t first_batch) {
  record_t seen = {0};
  CHECK_OK(pcoord_loader_start(loader, epoch, first_batch));
  const pcoord_batch_t *batch;
  while (pcoord_loader_next(loader, PATIENCE_MS, &batch) == PCOORD_OK) {
    CHECK(batch->epoch == epoch && batch->number == first_batch + seen.batches++);
    CHECK(batch->sample_size == sizeof(sample_t) && seen.count + batch->count <= MOST_SAMPLES);
    const sample_t *samples = batch->data;
    for (size_t i = 0; i < batch->count; i++) {
      CHECK(batch->lens[i] == sizeof(sample_t) && batch->indices[i] == samples[i].index);
      CHECK(samples[i].input == samples[i].index);
      seen.samples[seen.count++] = samples[i];
    }
    seen.bad += batch->bad_count;
    pcoord_batch_release(batch);
  }
  CHECK_STATUS(pcoord_loader_next(loader, 0, &batch), PCOORD_DONE);
  return seen;
}

record_t record_anew(const setup_t *setup, uint64_t epoch, uint64_t first_batch) {
  pcoord_loader_t *loader = create_loader(setup);
  record_t seen = record(loader, epoch, first_batch);
  pcoord_loader_destroy(loader);
  return seen;
}

bool same_samples(const sample_t *first, const sample_t *second, size_t count) {
  return memcmp(first, second, count * sizeof *first) == 0;
}
