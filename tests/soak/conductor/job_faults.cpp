// Faults of ranks, under both restart policies, and of the launcher.
#include <csignal>

#include "faults.hpp"
#include "leftovers.hpp"

namespace {

constexpr Part kJobBuses[] = {kLocalBus, kTcpBus};

struct Victim {
  Victim(const Stage &stage, uint32_t rank) : rank(rank), pid(stage.truth().ranks[rank]) {}
  // How the store and the launcher name it.
  Pattern named(const std::string &start, const std::string &fate) const {
    return {start, text("rank %u (host ", rank), pid_in_text(pid) + " " + fate};
  }

  uint32_t rank;
  pid_t pid;
};

// Rank 0 of the steady job is to live through everything.
Victim any_victim(Soak &soak, const Stage &stage, bool may_be_first = true) {
  const uint32_t first = may_be_first && &stage != &soak.steady ? 0 : 1;
  return {stage, first + soak.random.below(kRanks - first)};
}

Pattern bus_loss(const Stage &stage, Part bus, uint32_t witness, uint32_t lost) {
  return {stage.rank_says(witness, kPartNames[bus]) +
          text("%u hears of %u: rank %u was lost", witness, lost, lost)};
}

Pattern callback(const Stage &stage, const Victim &victim) {
  return victim.named(stage.rank_says(0, "callback") + text("%u: ", victim.rank), "was lost");
}

// A collective fails only for a rank that is in it while the victim is away.
void allow_failed_rounds(Soak &soak, const Stage &stage, const Victim &victim) {
  for (uint32_t rank = 0; rank < kRanks; rank++) {
    soak.oracle.allow(victim.named(stage.rank_says(rank, "rounds"), "was lost"));
  }
}

// The ranks fall one after another, and each tells of whichever it saw go.
void allow_collapse(Soak &soak, const Stage &stage) {
  for (uint32_t rank = 0; rank < kRanks; rank++) {
    for (const char *topic : {"rounds", "callback", "local-bus", "tcp-bus"}) {
      soak.oracle.allow({stage.rank_says(rank, topic), " was lost"});
    }
  }
  soak.oracle.allow({stage.launcher_says(), "waiting for rank"});
}

void expect_verdict(Soak &soak, const Stage &stage, const Victim &victim, const std::string &fate) {
  soak.oracle.expect(victim.named(stage.launcher_says(text("rank %u ", victim.rank)), fate));
}

Pattern stack_of(const Stage &stage, const Victim &victim) {
  return {stage.launcher_says(text("where rank %u (pid %d) was", victim.rank, victim.pid))};
}

void expect_death(Soak &soak, const Stage &stage, const Victim &victim, const std::string &fate) {
  expect_verdict(soak, stage, victim, fate);
  if (stage.truth().restart_all) return allow_collapse(soak, stage);
  allow_failed_rounds(soak, stage, victim);
  if (victim.rank != 0) soak.oracle.expect(callback(stage, victim));
  for (uint32_t witness = 0; witness < kRanks; witness++) {
    if (witness == victim.rank) continue;
    for (Part bus : kJobBuses) soak.oracle.expect(bus_loss(stage, bus, witness, victim.rank));
  }
}

void allow_last_words(Soak &soak, const Stage &stage, const Victim &victim) {
  soak.oracle.allow({stage.rank_says(victim.rank), " was lost", text("[from %d]", victim.pid)});
}

// Strikes in flight, and sees the victim gone with all that it started, and the job at work again.
void strike(Soak &soak, Stage &stage, const Victim &victim, const std::function<void()> &blow) {
  const bool all = stage.truth().restart_all;
  std::vector<pid_t> falling = stage.family_of(victim.rank);
  if (all) {
    falling = stage.job_processes();
    falling.pop_back();
  }
  const Doomed doomed(falling);
  const Parts &parts = all || victim.rank == 0 ? kAllParts : kJobParts;
  soak.catch_in_flight(stage, parts);
  blow();
  stage.set_tempo(parts, Tempo::kIdle);
  soak.oracle.await_statements();
  doomed.await_end(soak.oracle);
  stage.roll_call(parts);
}

void end_rank(Soak &soak, Stage &stage, const Victim &victim, int signal) {
  expect_death(soak, stage, victim, killed_by(signal));
  if (signal != SIGKILL) soak.oracle.expect(stack_of(stage, victim));
  strike(soak, stage, victim, [&] { soak.send(victim.pid, signal); });
}

template <Stage Soak::*stage>
void kill_rank(Soak &soak) {
  end_rank(soak, soak.*stage, any_victim(soak, soak.*stage), SIGKILL);
}

template <Stage Soak::*stage>
void crash_rank(Soak &soak) {
  const int signal = crash_signal(soak);
  end_rank(soak, soak.*stage, any_victim(soak, soak.*stage), signal);
}

void request_cut(const Victim &victim, Part part) {
  sigval value{};
  value.sival_int = part;
  sigqueue(victim.pid, SOAK_CUT_SIGNAL, value);
}

// The victim can only fail. It has lost a peer as the others then do, yet it is the cause.
template <Stage Soak::*stage>
void cut_from_store(Soak &soak) {
  const Victim victim = any_victim(soak, soak.*stage, false);
  expect_death(soak, soak.*stage, victim, "exited with code 1: PCOORD_ERR_PEER_LOST");
  soak.oracle.expect({(soak.*stage).rank_says(victim.rank, "rounds"), "the store at", " was lost"});
  strike(soak, soak.*stage, victim, [&] { request_cut(victim, kRounds); });
}

// The ranks resume, so nobody has anything to say.
void cut_tcp_bus(Soak &soak) {
  Stage &stage = soak.steady;
  const uint32_t cuts = stage.truth().cuts;
  soak.catch_in_flight(stage, {kTcpBus});
  request_cut(any_victim(soak, stage), kTcpBus);
  soak.oracle.await("the cut", [&] { return stage.truth().cuts > cuts; });
  stage.roll_call({kTcpBus});
}

// Both ends of each link must report it. Links are made again only by a restart.
void cut_local_bus(Soak &soak) {
  Stage &stage = soak.steady;
  const Victim victim = any_victim(soak, stage);
  const Part bus = kLocalBus, other_bus = kTcpBus;
  for (uint32_t peer = 0; peer < kRanks; peer++) {
    if (peer == victim.rank) continue;
    soak.oracle.expect(bus_loss(stage, bus, peer, victim.rank));
    soak.oracle.expect(bus_loss(stage, bus, victim.rank, peer));
  }
  soak.catch_in_flight(stage, {bus});
  request_cut(victim, bus);
  soak.oracle.end_fault();

  expect_verdict(soak, stage, victim, killed_by(SIGKILL));
  soak.oracle.expect(callback(stage, victim));
  allow_failed_rounds(soak, stage, victim);
  for (uint32_t peer = 0; peer < kRanks; peer++) {
    if (peer != victim.rank) soak.oracle.expect(bus_loss(stage, other_bus, peer, victim.rank));
  }
  strike(soak, stage, victim, [&] { soak.send(victim.pid, SIGKILL); });
}

// The replacements start together, and each may find the other missing.
void kill_two_ranks(Soak &soak) {
  Stage &stage = soak.steady;
  const Victim first = any_victim(soak, stage), second(stage, kRanks - first.rank);
  for (const Victim &victim : {first, second}) {
    expect_verdict(soak, stage, victim, killed_by(SIGKILL));
    soak.oracle.expect(callback(stage, victim));
    allow_failed_rounds(soak, stage, victim);
    for (Part bus : kJobBuses) {
      soak.oracle.expect(bus_loss(stage, bus, 0, victim.rank));
      const uint32_t other = kRanks - victim.rank;
      soak.oracle.allow(
          {stage.rank_says(other, kPartNames[bus]) + text("%u hears of %u: ", other, victim.rank),
           " was lost"},
          2);
    }
  }
  strike(soak, stage, first, [&] {
    soak.send(first.pid, SIGKILL);
    usleep(soak.random.below(4000));
    soak.send(second.pid, SIGKILL);
  });
}

// The replacement dies too, while it joins the job and opens its buses.
template <Stage Soak::*member>
void kill_rank_twice(Soak &soak) {
  Stage &stage = soak.*member;
  const Victim victim = any_victim(soak, stage);
  expect_death(soak, stage, victim, killed_by(SIGKILL));
  strike(soak, stage, victim, [&] {
    soak.send(victim.pid, SIGKILL);
    stage.set_tempo(kAllParts, Tempo::kIdle);
    soak.oracle.await("a replacement",
                      [&] { return Victim(stage, victim.rank).pid != victim.pid; });
    const Victim heir(stage, victim.rank);
    expect_verdict(soak, stage, heir, killed_by(SIGKILL));
    allow_failed_rounds(soak, stage, heir);
    soak.oracle.allow(callback(stage, heir), 1);
    for (uint32_t witness = 0; witness < kRanks; witness++) {
      for (Part bus : kJobBuses) soak.oracle.allow(bus_loss(stage, bus, witness, heir.rank), 1);
    }
    usleep(soak.random.below(6000));
    soak.send(heir.pid, SIGKILL);
  });
}

void pause_rank(Soak &soak) {
  Stage &stage = soak.random.coin() ? soak.steady : soak.together;
  const uint32_t rank = soak.random.below(kRanks);
  soak.pause(stage, rank == 0 ? kAllParts : kJobParts, stage.truth().ranks[rank]);
}

void freeze_rank(Soak &soak, const char *flag, const std::string &fate) {
  const bool restart_all = soak.random.coin();
  auto settings = [&](int64_t ms) {
    return Settings{"trial", restart_all, {text("%s=%jdms", flag, intmax_t{ms})}};
  };
  soak.trial(settings, [&](Stage &stage) {
    const Victim victim = any_victim(soak, stage);
    expect_death(soak, stage, victim, fate);
    // The launcher wakes it to get its stack.
    allow_last_words(soak, stage, victim);
    soak.oracle.allow(stack_of(stage, victim), 1);
    strike(soak, stage, victim, [&] { soak.send(victim.pid, SIGSTOP); });
    stage.finish();
  });
}

// Its pool workers and simulators must go with it, while the other ranks stay.
void kill_first_rank(Soak &soak) {
  soak.trial([](int64_t) { return Settings{"trial", false}; },
             [&](Stage &stage) {
               end_rank(soak, stage, Victim(stage, 0), SIGKILL);
               stage.finish();
             });
}

void kill_rank_for_good(Soak &soak) {
  const int signal = soak.random.coin() ? SIGKILL : crash_signal(soak);
  soak.trial([](int64_t) { return Settings{"trial", true, {}, 0, 0, 0}; },
             [&](Stage &stage) {
               const Victim victim = any_victim(soak, stage);
               expect_death(soak, stage, victim, killed_by(signal));
               soak.catch_in_flight(stage, kAllParts);
               soak.send(victim.pid, signal);
               stage.await_launcher(128 + signal);
             });
}

// Whatever the ranks' children say in their last moment is true as well.
void allow_downfall(Soak &soak, const Stage &stage) {
  for (uint32_t rank = 0; rank < kRanks; rank++) {
    soak.oracle.allow({stage.rank_says(rank), " was lost"});
  }
}

void kill_launcher(Soak &soak) {
  const bool restart_all = soak.random.coin();
  const uint32_t choice = soak.random.below(3);
  const bool kills_parent = choice != 0, kills_supervisor = choice != 1;
  soak.trial(
      [&](int64_t) { return Settings{"trial", restart_all}; },
      [&](Stage &stage) {
        const pid_t supervisor = stage.truth().supervisor;
        const Doomed doomed(stage.job_processes());
        allow_downfall(soak, stage);
        if (!kills_parent) {
          soak.oracle.expect({"trial launcher: ", "the supervisor (" + pid_in_text(supervisor),
                              killed_by(SIGKILL)});
        }
        soak.oracle.allow({stage.launcher_says("the job was stopped by SIGKILL")}, 1);
        soak.catch_in_flight(stage, kAllParts);
        // Stopped first, so that neither can clean up after the other.
        if (kills_parent && kills_supervisor) soak.freeze(stage.parent());
        if (kills_supervisor) soak.send(supervisor, SIGKILL);
        if (kills_parent) soak.send(stage.parent(), SIGKILL);
        stage.await_launcher(kills_parent ? -SIGKILL : 1);
        doomed.await_end(soak.oracle);
      });
}

void pause_launcher(Soak &soak) {
  Stage &stage = soak.random.coin() ? soak.steady : soak.together;
  soak.pause(stage, {kRounds}, stage.truth().supervisor);
}

// The launcher hosts the store, so each rank must name that.
void freeze_launcher(Soak &soak) {
  auto settings = [](int64_t ms) {
    return Settings{"trial", false, {text("--heartbeat-timeout=%jdms", intmax_t{ms})}};
  };
  soak.trial(settings, [&](Stage &stage) {
    for (uint32_t rank = 0; rank < kRanks; rank++) {
      soak.oracle.expect({stage.rank_says(rank, "rounds"), "the store at", "frozen or cut off"});
    }
    allow_downfall(soak, stage);
    soak.catch_in_flight(stage, kJobParts);
    soak.freeze(stage.truth().supervisor);
    stage.set_tempo(kJobParts, Tempo::kIdle);
    soak.oracle.await_statements();
    soak.oracle.expect({"trial launcher: ", "the supervisor"});
    soak.send(stage.truth().supervisor, SIGKILL);
    stage.await_launcher(1);
  });
}

}  // namespace

