// Faults that one rank must live through: of its pool, its simulators, its server and its links.
#include <csignal>

#include "faults.hpp"
#include "leftovers.hpp"

namespace {

void end_worker(Soak &soak, int signal) {
  Stage &stage = soak.steady;
  const uint32_t index = soak.random.below(kWorkers);
  const pid_t pid = stage.truth().workers[index];
  const Doomed doomed({pid});
  const std::string worker = text("worker %u of", index);
  soak.oracle.expect({stage.rank_says(0, "pool"), worker, pid_in_text(pid), killed_by(signal)});
  soak.oracle.allow({stage.rank_says(0, "task") + "PCOORD_ERR_CRASHED", worker, pid_in_text(pid),
                     killed_by(signal)},
                    1);
  soak.catch_in_flight(stage, {kPool});
  soak.send(pid, signal);
  stage.set_tempo({kPool}, Tempo::kBrisk);
  soak.oracle.await_statements();
  stage.roll_call({kPool});
  doomed.await_end(soak.oracle);
}

void pause_worker(Soak &soak) {
  Stage &stage = soak.steady;
  const pid_t pid = stage.truth().workers[soak.random.below(kWorkers)];
  soak.catch_in_flight(stage, {kPool});
  soak.freeze(pid);
  const uint64_t enough = stage.truth().checked[kPool] + 20;
  soak.oracle.await("results from the worker that is not frozen",
                    [&] { return stage.truth().checked[kPool] >= enough; });
  soak.send(pid, SIGCONT);
  stage.roll_call({kPool});
}

void freeze_worker(Soak &soak) {
  const uint32_t index = soak.random.below(kWorkers);
  auto settings = [](int64_t ms) { return Settings{"trial", false, {}, ms}; };
  soak.trial(settings, [&](Stage &stage) {
    const pid_t pid = stage.truth().workers[index];
    soak.oracle.expect({stage.rank_says(0, "task") + "PCOORD_ERR_TIMEOUT", pid_in_text(pid)});
    soak.oracle.expect({stage.rank_says(0, "pool"), "ran for more than", pid_in_text(pid)});
    stage.set_tempo({kPool}, Tempo::kBrisk);
    stage.truth().freeze_in_task = pid;
    soak.oracle.await_statements();
    stage.roll_call({kPool});
    stage.finish();
  });
}

// The trainer's call gives `status` and holds `told`. The simulator's own end holds `ending`.
void lose_simulator(Soak &soak, Part part, const char *status, const std::string &told,
                    const std::string &ending, const std::function<void(pid_t)> &strike) {
  Stage &stage = soak.steady;
  const pid_t pid = stage.truth().simulators[part];
  const Doomed doomed({pid});
  soak.oracle.expect(
      {stage.rank_says(0, kPartNames[part]) + status, told.empty() ? pid_in_text(pid) : told});
  soak.oracle.expect({stage.rank_says(0, "simulator"), pid_in_text(pid), ending});
  soak.catch_in_flight(stage, {part});
  strike(pid);
  soak.oracle.await_statements();
  stage.truth().give_up_on = 0;
  stage.roll_call({part});
  doomed.await_end(soak.oracle);
}

Part any_channel(Soak &soak) { return soak.random.coin() ? kShmChannel : kTcpChannel; }

void end_simulator(Soak &soak, int signal) {
  lose_simulator(soak, any_channel(soak), "PCOORD_ERR_PEER_LOST", "", killed_by(signal),
                 [&](pid_t pid) { soak.send(pid, signal); });
}

void pause_simulator(Soak &soak) {
  const Part part = any_channel(soak);
  soak.pause(soak.steady, {part}, soak.steady.truth().simulators[part]);
}

void freeze_simulator(Soak &soak) {
  lose_simulator(soak, any_channel(soak), "PCOORD_ERR_TIMEOUT", ") is connected, but",
                 "was killed by", [&](pid_t pid) {
                   soak.freeze(pid);
                   soak.steady.truth().give_up_on = pid;
                 });
}

void cut(Soak &soak, Part part) {
  const uint32_t bytes = soak.random.below(soak.random.coin() ? 400 : 40000);
  soak.steady.relay(part).cut_after(bytes, soak.random.coin());
}

void cut_channel(Soak &soak) {
  lose_simulator(soak, kTcpChannel, "PCOORD_ERR_PEER_LOST", "",
                 "exited with code 1: PCOORD_ERR_PEER_LOST",
                 [&](pid_t) { cut(soak, kTcpChannel); });
}

// The nodes resume, so nobody has anything to say.
void cut_relayed_bus(Soak &soak) {
  soak.catch_in_flight(soak.steady, {kRelayedBus});
  cut(soak, kRelayedBus);
  soak.oracle.await("the cut", [&] { return !soak.steady.relay(kRelayedBus).is_cut_due(); });
  soak.steady.roll_call({kRelayedBus});
}

void expect_store_lost(Soak &soak, Stage &stage, const char *client, uint16_t port,
                       const std::string &why = "") {
  soak.oracle.expect({stage.rank_says(0, client) + "PCOORD_ERR_PEER_LOST",
                      "the store at " + loopback(port) + " was lost", why});
}

void cut_store_client(Soak &soak) {
  Stage &stage = soak.steady;
  expect_store_lost(soak, stage, "far client", stage.truth().relay_ports[kServer]);
  soak.oracle.expect({stage.rank_says(0, "near client") + "PCOORD_ERR_PEER_LOST", "rank 1 (",
                      pid_in_text(stage.truth().ranks[0]) + " was lost"});
  soak.catch_in_flight(stage, {kServer});
  cut(soak, kServer);
  soak.oracle.await_statements();
  stage.roll_call({kServer});
}

void lose_server(Soak &soak, Stage &stage, int signal, const std::string &why) {
  expect_store_lost(soak, stage, "far client", stage.truth().relay_ports[kServer], why);
  expect_store_lost(soak, stage, "near client", stage.truth().ports[kServer], why);
  soak.catch_in_flight(stage, {kServer});
  soak.send(stage.truth().server, signal);
  soak.oracle.await_statements();
  stage.replace_server();
  stage.roll_call({kServer});
}

void freeze_server(Soak &soak) {
  auto settings = [](int64_t ms) { return Settings{"trial", false, {}, 0, ms}; };
  soak.trial(settings, [&](Stage &stage) {
    lose_server(soak, stage, SIGSTOP, "frozen or cut off");
    stage.finish();
  });
}

}  // namespace

std::vector<FaultKind> part_faults() {
  return {
      {"worker-killed", 160, [](Soak &soak) { end_worker(soak, SIGKILL); }},
      {"worker-crashed", 20, [](Soak &soak) { end_worker(soak, crash_signal(soak)); }},
      {"worker-paused", 60, pause_worker},
      {"worker-frozen", 1, freeze_worker},
      {"simulator-killed", 120, [](Soak &soak) { end_simulator(soak, SIGKILL); }},
      {"simulator-crashed", 20, [](Soak &soak) { end_simulator(soak, crash_signal(soak)); }},
      {"simulator-paused", 40, pause_simulator},
      {"simulator-frozen", 30, freeze_simulator},
      {"channel-cut", 60, cut_channel},
      {"relayed-bus-cut", 100, cut_relayed_bus},
      {"store-client-cut", 100, cut_store_client},
      {"server-killed", 20, [](Soak &soak) { lose_server(soak, soak.together, SIGKILL, ""); }},
      {"server-paused", 30,
       [](Soak &soak) { soak.pause(soak.steady, {kServer}, soak.steady.truth().server); }},
      {"server-frozen", 1, freeze_server},
  };
}
