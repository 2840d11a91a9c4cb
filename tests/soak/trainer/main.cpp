// One rank of a job that changes size: soak_trainer TRUTH ORACLE HOST. Its loader's worker is this
// program too.
#include <csignal>
#include <thread>

#include "trainer.hpp"
#include "witness.hpp"

ClusterTruth *truth;
Slot *my_slot;

void testify(const std::string &topic, const std::string &statement) {
  say(text("%s trainer %s: %s", truth->name, topic.c_str(), statement.c_str()));
}

void defect(const std::string &what) {
  say(text("%s in a trainer of %s: %s", kDefect, truth->name, what.c_str()));
  _exit(1);
}

bool takes(Order order) { return my_slot->order.compare_exchange_strong(order, Order::kNone); }

void die_soon() {
  if (truth->delay_us == 0) raise(SIGKILL);
  std::thread([] {
    usleep(truth->delay_us);
    raise(SIGKILL);
  }).detach();
}

namespace {

class Trainer {
 public:
  Trainer(const pcoord::Worker &worker, const std::string &folder)
      : data_(worker, folder), saves_(job_, folder) {}

  void run() {
    do {
      try {
        if (run_generation()) return;
      } catch (const pcoord::Error &error) {
        if (error.status() != PCOORD_ERR_PEER_LOST) throw;
        testify("loss", error.what());
        // A rejoin without a verdict would revoke the generation.
        if (!job_.agree(0, false).rejoin) defect("a loss is not followed by a rejoin");
      }
      if (takes(Order::kDieInRejoin)) die_soon();
    } while (job_.rejoin(state_ ? state_->step : PCOORD_NO_STEP));
    testify("rejoin", "done");
  }

 private:
  // True if the job is over.
  bool run_generation() {
    if (job_.rank() == 0) truth->generations++;
    meet();
    catch_up();
    data_.seek(job_, state_->step);
    for (;;) {
      truth->tempo.rest();
      if (takes(Order::kRevoke)) return false;
      if (truth->finish) job_.request_stop();
      const uint32_t roll = truth->roll;
      const Samples samples = compute(state_->step + 1);
      const bool is_ok = !takes(Order::kVoteAgainst);
      const pcoord::Verdict verdict = job_.agree(state_->step + 1, is_ok);
      if (verdict.commit) {
        if (!is_ok) defect("a step is committed against a vote");
        state_->apply(samples);
        truth->latest_step = state_->step;
        truth->steps_checked++;
        if (verdict.stop || state_->step % kStepsBetweenSaves == 0) saves_.save(*state_);
        if (verdict.stop) return saves_.flush(), true;
        if (!verdict.rejoin) answer(roll);
      } else if (!verdict.rejoin) {
        testify("vote", "no commit");
        data_.seek(job_, state_->step);
      }
      if (verdict.rejoin) return false;
    }
  }

  // Makes a subgroup of the even ranks and one of the odd, and watches a key on the way.
  void meet() {
    const std::string generation = std::to_string(job_.generation());
    pcoord::Watch watch = job_.store().watch("generation");
    alike_ = job_.store().split("parity", job_.rank() % 2);
    if (job_.rank() == 0) job_.store().set("generation", generation);
    const pcoord::Change change = watch.next();
    if (static_cast<const char *>(change->data) != generation) defect("a watch has another value");
  }

  void catch_up() {
    const pcoord_job_info_t &info = job_.info();
    if (info.donor == PCOORD_NO_RANK) {
      if (state_) defect("a survivor is no donor");
      state_ = saves_.restore();
    } else if (info.stale_ranks != 0) {
      State given = state_.value_or(State());
      if (given.step > info.step) defect("the donor is behind a survivor");
      job_.store().broadcast("state", info.donor, given);
      given.require_in_history();
      state_ = given;
    }
    if (!state_ || (info.donor != PCOORD_NO_RANK && state_->step != info.step)) {
      defect("a rank is not at its generation's step");
    }
  }

  Samples compute(uint64_t step) {
    const Samples mine = data_.take(job_, step);
    {
      pcoord::Section section(job_, "compute");
      if (takes(Order::kHang)) pause();
    }
    pcoord::Section section(job_, "sums");
    uint64_t wanted = 0;
    for (uint32_t rank = job_.rank() % 2; rank < job_.world_size(); rank += 2) {
      wanted += step << rank;
    }
    if (alike_->allreduce("steps", step << job_.rank(), pcoord::Reduce::sum) != wanted) {
      defect("a subgroup's sum is wrong");
    }
    const auto sums = job_.store().allreduce("samples", mine, pcoord::Reduce::sum);
    return {sums[0], sums[1]};
  }

  void answer(uint32_t roll) {
    my_slot->generation = job_.generation();
    my_slot->rank = job_.rank();
    my_slot->world_size = job_.world_size();
    my_slot->answer = roll;
  }

  Data data_;
  pcoord::Job job_;
  Saves saves_;
  // It is kept through the rejoin, or its other ranks would hear that this one has left.
  std::optional<pcoord::Store> alike_;
  // Empty until this rank has caught up.
  std::optional<State> state_;
};

}  // namespace

int main(int argc, char **argv) try {
  const char *local_rank = getenv("LOCAL_RANK");
  if (argc != 4 || !local_rank) {
    fputs("soak_trainer is started by soak\n", stderr);
    return 2;
  }
  truth = meet_conductor<ClusterTruth>(argv[1], argv[2]);
  my_slot = &truth->slots[atoi(argv[3])][atoi(local_rank)];
  const pcoord::Worker worker = pcoord::register_worker<Data::make_sample>("samples");
  pcoord_dispatch();

  my_slot->pid = getpid();
  Trainer(worker, truth->name + std::string("/")).run();
  return 0;
} catch (const pcoord::Error &error) {
  testify("error", text("%s: %s", pcoord_status_name(error.status()), error.what()));
  return pcoord_fail(error.what());
}
