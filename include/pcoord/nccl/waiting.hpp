// Deadlines for NCCL's calls, which have none of their own.
#pragma once

#include <future>
#include <thread>

#include "device.hpp"
#include "library.hpp"

namespace pcoord::nccl::detail {

inline std::chrono::milliseconds duration_of(Timeout timeout) {
  return std::chrono::milliseconds(timeout.ms());
}

class Deadline {
 public:
  explicit Deadline(Timeout timeout) : timeout_(timeout) {}

  // The time that is left, but no more than `most`.
  std::chrono::milliseconds left(Timeout most) const {
    if (timeout_.ms() == PCOORD_FOREVER) return duration_of(most);
    auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(elapsed());
    return std::clamp(duration_of(timeout_) - waited, duration_of(no_wait), duration_of(most));
  }
  bool passed() const { return left(default_timeout).count() == 0; }

  // Sleeps between two polls, and never adds more than about 1% to the wait.
  void pause() const {
    std::this_thread::sleep_for(
        std::min<Clock::duration>(elapsed() / 128, std::chrono::milliseconds(5)));
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::duration elapsed() const { return Clock::now() - start_; }

  Timeout timeout_;
  Clock::time_point start_ = Clock::now();
};

inline Error failure_of(ncclResult_t status, const char *call) {
  return Error(PCOORD_ERR_SYSTEM, std::string(call) + ": " + ncclGetErrorString(status) +
                                      " (NCCL_DEBUG=WARN says more)");
}

// Runs `work` on a thread of its own, so that the caller can stop waiting for it.
template <class Work>
auto in_background(int device, Work work) {
  std::packaged_task<std::invoke_result_t<Work &>()> task(std::move(work));
  auto result = task.get_future();
  std::thread([device, task = std::move(task)]() mutable {
    cudaSetDevice(device);  // It has succeeded in select_device.
    task();
  }).detach();
  return result;
}

// An abort ends its communicator's kernels at once. It then waits for the GPU's other kernels, so
// none may wait its turn, and for the end of each CUDA graph that captured the communicator, so we
// wait only briefly. ncclCommDestroy would also wait for the peers.
inline void abort_together(int device, const std::vector<ncclComm_t> &comms) noexcept {
  std::vector<std::future<void>> aborts;
  auto start = [&](auto abort) {
    try {
      aborts.push_back(in_background(device, abort));
    } catch (const std::system_error &) {  // There is no thread to be had.
      abort();
    }
  };
  if (comms.size() > 1 && library::version() >= PCOORD_NCCL_GROUP_ABORT) {
    start([comms] {
      ncclGroupStart();
      for (ncclComm_t comm : comms) ncclCommAbort(comm);
      ncclGroupEnd();
    });
  } else {
    for (ncclComm_t comm : comms) start([comm] { ncclCommAbort(comm); });
  }
  Deadline deadline(default_grace);
  for (std::future<void> &abort : aborts) abort.wait_for(deadline.left(default_grace));
}

struct Abort {
  int device = 0;
  void operator()(ncclComm_t comm) const noexcept { abort_together(device, {comm}); }
};
using OwnedComm = std::unique_ptr<std::remove_pointer_t<ncclComm_t>, Abort>;

}  // namespace pcoord::nccl::detail
