// The kinds of fault. Each injects one, tells the oracle who must be blamed, and waits until the
// parts that it hit work again.
#pragma once

#include "cluster.hpp"
#include "common.hpp"
#include "stage.hpp"

struct Soak {
  // Starts the jobs that live through the whole run.
  Soak();

  Oracle oracle;
  // Restarts ranks singly. Its launcher, server and rank 0 never die.
  Stage steady;
  // Restarts all ranks together. Its launcher never dies.
  Stage together;
  // Changes size. Its coordinator, one other launcher and a rank of each never die.
  Cluster lasting;
  // Changes size, and loses any of its processes, or all.
  Cluster changing;
  // Seeded afresh for each fault.
  Random random{0};
  // Of the jobs that have ended.
  uint64_t checked[kParts] = {};
  uint64_t trials_repeated = 0;

  // Sets these parts running flat out, and returns at a random moment of that.
  void catch_in_flight(Stage &stage, const Parts &parts);
  void send(pid_t pid, int signal);
  // Returns once the process has stopped.
  void freeze(pid_t pid);
  // Freezes the process for a moment. Nobody may be blamed for that.
  void pause(Stage &stage, const Parts &parts, pid_t pid);
  // Runs `attempt` with a short timeout in milliseconds for the job of that name. An overloaded
  // machine can make an innocent process miss that; then a longer one is tried.
  void repeat_if_overloaded(const std::string &name, const std::function<void(int64_t)> &attempt);
  // Runs `fault` on a job of its own, which is made with such a timeout.
  void trial(const std::function<Settings(int64_t)> &settings,
             const std::function<void(Stage &)> &fault);
  void require_no_strays();
};

// Stops processes, and wakes them in the reverse order when it goes.
class Frozen {
 public:
  Frozen(Soak &soak, const std::vector<pid_t> &pids);
  ~Frozen();

 private:
  std::vector<pid_t> pids_;
};

struct FaultKind {
  const char *name;
  // Slow kinds are rare.
  double weight;
  void (*inject)(Soak &);
};

// Faults of workers, simulators, servers and relayed connections; of ranks and launchers; and of
// jobs that change size.
std::vector<FaultKind> part_faults();
std::vector<FaultKind> job_faults();
std::vector<FaultKind> elastic_faults();

int crash_signal(Soak &soak);
std::string killed_by(int signal);
inline std::string pid_in_text(pid_t pid) { return text("pid %d)", pid); }
