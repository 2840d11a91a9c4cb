// Finds what should not be there: processes, files, and growth in the processes that live on.
#pragma once

#include "oracle.hpp"
#include "usage.hpp"

// Processes that must end and be reaped. Make it while they still run.
class Doomed {
 public:
  explicit Doomed(const std::vector<pid_t> &pids);
  void await_end(Oracle &oracle) const;

 private:
  std::vector<Identity> processes_;
};

// Waits until these are the only descendants of this process, which must be a subreaper.
void require_only_processes(Oracle &oracle, const std::vector<pid_t> &wanted);
pid_t await_child(Oracle &oracle, pid_t parent);
void kill_descendants();

// An empty folder that becomes the working, home and temporary one of every process.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  // Also looks in /dev/shm.
  void require_no_files(const std::vector<std::string> &but = {}) const;

 private:
  std::string folder_;
  std::vector<std::string> in_shm_before_;
};

// A process that lives through the whole soak.
class Veteran {
 public:
  // `kept_kib` tells how much memory it has been meant to keep so far.
  Veteran(
      const std::string &name, pid_t pid, const std::function<long()> &kept_kib = [] { return 0; })
      : name_(name), pid_(pid), kept_kib_(kept_kib) {}
  void measure_early();
  // A thread or a connection may be on its way out, so this gives it time.
  void require_flat(Oracle &oracle);

  static void print_heading();
  void print() const;

 private:
  std::string growth() const;

  std::string name_;
  pid_t pid_;
  std::function<long()> kept_kib_;
  long kept_early_kib_ = 0;
  Usage early_, late_;
};
