// What spawn is given, and the ways in which a child fails to start.
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "helpers.h"

static void refused(pcoord_spawn_options_t options, pcoord_status_t status, const char *part) {
  pcoord_process_t *process = (pcoord_process_t *)&options;
  int descriptors = open_descriptor_count();
  CHECK_ERROR(pcoord_process_spawn(&options, &process), status, part);
  CHECK(!process);
  CHECK_EQ(open_descriptor_count(), descriptors);
  CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

static void write_file(const char *path, const char *text, mode_t mode) {
  int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, mode);
  CHECK_EQ(write(fd, text, strlen(text)), strlen(text));
  close(fd);
}

WORKER(idle) { return 0; }

TEST(null_arguments_are_named) {
  pcoord_spawn_options_t options = shell("true");
  pcoord_process_t *process;
  size_t index;
  int fd;
  CHECK_ERROR(pcoord_process_spawn(NULL, &process), PCOORD_ERR_INVALID, "options is NULL");
  CHECK_ERROR(pcoord_process_spawn(&options, NULL), PCOORD_ERR_INVALID, "out is NULL");
  CHECK_ERROR(pcoord_process_join(NULL, 0, NULL), PCOORD_ERR_INVALID, "process is NULL");
  CHECK_ERROR(pcoord_process_shutdown(NULL, 0), PCOORD_ERR_INVALID, "process is NULL");
  CHECK_ERROR(pcoord_process_signal(NULL, 1), PCOORD_ERR_INVALID, "process is NULL");
  CHECK_ERROR(pcoord_process_fd(NULL, &fd), PCOORD_ERR_INVALID, "process is NULL");
  CHECK_EQ(fd, -1);
  CHECK_ERROR(pcoord_process_take_pipe(NULL, 1, &fd), PCOORD_ERR_INVALID, "process is NULL");
  CHECK_ERROR(pcoord_process_wait_any(NULL, 1, 0, &index), PCOORD_ERR_INVALID, "processes");
  CHECK_ERROR(pcoord_process_wait_any(NULL, 0, 0, NULL), PCOORD_ERR_INVALID, "index is NULL");
  CHECK_ERROR(pcoord_register(NULL), PCOORD_ERR_INVALID, "worker is NULL");
  CHECK_EQ(pcoord_process_pid(NULL), -1);
  pcoord_process_destroy(NULL);
}

TEST(values_out_of_range_are_named) {
  pcoord_process_t *process = spawn(shell("true"));
  int fd;
  CHECK_ERROR(pcoord_process_join(process, -2, NULL), PCOORD_ERR_INVALID, "timeout_ms");
  CHECK_ERROR(pcoord_process_shutdown(process, -2), PCOORD_ERR_INVALID, "grace_ms");
  CHECK_ERROR(pcoord_process_signal(process, 65), PCOORD_ERR_INVALID, "signal is 65");
  CHECK_ERROR(pcoord_process_take_pipe(process, 3, &fd), PCOORD_ERR_INVALID, "stream is 3");
  CHECK_ERROR(pcoord_process_take_pipe(process, 1, &fd), PCOORD_ERR_INVALID, "not a PCOORD_STDIO");
  CHECK_OK(pcoord_process_join(process, INT64_MAX, NULL));
  pcoord_process_destroy(process);
}

#define REFUSED_WITH(base, field, value, status, part) \
  do {                                                 \
    pcoord_spawn_options_t options = base;             \
    options.field = value;                             \
    refused(options, status, part);                    \
  } while (0)

TEST(contradictory_options_are_refused) {
  const char *nameless[] = {"=1", NULL};
  REFUSED_WITH(shell("true"), size, 56, PCOORD_ERR_INVALID, "options.size");
  REFUSED_WITH(shell("true"), argv, NULL, PCOORD_ERR_INVALID, "exactly one");
  REFUSED_WITH(shell("true"), worker, &idle, PCOORD_ERR_INVALID, "exactly one");
  REFUSED_WITH(shell("true"), max_output, 1, PCOORD_ERR_INVALID, "for a worker");
  REFUSED_WITH(shell("true"), env, nameless, PCOORD_ERR_INVALID, "env entry");
  REFUSED_WITH(shell("true"), flags, 1, PCOORD_ERR_INVALID, "options.flags");
  REFUSED_WITH(shell("true"), stderr_mode, 6, PCOORD_ERR_INVALID, "options.stderr_mode");
  REFUSED_WITH(shell("true"), stdin_mode, PCOORD_STDIO_APPEND, PCOORD_ERR_INVALID, "stdin_mode");
  REFUSED_WITH(shell("true"), stdout_mode, PCOORD_STDIO_FILE, PCOORD_ERR_INVALID, "stdout_path");
  REFUSED_WITH(shell("true"), stdout_path, "log", PCOORD_ERR_INVALID, "stdout_path");
  REFUSED_WITH(worker(&idle), input_len, 1, PCOORD_ERR_INVALID, "options.input");
  REFUSED_WITH(worker(&idle), max_output, SIZE_MAX, PCOORD_ERR_LIMIT, "max_output");
  refused(program(NULL, NULL), PCOORD_ERR_INVALID, "argv");
  refused(program("", NULL), PCOORD_ERR_INVALID, "argv");
}

