// What the tests do with a communicator.
#pragma once

#include <numeric>
#include <pcoord/nccl.hpp>

#include "mock.hpp"
#include "throws.hpp"

using pcoord::nccl::Communicator;

// A case's variant, if it is a number such as 22707, is the library's version.
inline void use_version(const std::string &variant) {
  if (int version = atoi(variant.c_str())) mock::version = version;
  mock::blocking_is_expected = mock::version < NCCL_VERSION(2, 14, 0);
}

inline ncclResult_t add(int &value, ncclComm_t nccl) {
  return ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, nccl, nullptr);
}

inline void start_sum(const Communicator &comm, int &value) {
  comm.call([&](ncclComm_t nccl) { return add(value, nccl); });
}

inline int sum(const Communicator &comm, int value) {
  start_sum(comm, value);
  comm.synchronize(nullptr);
  return value;
}

// NCCL's ranks are the group's.
inline void check_order(const Communicator &comm, const pcoord::StoreRef &group) {
  int rank = static_cast<int>(group.rank());
  CHECK(comm.rank() == rank && comm.size() == static_cast<int>(group.world_size()));
  std::vector<int> gathered(comm.size()), expected(comm.size());
  std::iota(expected.begin(), expected.end(), 0);
  comm.call([&](ncclComm_t nccl) {
    return ncclAllGather(&rank, gathered.data(), 1, ncclInt, nccl, nullptr);
  });
  comm.synchronize(nullptr);
  CHECK(gathered == expected);
}
