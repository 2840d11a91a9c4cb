// One job that changes size: a launcher for each host, all on loopback.
#pragma once

#include <optional>

#include "cluster_truth.hpp"
#include "command.hpp"
#include "relay.hpp"

struct ClusterSettings {
  std::string name;
  // With one, host 0 has the first coordinator, and host 1 reaches that through the relay.
  uint32_t meeting_points = 1;
  // More flags for the launchers.
  std::vector<std::string> flags = {};
  bool writes_traces = true;
};

class Cluster {
 public:
  static constexpr uint32_t kRelayedHost = 1;

  // Returns once the job is at work.
  Cluster(Oracle &oracle, const ClusterSettings &settings);
  ~Cluster();

  ClusterTruth &truth() const { return *page_; }
  const std::string &name() const { return settings_.name; }
  Relay &relay() { return relay_; }

  Command &launcher(uint32_t host) { return *hosts_[host].launcher; }
  pid_t supervisor(uint32_t host) const { return hosts_[host].supervisor; }
  // The launcher's two processes, and then any ranks and workers.
  std::vector<pid_t> processes_of(uint32_t host) const;
  // The hosts that have a launcher, and those of them that should have ranks.
  std::vector<uint32_t> hosts() const;
  const std::vector<uint32_t> &members() const { return members_; }
  std::optional<uint32_t> spare() const;
  // As of the last status.
  uint32_t coordinator() const { return coordinator_; }
  std::string node_title(uint32_t host) const;

  // How statements begin.
  std::string trainer_says(const std::string &topic = "") const;
  std::string launcher_says(uint32_t host, const std::string &start = "") const;

  // Starts the job on hosts that have no launcher.
  void found();
  // Starts a launcher, which becomes a member if there is room, and otherwise the spare.
  void add(uint32_t host);
  // The host's ranks are to go, and any spare's to come.
  void replace(uint32_t host);
  // Requires this ending of the launcher, and the end of all that it had started.
  void await_end(uint32_t host, int ending);

  // Waits until the members' ranks, and no others, have committed a step that began after now.
  void roll_call();
  // Waits until a save that began after now is complete.
  void await_checkpoint();
  // Waits until `pcoord status` agrees with the truth, and the job could lose any node.
  void await_status();
  void check_stacks(uint32_t host);
  void check_metrics(uint32_t host);
  // Waits until only the checkpoints to keep are on disk.
  void require_few_files() const;
  // Ends the job in good order.
  void finish();

 private:
  struct Host {
    std::optional<Command> launcher;
    pid_t supervisor = 0;
    uint32_t node = 0;
    ReservedPort meeting_point, metrics;
  };

  void launch(uint32_t host, bool is_founder);
  std::string missing_answers(uint32_t roll) const;
  std::string missing_from(const std::string &status);
  std::string output_of(const std::vector<std::string> &arguments);
  std::string trace_of(uint32_t host) const;

  Oracle &oracle_;
  const ClusterSettings settings_;
  SharedPage<ClusterTruth> page_;
  Host hosts_[kHosts];
  std::atomic<uint16_t> relay_target_{hosts_[0].meeting_point.number()};
  Relay relay_{relay_target_};
  std::vector<uint32_t> members_;
  uint32_t coordinator_ = 0;
};
