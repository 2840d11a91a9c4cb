// Communicators that follow a job through rejoins. Each case is one rank's program, for
// `pcoord run --restart rejoin` with the flags in CMakeLists.txt.
#include <unistd.h>

#include <csignal>

#include "collectives.hpp"

using namespace std::chrono_literals;

static const std::string afresh = "ncclGetUniqueId, ncclCommInitRank";
static const std::string shrunk = "ncclCommShrink";
static const std::string grown = "ncclCommGetUniqueId, ncclCommGrow";
static const std::string replaced = shrunk + ", " + grown + ", ncclCommSplit";

#define CHECK_TEXT(got, expected)                                                   \
  if ((got) != (expected))                                                          \
  check_failed(__FILE__, __LINE__, "%s is \"%s\", not \"%s\"", #got, (got).c_str(), \
               std::string(expected).c_str())

// The manual's loop, whose weight counts the steps.
struct Trainer {
  pcoord::Job job;
  Communicator comm;
  pcoord::Timeout timeout = pcoord::default_timeout;
  std::function<void()> after_connect = [] {}, in_step = [] {};
  std::string way;  // what the last connect returned
  uint64_t done = PCOORD_NO_STEP;
  int weight = -1;

  Trainer() { mock::gpus = {getpid()}; }

  // True on a rank's first process, in the first generation, once there is a step to lose.
  bool at_fault(uint32_t rank) const {
    return first_process(rank) && !job.generation() && done == 2;
  }
  bool first_process(uint32_t rank) const { return job.rank() == rank && !job.info().restarts; }
  void kill_rank(uint32_t rank, int signal = SIGKILL) {
    in_step = [=] { at_fault(rank) ? raise(signal) : 0; };
  }

  // Until a generation after the first has `size` ranks, and has taken two steps. False if drained.
  bool train_until(uint32_t size) {
    for (;;) {
      bool ok = attempt([&] { connect(); });
      for (int steps = 1;; steps++) {
        ok = ok && attempt([&] {
               in_step();
               CHECK_EQ(sum(comm, weight + 1), (done + 1) * job.world_size());
             });
        if (!ok) break;
        pcoord::Verdict verdict = job.agree(done + 1, true);
        if (verdict.commit) done++, weight++;
        if (!verdict.commit || verdict.rejoin) break;
        if (job.generation() && job.world_size() == size && steps == 2) return true;
      }
      if (!job.rejoin(done)) return false;
    }
  }

 private:
  void connect() {
    way = comm.connect(job, timeout);
    check_order(comm, job.store());
    const pcoord_job_info_t &me = job.info();
    int copy = me.donor == PCOORD_NO_RANK ? 0 : weight;
    comm.call([&](ncclComm_t nccl) {
      return ncclBroadcast(&copy, &copy, 1, ncclInt, me.donor == PCOORD_NO_RANK ? 0 : me.donor,
                           nccl, nullptr);
    });
    comm.synchronize(nullptr);
    weight = copy, done = me.step;
    after_connect();
  }

  template <class Body>
  static bool attempt(Body body) {
    try {
      return body(), true;
    } catch (const pcoord::Error &error) {
      puts(error.what());
      return false;
    }
  }
};

// Ends a case: the last connect went this way, no step was lost, and no old communicator is left.
static void check_end(Trainer &trainer, uint32_t size, const std::string &way, int live = 1) {
  CHECK(trainer.train_until(size));
  CHECK_TEXT(trainer.way, way);
  CHECK(trainer.done >= 4);
  CHECK_EQ(mock::live_communicators(), live);
}

static bool has(int major, int minor, int patch) {
  return mock::version >= NCCL_VERSION(major, minor, patch);
}

// The replacement is rank 0 and the donor rank 1, but a grow numbers them 2 and 0.
TEST(first_rank_is_replaced) {
  use_version(test_variant);
  Trainer trainer;
  trainer.kill_rank(0);
  check_end(trainer, 3, has(2, 29, 2) ? replaced : afresh);
}

TEST(last_rank_is_replaced) {
  Trainer trainer;
  trainer.kill_rank(2);
  check_end(trainer, 3, shrunk + ", " + grown);
}

TEST(frozen_rank_is_replaced) {
  Trainer trainer;
  trainer.kill_rank(1, SIGSTOP);
  check_end(trainer, 3, replaced);
}

TEST(lost_rank_is_left_out) {
  use_version(test_variant);
  Trainer trainer;
  trainer.kill_rank(1);
  check_end(trainer, 2, has(2, 28, 7) ? shrunk : afresh);
}

TEST(one_rank_has_an_older_library) {
  Trainer trainer;
  if (trainer.job.info().restarts) use_version("22809");
  trainer.kill_rank(0);
  check_end(trainer, 3, afresh);
}

