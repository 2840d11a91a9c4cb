// Makes a group's communicator, in steps that succeed on all its ranks or on none.
#pragma once

#include <cstdlib>
#include <random>

#include "plan.hpp"
#include "state.hpp"

namespace pcoord::nccl::detail {

// One NCCL call that may use a parent communicator, and may make a child.
using Call = std::function<ncclResult_t(ncclComm_t parent, ncclComm_t *child)>;

struct Outcome {
  OwnedComm parent, child;
  bool nonblocking = false;
};

// Makes the call and polls until it is complete. If it fails or is cancelled, aborts both and
// throws. All on one thread, since NCCL may keep a call's state in that thread's variables.
inline Outcome complete(const char *name, const Call &call, OwnedComm parent, int device,
                        const std::atomic<bool> &cancelled) {
  bool nonblocking = false;
  Deadline unlimited(forever);
  auto poll = [&](ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    for (; comm && library::in_progress(state = library::state_of(comm)); unlimited.pause()) {
      nonblocking = true;
      if (cancelled) break;
    }
    return state;
  };

  // A shrink or a split reports through its parent, and sets `child` only at its end. An init or a
  // grow reports through the child. Some return ncclSuccess while they are still in progress.
  ncclComm_t child = nullptr;
  ncclResult_t status = call(parent.get(), &child);
  nonblocking = library::in_progress(status);
  if (status == ncclSuccess || nonblocking) status = poll(parent.get());
  bool parent_reports = status != ncclSuccess;
  if (!parent_reports) status = poll(child);
  if (status == ncclSuccess) {
    return {std::move(parent), OwnedComm(child, Abort{device}), nonblocking};
  }
  // Aborting the one that reports ends NCCL's own thread, which uses both.
  if (parent && parent_reports) ncclCommAbort(parent.release());
  if (child) ncclCommAbort(child);
  if (parent) ncclCommAbort(parent.release());
  throw failure_of(status, name);
}

class Connector {
 public:
  Connector(State &state, const StoreRef &group, int device, bool blocking, Timeout timeout)
      : state_(state), group_(group), device_(device), blocking_(blocking), deadline_(timeout) {}

  Member connect(const Job &job, Member old) {
    Offer mine = offer(job, old);
    auto offers =
        together([&](Timeout t) { return group_.allgather("pcoord/nccl/offer", mine, t); });
    name_ = offers[0].new_name;

    if (std::optional<Plan> plan = plan_reuse(offers, group_.world_size() == job.world_size())) {
      if (position_in(*plan) < plan->kept) member_ = std::move(old);
      old.comm.reset();
      reuse(*plan);
      if (!failure_) return finished();
      note("which failed (" + std::string(failure_->what()) + ")");
      failure_.reset();
    }
    old.comm.reset();
    start_afresh();
    if (!failure_) return finished();
    reject_shared_gpus(offers);
    throw *failure_;
  }

  // The calls that were made, for a log.
  const std::string &summary() const { return summary_; }

 private:
  Offer offer(const Job &job, Member &old) const {
    // A revoke takes a moment. After an error or a hang, this rank comes in as a new one.
    Deadline soon(deadline_.left(default_grace));
    auto state = [&] { return library::state_of(old.comm.get()); };
    while (old.comm && library::in_progress(state()) && !soon.passed()) soon.pause();
    bool reusable = old.comm && old.nonblocking && state() == ncclSuccess;

    std::random_device random;
    return {std::uniform_int_distribution<uint64_t>(1)(random),
            reusable ? old.name : 0,
            old.rank,
            old.size,
            job.rank(),
            old.revoked,
            library::version() >= PCOORD_NCCL_SHRINK,
            library::version() >= PCOORD_NCCL_GROW && !std::getenv("NCCL_COMM_ID"),
            gpu_id(device_)};
  }

  int position_in(const Plan &plan) const {
    return static_cast<int>(std::find(plan.order.begin(), plan.order.end(), rank_) -
                            plan.order.begin());
  }

  void reuse(const Plan &plan) {
    // If this hangs, half of the time remains for a new communicator.
    Deadline limit(deadline_.left(default_timeout) / 2);
    int position = position_in(plan);
    if (!plan.excluded.empty()) {
      step("ncclCommShrink", position < plan.kept, limit,
           [excluded = plan.excluded](ncclComm_t parent, ncclComm_t *child) {
             return library::shrink(parent, excluded, child);
           });
    }
    if (plan.kept < size_) {
      // The first and last ranks block in the grow until they have the id, so it is a step ahead.
      ncclUniqueId id = share_id("ncclCommGetUniqueId", plan.order[0], limit, library::id_for_grow);
      step(
          "ncclCommGrow", true, limit,
          [id, position, size = size_, blocking = blocking_](ncclComm_t parent, ncclComm_t *child) {
            return library::grow(parent, size, id, position, blocking, child);
          });
    }
    // A grow puts a replacement last, but the caller's roots, peers and gathers mean its own ranks.
    if (!std::is_sorted(plan.order.begin(), plan.order.end())) {
      step("ncclCommSplit", true, limit, [rank = rank_](ncclComm_t parent, ncclComm_t *child) {
        return library::reorder(parent, rank, child);
      });
    }
  }

