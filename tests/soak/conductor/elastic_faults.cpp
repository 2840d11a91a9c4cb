// Faults of a job that changes size: of its ranks, its nodes and its coordinator.
#include <csignal>

#include "faults.hpp"
#include "leftovers.hpp"

namespace {

struct Victim {
  Victim(const Cluster &cluster, uint32_t host, uint32_t local_rank)
      : host(host), slot(cluster.truth().slots[host][local_rank]), pid(slot.pid), rank(slot.rank) {}

  uint32_t host;
  Slot &slot;
  pid_t pid;
  uint32_t rank;
};

std::vector<Victim> ranks_of(const Cluster &cluster, const std::vector<uint32_t> &hosts) {
  std::vector<Victim> all;
  for (uint32_t host : hosts) {
    for (uint32_t local = 0; local < kRanksPerHost; local++) all.emplace_back(cluster, host, local);
  }
  return all;
}

// Hosts 0 and 1 of the lasting job, and their first ranks, are to live through everything.
bool is_spared(const Soak &soak, const Cluster &cluster, uint32_t host) {
  return &cluster == &soak.lasting && host <= Cluster::kRelayedHost;
}

uint32_t any_of(Soak &soak, const std::vector<uint32_t> &hosts) {
  return hosts[soak.random.below(hosts.size())];
}

Victim any_victim(Soak &soak, const Cluster &cluster) {
  const uint32_t host = any_of(soak, cluster.members());
  return {cluster, host, is_spared(soak, cluster, host) ? 1 : soak.random.below(kRanksPerHost)};
}

uint32_t any_follower(Soak &soak, const Cluster &cluster) {
  for (;;) {
    const uint32_t host = any_of(soak, cluster.members());
    if (host != cluster.coordinator() && !is_spared(soak, cluster, host)) return host;
  }
}

// As the launcher on `host` says it.
Pattern from_launcher(const Cluster &cluster, uint32_t host, Pattern pattern) {
  pattern[0] = cluster.launcher_says(host, pattern[0]);
  return pattern;
}

// From every launcher but the absent one.
void expect_from_launchers(Soak &soak, const Cluster &cluster, const Pattern &pattern,
                           uint32_t absent = kHosts) {
  for (uint32_t host : cluster.hosts()) {
    if (host != absent) soak.oracle.expect(from_launcher(cluster, host, pattern));
  }
}

void allow_from_launchers(Soak &soak, const Cluster &cluster, const Pattern &pattern) {
  for (uint32_t host : cluster.hosts()) soak.oracle.allow(from_launcher(cluster, host, pattern));
}

// Of a new generation.
void expect_cause(Soak &soak, const Cluster &cluster, Pattern cause, uint32_t absent = kHosts) {
  cause.insert(cause.begin(), "generation ");
  expect_from_launchers(soak, cluster, cause, absent);
}

// A subgroup outlives the loss of an outsider, and then hears of its own ranks that went to rejoin.
void allow_loss(Soak &soak, const Cluster &cluster, Pattern loss) {
  loss.insert(loss.begin(), cluster.trainer_says("loss"));
  soak.oracle.allow(loss);
  soak.oracle.allow({loss[0], "allreduce \"steps\": ", ") has left"});
}

void allow_loss_of(Soak &soak, const Cluster &cluster, const Victim &victim) {
  allow_loss(soak, cluster, {pid_in_text(victim.pid) + " was lost"});
}

void allow_death(Soak &soak, const Cluster &cluster, const Victim &victim,
                 const std::string &fate) {
  allow_loss_of(soak, cluster, victim);
  allow_from_launchers(soak, cluster, {"", pid_in_text(victim.pid) + " " + fate});
  allow_from_launchers(soak, cluster, {"where rank ", pid_in_text(victim.pid)});
}

void expect_death(Soak &soak, const Cluster &cluster, const Victim &victim,
                  const std::string &fate) {
  expect_cause(soak, cluster,
               {text(": rank %u (host ", victim.rank), pid_in_text(victim.pid) + " " + fate});
  allow_death(soak, cluster, victim, fate);
}

// Returns at a random moment of a step or a save.
void catch_in_flight(Soak &soak, Cluster &cluster) {
  cluster.truth().tempo.set(Tempo::kFlatOut);
  usleep(soak.random.below(5000));
}

// Strikes in flight, and sees these processes gone and the job at work again.
void strike(Soak &soak, Cluster &cluster, const std::vector<pid_t> &falling,
            const std::function<void()> &blow) {
  const Doomed doomed(falling);
  catch_in_flight(soak, cluster);
  blow();
  doomed.await_end(soak.oracle);
  soak.oracle.await_statements();
  cluster.roll_call();
}

void strike(Soak &soak, Cluster &cluster, const Victim &victim, const std::function<void()> &blow) {
  strike(soak, cluster, {victim.pid, victim.slot.worker}, blow);
}

void order(Soak &soak, const Victim &victim, Order what) {
  soak.oracle.note(text("(giving order %d to pid %d)", static_cast<int>(what), victim.pid));
  victim.slot.order = what;
}

void end_rank(Soak &soak, int signal) {
  const Victim victim = any_victim(soak, soak.lasting);
  expect_death(soak, soak.lasting, victim, killed_by(signal));
  if (signal != SIGKILL) {
    expect_from_launchers(soak, soak.lasting, {"where rank ", pid_in_text(victim.pid)});
  }
  strike(soak, soak.lasting, victim, [&] { soak.send(victim.pid, signal); });
}

// At once, with its part half written, or while the part is committed and copied.
void kill_in_save(Soak &soak) {
  Cluster &cluster = soak.lasting;
  const Victim victim = any_victim(soak, cluster);
  cluster.truth().delay_us = soak.random.coin() ? 0 : soak.random.below(500);
  expect_death(soak, cluster, victim, killed_by(SIGKILL));
  strike(soak, cluster, victim, [&] { order(soak, victim, Order::kDieInSave); });
}

// Every launcher has told of the present generation, and so of all before it.
void await_generation_lines(Soak &soak, const Cluster &cluster) {
  const uint64_t generation = cluster.truth().slots[cluster.members()[0]][0].generation;
  for (uint32_t host : cluster.hosts()) {
    soak.oracle.await_heard(
        cluster.launcher_says(host, text("generation %ju has", uintmax_t{generation})));
  }
}

void kill_in_rejoin(Soak &soak) {
  Cluster &cluster = soak.lasting;
  const Victim first = any_victim(soak, cluster), second = any_victim(soak, cluster);
  if (first.pid == second.pid) return kill_in_rejoin(soak);
  cluster.truth().delay_us = soak.random.below(3000);
  // Either death may be seen first.
  for (const Victim &victim : {first, second}) {
    allow_death(soak, cluster, victim, killed_by(SIGKILL));
    expect_from_launchers(soak, cluster, {"rank ", pid_in_text(victim.pid), "; starting another"});
  }
  soak.oracle.allow({cluster.trainer_says("loss"), "(which never joined) was lost"});
  strike(soak, cluster, {first.pid, first.slot.worker, second.pid, second.slot.worker}, [&] {
    order(soak, second, Order::kDieInRejoin);
    soak.send(first.pid, SIGKILL);
  });
  await_generation_lines(soak, cluster);
}

void vote_against(Soak &soak) {
  Cluster &cluster = soak.lasting;
  for (const Victim &rank : ranks_of(cluster, cluster.members())) {
    soak.oracle.expect({cluster.trainer_says("vote") + text("no commit [from %d]", rank.pid)});
  }
  strike(soak, cluster, {}, [&] { order(soak, any_victim(soak, cluster), Order::kVoteAgainst); });
}

void revoke_generation(Soak &soak) {
  Cluster &cluster = soak.lasting;
  const Victim victim = any_victim(soak, cluster);
  expect_cause(soak, cluster, {text(": rank %u asked for a rejoin", victim.rank)});
  soak.oracle.allow({cluster.trainer_says("loss"), text("rank %u ", victim.rank), "revoked"});
  strike(soak, cluster, {}, [&] { order(soak, victim, Order::kRevoke); });
}

// The sample is made again, so nobody has anything to say.
void kill_loader_worker(Soak &soak) {
  Cluster &cluster = soak.lasting;
  const Victim owner(cluster, any_of(soak, cluster.members()), soak.random.below(kRanksPerHost));
  const pid_t worker = owner.slot.worker;
  strike(soak, cluster, {worker}, [&] {
    soak.send(worker, SIGKILL);
    soak.oracle.await("a new worker", [&] { return owner.slot.worker != worker; });
  });
}

// The relay resets the link, and the launchers resume it.
void cut_node_link(Soak &soak) {
  Cluster &cluster = soak.lasting;
  strike(soak, cluster, {}, [&] {
    cluster.relay().cut_after(soak.random.below(3000), true);
    soak.oracle.await("the cut", [&] { return !cluster.relay().is_cut_due(); });
  });
}

void look_at_job(Soak &soak) {
  Cluster &cluster = soak.lasting;
  strike(soak, cluster, {}, [&] {
    cluster.await_status();
    cluster.check_metrics(any_of(soak, cluster.members()));
  });
}

// A rank dies while the stacks are taken.
void take_stacks(Soak &soak) {
  Cluster &cluster = soak.lasting;
  const Victim victim = any_victim(soak, cluster);
  expect_death(soak, cluster, victim, killed_by(SIGKILL));
  strike(soak, cluster, victim, [&] {
    cluster.truth().delay_us = soak.random.below(50000);
    order(soak, victim, Order::kDieInSave);
    cluster.check_stacks(any_of(soak, cluster.members()));
  });
}

// What may be said while a node's ranks go out with it.
void expect_node_loss(Soak &soak, const Cluster &cluster, uint32_t host) {
  const Pattern loss = {cluster.node_title(host), ") was lost: "};
  expect_cause(soak, cluster, {": " + loss[0], loss[1]}, host);
  allow_from_launchers(soak, cluster, loss);
  allow_loss(soak, cluster, loss);
  allow_from_launchers(soak, cluster, {"checkpoint ", "to the node at "});
  // Its own launcher and ranks see it from the other side.
  soak.oracle.allow({cluster.launcher_says(host)});
  for (const Victim &victim : ranks_of(cluster, {host})) {
    allow_loss_of(soak, cluster, victim);
    soak.oracle.allow({cluster.trainer_says(), text("[from %d]", victim.pid)});
  }
}

void expect_takeover(Soak &soak, const Cluster &cluster, uint32_t host) {
  if (host != cluster.coordinator()) return;
  expect_from_launchers(soak, cluster, {"node ", "has taken over as the coordinator"}, host);
}

// Neither of its processes can clean up after the other.
void kill_both_processes(Soak &soak, Cluster &cluster, uint32_t host) {
  soak.freeze(cluster.launcher(host).pid());
  soak.send(cluster.supervisor(host), SIGKILL);
  cluster.launcher(host).signal(SIGKILL);
  cluster.await_end(host, -SIGKILL);
}

// Its supervisor kills the ranks and ends the link.
void kill_first_process(Soak &, Cluster &cluster, uint32_t host) {
  cluster.launcher(host).signal(SIGKILL);
  cluster.await_end(host, -SIGKILL);
}

using NodeFault = void(Soak &, Cluster &, uint32_t host);

template <NodeFault kill>
void lose_node(Soak &soak, Cluster &cluster, uint32_t host) {
  expect_node_loss(soak, cluster, host);
  expect_takeover(soak, cluster, host);
  strike(soak, cluster, cluster.processes_of(host), [&] {
    cluster.replace(host);
    kill(soak, cluster, host);
  });
}

void drain_node(Soak &soak, Cluster &cluster, uint32_t host) {
  const std::string title = cluster.node_title(host);
  expect_cause(soak, cluster, {": " + title, ") is drained"}, host);
  expect_takeover(soak, cluster, host);
  allow_from_launchers(soak, cluster, {title, ") leaves at the next commit"});
  soak.oracle.allow({cluster.launcher_says(host, "node "), "has taken over as the coordinator"});
  soak.oracle.allow({cluster.launcher_says(host, "generation "), title, ") is drained"});
  for (const Victim &victim : ranks_of(cluster, {host})) {
    soak.oracle.expect({cluster.trainer_says("rejoin") + text("done [from %d]", victim.pid)});
  }
  strike(soak, cluster, cluster.processes_of(host), [&] {
    cluster.replace(host);
    cluster.launcher(host).signal(SIGTERM);
    cluster.truth().tempo.set(Tempo::kIdle);
    cluster.await_end(host, 0);
  });
}

// The spare takes the node's place, and a new launcher becomes the spare.
template <NodeFault fault>
void replace_follower(Soak &soak) {
  const uint32_t host = any_follower(soak, soak.lasting);
  fault(soak, soak.lasting, host);
  soak.lasting.add(host);
}

template <NodeFault fault>
void replace_coordinator(Soak &soak) {
  const uint32_t host = soak.changing.coordinator();
  fault(soak, soak.changing, host);
  soak.changing.add(host);
}

// The job loses its spare and then a node, runs on two nodes, and grows again.
void shrink_and_grow(Soak &soak) {
  Cluster &cluster = soak.random.coin() ? soak.lasting : soak.changing;
  const uint32_t spare = *cluster.spare(), host = any_follower(soak, cluster);
  allow_from_launchers(soak, cluster, {cluster.node_title(spare), ") was lost: "});
  soak.oracle.allow({cluster.launcher_says(spare, "the job was stopped by SIGKILL")}, 1);
  strike(soak, cluster, cluster.processes_of(spare),
         [&] { kill_first_process(soak, cluster, spare); });
  cluster.await_status();
  lose_node<kill_first_process>(soak, cluster, host);
  cluster.add(spare);
  cluster.add(host);
}

void expect_restore(Soak &soak, const Cluster &cluster, const std::string &source) {
  for (size_t rank = 0; rank < cluster.members().size() * kRanksPerHost; rank++) {
    soak.oracle.expect({cluster.trainer_says("restore") + source});
  }
}

void kill_all_ranks(Soak &soak) {
  Cluster &cluster = soak.changing;
  cluster.await_checkpoint();
  const std::vector<Victim> victims = ranks_of(cluster, cluster.members());
  std::vector<pid_t> falling;
  for (const Victim &victim : victims) {
    allow_death(soak, cluster, victim, killed_by(SIGKILL));
    falling.insert(falling.end(), {victim.pid, victim.slot.worker});
  }
  expect_restore(soak, cluster, "from memory");
  strike(soak, cluster, falling, [&] {
    // Or else a slow conductor would leave a donor for the first replacements.
    for (const Victim &victim : victims) soak.freeze(victim.pid);
    for (const Victim &victim : victims) soak.send(victim.pid, SIGKILL);
  });
  await_generation_lines(soak, cluster);
}

void kill_job(Soak &soak) {
  Cluster &cluster = soak.changing;
  cluster.await_checkpoint();
  catch_in_flight(soak, cluster);
  const uint64_t least = cluster.truth().complete_step;
  order(soak, any_victim(soak, cluster), Order::kFlush);
  soak.oracle.await("a flush", [&] { return cluster.truth().flushed_step >= least; });
  std::vector<pid_t> falling;
  for (uint32_t host : cluster.hosts()) {
    for (pid_t pid : cluster.processes_of(host)) falling.push_back(pid);
  }
  const Doomed doomed(falling);
  soak.oracle.allow({cluster.trainer_says()});
  catch_in_flight(soak, cluster);
  for (uint32_t host : cluster.hosts()) soak.freeze(cluster.supervisor(host));
  for (uint32_t host : cluster.hosts()) kill_both_processes(soak, cluster, host);
  doomed.await_end(soak.oracle);
  soak.oracle.end_fault();

  // What was only in memory is gone.
  cluster.truth().complete_step = 0;
  expect_restore(soak, cluster, "from disk");
  cluster.found();
}

// Runs `fault` on a job of its own, in which this flag has a short timeout.
void trial(Soak &soak, const char *flag, const std::function<void(Cluster &)> &fault) {
  soak.repeat_if_overloaded("trial", [&](int64_t ms) {
    Cluster cluster(soak.oracle, {"trial", 1, {text("%s=%jdms", flag, intmax_t{ms})}});
    fault(cluster);
    cluster.finish();
  });
}

void freeze_rank(Soak &soak) {
  trial(soak, "--heartbeat-timeout", [&](Cluster &cluster) {
    const Victim victim = any_victim(soak, cluster);
    expect_death(soak, cluster, victim, "stopped responding");
    // The launcher wakes it to get its stack.
    soak.oracle.allow({cluster.trainer_says(), text("[from %d]", victim.pid)});
    strike(soak, cluster, victim, [&] { soak.send(victim.pid, SIGSTOP); });
  });
}

void hang_in_section(Soak &soak) {
  trial(soak, "--section-timeout=compute", [&](Cluster &cluster) {
    const Victim victim = any_victim(soak, cluster);
    expect_death(soak, cluster, victim, "passed the timeout");
    strike(soak, cluster, victim, [&] { order(soak, victim, Order::kHang); });
  });
}

// Its launcher kills its ranks once it finds out, and comes back as the spare.
void leave_out(Soak &soak, Cluster &cluster, uint32_t host, const std::function<void()> &blow) {
  expect_node_loss(soak, cluster, host);
  expect_takeover(soak, cluster, host);
  std::vector<pid_t> falling = cluster.processes_of(host);
  falling.erase(falling.begin(), falling.begin() + 2);
  strike(soak, cluster, falling, [&] {
    cluster.replace(host);
    blow();
  });
  soak.oracle.await_heard(cluster.launcher_says(host, "joining the running job"));
  cluster.await_status();
}

void freeze_node(Soak &soak, bool is_coordinator) {
  trial(soak, "--node-timeout", [&](Cluster &cluster) {
    const uint32_t host = is_coordinator ? cluster.coordinator() : any_follower(soak, cluster);
    // A launcher that wakes may kill its ranks at once, so it is frozen first and wakes last.
    const std::vector<pid_t> processes = cluster.processes_of(host);
    leave_out(soak, cluster, host, [&] {
      const Frozen frozen(soak, processes);
      soak.oracle.await_statements();
      cluster.roll_call();
    });
  });
}

void cut_node_off(Soak &soak) {
  trial(soak, "--node-timeout", [&](Cluster &cluster) {
    leave_out(soak, cluster, Cluster::kRelayedHost, [&] {
      cluster.relay().set_silent(true);
      soak.oracle.await_statements();
      cluster.roll_call();
      cluster.relay().set_silent(false);
    });
  });
}

}  // namespace