TEST(environment_rules_out_a_grow) {
  setenv(test_variant, "1", 1);
  mock::blocking_is_expected = getenv("NCCL_COMM_BLOCKING");
  Trainer trainer;
  trainer.kill_rank(0);
  check_end(trainer, 3, afresh);
}

// Its communicator cannot be shrunk, so it comes in beside the replacement.
TEST(survivor_has_an_async_error) {
  Trainer trainer;
  trainer.in_step = [&] {
    if (trainer.at_fault(1)) mock::set_async_error(trainer.comm.get());
  };
  check_end(trainer, 3, replaced);
}

// The variant is the call that goes wrong on rank 0, as rank 1 is replaced.
static void spoil_recovery(Trainer &trainer, std::function<ncclResult_t()> fault) {
  trainer.kill_rank(1);
  mock::on_call = [&trainer, fault](const std::string &call) {
    return call == test_variant && trainer.first_process(0) ? fault() : ncclSuccess;
  };
}

static void check_fallback(Trainer &trainer, const std::string &why) {
  std::string calls = replaced.substr(0, replaced.find(test_variant)) + test_variant;
  CHECK(trainer.train_until(3));
  CHECK_CONTAINS(trainer.way.c_str(), (calls + ", which failed (rank ").c_str());
  CHECK_CONTAINS(trainer.way.c_str(), (test_variant + why).c_str());
  CHECK_CONTAINS(trainer.way.c_str(), ("), " + afresh).c_str());
  CHECK_EQ(mock::live_communicators(), 1);
}

TEST(error_in_recovery) {
  Trainer trainer;
  spoil_recovery(trainer, [] { return ncclSystemError; });
  check_fallback(trainer, ": an NCCL error");
}

TEST(hang_in_recovery) {
  Trainer trainer;
  trainer.timeout = 8s;
  spoil_recovery(trainer, [] { return ncclInProgress; });
  check_fallback(trainer, " did not return in time");
}

TEST(death_in_recovery) {
  Trainer trainer;
  spoil_recovery(trainer, [] { return raise(SIGKILL), ncclSuccess; });
  check_end(trainer, 3, afresh);
}

// Rank 0 rejoins again at once, so its communicator is two generations old, and the others have
// none.
TEST(generation_is_never_connected) {
  Trainer trainer;
  trainer.in_step = [&] {
    if (!trainer.at_fault(0)) return;
    CHECK(trainer.job.rejoin(trainer.done));
    throw pcoord::Error(PCOORD_ERR_INVALID, "rank 0 rejoins again");
  };
  check_end(trainer, 3, shrunk + ", " + grown);
  CHECK(trainer.job.generation() >= 2);
}

// No callback tells the rank that revokes a generation, so connect must end its kernels.
TEST(rank_rejoins_with_work_on_two_communicators) {
  use_version(test_variant);
  Trainer trainer;
  Communicator second;
  int a = 0, b = 0;
  trainer.after_connect = [&] { second.connect(trainer.job), CHECK(sum(second, 1) == 3); };
  trainer.in_step = [&] {
    if (!trainer.at_fault(trainer.job.rank())) return;
    if (trainer.job.rank() != 0) trainer.job.store().wait({"never set"});
    start_sum(second, b), start_sum(trainer.comm, a);
    throw pcoord::Error(PCOORD_ERR_INVALID, "rank 0 gives up its step");
  };
  check_end(trainer, 3, afresh, 2);
}

// Ranks 0, 2 and 4 lose nobody, but rank 2 waits for rank 0, which has left its step.
TEST(subgroups_follow) {
  Trainer trainer;
  Communicator half;
  std::string way;
  trainer.after_connect = [&] {
    pcoord::Store group = *trainer.job.store().split("halves", trainer.job.rank() % 2);
    way = half.connect(trainer.job, group);
    check_order(half, group);
  };
  trainer.in_step = [&] {
    if (trainer.at_fault(1)) raise(SIGKILL);
    if (trainer.at_fault(0)) sum(trainer.comm, 0);
    CHECK_EQ(sum(half, 1), 3);
  };
  check_end(trainer, 6, replaced, 2);
  CHECK_TEXT(way, trainer.job.rank() % 2 ? replaced : afresh);
}

// For test_nodes.py, which adds a node and drains one, and reads what each connect returned.
TEST(nodes_come_and_go) {
  use_version(test_variant);
  Trainer trainer;
  Communicator local;
  trainer.after_connect = [&] {
    pcoord::Store node = *trainer.job.store().split("nodes", trainer.job.info().node_rank);
    std::string way = local.connect(trainer.job, node);
    check_order(local, node);
    printf("job of %d: %s; node: %s\n", trainer.comm.size(), trainer.way.c_str(), way.c_str());
    fflush(stdout);
  };
  trainer.in_step = [] { std::this_thread::sleep_for(10ms); };  // The mock leaves a file a step.
  CHECK(!trainer.train_until(0));
}
