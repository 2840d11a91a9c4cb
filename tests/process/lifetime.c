// Joining, signalling and stopping, and that nothing outlives its parent.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "helpers.h"

static int lines_in(const char *text, const char *part) {
  int count = 0;
  for (; (text = strstr(text, part)); text++) count++;
  return count;
}

TEST(join_tells_success_a_code_and_a_signal_apart_on_every_call) {
  CHECK_EQ(run(shell("true"), PCOORD_OK)->code, 0);
  const pcoord_exit_t *how = run(shell("kill -KILL $$"), PCOORD_ERR_CRASHED);
  CHECK(how->code == -1 && how->signal == SIGKILL && !how->out_of_memory && !*how->stack);

  pcoord_process_t *process = spawn(shell("echo why >&2; exit 42"));
  how = join(process, PCOORD_ERR_FAILED);
  CHECK(how->code == 42 && how->signal == 0 && strcmp(how->stderr_tail, "why\n") == 0);
  CHECK_ERROR(pcoord_process_join(process, 0, NULL), PCOORD_ERR_FAILED, "exited with code 42");
  CHECK(join(process, PCOORD_ERR_FAILED) == how);
  pcoord_process_destroy(process);
}

TEST(a_timeout_leaves_the_child_running_and_says_if_it_is_stopped) {
  pcoord_process_t *process = spawn(program("sleep", "600"));
  const pcoord_exit_t *how;
  CHECK_ERROR(pcoord_process_join(process, 0, &how), PCOORD_ERR_TIMEOUT, "sleep (pid ");
  CHECK(!how);
  int64_t start = monotonic_ms();
  CHECK_ERROR(pcoord_process_join(process, 30, &how), PCOORD_ERR_TIMEOUT, "is still running");
  CHECK(monotonic_ms() - start >= 30);

  CHECK_OK(pcoord_process_signal(process, SIGSTOP));
  siginfo_t info;
  CHECK_EQ(waitid(P_PID, pcoord_process_pid(process), &info, WSTOPPED | WNOWAIT), 0);
  CHECK_ERROR(pcoord_process_join(process, 0, &how), PCOORD_ERR_TIMEOUT, "stopped by a signal");
  CHECK_OK(pcoord_process_shutdown(process, PCOORD_FOREVER));
  CHECK_EQ(join(process, PCOORD_ERR_CRASHED)->signal, SIGTERM);
  pcoord_process_destroy(process);
}

WORKER(traceable) {
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  dprintf(STDOUT_FILENO, "1\n");
  return pause();
}

// Kills its tracee, and holds the remains as a debugger at its prompt does.
WORKER(debugger) {
  pid_t pid = *(const pid_t *)task->input;
  CHECK_EQ(ptrace(PTRACE_SEIZE, pid, NULL, NULL), 0);
  kill(pid, SIGKILL);
  siginfo_t info;
  CHECK_EQ(waitid(P_PID, pid, &info, WEXITED | WNOWAIT), 0);
  dprintf(STDOUT_FILENO, "1\n");
  return pause();
}

TEST(a_dead_child_that_a_debugger_holds_delays_no_join) {
  int output;
  pcoord_process_t *process = spawn_piped(worker(&traceable), &output);
  read_number(output);
  pid_t pid = pcoord_process_pid(process);
  pcoord_spawn_options_t options = worker(&debugger);
  options.input = &pid;
  options.input_len = sizeof pid;
  pcoord_process_t *holder = spawn_piped(options, &output);
  read_number(output);

  run(shell("true"), PCOORD_OK);
  CHECK_ERROR(pcoord_process_join(process, 0, NULL), PCOORD_ERR_TIMEOUT, "a debugger holds it");
  pcoord_process_destroy(holder);
  CHECK_EQ(join(process, PCOORD_ERR_CRASHED)->signal, SIGKILL);
  pcoord_process_destroy(process);
}