TEST(each_failure_to_start_has_its_own_message) {
  enter_scratch_folder();
  write_file("plain", "#!/bin/sh\n", 0644);
  write_file("orphaned", "#!/no/such/interpreter\n", 0755);
  write_file("windows", "#!/bin/sh\r\ntrue\r\n", 0755);
  write_file("marked", "\xef\xbb\xbf#!/bin/sh\n", 0755);
  write_file("garbage", "garbage\n", 0755);
  refused(program("no-such-program", NULL), PCOORD_ERR_NOT_FOUND, "\"no-such-program\": not found");
  refused(program("./absent", NULL), PCOORD_ERR_NOT_FOUND, "no such file");
  refused(program("garbage", NULL), PCOORD_ERR_NOT_FOUND, "put ./ before");
  refused(program("./orphaned", NULL), PCOORD_ERR_NOT_FOUND, "line, \"/no/such/interpreter\", was");
  refused(program("./windows", NULL), PCOORD_ERR_SYSTEM, "(CRLF) line ends");
  refused(program("./marked", NULL), PCOORD_ERR_SYSTEM, "byte-order mark");
  refused(program("./plain", NULL), PCOORD_ERR_SYSTEM, "Permission denied");
  refused(program("./garbage", NULL), PCOORD_ERR_SYSTEM, "#! line");
  const char *locked_path[] = {"PATH=locked", NULL};
  CHECK_EQ(mkdir("locked", 0), 0);
  REFUSED_WITH(shell("true"), env, locked_path, PCOORD_ERR_NOT_FOUND, "not found on PATH");
  CHECK_EQ(rmdir("locked"), 0);
  REFUSED_WITH(shell("true"), cwd, "absent", PCOORD_ERR_NOT_FOUND, "cwd \"absent\"");

  pcoord_spawn_options_t from_file = shell("true");
  from_file.stdin_mode = PCOORD_STDIO_FILE;
  REFUSED_WITH(from_file, stdin_path, "absent", PCOORD_ERR_NOT_FOUND, "\"absent\"");

  static char huge[4 << 20];
  memset(huge, 'x', sizeof huge - 1);
  refused(program("true", huge), PCOORD_ERR_LIMIT, "too long");
}

TEST(the_environment_is_edited_for_the_child_alone) {
  setenv("KEPT", "kept", 1);
  setenv("CHANGED", "old", 1);
  setenv("REMOVED", "old", 1);
  pcoord_spawn_options_t options = shell("echo $KEPT $CHANGED ${REMOVED-unset} [${EMPTY-unset}]");
  options.env = (const char *[]){"CHANGED=1", "CHANGED=a=b", "REMOVED", "ABSENT", "EMPTY=", NULL};
  CHECK_CONTAINS(output_of(options), "kept a=b unset []\n");
  CHECK(strcmp(getenv("CHANGED"), "old") == 0 && getenv("REMOVED") && !getenv("EMPTY"));
}

TEST(a_program_is_found_on_the_childs_path_and_from_its_cwd) {
  enter_scratch_folder();
  run(shell("mkdir tools"), PCOORD_OK);
  write_file("tools/where", "#!/bin/sh\npwd\n", 0755);
  pcoord_spawn_options_t options = program("where", NULL);
  options.env = (const char *[]){"PATH=/absent:tools", NULL};
  CHECK_CONTAINS(output_of(options), "/pcoord-test-");
  options = program("./where", NULL);
  options.cwd = "tools";
  CHECK_CONTAINS(output_of(options), "/tools\n");
}

TEST(an_argument_has_128_kib_and_all_a_quarter_of_the_stack) {
  static char longest[(128 << 10) + 1];
  memset(longest, 'x', 128 << 10);
  refused(program("true", longest), PCOORD_ERR_LIMIT, "too long");
  CHECK_EQ(setrlimit(RLIMIT_STACK, &(struct rlimit){2 << 20, 2 << 20}), 0);
  const char *fits = longest + 1, *argv[] = {"true", fits, fits, fits, fits, NULL};
  pcoord_spawn_options_t options = program("true", NULL);
  options.argv = argv;
  refused(options, PCOORD_ERR_LIMIT, "too long");
  argv[4] = longest + (32 << 10);
  run(options, PCOORD_OK);
}
