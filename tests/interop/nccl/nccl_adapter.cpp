// The adapter within one generation, with real ranks and the mock.
#include <unistd.h>

#include <csignal>

#include "collectives.hpp"

using namespace std::chrono_literals;
using pcoord::Job;

// Runs `body` on each rank. A rank that is killed is restarted alone, so that the launcher leaves
// the others running, and then only waits for them.
template <void (*body)(Job &)>
void as_rank(pcoord::Task &task) {
  use_version(std::string(task.input().text()));
  Job job;
  if (job.info().restarts) return job.store().wait({"done"});
  body(job);
  job.store().set("done", "");
}

#define TEST_RANKS(name, ranks, killed)                                                      \
  static void name(Job &job);                                                                \
  static const pcoord::Worker name##_worker = pcoord::register_worker<as_rank<name>>(#name); \
  TEST(name) {                                                                               \
    pcoord::GroupOptions options;                                                            \
    options.restart = PCOORD_RESTART_FAILED;                                                 \
    options.max_restarts = killed;                                                           \
    pcoord::Group group(ranks, name##_worker, test_variant, options);                        \
    auto report = group.join();                                                              \
    CHECK(report.ok());                                                                      \
    CHECK_EQ(report->restarts, killed);                                                      \
  }                                                                                          \
  static void name(Job &job)

// Rank 1 dies once rank 0 has called let_rank_1_die.
static void await_death_of_rank_1(Job &job) {
  if (job.rank() != 1) return;
  job.store().wait({"die"});
  raise(SIGKILL);
}
static void let_rank_1_die(Job &job) { job.store().set("die", ""); }

static bool can_revoke() { return mock::version >= NCCL_VERSION(2, 28, 7); }

TEST_RANKS(groups_have_their_own_communicators, 4, 0) {
  {
    Communicator world, half;
    CHECK_THROWS(world.get(), PCOORD_ERR_INVALID, "not connected");
    CHECK_CONTAINS(world.connect(job).c_str(), "ncclCommInitRank");
    CHECK_EQ(world.device(), job.local_rank());
    check_order(world, job.store());
    pcoord::Store group = *job.store().split("halves", job.rank() % 2);
    half.connect(job, group);
    check_order(half, group);
    Communicator moved = std::move(half);
    CHECK_EQ(sum(moved, job.rank()), job.rank() % 2 ? 4 : 2);
    CHECK_EQ(mock::live_communicators(), 2);
  }
  CHECK_EQ(mock::live_communicators(), 0);
}

TEST_RANKS(loss_stops_all_communicators_together, 2, 1) {
  Communicator first, second;
  first.connect(job), second.connect(job);
  int a = sum(first, 1), b = sum(second, 1);
  await_death_of_rank_1(job);
  start_sum(second, b), start_sum(first, a);
  let_rank_1_die(job);
  // Only the peer-lost callback can end this.
  cudaStreamSynchronize(nullptr);
  CHECK_THROWS(first.synchronize(nullptr), PCOORD_ERR_PEER_LOST, "rank 1");
  CHECK_THROWS(second.get(), PCOORD_ERR_PEER_LOST, "rank 1");
  CHECK_EQ(mock::live_communicators(), can_revoke() ? 2 : 0);
  bool grouped = !can_revoke() && mock::version >= NCCL_VERSION(2, 22, 0);
  CHECK_EQ(mock::count_of("ncclGroupEnd"), grouped);
}

TEST_RANKS(loss_ends_a_call_that_connects_to_the_peer, 2, 1) {
  Communicator comm;
  comm.connect(job);
  await_death_of_rank_1(job);
  mock::on_call = [&](auto) { return let_rank_1_die(job), ncclSuccess; };
  CHECK_THROWS(sum(comm, 1), PCOORD_ERR_PEER_LOST, "rank 1");
}

TEST_RANKS(stop_waits_until_no_thread_is_inside_nccl, 2, 1) {
  Communicator comm;
  comm.connect(job);
  await_death_of_rank_1(job);
  mock::on_call = [&](auto) {
    let_rank_1_die(job);
    try {
      for (;; std::this_thread::yield()) comm.get();
    } catch (const pcoord::Error &) {  // The stop has begun, and now waits for this call.
    }
    return ncclSuccess;
  };
  CHECK_THROWS(sum(comm, 1), PCOORD_ERR_PEER_LOST, "rank 1");
}

TEST_RANKS(loss_ends_a_stuck_start, 2, 1) {
  mock::on_call = [&](const std::string &call) {
    if (call != "ncclCommInitRank") return ncclSuccess;
    await_death_of_rank_1(job);
    return let_rank_1_die(job), ncclSuccess;
  };
  Communicator comm;
  CHECK_THROWS(comm.connect(job), PCOORD_ERR_PEER_LOST, "rank 1");
  CHECK_THROWS(comm.get(), PCOORD_ERR_PEER_LOST, "rank 1");
  if (!mock::blocking_is_expected) CHECK_EQ(mock::live_communicators(), 0);
}

TEST_RANKS(loss_outside_a_subgroup_ends_its_start, 3, 1) {
  pcoord::Store group = *job.store().split("halves", job.rank() % 2);
  job.store().barrier("split");
  await_death_of_rank_1(job);
  if (job.rank() == 2) return job.store().wait({"done"});
  let_rank_1_die(job);
  CHECK_THROWS(Communicator().connect(job, group), PCOORD_ERR_PEER_LOST, "rank 1");
}

TEST_RANKS(start_fails_on_all_ranks_and_can_be_repeated, 3, 0) {
  mock::on_call = [&](auto) { return job.rank() == 2 ? ncclSystemError : ncclSuccess; };
  Communicator comm;
  CHECK_THROWS(comm.connect(job), PCOORD_ERR_SYSTEM, "rank 2: ncclCommInitRank");
  CHECK_EQ(mock::live_communicators(), 0);
  mock::on_call = nullptr;
  comm.connect(job);
  CHECK_EQ(sum(comm, 1), 3);
}

TEST_RANKS(stuck_start_ends_at_its_timeout, 1, 0) {
  Communicator comm;
  mock::on_call = [](auto call) {
    return call == "ncclCommInitRank" ? ncclInProgress : ncclSuccess;
  };
  CHECK_THROWS(comm.connect(job, 1s), PCOORD_ERR_TIMEOUT, "ncclCommInitRank did not return");
  CHECK_EQ(mock::live_communicators(), 0);
}

TEST_RANKS(timeout_stops_all_communicators, 2, 0) {
  Communicator first, second;
  first.connect(job), second.connect(job);
  int value = sum(second, 1);
  if (job.rank() == 0) {
    start_sum(second, value);
    auto connect_to_peer = [&](ncclComm_t nccl) { return add(value, nccl); };
    CHECK_THROWS(first.call(connect_to_peer, 10ms), PCOORD_ERR_TIMEOUT, "did not take the call");
    CHECK_THROWS(second.get(), PCOORD_ERR_TIMEOUT, "did not take the call");
    CHECK_EQ(cudaStreamQuery(nullptr), cudaSuccess);
  }
  CHECK_CONTAINS(first.connect(job).c_str(), "ncclCommInitRank");
  second.connect(job);
  CHECK_EQ(sum(first, 1) + sum(second, 1), 4);
}

TEST_RANKS(async_error_stops_the_communicator, 1, 0) {
  Communicator comm;
  comm.connect(job);
  mock::set_async_error(comm.get());
  CHECK_THROWS(comm.synchronize(nullptr), PCOORD_ERR_SYSTEM, "an NCCL error");
  CHECK_EQ(mock::count_of("ncclCommRevoke"), 1);
}

TEST_RANKS(graph_holds_up_neither_a_timeout_nor_the_destructor, 2, 0) {
  mock::version = NCCL_VERSION(2, 27, 7);
  ncclComm_t captured;
  {
    Communicator comm;
    comm.connect(job);
    int value = sum(comm, 1);
    mock::add_graphs(captured = comm.get(), 1);
    if (job.rank() == 0) {
      start_sum(comm, value);
      CHECK_THROWS(comm.synchronize(nullptr, 10ms), PCOORD_ERR_TIMEOUT, "did not finish");
    }
  }
  CHECK_EQ(mock::live_communicators(), 1);
  mock::add_graphs(captured, -1);
  while (mock::live_communicators()) std::this_thread::yield();
  job.store().barrier("freed");
}

TEST_RANKS(in_progress_is_awaited, 2, 0) {
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  Communicator comm(job);
  int a = 1, b = 2, c = 3, d = 4;
  comm.call([&](ncclComm_t nccl) {
    pcoord::nccl::check(add(a, nccl), "first");
    return add(b, nccl);
  });
  CHECK_EQ(add(c, comm.get()), ncclInProgress);
  CHECK_EQ(add(d, comm.get()), ncclInProgress);
  comm.synchronize(nullptr);
  CHECK(a == 2 && b == 4 && c == 6 && d == 8);
}

TEST_RANKS(environment_may_make_it_blocking, 2, 1) {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  mock::blocking_is_expected = true;
  Communicator comm;
  comm.connect(job);
  await_death_of_rank_1(job);
  mock::on_call = [&](auto) { return let_rank_1_die(job), ncclSuccess; };
  CHECK_THROWS(sum(comm, 1), PCOORD_ERR_PEER_LOST, "rank 1");
  CHECK_EQ(mock::count_of("ncclCommRevoke"), 0);
}

TEST_RANKS(timeout_frees_another_threads_blocking_call, 2, 0) {
  mock::blocking_is_expected = true;
  Communicator comm(job);
  if (job.rank() == 1) return job.store().wait({"done"});
  std::promise<void> inside;
  mock::on_call = [&](auto) { return inside.set_value(), ncclSuccess; };
  std::thread caller([&] { CHECK_THROWS(sum(comm, 1), PCOORD_ERR_TIMEOUT, "stuck in NCCL"); });
  inside.get_future().wait();
  CHECK_THROWS(comm.synchronize(nullptr, 10ms), PCOORD_ERR_TIMEOUT, "stuck in NCCL");
  caller.join();
}

// On a non-blocking communicator this lambda would skip its second call.
TEST_RANKS(constructor_gives_a_blocking_communicator, 2, 0) {
  mock::blocking_is_expected = true;
  Communicator comm(job);
  int a = 1, b = 2;
  comm.call([&](ncclComm_t nccl) {
    ncclResult_t status = add(a, nccl);
    return status != ncclSuccess ? status : add(b, nccl);
  });
  comm.synchronize(nullptr);
  CHECK(a == 2 && b == 4);
}

TEST_RANKS(constructed_subgroup_outlives_a_loss_outside_it, 2, 1) {
  mock::blocking_is_expected = true;
  Communicator world(job), alone(job, *job.store().split("alone", job.rank()));
  int value = sum(world, 1);
  await_death_of_rank_1(job);
  start_sum(world, value);
  let_rank_1_die(job);
  CHECK_THROWS(world.synchronize(nullptr), PCOORD_ERR_PEER_LOST, "rank 1");
  CHECK_EQ(sum(alone, 5), 5);
}

TEST_RANKS(ranks_may_see_only_their_own_gpus, 3, 0) {
  int first = 2 * static_cast<int>(job.rank());
  for (const std::vector<int> &visible : {std::vector{first}, {first, first + 1}}) {
    mock::gpus = visible;
    Communicator comm;
    comm.connect(job);
    CHECK_EQ(sum(comm, 1), 3);
  }
}

TEST_RANKS(ranks_on_one_gpu_are_named, 3, 0) {
  Communicator comm;
  mock::gpus = {0};
  CHECK_THROWS(comm.connect(job), PCOORD_ERR_LIMIT, "ranks 0 and 1 have the same GPU");
  mock::gpus = {0, 1};
  CHECK_THROWS(comm.connect(job), PCOORD_ERR_LIMIT, "ranks 0 and 2 have the same GPU");
  mock::gpus = {};
  CHECK_THROWS(comm.connect(job), PCOORD_ERR_NOT_FOUND, "no GPU");
}

TEST(arena_is_pinned_while_its_owner_lives) {
  pcoord::Pool pool([](pcoord::Task &) {});
  {
    pcoord::nccl::PinnedArena first(pool), moved = std::move(first);
    CHECK(mock::pinned == pool.arena().data() && mock::pinned_size == pool.arena().size());
  }
  CHECK(!mock::pinned);
}
