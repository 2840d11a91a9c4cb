// What the user sizes, under every `ulimit -v` up to one that it fits: an error, and never an
// abort.
#include <malloc.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../process/helpers.h"

enum { DEEPEST = 1 << 20, LEN = 24 << 20, MOST_KEYS = 1 << 17 };

WORKER(idle) { return 0; }

// Another thread's arena would be room that the cap has counted already.
BEFORE_MAIN(use_one_arena) { mallopt(M_ARENA_MAX, 1); }

static char *value;

// Each try is in a fork, so that none finds memory that an earlier one has left.
static void squeeze(rlim_t step, void (*prepare)(void), pcoord_status_t (*attempt)(void)) {
  enum { REFUSED = 10 };
  value = calloc(1, LEN);
  int refusals = 0, ending;
  for (;; refusals++) {
    if (fork() == 0) {
      if (prepare) prepare();
      rlim_t in_use = strtoull(read_file("/proc/self/statm"), NULL, 10) * getpagesize();
      rlim_t cap = in_use + (2 << 20) + refusals * step;
      CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){cap, cap}), 0);
      pcoord_status_t status = attempt();
      if (status) CHECK_CONTAINS(pcoord_last_error(), "memory");
      _exit(status ? REFUSED : 0);
    }
    CHECK(wait(&ending) > 0 && WIFEXITED(ending) && refusals < 500);
    if (WEXITSTATUS(ending) != REFUSED) break;
  }
  CHECK(ending == 0 && refusals > 0);
}

static pcoord_pool_options_t one_thread(void) {
  pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
  options.worker = &idle;
  options.mode = PCOORD_POOL_THREADS;
  options.workers = 1;
  return options;
}

static pcoord_status_t create_deepest_pool(void) {
  pcoord_pool_options_t options = one_thread();
  options.depth = DEEPEST;
  options.max_output = 8;
  pcoord_pool_t *pool;
  return pcoord_pool_create(&options, PATIENCE_MS, &pool);
}

TEST(the_deepest_pool) { squeeze(16 << 20, NULL, create_deepest_pool); }

static uint32_t batch_size;

static pcoord_status_t start_deepest_loader(void) {
  pcoord_pool_options_t pool = one_thread();
  pcoord_loader_options_t options = PCOORD_OPTIONS(pcoord_loader_options_t);
  pool.depth = DEEPEST / batch_size;
  options.pool = &pool;
  options.samples = 4 * DEEPEST;
  options.sample_size = 8;
  options.batch_size = batch_size;
  pcoord_loader_t *loader;
  pcoord_status_t status = pcoord_loader_create(&options, PATIENCE_MS, &loader);
  return status ? status : pcoord_loader_start(loader, 0, 0);
}

TEST(the_deepest_loader) {
  batch_size = 1;
  squeeze(32 << 20, NULL, start_deepest_loader);
}

TEST(the_largest_batches) {
  batch_size = DEEPEST / 2;
  squeeze(16 << 20, NULL, start_deepest_loader);
}

static char address[128];
static pcoord_store_t *store;

static void start_server(const char *scheme) {
  int output;
  spawn_piped(shell("exec " PCOORD_COMMAND " serve 127.0.0.1:0"), &output);
  int len = sprintf(address, "%s", scheme);
  CHECK(read(output, address + len, sizeof address - len - 1) > 0);
}

static void connect_as_a_rank(void) {
  char job[16];
  pcoord_store_options_t options = PCOORD_OPTIONS(pcoord_store_options_t);
  snprintf(job, sizeof job, "%d", getpid());
  options.world_size = 1;
  options.job = strstr(address, "://") ? NULL : job;
  CHECK_OK(pcoord_store_connect(address, &options, PATIENCE_MS, &store));
}

static pcoord_status_t swap_and_gather(void) {
  const pcoord_buffers_t *parts;
  pcoord_status_t status =
      pcoord_store_compare_set(store, "k", value, LEN, value, LEN, PATIENCE_MS, NULL, NULL);
  return status ? status : pcoord_store_allgatherv(store, "g", value, LEN, PATIENCE_MS, &parts);
}

TEST(large_values) {
  start_server("");
  squeeze(8 << 20, connect_as_a_rank, swap_and_gather);
}

static pcoord_status_t set_and_get(void) {
  const pcoord_buffer_t *held;
  pcoord_status_t status = pcoord_store_set(store, "k", value, 8 << 20, PATIENCE_MS);
  return status ? status : pcoord_store_get(store, "k", PATIENCE_MS, &held);
}

TEST(large_values_in_pytorchs_protocol) {
  start_server("torch://");
  squeeze(2 << 20, connect_as_a_rank, set_and_get);
}

static pcoord_status_t get_most_keys(void) {
  static const char *keys[MOST_KEYS];
  const pcoord_buffers_t *values;
  for (int i = 0; i < MOST_KEYS; i++) keys[i] = "key";
  return pcoord_store_get_many(store, keys, MOST_KEYS, PATIENCE_MS, &values);
}

TEST(the_most_keys) {
  start_server("");
  squeeze(1 << 20, connect_as_a_rank, get_most_keys);
}

static pcoord_status_t start_group(void) {
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.worker = &idle;
  options.ranks = 1;
  options.input = value;
  options.input_len = LEN;
  pcoord_group_t *group;
  return pcoord_group_start(&options, &group);
}

TEST(a_large_input_for_a_group) { squeeze(8 << 20, NULL, start_group); }
