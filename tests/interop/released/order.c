// Prints every sample and seed that loaders give, using only what the first release has.
#include <inttypes.h>
#include <pcoord.h>
#include <stdio.h>

static uint64_t len, position;

static int make(pcoord_task_t *task) {
  *(uint64_t *)pcoord_task_output(task, sizeof task->seed) = task->seed;
  return task->tag % 7 > 1;
}

static int next(void *user, const void **data, size_t *size) {
  if (position++ == len) return len % 3 == 0;
  *data = user;
  *size = 1;
  return 0;
}

static int reset(void *user, uint64_t epoch) { return (position = 0) || !user || epoch > 9; }

static void print_epoch(pcoord_loader_t *loader, uint64_t epoch, uint64_t first_batch) {
  const pcoord_batch_t *batch;
  pcoord_status_t status = pcoord_loader_start(loader, epoch, first_batch);
  while (!status && !(status = pcoord_loader_next(loader, 30000, &batch))) {
    printf("%" PRIu64 ":", batch->number);
    for (size_t i = 0; i < batch->count; i++)
      printf(" %" PRIu64 "/%" PRIx64, batch->indices[i], ((uint64_t *)batch->data)[i]);
    for (size_t i = 0; i < batch->bad_count; i++)
      printf(" bad %" PRIu64 "@%zu", batch->bad[i]->index, batch->bad[i]->position);
    puts("");
    pcoord_batch_release(batch);
  }
  puts(pcoord_status_name(status));
}

int main(void) {
  const uint32_t ends[] = {0, PCOORD_LOADER_NO_REPEAT, PCOORD_LOADER_DROP_LAST};
  pcoord_worker_t worker = {.size = sizeof worker, .name = "seeds", .run = make};
  pcoord_source_t source = {sizeof source, &len, next, reset};
  pcoord_pool_options_t pool = PCOORD_OPTIONS(pcoord_pool_options_t);
  pool.worker = &worker;
  pool.mode = PCOORD_POOL_INLINE;
  for (uint32_t round = 0; round < 2000; round++) {
    pcoord_loader_options_t options = PCOORD_OPTIONS(pcoord_loader_options_t);
    pool.seed = round;
    len = 1 + round % 61;
    options.pool = &pool;
    options.samples = round % 4 ? len : 0;
    options.source = round % 4 ? NULL : &source;
    options.sample_size = sizeof(uint64_t);
    options.batch_size = round % 7;
    options.world_size = 1 + round % 5;
    options.rank = round % 11 % options.world_size;
    options.flags = ends[round % 3] | (round % 4 > 1 ? PCOORD_LOADER_SHUFFLE : 0);
    options.on_bad = round / 3 % 3;
    pcoord_loader_t *loader;
    if (pcoord_loader_create(&options, 30000, &loader)) return 1;
    print_epoch(loader, round % 2, round % 13 / 6);
    pcoord_loader_destroy(loader);
  }
}
