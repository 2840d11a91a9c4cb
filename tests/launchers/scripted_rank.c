// One rank of a job, which takes the steps on its command line in order:
//   join[=MS]     joins; with store=ADDRESS before it, on that store
//   try-join=MS   joins, and goes on if that fails
//   report        prints what this rank knows as a line of JSON
//   barrier       waits for all ranks
//   bus           links to every other rank by a bus
//   vote=STEP     votes for the step, and prints the verdict; veto votes against
//   stop          requests a stop
//   rejoin=STEP   rejoins, and prints what it is told; try-rejoin=STEP goes on if that fails,
//                 and rush-rejoin=STEP also does not wait
//   save=FOLDER   prints the step that it restores there, if any, and saves the next
//   leave         destroys the job
//   hold          prints "holding", and waits for a line or the end of its input
//   hold-for=FIFO waits until the FIFO has been opened for writing and closed
//   fail=MESSAGE  fails through pcoord_fail
//   die           prints its pid and kills itself
//   quit          ends with _exit(0)
//   mpi-init, mpi-sum, mpi-finalize   (built with WITH_MPI)
// "2:STEP" is taken by rank 2 alone, and "2.0:STEP" by rank 2 in attempt 0.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pcoord.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#ifdef WITH_MPI
#include <mpi.h>
#endif

enum { PATIENCE_MS = 60000 };

static pcoord_job_t *job;
static const char *outside_store;

static bool complain(pcoord_status_t status) {
  if (status) fprintf(stderr, "%s: %s\n", pcoord_status_name(status), pcoord_last_error());
  return status;
}

static void check(pcoord_status_t status) {
  if (complain(status)) exit(pcoord_fail(pcoord_last_error()));
}

static pcoord_status_t join(const char *timeout_ms) {
  pcoord_job_options_t options = PCOORD_OPTIONS(pcoord_job_options_t);
  options.store = outside_store;
  return pcoord_job_join(&options, *timeout_ms ? atoi(timeout_ms) : PATIENCE_MS, &job);
}

// If this process serves the store: its address, and what a client with no token is told there.
static void inspect_listener(char bound[INET6_ADDRSTRLEN], int *port, const char **stranger) {
  for (int fd = 3; fd < 256; fd++) {
    union {
      struct sockaddr any;
      struct sockaddr_in v4;
      struct sockaddr_in6 v6;
    } own;
    // Launchers leak their own listeners into their tasks.
    if (fcntl(fd, F_GETFD) != FD_CLOEXEC) continue;
    int listens = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ||
        !listens || getsockname(fd, &own.any, &(socklen_t){sizeof own}) ||
        own.any.sa_family == AF_UNIX)
      continue;
    bool is_v4 = own.any.sa_family == AF_INET;
    const void *ip = is_v4 ? (void *)&own.v4.sin_addr : (void *)&own.v6.sin6_addr;
    inet_ntop(own.any.sa_family, ip, bound, INET6_ADDRSTRLEN);
    *port = ntohs(is_v4 ? own.v4.sin_port : own.v6.sin6_port);

    bool is_wildcard = !strcmp(bound, "0.0.0.0") || !strcmp(bound, "::");
    char address[80];
    snprintf(address, sizeof address, is_v4 ? "%s:%d" : "[%s]:%d",
             is_wildcard ? (is_v4 ? "127.0.0.1" : "::1") : bound, *port);
    pcoord_store_t *store;
    *stranger = pcoord_status_name(pcoord_store_connect(address, NULL, PATIENCE_MS, &store));
    pcoord_store_destroy(store);
  }
}

