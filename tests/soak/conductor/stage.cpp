#include "stage.hpp"

#include <csignal>

#include "common.hpp"

const Parts kAllParts = {kRounds, kLocalBus,   kTcpBus,     kRelayedBus,
                         kPool,   kShmChannel, kTcpChannel, kServer};
const Parts kJobParts = {kRounds, kLocalBus, kTcpBus};

static bool has_a_say(Part part, uint32_t me, uint32_t other) {
  switch (part) {
    case kRounds:
    case kLocalBus:
    case kTcpBus:
      return me != other;
    case kRelayedBus:
      return me + other == 1;
    case kPool:
      return me == 0 && other < kWorkers;
    default:
      return me == 0 && other == 0;
  }
}

Stage::Stage(Oracle &oracle, const Settings &settings) : oracle_(oracle), name_(settings.name) {
  name_.copy(truth().name, sizeof truth().name - 1);
  truth().restart_all = settings.restart_all;
  truth().task_timeout_ms = settings.task_timeout_ms;
  truth().server_timeout_ms = settings.server_timeout_ms;
  set_tempo(kAllParts, Tempo::kIdle);
  for (Part part : {kRelayedBus, kTcpChannel, kServer}) {
    relays_[part] = std::make_unique<Relay>(truth().ports[part]);
    truth().relay_ports[part] = relays_[part]->port();
  }
  replace_server();

  std::vector<std::string> arguments = {
      "run", "--backoff=0", text("--nproc-per-node=%u", kRanks),
      text("--max-restarts=%u", settings.max_restarts),
      settings.restart_all ? "--restart=all" : "--restart=failed"};
  arguments.insert(arguments.end(), settings.flags.begin(), settings.flags.end());
  arguments.insert(arguments.end(), {"--", SOAK_RANK, page_.path(), oracle.path()});
  launcher_.emplace(oracle_, name_ + " launcher", arguments);
}

void Stage::replace_server() {
  if (server_) {
    server_->signal(SIGKILL);
    server_->await_end(-SIGKILL);
  }
  server_.emplace(oracle_, name_ + " server", std::vector<std::string>{"serve", "127.0.0.1:0"});
  truth().ports[kServer] = port_of(server_->await_output("\n"));
  truth().server = server_->pid();
}

std::string Stage::rank_says(uint32_t rank, const std::string &topic) const {
  return text("%s rank %u %s", name_.c_str(), rank, topic.empty() ? "" : (topic + ": ").c_str());
}

std::string Stage::launcher_says(const std::string &start) const {
  return name_ + " launcher: pcoord: " + start;
}

void Stage::set_tempo(const Parts &parts, uint32_t rest_us) {
  for (Part part : parts) truth().tempo[part].set(rest_us);
}

std::string Stage::missing_answers(const Parts &parts, uint32_t roll) const {
  std::string missing;
  for (Part part : parts) {
    const size_t before = missing.size();
    for (uint32_t me = 0; me < kRanks; me++) {
      for (uint32_t other = 0; other < kRanks; other++) {
        if (!has_a_say(part, me, other) || truth().answers[part][me][other] >= roll) continue;
        missing +=
            text("\n  a result of %s %s at %u from %u", name_.c_str(), kPartNames[part], me, other);
      }
    }
    truth().tempo[part].set(missing.size() == before ? Tempo::kIdle : Tempo::kBrisk);
  }
  return missing;
}

void Stage::roll_call(const Parts &parts) {
  const uint32_t roll = ++truth().roll;
  oracle_.await([&] { return missing_answers(parts, roll); });
}

std::vector<pid_t> Stage::family_of(uint32_t rank) const {
  std::vector<pid_t> family = {truth().ranks[rank]};
  if (rank != 0) return family;
  for (pid_t worker : truth().workers) family.push_back(worker);
  for (Part part : {kShmChannel, kTcpChannel}) family.push_back(truth().simulators[part]);
  return family;
}

std::vector<pid_t> Stage::job_processes() const {
  std::vector<pid_t> all = family_of(0);
  for (uint32_t rank = 1; rank < kRanks; rank++) all.push_back(truth().ranks[rank]);
  all.push_back(truth().supervisor);
  return all;
}

void Stage::finish() {
  truth().finish = true;
  set_tempo(kAllParts, Tempo::kBrisk);
  await_launcher(0);
  server_->signal(SIGTERM);
  server_->await_end(0);
}
