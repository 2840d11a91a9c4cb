// The registry, and workers that run once in a child.
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "helpers.h"

WORKER(reverse) {
  char *output = pcoord_task_output(task, task->input_len);
  if (!output) return 1;
  CHECK_EQ((uintptr_t)output % 64, 0);
  const char *input = task->input;
  CHECK_EQ(input[task->input_len], 0);
  for (size_t i = 0; i < task->input_len; i++) output[i] = input[task->input_len - 1 - i];
  return 0;
}

TEST(a_worker_turns_input_into_output) {
  static char input[(3 << 20) + 1];
  for (size_t i = 0; i < sizeof input; i++) input[i] = (char)(i % 251);
  pcoord_spawn_options_t options = worker(&reverse);
  const pcoord_exit_t *how = run(options, PCOORD_OK);
  CHECK(how->code == 0 && how->signal == 0 && !how->output && how->output_len == 0);
  CHECK(!*how->message && !*how->stack && !*how->stderr_tail);

  options.input = input;
  options.input_len = sizeof input;
  how = run(options, PCOORD_OK);
  CHECK_EQ(how->output_len, sizeof input);
  const char *output = how->output;
  for (size_t i = 0; i < sizeof input; i++) CHECK_EQ(output[i], input[sizeof input - 1 - i]);

  options.max_output = 100;
  how = run(options, PCOORD_ERR_FAILED);
  CHECK_CONTAINS(how->message, "3145729 bytes of output; max_output is 100");
  CHECK(!how->output);
}

TEST(by_default_an_output_has_64_mib) {
  static char input[(64 << 20) + 1];
  input[0] = 1;
  pcoord_spawn_options_t options = worker(&reverse);
  options.input = input;
  options.input_len = sizeof input;
  CHECK_CONTAINS(run(options, PCOORD_ERR_FAILED)->message, "max_output is 67108864");
  options.input_len--;
  const pcoord_exit_t *how = run(options, PCOORD_OK);
  CHECK(how->output_len == 64 << 20 && ((const char *)how->output)[how->output_len - 1] == 1);
}

static char longest_name[257];
static const pcoord_worker_t long_named = {sizeof long_named, longest_name, reverse_run, NULL,
                                           NULL};

BEFORE_MAIN(register_long_named) {
  memset(longest_name, 'n', 256);
  CHECK_OK(pcoord_register(&long_named));
}

TEST(a_name_has_256_bytes) { run(worker(&long_named), PCOORD_OK); }

WORKER(returner) { return atoi(task->input); }

TEST(what_a_worker_returns_is_its_exit_code_and_never_wraps_to_success) {
  const struct {
    char returned[8];
    int code;
    const char *message;
  } cases[] = {{"7", 7, ""}, {"-1", 255, "it returned -1,"}, {"256", 1, "it returned 256,"}};
  for (int i = 0; i < 3; i++) {
    pcoord_spawn_options_t options = worker(&returner);
    options.input = cases[i].returned;
    options.input_len = sizeof cases[i].returned;
    const pcoord_exit_t *how = run(options, PCOORD_ERR_FAILED);
    CHECK_EQ(how->code, cases[i].code);
    CHECK_CONTAINS(how->message, cases[i].message);
    CHECK(!*how->message == !*cases[i].message);
  }
}

WORKER(forgetful) {
  pcoord_fail("the disk is full");
  return 0;
}

static void keep_log(uint32_t level, const char *message, void *kept) {
  if (level == PCOORD_LOG_WARN) snprintf(kept, 256, "%s", message);
}

TEST(the_message_of_a_child_that_exits_with_zero_is_kept_and_logged) {
  static char logged[256];
  CHECK_OK(pcoord_log_to(PCOORD_LOG_WARN, keep_log, logged));
  CHECK_CONTAINS(run(worker(&forgetful), PCOORD_OK)->message, "the disk is full");
  CHECK_CONTAINS(logged, "reported a failure, but exited with code 0: the disk is full");
}

WORKER(failer) { return pcoord_fail(task->input); }

TEST(a_message_of_any_size_arrives_without_blocking) {
  pcoord_spawn_options_t options = worker(&failer);
  options.name = "decoder";
  options.input = "bad \033[2J shard";
  options.input_len = strlen(options.input) + 1;
  const pcoord_exit_t *how = run(options, PCOORD_ERR_FAILED);
  CHECK(how->code == 1 && strcmp(how->message, options.input) == 0);
  CHECK_CONTAINS(pcoord_last_error(), "decoder (pid ");
  CHECK_CONTAINS(pcoord_last_error(), "exited with code 1: bad \\u{1b}[2J shard");

  static char huge[10 << 20];
  memset(huge, 'x', sizeof huge - 1);
  options.input = huge;
  options.input_len = sizeof huge;
  how = run(options, PCOORD_ERR_FAILED);
  CHECK_EQ(strlen(how->message), 65536);
  CHECK_CONTAINS(how->message, "x... (cut from 10485759 bytes)");
}

WORKER(quitter) {
  pcoord_fail("giving up");
  _exit(9);
}

TEST(a_message_survives_an_abrupt_exit) {
  const pcoord_exit_t *how = run(worker(&quitter), PCOORD_ERR_FAILED);
  CHECK(how->code == 9 && strcmp(how->message, "giving up") == 0);
}

TEST(a_program_that_only_links_pcoord_reports_its_message) {
  CHECK_CONTAINS(run(program(LINKED, "fail"), PCOORD_ERR_FAILED)->message, "no checkpoint");
  CHECK_CONTAINS(run(program(LINKED_STATIC, "fail"), PCOORD_ERR_FAILED)->message, "no checkpoint");
  const pcoord_exit_t *how = run(shell("'" LINKED "' fail; exit 4"), PCOORD_ERR_FAILED);
  CHECK(how->code == 4 && strcmp(how->message, "no checkpoint") == 0);
}

