// Bad arguments to checkpoints.
#include "refusals.h"

static pcoord_job_t *job;
static pcoord_checkpoint_t *checkpoint;

TEST(checkpoint_open_arguments) {
  pcoord_checkpoint_options_t good = PCOORD_OPTIONS(pcoord_checkpoint_options_t);
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  CLEARS(checkpoint, pcoord_checkpoint_open(NULL, NULL, 0, &checkpoint), INVALID, "job");
  REFUSES(pcoord_checkpoint_open(job, NULL, 0, NULL), INVALID, "out");
  WITH_BAD_MS(CLEARS(checkpoint, pcoord_checkpoint_open(job, NULL, bad, &checkpoint), INVALID,
                     "timeout_ms"));
  REFUSES_BAD_SIZES(good, "options", pcoord_checkpoint_open(job, sized, 0, &checkpoint));
#define FIELD(field, value, status) \
  WITH_FIELD(                       \
      good, field, value,           \
      CLEARS(checkpoint, pcoord_checkpoint_open(job, &changed, 0, &checkpoint), status, #field))
  const char *names[] = {"", ".", "..", ".hidden", "a/b", "../up", "a\nb", NOT_UTF8, NULL};
  for (const char **name = names; *name; name++) FIELD(name, *name, INVALID);
  FIELD(name, long_text(256), LIMIT);
  FIELD(directory, "", INVALID);
  FIELD(directory, long_text(3585), LIMIT);
  FIELD(flags, NOT_A_FLAG, INVALID);
  WITH_FIELD(
      good, flags, PCOORD_CHECKPOINT_READ_ONLY,
      REFUSES(pcoord_checkpoint_open(job, &changed, 0, &checkpoint), INVALID, "needs a directory"));

  pcoord_checkpoint_t *second;
  CHECK_OK(pcoord_checkpoint_open(job, GROWN(good), INT64_MAX, &checkpoint));
  CLEARS(second, pcoord_checkpoint_open(job, NULL, 0, &second), INVALID, "open already");
  pcoord_checkpoint_destroy(NULL);
  pcoord_checkpoint_destroy(checkpoint);
  pcoord_job_destroy(job);
}

TEST(checkpoint_call_arguments) {
  const pcoord_checkpoint_info_t *info;
  void *data;
  char byte;
  CHECK_OK(pcoord_job_join(NULL, PATIENCE_MS, &job));
  CHECK_OK(pcoord_checkpoint_open(job, NULL, PCOORD_FOREVER, &checkpoint));
  CLEARS(data, pcoord_checkpoint_begin(NULL, 1, 1, 0, &data), INVALID, "checkpoint");
  REFUSES(pcoord_checkpoint_begin(checkpoint, 1, 1, 0, NULL), INVALID, "data");
  CLEARS(data, pcoord_checkpoint_begin(checkpoint, 1, SIZE_MAX, 0, &data), LIMIT, "limit");
  WITH_BAD_MS(
      CLEARS(data, pcoord_checkpoint_begin(checkpoint, 1, 1, bad, &data), INVALID, "timeout_ms"));
  REFUSES(pcoord_checkpoint_commit(NULL), INVALID, "checkpoint");
  REFUSES(pcoord_checkpoint_commit(checkpoint), INVALID, "no part has been begun");
  REFUSES(pcoord_checkpoint_flush(NULL, 0), INVALID, "checkpoint");
  WITH_BAD_MS(REFUSES(pcoord_checkpoint_flush(checkpoint, bad), INVALID, "timeout_ms"));
  CLEARS(info, pcoord_checkpoint_restore(NULL, 0, &info), INVALID, "checkpoint");
  REFUSES(pcoord_checkpoint_restore(checkpoint, 0, NULL), INVALID, "info");
  WITH_BAD_MS(
      CLEARS(info, pcoord_checkpoint_restore(checkpoint, bad, &info), INVALID, "timeout_ms"));
  CLEARS(info, pcoord_checkpoint_restore(checkpoint, INT64_MAX, &info), NOT_FOUND, "none");
  REFUSES(pcoord_checkpoint_read(checkpoint, 0, &byte, 1, 0), INVALID, "none has been restored");
  CHECK_OK(pcoord_checkpoint_flush(checkpoint, 0));

  CHECK_OK(pcoord_checkpoint_begin(checkpoint, UINT64_MAX, 1, 0, &data));
  *(char *)data = 'x';
  CHECK_OK(pcoord_checkpoint_commit(checkpoint));
  REFUSES(pcoord_checkpoint_commit(checkpoint), INVALID, "no part has been begun");
  CHECK_OK(pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &info));
  REFUSES(pcoord_checkpoint_read(NULL, 0, &byte, 1, 0), INVALID, "checkpoint");
  WITH_BAD_BYTES(REFUSES(pcoord_checkpoint_read(checkpoint, 0, bytes, len, 0), INVALID, "into"));
  WITH_BAD_MS(REFUSES(pcoord_checkpoint_read(checkpoint, 0, &byte, 1, bad), INVALID, "timeout_ms"));
  REFUSES(pcoord_checkpoint_read(checkpoint, 1, &byte, 1, 0), INVALID, "beyond its 1 bytes");
  REFUSES(pcoord_checkpoint_read(checkpoint, UINT64_MAX, &byte, 1, 0), INVALID, "beyond");
  CHECK_OK(pcoord_checkpoint_read(checkpoint, 1, NULL, 0, 0));
  CHECK_OK(pcoord_checkpoint_read(checkpoint, 0, &byte, 1, 0));
  CHECK(byte == 'x' && info->step == UINT64_MAX);
  CHECK_OK(pcoord_checkpoint_begin(checkpoint, 1, 0, PATIENCE_MS, &data));
  REFUSES(pcoord_checkpoint_read(checkpoint, 0, &byte, 1, 0), INVALID, "last begin");
  pcoord_checkpoint_destroy(checkpoint);
  pcoord_job_destroy(job);
}
