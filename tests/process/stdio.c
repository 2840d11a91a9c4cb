#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "helpers.h"

static int real_stderr;

// Points a standard stream of ours at a pipe, and returns the reading end.
static int capture(int stream) {
  int ends[2];
  CHECK_EQ(pipe2(ends, O_CLOEXEC), 0);
  if (stream == STDERR_FILENO) real_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
  CHECK_EQ(dup2(ends[1], stream), stream);
  close(ends[1]);
  return ends[0];
}

static void restore_stderr(void) { dup2(real_stderr, STDERR_FILENO); }

TEST(by_default_stdin_is_empty_stdout_is_ours_and_stderr_is_forwarded) {
  int output = capture(STDOUT_FILENO), errors = capture(STDERR_FILENO);
  const pcoord_exit_t *how = run(shell("cat; echo out; echo err >&2"), PCOORD_OK);
  restore_stderr();
  close(STDOUT_FILENO);
  CHECK(strcmp(read_all(output), "out\n") == 0);
  CHECK(strcmp(read_all(errors), "err\n") == 0);
  CHECK(strcmp(how->stderr_tail, "err\n") == 0);
}

TEST(inherited_stderr_has_no_tail_and_null_stderr_has_only_that) {
  int errors = capture(STDERR_FILENO);
  pcoord_spawn_options_t options = shell("echo inherited >&2");
  options.stderr_mode = PCOORD_STDIO_INHERIT;
  bool has_tail = *run(options, PCOORD_OK)->stderr_tail;
  options = shell("echo discarded; echo discarded >&2");
  options.stdout_mode = options.stderr_mode = PCOORD_STDIO_NULL;
  const pcoord_exit_t *how = run(options, PCOORD_OK);
  restore_stderr();
  CHECK(!has_tail && strcmp(how->stderr_tail, "discarded\n") == 0);
  CHECK(strcmp(read_all(errors), "inherited\n") == 0);
}

TEST(files_are_read_emptied_shared_and_appended_to) {
  enter_scratch_folder();
  run(shell("echo input > in; echo stale stale stale > log"), PCOORD_OK);
  pcoord_spawn_options_t options = shell("cat; echo first >&2; echo out");
  options.stdin_mode = options.stdout_mode = options.stderr_mode = PCOORD_STDIO_FILE;
  options.stdin_path = "in";
  options.stdout_path = options.stderr_path = "log";
  CHECK_CONTAINS(run(options, PCOORD_OK)->stderr_tail, "first\n");

  options = shell("echo second >&2");
  options.stderr_mode = PCOORD_STDIO_APPEND;
  options.stderr_path = "log";
  CHECK(strcmp(run(options, PCOORD_OK)->stderr_tail, "second\n") == 0);
  CHECK(strcmp(read_file("log"), "input\nfirst\nout\nsecond\n") == 0);
}

TEST(all_three_streams_can_be_pipes) {
  pcoord_spawn_options_t options = shell("tr a-z A-Z; echo done >&2");
  options.stdin_mode = options.stdout_mode = options.stderr_mode = PCOORD_STDIO_PIPE;
  pcoord_process_t *process = spawn(options);
  int ends[3], again;
  for (int stream = 0; stream < 3; stream++) {
    CHECK_OK(pcoord_process_take_pipe(process, stream, &ends[stream]));
    CHECK_EQ(fcntl(ends[stream], F_GETFD), FD_CLOEXEC);
  }
  CHECK_ERROR(pcoord_process_take_pipe(process, 0, &again), PCOORD_ERR_INVALID, "taken already");
  CHECK_EQ(write(ends[0], "hello", 5), 5);
  close(ends[0]);
  join(process, PCOORD_OK);
  pcoord_process_destroy(process);
  CHECK(strcmp(read_all(ends[1]), "HELLO") == 0);
  CHECK(strcmp(read_all(ends[2]), "done\n") == 0);
}

