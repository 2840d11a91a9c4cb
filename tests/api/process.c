// Bad arguments to processes and groups.
#include <signal.h>
#include <unistd.h>

#include "refusals.h"

WORKER(idler) {
  for (;;) pause();
  return 0;
}

static pcoord_process_t *process;
static pcoord_group_t *group;

#define WITH_BAD_SIGNALS(check)                              \
  for (int turn = 0; turn < 4; turn++) {                     \
    int bad = (int[]){-1, 0, SIGRTMAX + 1, INT32_MAX}[turn]; \
    check;                                                   \
  }

// The fields that say what to run are the same for a process and a group.
#define CHECK_TARGET(good, FIELD)                                                         \
  do {                                                                                    \
    FIELD(argv, NULL, INVALID);                                                           \
    FIELD(argv, (const char *const[]){NULL}, INVALID);                                    \
    FIELD(worker, &idler, INVALID);                                                       \
    FIELD(env, LIST("=1"), INVALID);                                                      \
    FIELD(cwd, "/no/such/cwd", NOT_FOUND);                                                \
    good.input_len = 1;                                                                   \
    FIELD(input, "for a worker", INVALID);                                                \
    good.argv = NULL;                                                                     \
    good.worker = &idler;                                                                 \
    WITH_BAD_BYTES({                                                                      \
      good.input_len = len;                                                               \
      FIELD(input, bytes, INVALID);                                                       \
    });                                                                                   \
    good.input_len = 0;                                                                   \
    FIELD(env, LIST("=1"), INVALID);                                                      \
    FIELD(worker, (&(pcoord_worker_t){.size = sizeof idler, .run = idler_run}), INVALID); \
    FIELD(worker, (&(pcoord_worker_t){.size = sizeof idler, .name = "idler"}), INVALID);  \
  } while (0)

