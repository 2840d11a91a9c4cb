// The orders about checkpoints that tests/elastic/puppet.c takes. A step's bytes are its pattern.
#include "pattern.h"

static pcoord_checkpoint_t *checkpoint;
static pcoord_checkpoint_options_t checkpoint_options = {.size = sizeof checkpoint_options};
static const pcoord_checkpoint_info_t *restored;
static size_t part_len;

// The answer is the part's address.
static pcoord_status_t begin(uint64_t step, int64_t timeout_ms) {
  void *part;
  pcoord_status_t status = pcoord_checkpoint_begin(checkpoint, step, part_len, timeout_ms, &part);
  if (!status) fill_part(part, part_len, step, pcoord_job_info(job)->rank);
  RESULT("%zu", (size_t)part);
  return status;
}

static pcoord_status_t save(uint64_t step, int64_t timeout_ms) {
  pcoord_status_t status = begin(step, timeout_ms);
  return status ? status : pcoord_checkpoint_commit(checkpoint);
}

static pcoord_status_t restore(int64_t timeout_ms) {
  pcoord_status_t status = pcoord_checkpoint_restore(checkpoint, timeout_ms, &restored);
  if (status) return status;
  RESULT("%llu %s %u %llu %s", (unsigned long long)restored->step,
         restored->source == PCOORD_CHECKPOINT_DISK ? "disk" : "memory", restored->world_size,
         (unsigned long long)restored->len, restored->damage ? restored->damage : "");
  return PCOORD_OK;
}

static pcoord_status_t check_restored(size_t piece) {
  bool is_right;
  pcoord_status_t status = check_parts(checkpoint, restored, restored->step, piece, &is_right);
  RESULT("%s", is_right ? "right" : "wrong");
  return status;
}

static pcoord_status_t obey_about_checkpoints(const char *verb, const char *text, int64_t second) {
  static char name[LINE];
  int64_t first = atoll(text), timeout_ms = *text ? first : PATIENCE_MS;
  ON("name") return checkpoint_options.name = strcpy(name, text), PCOORD_OK;
  ON("keep") return checkpoint_options.keep = (uint32_t)first, PCOORD_OK;
  ON("read-only") return checkpoint_options.flags = PCOORD_CHECKPOINT_READ_ONLY, PCOORD_OK;
  ON("length") return part_len = (size_t)first, PCOORD_OK;
  ON("open") {
    checkpoint_options.directory = *text ? text : NULL;
    return pcoord_checkpoint_open(job, &checkpoint_options, second, &checkpoint);
  }
  ON("begin") return begin((uint64_t)first, second);
  ON("commit") return pcoord_checkpoint_commit(checkpoint);
  ON("save") return save((uint64_t)first, second);
  ON("flush") return pcoord_checkpoint_flush(checkpoint, timeout_ms);
  ON("restore") return restore(timeout_ms);
  ON("check") return check_restored((size_t)first);
  ON("close") return pcoord_checkpoint_destroy(checkpoint), PCOORD_OK;
  ON("leave") return pcoord_job_destroy(job), PCOORD_OK;
  abort();
}