static void report(void) {
  const pcoord_job_info_t *me = pcoord_job_info(job);
  pcoord_store_t *store = pcoord_job_store(job);
  const pcoord_buffers_t *keys;
  check(pcoord_store_list(store, "", PATIENCE_MS, &keys));
  size_t keys_found = keys->count;
  pcoord_buffers_release(keys);

  unsigned id = 0;
  if (me->rank == 0 && getrandom(&id, sizeof id, 0) != sizeof id) abort();
  check(pcoord_store_broadcast(store, "id", 0, &id, sizeof id, PATIENCE_MS));
  check(pcoord_store_set(store, "left for the next run", "x", 1, PATIENCE_MS));

  char host[256] = "", bound[INET6_ADDRSTRLEN] = "";
  const char *stranger = "", *gpus = getenv("CUDA_VISIBLE_DEVICES");
  int port = 0;
  gethostname(host, sizeof host - 1);
#ifdef WITH_MPI
  (void)inspect_listener;  // MPI has listeners too.
#else
  inspect_listener(bound, &port, &stranger);
#endif
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  printf(
      "{\"launcher\": \"%s\", \"rank\": %u, \"world_size\": %u, \"local\": [%u, %u], "
      "\"node\": [%u, %u], \"attempt\": %u, \"host\": \"%s\", \"id\": %u, \"keys_found\": %zu, "
      "\"bound\": \"%s\", \"port\": %d, \"stranger\": \"%s\", \"cpus\": %d, \"gpus\": \"%s\"}\n",
      me->launcher, me->rank, me->world_size, me->local_rank, me->local_size, me->node_rank,
      me->node_count, me->attempt, host, id, keys_found, bound, port, stranger, CPU_COUNT(&cpus),
      gpus ? gpus : "");
  fflush(stdout);
  check(pcoord_store_barrier(store, "reported", PATIENCE_MS));
}

static void link_by_bus(void) {
  pcoord_bus_options_t options = PCOORD_OPTIONS(pcoord_bus_options_t);
  options.job = job;
  pcoord_bus_t *bus;
  check(pcoord_bus_open(&options, PATIENCE_MS, &bus));
  check(pcoord_store_barrier(pcoord_job_store(job), "linked", PATIENCE_MS));
  pcoord_bus_destroy(bus);
}

static void vote(uint64_t step, bool ok) {
  uint32_t verdict;
  check(pcoord_job_agree(job, step, ok, PATIENCE_MS, &verdict));
  dprintf(STDOUT_FILENO, "rank %u: verdict %u\n", pcoord_job_info(job)->rank, verdict);
}

static pcoord_status_t rejoin(const char *step, int64_t timeout_ms) {
  uint64_t before = pcoord_job_info(job)->generation;
  pcoord_status_t status = pcoord_job_rejoin(job, (uint64_t)atoll(step), timeout_ms);
  const pcoord_job_info_t *me = pcoord_job_info(job);
  if (status)
    dprintf(STDOUT_FILENO, "rank %u: %s\n", me->rank, pcoord_status_name(status));
  else
    dprintf(STDOUT_FILENO, "rank %u: generation +%d at step %d from %d, %u stale\n",
            me->previous_rank, (int)(me->generation - before), (int)me->step, (int)me->donor,
            me->stale_ranks);
  return status;
}

static void await_line(FILE *input) {
  for (int c = 0; c != '\n' && c != EOF;) c = fgetc(input);
}