TEST(a_signal_goes_to_the_child_alone) {
  int output;
  pcoord_process_t *process = spawn_piped(shell("sleep 600 & echo $!; wait"), &output);
  pid_t grandchild = read_number(output);
  CHECK_OK(pcoord_process_signal(process, SIGUSR1));
  CHECK_EQ(join(process, PCOORD_ERR_CRASHED)->signal, SIGUSR1);
  CHECK_OK(pcoord_process_signal(process, SIGKILL));
  CHECK(is_alive(grandchild));
  pcoord_process_destroy(process);
  CHECK(!is_alive(grandchild));
}

TEST(a_child_that_ignores_sigterm_is_killed_after_the_grace) {
  int output;
  pcoord_process_t *process =
      spawn_piped(shell("trap '' TERM; sleep 600 & echo $!; wait"), &output);
  pid_t grandchild = read_number(output);
  int64_t start = monotonic_ms();
  CHECK_OK(pcoord_process_shutdown(process, 100));
  CHECK(monotonic_ms() - start >= 100 && !is_alive(grandchild));
  const pcoord_exit_t *how = join(process, PCOORD_ERR_CRASHED);
  CHECK(how->signal == SIGKILL && !how->out_of_memory);
  CHECK_OK(pcoord_process_shutdown(process, 0));
  pcoord_process_destroy(process);
}

WORKER(slow_grandchild) {
  if (fork() == 0) {
    sigset_t term;
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    sigprocmask(SIG_BLOCK, &term, NULL);
    dprintf(STDOUT_FILENO, "1\n");
    sigwaitinfo(&term, NULL);
    usleep(50000);
    dprintf(STDOUT_FILENO, "saved");
    _exit(0);
  }
  return pause();
}

TEST(a_descendant_keeps_its_grace_after_the_child_has_ended) {
  int output;
  pcoord_process_t *process = spawn_piped(worker(&slow_grandchild), &output);
  read_number(output);
  CHECK_OK(pcoord_process_shutdown(process, PCOORD_FOREVER));
  pcoord_process_destroy(process);
  CHECK_CONTAINS(read_all(output), "saved");
}

static void *join_crashed(void *process) { return (void *)join(process, PCOORD_ERR_CRASHED); }

TEST(shutdown_ends_the_joins_of_other_threads) {
  pcoord_process_t *process = spawn(program("sleep", "600"));
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, join_crashed, process);
  CHECK_OK(pcoord_process_shutdown(process, PATIENCE_MS));
  for (int i = 0; i < 3; i++) {
    void *how;
    pthread_join(threads[i], &how);
    CHECK_EQ(((pcoord_exit_t *)how)->signal, SIGTERM);
  }
  pcoord_process_destroy(process);
}

TEST(wait_any_gives_children_in_the_order_in_which_they_ended) {
  pcoord_process_t *processes[4] = {NULL};
  for (int i = 1; i < 4; i++) processes[i] = spawn(program("sleep", "600"));
  size_t index, order[] = {2, 3, 1};
  CHECK_ERROR(pcoord_process_wait_any(processes, 4, 10, &index), PCOORD_ERR_TIMEOUT, "of the 3");
  for (int i = 0; i < 3; i++) {
    CHECK_OK(pcoord_process_signal(processes[order[i]], SIGKILL));
    CHECK_OK(pcoord_process_wait_any(&processes[order[i]], 1, PATIENCE_MS, &index));
  }
  for (int i = 0; i < 3; i++) {
    CHECK_OK(pcoord_process_wait_any(processes, 4, 0, &index));
    CHECK_EQ(index, order[i]);
    pcoord_process_destroy(processes[index]);
    processes[index] = NULL;
  }
  CHECK_STATUS(pcoord_process_wait_any(processes, 4, PCOORD_FOREVER, &index), PCOORD_DONE);
}