TEST(a_flood_of_stderr_cannot_block_a_child_that_nobody_joins) {
  pcoord_spawn_options_t options = shell("seq 500000 >&2; echo 1");
  options.stderr_mode = PCOORD_STDIO_NULL;
  int output;
  pcoord_process_t *process = spawn_piped(options, &output);
  CHECK_EQ(read_number(output), 1);
  const char *tail = join(process, PCOORD_OK)->stderr_tail;
  CHECK(strlen(tail) > 8000 && strlen(tail) <= 8192 && strncmp(tail, "498", 3) == 0);
  CHECK_CONTAINS(tail, "499999\n500000\n");
  pcoord_process_destroy(process);
}

TEST(a_stalled_stderr_hides_no_exit_and_loses_nothing) {
  int errors = capture(STDERR_FILENO);
  pcoord_process_t *chatty = spawn(shell("seq 200000 >&2"));
  for (int queued = 0; queued < 16384; usleep(1000)) ioctl(errors, FIONREAD, &queued);
  pcoord_process_t *quiet = spawn(shell("exit 3"));
  pcoord_status_t quiet_status = pcoord_process_join(quiet, PATIENCE_MS, NULL);
  pcoord_status_t chatty_status = pcoord_process_join(chatty, 0, NULL);
  int in_order = 0;
  while (in_order < 200000 && read_number(errors) == in_order + 1) in_order++;
  restore_stderr();
  CHECK_EQ(quiet_status, PCOORD_ERR_FAILED);
  CHECK_EQ(chatty_status, PCOORD_ERR_TIMEOUT);
  CHECK_EQ(in_order, 200000);
  join(chatty, PCOORD_OK);
  pcoord_process_destroy(chatty);
  pcoord_process_destroy(quiet);
}

TEST(children_that_have_ended_share_16_mib_for_a_stalled_stderr) {
  enum { KEPT = 16 << 20, SLACK = 256 << 10 };
  int errors = capture(STDERR_FILENO);
  int descriptors = open_descriptor_count();
  for (int i = 0; i < 300; i++) run(shell("head -c 60000 /dev/zero >&2"), PCOORD_OK);
  int kept_open = open_descriptor_count() - descriptors;
  static char bytes[2 * KEPT];
  ssize_t total = 0;
  while (total < KEPT) total += read(errors, bytes + total, KEPT - total);
  spawn(shell("printf . >&2"));
  while (bytes[total - 1] != '.') total += read(errors, bytes + total, SLACK);
  restore_stderr();
  CHECK(total < KEPT + SLACK && kept_open < 10);
}

TEST(a_broken_stderr_raises_no_sigpipe) {
  signal(SIGPIPE, SIG_DFL);
  close(capture(STDERR_FILENO));
  const pcoord_exit_t *how = run(shell("seq 50000 >&2"), PCOORD_OK);
  restore_stderr();
  CHECK_CONTAINS(how->stderr_tail, "50000\n");
}

TEST(join_does_not_wait_for_a_descendant_that_holds_stderr) {
  const pcoord_exit_t *how = run(shell("sleep 600 & echo bye >&2; exit 2"), PCOORD_ERR_FAILED);
  CHECK_CONTAINS(how->stderr_tail, "bye");
}

// A background process group that reads its controlling terminal would be stopped for good.
TEST(a_child_can_read_our_terminal) {
  int master = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  CHECK(master >= 0 && unlockpt(master) == 0);
  CHECK_EQ(write(master, "7\n", 2), 2);
  pid_t host = fork();
  if (host == 0) {
    CHECK(setsid() > 0 && dup2(open(ptsname(master), O_RDWR), STDIN_FILENO) == STDIN_FILENO);
    CHECK_EQ(tcgetpgrp(STDIN_FILENO), getpid());
    pcoord_spawn_options_t options = shell("read code; exit $code");
    options.stdin_mode = PCOORD_STDIO_INHERIT;
    _exit(run(options, PCOORD_ERR_FAILED)->code);
  }
  int status;
  CHECK(waitpid(host, &status, 0) == host && WEXITSTATUS(status) == 7);
}
