#include <csignal>
#include <cstring>

#include "faults.hpp"
#include "leftovers.hpp"

static constexpr int64_t kShortestTimeoutMs = 500, kLongestTimeoutMs = 8000;

Soak::Soak()
    : steady(oracle, {"steady", false}),
      together(oracle, {"together", true}),
      lasting(oracle, {"lasting", 1, {}, false}),
      changing(oracle, {"changing", 3}) {}

void Soak::catch_in_flight(Stage &stage, const Parts &parts) {
  stage.set_tempo(parts, Tempo::kFlatOut);
  usleep(random.below(1500));
}

void Soak::send(pid_t pid, int signal) {
  oracle.note(text("(sending signal %d to pid %d)", signal, pid));
  if (pid <= 0 || kill(pid, signal) != 0) throw Failure(text("pid %d is not there", pid));
}

void Soak::freeze(pid_t pid) {
  send(pid, SIGSTOP);
  oracle.await(text("pid %d to stop", pid), [&] { return identify(pid).state == 'T'; });
}

void Soak::pause(Stage &stage, const Parts &parts, pid_t pid) {
  catch_in_flight(stage, parts);
  freeze(pid);
  usleep(random.below(random.below(8) == 0 ? 30000 : 2000));
  send(pid, SIGCONT);
  stage.roll_call(parts);
}

void Soak::repeat_if_overloaded(const std::string &name,
                                const std::function<void(int64_t)> &attempt) {
  for (int64_t timeout_ms = kShortestTimeoutMs;; timeout_ms *= 4) {
    oracle.take_lag();
    try {
      attempt(timeout_ms);
      break;
    } catch (const WrongBlame &blame) {
      const bool is_overloaded = oracle.take_lag() > std::chrono::milliseconds(timeout_ms / 10);
      if (!is_overloaded || timeout_ms >= kLongestTimeoutMs ||
          !starts_with(blame.statement, name)) {
        throw;
      }
      printf("soak: the machine is overloaded, so a fault is repeated after: %s\n",
             blame.statement.c_str());
      trials_repeated++;
      oracle.ignore(name);
      require_no_strays();
      oracle.end_fault();
    }
  }
  require_no_strays();
}

void Soak::trial(const std::function<Settings(int64_t)> &settings,
                 const std::function<void(Stage &)> &fault) {
  auto attempt = [&](int64_t timeout_ms) {
    Stage stage(oracle, settings(timeout_ms));
    stage.roll_call(kAllParts);
    fault(stage);
    for (Part part : kAllParts) checked[part] += stage.truth().checked[part];
  };
  const Settings first = settings(kShortestTimeoutMs);
  if (!first.flags.empty() || first.task_timeout_ms || first.server_timeout_ms) {
    return repeat_if_overloaded(first.name, attempt);
  }
  attempt(kShortestTimeoutMs);
  require_no_strays();
}

void Soak::require_no_strays() {
  std::vector<pid_t> wanted;
  for (const Stage *stage : {&steady, &together}) {
    for (pid_t pid : stage->job_processes()) wanted.push_back(pid);
    wanted.insert(wanted.end(), {stage->parent(), stage->truth().server});
  }
  for (const Cluster *cluster : {&lasting, &changing}) {
    for (uint32_t host : cluster->hosts()) {
      for (pid_t pid : cluster->processes_of(host)) wanted.push_back(pid);
    }
  }
  require_only_processes(oracle, wanted);
}

Frozen::Frozen(Soak &soak, const std::vector<pid_t> &pids) : pids_(pids.rbegin(), pids.rend()) {
  for (pid_t pid : pids) soak.send(pid, SIGSTOP);
}

Frozen::~Frozen() {
  for (pid_t pid : pids_) kill(pid, SIGCONT);
}

int crash_signal(Soak &soak) { return soak.random.coin() ? SIGSEGV : SIGABRT; }

std::string killed_by(int signal) {
  const char *name = signal == SIGKILL ? "KILL" : signal == SIGSEGV ? "SEGV" : "ABRT";
  return text("was killed by SIG%s", name);
}
