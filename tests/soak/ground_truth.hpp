// The page that the conductor shares with every process of one job. It does not pass through
// pcoord, so it holds the truth against which pcoord's answers are checked.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>
#include <string>

constexpr uint32_t kRanks = 3;
constexpr uint32_t kWorkers = 2;

// Every rank runs the first three. Rank 0 runs them all.
enum Part {
  kRounds,
  kLocalBus,
  kTcpBus,
  kRelayedBus,
  kPool,
  kShmChannel,
  kTcpChannel,
  kServer,
  kParts
};
constexpr const char *kPartNames[kParts] = {"rounds", "local-bus",   "tcp-bus",     "relayed-bus",
                                            "pool",   "shm-channel", "tcp-channel", "server"};

// How long a part rests between steps.
class Tempo {
 public:
  static constexpr uint32_t kFlatOut = 0, kBrisk = 1000, kIdle = 25000, kAsleep = 900000;

  void set(uint32_t rest_us) {
    if (rest_us_.exchange(rest_us) > rest_us) syscall(SYS_futex, &rest_us_, FUTEX_WAKE, INT_MAX);
  }
  void rest() {
    uint32_t rest_us = rest_us_;
    timespec length{0, rest_us * 1000L};
    if (rest_us != kFlatOut) syscall(SYS_futex, &rest_us_, FUTEX_WAIT, rest_us, &length);
  }

 private:
  std::atomic<uint32_t> rest_us_;
};

struct GroundTruth {
  // Fixed before the job starts. A timeout of 0 is the default.
  char name[16];
  bool restart_all;
  int64_t task_timeout_ms, server_timeout_ms;
  uint16_t relay_ports[kParts];

  Tempo tempo[kParts];
  std::atomic<bool> finish;
  // The worker with this pid stops itself in the middle of its next task.
  std::atomic<pid_t> freeze_in_task;
  // The trainer gives up on the simulator with this pid at its next timeout.
  std::atomic<pid_t> give_up_on;
  // How often a rank has cut its own connections.
  std::atomic<uint32_t> cuts;

  // A roll call. Work carries the number that was current when it began, and whoever has checked
  // its result writes that number under [part][own number][the other party's].
  std::atomic<uint32_t> roll;
  std::atomic<uint32_t> answers[kParts][kRanks][kRanks];
  std::atomic<uint64_t> checked[kParts];

  std::atomic<pid_t> supervisor, ranks[kRanks], workers[kWorkers], simulators[kParts], server;
  // Where the listener behind each relay is.
  std::atomic<uint16_t> ports[kParts];

  struct Task {
    std::atomic<uint64_t> tag;
    std::atomic<pid_t> begun_by;
  };
  std::atomic<uint64_t> last_tag;
  Task tasks[1024];

  Task &task(uint64_t tag) { return tasks[tag % std::size(tasks)]; }
};

// A rank that gets this signal cuts its own sockets of the part that is the signal's value.
#define SOAK_CUT_SIGNAL SIGRTMIN

// Begins the statement of a process that has seen a wrong result.
constexpr const char *kDefect = "DEFECT";

inline std::string loopback(uint16_t port) { return "127.0.0.1:" + std::to_string(port); }

inline uint16_t port_of(const std::string &address) {
  return static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
}
