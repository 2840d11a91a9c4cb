// How a pool of processes treats its environment, its CPUs and its parent's fate.
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "puppet.h"

static void check_variable(pcoord_pool_t *pool, const char *name, const char *expected) {
  order_t order = {.act = GETENV};
  strcpy(order.text, name);
  CHECK_OK(pcoord_pool_submit(pool, 0, &order, sizeof order, 0));
  const pcoord_result_t *result = take(pool, PCOORD_OK);
  if (strcmp(result->data, expected) != 0)
    check_failed(__FILE__, __LINE__, "%s is %s", name, (const char *)result->data);
  pcoord_result_release(result);
}

TEST(workers_get_their_own_environment) {
  setenv("CUDA_VISIBLE_DEVICES", "3", 1);
  setenv("OMP_NUM_THREADS", "64", 1);
  setenv("INHERITED", "yes", 1);
  unsetenv("ADDED");
  pcoord_pool_options_t options = puppet_options();
  pcoord_pool_t *pool = create(&options);
  check_variable(pool, "CUDA_VISIBLE_DEVICES", "");
  const char *singles[] = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS",
                           "VIPS_CONCURRENCY"};
  for (int i = 0; i < 4; i++) check_variable(pool, singles[i], "1");
  check_variable(pool, "INHERITED", "yes");
  pcoord_pool_destroy(pool);
  options.env =
      (const char *[]){"OMP_NUM_THREADS=2", "CUDA_VISIBLE_DEVICES", "ADDED=a=b", "NEVER_SET", NULL};
  pool = create(&options);
  check_variable(pool, "OMP_NUM_THREADS", "2");
  check_variable(pool, "CUDA_VISIBLE_DEVICES", "(unset)");
  check_variable(pool, "ADDED", "a=b");
  check_variable(pool, "NEVER_SET", "(unset)");
  pcoord_pool_destroy(pool);
  CHECK(!getenv("ADDED") && atoi(getenv("OMP_NUM_THREADS")) == 64);
  CHECK(atoi(getenv("CUDA_VISIBLE_DEVICES")) == 3);
}

static uint32_t default_workers(void) {
  pcoord_pool_options_t options = puppet_options();
  options.workers = 0;
  pcoord_pool_t *pool = create(&options);
  uint32_t workers = pcoord_pool_workers(pool);
  pcoord_pool_destroy(pool);
  return workers;
}

TEST(the_worker_count_follows_tasks_ranks_and_affinity) {
  cpu_set_t cpus;
  CHECK(sched_getaffinity(0, sizeof cpus, &cpus) == 0);
  setenv("LOCAL_WORLD_SIZE", "1", 1);
  uint32_t all = pcoord_pool_suggest_workers(0, 0);
  CHECK(all >= 1 && all <= (uint32_t)CPU_COUNT(&cpus) && default_workers() == all);
  CHECK_EQ(pcoord_pool_suggest_workers(32, 32), 1);
  CHECK_EQ(pcoord_pool_suggest_workers(33, 32), all < 2 ? all : 2);
  setenv("LOCAL_WORLD_SIZE", "4096", 1);
  CHECK_EQ(default_workers(), 1);
  setenv("LOCAL_WORLD_SIZE", "1", 1);
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  CHECK(sched_setaffinity(0, sizeof cpus, &cpus) == 0);
  CHECK_EQ(default_workers(), 1);
}

static volatile sig_atomic_t interrupts;
static void note_interrupt(int signal) { interrupts += signal == SIGINT; }

TEST(an_interrupt_to_the_foreground_group_spares_the_workers) {
  CHECK(setpgid(0, 0) == 0 || getpgrp() == getpid());
  signal(SIGINT, note_interrupt);
  pcoord_pool_options_t options = puppet_options();
  pcoord_pool_t *pool = create(&options);
  for (int tag = 0; tag < 10; tag++) submit(pool, tag, HOLD, 8);
  EVENTUALLY(stage->holding == 2);
  kill(-getpid(), SIGINT);
  EVENTUALLY(interrupts == 1);
  stage->go = 1;
  for (int tag = 0; tag < 10; tag++) take_tag(pool);
  CHECK_OK(pcoord_pool_shutdown(pool, PATIENCE_MS));
  CHECK(stats_of(pool).deaths == 0 && stage->finis == 2);
  pcoord_pool_destroy(pool);
}

