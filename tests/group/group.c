// The group API, with workers as ranks.
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

// The input says what rank 1 does after the first barrier, in its first life.
static int run_rank(pcoord_task_t *task) {
  const char *plot = task->input;
  pcoord_job_t *job;
  if (strcmp(plot, "slow") == 0) signal(SIGTERM, SIG_IGN);
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  const pcoord_job_info_t *me = pcoord_job_info(job);
  pcoord_store_t *store = pcoord_job_store(job);
  if (me->restarts == 0) CHECK_OK(pcoord_store_barrier(store, "start", PATIENCE_MS));
  if (strcmp(plot, "all hang") == 0) pause();
  if (me->rank == 1 && me->attempt + me->restarts == 0) {
    fputs("last words\n", stderr);
    if (strcmp(plot, "crash") == 0) abort();
    if (strcmp(plot, "hang") == 0) pause();
    if (strcmp(plot, "slow") == 0) pcoord_job_destroy(job);
    if (*plot) return pcoord_fail("the disk is full");
  }
  if (me->rank == 1) CHECK_OK(pcoord_store_set(store, "done", "", 0, PATIENCE_MS));
  const pcoord_buffer_t *done = NULL;
  pcoord_status_t status = strcmp(plot, "slow") == 0
                               ? pcoord_store_barrier(store, "end", PATIENCE_MS)
                               : pcoord_store_get(store, "done", PATIENCE_MS, &done);
  int code = status ? pcoord_fail(pcoord_last_error()) : 0;
  pcoord_buffer_release(done);
  pcoord_job_destroy(job);
  return code;
}

static const pcoord_worker_t worker = {.size = sizeof worker, .name = "rank", .run = run_rank};
BEFORE_MAIN(register_worker) { pcoord_register(&worker); }

static pcoord_group_options_t three_workers(const char *plot) {
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.worker = &worker;
  options.input = plot;
  options.input_len = strlen(plot) + 1;
  options.ranks = 3;
  return options;
}

static pcoord_group_options_t two_programs(const char *const *argv) {
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.argv = argv;
  options.ranks = 2;
  return options;
}

static pcoord_group_t *group;
static const pcoord_group_report_t *report;

static pcoord_status_t run(const pcoord_group_options_t *options) {
  pcoord_group_destroy(group);
  CHECK_OK(pcoord_group_start(options, &group));
  return pcoord_group_join(group, PATIENCE_MS, &report);
}

TEST(a_success_has_no_cause) {
  pcoord_group_options_t options = three_workers("");
  CHECK_OK(run(&options));
  CHECK(!report->cause && !*report->text);
  CHECK_EQ(report->rank_count, 3);
  for (uint32_t rank = 0; rank < 3; rank++) {
    CHECK_EQ(report->ranks[rank]->rank, rank);
    CHECK_EQ(report->ranks[rank]->outcome, PCOORD_RANK_SUCCEEDED);
  }
  pcoord_group_destroy(group);
}

TEST(join_returns_the_first_cause_on_every_call) {
  pcoord_group_options_t options = three_workers("slow");
  CHECK_ERROR(run(&options), PCOORD_ERR_FAILED, "the disk is full");
  CHECK_ERROR(pcoord_group_join(group, 0, NULL), PCOORD_ERR_FAILED, "rank 1");
  CHECK(report->cause == report->ranks[1]);
  CHECK(strcmp(report->cause->how->message, "the disk is full") == 0);
  CHECK_CONTAINS(report->cause->how->stderr_tail, "last words");
  CHECK_EQ(report->ranks[0]->outcome, PCOORD_RANK_LOST_PEER);
  CHECK_EQ(report->ranks[2]->outcome, PCOORD_RANK_LOST_PEER);
  CHECK_CONTAINS(report->json, "\"version\": 1");
  pcoord_group_destroy(group);
}

TEST(a_crash_stops_the_others_and_gives_a_stack) {
  pcoord_group_options_t options = three_workers("crash");
  CHECK_ERROR(run(&options), PCOORD_ERR_CRASHED, "SIGABRT");
  CHECK_EQ(report->cause->how->signal, SIGABRT);
  CHECK_CONTAINS(report->cause->how->stack, "run_rank");
  CHECK_EQ(report->ranks[0]->outcome, PCOORD_RANK_STOPPED);
  CHECK(kill(report->ranks[0]->pid, 0) < 0 && errno == ESRCH);
  pcoord_group_destroy(group);
}