std::vector<FaultKind> elastic_faults() {
  return {
      {"elastic-rank-killed", 50, [](Soak &soak) { end_rank(soak, SIGKILL); }},
      {"elastic-rank-crashed", 5, [](Soak &soak) { end_rank(soak, crash_signal(soak)); }},
      {"elastic-rank-killed-in-save", 40, kill_in_save},
      {"elastic-rank-killed-in-rejoin", 40, kill_in_rejoin},
      {"elastic-rank-frozen", 0.3, freeze_rank},
      {"elastic-rank-hung-in-section", 0.3, hang_in_section},
      {"elastic-vote-against", 40, vote_against},
      {"elastic-revoke", 120, revoke_generation},
      {"elastic-loader-worker-killed", 30, kill_loader_worker},
      {"elastic-status-and-metrics", 15, look_at_job},
      {"elastic-stacks", 3, take_stacks},
      {"elastic-node-link-cut", 30, cut_node_link},
      {"elastic-launcher-killed", 25, replace_follower<lose_node<kill_first_process>>},
      {"elastic-node-killed", 1, replace_follower<lose_node<kill_both_processes>>},
      {"elastic-node-drained", 3, replace_follower<drain_node>},
      {"elastic-node-frozen", 0.3, [](Soak &soak) { freeze_node(soak, false); }},
      {"elastic-node-cut-off", 0.3, cut_node_off},
      {"elastic-shrink-and-grow", 8, shrink_and_grow},
      {"elastic-coordinator-killed", 25, replace_coordinator<lose_node<kill_both_processes>>},
      {"elastic-coordinator-drained", 3, replace_coordinator<drain_node>},
      {"elastic-coordinator-frozen", 0.3, [](Soak &soak) { freeze_node(soak, true); }},
      {"elastic-all-ranks-killed", 15, kill_all_ranks},
      {"elastic-job-killed", 0.3, kill_job},
  };
}