TEST(the_descriptor_is_readable_once_join_would_not_wait) {
  pcoord_process_t *early = spawn(program("sleep", "600")), *late = spawn(shell("true"));
  struct pollfd ready = {.events = POLLIN};
  CHECK_OK(pcoord_process_fd(early, &ready.fd));
  CHECK_EQ(poll(&ready, 1, 0), 0);
  CHECK_OK(pcoord_process_signal(early, SIGKILL));
  CHECK_EQ(poll(&ready, 1, PATIENCE_MS), 1);
  CHECK_STATUS(pcoord_process_join(early, 0, NULL), PCOORD_ERR_CRASHED);
  CHECK_EQ(poll(&ready, 1, 0), 1);

  join(late, PCOORD_OK);
  CHECK_OK(pcoord_process_fd(late, &ready.fd));
  CHECK_EQ(poll(&ready, 1, 0), 1);
  pcoord_process_destroy(early);
  pcoord_process_destroy(late);
}

static void *spawn_cat(void *unused) {
  (void)unused;
  pcoord_spawn_options_t options = program("cat", NULL);
  options.stdin_mode = PCOORD_STDIO_PIPE;
  return spawn(options);
}

TEST(a_child_outlives_the_thread_that_started_it) {
  pthread_t thread;
  void *process;
  pthread_create(&thread, NULL, spawn_cat, NULL);
  pthread_join(thread, &process);
  CHECK_STATUS(pcoord_process_join(process, 50, NULL), PCOORD_ERR_TIMEOUT);
  int input;
  CHECK_OK(pcoord_process_take_pipe(process, STDIN_FILENO, &input));
  close(input);
  join(process, PCOORD_OK);
  pcoord_process_destroy(process);
}

static void start_family(void) {
  spawn(shell("trap '' TERM HUP; sleep 600 & echo $$; echo $!; wait"));
}

// A fork of this process is the host, so that only its own lifelines can end its family.
static void check_family_dies(void (*host_body)(int orders), int signal) {
  int pids[2], orders[2];
  CHECK(pipe(pids) == 0 && pipe(orders) == 0);
  pid_t host = fork();
  if (host == 0) {
    close(orders[1]);
    dup2(pids[1], STDOUT_FILENO);
    host_body(orders[0]);
    _exit(0);
  }
  pid_t child = read_number(pids[0]), grandchild = read_number(pids[0]);
  CHECK(is_alive(child) && is_alive(grandchild));
  CHECK(signal ? kill(host, signal) == 0 : write(orders[1], "", 1) == 1);
  CHECK_EQ(waitpid(host, NULL, 0), host);
  await_death(child);
  await_death(grandchild);
  for (int i = 0; i < 2; i++) close(pids[i]), close(orders[i]);
}

static void await_order(int orders) { CHECK(read(orders, &(char){0}, 1) >= 0); }

static void plain_host(int orders) {
  start_family();
  await_order(orders);
}

TEST(descendants_die_with_a_parent_that_is_killed_or_exits) {
  for (int round = 0; round < 25; round++) check_family_dies(plain_host, SIGKILL);
  check_family_dies(plain_host, 0);
}

static void forking_host(int orders) {
  pcoord_spawn_options_t options = shell("read go; sleep 600 & echo $$; echo $!; wait");
  options.stdin_mode = PCOORD_STDIO_PIPE;
  int input;
  CHECK_OK(pcoord_process_take_pipe(spawn(options), STDIN_FILENO, &input));
  if (fork() == 0) CHECK_EQ(write(input, "\n", 1), 1);
  await_order(orders);
}

TEST(a_surviving_fork_of_the_parent_keeps_no_descendant_alive) {
  check_family_dies(forking_host, SIGKILL);
}

WORKER(middle) {
  start_family();
  return pause();
}

static void nested_host(int orders) {
  spawn(worker(&middle));
  await_order(orders);
}

TEST(death_passes_down_through_children_that_use_pcoord) {
  check_family_dies(nested_host, SIGKILL);
}

static void *spawn_for_ever(void *unused) {
  (void)unused;
  for (int i = 0; i < 100; i++) spawn(program("sleep", "600"));
  return NULL;
}