std::vector<FaultKind> job_faults() {
  return {
      {"rank-killed", 60, kill_rank<&Soak::steady>},
      {"rank-crashed", 10, crash_rank<&Soak::steady>},
      {"rank-killed-twice", 20, kill_rank_twice<&Soak::steady>},
      {"two-ranks-killed", 15, kill_two_ranks},
      {"first-rank-killed", 2, kill_first_rank},
      {"rank-store-cut", 15, cut_from_store<&Soak::steady>},
      {"local-bus-cut", 10, cut_local_bus},
      {"tcp-bus-cut", 30, cut_tcp_bus},
      {"rank-killed-all-restart", 20, kill_rank<&Soak::together>},
      {"rank-crashed-all-restart", 5, crash_rank<&Soak::together>},
      {"rank-killed-twice-all-restart", 5, kill_rank_twice<&Soak::together>},
      {"rank-store-cut-all-restart", 5, cut_from_store<&Soak::together>},
      {"rank-killed-no-restart", 2, kill_rank_for_good},
      {"rank-paused", 30, pause_rank},
      {"rank-frozen-heartbeat", 1,
       [](Soak &soak) { freeze_rank(soak, "--heartbeat-timeout", "stopped responding"); }},
      {"rank-frozen-progress", 1,
       [](Soak &soak) { freeze_rank(soak, "--progress-timeout", "made no progress"); }},
      {"launcher-killed", 4, kill_launcher},
      {"launcher-paused", 20, pause_launcher},
      {"launcher-frozen", 1, freeze_launcher},
  };
}