TEST(process_options) {
  pcoord_spawn_options_t good = program("true", NULL);
  CLEARS(process, pcoord_process_spawn(NULL, &process), INVALID, "options");
  REFUSES(pcoord_process_spawn(&good, NULL), INVALID, "out");
  FILLING(process, 0, REFUSES_BAD_SIZES(good, "options", pcoord_process_spawn(sized, &process)));
#define SPAWN_FIELD(field, value, status) \
  WITH_FIELD(good, field, value,          \
             CLEARS(process, pcoord_process_spawn(&changed, &process), status, #field))
  SPAWN_FIELD(max_output, 1, INVALID);
  SPAWN_FIELD(stdin_mode, PCOORD_STDIO_APPEND, INVALID);
  SPAWN_FIELD(stdin_mode, 6, INVALID);
  SPAWN_FIELD(stdout_mode, 6, INVALID);
  SPAWN_FIELD(stderr_mode, UINT32_MAX, INVALID);
  SPAWN_FIELD(flags, 1, INVALID);
  SPAWN_FIELD(stdin_path, "/dev/null", INVALID);
  SPAWN_FIELD(stdout_path, "/dev/null", INVALID);
  SPAWN_FIELD(stderr_path, "/dev/null", INVALID);
  good.stdin_mode = good.stdout_mode = good.stderr_mode = PCOORD_STDIO_FILE;
  good.stdin_path = good.stdout_path = good.stderr_path = "/dev/null";
  SPAWN_FIELD(stdin_path, NULL, INVALID);
  SPAWN_FIELD(stdout_path, NULL, INVALID);
  SPAWN_FIELD(stderr_path, NULL, INVALID);
  CHECK_TARGET(good, SPAWN_FIELD);
  SPAWN_FIELD(max_output, SIZE_MAX, LIMIT);
  REFUSES_BAD_SIZES(idler, "options.worker",
                    (good.worker = sized, pcoord_process_spawn(&good, &process)));
}

TEST(process_arguments) {
  pcoord_spawn_options_t good = worker(&idler);
  good.stdout_mode = PCOORD_STDIO_PIPE;
  CHECK_OK(pcoord_process_spawn(GROWN(good), &process));
  const pcoord_exit_t *how;
  size_t index;
  int fd;
  FALLS_BACK(pcoord_process_pid(NULL), -1, "process");
  CLEARS(how, pcoord_process_join(NULL, 0, &how), INVALID, "process");
  WITH_BAD_MS(CLEARS(how, pcoord_process_join(process, bad, &how), INVALID, "timeout_ms"));
  CLEARS(index, pcoord_process_wait_any(NULL, 1, 0, &index), INVALID, "processes");
  CLEARS(index, pcoord_process_wait_any(&process, SIZE_MAX, 0, &index), INVALID, "processes");
  WITH_BAD_MS(
      CLEARS(index, pcoord_process_wait_any(&process, 1, bad, &index), INVALID, "timeout_ms"));
  REFUSES(pcoord_process_wait_any(&process, 1, 0, NULL), INVALID, "index");
  CHECK_STATUS(pcoord_process_wait_any(NULL, 0, PCOORD_FOREVER, &index), PCOORD_DONE);
  GIVES_NO_FD(fd, pcoord_process_fd(NULL, &fd), INVALID, "process");
  REFUSES(pcoord_process_fd(process, NULL), INVALID, "fd");
  GIVES_NO_FD(fd, pcoord_process_take_pipe(NULL, 1, &fd), INVALID, "process");
  GIVES_NO_FD(fd, pcoord_process_take_pipe(process, -1, &fd), INVALID, "stream");
  GIVES_NO_FD(fd, pcoord_process_take_pipe(process, 0, &fd), INVALID, "stream");
  GIVES_NO_FD(fd, pcoord_process_take_pipe(process, 3, &fd), INVALID, "stream");
  REFUSES(pcoord_process_take_pipe(process, 1, NULL), INVALID, "fd");
  REFUSES(pcoord_process_signal(NULL, SIGTERM), INVALID, "process");
  WITH_BAD_SIGNALS(REFUSES(pcoord_process_signal(process, bad), INVALID, "signal"));
  REFUSES(pcoord_process_shutdown(NULL, 0), INVALID, "process");
  WITH_BAD_MS(REFUSES(pcoord_process_shutdown(process, bad), INVALID, "grace_ms"));
  pcoord_process_destroy(NULL);

  CHECK_STATUS(pcoord_process_join(process, 0, NULL), PCOORD_ERR_TIMEOUT);
  CHECK_OK(pcoord_process_take_pipe(process, 1, &fd));
  CHECK_OK(pcoord_process_shutdown(process, INT64_MAX));
  CHECK_EQ(join(process, PCOORD_ERR_CRASHED)->signal, SIGTERM);
  pcoord_process_destroy(process);
}

TEST(group_options) {
  pcoord_group_options_t good = {.size = sizeof good, .argv = LIST("true"), .ranks = 1};
  CLEARS(group, pcoord_group_start(NULL, &group), INVALID, "options");
  REFUSES(pcoord_group_start(&good, NULL), INVALID, "out");
  FILLING(group, 0, REFUSES_BAD_SIZES(good, "options", pcoord_group_start(sized, &group)));
#define GROUP_FIELD(field, value, status) \
  WITH_FIELD(good, field, value,          \
             CLEARS(group, pcoord_group_start(&changed, &group), status, #field))
  GROUP_FIELD(ranks, 0, INVALID);
  GROUP_FIELD(ranks, 4097, LIMIT);
  GROUP_FIELD(ranks, UINT32_MAX, LIMIT);
  GROUP_FIELD(flags, NOT_A_FLAG, INVALID);
  GROUP_FIELD(restart, PCOORD_RESTART_REJOIN + 1, INVALID);
  GROUP_FIELD(backoff_ms, PCOORD_FOREVER, INVALID);
  WITH_BAD_MS(GROUP_FIELD(backoff_ms, bad, INVALID));
  WITH_BAD_MS(GROUP_FIELD(grace_ms, bad, INVALID));
  WITH_BAD_MS(GROUP_FIELD(progress_timeout_ms, bad, INVALID));
  WITH_BAD_BYTES({
    good.no_retry_count = len;
    GROUP_FIELD(no_retry_codes, bytes, INVALID);
  });
  good.no_retry_count = 1;
  GROUP_FIELD(no_retry_codes, &(int32_t){0}, INVALID);
  GROUP_FIELD(no_retry_codes, &(int32_t){256}, INVALID);
  good.no_retry_count = 0;
  GROUP_FIELD(log_dir, "/dev/null/log_dir", PCOORD_ERR_SYSTEM);
  CHECK_TARGET(good, GROUP_FIELD);
  REFUSES_BAD_SIZES(idler, "options.worker",
                    (good.worker = sized, pcoord_group_start(&good, &group)));
}

TEST(group_options_for_rejoins) {
  pcoord_group_options_t good = {.size = sizeof good, .argv = LIST("true"), .ranks = 3};
  GROUP_FIELD(min_ranks, 2, INVALID);
  GROUP_FIELD(rank_multiple, 3, INVALID);
  good.restart = PCOORD_RESTART_REJOIN;
  GROUP_FIELD(min_ranks, 4, INVALID);
  GROUP_FIELD(min_ranks, UINT32_MAX, INVALID);
  GROUP_FIELD(rank_multiple, 2, INVALID);
  GROUP_FIELD(rank_multiple, UINT32_MAX, INVALID);
  WITH_BAD_MS(GROUP_FIELD(rejoin_timeout_ms, bad, INVALID));
  for (int turn = 0; turn < 2; turn++) {
    good.rejoin_timeout_ms = turn ? PCOORD_FOREVER : INT64_MAX;
    CHECK_OK(pcoord_group_start(&good, &group));
    CHECK_OK(pcoord_group_join(group, PATIENCE_MS, NULL));
    pcoord_group_destroy(group);
  }
}

TEST(group_arguments) {
  pcoord_group_options_t good = {.size = sizeof good, .worker = &idler, .ranks = 1};
  good.max_restarts = UINT32_MAX;
  good.backoff_ms = good.grace_ms = good.progress_timeout_ms = INT64_MAX;
  CHECK_OK(pcoord_group_start(GROWN(good), &group));
  const pcoord_group_report_t *report;
  CLEARS(report, pcoord_group_join(NULL, 0, &report), INVALID, "group");
  WITH_BAD_MS(CLEARS(report, pcoord_group_join(group, bad, &report), INVALID, "timeout_ms"));
  REFUSES(pcoord_group_signal(NULL, SIGTERM), INVALID, "group");
  WITH_BAD_SIGNALS(REFUSES(pcoord_group_signal(group, bad), INVALID, "signal"));
  REFUSES(pcoord_group_shutdown(NULL, 0), INVALID, "group");
  WITH_BAD_MS(REFUSES(pcoord_group_shutdown(group, bad), INVALID, "grace_ms"));
  pcoord_group_destroy(NULL);

  CHECK_STATUS(pcoord_group_join(group, 0, NULL), PCOORD_ERR_TIMEOUT);
  CHECK_OK(pcoord_group_shutdown(group, INT64_MAX));
  CHECK_STATUS(pcoord_group_join(group, INT64_MAX, &report), PCOORD_ERR_CANCELLED);
  CHECK(report->restarts == 0 && report->ranks[0]->outcome == PCOORD_RANK_STOPPED);
  pcoord_group_destroy(group);
}
