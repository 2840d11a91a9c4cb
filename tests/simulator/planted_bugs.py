"""Plants bugs in a copy of the launcher's machines, one at a time. The simulator must find each.

Arguments choose the bugs whose names have one of them.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MACHINES = "src/launcher/machines"

# The bug: its file, the code, what replaces it, and the invariant that must break.
BUGS = {
    "a suspension counts as the peer's silence": (
        "timers.rs",
        "gap.min(self.interval)",
        "gap",
        "the one that was hit is blamed|all agree",
    ),
    "failures are ordered by each node's own clock": (
        "coordinator/mod.rs",
        "member.peer.to_our_clock(ending.at)",
        "ending.at",
        "the one that was hit is blamed",
    ),
    "node 0 leaves 2 s after it has sent the report": (
        "coordinator/mod.rs",
        "until: None }",
        "until: Some(now + HURRIED_DELIVERY) }",
        "all agree",
    ),
    "the job restarts or ends while one rank still runs": (
        "policy/mod.rs",
        "Phase::Stopping(_) if running == 0",
        "Phase::Stopping(_) if running <= 1",
        "no rank runs twice|no rank outlives its job",
    ),
    "an agent never gives up on a silent coordinator": (
        "agent/mod.rs",
        "|| coordinator.check(now)",
        "|| coordinator.check(now).or(Ok::<_, String>(()))",
        "the job ends",
    ),
    "a rank that has exited with 0 is replaced": (
        "policy/mod.rs",
        "self.has_news_for_voters |= !std::mem::replace(&mut self.is_ending, true);",
        "self.hold_up(now, now);",
        "the end",
    ),
    "a replacement is told of its predecessor's place": (
        "agent/orders.rs",
        "self.questions.start(slot, restarts, rank)",
        "self.questions.start(slot, restarts, rank.or(self.questions.rank(slot)))",
        "one history",
    ),
    "a rank that dies of its node's drain costs a restart": (
        "agent/drain.rs",
        "may_be_drain && self.may_be_drained()",
        "may_be_drain && false",
        "a drain costs no restart|the job goes on",
    ),
    "the rest of a lost rank's block keeps its place": (
        "policy/rejoin.rs",
        ".iter().all(|(_, is_there)| *is_there)",
        ".iter().any(|(_, is_there)| *is_there)",
        "blocks stay whole|order",
    ),
    "a generation begins before the voters know of it": (
        "policy/mod.rs",
        "Self::Begin(_)\n                | Self::Ranks(",
        "Self::Ranks(",
        "one history|no silent shrinking|fencing",
    ),
    "the later of two rival records counts too": (
        "consensus.rs",
        "record.number == self.record.number + 1",
        "record.number >= self.record.number",
        "one history",
    ),
    "a node is not told of a generation that it has missed": (
        "coordinator/job.rs",
        "state.generation < Some(generation.lineage.generation)",
        "state.generation.is_none()",
        "no silent shrinking|fencing|the job ends|the job goes on",
    ),
    "a node that is taken for lost leaves at once, with its vote": (
        "agent/orders.rs",
        "self.part_from_coordinator(self.own_loss(why, Moment::ZERO), true, now)",
        "self.go_alone(self.own_loss(why, Moment::ZERO), now)",
        "the job goes on",
    ),
}


def main():
    copy = ROOT / "build/planted"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "target"))
    # A folder of its own, or cargo could take a planted bug for a fresh build of the real source.
    env = {**os.environ, "CARGO_TARGET_DIR": str(ROOT / "target/planted"), "SEEDS": "3000"}
    missed = 0
    for bug, (name, code, replacement, invariant) in BUGS.items():
        if not any(word in bug for word in sys.argv[1:] or [""]):
            continue
        file = copy / MACHINES / name
        original = file.read_text()
        file.write_text(original.replace(code, replacement))
        command = ["cargo", "test", "--locked", "--profile=simulate", "--lib", "_hold_"]
        run = subprocess.run(
            command, cwd=copy, env=env, capture_output=True, text=True, check=False
        )
        file.write_text(original)
        pattern = rf"^(?:assertion `left == right` failed: )?({invariant})\b.*^(SEED=\d+)"
        found = re.search(pattern, run.stdout, re.MULTILINE | re.DOTALL)
        if found:
            print(f'found: {bug}; {found[2]} breaks "{found[1]}"', flush=True)
        else:
            print(f"MISSED: {bug}\n{run.stdout[-2000:]}{run.stderr[-2000:]}", flush=True)
            missed += 1
    sys.exit(missed)


if __name__ == "__main__":
    main()
