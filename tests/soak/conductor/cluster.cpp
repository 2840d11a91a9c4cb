#include "cluster.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "leftovers.hpp"

static constexpr uint32_t kMostMembers = kHosts - 1;
// The lock, and two checkpoints.
static constexpr size_t kKeptFiles = 3;

Cluster::Cluster(Oracle &oracle, const ClusterSettings &settings)
    : oracle_(oracle), settings_(settings) {
  name().copy(truth().name, sizeof truth().name - 1);
  std::filesystem::remove_all(name());
  std::filesystem::create_directory(name());
  std::array<uint16_t, kSamples * kSequenceLength + 1> tokens;
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ofstream(name() + "/" + kTokenFile).write(reinterpret_cast<char *>(&tokens), sizeof tokens);
  found();
}

Cluster::~Cluster() {
  for (Host &host : hosts_) host.launcher.reset();
  std::error_code ignored;
  std::filesystem::remove_all(name(), ignored);
}

std::vector<pid_t> Cluster::processes_of(uint32_t host) const {
  std::vector<pid_t> all = {hosts_[host].launcher->pid(), supervisor(host)};
  if (!holds(members_, host)) return all;
  for (const Slot &slot : truth().slots[host]) all.insert(all.end(), {slot.pid, slot.worker});
  return all;
}

std::vector<uint32_t> Cluster::hosts() const {
  std::vector<uint32_t> all;
  for (uint32_t host = 0; host < kHosts; host++) {
    if (hosts_[host].launcher) all.push_back(host);
  }
  return all;
}

std::optional<uint32_t> Cluster::spare() const {
  for (uint32_t host : hosts()) {
    if (!holds(members_, host)) return host;
  }
  return std::nullopt;
}

std::string Cluster::node_title(uint32_t host) const {
  return text("node %u (host ", hosts_[host].node);
}

std::string Cluster::trainer_says(const std::string &topic) const {
  return name() + " trainer " + (topic.empty() ? "" : topic + ": ");
}

std::string Cluster::launcher_says(uint32_t host, const std::string &start) const {
  return text("%s launcher %u: pcoord: %s", name().c_str(), host, start.c_str());
}

std::string Cluster::trace_of(uint32_t host) const {
  return text("%s/trace-%u.json", name().c_str(), host);
}

void Cluster::launch(uint32_t host, bool is_founder) {
  std::string points = loopback(hosts_[0].meeting_point.number());
  for (uint32_t point = 1; point < settings_.meeting_points; point++) {
    points += "," + loopback(hosts_[point].meeting_point.number());
  }
  const bool has_one_point = settings_.meeting_points == 1;
  if (has_one_point && host == kRelayedHost) points = loopback(relay_.port());
  std::vector<std::string> arguments = {"run",
                                        "--restart=rejoin",
                                        "--backoff=0",
                                        "--max-restarts=1000000000",
                                        text("--nnodes=%u:%u", kMostMembers - 1, kMostMembers),
                                        text("--nproc-per-node=%u", kRanksPerHost),
                                        "--rdzv-id=" + name(),
                                        "--rdzv-endpoint=" + points,
                                        "--metrics=" + loopback(hosts_[host].metrics.number())};
  if (has_one_point && is_founder) arguments.push_back(text("--node-rank=%u", host));
  if (settings_.writes_traces) arguments.push_back("--trace=" + trace_of(host));
  arguments.insert(arguments.end(), settings_.flags.begin(), settings_.flags.end());
  arguments.insert(arguments.end(),
                   {"--", SOAK_TRAINER, page_.path(), oracle_.path(), std::to_string(host)});
  oracle_.expect({launcher_says(host, "metrics are at ")});
  hosts_[host].launcher.emplace(oracle_, text("%s launcher %u", name().c_str(), host), arguments);
  hosts_[host].supervisor = await_child(oracle_, launcher(host).pid());
  if (members_.size() < kMostMembers) members_.push_back(host);
}

void Cluster::found() {
  members_.clear();
  for (uint32_t host = 0; host < kMostMembers; host++) {
    oracle_.expect({launcher_says(host, "all 3 nodes have joined")});
    launch(host, true);
  }
  roll_call();
  add(kMostMembers);
}

void Cluster::add(uint32_t host) {
  oracle_.expect({launcher_says(host, "joining the running job")});
  launch(host, false);
  roll_call();
  await_status();
}

void Cluster::replace(uint32_t host) {
  if (const auto heir = spare()) members_.push_back(*heir);
  members_.erase(std::find(members_.begin(), members_.end(), host));
}

void Cluster::await_end(uint32_t host, int ending) {
  launcher(host).await_end(ending);
  hosts_[host].launcher.reset();
  if (ending != 0 || !settings_.writes_traces) return;
  std::string trace;
  std::getline(std::ifstream(trace_of(host)), trace, '\0');
  if (!contains(trace, "\"format_version\"")) throw Failure(trace_of(host) + " is not whole");
}

