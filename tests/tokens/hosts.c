// What reading token files does to its host: its memory, its descriptors and its signals.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../process/helpers.h"

enum { HEADER = 1024, LENGTH = 1024 };

// An llm.c shard of zeroes, but for its first token.
static void write_sparse(int number, int32_t tokens) {
  char name[32];
  snprintf(name, sizeof name, "%03d.bin", number);
  int32_t start[HEADER / 4 + 1] = {20240520, 1, tokens, [HEADER / 4] = number};
  int fd = open(name, O_WRONLY | O_CREAT, 0600);
  CHECK_EQ(write(fd, start, sizeof start), sizeof start);
  CHECK(ftruncate(fd, HEADER + 2 * (off_t)tokens) == 0 && close(fd) == 0);
}

static pcoord_loader_options_t all_shards(uint64_t global_batch_size) {
  static const pcoord_tokens_t shards = {.size = sizeof shards, .path = "*.bin"};
  static const pcoord_tokens_t *const list[] = {&shards, NULL};
  pcoord_loader_options_t options = PCOORD_OPTIONS(pcoord_loader_options_t);
  options.tokens = list;
  options.sequence_length = LENGTH;
  options.global_batch_size = global_batch_size;
  return options;
}

static pcoord_loader_t *create(const pcoord_loader_options_t *options) {
  pcoord_loader_t *loader;
  CHECK_OK(pcoord_loader_create(options, PATIENCE_MS, &loader));
  return loader;
}

static long kib_of(const char *line) {
  return atol(strstr(read_file("/proc/self/status"), line) + strlen(line));
}

TEST(a_sparse_terabyte_opens_and_seeks_in_flat_memory) {
  enum { SHARDS = 250, TOKENS = 2000000000 };
  enter_scratch_folder();
  for (int number = 0; number < SHARDS; number++) write_sparse(number, TOKENS);
  pcoord_loader_options_t options = all_shards(2);
  options.sequence_length = 127;
  options.flags = PCOORD_LOADER_SHUFFLE;
  long before = kib_of("VmRSS:") + kib_of("VmPTE:");
  pcoord_loader_t *loader = create(&options);
  uint64_t samples, largest = 0;
  CHECK_OK(pcoord_loader_samples(loader, 0, &samples));
  CHECK_EQ(samples, (uint64_t)SHARDS * ((TOKENS - 1) / 127));
  for (uint64_t step = 0; step <= 1000000000; step += 500000) {
    const pcoord_batch_t *batch;
    CHECK_OK(pcoord_loader_seek(loader, 0, step, 0, 1));
    CHECK_OK(pcoord_loader_next(loader, PATIENCE_MS, &batch));
    CHECK(batch->step == step && batch->count == 2 && batch->lens[1] == 512);
    if (batch->indices[0] > largest) largest = batch->indices[0];
    pcoord_batch_release(batch);
  }
  CHECK(largest > samples / 100 * 99);
  // The library's own pages are most of it. Mapping what was read would take 100 MiB more.
  CHECK(kib_of("VmRSS:") + kib_of("VmPTE:") - before < 16 << 10);
  pcoord_loader_destroy(loader);
}

TEST(more_shards_than_descriptors_are_read_after_the_host_changes_its_folder) {
  enter_scratch_folder();
  for (int number = 0; number < 300; number++) write_sparse(number, LENGTH + 1);
  CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}), 0);
  int before = open_descriptor_count();
  pcoord_pool_options_t pool = PCOORD_OPTIONS(pcoord_pool_options_t);
  pool.workers = 2;
  pcoord_loader_options_t options = all_shards(1);
  options.pool = &pool;
  pcoord_loader_t *loader = create(&options);
  char folder[4096];
  CHECK(getcwd(folder, sizeof folder) && chdir("/") == 0);
  CHECK_OK(pcoord_loader_start(loader, 0, 0));
  for (int number = 0; number < 300; number++) {
    const pcoord_batch_t *batch;
    CHECK_OK(pcoord_loader_next(loader, PATIENCE_MS, &batch));
    CHECK_EQ(*(int32_t *)batch->data, number);
    pcoord_batch_release(batch);
  }
  CHECK_EQ(chdir(folder), 0);
  write_sparse(299, 2 * LENGTH);
  const pcoord_batch_t *batch;
  CHECK_OK(pcoord_loader_start(loader, 0, 299));
  CHECK_ERROR(pcoord_loader_next(loader, PATIENCE_MS, &batch), PCOORD_ERR_FAILED, "has grown");
  pcoord_loader_destroy(loader);
  CHECK_EQ(open_descriptor_count(), before);
}

TEST(a_file_that_shrinks_is_an_error_by_name) {
  enter_scratch_folder();
  for (uint32_t on_bad = PCOORD_BAD_REPORT; on_bad <= PCOORD_BAD_SKIP; on_bad++) {
    write_sparse(0, 1000 * LENGTH + 1);
    pcoord_loader_options_t options = all_shards(4);
    options.on_bad = on_bad;
    pcoord_loader_t *loader = create(&options);
    CHECK_OK(pcoord_loader_start(loader, 0, 0));
    // Far beyond what has been read ahead.
    CHECK_EQ(truncate("000.bin", HEADER + 2 * (902 * LENGTH + 1)), 0);
    const pcoord_batch_t *batch;
    pcoord_status_t status;
    size_t good = 0, bad = 0;
    while ((status = pcoord_loader_next(loader, PATIENCE_MS, &batch)) == PCOORD_OK) {
      good += batch->count;
      bad += batch->bad_count;
      if (batch->bad_count) CHECK_CONTAINS(batch->bad[0]->error, "\"000.bin\" has shrunk");
      pcoord_batch_release(batch);
    }
    if (on_bad == PCOORD_BAD_SKIP) {
      CHECK(status == PCOORD_DONE && good == 902 && bad == 98);
    } else {
      CHECK(good == 900 && bad == 0);
      CHECK_ERROR(pcoord_loader_next(loader, 0, &batch), PCOORD_ERR_FAILED,
                  "\"000.bin\" has shrunk");
      write_sparse(0, 1000 * LENGTH + 1);
      CHECK_OK(pcoord_loader_seek(loader, 0, 225, 0, 1));
      CHECK_OK(pcoord_loader_next(loader, PATIENCE_MS, &batch));
      pcoord_batch_release(batch);
    }
    pcoord_loader_destroy(loader);
  }
}

TEST(a_batch_with_documents_has_fewer_than_2_to_the_31_inputs) {
  enter_scratch_folder();
  write_sparse(0, 1 << 30);
  pcoord_tokens_t shard = {
      .size = sizeof shard, .path = "000.bin", .delimiter_place = PCOORD_DELIMITER_AFTER};
  pcoord_loader_options_t options = all_shards(2048);
  options.tokens = (const pcoord_tokens_t *[]){&shard, NULL};
  options.sequence_length = 1 << 20;
  options.flags = PCOORD_LOADER_DOCUMENTS;
  pcoord_loader_t *loader;
  CHECK_ERROR(pcoord_loader_create(&options, 0, &loader), PCOORD_ERR_LIMIT, "2147483648 tokens");
}
