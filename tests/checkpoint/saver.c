// Restores and saves without end, and appends what it does to a log:  saver DIRECTORY LOG
//
// A part begins with its save's name, which is new in each generation of each job, and the rest
// follows from that. So parts of two saves never pass for one.
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

#include "pattern.h"

enum { PATIENCE_MS = 60000 };

static int log_file;
static pcoord_job_t *job;
static pcoord_checkpoint_t *checkpoint;

#define TRY(call)                     \
  do {                                \
    pcoord_status_t status_ = (call); \
    if (status_) return status_;      \
  } while (0)

// A word of the pattern, for rank 0 at index 0, tells which save it is of.
static pcoord_status_t restore(uint64_t *step) {
  const pcoord_checkpoint_info_t *info;
  dprintf(log_file, "%d restoring\n", getpid());
  pcoord_status_t status = pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &info);
  *step = status ? 0 : info->step;
  if (status == PCOORD_ERR_NOT_FOUND) return dprintf(log_file, "%d none\n", getpid()), PCOORD_OK;
  TRY(status);
  uint64_t first, inverse = 0xf1de83e19937733du;
  bool is_right;
  TRY(pcoord_checkpoint_read(checkpoint, 0, &first, sizeof first, PATIENCE_MS));
  uint64_t save = first * inverse / 1000003;
  TRY(check_parts(checkpoint, info, save, 300000, &is_right));
  dprintf(log_file, "%d restored %" PRIu64 " %" PRIu64 " %u %s %s\n", getpid(), save, info->step,
          info->world_size, info->source == PCOORD_CHECKPOINT_DISK ? "disk" : "memory",
          !is_right      ? "wrong"
          : info->damage ? "after-damage"
                         : "right");
  return PCOORD_OK;
}

static pcoord_status_t run_generation(void) {
  const pcoord_job_info_t *me = pcoord_job_info(job);
  uint64_t step, save;
  if (getrandom(&save, sizeof save, 0) < 0) abort();
  save >>= 24;
  TRY(pcoord_store_broadcast(pcoord_job_store(job), "save", 0, &save, sizeof save, PATIENCE_MS));
  TRY(restore(&step));
  for (uint32_t verdict = 0; !(verdict & PCOORD_VERDICT_REJOIN);) {
    step++, save++;
    uint64_t chance = pattern_word(save, me->rank, 1) >> 32;
    size_t len = 8 + chance % 400000;
    void *part;
    TRY(pcoord_checkpoint_begin(checkpoint, step, len, PATIENCE_MS, &part));
    fill_part(part, len, save, me->rank);
    dprintf(log_file, "%d filled %" PRIu64 " %" PRIu64 " %u %u\n", getpid(), save, step,
            me->world_size, me->rank);
    TRY(pcoord_checkpoint_commit(checkpoint));
    if (chance % 13 == 0) {
      TRY(pcoord_checkpoint_flush(checkpoint, PATIENCE_MS));
      dprintf(log_file, "%d flushed %" PRIu64 "\n", getpid(), step);
    }
    TRY(pcoord_job_agree(job, step, true, PATIENCE_MS, &verdict));
  }
  return PCOORD_OK;
}

int main(int argc, char **argv) {
  pcoord_checkpoint_options_t options = PCOORD_OPTIONS(pcoord_checkpoint_options_t);
  options.directory = argv[argc - 2];
  log_file = open(argv[argc - 1], O_WRONLY | O_APPEND | O_CLOEXEC);
  pcoord_status_t status = pcoord_job_join(NULL, PATIENCE_MS, &job);
  if (!status) status = pcoord_checkpoint_open(job, &options, PATIENCE_MS, &checkpoint);
  // A launcher that is being killed may hang up before its ranks die.
  while (!status || status == PCOORD_ERR_PEER_LOST) {
    if (!checkpoint) return 1;
    const pcoord_job_info_t *me = pcoord_job_info(job);
    dprintf(log_file, "%d entered %" PRIu64 " %u\n", getpid(), me->generation, me->world_size);
    status = run_generation();
    if (status && status != PCOORD_ERR_PEER_LOST) break;
    if (pcoord_job_rejoin(job, PCOORD_NO_STEP, PCOORD_FOREVER)) return 1;
  }
  dprintf(log_file, "%d failed %s %s\n", getpid(), pcoord_status_name(status), pcoord_last_error());
  return 1;
}
