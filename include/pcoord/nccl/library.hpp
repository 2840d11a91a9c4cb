// What differs between versions of NCCL.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <vector>

// Weak, so that a program built with a new nccl.h also starts with an old library.
#pragma weak ncclGetVersion
#pragma weak ncclGroupStart
#pragma weak ncclGroupEnd
#pragma weak ncclCommInitRankConfig
#pragma weak ncclCommSplit
#pragma weak ncclCommShrink
#pragma weak ncclCommRevoke
#pragma weak ncclCommGetUniqueId
#pragma weak ncclCommGrow

#define PCOORD_NCCL_NONBLOCKING NCCL_VERSION(2, 14, 0)
#define PCOORD_NCCL_GROUP_ABORT NCCL_VERSION(2, 22, 0)
#define PCOORD_NCCL_SHRINK NCCL_VERSION(2, 27, 3)
#define PCOORD_NCCL_REVOKE NCCL_VERSION(2, 28, 7)
#define PCOORD_NCCL_GROW NCCL_VERSION(2, 29, 2)

// Ask `version` before any call here but init: one that the header lacks fails.
namespace pcoord::nccl::library {

// The older of the header and the library that was found at run time.
inline int version() {
  int found = 0;
  auto *get = &ncclGetVersion;
  if (get) get(&found);
  return std::min(found, NCCL_VERSION_CODE);
}

#if NCCL_VERSION_CODE >= PCOORD_NCCL_NONBLOCKING
inline bool in_progress(ncclResult_t status) { return status == ncclInProgress; }

// For a new rank. A communicator's children inherit it.
inline ncclConfig_t config(bool blocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking;
  return config;
}

inline ncclResult_t init(ncclComm_t *out, int size, ncclUniqueId id, int rank, bool blocking) {
  if (blocking || version() < PCOORD_NCCL_NONBLOCKING) return ncclCommInitRank(out, size, id, rank);
  ncclConfig_t nonblocking = config(false);
  return ncclCommInitRankConfig(out, size, id, rank, &nonblocking);
}
#else
inline bool in_progress(ncclResult_t) { return false; }
inline ncclResult_t init(ncclComm_t *out, int size, ncclUniqueId id, int rank, bool) {
  return ncclCommInitRank(out, size, id, rank);
}
#endif

#if NCCL_VERSION_CODE >= PCOORD_NCCL_SHRINK
// With NCCL_SHRINK_ABORT the child shares nothing with its parent, which can then be aborted.
inline ncclResult_t shrink(ncclComm_t parent, std::vector<int> excluded, ncclComm_t *out) {
  return ncclCommShrink(parent, excluded.data(), static_cast<int>(excluded.size()), out, nullptr,
                        NCCL_SHRINK_ABORT);
}
inline ncclResult_t reorder(ncclComm_t parent, int rank, ncclComm_t *out) {
  return ncclCommSplit(parent, 0, rank, out, nullptr);
}
#else
inline ncclResult_t shrink(ncclComm_t, std::vector<int>, ncclComm_t *) { return ncclInvalidUsage; }
inline ncclResult_t reorder(ncclComm_t, int, ncclComm_t *) { return ncclInvalidUsage; }
#endif

#if NCCL_VERSION_CODE >= PCOORD_NCCL_REVOKE
inline ncclResult_t revoke(ncclComm_t comm) { return ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT); }
#else
inline ncclResult_t revoke(ncclComm_t) { return ncclInvalidUsage; }
#endif

#if NCCL_VERSION_CODE >= PCOORD_NCCL_GROW
inline ncclResult_t id_for_grow(ncclComm_t parent, ncclUniqueId *id) {
  return ncclCommGetUniqueId(parent, id);
}
// A new rank has no parent. Of the old ranks, only rank 0, which made the id, passes it.
inline ncclResult_t grow(ncclComm_t parent, int size, ncclUniqueId id, int rank, bool blocking,
                         ncclComm_t *out) {
  if (parent) return ncclCommGrow(parent, size, rank == 0 ? &id : nullptr, -1, out, nullptr);
  ncclConfig_t own = config(blocking);
  return ncclCommGrow(nullptr, size, &id, rank, out, &own);
}
#else
inline ncclResult_t id_for_grow(ncclComm_t, ncclUniqueId *) { return ncclInvalidUsage; }
inline ncclResult_t grow(ncclComm_t, int, ncclUniqueId, int, bool, ncclComm_t *) {
  return ncclInvalidUsage;
}
#endif

// The communicator's own state: in progress, an error, or success.
inline ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess, query = ncclCommGetAsyncError(comm, &state);
  return query != ncclSuccess ? query : state;
}

}  // namespace pcoord::nccl::library