TEST(either_policy_recovers_unless_the_code_is_marked) {
  pcoord_group_options_t options = three_workers("fail");
  options.max_restarts = 1;
  CHECK_OK(run(&options));
  CHECK(report->restarts == 1 && report->ranks[1]->restarts == 0);
  options.restart = PCOORD_RESTART_FAILED;
  CHECK_OK(run(&options));
  CHECK(report->ranks[0]->restarts == 0 && report->ranks[1]->restarts == 1);
  options.no_retry_codes = (const int32_t[]){7, 1};
  options.no_retry_count = 2;
  CHECK_ERROR(run(&options), PCOORD_ERR_FAILED, "the disk is full");
  CHECK_EQ(report->restarts, 0);
  pcoord_group_destroy(group);
}

TEST(a_stalled_rank_is_named) {
  pcoord_group_options_t options = three_workers("hang");
  options.progress_timeout_ms = 1500;
  CHECK_ERROR(run(&options), PCOORD_ERR_CRASHED, "made no progress");
  CHECK_EQ(report->cause->rank, 1);
  pcoord_group_destroy(group);
}

TEST(a_tie_is_said_to_be_one_but_has_a_cause) {
  pcoord_group_options_t options = three_workers("all hang");
  options.progress_timeout_ms = 1500;
  CHECK_ERROR(run(&options), PCOORD_ERR_CRASHED, "it is a tie");
  CHECK(report->cause && strstr(pcoord_last_error(), "ranks 0-2, asleep:"));
  pcoord_group_destroy(group);
}

TEST(programs_get_their_environment_and_folder) {
  const char *argv[] = {"sh", "-c", "test \"$COLOUR $WORLD_SIZE $(pwd)\" = 'red 2 /'", NULL};
  pcoord_group_options_t options = two_programs(argv);
  options.env = (const char *[]){"COLOUR=red", NULL};
  options.cwd = "/";
  CHECK_OK(run(&options));
  pcoord_group_destroy(group);
}

TEST(a_restart_has_the_environment_and_folder_of_the_start) {
  const char *script = "[ $PCOORD_ATTEMPT = 0 ] && exec sleep 600; [ $COLOUR$(pwd) = red/ ]";
  pcoord_group_options_t options = two_programs((const char *[]){"sh", "-c", script, NULL});
  options.max_restarts = 1;
  CHECK(setenv("COLOUR", "red", 1) == 0 && chdir("/") == 0);
  CHECK_OK(pcoord_group_start(&options, &group));
  CHECK(setenv("COLOUR", "blue", 1) == 0 && chdir("/proc") == 0);
  CHECK_OK(pcoord_group_signal(group, SIGKILL));
  CHECK_OK(pcoord_group_join(group, PATIENCE_MS, &report));
  CHECK_EQ(report->restarts, 1);
  pcoord_group_destroy(group);
}

TEST(a_timeout_leaves_it_running_and_shutdown_ends_it) {
  pcoord_group_options_t options = two_programs((const char *[]){"sleep", "600", NULL});
  options.max_restarts = 5;
  CHECK_OK(pcoord_group_start(&options, &group));
  CHECK_STATUS(pcoord_group_join(group, 10, &report), PCOORD_ERR_TIMEOUT);
  CHECK(!report);
  CHECK_OK(pcoord_group_shutdown(group, PCOORD_FOREVER));
  CHECK_OK(pcoord_group_shutdown(group, 0));
  CHECK_STATUS(pcoord_group_join(group, 0, &report), PCOORD_ERR_CANCELLED);
  CHECK(!report->cause && report->restarts == 0 && report->ranks[1]->how->signal == SIGTERM);
  pcoord_group_destroy(group);
}

TEST(a_signal_reaches_the_ranks) {
  pcoord_group_options_t options = two_programs((const char *[]){"sleep", "600", NULL});
  CHECK_OK(pcoord_group_start(&options, &group));
  CHECK_ERROR(pcoord_group_signal(group, 0), PCOORD_ERR_INVALID, "signal");
  CHECK_OK(pcoord_group_signal(group, SIGUSR2));
  CHECK_ERROR(pcoord_group_join(group, PATIENCE_MS, NULL), PCOORD_ERR_CRASHED, "SIGUSR2");
  pcoord_group_destroy(group);
}

// Starts one rank, and waits until it has written a line.
static void start_script(const char *script) {
  int ready[2];
  CHECK(pipe(ready) == 0 && dup2(ready[1], STDOUT_FILENO) == STDOUT_FILENO);
  const char *argv[] = {"sh", "-c", script, NULL};
  pcoord_group_options_t options = two_programs(argv);
  options.ranks = 1;
  CHECK_OK(pcoord_group_start(&options, &group));
  char line_end;
  CHECK(read(ready[0], &line_end, 1) == 1);
}

