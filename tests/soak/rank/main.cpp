// One rank of a job under the soak: soak_rank TRUTH ORACLE. Its pool workers and simulators are
// this program too.
#include <csignal>
#include <cstdlib>
#include <thread>

#include "lane.hpp"
#include "usage.hpp"
#include "witness.hpp"

static void on_peer_lost(uint32_t rank, const char *why, void *) {
  testify("callback", text("%d: %s", static_cast<int>(rank), why));
}

static void work(pcoord_job_t *job) {
  // A restarted rank would be told of all the earlier losses again.
  if (my_rank == 0 && pcoord_job_info(job)->restarts == 0) {
    must(kRounds, pcoord_job_on_peer_lost(job, on_peer_lost, nullptr));
  }
  std::vector<std::thread> lanes;
  for (Part bus : {kLocalBus, kTcpBus}) lanes.emplace_back(run_job_bus, job, bus);
  if (my_rank == 0) {
    for (auto lane : {run_relayed_bus, run_pool, run_clients}) lanes.emplace_back(lane);
    for (Part channel : {kShmChannel, kTcpChannel}) lanes.emplace_back(run_channel, channel);
  }
  run_rounds(job);
  // No steps follow, and a bus whose connection is reset may take a second to shut down.
  must(kRounds, pcoord_job_pause(job, PCOORD_FOREVER));
  for (std::thread &lane : lanes) lane.join();
}

int main(int argc, char **argv) {
  if (argc != 3 || !getenv("PCOORD_RANK")) {
    fputs("soak_rank is started by soak\n", stderr);
    return 2;
  }
  truth = meet_conductor<GroundTruth>(argv[1], argv[2]);
  pcoord_register(&pool_worker);
  pcoord_register(&simulator);
  pcoord_dispatch();

  sigset_t requests;
  sigemptyset(&requests);
  sigaddset(&requests, SOAK_CUT_SIGNAL);
  pthread_sigmask(SIG_BLOCK, &requests, nullptr);
  std::thread(cut_on_request).detach();

  my_rank = atoi(getenv("PCOORD_RANK"));
  truth->supervisor = getppid();
  truth->ranks[my_rank] = getpid();

  const Usage before = usage_of(getpid());
  pcoord_job_t *job;
  must(kRounds, pcoord_job_join(nullptr, PCOORD_FOREVER, &job));
  work(job);
  pcoord_job_destroy(job);

  const Usage after = usage_of(getpid());
  if (after.sockets != before.sockets || after.shared_mappings != before.shared_mappings) {
    defect(kRounds,
           text("%ld sockets and %ld shared mappings outlive their handles",
                after.sockets - before.sockets, after.shared_mappings - before.shared_mappings));
  }
  return 0;
}
