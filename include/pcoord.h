// pcoord's C API. Generated from src/ffi by `make header`; do not edit.
//
// Conventions for every function:
// - A call that can fail returns a status. On failure pcoord_last_error() names the operation, the
//   object and the cause, and out-pointers are set to NULL unless stated otherwise. Any call may
//   return PCOORD_ERR_INVALID for a bad argument, or PCOORD_ERR_SYSTEM if the system refuses it.
//   A fact that is fixed for a handle's life, such as its address, is returned directly.
// - Arguments run: the handle, the inputs, the timeout, the outputs. A length or count follows the
//   bytes or arrays that it measures.
// - A call that can block takes timeout_ms: 0 does not wait (one round trip is allowed), and
//   PCOORD_FOREVER has no limit. Other calls do not wait unless their comment says so.
// - Make an options struct with PCOORD_OPTIONS, which sets its size. Zero in a field means the
//   default, and where no field is required NULL means all defaults. A size that is too small is
//   PCOORD_ERR_INVALID; non-zero bytes that this release does not know are PCOORD_ERR_UNSUPPORTED.
//   The library copies what it keeps.
// - A struct that the library hands out is allocated by it, and may grow at the end. A later
//   release may add statuses, and values such as an event's kind.
// - Handles are thread-safe. *_shutdown may be called from any thread, any number of times, and
//   wakes blocked calls with PCOORD_ERR_CLOSED. *_destroy shuts down, with the grace that its
//   comment states, and frees: it is the last call on its handle, and no callback runs after it.
//   *_destroy and *_release accept NULL, and *_release never blocks.
// - Callbacks must not throw or longjmp; pcoord.hpp catches for them.
// - Keys and names are C strings; values and payloads are bytes.

