// A stand-in for NCCL and CUDA that needs no GPU. Ranks exchange real data through files in the
// working directory. A call that breaks one of NCCL's rules ends the process with "NCCL rule".
#pragma once

#include <nccl.h>

#include <functional>
#include <string>
#include <vector>

namespace mock {

inline int version = NCCL_VERSION_CODE;
// The GPUs that this process sees, by their numbers on the host.
inline std::vector<int> gpus{0, 1, 2, 3};
// Allows the abort of a blocking communicator, even under a running call.
inline bool blocking_is_expected = false;
// Runs inside each call that makes an id or a communicator, or enqueues work. It may return an
// error for that call, or ncclInProgress for one that never completes.
inline std::function<ncclResult_t(const std::string &call)> on_call;

inline void *pinned = nullptr;
inline size_t pinned_size = 0;

int live_communicators();
int count_of(const std::string &call);
void set_async_error(ncclComm_t comm);
// Adds to the number of CUDA graphs that have captured the communicator.
void add_graphs(ncclComm_t comm, int count);

}  // namespace mock
