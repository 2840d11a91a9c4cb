// The library as a guest in programs with unusual habits.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "helpers.h"

static bool kernel_remembers_reaped_children(void) {
  struct utsname system;
  int major, minor;
  CHECK(uname(&system) == 0 && sscanf(system.release, "%d.%d", &major, &minor) == 2);
  return major * 100 + minor >= 615;
}

static void check_statuses_under_a_reaping_host(bool always_known) {
  for (int round = 0; round < 20; round++) {
    CHECK_EQ(run(program(LINKED, "0"), PCOORD_OK)->code, 0);
    CHECK_EQ(run(program(LINKED, "7"), PCOORD_ERR_FAILED)->code, 7);
    if (always_known) CHECK_EQ(run(shell("exit 3"), PCOORD_ERR_FAILED)->code, 3);
  }
  CHECK_EQ(run(program(LINKED, "crash"), PCOORD_ERR_CRASHED)->signal, SIGSEGV);
  if (always_known) CHECK_EQ(run(shell("kill $$"), PCOORD_ERR_CRASHED)->signal, SIGTERM);
}

TEST(statuses_are_known_when_sigchld_is_ignored) {
  signal(SIGCHLD, SIG_IGN);
  check_statuses_under_a_reaping_host(kernel_remembers_reaped_children());
}

static void reap_all(int signal) {
  (void)signal;
  int saved = errno;
  while (waitpid(-1, NULL, WNOHANG) > 0) continue;
  errno = saved;
}

TEST(statuses_are_known_when_the_host_reaps_every_child) {
  sigaction(SIGCHLD, &(struct sigaction){.sa_handler = reap_all}, NULL);
  check_statuses_under_a_reaping_host(kernel_remembers_reaped_children());
}

TEST(a_status_that_cannot_be_known_is_never_success) {
  signal(SIGCHLD, SIG_IGN);
  deny_newer_system_calls();
  check_statuses_under_a_reaping_host(false);
  const pcoord_exit_t *how = run(shell("true"), PCOORD_ERR_CRASHED);
  CHECK(how->code == -1 && how->signal == 0);
  CHECK_CONTAINS(pcoord_last_error(), "unknown status, because this program ignores SIGCHLD");
}

TEST(the_hosts_own_children_are_left_for_it) {
  pid_t own = fork();
  if (own == 0) _exit(5);
  await_death(own);
  run(shell("true"), PCOORD_OK);
  int status;
  CHECK(waitpid(own, &status, 0) == own && WEXITSTATUS(status) == 5);
}

static volatile sig_atomic_t ticks;
static void tick(int signal) { ticks += signal == SIGALRM; }

TEST(signal_settings_stay_ours_and_do_not_reach_the_child) {
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTERM);
  sigprocmask(SIG_SETMASK, &blocked, NULL);
  signal(SIGPIPE, SIG_IGN);
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);

  for (int round = 0; round < 20; round++) {
    const char *status = output_of(program("cat", "/proc/self/status"));
    CHECK_CONTAINS(status, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000");
  }
  run(program("sleep", "0.05"), PCOORD_OK);
  sigprocmask(SIG_SETMASK, NULL, &blocked);
  CHECK(ticks > 0 && sigismember(&blocked, SIGTERM) && !sigismember(&blocked, SIGINT));
  CHECK(signal(SIGPIPE, SIG_IGN) == SIG_IGN && signal(SIGCHLD, SIG_DFL) == SIG_DFL);
}

TEST(ctrl_c_for_our_process_group_does_not_reach_the_child) {
  setpgid(0, 0);
  CHECK_EQ(getpgrp(), getpid());
  signal(SIGINT, SIG_IGN);
  pcoord_process_t *process = spawn(program("sleep", "600"));
  CHECK_EQ(kill(0, SIGINT), 0);
  CHECK_OK(pcoord_process_shutdown(process, PATIENCE_MS));
  CHECK_EQ(join(process, PCOORD_ERR_CRASHED)->signal, SIGTERM);
  pcoord_process_destroy(process);
}

WORKER(talker) {
  fputs("to stderr\n", stderr);
  return puts("to stdout") < 0 || fflush(stdout) != 0 || getchar() != EOF;
}

