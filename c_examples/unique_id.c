// Shares the 128-byte ids that NCCL needs, with no MPI or Python: one for the whole job, and one
// for each half of it. The same binary runs under any launcher:
//   pcoord run -n 4 -- unique_id
//   srun -N 2 -n 4 unique_id
//   mpirun -n 4 unique_id
#include <pcoord.h>
#include <stdio.h>
#include <sys/random.h>

enum { TIMEOUT_MS = 60000 };

typedef struct {
  unsigned char bytes[128];
} unique_id;

// In a CUDA program the id comes from ncclGetUniqueId, and goes to ncclCommInitRank.
static int share_id(pcoord_store_t *ranks, bool is_root, const char *whose) {
  unique_id id = {{0}};
  if (is_root && getrandom(&id, sizeof id, 0) != sizeof id) return pcoord_fail("no random bytes");
  if (pcoord_store_broadcast(ranks, "id", 0, &id, sizeof id, TIMEOUT_MS))
    return pcoord_fail(pcoord_last_error());

  char hex[2 * sizeof id + 1];
  for (size_t i = 0; i < sizeof id; i++) snprintf(hex + 2 * i, 3, "%02x", id.bytes[i]);
  printf("%s: %s\n", whose, hex);
  return 0;
}

static int share_ids(pcoord_job_t *job) {
  // The join made no CUDA call, so here is the place for cudaSetDevice(me->local_rank % gpu_count).
  const pcoord_job_info_t *me = pcoord_job_info(job);
  if (share_id(pcoord_job_store(job), me->rank == 0, "all ranks")) return 1;

  pcoord_store_t *half;
  int32_t parity = (int32_t)(me->rank % 2);
  if (pcoord_store_split(pcoord_job_store(job), "halves", parity, 0, TIMEOUT_MS, &half))
    return pcoord_fail(pcoord_last_error());
  int code = share_id(half, me->rank < 2, parity ? "odd ranks" : "even ranks");
  pcoord_store_destroy(half);
  return code;
}

int main(void) {
  pcoord_job_t *job;
  if (pcoord_job_join(NULL, TIMEOUT_MS, &job)) {
    fprintf(stderr, "%s\n", pcoord_last_error());
    return 1;
  }
  int code = share_ids(job);
  pcoord_job_destroy(job);
  return code;
}
