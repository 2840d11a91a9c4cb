// This rank's GPU, and pinned arenas.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <pcoord.hpp>

// Weak, so that a program with its own stand-in for the CUDA runtime need not define it.
extern "C" decltype(cudaGetDeviceProperties) cudaGetDeviceProperties __attribute__((weak));

namespace pcoord::nccl {

inline void check(cudaError_t status, const char *call) {
  if (status == cudaSuccess) return;
  throw Error(PCOORD_ERR_SYSTEM, std::string(call) + ": " + cudaGetErrorString(status));
}

// Makes this rank's GPU the calling thread's device, and returns it: the one at its local rank,
// modulo the number that it sees. A launcher may show each rank only its own GPUs, so only a
// Communicator, which compares the ranks' choices, can tell that there are too few.
inline int select_device(const Job &job) {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    throw Error(PCOORD_ERR_NOT_FOUND, std::string("no GPU can be used: ") +
                                          cudaGetErrorString(status ? status : cudaErrorNoDevice));
  }
  int device = static_cast<int>(job.local_rank()) % count;
  check(cudaSetDevice(device), "cudaSetDevice");
  return device;
}

// Page-locks a Pool's or a Loader's arena, so that cudaMemcpyAsync from it does not wait.
// It must go before the pool does: declare it afterwards.
class PinnedArena {
 public:
  template <class PoolOrLoader>
  explicit PinnedArena(const PoolOrLoader &owner) {
    Span<std::byte> arena = owner.arena();
    check(cudaHostRegister(arena.data(), arena.size(), cudaHostRegisterPortable),
          "cudaHostRegister");
    base_.reset(arena.data());
  }

 private:
  struct Unpin {
    void operator()(void *base) const noexcept { cudaHostUnregister(base); }
  };
  std::unique_ptr<void, Unpin> base_;
};

namespace detail {

// The same in every process, unlike a device's number. All zero if it is not known.
using GpuId = std::array<char, sizeof(cudaUUID_t)>;

inline GpuId gpu_id(int device) {
  cudaDeviceProp properties{};
  auto *get = &cudaGetDeviceProperties;
  if (get) check(get(&properties, device), "cudaGetDeviceProperties");
  GpuId id;
  std::memcpy(id.data(), &properties.uuid, id.size());
  return id;
}

}  // namespace detail
}  // namespace pcoord::nccl
