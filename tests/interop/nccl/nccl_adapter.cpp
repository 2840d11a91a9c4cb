// The NCCL adapter's own logic, with real ranks but a mock of NCCL and CUDA, so that it needs no
// GPU.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <pcoord/nccl.hpp>

#include "throws.hpp"

struct ncclComm {
  int size, rank;
  pid_t id_maker;
};

static thread_local int current_device = -1;
static std::atomic<int> aborts;
static std::atomic<bool> start_is_stuck;
static pcoord::Span<std::byte> pinned;

cudaError_t cudaGetDeviceCount(int *count) { return *count = 4, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
// A collective whose peer is gone runs until it is aborted.
cudaError_t cudaStreamQuery(cudaStream_t) { return aborts ? cudaSuccess : cudaErrorNotReady; }
cudaError_t cudaHostRegister(void *base, size_t size, unsigned) {
  return pinned = {static_cast<std::byte *>(base), size}, cudaSuccess;
}
cudaError_t cudaHostUnregister(void *base) {
  CHECK(base == pinned.data());
  return pinned = {}, cudaSuccess;
}
const char *cudaGetErrorString(cudaError_t) { return "mock"; }
const char *ncclGetErrorString(ncclResult_t) { return "mock"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  snprintf(id->internal, sizeof id->internal, "%d", getpid());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  CHECK_EQ(current_device, atoi(getenv("LOCAL_RANK")));
  if (start_is_stuck && rank == 1) raise(SIGKILL);
  while (start_is_stuck) pause();
  *comm = new ncclComm{size, rank, atoi(id.internal)};
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return delete comm, aborts++, ncclSuccess; }

static void make_communicators(pcoord::Task &) {
  pcoord::Job job;
  std::vector<pid_t> pids = job.store().allgather("pids", getpid());
  {
    pcoord::nccl::Communicator world(job);
    CHECK(world.get()->size == 4 && world.get()->id_maker == pids[0]);
    CHECK(world.get()->rank == int(job.rank()) && current_device == int(job.local_rank()));
    pcoord::nccl::Communicator half(job, *job.store().split("halves", job.rank() % 2));
    CHECK(half.get()->size == 2 && half.get()->id_maker == pids[job.rank() % 2]);
    CHECK_EQ(half.rank(), job.rank() / 2);
    job.store().barrier("checked");
    CHECK_EQ(aborts, 0);
  }
  CHECK_EQ(aborts, 2);
}

// Rank 1 is restarted alone, so that the launcher leaves rank 0 running.
static void lose_rank_1(pcoord::Task &task) {
  pcoord::Job job;
  if (job.info().restarts) return job.store().wait({"survived"});
  start_is_stuck = task.input().text() == "stuck";
  if (start_is_stuck) {
    CHECK_THROWS(pcoord::nccl::Communicator{job}, PCOORD_ERR_PEER_LOST, "rank 1");
  } else {
    pcoord::nccl::Communicator comm(job);
    job.store().barrier("made");
    if (job.rank() == 1) raise(SIGKILL);
    CHECK_THROWS(comm.synchronize(nullptr), PCOORD_ERR_PEER_LOST, "rank 1");
    CHECK_THROWS(comm.get(), PCOORD_ERR_PEER_LOST, "rank 1");
  }
  CHECK_EQ(aborts, !start_is_stuck);
  job.store().set("survived", "");
}

static const pcoord::Worker maker = pcoord::register_worker<make_communicators>("make");
static const pcoord::Worker loser = pcoord::register_worker<lose_rank_1>("lose");

static void run_with_a_loss(const char *when) {
  pcoord::GroupOptions options;
  options.restart = PCOORD_RESTART_FAILED;
  options.max_restarts = 1;
  pcoord::Group group(2, loser, when, options);
  CHECK_EQ(group.join()->restarts, 1);
}

TEST(groups_share_their_own_ids) { CHECK(pcoord::Group(4, maker).join().ok()); }
TEST(lost_peer_aborts_a_collective) { run_with_a_loss("running"); }
TEST(lost_peer_ends_a_stuck_start) { run_with_a_loss("stuck"); }

TEST(arena_is_pinned_while_its_owner_lives) {
  pcoord::Pool pool([](pcoord::Task &) {});
  {
    pcoord::nccl::PinnedArena first(pool), moved = std::move(first);
    CHECK(pinned.data() == pool.arena().data() && pinned.size() == pool.arena().size());
  }
  CHECK(pinned.empty());
}
