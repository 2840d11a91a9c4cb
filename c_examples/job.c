// Gives every rank the same 128-byte id, as NCCL needs, under any launcher or none:
//   pcoord run -n 4 -- job
#include <pcoord.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

enum { ID_BYTES = 128, TIMEOUT_MS = 60000 };

static int share_id(pcoord_job_t *job) {
  const pcoord_job_info_t *me = pcoord_job_info(job);
  pcoord_store_t *store = pcoord_job_store(job);

  // In a CUDA program: cudaSetDevice(me->local_rank % visible_gpus), and ncclGetUniqueId on rank 0.
  unsigned char id[ID_BYTES] = {0};
  if (me->rank == 0 && getrandom(id, sizeof id, 0) != sizeof id) return pcoord_fail("no id");
  if (pcoord_store_broadcast(store, "id", 0, id, sizeof id, TIMEOUT_MS))
    return pcoord_fail(pcoord_last_error());

  // Check it by another route.
  const pcoord_buffer_t *original;
  if ((me->rank == 0 && pcoord_store_set(store, "original", id, sizeof id, TIMEOUT_MS)) ||
      pcoord_store_get(store, "original", TIMEOUT_MS, &original))
    return pcoord_fail(pcoord_last_error());
  int same = memcmp(id, original->data, sizeof id) == 0;
  pcoord_buffer_release(original);
  if (!same) return pcoord_fail("the ids differ");

  printf("rank %u of %u (local rank %u, launcher %s) has id %02x%02x%02x%02x...\n", me->rank,
         me->world_size, me->local_rank, me->launcher, id[0], id[1], id[2], id[3]);
  return 0;
}

int main(void) {
  pcoord_job_t *job;
  int code =
      pcoord_job_join(NULL, TIMEOUT_MS, &job) ? pcoord_fail(pcoord_last_error()) : share_id(job);
  pcoord_job_destroy(job);
  return code;
}
