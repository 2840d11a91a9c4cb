// NCCL communicators from a job, and pinned arenas. Link NCCL and the CUDA runtime.
#pragma once

#include "nccl/connect.hpp"

namespace pcoord::nccl {

namespace detail {
// The communicator whose handle this thread took last.
inline thread_local std::weak_ptr<State> last_used;
}  // namespace detail

// Throws an NCCL call's failure. ncclInProgress is none: this then waits until the Communicator
// whose handle this thread took last is ready for the next call.
inline void check(ncclResult_t status, const char *call) {
  if (library::in_progress(status)) {
    if (auto state = detail::last_used.lock())
      state->ready_handle(detail::Deadline(default_timeout));
  } else if (status != ncclSuccess) {
    throw detail::failure_of(status, call);
  }
}

// An ncclComm_t that is stopped when a rank is lost, so that no kernel waits for ever.
// Its end aborts it, so synchronize first.
class Communicator {
 public:
  // A non-blocking communicator, the kind that NCCL can stop at any time. Call `connect` next.
  Communicator() = default;

  // A blocking communicator, connected at once. Every rank of the job calls this.
  explicit Communicator(const Job &job, Timeout timeout = default_timeout)
      : Communicator(job, job.store(), timeout) {}

  // The same for every member of a subgroup, as StoreRef::split gives it.
  Communicator(const Job &job, const StoreRef &group, Timeout timeout = default_timeout)
      : blocking_(true) {
    select_device(job);
    start(job, group, group.allgather("pcoord/nccl/members", job.rank(), timeout), timeout);
  }

  // Every rank calls this at its start and after each rejoin, while no other thread uses the
  // communicator. NCCL's ranks are then the job's. Returns the NCCL calls that it took, for a log.
  // After a failure it may be called again.
  std::string connect(const Job &job, Timeout timeout = default_timeout) {
    return connect(job, job.store(), timeout);
  }

  // The same for every member of a subgroup of the present generation.
  std::string connect(const Job &job, const StoreRef &group, Timeout timeout = default_timeout) {
    return start(job, group, {}, timeout);
  }

  int device() const noexcept { return device_; }
  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }

  // Throws PCOORD_ERR_PEER_LOST after a loss. A loss may free the handle, so fetch it for each
  // call, or better, use `call`.
  ncclComm_t get() const {
    detail::Deadline deadline(default_timeout);
    return stop_on_error([&] { return lend(deadline); });
  }

  // Runs `ncclResult_t enqueue(ncclComm_t)`, throws its failure, and waits until its work is on the
  // stream. On a non-blocking communicator each NCCL call or group may give ncclInProgress, so
  // `enqueue` must pass all but the last to `check`.
  template <class Enqueue>
  void call(Enqueue &&enqueue, Timeout timeout = default_timeout) const {
    detail::Deadline deadline(timeout);
    auto await_ready = [&] { return state_->ready_handle(deadline); };
    stop_on_error(await_ready);
    {
      detail::State::InUse in_use(*state_, deadline);
      ncclResult_t status = enqueue(lend(deadline));
      state_->throw_if_stopped();
      if (!library::in_progress(status)) check(status, "NCCL");
    }
    stop_on_error(await_ready);
  }

  // Waits for the stream. After a lost peer, an NCCL error or the timeout, it stops the
  // communicator and throws: a stopped collective's output is not its result.
  void synchronize(cudaStream_t stream, Timeout timeout = default_timeout) const {
    detail::Deadline deadline(timeout);
    stop_on_error([&] {
      for (;; deadline.pause()) {
        state_->ready_handle(deadline);
        cudaError_t status = cudaStreamQuery(stream);
        // An error or a loss also ends the stream's work, so look once more.
        if (status == cudaSuccess) return state_->ready_handle(deadline);
        if (status != cudaErrorNotReady) check(status, "cudaStreamQuery");
        if (deadline.passed()) {
          throw Error(PCOORD_ERR_TIMEOUT, "the stream's NCCL work did not finish in time");
        }
      }
    });
    state_->unfinished = false;
  }

 private:
  std::string start(const Job &job, const StoreRef &group, std::vector<uint32_t> ranks,
                    Timeout timeout) {
    device_ = select_device(job);
    losses_.reset();
    detail::Member old = state_->begin({job.handle(), job.generation(), device_, ranks});
    try {
      auto on_loss = [state = state_](uint32_t rank, std::string_view why) {
        state->stop_for_loss(rank, why);
      };
      (void)(losses_ = job.on_peer_lost(on_loss));  // Without the cast, nvcc warns of nodiscard.
      detail::Connector connector(*state_, group, device_, blocking_, timeout);
      state_->finish(connector.connect(job, std::move(old)));
      rank_ = static_cast<int>(group.rank());
      size_ = static_cast<int>(group.world_size());
      return connector.summary();
    } catch (const Error &error) {
      state_->give_up(error);
      throw;
    }
  }

  ncclComm_t lend(const detail::Deadline &deadline) const {
    detail::last_used = state_;
    state_->unfinished = true;
    return state_->ready_handle(deadline);
  }

  // Throws the first failure, once the work is stopped.
  template <class Body>
  ncclComm_t stop_on_error(Body body) const {
    try {
      return body();
    } catch (const Error &error) {
      state_->stop_for_error(error);
      state_->throw_if_stopped();
      throw;
    }
  }

  bool blocking_ = false;
  int device_ = 0, rank_ = 0, size_ = 0;
  std::shared_ptr<detail::State> state_ = detail::State::make();
  Subscription losses_;
};

}  // namespace pcoord::nccl
