// Every part of the library, as a guest of each awkward host.
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../process/helpers.h"
#include "parts.h"

static void check_it_works(void) {
  pcoord_status_t status = use_part();
  if (status) check_failed(__FILE__, __LINE__, "%s: %s", pcoord_status_name(status), refusal);
}

static void check_no_child(void) { CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD); }

TEST(not_root) {
  enum { NOBODY = 65534 };
  if (geteuid() == 0) {
    CHECK(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    // As after an exec by that user.
    CHECK_EQ(prctl(PR_SET_DUMPABLE, 1), 0);
  }
  check_it_works();
}

TEST(pidfd_denied) {
  deny_newer_system_calls();
  check_it_works();
  check_no_child();
}

// Unity's one thread stays for good with 3 descriptors, and is the one that closes a listener.
static void check_descriptors_return_to(int count) {
  if (strcmp(test_variant, "unity") != 0) {
    CHECK_EQ(open_descriptor_count(), count);
    return;
  }
  for (int64_t end = monotonic_ms() + PATIENCE_MS; open_descriptor_count() > count + 3;)
    CHECK(sched_yield() == 0 && monotonic_ms() < end);
}

// Raises a limit step by step until the part works. Each refusal must say why, and leave nothing.
static void squeeze(int resource, rlim_t tightest, rlim_t step, void (*check_refusal)(void)) {
  const int descriptors = open_descriptor_count();
  struct rlimit usual;
  CHECK_EQ(getrlimit(resource, &usual), 0);
  pcoord_status_t status;
  int refusals = 0;
  do {
    CHECK_EQ(setrlimit(resource, &(struct rlimit){tightest + refusals * step, usual.rlim_max}), 0);
    status = use_part();
    CHECK_EQ(setrlimit(resource, &usual), 0);
    if (status) printf("%s: %s\n", pcoord_status_name(status), refusal);
    if (status) check_refusal();
    CHECK(status != PCOORD_ERR_INTERNAL && status != PCOORD_ERR_TIMEOUT);
    check_descriptors_return_to(descriptors);
    check_no_child();
  } while (status && ++refusals < 200);
  CHECK(refusals > 0 && status == PCOORD_OK);
}

static void check_names_descriptors(void) { CHECK_CONTAINS(refusal, "ulimit -n"); }

TEST(few_descriptors) {
  connect_ms = 3000;
  // A join is slow to give up, and has a variant of its own.
  const int for_the_join = strcmp(test_variant, "checkpoint") == 0 ? 6 : 0;
  squeeze(RLIMIT_NOFILE, open_descriptor_count() + for_the_join, 1, check_names_descriptors);
}

static void check_names_memory(void) { CHECK_CONTAINS(refusal, "memory"); }

TEST(memory_cap) {
  // Grown beforehand, since a program whose every malloc fails cannot even be told why.
  enum { BLOCKS = 64, BLOCK = 64 << 10 };
  void *volatile blocks[BLOCKS + 1];
  for (int i = 0; i <= BLOCKS; i++) blocks[i] = malloc(BLOCK);
  for (int i = 0; i < BLOCKS; i++) free(blocks[i]);
  rlim_t in_use = strtoull(read_file("/proc/self/statm"), NULL, 10) * getpagesize();
  squeeze(RLIMIT_AS, in_use + (1 << 20), 2 << 20, check_names_memory);
  free(blocks[BLOCKS]);
}

static bool streams_stayed_closed;

static bool is_closed(int fd) { return fcntl(fd, F_GETFD) == -1; }

// The kernel hands out the lowest number, so a thread that is starting a worker holds one briefly.
static void look_at_streams(void) {
  const int64_t end = monotonic_ms() + PATIENCE_MS;
  while (!(streams_stayed_closed = is_closed(0) && is_closed(1) && is_closed(2)) &&
         monotonic_ms() < end)
    sched_yield();
}

// Otherwise the host's next printf would go into one of our sockets.
TEST(closed_standard_streams) {
  int real_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
  for (int fd = 0; fd < 3; fd++) close(fd);
  while_open = look_at_streams;
  pcoord_status_t status = use_part();
  dup2(real_stderr, STDERR_FILENO);
  CHECK_OK(status);
  CHECK(streams_stayed_closed);
}

static pid_t lingerer;

static void fork_twice(void) {
  while_open = NULL;
  pid_t user = fork();
  if (user == 0) {
    check_it_works();
    exit(0);
  }
  int status;
  CHECK(waitpid(user, &status, 0) == user && status == 0);
  if ((lingerer = fork()) == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pause();
  }
}

// One fork makes handles of its own and exits. Another holds copies of our descriptors to the end.
TEST(a_host_that_forks) {
  while_open = fork_twice;
  const int64_t start = monotonic_ms();
  check_it_works();
  CHECK(monotonic_ms() - start < PATIENCE_MS);
  CHECK(lingerer > 0 && kill(lingerer, SIGKILL) == 0 && waitpid(lingerer, NULL, 0) == lingerer);
}

static atomic_bool is_busy = true;

static void discard_log(uint32_t level, const char *message, void *user) {
  (void)level, (void)message, (void)user;
}

static void use_global_state(void) {
  CHECK_OK(pcoord_log_to(PCOORD_LOG_DEBUG, discard_log, NULL));
  pcoord_fail("this is no failure");
  check_it_works();
}

static void *keep_using_it(void *unused) {
  while (is_busy) use_global_state();
  return unused;
}

// The first fork comes during the library's first call.
TEST(a_fork_beside_a_busy_thread_finds_no_lock_held) {
  pthread_t thread;
  CHECK_EQ(pthread_create(&thread, NULL, keep_using_it, NULL), 0);
  int forks = 0, status;
  for (int64_t end = monotonic_ms() + 1000; forks < 10 || monotonic_ms() < end; forks++) {
    pid_t user = fork();
    if (user == 0) {
      alarm(PATIENCE_MS / 1000);
      use_global_state();
      _exit(0);
    }
    CHECK_EQ(waitpid(user, &status, 0), user);
    CHECK_EQ(status, 0);
  }
  is_busy = false;
  pthread_join(thread, NULL);
}

static pid_t main_thread;
static volatile sig_atomic_t ticks, strays;

static void on_signal(int signal) {
  int saved = errno;
  ticks += signal == SIGALRM;
  strays += signal == SIGPIPE || gettid() != main_thread;
  while (signal == SIGCHLD && waitpid(-1, NULL, WNOHANG) > 0) continue;
  errno = saved;
}

// They interrupt every system call, and reap every child.
TEST(its_own_signal_handlers) {
  const int signals[] = {SIGALRM, SIGCHLD, SIGPIPE, SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGABRT, 0};
  main_thread = gettid();
  for (const int *signal = signals; *signal; signal++)
    sigaction(*signal, &(struct sigaction){.sa_handler = on_signal}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
  for (int round = 0; round < 10 || ticks < 100; round++) check_it_works();
  CHECK_EQ(strays, 0);
  for (const int *signal = signals; *signal; signal++) {
    struct sigaction action;
    CHECK(sigaction(*signal, NULL, &action) == 0 && action.sa_handler == on_signal);
  }
}
