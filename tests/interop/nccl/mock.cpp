#include "mock.hpp"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

#include "check.h"

#define RULE(condition, text) \
  ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, "NCCL rule: %s", text))

using Parts = std::vector<std::string>;

struct ncclComm {
  std::string name;
  int size, rank;
  bool blocking;
  std::function<bool()> pending{};  // a call in progress, which it advances; true at its end
  std::function<void()> on_abort{};
  ncclResult_t error = ncclSuccess;
  bool just_called = false, stopped = false, revoked = false, freed = false, made_id = false;
  int calls_inside = 0, graphs = 0, collectives = 0;
  ncclComm *grown = nullptr;
};

namespace {

struct Kernel {
  ncclComm *comm;
  std::function<bool()> advance;
};

std::recursive_mutex mutex;
std::deque<ncclComm> comms;  // never freed, so that a use after an abort is seen
std::deque<Kernel> stream;   // all streams are one
std::map<std::string, int> counts;
thread_local int device = -1;
thread_local std::optional<std::vector<ncclComm *>> grouped_aborts;

void post(const std::string &name, int rank, const std::string &data) {
  std::string path = name + "." + std::to_string(rank);
  std::ofstream(path + ".new") << data;
  std::filesystem::rename(path + ".new", path);
}

std::optional<Parts> collect(const std::string &name, int size) {
  Parts parts;
  for (int rank = 0; rank < size; rank++) {
    std::ifstream file(name + "." + std::to_string(rank));
    if (!file) return std::nullopt;
    parts.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  return parts;
}

bool stream_is_idle() {
  while (!stream.empty() && (stream[0].comm->stopped || stream[0].advance())) stream.pop_front();
  return stream.empty();
}

// One call into the library.
class Call {
 public:
  Call(const char *name, ncclComm *comm, int since = 0) : name_(name), comm_(comm) {
    RULE(mock::version >= since, "the library is too old for this call");
    RULE(!comm || !comm->freed, "an abort frees the handle");
    counts[name]++;
    if (comm) comm->calls_inside++;
  }
  ~Call() {
    if (comm_) comm_->calls_inside--;
  }

  template <class Body>
  void unlocked(Body body) {
    lock_.unlock();
    body();
    lock_.lock();
  }
  void wait_until(const std::function<bool()> &done) {
    while (!done()) unlocked([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
  }

  // Not ncclSuccess if the call is to return that at once.
  ncclResult_t begin() {
    RULE(!comm_ || !comm_->pending, "a call must wait until the last is no longer in progress");
    ncclResult_t fault = comm_ ? comm_->error : ncclSuccess;
    if (!fault && mock::on_call) unlocked([&] { fault = mock::on_call(name_); });
    hangs_ = fault == ncclInProgress;
    return hangs_ ? ncclSuccess : fault;
  }

  // Posts this rank's part, and runs `then` when all have come. `reporter` shows the progress.
  ncclResult_t meet(ncclComm *reporter, const std::string &name, int rank, int size,
                    const std::string &data, std::function<void(const Parts &)> then) {
    if (!hangs_) post(name, rank, data);
    return run(reporter, [=] {
      std::optional<Parts> parts = collect(name, size);
      if (parts) then(*parts);
      return parts.has_value();
    });
  }

  ncclResult_t run(ncclComm *reporter, std::function<bool()> advance) {
    if (reporter->blocking) {
      wait_until([&] { return reporter->stopped || advance(); });
      return reporter->stopped ? ncclInternalError : reporter->error;
    }
    reporter->pending = advance, reporter->just_called = true;
    return ncclInProgress;
  }

 private:
  std::unique_lock<std::recursive_mutex> lock_{mutex};
  const char *name_;
  ncclComm *comm_;
  bool hangs_ = false;
};

// Several of NCCL's calls say this while they are still in progress.
ncclResult_t success_in_progress(ncclResult_t status) {
  return status == ncclInProgress ? ncclSuccess : status;
}

ncclComm *make_comm(const std::string &name, int size, int rank, bool blocking) {
  const char *forced = getenv("NCCL_COMM_BLOCKING");
  if (forced && mock::version >= NCCL_VERSION(2, 14, 0)) blocking = atoi(forced);
  return &comms.emplace_back(ncclComm{name, size, rank, blocking});
}

// The id is a name for files, and the size of the communicator that it is to grow.
void make_id(ncclUniqueId *id, const std::string &name, int old_size) {
  snprintf(id->internal, sizeof id->internal, "%d-%s", old_size, name.c_str());
}

std::string child_name(ncclComm *parent, const char *call) {
  return std::to_string(std::hash<std::string>()(parent->name + call));
}

ncclResult_t join(Call &call, ncclComm_t *out, const char *name, int size, int rank,
                  bool blocking) {
  RULE(device >= 0, "the calling thread must have a device");
  ncclComm *comm = *out = make_comm(name, size, rank, blocking);
  return call.meet(comm, name, rank, size, std::to_string(mock::gpus[device]), [comm](Parts gpus) {
    std::sort(gpus.begin(), gpus.end());
    if (std::adjacent_find(gpus.begin(), gpus.end()) != gpus.end()) comm->error = ncclInvalidUsage;
  });
}

// For a shrink or a split: the child appears at the end, or when an abort of the parent ends it.
void set_child(ncclComm *parent, ncclComm_t *out, const std::string &name, int size, int rank) {
  parent->on_abort = nullptr;
  *out = make_comm(name, size, rank, parent->blocking);
}

ncclResult_t enqueue(const char *name, ncclComm *comm, const void *in, size_t count,
                     std::function<void(const Parts &)> then) {
  Call call(name, comm);
  RULE(!comm->revoked, "a revoked communicator takes no work");
  if (ncclResult_t fault = call.begin()) return fault;
  std::string key = comm->name + "." + std::to_string(comm->collectives++);
  post(key, comm->rank, std::string(static_cast<const char *>(in), count * sizeof(int)));
  return call.run(comm, [=] {
    // The first collective connects to the peers, so even its enqueue waits for them.
    if (comm->collectives == 1 && !collect(key, comm->size)) return false;
    stream.push_back({comm, [=] {
                        std::optional<Parts> parts = collect(key, comm->size);
                        if (parts) then(*parts);
                        return parts.has_value();
                      }});
    return true;
  });
}

// Freeing memory waits for every kernel on the GPU, and NCCL waits for its graphs.
void free_aborted(Call &call, const std::vector<ncclComm *> &aborted) {
  for (ncclComm *comm : aborted) {
    call.wait_until([&] { return stream_is_idle() && comm->graphs == 0; });
    counts["freed"]++;
  }
}

}  // namespace

int mock::live_communicators() {
  std::lock_guard lock(mutex);
  return static_cast<int>(comms.size()) - counts["freed"];
}
int mock::count_of(const std::string &call) {
  std::lock_guard lock(mutex);
  return counts[call];
}
void mock::set_async_error(ncclComm_t comm) {
  std::lock_guard lock(mutex);
  comm->error = ncclRemoteError;
}
void mock::add_graphs(ncclComm_t comm, int count) {
  std::lock_guard lock(mutex);
  comm->graphs += count;
}

const char *cudaGetErrorString(cudaError_t) { return "a CUDA error"; }
cudaError_t cudaGetDeviceCount(int *count) {
  return *count = static_cast<int>(mock::gpus.size()), cudaSuccess;
}
cudaError_t cudaSetDevice(int index) {
  return static_cast<size_t>(index) < mock::gpus.size() ? (device = index, cudaSuccess)
                                                        : cudaErrorInvalidDevice;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
  snprintf(properties->uuid.bytes, sizeof properties->uuid.bytes, "GPU%d", mock::gpus.at(index));
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t) {
  std::lock_guard lock(mutex);
  return stream_is_idle() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) {
  Call("cudaStreamSynchronize", nullptr).wait_until(stream_is_idle);
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void *base, size_t size, unsigned) {
  return mock::pinned = base, mock::pinned_size = size, cudaSuccess;
}
cudaError_t cudaHostUnregister(void *base) {
  CHECK(base == mock::pinned);
  return mock::pinned = nullptr, cudaSuccess;
}

ncclResult_t ncclGetVersion(int *version) { return *version = mock::version, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t status) {
  return status == ncclInvalidUsage ? "invalid usage" : "an NCCL error";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  Call call("ncclGetUniqueId", nullptr);
  std::random_device random;
  make_id(id, std::to_string(std::uniform_int_distribution<uint64_t>()(random)), 0);
  return call.begin();
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank) {
  Call call("ncclCommInitRank", nullptr);
  if (ncclResult_t fault = call.begin()) return fault;
  return success_in_progress(join(call, out, id.internal, size, rank, true));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  Call call("ncclCommInitRank", nullptr, NCCL_VERSION(2, 14, 0));
  if (ncclResult_t fault = call.begin()) return fault;
  return join(call, out, id.internal, size, rank, config->blocking != 0);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  Call call("ncclCommGetAsyncError", comm);
  if (comm->pending && !std::exchange(comm->just_called, false) && comm->pending()) {
    comm->pending = nullptr;
  }
  *state = comm->pending ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return grouped_aborts.emplace(), ncclSuccess; }
ncclResult_t ncclGroupEnd() {
  Call call("ncclGroupEnd", nullptr);
  free_aborted(call, *std::exchange(grouped_aborts, std::nullopt));
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Call call("ncclCommAbort", comm, grouped_aborts ? NCCL_VERSION(2, 22, 0) : 0);
  RULE(!comm->blocking || mock::blocking_is_expected, "abort needs a non-blocking communicator");
  RULE(comm->calls_inside == 1 || comm->blocking, "no other thread may be inside NCCL");
  RULE(!comm->grown || !comm->grown->pending, "a grow needs its parent until it is complete");
  comm->stopped = comm->freed = true, comm->pending = nullptr;
  if (auto end_child = std::exchange(comm->on_abort, nullptr)) end_child();
  grouped_aborts ? grouped_aborts->push_back(comm) : free_aborted(call, {comm});
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  Call call("ncclCommRevoke", comm, NCCL_VERSION(2, 28, 7));
  RULE(flags == 0 && !comm->revoked, "a communicator is revoked once, with no flags");
  RULE(comm->calls_inside == 1, "no other thread may be inside NCCL");
  comm->stopped = comm->revoked = true;
  return call.run(comm, stream_is_idle);
}

ncclResult_t ncclCommShrink(ncclComm_t parent, int *list, int count, ncclComm_t *out,
                            ncclConfig_t *, int flags) {
  Call call("ncclCommShrink", parent, NCCL_VERSION(2, 27, 3));
  RULE(count > 0 && !std::count(list, list + count, parent->rank), "a shrink excludes others");
  RULE(flags == NCCL_SHRINK_ABORT || stream_is_idle(), "a plain shrink needs an idle parent");
  if (ncclResult_t fault = call.begin()) return fault;
  int size = parent->size - count, rank = parent->rank;
  std::string excluded, name = child_name(parent, "shrink");
  for (int i = 0; i < count; i++) rank -= list[i] < parent->rank, excluded += char(list[i]);
  parent->on_abort = [=] { set_child(parent, out, name, size, rank); };
  return success_in_progress(call.meet(parent, name, rank, size, excluded, [=](const Parts &lists) {
    RULE(std::count(lists.begin(), lists.end(), excluded) == size, "survivors pass the same list");
    set_child(parent, out, name, size, rank);
  }));
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *out, ncclConfig_t *) {
  Call call("ncclCommSplit", parent, NCCL_VERSION(2, 18, 1));
  CHECK_EQ(color, 0);
  if (ncclResult_t fault = call.begin()) return fault;
  std::string name = child_name(parent, "split");
  parent->on_abort = [=] { set_child(parent, out, name, parent->size, 0); };
  auto sort = [=](const Parts &keys) {
    int rank = 0;
    for (const std::string &other : keys) rank += std::stoi(other) < key;
    set_child(parent, out, name, parent->size, rank);
  };
  return success_in_progress(
      call.meet(parent, name, parent->rank, parent->size, std::to_string(key), sort));
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t parent, ncclUniqueId *id) {
  Call call("ncclCommGetUniqueId", parent, NCCL_VERSION(2, 29, 2));
  RULE(!getenv("NCCL_COMM_ID"), "there is no id for a grow with NCCL_COMM_ID");
  RULE(!parent->revoked, "the id goes to the first and last ranks, so shrink first");
  RULE(!collect(child_name(parent, "id"), 1), "one old rank makes one id");
  if (ncclResult_t fault = call.begin()) return fault;
  make_id(id, child_name(parent, "grow"), parent->size);
  post(child_name(parent, "id"), 0, "");
  return parent->made_id = true, ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t parent, int size, const ncclUniqueId *id, int rank,
                          ncclComm_t *out, ncclConfig_t *config) {
  Call call("ncclCommGrow", parent, NCCL_VERSION(2, 29, 2));
  if (ncclResult_t fault = call.begin()) return fault;
  if (!parent) {
    RULE(id && rank >= atoi(id->internal) && rank < size, "a new rank has the id, and comes last");
    bool blocking = !config || config->blocking != 0;
    return success_in_progress(join(call, out, id->internal, size, rank, blocking));
  }
  RULE(rank == -1 && (id != nullptr) == parent->made_id, "old ranks pass -1, and one the id");
  RULE(size > parent->size, "a grow adds ranks");
  RULE(!parent->revoked && stream_is_idle(), "a grow needs an idle parent");
  RULE(
      collect(child_name(parent, "id"), 1) || (parent->rank > 0 && parent->rank < parent->size - 1),
      "the first and last ranks would block for the id");
  ncclUniqueId same;
  make_id(&same, child_name(parent, "grow"), parent->size);
  ncclResult_t status = join(call, out, same.internal, size, parent->rank, parent->blocking);
  parent->grown = *out;
  return success_in_progress(status);
}

// The collectives move ints, and the reduction is a sum.
ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t, ncclRedOp_t,
                           ncclComm_t comm, cudaStream_t) {
  return enqueue("ncclAllReduce", comm, in, count, [=](const Parts &parts) {
    std::vector<int> sums(count), part(count);
    for (const std::string &bytes : parts) {
      memcpy(part.data(), bytes.data(), bytes.size());
      for (size_t i = 0; i < count; i++) sums[i] += part[i];
    }
    std::copy(sums.begin(), sums.end(), static_cast<int *>(out));
  });
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t, int root,
                           ncclComm_t comm, cudaStream_t) {
  return enqueue("ncclBroadcast", comm, in, count, [=](const Parts &parts) {
    parts.at(root).copy(static_cast<char *>(out), std::string::npos);
  });
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t, ncclComm_t comm,
                           cudaStream_t) {
  return enqueue("ncclAllGather", comm, in, count, [=](const Parts &parts) {
    char *next = static_cast<char *>(out);
    for (const std::string &part : parts) next += part.copy(next, std::string::npos);
  });
}