#ifndef PCOORD_H
#define PCOORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);
#ifdef __cplusplus
#define PCOORD_OPTIONS(T) ([] { T o_{}; o_.size = sizeof(T); return o_; }())
extern "C" {
#else
#define PCOORD_OPTIONS(T) ((T){.size = sizeof(T)})
#endif

// ---- Status and errors ----

// A timeout with no limit.
#define PCOORD_FOREVER -1

// PCOORD_OK, PCOORD_DONE or one of PCOORD_ERR_*.
typedef int32_t pcoord_status_t;

// Success.
#define PCOORD_OK 0

// Not an error: the pool is idle, the epoch is over, or the peer said goodbye.
#define PCOORD_DONE 1

// A bad argument; the message names it.
#define PCOORD_ERR_INVALID 2

// The time ran out; the message says what was awaited.
#define PCOORD_ERR_TIMEOUT 3

// The key, program or other named thing does not exist.
#define PCOORD_ERR_NOT_FOUND 4

// This handle was shut down.
#define PCOORD_ERR_CLOSED 5

// The work was called off before it finished.
#define PCOORD_ERR_CANCELLED 6

// A task or child reported an error, or exited with a code other than 0.
#define PCOORD_ERR_FAILED 7

// A worker or child died before it could answer.
#define PCOORD_ERR_CRASHED 8

// A rank, server or simulator that this call needs is gone.
#define PCOORD_ERR_PEER_LOST 9

// No connection was made by the deadline.
#define PCOORD_ERR_UNREACHABLE 10

// Something else listens on the address.
#define PCOORD_ERR_ADDRESS_IN_USE 11

// A wrong token, job, version or world size, or a rank that is already taken.
#define PCOORD_ERR_REFUSED 12

// The peer does not speak the expected protocol.
#define PCOORD_ERR_PROTOCOL 13

// Something is too large; the message gives the amount and the limit.
#define PCOORD_ERR_LIMIT 14

// This release, build, mode or protocol cannot do that.
#define PCOORD_ERR_UNSUPPORTED 15

// The operating system refused.
#define PCOORD_ERR_SYSTEM 16

// A bug in pcoord, caught before it reached the caller.
#define PCOORD_ERR_INTERNAL 17

// The library's version, as "MAJOR.MINOR.PATCH". The string is static.
const char *pcoord_version(void);

// The constant's name, such as "PCOORD_ERR_TIMEOUT". The string is static, and never NULL.
const char *pcoord_status_name(pcoord_status_t status);

// This thread's latest failure. Never NULL; valid until the thread's next failing call.
const char *pcoord_last_error(void);

// Reports why this task, child or rank failed, and returns 1: `return pcoord_fail("...");`
// Copies the message, and may be called from any thread. NULL reports a failure with no message.
// Prints nothing: the message goes to the pool, the parent, `pcoord run` or torchrun. Under any
// other launcher, or none, print it yourself.
int pcoord_fail(const char *message);

// ---- Logging ----

// The levels, from the fewest messages to the most.
#define PCOORD_LOG_ERROR 1

#define PCOORD_LOG_WARN 2

#define PCOORD_LOG_INFO 3

#define PCOORD_LOG_DEBUG 4

// Sends the library's log, up to max_level (one of PCOORD_LOG_*), to a callback. The callback runs
// on any thread, perhaps on several at once, and must not call pcoord; its message lasts for the
// call. Waits for running calls of the previous callback. NULL restores the default: nothing is
// logged unless the variable PCOORD_LOG is error, warn, info or debug, which logs to stderr.
pcoord_status_t pcoord_log_to(uint32_t max_level, void (*callback)(uint32_t level,
                                                                   const char *message,
                                                                   void *user), void *user);

// ---- Server: hosts a store ----

// Server flag: do not also offer clients on this host a Unix socket, which is faster than TCP.
#define PCOORD_SERVER_TCP_ONLY 1

// Server flag: lost ranks will be started again, so the others' waits for keys go on meanwhile.
#define PCOORD_SERVER_RESTART_RANKS 2

// A store's server, on a thread of its own in this process.
typedef struct pcoord_server_t pcoord_server_t;

typedef struct pcoord_server_options_t {
  size_t size;
  // With a token, only native clients that prove it are served. It never crosses the wire.
  const char *token;
  // Needed only for CuPy clients, whose barrier carries none.
  uint32_t world_size;
  // PCOORD_SERVER_*.
  uint32_t flags;
  // Bytes in a key or name. Default: 8,192.
  size_t max_key;
  // Bytes in a value. Default: 256 MiB; at most 1 GiB.
  size_t max_value;
  // Bytes in all keys, values, queues and open collectives. Default: 2 GiB.
  size_t max_memory;
  // How long a new connection may take to say who it is. Default: 30 s.
  int64_t handshake_timeout_ms;
  // How long a member may be silent before it is lost. Default: 300 s; at least 10 ms.
  int64_t heartbeat_timeout_ms;
} pcoord_server_options_t;

// Starts a server on exactly `address`, which is HOST:PORT; port 0 picks a free one. Options may
// be NULL. The caller destroys `*out`. A taken port is PCOORD_ERR_ADDRESS_IN_USE. A name that
// does not resolve is awaited for up to 60 s.
pcoord_status_t pcoord_server_start(const char *address,
                                    const pcoord_server_options_t *options,
                                    pcoord_server_t **out);

// The bound HOST:PORT, owned by the server. NULL if `server` is.
const char *pcoord_server_address(const pcoord_server_t *server);

// Keeps serving until the last client has left or linger_ms has passed, and then stops; either way
// the result is PCOORD_OK. Replies already made get up to 1 s more to be sent. The calls of
// clients that remain end with PCOORD_ERR_PEER_LOST.
pcoord_status_t pcoord_server_shutdown(pcoord_server_t *server, int64_t linger_ms);

// Shuts down with a linger of 0, and frees the server.
void pcoord_server_destroy(pcoord_server_t *server);

// ---- Store: keys, queues and collectives ----

// Store flag: use TCP even to a server on this host.
#define PCOORD_STORE_TCP_ONLY 1

// The colour of a rank that takes part in a split but joins no subgroup.
#define PCOORD_NO_COLOR -1

// Allreduce operation: the sum.
#define PCOORD_REDUCE_SUM 1

// Allreduce operation: the minimum.
#define PCOORD_REDUCE_MIN 2

// Allreduce operation: the maximum.
#define PCOORD_REDUCE_MAX 3

// Element type: int32_t.
#define PCOORD_TYPE_INT32 16

// Element type: int64_t.
#define PCOORD_TYPE_INT64 17

// Element type: uint32_t.
#define PCOORD_TYPE_UINT32 18

// Element type: uint64_t.
#define PCOORD_TYPE_UINT64 19

// Element type: float.
#define PCOORD_TYPE_FLOAT32 20

// Element type: double.
#define PCOORD_TYPE_FLOAT64 21

// A client of a store, or a view or subgroup that shares one's connection.
//
// Each call is one round trip, and a call that is blocked does not delay another thread's. Any may
// fail with PCOORD_ERR_TIMEOUT, PCOORD_ERR_PEER_LOST (the server is gone), PCOORD_ERR_LIMIT, or
// PCOORD_ERR_UNSUPPORTED where another system's server cannot do it. A frozen server holds a call
// for at most 250 ms past its deadline, or 500 ms behind torch:// and redis://. A write that timed
// out may have applied.
typedef struct pcoord_store_t pcoord_store_t;

// Bytes that the caller owns until pcoord_buffer_release.
typedef struct pcoord_buffer_t {
  // Followed by a zero byte that len does not count.
  const void *data;
  size_t len;
} pcoord_buffer_t;

typedef struct pcoord_store_options_t {
  size_t size;
  const char *token;
  // Different jobs share nothing; PyTorch and CuPy clients are in the unnamed one.
  const char *job;
  uint32_t rank;
  // 0: use keys only, and take no part in collectives.
  uint32_t world_size;
  // How long this member, or the server while a call waits, may be silent before it is lost.
  // Default: the server's.
  int64_t heartbeat_timeout_ms;
  // PCOORD_STORE_*.
  uint32_t flags;
  // Must be 0.
  uint32_t reserved;
} pcoord_store_options_t;

// Several buffers, which the caller owns together until pcoord_buffers_release.
typedef struct pcoord_buffers_t {
  // Never released singly. An item that is missing, as opposed to empty, has NULL data.
  const pcoord_buffer_t *const *items;
  size_t count;
} pcoord_buffers_t;

// Frees a buffer, from any thread, even after the handle that gave it is destroyed.
void pcoord_buffer_release(const pcoord_buffer_t *buffer);

// Connects to `address`: HOST:PORT, or that behind torch://, cupy:// or redis://. Retries until
// the deadline, so the server may start later. Options may be NULL. The caller destroys `*out`.
//
// PCOORD_ERR_UNREACHABLE: nothing is listening. PCOORD_ERR_PROTOCOL, or PCOORD_ERR_TIMEOUT if it
// is silent: the listener is not a store. PCOORD_ERR_REFUSED: a wrong token, another world size,
// or a rank that is taken. PCOORD_ERR_LIMIT: the server is out of descriptors.
pcoord_status_t pcoord_store_connect(const char *address,
                                     const pcoord_store_options_t *options,
                                     int64_t timeout_ms,
                                     pcoord_store_t **out);

// Makes a handle that puts `prefix`, as it stands, before every key, queue and collective's name.
// The caller destroys `*out`, before or after `store`. It works until the connection, or the
// subgroup that it is a view of, is shut down.
pcoord_status_t pcoord_store_view(pcoord_store_t *store,
                                  const char *prefix,
                                  pcoord_store_t **out);

// This process's rank among those that this handle's collectives join. UINT32_MAX if `store` is
// NULL.
uint32_t pcoord_store_rank(const pcoord_store_t *store);

// How many ranks this handle's collectives join. 0 for a client with no rank, or if `store` is
// NULL.
uint32_t pcoord_store_world_size(const pcoord_store_t *store);

// Leaves in good order, waiting at most 250 ms for the server to hear it; a member that ends
// without this is lost. On a view it ends only that view's calls, and on a subgroup it leaves the
// subgroup.
pcoord_status_t pcoord_store_shutdown(pcoord_store_t *store);

// Shuts down as pcoord_store_shutdown does, and frees the handle. Does nothing to a job's own
// store, which goes with its job.
void pcoord_store_destroy(pcoord_store_t *store);

// Frees a list and its items, from any thread, even after the handle that gave it is destroyed.
void pcoord_buffers_release(const pcoord_buffers_t *buffers);

// Sets a key. The value is visible to every client once this returns.
pcoord_status_t pcoord_store_set(pcoord_store_t *store,
                                 const char *key,
                                 const void *value,
                                 size_t len,
                                 int64_t timeout_ms);

// Waits for the key to exist. The caller releases `*out`. A member's wait ends with
// PCOORD_ERR_PEER_LOST if another member is lost, unless the job restarts ranks singly.
pcoord_status_t pcoord_store_get(pcoord_store_t *store,
                                 const char *key,
                                 int64_t timeout_ms,
                                 const pcoord_buffer_t **out);

// As pcoord_store_get, but a missing key is PCOORD_ERR_NOT_FOUND at once.
pcoord_status_t pcoord_store_try_get(pcoord_store_t *store,
                                     const char *key,
                                     int64_t timeout_ms,
                                     const pcoord_buffer_t **out);

// Waits until each of `count` keys has existed, as pcoord_store_get does for one.
// PCOORD_ERR_TIMEOUT names those that are missing.
pcoord_status_t pcoord_store_wait(pcoord_store_t *store,
                                  const char *const *keys,
                                  size_t count,
                                  int64_t timeout_ms);

// Adds to a counter, which is kept as decimal text; a missing key counts as 0. `total` may be
// NULL. A value that is not a number is PCOORD_ERR_INVALID, and overflow is PCOORD_ERR_LIMIT.
pcoord_status_t pcoord_store_add(pcoord_store_t *store,
                                 const char *key,
                                 int64_t amount,
                                 int64_t timeout_ms,
                                 int64_t *total);

// Adds bytes to the end of a value, and creates a missing key.
pcoord_status_t pcoord_store_append(pcoord_store_t *store,
                                    const char *key,
                                    const void *value,
                                    size_t len,
                                    int64_t timeout_ms);

// Sets a key unless it exists. `*was_set`, which may be NULL, says whether this call set it.
pcoord_status_t pcoord_store_set_if_absent(pcoord_store_t *store,
                                           const char *key,
                                           const void *value,
                                           size_t len,
                                           int64_t timeout_ms,
                                           bool *was_set);

// Replaces the value if it equals `expected`; a NULL `expected` asks for a missing key.
// `*swapped`, which may be NULL, says whether this call replaced it. `held` may be NULL; otherwise
// the caller releases `*held`, which is the value now held, or NULL if the key is missing.
pcoord_status_t pcoord_store_compare_set(pcoord_store_t *store,
                                         const char *key,
                                         const void *expected,
                                         size_t expected_len,
                                         const void *desired,
                                         size_t desired_len,
                                         int64_t timeout_ms,
                                         bool *swapped,
                                         const pcoord_buffer_t **held);

// Deletes a key. `*existed`, which may be NULL, says whether there was one.
pcoord_status_t pcoord_store_delete(pcoord_store_t *store,
                                    const char *key,
                                    int64_t timeout_ms,
                                    bool *existed);

// Sets `count` keys at once, all or none: `keys[i]` gets `lens[i]` bytes from `values[i]`.
pcoord_status_t pcoord_store_set_many(pcoord_store_t *store,
                                      const char *const *keys,
                                      const void *const *values,
                                      const size_t *lens,
                                      size_t count,
                                      int64_t timeout_ms);

// Reads `count` keys at once, without waiting for any: a missing key's item has NULL data.
// The caller releases `*out`.
pcoord_status_t pcoord_store_get_many(pcoord_store_t *store,
                                      const char *const *keys,
                                      size_t count,
                                      int64_t timeout_ms,
                                      const pcoord_buffers_t **out);

// Lists the keys that start with `prefix`, sorted; "" lists all. Each item's data is a C string.
// The caller releases `*out`.
pcoord_status_t pcoord_store_list(pcoord_store_t *store,
                                  const char *prefix,
                                  int64_t timeout_ms,
                                  const pcoord_buffers_t **out);

// Deletes the keys that start with `prefix`. `*deleted`, which may be NULL, counts them.
pcoord_status_t pcoord_store_delete_prefix(pcoord_store_t *store,
                                           const char *prefix,
                                           int64_t timeout_ms,
                                           uint64_t *deleted);

// Adds an item to the end of a queue. Queues have names of their own, apart from keys.
pcoord_status_t pcoord_store_queue_push(pcoord_store_t *store,
                                        const char *name,
                                        const void *value,
                                        size_t len,
                                        int64_t timeout_ms);

// Takes the oldest item, waiting for one as pcoord_store_get waits for a key. Each item goes to
// one caller, the one that has waited longest; a call that times out takes none. The caller
// releases `*out`.
pcoord_status_t pcoord_store_queue_pop(pcoord_store_t *store,
                                       const char *name,
                                       int64_t timeout_ms,
                                       const pcoord_buffer_t **out);

// Counts the items in a queue; one that was never used has 0.
pcoord_status_t pcoord_store_queue_len(pcoord_store_t *store,
                                       const char *name,
                                       int64_t timeout_ms,
                                       uint64_t *count);

// Waits until every rank has called it with this name.
//
// For every collective: a name may be reused for ever, and the server decides each round.
// PCOORD_ERR_TIMEOUT lists the absent ranks and means that this rank's arrival was withdrawn. If
// a stalled server does not confirm that within 250 ms, the message says that the arrival may still
// count: make the same call again, which gives that round's result or else arrives anew.
// While a rank is lost or has left they fail at once with PCOORD_ERR_PEER_LOST and name it, but a
// completed round stays a success. A mismatched kind, root or len is PCOORD_ERR_INVALID for all.
pcoord_status_t pcoord_store_barrier(pcoord_store_t *store,
                                     const char *name,
                                     int64_t timeout_ms);

// A collective that copies `len` bytes from the root's `data` to every other rank's.
pcoord_status_t pcoord_store_broadcast(pcoord_store_t *store,
                                       const char *name,
                                       uint32_t root,
                                       void *data,
                                       size_t len,
                                       int64_t timeout_ms);

// A collective in which `all` receives world_size * len bytes, in rank order. `mine` may point
// into `all`.
pcoord_status_t pcoord_store_allgather(pcoord_store_t *store,
                                       const char *name,
                                       const void *mine,
                                       size_t len,
                                       void *all,
                                       int64_t timeout_ms);

// A collective in which each rank brings any number of bytes. `*out` has an item for each rank,
// in order, and the caller releases it.
pcoord_status_t pcoord_store_allgatherv(pcoord_store_t *store,
                                        const char *name,
                                        const void *mine,
                                        size_t len,
                                        int64_t timeout_ms,
                                        const pcoord_buffers_t **out);

// A collective that combines every rank's `count` elements of a PCOORD_TYPE_*, element by element,
// with a PCOORD_REDUCE_*. `result` may be `mine`, and is left alone on failure. It has the same
// bits on every rank and in every run, in whatever order the ranks come.
//
// A sum of floats is the exact sum, rounded once to the nearest. A NaN on any rank gives NaN, also
// as a minimum or maximum, and -0 is less than 0. PCOORD_ERR_LIMIT: an array of more than 64 KiB,
// or, for all ranks, a sum of integers that does not fit their type. A mismatched count, type or
// op is PCOORD_ERR_INVALID for all.
pcoord_status_t pcoord_store_allreduce(pcoord_store_t *store,
                                       const char *name,
                                       const void *mine,
                                       size_t count,
                                       uint32_t type,
                                       uint32_t op,
                                       void *result,
                                       int64_t timeout_ms);

// A collective that makes a subgroup of the ranks that give the same `color`, ordered by `key` and
// then by their rank here. `*out` is NULL for PCOORD_NO_COLOR; otherwise the caller destroys it,
// before or after `store`. A subgroup has its own ranks, collectives and keys, which end with it.
// Its collectives go on when a rank outside it is lost.
pcoord_status_t pcoord_store_split(pcoord_store_t *store,
                                   const char *name,
                                   int32_t color,
                                   int32_t key,
                                   int64_t timeout_ms,
                                   pcoord_store_t **out);

// ---- Watch: changes to keys ----

// Change: the key was created or overwritten, by any call. The data is its whole value.
#define PCOORD_CHANGE_SET 0

// Change: the data was appended to a key that existed.
#define PCOORD_CHANGE_APPEND 1

// Change: the key was deleted, alone or by a prefix.
#define PCOORD_CHANGE_DELETE 2

// Change: the watch fell behind, and changes are missing here. The key is empty. The watch goes on,
// so read the keys now: whatever changes after that is reported.
#define PCOORD_CHANGE_MISSED 3

// The changes to the keys under a prefix.
typedef struct pcoord_watch_t pcoord_watch_t;

// One change, which the caller owns until pcoord_change_release.
typedef struct pcoord_change_t {
  // One of PCOORD_CHANGE_*.
  uint32_t kind;
  // Always 0.
  uint32_t reserved;
  // As pcoord_store_get would take it, on the handle that the watch was made from.
  const char *key;
  // Aligned as by malloc, and followed by a zero byte that len does not count.
  const void *data;
  size_t len;
  // Where the data begins in the key's value: 0 unless this is an append.
  size_t offset;
} pcoord_change_t;

// Starts to watch the keys that begin with `prefix`. Every change that any client makes to them
// after this returns is reported, in the server's order; keys that exist already are not. The
// caller destroys `*out`, before or after `store`. It works until the connection, or the subgroup
// that it is in, is shut down. PCOORD_ERR_UNSUPPORTED behind redis://, torch:// and cupy://.
pcoord_status_t pcoord_store_watch(pcoord_store_t *store,
                                   const char *prefix,
                                   int64_t timeout_ms,
                                   pcoord_watch_t **out);

// Takes the next change. A timeout of 0 takes only one that has reached this process, and
// PCOORD_ERR_TIMEOUT loses nothing. The watch ends for good, after the changes that it has
// received, with PCOORD_ERR_PEER_LOST where pcoord_store_get would fail so, and with
// PCOORD_ERR_CLOSED when its connection or subgroup is shut down.
// A rejoin ends a watch on the job's store at once, with PCOORD_ERR_CLOSED.
pcoord_status_t pcoord_watch_next(pcoord_watch_t *watch,
                                  int64_t timeout_ms,
                                  const pcoord_change_t **out);

// Frees a change, from any thread, even after its watch is destroyed.
void pcoord_change_release(const pcoord_change_t *change);

// A descriptor for poll or epoll that is readable while pcoord_watch_next has a change or an error
// to give at once. The watch owns it: do not read or close it. On failure *fd is -1.
pcoord_status_t pcoord_watch_fd(pcoord_watch_t *watch, int *fd);

// Ends the watch, and discards the changes that were not taken. The store stays usable.
pcoord_status_t pcoord_watch_shutdown(pcoord_watch_t *watch);

// Shuts down and frees, without waiting for the server. In a forked child it leaves the parent's
// watch alone, and other calls are PCOORD_ERR_INVALID.
void pcoord_watch_destroy(pcoord_watch_t *watch);

// ---- Job: this process as one rank ----

// In place of a rank: none.
#define PCOORD_NO_RANK UINT32_MAX

// In place of a step: this rank holds no whole state.
#define PCOORD_NO_STEP UINT64_MAX

// Verdict bit: every rank voted ok, so apply the step.
#define PCOORD_VERDICT_COMMIT 1

// Verdict bit: a rank is lost, leaving or waiting to come in, so call pcoord_job_rejoin.
#define PCOORD_VERDICT_REJOIN 2

// Verdict bit: a rank called pcoord_job_request_stop.
#define PCOORD_VERDICT_STOP 4

// This process as one rank of a job, under any launcher or none. Thread-safe.
typedef struct pcoord_job_t pcoord_job_t;

// Options for pcoord_job_join.
typedef struct pcoord_job_options_t {
  size_t size;
  // The store's address. Default: PCOORD_STORE, else found through the launcher.
  const char *store;
} pcoord_job_options_t;

// A rank's place in its job.
typedef struct pcoord_job_info_t {
  uint32_t rank;
  uint32_t world_size;
  // Distinct among the ranks on this node. The rank's GPU is this modulo cudaGetDeviceCount,
  // since a launcher may show each rank only its own. No rejoin changes it, so after one it may
  // be local_size or more.
  uint32_t local_rank;
  uint32_t local_size;
  uint32_t node_rank;
  uint32_t node_count;
  // Restarts of the whole job so far; each has a fresh store.
  uint32_t attempt;
  // Restarts of this rank alone; the store is kept.
  uint32_t restarts;
  // "pcoord", "slurm", "openmpi", "hydra", "torchrun", "env" or "none".
  const char *launcher;
  // 0 at first. It rises with each rejoin or restart, not always by 1, and never repeats.
  uint64_t generation;
  // The highest step that a member brought; 0 if all are new.
  uint64_t step;
  // The lowest rank that brought it; PCOORD_NO_RANK if all are new.
  uint32_t donor;
  // How many ranks are new or brought less; 0 if there is no donor.
  uint32_t stale_ranks;
  // This process in the generation before, or PCOORD_NO_RANK.
  uint32_t previous_rank;
  // 0 if all ranks were started together.
  uint32_t previous_world_size;
  // This host's numeric IP address, as the other ranks reach it: where to listen for them.
  // PCOORD_INTERFACE chooses it. A link-local one has no zone.
  const char *address;
} pcoord_job_info_t;

// Joins the job that the launcher started this process in; with no launcher, as rank 0 of 1.
//
// Blocks until every rank has joined; a rank restarted singly does not wait, and a newcomer under
// `--restart rejoin` waits until it has come in. `options` may be NULL.
// Free `*out` with pcoord_job_destroy.
//
// PCOORD_ERR_TIMEOUT lists the absent ranks; PCOORD_ERR_PEER_LOST names one that ended without
// joining; PCOORD_ERR_UNREACHABLE if the store was not found; PCOORD_ERR_REFUSED if this rank is
// taken; PCOORD_ERR_INVALID names launcher variables that are incomplete or contradict each other.
pcoord_status_t pcoord_job_join(const pcoord_job_options_t *options,
                                int64_t timeout_ms,
                                pcoord_job_t **out);

// This rank's place in the present generation. Owned by the job, and never changes: after a rejoin
// this gives another pointer. NULL if `job` is NULL.
const pcoord_job_info_t *pcoord_job_info(const pcoord_job_t *job);

// The job's store, with this rank as a member. It holds nothing from an earlier generation.
// Owned by the job: do not destroy it. NULL if `job` is NULL.
pcoord_store_t *pcoord_job_store(pcoord_job_t *job);

// Tells the job that this rank is advancing, and ends a pause. Never blocks; cheap enough for
// every step.
void pcoord_job_progress(pcoord_job_t *job, uint64_t step);

// From now on this rank is in the named part of its step, such as "forward"; NULL or "" is none.
// `pcoord status`, a hang's report, the metrics and the trace then say where its time goes. It
// makes no system call, takes no lock and, for a name that it has seen, allocates nothing.
//
// Call it from the thread that trains. While that thread waits in pcoord, its time is counted to
// "loader", "pool", "vote", "collective", "checkpoint" or "rejoin". The first 63 bytes of `name`
// are copied. A rank may use 56 names, and any more are counted together as "other". It does
// nothing under another launcher than pcoord's.
void pcoord_job_section(pcoord_job_t *job, const char *name);

// Announces that this rank will make no progress for up to `duration_ms`, as for a checkpoint or
// an evaluation. The progress timeout is suspended for the whole job until then, or until this
// rank's next pcoord_job_progress. PCOORD_FOREVER sets no limit. Never blocks.
pcoord_status_t pcoord_job_pause(pcoord_job_t *job, int64_t duration_ms);

// Asks all ranks to stop at one step; see pcoord_job_should_stop. Async-signal-safe: call it from
// the handler of your scheduler's warning signal. Does nothing if `job` is NULL.
void pcoord_job_request_stop(pcoord_job_t *job);

// Sets `*stop` if this rank should stop now and checkpoint. Call it on every rank at the same
// steps, in rising order: once any rank has called pcoord_job_request_stop, all ranks first see
// true at the same step. One round trip to the store; it never waits for another rank.
//
// PCOORD_ERR_TIMEOUT, or PCOORD_ERR_PEER_LOST if the store is gone.
pcoord_status_t pcoord_job_should_stop(pcoord_job_t *job,
                                       uint64_t step,
                                       int64_t timeout_ms,
                                       bool *stop);

// One vote on one step, by all ranks. It also counts as pcoord_job_progress. `*verdict` gets
// PCOORD_VERDICT_* bits, and is 0 on any error.
//
// The step of a false vote is ignored. With nobody lost it gives a verdict of 0, and the next vote
// may be on the same step or a later one. A lost peer or store is no error: it gives REJOIN alone,
// as does every vote after a REJOIN. STOP, and a REJOIN for a drain or a newcomer, come only beside
// COMMIT, and STOP then comes with every later COMMIT.
//
// PCOORD_ERR_TIMEOUT names the absent ranks: repeat the same call, or rejoin. PCOORD_ERR_INVALID
// if ranks voted ok on different steps, or another thread is in this call or in a rejoin.
pcoord_status_t pcoord_job_agree(pcoord_job_t *job,
                                 uint64_t step,
                                 bool ok,
                                 int64_t timeout_ms,
                                 uint32_t *verdict);

// Enters the next generation, bringing `step`: the last step that this rank has applied, or
// PCOORD_NO_STEP if it holds no whole state, which makes it new. A newcomer also stays new until
// it brings at least the step of the generation that it came into. One that was left out with its
// block of `--rank-multiple` ranks must have voted ok since, too.
//
// Unless it follows a REJOIN verdict, it first revokes the present generation: the others' waits
// and collectives end with PCOORD_ERR_PEER_LOST, and their peer-lost callbacks run. This rank's
// callback has run for the earlier losses before the call goes on, so the callback itself cannot
// rejoin: that is PCOORD_ERR_INVALID.
//
// Afterwards pcoord_job_info and pcoord_job_store give new pointers. The old ones stay valid: the
// old info is unchanged, and calls on the old store, its views and its subgroups fail at once with
// PCOORD_ERR_CLOSED. The new store is empty.
//
// PCOORD_DONE: this node is drained or the job is over; exit with 0. After PCOORD_ERR_TIMEOUT,
// repeat the same call. PCOORD_ERR_UNSUPPORTED after a loss, but under `--restart rejoin`.
pcoord_status_t pcoord_job_rejoin(pcoord_job_t *job, uint64_t step, int64_t timeout_ms);

// What `rank` of this generation was in the one before. PCOORD_NO_RANK if it has come in since, if
// there is no such rank, or if `job` is NULL.
uint32_t pcoord_job_previous_rank(const pcoord_job_t *job, uint32_t rank);

// Ends the whole job, with this rank and `message` as the cause. Every rank's waits and
// collectives fail with PCOORD_ERR_PEER_LOST from now on. `pcoord run` stops the ranks, does not
// restart them, and exits with `code`, which must be from 1 to 255.
//
// Returns once the store has the news; the caller should then exit.
pcoord_status_t pcoord_job_abort(pcoord_job_t *job,
                                 int32_t code,
                                 const char *message,
                                 int64_t timeout_ms);

// Sets the function that is called when a rank is lost, aborts or revokes the generation; `rank`
// is UINT32_MAX if the store itself is lost.
// It runs on a library thread, which it may block: the place for
// `ncclCommAbort`. `why` is valid during the call. Earlier losses of this generation are replayed,
// and the callback is kept through rejoins.
//
// It replaces the previous callback, and NULL unregisters; both wait for a running call.
pcoord_status_t pcoord_job_on_peer_lost(pcoord_job_t *job,
                                        void (*callback)(uint32_t rank, const char *why, void *user),
                                        void *user);

// Leaves the job in good order, and wakes calls blocked in its store with PCOORD_ERR_CLOSED. A
// rank that hosts the store stays until the others have left, for at most `linger_ms`, and so does
// one whose checkpoints they need. Without `pcoord run` it also writes its last checkpoint, which
// `linger_ms` does not limit. A rank that ends without this is lost, unless `pcoord run` sees it exit
// with 0.
pcoord_status_t pcoord_job_shutdown(pcoord_job_t *job,
                                    int64_t linger_ms);

// Waits for a running callback, shuts down with a linger of 60 s, and frees the job and its store.
void pcoord_job_destroy(pcoord_job_t *job);

// ---- Checkpoint: in memory, on a second node and on disk ----

// Where a restored checkpoint is: in the memory of the job's nodes.
#define PCOORD_CHECKPOINT_MEMORY 1

// Where a restored checkpoint is: in the directory.
#define PCOORD_CHECKPOINT_DISK 2

// Flag: only restore. The directory may be read-only, or another running job's.
#define PCOORD_CHECKPOINT_READ_ONLY 4

// One rank's handle on a run of checkpoints. Each is one string of bytes: the ranks' parts, in rank
// order. The handle follows its job through rejoins. Any threads may flush and read, but only one
// at a time may begin, commit or restore.
typedef struct pcoord_checkpoint_t pcoord_checkpoint_t;

// Options for pcoord_checkpoint_open. All ranks give the same.
typedef struct pcoord_checkpoint_options_t {
  size_t size;
  // Default "state"; a job may keep several. It names a folder in the directory.
  const char *name;
  // All nodes see it, at the same path. It is made if need be. NULL: in memory only.
  const char *directory;
  // Complete checkpoints of this name that are kept in the directory. Default 2.
  uint32_t keep;
  // PCOORD_CHECKPOINT_READ_ONLY, or 0.
  uint32_t flags;
} pcoord_checkpoint_options_t;

// A restored checkpoint.
typedef struct pcoord_checkpoint_info_t {
  uint64_t step;
  // Of all parts together.
  uint64_t len;
  // world_size + 1 of them: where each saved part starts, and then len.
  const uint64_t *offsets;
  // When it was saved.
  uint32_t world_size;
  // PCOORD_CHECKPOINT_MEMORY or PCOORD_CHECKPOINT_DISK.
  uint32_t source;
  // NULL, or what is wrong with the newer ones that were passed over.
  const char *damage;
} pcoord_checkpoint_info_t;

// Opens the checkpoints of one name and directory. It involves no other rank. `options` may be NULL.
// Free `*out` with pcoord_checkpoint_destroy.
//
// PCOORD_ERR_SYSTEM if the directory cannot be written; PCOORD_ERR_REFUSED if another running job
// saves there under this name; PCOORD_ERR_INVALID if this rank has it open already.
pcoord_status_t pcoord_checkpoint_open(pcoord_job_t *job,
                                       const pcoord_checkpoint_options_t *options,
                                       int64_t timeout_ms,
                                       pcoord_checkpoint_t **out);

// Sets `*data` to page-aligned memory for this rank's part, which may be empty. Write all of it, and
// then commit; a second begin gives the first up. All ranks save the same steps.
//
// While `len` does not grow the same two addresses recur. Every address stays mapped until
// pcoord_checkpoint_destroy, so they suit cudaHostRegister.
//
// It waits until the previous checkpoint is complete in memory, and never for the disk: when the
// disk is free again, all nodes write the same, newest checkpoint.
//
// PCOORD_ERR_TIMEOUT names the ranks that it waits for; PCOORD_ERR_PEER_LOST if one is lost
// meanwhile; PCOORD_ERR_LIMIT if the part does not fit in memory; PCOORD_ERR_INVALID, once, if the
// ranks gave different steps last time.
pcoord_status_t pcoord_checkpoint_begin(pcoord_checkpoint_t *checkpoint,
                                        uint64_t step,
                                        size_t len,
                                        int64_t timeout_ms,
                                        void **data);

// The part is written, and must not be touched again. Does not wait. The checkpoint is complete
// when every rank's part is, on two nodes if `pcoord run` has several. All parts come from one
// generation: a loss discards an incomplete checkpoint, which is no error here.
pcoord_status_t pcoord_checkpoint_commit(pcoord_checkpoint_t *checkpoint);

// Waits until the checkpoint that this rank committed last is complete, and durable if there is a
// directory. No later restore gives an older one, unless this one is damaged or lost.
//
// PCOORD_ERR_SYSTEM if it could not be written, which another flush tries again; PCOORD_ERR_LIMIT
// if a node had no memory for a copy; PCOORD_ERR_PEER_LOST if a loss ends the wait, and
// once if a loss has discarded it: the next flush is for the one before. PCOORD_ERR_INVALID if the
// ranks gave different steps.
pcoord_status_t pcoord_checkpoint_flush(pcoord_checkpoint_t *checkpoint, int64_t timeout_ms);

// By all ranks, usually when there is no donor: picks the newest complete, undamaged checkpoint, from
// memory or else from disk. "Newest" is the last completed, whatever its step or world size.
// `*info` is the handle's, and valid until its next restore.
//
// PCOORD_ERR_NOT_FOUND only if none was ever completed; PCOORD_ERR_PROTOCOL if all are damaged or
// lost; PCOORD_ERR_UNSUPPORTED if the newest is of a later release; PCOORD_ERR_PEER_LOST after a
// loss. PCOORD_ERR_TIMEOUT names the absent ranks: repeat the call.
pcoord_status_t pcoord_checkpoint_restore(pcoord_checkpoint_t *checkpoint,
                                          int64_t timeout_ms,
                                          const pcoord_checkpoint_info_t **info);

// Copies any range of the restored checkpoint, until this rank's next begin. `timeout_ms` limits the
// wait for other nodes, and not for the disk.
//
// PCOORD_ERR_INVALID if the range goes beyond its end, or another thread begins a save meanwhile;
// PCOORD_ERR_PEER_LOST if the bytes are on another node and a rank is lost; PCOORD_ERR_NOT_FOUND if
// they have been lost since, which another restore mends.
pcoord_status_t pcoord_checkpoint_read(pcoord_checkpoint_t *checkpoint,
                                       uint64_t offset,
                                       void *into,
                                       size_t len,
                                       int64_t timeout_ms);

// Frees the handle and unmaps its memory, before or after the job is destroyed. What was committed
// stays, and is still written. Without `pcoord run`, this waits for this rank's write.
void pcoord_checkpoint_destroy(pcoord_checkpoint_t *checkpoint);

// ---- Workers: run in a pool or as a child ----

// One call of a worker's function. Use it only through the pointer given, and only during the
// call.
typedef struct pcoord_task_t {
  // For init: the pool's config bytes.
  const void *input;
  size_t input_len;
  // init may set it; run and fini then see it.
  void *state;
  // The pool's user pointer.
  void *user;
  uint64_t tag;
  // A fixed function of the pool's seed and the tag.
  uint64_t seed;
  // The worker's index in its pool.
  uint32_t worker;
  // In a loader, the sample's epoch; otherwise 0.
  uint64_t epoch;
} pcoord_task_t;

// Functions that run in a pool or as a child process.
typedef struct pcoord_worker_t {
  size_t size;
  // For a pool, "library.so:symbol" with no functions below stands for the pcoord_worker_t, or
  // the run function, that the library exports under that symbol.
  const char *name;
  // Returns 0 for success. `return pcoord_fail("...")` gives the reason for a failure.
  int (*run)(pcoord_task_t *task);
  // Optional; runs once in each worker, before its first task.
  int (*init)(pcoord_task_t *task);
  // Optional; runs when a worker whose init succeeded ends in good order.
  void (*fini)(void *state);
} pcoord_worker_t;

// The place to write this task's result, 64-byte aligned. NULL if len is over max_output, and the
// task then fails with PCOORD_ERR_LIMIT. Calling it again keeps the pointer and the contents, and
// sets a new length.
void *pcoord_task_output(pcoord_task_t *task, size_t len);

// As pcoord_task_output, for one of the fields of a loader's sample. Field 0 is the output. A field
// that the task never asks for has a length of 0.
void *pcoord_task_field(pcoord_task_t *task, uint32_t field, size_t len);

// True once nobody wants this task's result, so that a long task can return early.
bool pcoord_task_cancelled(const pcoord_task_t *task);

// Lets a worker run in other processes: register it, then call pcoord_dispatch, first in main.
// Copies the struct. The name has 1 to 256 bytes; it is PCOORD_ERR_INVALID if a different worker
// has it, and registering the same worker again does nothing.
pcoord_status_t pcoord_register(const pcoord_worker_t *worker);

// In a child started for a worker, runs that worker and exits; elsewhere returns at once. The
// child is this program with the same arguments, so whatever precedes this call runs there too.
// Without it, starting a worker process is PCOORD_ERR_INVALID, since the child would run main
// again.
void pcoord_dispatch(void);

// ---- Pool ----

// Workers are threads of this process.
#define PCOORD_POOL_THREADS 0

// Workers are child processes: a crash costs one task. They outlive the signals with which a
// scheduler warns a whole job, such as SIGTERM and SIGUSR1.
#define PCOORD_POOL_PROCESSES 1

// One worker, which runs each task inside a wait, on the caller's thread.
#define PCOORD_POOL_INLINE 2

// Deliver results in submission order.
#define PCOORD_POOL_ORDERED 1

// Other threads release results, so a wait may block for them.
#define PCOORD_POOL_RELEASE_ELSEWHERE 2

// End the pool when a worker process dies, instead of replacing it.
#define PCOORD_POOL_NO_RESTART 4

// Nothing has been delivered yet.
#define PCOORD_BOTTLENECK_UNKNOWN 0

// The consumer waits for the workers: add workers, or make tasks cheaper.
#define PCOORD_BOTTLENECK_WORKERS 1

// The workers wait for the consumer to submit or release.
#define PCOORD_BOTTLENECK_CONSUMER 2

// Both wait for a loader's source.
#define PCOORD_BOTTLENECK_SOURCE 3

// Workers, and the arena that they write their results in. In a fork of the process that made it,
// destroy and release do nothing, and other calls are PCOORD_ERR_INVALID.
typedef struct pcoord_pool_t pcoord_pool_t;

typedef struct pcoord_pool_options_t {
  size_t size;
  // Required. For processes it must be registered. With run NULL and a name of the form
  // "library.so:symbol", it is loaded from that library, and needs no registration.
  const pcoord_worker_t *worker;
  // PCOORD_POOL_THREADS, PCOORD_POOL_PROCESSES or PCOORD_POOL_INLINE.
  uint32_t mode;
  // Default: this rank's share of the CPUs that it may use. At most 1,024.
  uint32_t workers;
  // Results in progress, ready or held by the caller, at most. Default: 4 for each worker and at
  // least 16, or fewer if results are large.
  uint32_t depth;
  // PCOORD_POOL_ORDERED, PCOORD_POOL_RELEASE_ELSEWHERE and PCOORD_POOL_NO_RESTART.
  uint32_t flags;
  // Bytes in one result. Default: 1 MiB.
  size_t max_output;
  // Tasks not yet started before submit blocks. Default: no limit.
  size_t max_queued;
  // Given to every call of the worker. PCOORD_ERR_INVALID with processes.
  void *user;
  // init's input. Copied once and shared read-only by all workers, until their fini has
  // returned.
  const void *config;
  size_t config_len;
  // For worker processes; NULL-terminated: "K=V" sets, "K" unsets. It overrides their defaults:
  // no visible GPU, and one OpenMP, OpenBLAS, MKL and vips thread.
  const char *const *env;
  // 0 is a seed like any other.
  uint64_t seed;
  // A task that runs for longer has its worker killed, and PCOORD_ERR_TIMEOUT as its result.
  // Default: none. PCOORD_ERR_UNSUPPORTED without processes.
  int64_t task_timeout_ms;
  // A budget in bytes for the arena. It lowers the default depth; a given depth that does not
  // fit is PCOORD_ERR_LIMIT. Default: none.
  size_t max_memory;
  // The same budget as text, such as "3G" or "512MiB".
  const char *max_memory_text;
  // How often a task that failed, crashed or timed out is run again before that is its result.
  uint32_t retries;
  // How many dead worker processes are replaced before the pool ends. Default: no limit.
  uint32_t max_restarts;
} pcoord_pool_options_t;

typedef struct pcoord_result_t {
  // The task's own outcome: PCOORD_OK; PCOORD_ERR_FAILED if it returned non-zero;
  // PCOORD_ERR_LIMIT if its output or input did not fit; PCOORD_ERR_CRASHED or
  // PCOORD_ERR_TIMEOUT if its worker died or was killed.
  pcoord_status_t status;
  // "" on success.
  const char *error;
  uint64_t tag;
  // Where the worker wrote it; valid until released.
  void *data;
  // 0 after an error.
  size_t len;
} pcoord_result_t;

// Totals run from creation. For a loader, depth, ready and held count batches, and tasks are
// samples.
typedef struct pcoord_pool_stats_t {
  // A PCOORD_BOTTLENECK_* value.
  uint32_t bottleneck;
  uint32_t workers;
  uint32_t depth;
  // Results that the caller has not released.
  uint32_t held;
  // Tasks that have not started.
  uint64_t queued;
  uint64_t running;
  // Tasks that have ended and are not yet delivered.
  uint64_t ready;
  uint64_t submitted;
  uint64_t delivered;
  // Delivered with an error.
  uint64_t failed;
  uint64_t retried;
  // Worker processes that have died, with a task or without.
  uint64_t deaths;
  // The latest of them: the worker, the signal, its task and its stack. "" if none.
  const char *last_death;
  uint64_t elapsed_ns;
  // Time in tasks, summed over the workers.
  uint64_t worker_busy_ns;
  // Time without a task, summed over the workers.
  uint64_t worker_idle_ns;
  // Time that callers were blocked waiting for results.
  uint64_t consumer_wait_ns;
  // The part of that spent waiting for a loader's source.
  uint64_t source_wait_ns;
} pcoord_pool_stats_t;

// Returns once every worker's init has succeeded; otherwise with the first init's error, or
// PCOORD_ERR_TIMEOUT. A worker process that replaces a dead one gets timeout_ms for its init too.
// PCOORD_ERR_LIMIT, with the bytes needed, if the memory cannot be had.
pcoord_status_t pcoord_pool_create(const pcoord_pool_options_t *options,
                                   int64_t timeout_ms,
                                   pcoord_pool_t **out);

// Copies the input; the task sees it 16-byte aligned and followed by a zero byte. Blocks only
// while max_queued tasks have not started; after PCOORD_ERR_TIMEOUT the task was not submitted.
pcoord_status_t pcoord_pool_submit(pcoord_pool_t *pool,
                                   uint64_t tag,
                                   const void *input,
                                   size_t len,
                                   int64_t timeout_ms);

// Submits count tasks in order. inputs and lens may both be NULL, for tasks with no input.
// *submitted (optional) is how many were accepted, after an error too.
pcoord_status_t pcoord_pool_submit_many(pcoord_pool_t *pool,
                                        const uint64_t *tags,
                                        const void *const *inputs,
                                        const size_t *lens,
                                        size_t count,
                                        int64_t timeout_ms,
                                        size_t *submitted);

// Takes one result, which the caller must release. Each task yields exactly one. PCOORD_DONE when
// no task is outstanding right now. PCOORD_ERR_LIMIT, not a hang, when tasks are queued and the
// caller holds all depth results. If the pool has ended because its workers cannot be replaced,
// this gives the results that were ready, and from then on that error.
pcoord_status_t pcoord_pool_wait(pcoord_pool_t *pool,
                                 int64_t timeout_ms,
                                 const pcoord_result_t **out);

// As pcoord_pool_wait, but waits until min_count results are ready, or all that are outstanding,
// and then takes up to max_count, successes and errors together. out has room for max_count, and
// *count is how many were taken. PCOORD_ERR_TIMEOUT takes none.
pcoord_status_t pcoord_pool_wait_many(pcoord_pool_t *pool,
                                      size_t min_count,
                                      size_t max_count,
                                      int64_t timeout_ms,
                                      const pcoord_result_t **out,
                                      size_t *count);

// Gives a result's place to another task. From any thread, even after the pool is destroyed.
void pcoord_result_release(const pcoord_result_t *result);

// Forgets every outstanding task: none of their results is delivered, and those that are running
// see pcoord_task_cancelled. Held results stay valid.
pcoord_status_t pcoord_pool_clear(pcoord_pool_t *pool);

// How many tasks have been submitted, and neither delivered nor cleared.
pcoord_status_t pcoord_pool_outstanding(pcoord_pool_t *pool, size_t *count);

// How many workers the pool keeps; 1 for PCOORD_POOL_INLINE. 0 if `pool` is NULL.
uint32_t pcoord_pool_workers(const pcoord_pool_t *pool);

// A worker count, at least 1: no more than tasks (0: unknown) makes batches of batch_size, nor
// than this rank's share of the CPUs that affinity and the cgroup's quota allow.
uint32_t pcoord_pool_suggest_workers(uint64_t tasks, uint32_t batch_size);

// A descriptor for poll, readable while pcoord_pool_wait has a result or an error to give at once
// (inline: a task to run). It is the pool's until destroy: do not read or close it.
pcoord_status_t pcoord_pool_fd(pcoord_pool_t *pool, int *fd);

// A snapshot, which the caller must give to pcoord_pool_stats_release.
pcoord_status_t pcoord_pool_stats(pcoord_pool_t *pool,
                                  const pcoord_pool_stats_t **out);

// The one fixed, page-aligned region that holds all results, for cudaHostRegister. It stays mapped
// until the pool is destroyed and the last result released.
pcoord_status_t pcoord_pool_arena(pcoord_pool_t *pool, void **base, size_t *len);

// Cancels what is outstanding, and lets each worker end its task and run fini. Processes are
// killed after grace_ms, all together. A thread cannot be: this then returns PCOORD_ERR_TIMEOUT,
// and destroy waits for it. Called by one of its own workers, it waits for nothing.
pcoord_status_t pcoord_pool_shutdown(pcoord_pool_t *pool, int64_t grace_ms);

// Shuts down with a grace of 1 s, and waits for worker threads however long they take.
void pcoord_pool_destroy(pcoord_pool_t *pool);

// Frees statistics, from any thread and at any time.
void pcoord_pool_stats_release(const pcoord_pool_stats_t *stats);

// ---- Loader: epochs of batches ----

// The delimiter is the last token of each document.
#define PCOORD_DELIMITER_AFTER 1

// The delimiter is the first token of each document, as llm.c writes them.
#define PCOORD_DELIMITER_BEFORE 2

// Samples differ in the length of this field. A batch holds only what their tasks asked for.
#define PCOORD_FIELD_RAGGED 1

// Visit an index range in a new order each epoch. Every rank must have the same seed.
#define PCOORD_LOADER_SHUFFLE 256

// Drop an epoch's last step if it is short. Without global_batch_size, a step is one batch on each
// rank.
#define PCOORD_LOADER_DROP_LAST 512

// Do not even out the ranks' shares by repeating samples. A last batch may then be empty.
// With global_batch_size that is always so.
#define PCOORD_LOADER_NO_REPEAT 1024

// With tokens: each batch gives the boundaries of its documents.
#define PCOORD_LOADER_DOCUMENTS 2048

// As PCOORD_LOADER_DOCUMENTS, and a sample is whole documents and padding. Only a document longer
// than a sample is cut. Creating the loader reads each index or, with a delimiter, all tokens.
#define PCOORD_LOADER_PACK 4096

// A bad sample keeps its place in the batch, as zeroes. With tokens, it is
// pcoord_loader_next's error instead.
#define PCOORD_BAD_REPORT 0

// A bad sample is left out, so its batch is shorter, and may be empty.
#define PCOORD_BAD_SKIP 1

// A good sample takes a bad one's place: another index, or a copy of one in the same batch. With
// global_batch_size it is left out rather than copied.
#define PCOORD_BAD_REPLACE 2

// A pool whose workers fill batches.
typedef struct pcoord_loader_t pcoord_loader_t;

// Items in sequence. The functions run on one library thread, and return 0 for success;
// `return pcoord_fail("...")` ends the epoch with that error.
typedef struct pcoord_source_t {
  size_t size;
  void *user;
  // Points *data at the next item, which must stay valid until the next call. Leaving *data NULL
  // ends the epoch.
  int (*next)(void *user, const void **data, size_t *len);
  // Optional; goes to the start of an epoch, the first included.
  int (*reset)(void *user, uint64_t epoch);
} pcoord_source_t;

// A data set of token files: llm.c's, Megatron's, NumPy's, or ones with no header.
typedef struct pcoord_tokens_t {
  size_t size;
  // A file, a glob of shards, or the prefix of a Megatron .bin and .idx.
  const char *path;
  // Its share of the samples; 0 in all of them: by size.
  double weight;
  // 1, 2 or 4; needed only for a file with no header.
  uint32_t token_size;
  // Must be 0.
  uint32_t reserved;
  // The end-of-text token. With delimiter_place, it marks documents in place of an index.
  uint32_t delimiter;
  // A PCOORD_DELIMITER_* value, or 0 if there is no delimiter.
  uint32_t delimiter_place;
} pcoord_tokens_t;

// One of several data sets that a worker makes samples of. Its indices follow those of the one
// before.
typedef struct pcoord_dataset_t {
  size_t size;
  uint64_t samples;
  // Its share of the samples; 0 in all of them: by size.
  double weight;
} pcoord_dataset_t;

// One part of every sample, such as its image or its label.
typedef struct pcoord_field_t {
  size_t size;
  // Required: its bytes in one sample; if it is ragged, the most.
  size_t sample_size;
  // PCOORD_FIELD_RAGGED, or 0.
  uint32_t flags;
  // Must be 0.
  uint32_t reserved;
} pcoord_field_t;

// Chooses each step's samples. The function runs on one library thread, ahead of the batches, and
// returns 0 for success; `return pcoord_fail("...")` ends the epoch with that error.
typedef struct pcoord_sampler_t {
  size_t size;
  void *user;
  // Writes a step's indices, for all ranks. *count is global_batch_size, the room that there is:
  // lower it for a shorter step, or set it to 0 to end the epoch. Every rank must choose alike,
  // from the epoch, the step and the seed, which follows from those two and the pool's.
  int (*choose)(void *user,
                uint64_t epoch,
                uint64_t step,
                uint64_t seed,
                uint64_t *indices,
                size_t *count);
} pcoord_sampler_t;

typedef struct pcoord_loader_options_t {
  size_t size;
  // The workers; required, except with tokens. Each task makes one sample. Its tag is the
  // sample's index; its input is the source's item, or the index as a uint64_t; its seed differs
  // for each sample of each epoch. Here depth counts batches (default: 4), max_queued counts items
  // read ahead of them, and max_output stays 0.
  const pcoord_pool_options_t *pool;
  // The samples are the indices below this, over all ranks; or ...
  uint64_t samples;
  // ... the items of this source. Each rank reads them all, and keeps one in world_size.
  const pcoord_source_t *source;
  // The bytes of one sample; required, except with tokens or fields. Samples lie back to back, so
  // a task's output is 64-byte aligned only if this is a multiple of 64.
  size_t sample_size;
  // Samples in one of this rank's batches. Default: 1, or its share of a global batch.
  uint32_t batch_size;
  uint32_t rank;
  // Default: 1.
  uint32_t world_size;
  // PCOORD_LOADER_* flags.
  uint32_t flags;
  // A PCOORD_BAD_* value.
  uint32_t on_bad;
  // Must be 0.
  uint32_t reserved;
  // Samples in one step, over all ranks; it need not divide by the world size. When it is set, a
  // step's samples and each one's seed follow from the seed, the epoch and the step alone, and
  // batch_size is the most in one batch. Every rank gets the same number of batches in a step;
  // one may be empty. No sample is repeated to fill an epoch's last step.
  uint64_t global_batch_size;
  // In place of samples or source: NULL-terminated data sets of token files. A sample is
  // sequence_length + 1 int32_t tokens, sample_size stays 0, and pool is optional and has no
  // worker.
  const pcoord_tokens_t *const *tokens;
  uint32_t sequence_length;
  // Must be 0.
  uint32_t reserved2;
  // In place of samples: NULL-terminated data sets, which are mixed by their weights.
  const pcoord_dataset_t *const *datasets;
  // In place of sample_size: NULL-terminated fields, at most 16. See pcoord_task_field.
  const pcoord_field_t *const *fields;
  // Optional; chooses the indices in place of the loader. It needs global_batch_size.
  const pcoord_sampler_t *sampler;
} pcoord_loader_options_t;

// A sample whose task failed, crashed or timed out.
typedef struct pcoord_bad_sample_t {
  // As in pcoord_result_t.
  pcoord_status_t status;
  const char *error;
  uint64_t index;
  // The place in the batch that was zeroed or refilled; SIZE_MAX if it was left out.
  size_t position;
} pcoord_bad_sample_t;

// One field of every sample in a batch.
typedef struct pcoord_batch_field_t {
  // len contiguous bytes in the arena, 64-byte aligned.
  void *data;
  size_t len;
  // The bytes that each sample's task asked for.
  const size_t *lens;
  // If the field is ragged, count + 1 byte offsets: where each sample starts, and where the last
  // ends. Otherwise NULL, and each sample is filled up with zeroes.
  const size_t *offsets;
} pcoord_batch_field_t;

// Everything in it is valid until it is released.
typedef struct pcoord_batch_t {
  // count * sample_size contiguous bytes in the arena, 64-byte aligned.
  void *data;
  size_t count;
  // 0 if the first field is ragged.
  size_t sample_size;
  // Each sample's index.
  const uint64_t *indices;
  // The bytes of output that each sample's task asked for. The rest of the sample is zero.
  const size_t *lens;
  uint64_t epoch;
  // Counts from 0 in each epoch. To resume after this batch, start at number + 1.
  uint64_t number;
  // Every bad sample met in making this batch, whatever became of it.
  const pcoord_bad_sample_t *const *bad;
  size_t bad_count;
  // Counts from 0 in each epoch. To resume after a step, seek to step + 1.
  uint64_t step;
  // In this step over all ranks, bad and skipped ones included.
  uint32_t step_samples;
  // 1 on this rank's last batch of the step.
  uint32_t last_in_step;
  // Each sample's data set: its place in options.tokens or options.datasets, and otherwise 0.
  const uint32_t *datasets;
  // At least one. data, sample_size and lens above are those of the first.
  const pcoord_batch_field_t *const *fields;
  size_t field_count;
  // With PCOORD_LOADER_DOCUMENTS or PCOORD_LOADER_PACK, and otherwise NULL: document_count + 1
  // offsets, from 0 to count * sequence_length, as FlashAttention's cu_seqlens. They count
  // inputs: each sample's tokens but its last. No document goes on in the next sample, and a
  // sample's padded inputs count as one.
  const int32_t *document_offsets;
  uint32_t document_count;
  // As FlashAttention's max_seqlen.
  uint32_t longest_document;
  // With PCOORD_LOADER_PACK, the zeroes that fill up the samples, in tokens. Sample i has
  // lens[i] / 4 tokens before them.
  size_t padding;
} pcoord_batch_t;

// As pcoord_pool_create. The workers last for the loader's life; no epoch has started yet.
// Token files are opened and checked here.
pcoord_status_t pcoord_loader_create(const pcoord_loader_options_t *options,
                                     int64_t timeout_ms,
                                     pcoord_loader_t **out);

// Begins an epoch at first_batch, with the samples and seeds that it would have had if begun at 0.
// What is left of the current epoch is dropped; held batches stay valid. Does not block. It counts
// batches, of the latest rank and world size: with global_batch_size, use pcoord_loader_seek.
pcoord_status_t pcoord_loader_start(pcoord_loader_t *loader,
                                    uint64_t epoch,
                                    uint64_t first_batch);

// As pcoord_loader_start, at a step and as this rank of this many. Workers are kept. Without
// global_batch_size, a step is one batch. At the step after the last, the epoch is over; a later one
// is PCOORD_ERR_INVALID if the epoch's length is known. After an error the loader is as it was.
pcoord_status_t pcoord_loader_seek(pcoord_loader_t *loader,
                                   uint64_t epoch,
                                   uint64_t step,
                                   uint32_t rank,
                                   uint32_t world_size);

// Takes the next batch, which the caller must release. Every rank gets the same number of them,
// whatever samples are bad. PCOORD_DONE at the epoch's end, and only then: the failure of a source, a
// sampler or a token file is PCOORD_ERR_FAILED, after the batches before it. PCOORD_ERR_LIMIT, not
// a hang, when the caller holds all depth batches. After PCOORD_ERR_TIMEOUT the same batch is still
// to come.
pcoord_status_t pcoord_loader_next(pcoord_loader_t *loader,
                                   int64_t timeout_ms,
                                   const pcoord_batch_t **out);

// Gives a batch's place to another. From any thread, even after the loader is destroyed.
void pcoord_batch_release(const pcoord_batch_t *batch);

// A descriptor for poll, readable while pcoord_loader_next has a batch or an error to give at once
// (inline: a sample to make). An epoch's end, or its source's failure, keeps it readable only until
// pcoord_loader_next has returned that. It is the loader's until destroy: do not read or close it.
pcoord_status_t pcoord_loader_fd(pcoord_loader_t *loader, int *fd);

// The batches in an epoch, the same on every rank. PCOORD_ERR_UNSUPPORTED with a source or a
// sampler.
pcoord_status_t pcoord_loader_batches(pcoord_loader_t *loader, uint64_t *count);

// The steps in an epoch. PCOORD_ERR_UNSUPPORTED with a source or a sampler.
pcoord_status_t pcoord_loader_steps(pcoord_loader_t *loader, uint64_t *count);

// The samples in one data set, whose indices follow those of the one before.
// PCOORD_ERR_UNSUPPORTED with a source.
pcoord_status_t pcoord_loader_samples(pcoord_loader_t *loader,
                                      uint32_t dataset,
                                      uint64_t *count);

// As pcoord_pool_arena: the one region that holds all batches.
pcoord_status_t pcoord_loader_arena(pcoord_loader_t *loader, void **base, size_t *len);

// A snapshot, which the caller must give to pcoord_pool_stats_release.
pcoord_status_t pcoord_loader_stats(pcoord_loader_t *loader,
                                    const pcoord_pool_stats_t **out);

// As pcoord_pool_shutdown. A source's function that outlasts the grace is PCOORD_ERR_TIMEOUT too.
pcoord_status_t pcoord_loader_shutdown(pcoord_loader_t *loader, int64_t grace_ms);

// Shuts down with a grace of 1 s, and waits for worker threads and the source however long they
// take.
void pcoord_loader_destroy(pcoord_loader_t *loader);

// ---- Process ----

// stdin is /dev/null, stdout is ours, and stderr is forwarded to ours with its end kept.
#define PCOORD_STDIO_DEFAULT 0

// Our own stream. For stderr, no end is kept.
#define PCOORD_STDIO_INHERIT 1

// Nothing to read, and output is discarded. The end of stderr is still kept.
#define PCOORD_STDIO_NULL 2

// The file at the stream's path. For output it is created or emptied.
#define PCOORD_STDIO_FILE 3

// As PCOORD_STDIO_FILE, but output is added to what the file holds.
#define PCOORD_STDIO_APPEND 4

// A pipe: see pcoord_process_take_pipe. For stderr, no end is kept.
#define PCOORD_STDIO_PIPE 5

// A child process and its descendants.
typedef struct pcoord_process_t pcoord_process_t;

// Give exactly one of argv and worker.
typedef struct pcoord_spawn_options_t {
  size_t size;
  // A program and its arguments, NULL-terminated, looked up on the child's PATH.
  const char *const *argv;
  // A registered worker, run once on input. What it returns is the exit code.
  const pcoord_worker_t *worker;
  const void *input;
  size_t input_len;
  // NULL-terminated: "K=V" sets and "K" unsets. The rest is inherited.
  const char *const *env;
  // Where the child starts. A relative program is looked for from there.
  const char *cwd;
  // For messages. Default: the name of the program or worker.
  const char *name;
  // The most bytes that the worker may output. Default: 64 MiB, of which only what is used
  // costs.
  size_t max_output;
  // One of PCOORD_STDIO_* for each stream.
  uint32_t stdin_mode;
  uint32_t stdout_mode;
  uint32_t stderr_mode;
  // Must be 0.
  uint32_t flags;
  // For PCOORD_STDIO_FILE and PCOORD_STDIO_APPEND, relative to our own directory. stdout and
  // stderr may name the same file.
  const char *stdin_path;
  const char *stdout_path;
  const char *stderr_path;
} pcoord_spawn_options_t;

// How a child ended. The three strings are "" when absent.
typedef struct pcoord_exit_t {
  // -1 if it did not exit by itself, or the code cannot be known.
  int32_t code;
  // 0 if none.
  int32_t signal;
  // What it gave pcoord_fail, cut to 64 KiB.
  const char *message;
  // A line for each frame, if a child that links pcoord crashed.
  const char *stack;
  // The last 8 KiB of its stderr.
  const char *stderr_tail;
  // What a worker that succeeded wrote to pcoord_task_output; otherwise NULL.
  const void *output;
  size_t output_len;
  // The kernel's out-of-memory killer probably sent the signal.
  bool out_of_memory;
} pcoord_exit_t;

// Starts a child without forking, and returns once it runs; pcoord_process_destroy frees *out.
// The child inherits no descriptor and no signal setting of ours. It leads a process group, which
// is killed if this process dies. A child that cannot start is an error here, not of join:
// PCOORD_ERR_NOT_FOUND for a missing program, cwd or file, and otherwise PCOORD_ERR_SYSTEM or
// PCOORD_ERR_LIMIT.
pcoord_status_t pcoord_process_spawn(const pcoord_spawn_options_t *options,
                                     pcoord_process_t **out);

// The child's pid, which is also its process group's id; -1 for NULL. It may be reused once the
// child has ended, so send signals with pcoord_process_signal.
int32_t pcoord_process_pid(const pcoord_process_t *process);

// Waits for the child to end, but not for its descendants. Returns PCOORD_OK for exit code 0,
// PCOORD_ERR_FAILED for another code, or PCOORD_ERR_CRASHED for a signal or an unknown status, and
// does so again on every call. In all three cases *how (optional, owned by the handle) is set.
// After PCOORD_ERR_TIMEOUT the child runs on.
pcoord_status_t pcoord_process_join(pcoord_process_t *process,
                                    int64_t timeout_ms,
                                    const pcoord_exit_t **how);

// Waits until one of the processes has ended, in whatever way, and sets *index to the one that
// ended first; join it to learn how. NULL entries are skipped, and with no others the result is
// PCOORD_DONE. Otherwise PCOORD_ERR_TIMEOUT.
pcoord_status_t pcoord_process_wait_any(pcoord_process_t *const *processes,
                                        size_t count,
                                        int64_t timeout_ms,
                                        size_t *index);

// Sets *fd to a descriptor for poll or epoll that becomes readable when the child has ended, and
// stays so. The handle owns it: do not read or close it. On failure *fd is -1.
pcoord_status_t pcoord_process_fd(pcoord_process_t *process, int *fd);

// Hands over our end of a PCOORD_STDIO_PIPE; stream is 0 for stdin, 1 for stdout or 2 for stderr.
// The caller closes *fd, which is blocking and close-on-exec. A child blocks while its output pipe
// is full. PCOORD_ERR_INVALID if the stream is no pipe or was taken; on failure *fd is -1.
pcoord_status_t pcoord_process_take_pipe(pcoord_process_t *process, int stream, int *fd);

// Sends a signal to the child alone. Once it has ended this does nothing, and returns PCOORD_OK.
pcoord_status_t pcoord_process_signal(pcoord_process_t *process, int signal);

// Sends SIGTERM to the child and its descendants, SIGKILL to those left after grace_ms, and waits
// until they are gone. A join, blocked now or called later, reports how the child ended.
// PCOORD_ERR_TIMEOUT if one is stuck in the kernel 10 s after SIGKILL.
pcoord_status_t pcoord_process_shutdown(pcoord_process_t *process, int64_t grace_ms);

// Shuts down with a grace of 1 s, and frees. In a fork of the process that spawned the child, it
// leaves the child alone.
void pcoord_process_destroy(pcoord_process_t *process);

// ---- Group: the ranks of a job, as children ----

// After a failure, restart every rank, with a fresh store.
#define PCOORD_RESTART_ALL 0

// Restart only the rank that failed, while the others carry on with the same store.
#define PCOORD_RESTART_FAILED 1

// The others go on with pcoord_job_rejoin, and the rank that failed is restarted as a newcomer.
#define PCOORD_RESTART_REJOIN 2

// Put "[RANK] " in front of each line that a rank writes.
#define PCOORD_GROUP_LABEL_OUTPUT 1

// Give each rank its own share of the CPUs.
#define PCOORD_GROUP_BIND_CPUS 2

// Also serve PyTorch's store, which has no authentication, at MASTER_ADDR:MASTER_PORT.
#define PCOORD_GROUP_TORCH_STORE 4

// It exited with 0.
#define PCOORD_RANK_SUCCEEDED 0

// Its failure was the first cause.
#define PCOORD_RANK_CAUSE 1

// It failed after it had lost a peer.
#define PCOORD_RANK_LOST_PEER 2

// It failed by itself, later than the cause.
#define PCOORD_RANK_FAILED_LATER 3

// The group stopped it.
#define PCOORD_RANK_STOPPED 4

// The ranks of a job, as children of this process, around a store that it hosts. Thread-safe.
typedef struct pcoord_group_t pcoord_group_t;

// Options for pcoord_group_start. `ranks` and one of `argv` and `worker` are required.
typedef struct pcoord_group_options_t {
  size_t size;
  // A program, NULL-terminated, looked up on PATH; or ...
  const char *const *argv;
  // ... a registered worker, run once on `input` in each rank.
  const pcoord_worker_t *worker;
  const void *input;
  size_t input_len;
  // NULL-terminated: "K=V" sets, "K" unsets; the rest is inherited.
  const char *const *env;
  const char *cwd;
  // From 1 to 4,096.
  uint32_t ranks;
  // PCOORD_GROUP_* bits.
  uint32_t flags;
  // One of PCOORD_RESTART_*.
  uint32_t restart;
  // For the whole group, under any policy.
  uint32_t max_restarts;
  // The first restart is immediate. The second waits this long, by default 100 ms, and each
  // later one twice as long, up to a minute.
  int64_t backoff_ms;
  // After a failure, the time from the others' SIGTERM to their SIGKILL. Default: 30 s.
  // What a rank leaves in its process group gets 1 s to finish, then SIGTERM and this grace.
  int64_t grace_ms;
  // A rank that has joined and makes no progress for this long has failed. Default: no limit.
  int64_t progress_timeout_ms;
  // Exit codes, from 1 to 255, that are never answered with a restart.
  const int32_t *no_retry_codes;
  size_t no_retry_count;
  // If set, each rank's output is also appended to rank-N.out and rank-N.err in this folder.
  const char *log_dir;
  // These three are for PCOORD_RESTART_REJOIN. The fewest ranks to go on with. Default: all.
  uint32_t min_ranks;
  // Ranks leave and enter in aligned blocks of so many. Default: 1.
  uint32_t rank_multiple;
  // How long a survivor may take to rejoin, and the group may have too few ranks. Default: 10 min.
  int64_t rejoin_timeout_ms;
} pcoord_group_options_t;

// How one rank's last process ended.
typedef struct pcoord_rank_exit_t {
  uint32_t rank;
  // One of PCOORD_RANK_*.
  uint32_t outcome;
  // 0 if it was not started.
  int32_t pid;
  // Restarts of this rank alone.
  uint32_t restarts;
  // Never NULL. Only the cause has a stack, the end of stderr and a message over 512 bytes.
  const pcoord_exit_t *how;
} pcoord_rank_exit_t;

// How a group ended.
typedef struct pcoord_group_report_t {
  // The first cause; NULL if no rank failed.
  const pcoord_rank_exit_t *cause;
  // `rank_count` pointers, in the rank order of the last generation.
  const pcoord_rank_exit_t *const *ranks;
  uint32_t rank_count;
  // Restarts that were used.
  uint32_t restarts;
  // What `pcoord run` would print; "" for a success.
  const char *text;
  // What `pcoord run --report` would write.
  const char *json;
} pcoord_group_report_t;

// Starts the ranks of a program or a worker, and returns once they all run. Each finds the others
// with pcoord_job_join. A library thread watches them from now on, joined or not: a rank that
// exits with 0 lets the others run on, and a failure stops or restarts them. They die with this
// process. Free `*out` with pcoord_group_destroy.
//
// PCOORD_ERR_NOT_FOUND for a missing program or cwd, PCOORD_ERR_LIMIT for too many ranks,
// PCOORD_ERR_SYSTEM.
pcoord_status_t pcoord_group_start(const pcoord_group_options_t *options,
                                   pcoord_group_t **out);

// Waits until no rank runs and none will be restarted. From then on every call gives the same:
// PCOORD_OK; PCOORD_ERR_FAILED if the first cause exited with an error or aborted the job;
// PCOORD_ERR_CRASHED if it was killed or hung; PCOORD_ERR_CANCELLED if pcoord_group_shutdown ended
// ranks. pcoord_last_error has the cause and its message. In all these cases `*report` (optional,
// owned by the handle) is set.
//
// PCOORD_ERR_TIMEOUT leaves the group running.
pcoord_status_t pcoord_group_join(pcoord_group_t *group,
                                  int64_t timeout_ms,
                                  const pcoord_group_report_t **report);

// Sends a signal to each running rank, not to its descendants. Does not block. A rank that dies of
// it has failed; to end the group, use pcoord_group_shutdown.
pcoord_status_t pcoord_group_signal(pcoord_group_t *group, int signal);

// SIGTERM to each rank, and SIGKILL to it and its descendants after `grace_ms`. Nothing is
// restarted. Blocks until all have ended; joining still works afterwards.
pcoord_status_t pcoord_group_shutdown(pcoord_group_t *group, int64_t grace_ms);

// Shuts down with a grace of 1 s, and frees the group and its report.
void pcoord_group_destroy(pcoord_group_t *group);

// ---- Bus: named events between ranks ----

// Every node hears every other.
#define PCOORD_BUS_MESH 0

// Node 0 and each other node hear each other.
#define PCOORD_BUS_STAR 1

// Nobody is linked.
#define PCOORD_BUS_ALONE 2

// Shared memory with a peer on this host, and TCP with the others.
#define PCOORD_BUS_AUTO 0

// Shared memory only.
#define PCOORD_BUS_LOCAL 1

// TCP, even with a peer on this host.
#define PCOORD_BUS_TCP 2

// A flag: the node also receives those of its own events that it subscribes to.
#define PCOORD_BUS_HEAR_SELF 1

// What a peer emitted or sent.
#define PCOORD_EVENT_MESSAGE 0

// Named "pcoord.joined". Comes before a peer's first message, also for the first peers.
#define PCOORD_EVENT_JOINED 1

// Named "pcoord.left". The peer shut its bus down, and all that it emitted came before this.
#define PCOORD_EVENT_LEFT 2

// Named "pcoord.lost". The link ended in any other way, so the peer's last events may be missing.
#define PCOORD_EVENT_LOST 3

// One node of a bus, which carries named events between processes.
typedef struct pcoord_bus_t pcoord_bus_t;

typedef struct pcoord_bus_options_t {
  size_t size;
  // Peers are this job's ranks. With NULL, see id, listen, attach and token.
  pcoord_job_t *job;
  // NULL-terminated name patterns, in which * is any run of characters. Default: none.
  const char *const *subscribe;
  // PCOORD_BUS_MESH, PCOORD_BUS_STAR or PCOORD_BUS_ALONE; the same for every node.
  uint32_t topology;
  // PCOORD_BUS_HEAR_SELF, or 0.
  uint32_t flags;
  // PCOORD_BUS_AUTO, or PCOORD_BUS_LOCAL or PCOORD_BUS_TCP to force one.
  uint32_t transport;
  // With no job: this node's id, which no other may have.
  uint32_t id;
  // With no job: HOST:PORT or shm://NAME. Port 0 or an empty NAME picks a free one.
  const char *listen;
  // With no job: the NULL-terminated addresses of the nodes to link to.
  const char *const *attach;
  // With no job: a secret that both ends of a link must prove.
  const char *token;
  // NULL-terminated strings that peers can read.
  const char *const *labels;
  // Only nodes with the same name are linked. Default: "".
  const char *name;
  // Bytes of data in one event, to or from this node. Default: 64 MiB; at most 1 GiB.
  size_t max_event;
  // Bytes queued in each direction of each link, rounded down to a power of two; 4 KiB to 1 GiB.
  // Default: 4 MiB, or less with more than 8 neighbours.
  size_t max_queued_bytes;
  // How long a broken TCP link has to come back before its peer is lost, or PCOORD_FOREVER.
  // Default: 60 s.
  int64_t link_timeout_ms;
} pcoord_bus_options_t;

typedef struct pcoord_event_t {
  // One of PCOORD_EVENT_*.
  uint32_t kind;
  // A rank, or a node's id.
  uint32_t sender;
  const char *name;
  // Aligned as by malloc, and followed by a zero byte that len does not count. Unless the event
  // is a message, this is a sentence that says what happened.
  const void *data;
  size_t len;
  // LEFT and LOST: our events that the peer is not known to have received.
  // JOINED: our events that it would have received since it was lost.
  uint64_t missed;
} pcoord_event_t;

// A neighbour that is linked now.
typedef struct pcoord_bus_peer_t {
  uint32_t id;
  // PCOORD_BUS_LOCAL or PCOORD_BUS_TCP.
  uint32_t transport;
  // NULL-terminated.
  const char *const *labels;
  // Bytes of our events that it is not known to have received.
  size_t queued_bytes;
} pcoord_bus_peer_t;

// A node's links and counters at one moment.
typedef struct pcoord_bus_stats_t {
  // In the order of their ids.
  const pcoord_bus_peer_t *const *peers;
  size_t peer_count;
  // How many times a peer that left or was lost may have missed one of our events.
  uint64_t missed;
  // Events that were discarded: messages with no handler, and very old joins and departures.
  uint64_t unhandled;
} pcoord_bus_stats_t;

// Returns once linked to every live neighbour, subscriptions exchanged: the first event is not
// lost. With a job, every rank calls this, and PCOORD_ERR_TIMEOUT lists those that did not; a
// restarted rank finds the others' buses still open. With no job, the neighbours are those in
// attach, and errors are as for pcoord_bus_attach. Shut the bus down before its job.
//
// A job's bus belongs to one generation. pcoord_job_rejoin shuts it down: its calls, blocked ones
// too, are then PCOORD_ERR_CLOSED, and peers that have yet to rejoin get what it emitted and then
// PCOORD_EVENT_LEFT. Destroy it, and open another on every rank.
pcoord_status_t pcoord_bus_open(const pcoord_bus_options_t *options,
                                int64_t timeout_ms,
                                pcoord_bus_t **out);

// To every live neighbour that subscribes, not to the sender. Copies the data. Waits for room and
// never drops: PCOORD_ERR_TIMEOUT names the neighbours that had none, and then the event went to
// nobody. PCOORD_ERR_LIMIT if len is over the max_event of this node or of a receiver. A name has
// 1 to 255 bytes, and does not begin with "pcoord.".
pcoord_status_t pcoord_bus_emit(pcoord_bus_t *bus,
                                const char *name,
                                const void *data,
                                size_t len,
                                int64_t timeout_ms);

// As pcoord_bus_emit, to one neighbour, whether it subscribes or not. Succeeds if that neighbour
// has gone; PCOORD_ERR_NOT_FOUND if it never was one.
pcoord_status_t pcoord_bus_send(pcoord_bus_t *bus,
                                uint32_t to,
                                const char *name,
                                const void *data,
                                size_t len,
                                int64_t timeout_ms);

// Takes the next event, which the caller owns until pcoord_event_release. Look at its kind: joins,
// departures and losses come whatever the node subscribes to. Runs no handler.
pcoord_status_t pcoord_bus_recv(pcoord_bus_t *bus,
                                int64_t timeout_ms,
                                const pcoord_event_t **out);

// Frees an event from pcoord_bus_recv, from any thread, even after the bus is destroyed.
void pcoord_event_release(const pcoord_event_t *event);

// A descriptor for poll or epoll that is readable while there is something to receive, and after a
// shutdown. Then call recv or poll with a timeout of 0: PCOORD_ERR_TIMEOUT means that only part of
// a large event has come. The bus owns it: do not read or close it. On failure *fd is -1.
pcoord_status_t pcoord_bus_fd(pcoord_bus_t *bus, int *fd);

// Leaves the bus, and discards what was not received. Delivers what was emitted, for at most
// linger_ms (250 ms if that is less): PCOORD_ERR_TIMEOUT names the peers that may lack some of it.
// After its rank has rejoined, this waits 250 ms at most, and succeeds.
pcoord_status_t pcoord_bus_shutdown(pcoord_bus_t *bus, int64_t linger_ms);

// Shuts down with a linger of 5 s, waits for a running handler, and frees. Not from a handler.
// In a forked child it does nothing, and other calls are PCOORD_ERR_INVALID.
void pcoord_bus_destroy(pcoord_bus_t *bus);

// Adds a name pattern. Once this returns it is in force at every neighbour, even one that is not
// receiving. PCOORD_ERR_TIMEOUT names those that have not confirmed; the pattern stays.
pcoord_status_t pcoord_bus_subscribe(pcoord_bus_t *bus,
                                     const char *pattern,
                                     int64_t timeout_ms);

// Removes a pattern that the options or pcoord_bus_subscribe gave; PCOORD_ERR_NOT_FOUND if neither
// did. Events that are on their way still arrive.
pcoord_status_t pcoord_bus_unsubscribe(pcoord_bus_t *bus, const char *pattern);

// Adds a handler for the events that match a pattern, and subscribes to it as pcoord_bus_subscribe
// does; after a failure the handler is off. *id (optional) is for pcoord_bus_off. Handlers run one
// at a time, in the order in which they were added, in pcoord_bus_poll or on the dispatch thread.
// The event lasts for the call and is not to be released. A handler may make any call on its bus
// but poll and destroy.
pcoord_status_t pcoord_bus_on(pcoord_bus_t *bus,
                              const char *pattern,
                              void (*handler)(const pcoord_event_t *event, void *user),
                              void *user,
                              int64_t timeout_ms,
                              uint64_t *id);

// As pcoord_bus_on, for a handler that is off after its first event.
pcoord_status_t pcoord_bus_once(pcoord_bus_t *bus,
                                const char *pattern,
                                void (*handler)(const pcoord_event_t *event, void *user),
                                void *user,
                                int64_t timeout_ms,
                                uint64_t *id);

// Removes a handler and its subscription; PCOORD_ERR_NOT_FOUND if it is off already. Either way
// this waits for a call of it that is running on another thread, so its user data may then be
// freed.
pcoord_status_t pcoord_bus_off(pcoord_bus_t *bus, uint64_t id);

// Waits for an event, and runs the handlers for it and for those that are ready behind it, up to
// 1,024, on this thread. *count (optional) is the number of events taken. PCOORD_ERR_TIMEOUT if
// none came. A message that no handler matches is discarded, and counted in the statistics.
pcoord_status_t pcoord_bus_poll(pcoord_bus_t *bus, int64_t timeout_ms, size_t *count);

// Starts a thread that polls until the bus is shut down; add the first handlers before this. From
// now on recv and poll are PCOORD_ERR_INVALID. A second call does nothing.
pcoord_status_t pcoord_bus_start_dispatch(pcoord_bus_t *bus);

// The address for other nodes to attach to, owned by the bus. "" if it does not listen, and NULL
// if `bus` is.
const char *pcoord_bus_address(const pcoord_bus_t *bus);

// Links a node that has no job to the one at address, in both directions, unless they are linked.
// Retries until the deadline, and is then PCOORD_ERR_UNREACHABLE, or PCOORD_ERR_TIMEOUT if the
// listener does not answer. PCOORD_ERR_REFUSED for a wrong token or name, or an id that is taken;
// PCOORD_ERR_INVALID if the two nodes' topologies or transports rule the link out.
pcoord_status_t pcoord_bus_attach(pcoord_bus_t *bus,
                                  const char *address,
                                  int64_t timeout_ms);

// Waits until at least count peers are linked at once, subscriptions exchanged. PCOORD_ERR_TIMEOUT
// lists those that are.
pcoord_status_t pcoord_bus_wait_for_peers(pcoord_bus_t *bus,
                                          uint32_t count,
                                          int64_t timeout_ms);

// A snapshot, which the caller must give to pcoord_bus_stats_release. Works after a shutdown too.
pcoord_status_t pcoord_bus_stats(pcoord_bus_t *bus, const pcoord_bus_stats_t **out);

// Frees statistics, from any thread, even after the bus is destroyed.
void pcoord_bus_stats_release(const pcoord_bus_stats_t *stats);

// ---- Channel: a trainer and a simulator in lock step ----

// One end of a link between a trainer and one simulator, which take turns to send.
//
// A channel takes one of send, recv, exchange, reserve and wait at a time; a second is
// PCOORD_ERR_INVALID. Its other functions may be called at any time, from any thread.
typedef struct pcoord_channel_t pcoord_channel_t;

typedef struct pcoord_channel_options_t {
  size_t size;
  // A secret that both sides must hold. It is proved, never sent. Default: none.
  const char *token;
  // The most bytes in a message, up to 16 GiB; the smaller of the two sides' holds. Default:
  // 64 MiB for a listener, and the listener's for a simulator. Memory is used only as needed.
  size_t max_message;
  // Added to the address's port; a name becomes NAME-ID. Port 0 and an empty name stay free.
  uint32_t worker_id;
  // Must be 0.
  uint32_t flags;
  // Default: 100.
  int64_t poll_interval_ms;
  // Runs on the waiting thread every poll_interval_ms while a call waits. Returning true ends
  // that call with PCOORD_ERR_CANCELLED, which leaves the channel as a timeout would.
  bool (*poll)(void *user);
  // Passed to poll.
  void *user;
} pcoord_channel_options_t;

// Opens the trainer's end. address is shm://NAME (this host and this user), HOST:PORT or, for
// ML-Agents, unity://HOST:PORT, where the host may be left out for loopback. An empty NAME or port
// 0 picks a free one. Does not wait for the simulator; accepts a replacement once it is gone.
// PCOORD_ERR_ADDRESS_IN_USE names the base port and the worker id. A name that does not resolve is
// awaited for up to 60 s.
pcoord_status_t pcoord_channel_listen(const char *address,
                                      const pcoord_channel_options_t *options,
                                      pcoord_channel_t **out);

// The address to give the simulator, with the worker id applied and any free name or port filled
// in. Owned by the channel; NULL if channel is.
const char *pcoord_channel_address(const pcoord_channel_t *channel);

// Opens the simulator's end. Retries until the deadline, then PCOORD_ERR_UNREACHABLE.
// PCOORD_ERR_REFUSED for a wrong token, version or user, or if the channel has a simulator.
pcoord_status_t pcoord_channel_connect(const char *address,
                                       const pcoord_channel_options_t *options,
                                       int64_t timeout_ms,
                                       pcoord_channel_t **out);

// From now on this child's death ends a wait at once: PCOORD_ERR_PEER_LOST, with its exit details
// as the error. The process handle may be destroyed first. The watch lasts until that error or a
// goodbye. It replaces an earlier one, whose process is forgotten if it has ended.
pcoord_status_t pcoord_channel_watch(pcoord_channel_t *channel,
                                     pcoord_process_t *simulator);

// The place to write this turn's message of up to len bytes, 64-byte aligned. Passing *data to
// send or exchange then sends it with no copy. Its contents are unspecified, and it is valid until
// the next reserve, send or exchange. Fails as send does.
pcoord_status_t pcoord_channel_reserve(pcoord_channel_t *channel, size_t len, void **data);

// The simulator sends first; then the two sides take turns, and a send out of turn is
// PCOORD_ERR_INVALID. A message over max_message is PCOORD_ERR_LIMIT, here and for the peer's
// recv, and it is still our turn. PCOORD_DONE or PCOORD_ERR_PEER_LOST if the peer is known to be
// gone. Waits only when a TCP peer leaves a large message unread: after PCOORD_ERR_TIMEOUT the
// message is kept and it is the peer's turn, so call recv, which sends the rest.
pcoord_status_t pcoord_channel_send(pcoord_channel_t *channel,
                                    const void *data,
                                    size_t len,
                                    int64_t timeout_ms);

// Waits for the peer's message. *data is valid until this side's next send has returned, or a
// replacement's message is received; except under unity:// it is 64-byte aligned.
//
// PCOORD_DONE after the peer's shutdown, and PCOORD_ERR_PEER_LOST if it ended without one. A
// trainer is told either once, and its next recv waits for a replacement. At the deadline:
// PCOORD_ERR_UNREACHABLE if no simulator connected, PCOORD_ERR_REFUSED if one was refused, and
// otherwise PCOORD_ERR_TIMEOUT, after which it is still the peer's turn.
pcoord_status_t pcoord_channel_recv(pcoord_channel_t *channel,
                                    int64_t timeout_ms,
                                    const void **data,
                                    size_t *len);

// Send, then recv, under one timeout. After PCOORD_ERR_TIMEOUT it is the peer's turn: call recv.
pcoord_status_t pcoord_channel_exchange(pcoord_channel_t *channel,
                                        const void *data,
                                        size_t len,
                                        int64_t timeout_ms,
                                        const void **reply,
                                        size_t *reply_len);

// Waits until at least `min_count` of the channels are ready, which means that recv would not
// wait: a message has come, or the peer has gone and the trainer has not been told.
//
// ready has room for count indexes. It receives those of every ready channel, in ascending order,
// also after PCOORD_ERR_TIMEOUT. PCOORD_ERR_INVALID, not a hang, if it is our turn to send on too
// many of them. PCOORD_ERR_CLOSED if any is shut down.
pcoord_status_t pcoord_channel_wait_many(pcoord_channel_t *const *channels,
                                         size_t count,
                                         size_t min_count,
                                         int64_t timeout_ms,
                                         size_t *ready,
                                         size_t *ready_count);

// Says goodbye, so that the peer gets PCOORD_DONE after any message already sent, and frees the
// address. Waits at most 1 s, and only for a peer that is not reading.
pcoord_status_t pcoord_channel_shutdown(pcoord_channel_t *channel);

// Shuts down and frees. Under unity:// it waits up to 1 s for the call that the goodbye answers.
// In a forked child it does nothing, and sends, waits and shutdown are PCOORD_ERR_INVALID.
void pcoord_channel_destroy(pcoord_channel_t *channel);

// ---- Unity: ML-Agents environments ----

// Passes -nographics -batchmode to the build.
#define PCOORD_UNITY_HEADLESS 1

// Lets the build's output through, which is otherwise discarded.
#define PCOORD_UNITY_SHOW_OUTPUT 2

// One Unity build, or the editor. It takes one call at a time, and a second is PCOORD_ERR_INVALID;
// only shutdown and pcoord_unity_channel may be called beside another. In a library built without
// the cargo feature unity, every call is PCOORD_ERR_UNSUPPORTED.
typedef struct pcoord_unity_t pcoord_unity_t;

typedef struct pcoord_unity_options_t {
  size_t size;
  // The path of a build, with or without ".x86_64". NULL starts nothing, and waits for the
  // editor or for a build that is started elsewhere.
  const char *build;
  // More arguments for the build, NULL-terminated.
  const char *const *args;
  // For the build; as in pcoord_spawn_options_t.
  const char *const *env;
  // The build logs to Player-WORKER_ID.log here, unless args has -logFile.
  const char *log_dir;
  // The base PORT or HOST:PORT to listen on; port 0 picks a free one. Default: loopback, and
  // 5005 for a build or 5004 for the editor.
  const char *address;
  // The trainer version to announce, since some old builds refuse a high one. Default: "1.1.0".
  const char *package_version;
  // Added to the port.
  uint32_t worker_id;
  // PCOORD_UNITY_*.
  uint32_t flags;
  int32_t seed;
  // Copies of the training area. Default: 1.
  uint32_t num_areas;
  // These four are as in pcoord_channel_options_t.
  size_t max_message;
  int64_t poll_interval_ms;
  bool (*poll)(void *user);
  void *user;
} pcoord_unity_options_t;

// One sensor of a behaviour, with what each agent saw through it.
typedef struct pcoord_unity_observation_t {
  const char *name;
  size_t dimension_count;
  // As Unity declares it. An image is channels, height, width from version 3 of Unity's
  // package, and height, width, channels before that.
  const size_t *shape;
  // For each dimension: 0 unspecified, 1 none, 2 translation-equivariant, 4 variable size.
  const int32_t *dimension_properties;
  // 0 default, 1 goal signal.
  int32_t kind;
  // The product of the shape.
  size_t len;
  // agent_count rows of len values, each row-major in the shape. PNGs are decoded to 0..1.
  const float *values;
} pcoord_unity_observation_t;

// Agents that share their shapes, and the report of those that asked for a decision or ended an
// episode in this step. Arrays have a row for each: first the acting_count agents that need an
// action, then those that are done. An agent that starts again at once has a row in both parts.
typedef struct pcoord_unity_behavior_t {
  const char *name;
  size_t observation_count;
  const pcoord_unity_observation_t *const *observations;
  // Continuous actions of one agent.
  size_t continuous_size;
  // Discrete actions of one agent, and the number of choices in each.
  size_t branch_count;
  const size_t *branch_sizes;
  // The sum of branch_sizes.
  size_t mask_size;
  size_t agent_count;
  size_t acting_count;
  const int32_t *agent_ids;
  const float *rewards;
  const bool *done;
  // Done because the episode was cut short, as by a step limit.
  const bool *interrupted;
  // Rows of mask_size, with the branches end to end. True forbids the choice.
  const bool *masks;
  // 0 for an agent in no group.
  const int32_t *group_ids;
  const float *group_rewards;
} pcoord_unity_behavior_t;

typedef struct pcoord_unity_side_message_t {
  // In lower case, with hyphens.
  const char *uuid;
  const void *data;
  size_t len;
} pcoord_unity_side_message_t;

// Owned by the environment; all of it is valid until the next reset or step is called.
typedef struct pcoord_unity_state_t {
  // These three are what Unity said of itself.
  const char *name;
  const char *communication_version;
  const char *package_version;
  // A behaviour is listed from its first agent's report on, and keeps its index.
  size_t behavior_count;
  const pcoord_unity_behavior_t *const *behaviors;
  // What Unity sent on side channels since the last state.
  size_t side_message_count;
  const pcoord_unity_side_message_t *const *side_messages;
} pcoord_unity_state_t;

// Listens, and starts the build if there is one. Does not wait, so several builds can load at
// once; the first reset does. PCOORD_ERR_NOT_FOUND if there is no such build, and
// PCOORD_ERR_ADDRESS_IN_USE if its port is taken.
pcoord_status_t pcoord_unity_start(const pcoord_unity_options_t *options,
                                   pcoord_unity_t **out);

// The channel beneath, for pcoord_channel_address and pcoord_channel_wait_many only. Owned by the
// environment, so destroying it does nothing; NULL if unity is.
pcoord_channel_t *pcoord_unity_channel(pcoord_unity_t *unity);

// Starts every episode afresh, and waits for the agents' reports. The first call also waits for
// Unity to connect; PCOORD_ERR_REFUSED if its communication version is not 1.x.
//
// The other results are those of pcoord_channel_recv; after a timeout, call again to go on
// waiting. Once Unity has gone, a build stays gone, while with no build a reset waits for the next
// Play. PCOORD_ERR_PROTOCOL names an agent whose report has a wrong shape, NaN or a bad PNG.
pcoord_status_t pcoord_unity_reset(pcoord_unity_t *unity,
                                   int64_t timeout_ms,
                                   const pcoord_unity_state_t **out);

// Gives the actions for a behaviour's acting agents, in their order: acting_count rows of
// continuous_size values, and acting_count rows of branch_count choices. Copies both. Actions that
// are not set are zero. PCOORD_ERR_INVALID for another length, NaN or a choice outside its branch;
// PCOORD_ERR_NOT_FOUND for an unknown behaviour.
pcoord_status_t pcoord_unity_set_actions(pcoord_unity_t *unity,
                                         const char *behavior,
                                         const float *continuous,
                                         size_t continuous_len,
                                         const int32_t *discrete,
                                         size_t discrete_len);

// Sends the actions and returns at once, so that several environments can simulate together.
// pcoord_unity_step then only waits. PCOORD_ERR_INVALID if a step is under way already.
pcoord_status_t pcoord_unity_begin_step(pcoord_unity_t *unity);

// Sends the actions, and waits until some agent reports. If a step or reset is under way, as after
// a timeout, it only waits. PCOORD_ERR_INVALID before a reset; otherwise as reset.
pcoord_status_t pcoord_unity_step(pcoord_unity_t *unity,
                                  int64_t timeout_ms,
                                  const pcoord_unity_state_t **out);

// Copies a message for the side channel with this UUID, to go with the next reset or step.
// PCOORD_ERR_LIMIT beyond 3 MiB for one step.
pcoord_status_t pcoord_unity_send_side_message(pcoord_unity_t *unity,
                                               const char *uuid,
                                               const void *data,
                                               size_t len);

// From the next reset or step, runs the simulation this many times faster than real time.
pcoord_status_t pcoord_unity_set_time_scale(pcoord_unity_t *unity, float scale);

// From the next reset or step, sets one of the Academy's EnvironmentParameters. key is ASCII.
pcoord_status_t pcoord_unity_set_parameter(pcoord_unity_t *unity,
                                           const char *key,
                                           float value);

// Says goodbye, which makes a build quit and the editor stop playing. A build that is still
// running after grace_ms, or that never answered a reset, is killed with its descendants.
pcoord_status_t pcoord_unity_shutdown(pcoord_unity_t *unity, int64_t grace_ms);

// Shuts down with a grace of 5 s, and frees. In a forked child it does nothing.
void pcoord_unity_destroy(pcoord_unity_t *unity);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // PCOORD_H