  void start_afresh() {
    ncclUniqueId id = share_id("ncclGetUniqueId", 0, deadline_,
                               [](ncclComm_t, ncclUniqueId *out) { return ncclGetUniqueId(out); });
    step("ncclCommInitRank", true, deadline_,
         [id, rank = rank_, size = size_, blocking = blocking_](ncclComm_t, ncclComm_t *child) {
           return library::init(child, size, id, rank, blocking);
         });
  }

  ncclUniqueId share_id(const char *name, int maker, const Deadline &limit,
                        ncclResult_t (*make)(ncclComm_t, ncclUniqueId *)) {
    auto made = std::make_shared<ncclUniqueId>();
    step(name, rank_ == maker, limit,
         [made, make](ncclComm_t parent, ncclComm_t *) { return make(parent, made.get()); });
    if (failure_) return {};
    together([&](Timeout t) { group_.broadcast("pcoord/nccl/id", maker, *made, t); });
    return *made;
  }

  // If the call fails on any rank, sets failure_ on all, which skips the steps that follow.
  void step(const char *name, bool takes_part, const Deadline &limit, Call call) {
    if (failure_) return;
    note(name);
    std::string key = "pcoord/nccl/failed/" + std::to_string(name_) + "/" + name;
    Outcome outcome;
    try {
      if (takes_part) outcome = run(name, std::move(call), key, limit);
    } catch (const Error &error) {
      state_.throw_if_stopped();
      std::string why = "rank " + std::to_string(rank_) + ": " + error.what();
      group_.set_if_absent(key, why, default_grace);
      if (deadline_.passed()) throw;
    }
    // The parent lasts until here, since the other ranks' calls may still talk to it.
    together([&](Timeout t) { group_.barrier("pcoord/nccl/step", t); });
    if (auto why = together([&](Timeout t) { return group_.try_get(key, t); })) {
      failure_ = Error(PCOORD_ERR_SYSTEM, why->text());
      member_ = {};
    } else if (outcome.child) {
      member_ = {std::move(outcome.child), 0, 0, 0, outcome.nonblocking, false};
    } else if (takes_part) {
      member_.comm = std::move(outcome.parent);
    }
  }

  // Makes the call, until a loss, the limit, or another rank's failure under `key`.
  Outcome run(const char *name, Call call, const std::string &key, const Deadline &limit) {
    auto cancelled = std::make_shared<std::atomic<bool>>(false);
    auto outcome = in_background(device_, [name, call, cancelled, parent = std::move(member_.comm),
                                           device = device_]() mutable {
      return complete(name, call, std::move(parent), device, *cancelled);
    });
    try {
      while (outcome.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
        state_.throw_if_stopped();
        if (limit.passed()) {
          throw Error(PCOORD_ERR_TIMEOUT, std::string(name) + " did not return in time");
        }
        if (auto why = together([&](Timeout t) { return group_.try_get(key, t); })) {
          throw Error(PCOORD_ERR_SYSTEM, why->text());
        }
      }
    } catch (const Error &) {
      // A blocking call cannot be ended. It is left to run, and aborts whatever it makes.
      *cancelled = true;
      outcome.wait_for(duration_of(blocking_ ? no_wait : default_grace));
      throw;
    }
    return outcome.get();
  }

  // A store call that also ends with this communicator: a subgroup's own collectives go on after a
  // loss outside it, though its other ranks may have left to rejoin.
  template <class StoreCall>
  std::invoke_result_t<StoreCall &, Timeout> together(StoreCall call) const {
    for (;;) {
      state_.throw_if_stopped();
      try {
        return call(deadline_.left(std::chrono::seconds(1)));
      } catch (const Error &error) {
        if (error.status() != PCOORD_ERR_TIMEOUT || deadline_.passed()) throw;
      }
    }
  }

  Member finished() {
    if (summary_.empty()) note("unchanged");
    return {std::move(member_.comm), name_, rank_, size_, member_.nonblocking, false};
  }

  void note(const std::string &text) { summary_ += (summary_.empty() ? "" : ", ") + text; }

  State &state_;
  StoreRef group_;
  int rank_ = static_cast<int>(group_.rank()), size_ = static_cast<int>(group_.world_size());
  int device_;
  bool blocking_;
  Deadline deadline_;
  uint64_t name_ = 0;
  Member member_;
  std::optional<Error> failure_;
  std::string summary_;
};

}  // namespace pcoord::nccl::detail
