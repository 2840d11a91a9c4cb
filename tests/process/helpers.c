#include "helpers.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

pcoord_spawn_options_t shell(const char *script) {
  static _Thread_local const char *argv[] = {"sh", "-c", NULL, NULL};
  argv[2] = script;
  return (pcoord_spawn_options_t){.size = sizeof(pcoord_spawn_options_t), .argv = argv};
}

pcoord_spawn_options_t program(const char *path, const char *argument) {
  static _Thread_local const char *argv[3];
  argv[0] = path;
  argv[1] = argument;
  return (pcoord_spawn_options_t){.size = sizeof(pcoord_spawn_options_t), .argv = argv};
}

pcoord_spawn_options_t worker(const pcoord_worker_t *worker) {
  return (pcoord_spawn_options_t){.size = sizeof(pcoord_spawn_options_t), .worker = worker};
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define REFUSE BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
#define REFUSE_CALL(number) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), REFUSE

void deny_newer_system_calls(void) {
  struct sock_filter rules[] = {
      LOAD(nr),
      REFUSE_CALL(SYS_pidfd_open),
      REFUSE_CALL(SYS_pidfd_send_signal),
      REFUSE_CALL(SYS_close_range),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3),
      LOAD(args[0]),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_PIDFD, 0, 1),
      REFUSE,
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
  CHECK_EQ(syscall(SYS_pidfd_open, getpid(), 0), -1);
}

pcoord_process_t *spawn(pcoord_spawn_options_t options) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (strcmp(test_variant, "no_pidfd") == 0) pthread_once(&once, deny_newer_system_calls);
  pcoord_process_t *process;
  CHECK_OK(pcoord_process_spawn(&options, &process));
  return process;
}

pcoord_process_t *spawn_piped(pcoord_spawn_options_t options, int *output) {
  options.stdout_mode = PCOORD_STDIO_PIPE;
  pcoord_process_t *process = spawn(options);
  CHECK_OK(pcoord_process_take_pipe(process, STDOUT_FILENO, output));
  return process;
}

const pcoord_exit_t *join(pcoord_process_t *process, pcoord_status_t expected) {
  const pcoord_exit_t *how;
  CHECK_STATUS(pcoord_process_join(process, PATIENCE_MS, &how), expected);
  CHECK(how);
  return how;
}

const pcoord_exit_t *run(pcoord_spawn_options_t options, pcoord_status_t expected) {
  static pcoord_process_t *process;
  pcoord_process_destroy(process);
  process = spawn(options);
  return join(process, expected);
}

const char *output_of(pcoord_spawn_options_t options) {
  int output;
  pcoord_process_t *process = spawn_piped(options, &output);
  const char *text = read_all(output);
  join(process, PCOORD_OK);
  pcoord_process_destroy(process);
  return text;
}

static size_t read_some(int fd, char *into, size_t room) {
  struct pollfd ready = {.fd = fd, .events = POLLIN};
  int outcome;
  do outcome = poll(&ready, 1, PATIENCE_MS);
  while (outcome < 0 && errno == EINTR);
  CHECK_EQ(outcome, 1);
  ssize_t count = read(fd, into, room);
  return count < 0 ? 0 : (size_t)count;
}

const char *read_all(int fd) {
  static char text[8 << 20];
  size_t len = 0;
  for (size_t count; (count = read_some(fd, text + len, sizeof text - 1 - len));) len += count;
  text[len] = 0;
  close(fd);
  return text;
}

const char *read_file(const char *path) {
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  return fd < 0 ? "" : read_all(fd);
}

int read_number(int fd) {
  int number = 0;
  for (char digit;; number = number * 10 + digit - '0') {
    CHECK_EQ(read_some(fd, &digit, 1), 1);
    if (digit == '\n') return number;
  }
}

bool is_alive(pid_t pid) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  const char *name_end = strrchr(read_file(path), ')');
  return name_end && !strchr("ZX", name_end[2]);
}

void await_death(pid_t pid) {
  for (int64_t end = monotonic_ms() + PATIENCE_MS; is_alive(pid); usleep(1000))
    CHECK(monotonic_ms() < end);
}

static char scratch[] = "/tmp/pcoord-test-XXXXXX";

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status, (void)kind, (void)walk;
  return remove(path);
}

void remove_tree(const char *path) { nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS); }

static void remove_scratch(void) { remove_tree(scratch); }

void enter_scratch_folder(void) {
  CHECK(mkdtemp(scratch));
  CHECK_EQ(chdir(scratch), 0);
  atexit(remove_scratch);
}