static const int warnings[] = {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, 0};

TEST(a_schedulers_signals_end_no_worker_and_spoil_no_task) {
  pcoord_pool_options_t options = puppet_options();
  pcoord_pool_t *pool = create(&options);
  for (int tag = 0; tag < 10; tag++) submit(pool, tag, HOLD, 8);
  EVENTUALLY(stage->holding == 2);
  for (const int *signal = warnings; *signal; signal++)
    CHECK(kill(stage->pids[0], *signal) == 0 && kill(stage->pids[1], *signal) == 0);
  stage->go = 1;
  for (int tag = 0; tag < 10; tag++) take_tag(pool);
  CHECK_OK(pcoord_pool_shutdown(pool, PATIENCE_MS));
  CHECK(stats_of(pool).deaths == 0 && stage->finis == 2);
  pcoord_pool_destroy(pool);
}

// Succeeds if a shell that it starts dies of SIGTERM. With tag 1, it raises that itself.
static int terminate(pcoord_task_t *task) {
  if (task->tag == 1) raise(SIGTERM);
  int status = system("kill -TERM $$; exit 0");
  return !(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
}

static const pcoord_worker_t terminator = {sizeof terminator, "terminator", terminate, NULL, NULL};

BEFORE_MAIN(register_terminator_and_warn_early) {
  CHECK_OK(pcoord_register(&terminator));
  if (getenv("WARNED_BEFORE_MAIN")) CHECK_EQ(system("kill -TERM $PPID; kill -USR1 $PPID"), 0);
}

TEST(a_worker_is_spared_from_its_start_but_can_still_end_itself_and_its_programs) {
  pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
  options.worker = &terminator;
  options.mode = PCOORD_POOL_PROCESSES;
  options.workers = 1;
  options.env = (const char *const[]){"WARNED_BEFORE_MAIN=1", NULL};
  pcoord_pool_t *pool = create(&options);
  CHECK_OK(pcoord_pool_submit(pool, 0, NULL, 0, PATIENCE_MS));
  take_tag(pool);
  CHECK_OK(pcoord_pool_submit(pool, 1, NULL, 0, PATIENCE_MS));
  const pcoord_result_t *result = take(pool, PCOORD_ERR_CRASHED);
  CHECK_CONTAINS(result->error, "SIGTERM");
  pcoord_result_release(result);
  pcoord_pool_destroy(pool);
}

// How many of a process's mappings have both texts in their line.
static int mappings_with(int pid, const char *first, const char *second) {
  char line[512];
  snprintf(line, sizeof line, "/proc/%d/maps", pid);
  FILE *maps = fopen(line, "re");
  int count = 0;
  while (fgets(line, sizeof line, maps)) count += strstr(line, first) && strstr(line, second);
  fclose(maps);
  return count;
}

TEST(shared_memory_is_nameless_and_goes_with_a_killed_parent) {
  pcoord_pool_options_t options = puppet_options();
  options.depth = 2;
  options.max_output = 48 << 20;  // Together more than a container's /dev/shm.
  int parent = fork();
  if (parent == 0) {
    pcoord_pool_t *pool = create(&options);
    for (int tag = 0; tag < 2; tag++) submit(pool, tag, HOLD, 0);
    pause();
  }
  EVENTUALLY(stage->holding == 2);
  struct pollfd workers[2];
  for (int i = 0; i < 2; i++) {
    CHECK_EQ(mappings_with(stage->pids[i], "/dev/shm", ""), 0);
    CHECK_EQ(mappings_with(stage->pids[i], "memfd:pcoord-arena", " rw-s "), 1);
    CHECK_EQ(mappings_with(stage->pids[i], "memfd:pcoord-config", " r--s "), 1);
    workers[i] = (struct pollfd){(int)syscall(SYS_pidfd_open, stage->pids[i], 0), POLLIN, 0};
  }
  kill(parent, SIGKILL);
  waitpid(parent, NULL, 0);
  for (int i = 0; i < 2; i++) CHECK_EQ(poll(&workers[i], 1, PATIENCE_MS / 2), 1);
  pcoord_pool_destroy(create(&options));
}