std::string Cluster::missing_answers(uint32_t roll) const {
  std::string missing;
  const uint64_t generation = truth().slots[members_[0]][0].generation;
  for (uint32_t host : members_) {
    for (const Slot &slot : truth().slots[host]) {
      if (slot.answer >= roll && slot.generation == generation &&
          slot.world_size == members_.size() * kRanksPerHost) {
        continue;
      }
      missing += text("\n  a step of %s with all ranks, on host %u", name().c_str(), host);
    }
  }
  return missing;
}

void Cluster::roll_call() {
  const uint32_t roll = ++truth().roll;
  truth().tempo.set(Tempo::kFlatOut);
  oracle_.await([&] { return missing_answers(roll); });
  truth().tempo.set(Tempo::kAsleep);
}

void Cluster::await_checkpoint() {
  const uint64_t begun = truth().latest_step;
  truth().tempo.set(Tempo::kFlatOut);
  oracle_.await("a checkpoint of " + name(), [&] { return truth().complete_step > begun; });
  truth().tempo.set(Tempo::kAsleep);
}

std::string Cluster::output_of(const std::vector<std::string> &arguments) {
  Command command(oracle_, name() + " " + arguments[0], arguments);
  const std::string output = command.await_output();
  command.await_end(0);
  return output;
}

// The numbers that follow `key` in JSON without white space: one, or those of a list.
static std::vector<uint32_t> numbers_after(const std::string &json, const std::string &key) {
  std::vector<uint32_t> numbers;
  size_t at = json.find(key);
  if (at == std::string::npos) return numbers;
  at += key.size();
  for (size_t len; isdigit(json[at]); at += len + (json[at + len] == ',')) {
    numbers.push_back(std::stoul(json.substr(at, 16), &len));
  }
  return numbers;
}

// Only a status tells the nodes' numbers, so this also learns those.
std::string Cluster::missing_from(const std::string &status) {
  const auto coordinator = numbers_after(status, "\"coordinator\":");
  std::vector<uint32_t> nodes;
  for (uint32_t host : members_) {
    for (const Slot &slot : truth().slots[host]) {
      const size_t start = status.find(text("{\"rank\":%u,\"node\":", slot.rank.load()));
      const std::string row = start == std::string::npos ? "" : status.substr(start);
      if (numbers_after(row, "\"pid\":") != std::vector<uint32_t>(1, slot.pid)) return "each rank";
      hosts_[host].node = numbers_after(row, "\"node\":")[0];
    }
    nodes.push_back(hosts_[host].node);
    if (holds(coordinator, nodes.back())) coordinator_ = host;
  }
  const auto spares = numbers_after(status, "\"spares\":[{\"node\":");
  if (spares.size() != hosts().size() - members_.size()) return "the spare";
  if (spare()) hosts_[*spare()].node = spares[0];
  const auto voters = numbers_after(status, "\"voters\":[");
  const bool are_all =
      std::is_permutation(voters.begin(), voters.end(), nodes.begin(), nodes.end());
  return are_all || (nodes.size() < 3 && voters == coordinator) ? "" : "the voters";
}

void Cluster::await_status() {
  const std::string asked = std::to_string(launcher(members_.back()).pid());
  oracle_.await([&] {
    std::string status = output_of({"status", "--json", asked});
    status.erase(std::remove_if(status.begin(), status.end(), isspace), status.end());
    const std::string missing = missing_from(status);
    return missing.empty() ? "" : "a status with " + missing + ", unlike " + status;
  });
}

void Cluster::check_stacks(uint32_t host) {
  const std::string stacks = output_of({"stacks", std::to_string(launcher(host).pid())});
  const bool may_be_denied = contains(stacks, "ptrace_scope") || contains(stacks, "not permitted");
  if (!contains(stacks, "last sections") || !(contains(stacks, "main") || may_be_denied)) {
    throw Failure("these are not the trainers' stacks:\n" + stacks);
  }
}

void Cluster::check_metrics(uint32_t host) {
  const std::string generation =
      text("\npcoord_generation %ju\n", uintmax_t{truth().slots[members_[0]][0].generation});
  oracle_.await("metrics with" + generation, [&] {
    return contains(hosts_[host].metrics.ask("GET /metrics HTTP/1.0\r\n\r\n"), generation);
  });
}

void Cluster::require_few_files() const {
  const std::string folder = name() + "/" + kCheckpointFolder + "/state";
  oracle_.await("old checkpoints to be deleted from " + folder,
                [&] { return names_in(folder).size() <= kKeptFiles; });
}

void Cluster::finish() {
  for (uint32_t host : hosts()) oracle_.allow({launcher_says(host, "the job has ended")});
  truth().finish = true;
  truth().tempo.set(Tempo::kFlatOut);
  for (uint32_t host : hosts()) await_end(host, 0);
  members_.clear();
  require_few_files();
  const std::string listing = output_of({"checkpoint", name() + "/" + kCheckpointFolder});
  if (!contains(listing, text(": step %ju,", uintmax_t{truth().flushed_step}))) {
    throw Failure("the last checkpoint is not among these:\n" + listing);
  }
}
