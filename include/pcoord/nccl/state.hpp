// What a Communicator shares with the thread that hears of a loss, and how either stops it.
#pragma once

#include <atomic>
#include <mutex>

#include "waiting.hpp"

namespace pcoord::nccl::detail {

// This rank's part of one NCCL communicator.
struct Member {
  OwnedComm comm;
  uint64_t name = 0;  // the same on all its ranks
  int rank = 0, size = 0;
  bool nonblocking = false;  // as observed, since NCCL_COMM_BLOCKING overrides what was asked for
  bool revoked = false;
};

// Whose loss stops a communicator.
struct Scope {
  const pcoord_job_t *job = nullptr;
  uint64_t generation = 0;
  int device = 0;
  // The job's numbers for its ranks. Empty for one from `connect`, which any loss stops: its live
  // ranks leave their step to rejoin, so they would be awaited in vain as well.
  std::vector<uint32_t> ranks;

  bool elastic() const { return job && ranks.empty(); }
  bool includes(uint32_t rank) const {
    return elastic() || rank == store_rank || std::count(ranks.begin(), ranks.end(), rank);
  }
};

class State {
 public:
  static std::shared_ptr<State> make() {
    auto state = std::make_shared<State>();
    std::lock_guard lock(all().mutex);
    all().states.remove_if([](const std::weak_ptr<State> &entry) { return entry.expired(); });
    all().states.push_back(state);
    return state;
  }

  // Lasts for each use of the handle, so that no revoke or abort runs under a call.
  class InUse {
   public:
    InUse(State &state, const Deadline &deadline) : lock_(state.in_use_, std::defer_lock) {
      while (!lock_.try_lock_for(deadline.left(default_timeout))) {
        if (deadline.passed()) throw Error(PCOORD_ERR_TIMEOUT, "another thread is stuck in NCCL");
      }
      on_this_thread++;
    }
    ~InUse() { on_this_thread--; }
    static inline thread_local int on_this_thread = 0;

   private:
    std::unique_lock<std::recursive_timed_mutex> lock_;
  };

  // Work may have been enqueued since the last synchronize.
  std::atomic<bool> unfinished{false};

  void throw_if_stopped() const { handle(); }

  // Waits until NCCL has taken the last call, as it demands before the next.
  ncclComm_t ready_handle(const Deadline &deadline) {
    InUse in_use(*this, deadline);
    for (;; deadline.pause()) {
      ncclComm_t comm = handle();
      ncclResult_t state = library::state_of(comm);
      if (state == ncclSuccess) return comm;
      if (!library::in_progress(state)) throw failure_of(state, "NCCL");
      if (deadline.passed()) throw Error(PCOORD_ERR_TIMEOUT, "NCCL did not take the call in time");
    }
  }

  void stop_for_loss(uint32_t rank, std::string_view why) {
    stop(
        [&](State &other) { return other.scope_.job == scope_.job && other.scope_.includes(rank); },
        Error(PCOORD_ERR_PEER_LOST, "NCCL was aborted: " + std::string(why)));
  }

  // The other elastic communicators stop too: their kernels may be what holds this one up.
  void stop_for_error(const Error &why) {
    // A stop waits for the calls, so inside one it is left to the next use.
    if (InUse::on_this_thread) return;
    stop(
        [&](State &other) {
          return &other == this || (!failure_ && scope_.elastic() && other.scope_.elastic());
        },
        why);
  }

  // Begins a connect, and gives up the old communicator, with no work left on it.
  Member begin(Scope scope) {
    stop(
        [&](State &other) {
          bool outdated = other.scope_.elastic() && other.scope_.generation < scope.generation;
          return other.unfinished && (&other == this || outdated);
        },
        Error(PCOORD_ERR_CLOSED, "NCCL was aborted: the job has rejoined"));
    std::scoped_lock lock(all().mutex, mutex_);
    scope_ = std::move(scope);
    failure_.reset();
    unfinished = false;
    return std::exchange(member_, {});
  }

  // Ends a connect. Throws if a loss came meanwhile.
  void finish(Member member) {
    std::scoped_lock lock(all().mutex, mutex_);
    if (failure_) throw *failure_;
    member_ = std::move(member);
  }

  // Ends a connect that has failed.
  void give_up(const Error &why) {
    stop([&](State &other) { return &other == this; }, why);
  }

 private:
  struct All {
    std::mutex mutex;  // also held for each change to a State, and for the whole of a stop
    std::list<std::weak_ptr<State>> states;
  };
  // Never destroyed, since a loss may be heard while the process exits.
  static All &all() {
    static All *all = new All;
    return *all;
  }

  ncclComm_t handle() const {
    std::lock_guard lock(mutex_);
    if (failure_) throw *failure_;
    return member_.comm.get();
  }

  // Ends the work of every communicator that `affected` picks, all at once.
  template <class Affected>
  static void stop(Affected affected, const Error &why) {
    std::lock_guard all_lock(all().mutex);
    std::vector<std::shared_ptr<State>> states;
    for (const std::weak_ptr<State> &entry : all().states) {
      std::shared_ptr<State> state = entry.lock();
      if (state && !state->failure_ && affected(*state)) states.push_back(state);
    }
    for (auto &state : states) {
      std::lock_guard lock(state->mutex_);
      state->failure_ = why;
    }
    // No call starts from here on. One that does not end, as on a blocking communicator, can be
    // freed only by stopping NCCL under it.
    std::vector<ncclComm_t> doomed;
    for (auto &state : states) {
      Timeout patience = state->member_.nonblocking ? default_grace : std::chrono::seconds(1);
      std::unique_lock idle(state->in_use_, duration_of(patience));
      if (state->member_.comm && !state->revoke()) doomed.push_back(state->member_.comm.release());
    }
    if (!doomed.empty()) abort_together(states.front()->scope_.device, doomed);
  }

  // Unlike an abort, this keeps the handle for a shrink.
  bool revoke() {
    if (!scope_.elastic() || !member_.nonblocking || library::version() < PCOORD_NCCL_REVOKE) {
      return false;
    }
    ncclResult_t status = library::revoke(member_.comm.get());
    return member_.revoked = status == ncclSuccess || library::in_progress(status);
  }

  std::recursive_timed_mutex in_use_;
  mutable std::mutex mutex_;
  std::optional<Error> failure_ = Error(PCOORD_ERR_INVALID, "the communicator is not connected");
  Member member_;
  Scope scope_;
};

}  // namespace pcoord::nccl::detail
