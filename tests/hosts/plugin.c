// A plugin that holds the static library.
#include <pcoord.h>

void *join_and_leave(void *unused) {
  (void)unused;
  pcoord_job_t *job;
  if (pcoord_job_join(NULL, 30000, &job)) return (void *)pcoord_last_error();
  pcoord_job_destroy(job);
  return NULL;
}