TEST(closed_standard_streams_stay_closed_and_a_file_in_their_place_is_not_written) {
  enter_scratch_folder();
  int real_stderr = dup(STDERR_FILENO);
  for (int fd = 0; fd < 3; fd++) close(fd);
  pcoord_process_t *waiting = spawn(program("sleep", "600"));
  bool had_tail = strcmp(run(worker(&talker), PCOORD_OK)->stderr_tail, "to stderr\n") == 0;
  int last = -1;
  for (int fd = 0; fd < 3; fd++) last = open("weights", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  run(worker(&talker), PCOORD_OK);
  dup2(real_stderr, STDERR_FILENO);
  CHECK(had_tail && last == 2 && !*read_file("weights"));
  pcoord_process_destroy(waiting);
}

TEST(a_child_takes_5_descriptors_and_all_share_2) {
  int before = open_descriptor_count();
  for (int count = 1; count <= 3; count++) {
    spawn(program("sleep", "1000"));
    CHECK_EQ(open_descriptor_count() - before, 2 + 5 * count);
  }
}

TEST(running_out_of_descriptors_is_an_error_that_leaks_nothing) {
  int descriptors = open_descriptor_count(), refusals = 0;
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  pcoord_spawn_options_t options = shell("exit 3");
  pcoord_process_t *process = NULL;
  for (int spare = 1; spare <= 16; spare++) {
    limit.rlim_cur = descriptors + spare;
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    if (pcoord_process_spawn(&options, &process) == PCOORD_OK) {
      CHECK_EQ(join(process, PCOORD_ERR_FAILED)->code, 3);
      pcoord_process_destroy(process);
    } else {
      CHECK_CONTAINS(pcoord_last_error(), "descriptors (ulimit -n)");
      refusals++;
    }
    CHECK_EQ(open_descriptor_count(), descriptors);
  }
  CHECK(refusals > 0 && process);
}

TEST(a_fork_cannot_harm_our_children_and_can_start_its_own) {
  pcoord_process_t *process = spawn(program("sleep", "600"));
  pid_t copy = fork();
  if (copy == 0) {
    CHECK_ERROR(pcoord_process_join(process, PCOORD_FOREVER, NULL), PCOORD_ERR_INVALID, "fork");
    CHECK_ERROR(pcoord_process_shutdown(process, 0), PCOORD_ERR_INVALID, "fork");
    pcoord_process_t *own = spawn(worker(&talker));
    pcoord_process_destroy(process);
    join(own, PCOORD_OK);
    pcoord_process_destroy(own);
    exit(0);
  }
  int status;
  CHECK(waitpid(copy, &status, 0) == copy && status == 0);
  CHECK_OK(pcoord_process_signal(process, SIGUSR1));
  CHECK_EQ(join(process, PCOORD_ERR_CRASHED)->signal, SIGUSR1);
  pcoord_process_destroy(process);
}

static long context_switches(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nvcsw;
}

TEST(waiting_for_an_idle_child_does_not_poll) {
  pcoord_process_t *process = spawn(shell("exec sleep 600 2>&-"));
  long switches = context_switches();
  clock_t processor_time = clock();
  CHECK_STATUS(pcoord_process_join(process, 500, NULL), PCOORD_ERR_TIMEOUT);
  CHECK(context_switches() - switches < 20 && clock() - processor_time < CLOCKS_PER_SEC / 10);
  pcoord_process_destroy(process);
}

TEST(under_a_memory_cap_a_spawn_works_or_says_why_and_leaves_no_child) {
  struct rlimit limit;
  getrlimit(RLIMIT_AS, &limit);
  rlim_t in_use = strtoull(read_file("/proc/self/statm"), NULL, 10) * getpagesize();
  pcoord_spawn_options_t options = program("sleep", "600");
  pcoord_process_t *process;

  limit.rlim_cur = in_use + (4 << 20);
  CHECK_EQ(setrlimit(RLIMIT_AS, &limit), 0);
  CHECK_ERROR(pcoord_process_spawn(&options, &process), PCOORD_ERR_SYSTEM, "starting thread");
  CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);

  limit.rlim_cur = in_use + (32 << 20);
  CHECK_EQ(setrlimit(RLIMIT_AS, &limit), 0);
  CHECK_EQ(run(shell("exit 3"), PCOORD_ERR_FAILED)->code, 3);
  options = worker(&talker);
  options.max_output = 1 << 30;
  CHECK_CONTAINS(run(options, PCOORD_ERR_FAILED)->message, "mapping 1073741888 bytes");
}

WORKER(whereabouts) {
  if (task->tag == 0) raise(SIGKILL);
  if (access("marker", F_OK) != 0) return pcoord_fail("it has moved");
  return getenv("SET_EARLIER") && !getenv("SET_LATER") ? 0 : pcoord_fail("its variables differ");
}

TEST(a_replacement_worker_starts_as_the_first_did) {
  enter_scratch_folder();
  fclose(fopen("marker", "w"));
  setenv("SET_EARLIER", "1", 1);
  pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
  options.worker = &whereabouts;
  options.mode = PCOORD_POOL_PROCESSES;
  options.workers = 1;
  pcoord_pool_t *pool;
  CHECK_OK(pcoord_pool_create(&options, PATIENCE_MS, &pool));
  CHECK_EQ(chdir("/"), 0);
  unsetenv("SET_EARLIER");
  setenv("SET_LATER", "1", 1);
  for (uint64_t tag = 0; tag < 2; tag++) {
    const pcoord_result_t *result;
    CHECK_OK(pcoord_pool_submit(pool, tag, NULL, 0, PATIENCE_MS));
    CHECK_OK(pcoord_pool_wait(pool, PATIENCE_MS, &result));
    CHECK_EQ(result->status, tag == 0 ? PCOORD_ERR_CRASHED : PCOORD_OK);
    pcoord_result_release(result);
  }
  pcoord_pool_destroy(pool);
}