// Every child holds the pipe as its stdout, so end of file shows that none is left.
TEST(a_parent_killed_in_the_middle_of_spawning_leaves_nothing) {
  for (int round = 0; round < 40; round++) {
    int ends[2];
    CHECK_EQ(pipe2(ends, O_CLOEXEC), 0);
    pid_t host = fork();
    if (host == 0) {
      dup2(ends[1], STDOUT_FILENO);
      pthread_t thread;
      for (int i = 0; i < 2; i++) pthread_create(&thread, NULL, spawn_for_ever, NULL);
      usleep(500 + round * 100);
      raise(SIGKILL);
    }
    close(ends[1]);
    CHECK_EQ(waitpid(host, NULL, 0), host);
    CHECK(!*read_all(ends[0]));
  }
}

// A write lease holds up any exec of the file, as a stalled file system does.
TEST(a_child_that_is_stuck_in_its_exec_dies_with_its_parent) {
  enter_scratch_folder();
  run(shell("cp /bin/true slow"), PCOORD_OK);
  sigset_t lease_is_wanted;
  sigemptyset(&lease_is_wanted);
  sigaddset(&lease_is_wanted, SIGIO);
  CHECK_EQ(pthread_sigmask(SIG_BLOCK, &lease_is_wanted, NULL), 0);
  int lease = open("slow", O_RDONLY | O_CLOEXEC), ends[2];
  CHECK(fcntl(lease, F_SETLEASE, F_WRLCK) == 0 && pipe2(ends, O_CLOEXEC) == 0);
  pid_t host = fork();
  if (host == 0) {
    dup2(ends[1], STDOUT_FILENO);
    spawn(program("./slow", NULL));
    _exit(1);
  }
  close(ends[1]);
  CHECK_EQ(sigwaitinfo(&lease_is_wanted, NULL), SIGIO);
  CHECK(kill(host, SIGKILL) == 0 && waitpid(host, NULL, 0) == host);
  // Sooner than the 45 s after which the kernel breaks a lease, and so lets the child go.
  CHECK_EQ(poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, 30000), 1);
  CHECK(!*read_all(ends[0]));
}

static void *spawn_and_join_many(void *first_code) {
  for (intptr_t code = (intptr_t)first_code; code < (intptr_t)first_code + 25; code++) {
    char script[64];
    snprintf(script, sizeof script, "exit %d", (int)code);
    pcoord_process_t *process = spawn(code % 5 ? shell(script) : worker(&middle));
    if (code % 5) CHECK_EQ(join(process, PCOORD_ERR_FAILED)->code, code);
    pcoord_process_destroy(process);
  }
  return NULL;
}

TEST(many_threads_spawn_at_once_and_leave_no_descriptor_mapping_or_zombie) {
  CHECK(freopen("/dev/null", "w", stdout));
  int descriptors = open_descriptor_count();
  pthread_t threads[8];
  for (intptr_t i = 0; i < 8; i++)
    pthread_create(&threads[i], NULL, spawn_and_join_many, (void *)(1 + i * 25));
  for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
  CHECK_EQ(open_descriptor_count(), descriptors);
  CHECK_EQ(lines_in(read_file("/proc/self/maps"), "memfd:"), 0);
  CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

// A GPU driver's descriptors are not close-on-exec, and its fork handlers poison the child.
static bool fork_handler_ran;
static void note_fork(void) { fork_handler_ran = true; }

WORKER(count_descriptors) { return open_descriptor_count(); }

TEST(a_child_is_not_forked_and_inherits_no_descriptor) {
  pthread_atfork(note_fork, note_fork, note_fork);
  int device = open("/dev/zero", O_RDWR);
  CHECK(device > 2 && dup2(device, 900) == 900);
  pcoord_process_t *sibling = spawn(program("sleep", "600"));
  const char *listing = output_of(shell("ls -l /proc/$$/fd"));
  CHECK(!strstr(listing, "/dev/zero") && !strstr(listing, "pidfd"));
  CHECK_EQ(lines_in(listing, " -> "), 4);  // the standard streams and the report page
  CHECK_EQ(run(worker(&count_descriptors), PCOORD_ERR_FAILED)->code, 3);
  CHECK(!fork_handler_ran && fcntl(device, F_GETFD) == 0);
  pcoord_process_destroy(sibling);
}