static bool take_mpi_step(const char *name) {
#ifdef WITH_MPI
  if (!strcmp(name, "mpi-init")) return MPI_Init(NULL, NULL) == MPI_SUCCESS;
  if (!strcmp(name, "mpi-finalize")) return MPI_Finalize() == MPI_SUCCESS;
  if (!strcmp(name, "mpi-sum")) {
    int rank, agrees, total;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    agrees = rank == (int)pcoord_job_info(job)->rank;
    MPI_Allreduce(&agrees, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    // MPICH 4.0 over TCP deadlocks if a rank starts MPI_Finalize while another is still in an
    // earlier call: the first says goodbye, and no longer answers the second's.
    check(pcoord_store_barrier(pcoord_job_store(job), "left MPI", PATIENCE_MS));
    return total == (int)pcoord_job_info(job)->world_size;
  }
#endif
  (void)name;
  return false;
}

// Each part is its rank's number.
static void restore_and_save(const char *directory) {
  pcoord_checkpoint_options_t options = PCOORD_OPTIONS(pcoord_checkpoint_options_t);
  const pcoord_checkpoint_info_t *found;
  const uint32_t rank = pcoord_job_info(job)->rank;
  pcoord_checkpoint_t *checkpoint;
  char parts[4] = "", *part;
  options.directory = directory;
  check(pcoord_checkpoint_open(job, &options, PATIENCE_MS, &checkpoint));
  pcoord_status_t status = pcoord_checkpoint_restore(checkpoint, PATIENCE_MS, &found);
  if (status != PCOORD_ERR_NOT_FOUND) {
    check(status);
    check(pcoord_checkpoint_read(checkpoint, 0, parts, 3, PATIENCE_MS));
    dprintf(STDOUT_FILENO, "rank %u: restored %s of step %d from %s\n", rank, parts,
            (int)found->step, found->source == PCOORD_CHECKPOINT_DISK ? "disk" : "memory");
  }
  uint64_t step = found ? found->step + 1 : 1;
  check(pcoord_checkpoint_begin(checkpoint, step, 1, PATIENCE_MS, (void **)&part));
  *part = (char)('0' + rank);
  check(pcoord_checkpoint_commit(checkpoint));
  pcoord_checkpoint_destroy(checkpoint);
}

static void take_step(const char *name, const char *value) {
  if (!strcmp(name, "store")) {
    outside_store = value;
  } else if (!strcmp(name, "join")) {
    check(join(value));
  } else if (!strcmp(name, "try-join")) {
    complain(join(value));
  } else if (!strcmp(name, "report")) {
    report();
  } else if (!strcmp(name, "barrier")) {
    check(pcoord_store_barrier(pcoord_job_store(job), "step", PATIENCE_MS));
  } else if (!strcmp(name, "bus")) {
    link_by_bus();
  } else if (!strcmp(name, "vote") || !strcmp(name, "veto")) {
    vote((uint64_t)atoll(value), !strcmp(name, "vote"));
  } else if (!strcmp(name, "stop")) {
    pcoord_job_request_stop(job);
  } else if (!strcmp(name, "rejoin")) {
    check(rejoin(value, PATIENCE_MS));
  } else if (!strcmp(name, "try-rejoin")) {
    complain(rejoin(value, PATIENCE_MS));
  } else if (!strcmp(name, "rush-rejoin")) {
    complain(rejoin(value, 0));
  } else if (!strcmp(name, "save")) {
    restore_and_save(value);
  } else if (!strcmp(name, "leave")) {
    pcoord_job_destroy(job);
    job = NULL;
  } else if (!strcmp(name, "hold")) {
    dprintf(STDOUT_FILENO, "holding\n");
    await_line(stdin);
  } else if (!strcmp(name, "hold-for")) {
    await_line(fopen(value, "r"));
  } else if (!strcmp(name, "fail")) {
    exit(pcoord_fail(value));
  } else if (!strcmp(name, "die")) {
    dprintf(STDOUT_FILENO, "dying as pid %d\n", getpid());
    raise(SIGKILL);
  } else if (!strcmp(name, "quit")) {
    _exit(0);
  } else if (!take_mpi_step(name)) {
    fprintf(stderr, "step %s failed\n", name);
    exit(2);
  }
}

// The step without its prefix, or NULL if it is for another rank or attempt.
static char *own_step(char *step) {
  if (*step < '0' || *step > '9') return step;
  const pcoord_job_info_t *me = pcoord_job_info(job);
  bool is_own = strtoul(step, &step, 10) == me->rank;
  if (*step == '.') is_own &= strtoul(step + 1, &step, 10) == me->attempt;
  return is_own ? step + 1 : NULL;
}

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    char *value = own_step(argv[i]);
    if (!value) continue;
    const char *name = strsep(&value, "=");
    take_step(name, value ? value : "");
  }
  pcoord_job_destroy(job);
  return 0;
}