TEST(a_signal_is_not_passed_on_behind_a_script) {
  // The inner shell has a handler, so `pcoord run` would choose it.
  start_script("sh -c 'trap : USR2; echo; sleep 600'; exit");
  CHECK_OK(pcoord_group_signal(group, SIGUSR2));
  CHECK_ERROR(pcoord_group_join(group, PATIENCE_MS, NULL), PCOORD_ERR_CRASHED, "SIGUSR2");
  pcoord_group_destroy(group);
}

TEST(shutdown_does_not_wait_for_a_zombie_that_is_the_hosts_to_reap) {
  CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
  start_script("sh -c 'echo; exec sleep 600'; exit");
  CHECK_OK(pcoord_group_shutdown(group, PCOORD_FOREVER));
  pcoord_group_destroy(group);
}

TEST(the_hosts_children_and_descriptors_are_left_alone) {
  pcoord_group_options_t options = two_programs((const char *[]){"true", NULL});
  pid_t own = fork();
  if (own == 0) _exit(7);
  CHECK_OK(run(&options));
  int descriptors = open_descriptor_count();
  options.flags = PCOORD_GROUP_LABEL_OUTPUT | PCOORD_GROUP_TORCH_STORE;
  for (int i = 0; i < 20; i++) CHECK_OK(run(&options));
  pcoord_group_destroy(group);
  // The last group's threads may still be closing theirs.
  CHECK(open_descriptor_count() < descriptors + 20);
  int status;
  CHECK(waitpid(own, &status, 0) == own && WEXITSTATUS(status) == 7);
}

// Makes fchdir wait, as on a stalled file system. The descriptor is readable once a caller does.
static int hold_up_fchdir(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fchdir, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
}

TEST(a_rank_that_is_stuck_entering_its_folder_dies_with_its_host) {
  int stuck = hold_up_fchdir(), ends[2];
  CHECK(stuck >= 0 && pipe2(ends, O_CLOEXEC) == 0);
  pid_t host = fork();
  if (host == 0) {
    close(stuck);
    dup2(ends[1], STDOUT_FILENO);
    pcoord_group_options_t options = two_programs((const char *[]){"true", NULL});
    _exit(run(&options));
  }
  close(ends[1]);
  CHECK_EQ(poll(&(struct pollfd){.fd = stuck, .events = POLLIN}, 1, PATIENCE_MS), 1);
  CHECK(kill(host, SIGKILL) == 0 && waitpid(host, NULL, 0) == host);
  CHECK_EQ(poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, PATIENCE_MS), 1);
  CHECK_EQ(read(ends[0], &(char){0}, 1), 0);
}

TEST(bad_options_are_named) {
  const pcoord_group_options_t good = two_programs((const char *[]){"true", NULL});
  pcoord_group_options_t options;
#define CHECK_REFUSED(change, status, part) \
  (options = good, options.change);         \
  CHECK_ERROR(pcoord_group_start(&options, &group), status, part)
  CHECK_REFUSED(ranks = 0, PCOORD_ERR_INVALID, "ranks");
  CHECK_REFUSED(ranks = 5000, PCOORD_ERR_LIMIT, "4096");
  CHECK_REFUSED(argv = NULL, PCOORD_ERR_INVALID, "options.argv");
  CHECK_REFUSED(argv = (const char *[]){NULL}, PCOORD_ERR_INVALID, "argv");
  CHECK_REFUSED(worker = &worker, PCOORD_ERR_INVALID, "options.worker");
  CHECK_REFUSED(flags = 64, PCOORD_ERR_INVALID, "options.flags");
  CHECK_REFUSED(restart = 3, PCOORD_ERR_INVALID, "options.restart");
  CHECK_REFUSED(grace_ms = -2, PCOORD_ERR_INVALID, "options.grace_ms");
  CHECK_REFUSED(no_retry_count = 1, PCOORD_ERR_INVALID, "options.no_retry_codes");
  CHECK_REFUSED(size = 8, PCOORD_ERR_INVALID, "options.size");
  CHECK_REFUSED(cwd = "/no/such/folder", PCOORD_ERR_NOT_FOUND, "/no/such/folder");
  options = two_programs((const char *[]){"no-such-program", NULL});
  CHECK_ERROR(pcoord_group_start(&options, &group), PCOORD_ERR_NOT_FOUND, "no-such-program");
  CHECK(!group);
  CHECK_ERROR(pcoord_group_start(NULL, &group), PCOORD_ERR_INVALID, "options");
  CHECK_ERROR(pcoord_group_start(&good, NULL), PCOORD_ERR_INVALID, "out");
  CHECK_ERROR(pcoord_group_join(NULL, 0, NULL), PCOORD_ERR_INVALID, "group");
  pcoord_group_destroy(NULL);
}
