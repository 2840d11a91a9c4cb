// A fork of a rank, such as a Python worker, can neither vote nor rejoin, and does the job no harm.
#include <sys/wait.h>
#include <unistd.h>

#include "../process/helpers.h"

static void fork_and_try(pcoord_job_t *job) {
  pid_t child = fork();
  uint32_t verdict = PCOORD_VERDICT_COMMIT;
  if (child == 0) {
    CHECK_ERROR(pcoord_job_agree(job, 9, false, PCOORD_FOREVER, &verdict), PCOORD_ERR_INVALID,
                "fork");
    CHECK_EQ(verdict, 0);
    CHECK_ERROR(pcoord_job_rejoin(job, 9, PCOORD_FOREVER), PCOORD_ERR_INVALID, "fork");
    CHECK_EQ(pcoord_job_previous_rank(job, 0),
             pcoord_job_info(job)->generation ? 0 : PCOORD_NO_RANK);
    pcoord_job_request_stop(job);
    pcoord_job_destroy(job);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

WORKER(forking_rank) {
  pcoord_job_t *job;
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  for (uint64_t step = 1; step <= 2; step++) {
    uint32_t verdict;
    fork_and_try(job);
    CHECK_OK(pcoord_job_agree(job, step, true, PATIENCE_MS, &verdict));
    CHECK_EQ(verdict, PCOORD_VERDICT_COMMIT);
    CHECK_OK(pcoord_job_rejoin(job, step, PATIENCE_MS));
    CHECK(pcoord_job_info(job)->generation == step && pcoord_job_info(job)->step == step);
  }
  pcoord_job_destroy(job);
  return 0;
}

TEST(with_no_launcher) { CHECK_EQ(forking_rank.run(NULL), 0); }

TEST(in_a_group_that_rejoins) {
  pcoord_group_options_t options = PCOORD_OPTIONS(pcoord_group_options_t);
  options.worker = &forking_rank;
  options.ranks = 2;
  options.restart = PCOORD_RESTART_REJOIN;
  pcoord_group_t *group;
  CHECK_OK(pcoord_group_start(&options, &group));
  CHECK_OK(pcoord_group_join(group, PATIENCE_MS, NULL));
  pcoord_group_destroy(group);
}
