// One job under `pcoord run`, with the `pcoord serve` and the relays that its rank 0 uses.
#pragma once

#include <optional>

#include "command.hpp"
#include "ground_truth.hpp"
#include "oracle.hpp"
#include "relay.hpp"
#include "usage.hpp"

using Parts = std::vector<Part>;
extern const Parts kAllParts, kJobParts;

struct Settings {
  std::string name;
  bool restart_all = false;
  // More flags for the launcher.
  std::vector<std::string> flags = {};
  int64_t task_timeout_ms = 0, server_timeout_ms = 0;
  uint32_t max_restarts = 1000000000;
};

class Stage {
 public:
  // Starts the processes. A roll call shows when they are at work.
  Stage(Oracle &oracle, const Settings &settings);

  GroundTruth &truth() const { return *page_; }
  Relay &relay(Part part) { return *relays_[part]; }
  pid_t parent() const { return launcher_->pid(); }

  // How statements begin.
  std::string rank_says(uint32_t rank, const std::string &topic = "") const;
  std::string launcher_says(const std::string &start = "") const;

  void set_tempo(const Parts &parts, uint32_t rest_us);
  // Waits until every party to these parts has checked a result of work that began after now.
  void roll_call(const Parts &parts);

  // A rank and what it has started; everything under the launcher's parent process.
  std::vector<pid_t> family_of(uint32_t rank) const;
  std::vector<pid_t> job_processes() const;

  void replace_server();
  // Requires this exit code, or minus this signal.
  void await_launcher(int ending) { launcher_->await_end(ending); }
  // Ends the job in good order.
  void finish();

 private:
  std::string missing_answers(const Parts &parts, uint32_t roll) const;

  Oracle &oracle_;
  const std::string name_;
  SharedPage<GroundTruth> page_;
  std::unique_ptr<Relay> relays_[kParts];
  std::optional<Command> server_, launcher_;
};