static int staged_init(pcoord_task_t *task) {
  if (getenv("FAIL_INIT")) return pcoord_fail("no device");
  task->state = "state";
  printf("init ");
  return 0;
}

static int staged_run(pcoord_task_t *task) {
  printf("run(%s) ", (char *)task->state);
  return 0;
}

static void staged_fini(void *state) {
  printf("fini(%s) %s", (char *)state, read_file("/proc/self/comm"));
}

static const pcoord_worker_t staged = {sizeof staged, "staged", staged_run, staged_init,
                                       staged_fini};
BEFORE_MAIN(register_staged) { CHECK_OK(pcoord_register(&staged)); }

TEST(init_run_and_fini_are_called_in_a_named_child_whose_output_is_flushed) {
  pcoord_spawn_options_t options = worker(&staged);
  CHECK(strcmp(output_of(options), "init run(state) fini(state) staged\n") == 0);
  options.env = (const char *[]){"FAIL_INIT=1", NULL};
  CHECK_CONTAINS(run(options, PCOORD_ERR_FAILED)->message, "no device");
}

WORKER(patient) {
  signal(SIGTERM, SIG_IGN);
  dprintf(STDOUT_FILENO, "%d\n", pcoord_task_cancelled(task));
  while (!pcoord_task_cancelled(task)) usleep(1000);
  return 0;
}

TEST(shutdown_cancels_the_task_of_a_worker_that_survives_sigterm) {
  int output;
  pcoord_process_t *process = spawn_piped(worker(&patient), &output);
  CHECK_EQ(read_number(output), 0);
  CHECK_OK(pcoord_process_shutdown(process, PATIENCE_MS));
  join(process, PCOORD_OK);
  pcoord_process_destroy(process);
}

WORKER(nester) {
  CHECK_EQ(run(worker(&quitter), PCOORD_ERR_FAILED)->code, 9);
  // A copy of this program that inherits our environment must not take itself for the worker.
  char line[4096];
  snprintf(line, sizeof line, "'%s' 2>&1 | grep -q usage", program_invocation_name);
  return system(line);
}

TEST(a_worker_can_start_children_of_its_own) { CHECK(!*run(worker(&nester), PCOORD_OK)->message); }

TEST(the_registry_refuses_what_a_child_could_not_find) {
  pcoord_worker_t other = reverse;
  pcoord_spawn_options_t options = worker(&other);
  pcoord_process_t *process;
  CHECK_OK(pcoord_register(&other));
  run(options, PCOORD_OK);

  other.run = failer_run;
  CHECK_ERROR(pcoord_register(&other), PCOORD_ERR_INVALID, "already registered as \"reverse\"");
  CHECK_ERROR(pcoord_process_spawn(&options, &process), PCOORD_ERR_INVALID, "is not the worker");
  other.name = "late";
  CHECK_ERROR(pcoord_process_spawn(&options, &process), PCOORD_ERR_INVALID, "is not registered");
  CHECK_OK(pcoord_register(&other));
  CHECK_ERROR(pcoord_process_spawn(&options, &process), PCOORD_ERR_INVALID,
              "after pcoord_dispatch");

  char long_name[300] = {0};
  other.name = memset(long_name, 'x', 257);
  CHECK_ERROR(pcoord_register(&other), PCOORD_ERR_LIMIT, "257 bytes; the limit is 256");
  other.name = NULL;
  CHECK_ERROR(pcoord_register(&other), PCOORD_ERR_INVALID, "worker.name");
  other.run = NULL;
  CHECK_ERROR(pcoord_register(&other), PCOORD_ERR_INVALID, "worker.run");
}

static const pcoord_worker_t moody = {sizeof moody, "moody", reverse_run, NULL, NULL};
static pcoord_status_t status_before_dispatch;
static char error_before_dispatch[512];

BEFORE_MAIN(before_dispatch) {
  if (getenv("CLOSE_ALL"))
    for (int fd = 3; fd < 256; fd++) close(fd);
  if (getenv("SKIP_MOODY")) return;
  CHECK_OK(pcoord_register(&moody));
  pcoord_spawn_options_t options = worker(&moody);
  pcoord_process_t *process;
  status_before_dispatch = pcoord_process_spawn(&options, &process);
  snprintf(error_before_dispatch, sizeof error_before_dispatch, "%s", pcoord_last_error());
}

TEST(without_dispatch_a_worker_cannot_start) {
  CHECK_EQ(status_before_dispatch, PCOORD_ERR_INVALID);
  CHECK_CONTAINS(error_before_dispatch, "call pcoord_dispatch first in main");
}

TEST(a_child_that_cannot_serve_says_why_and_never_runs_main) {
  pcoord_spawn_options_t options = worker(&moody);
  options.env = (const char *[]){"SKIP_MOODY=1", NULL};
  CHECK_CONTAINS(run(options, PCOORD_ERR_FAILED)->message, "did not register worker \"moody\"");
  options.env = (const char *[]){"CLOSE_ALL=1", NULL};
  CHECK_CONTAINS(run(options, PCOORD_ERR_FAILED)->message, "closed its inherited descriptors");
}

TEST(workers_still_start_after_the_executable_is_replaced) {
  if (*test_variant) {
    run(shell("rm copy; echo '#!/bin/false' > copy; chmod +x copy"), PCOORD_OK);
    run(worker(&reverse), PCOORD_OK);
    return;
  }
  char script[256];
  snprintf(script, sizeof script, "cp /proc/%d/exe copy && ./copy %s inner", getpid(),
           __func__ + strlen("test_"));
  enter_scratch_folder();
  run(shell(script), PCOORD_OK);
}
