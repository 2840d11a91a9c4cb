"""Launch, crash and restart times of `pcoord run`, torchrun, Open MPI and Hydra, on four ranks."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import harness

RANKS = 4
TORCHRUN = [str(harness.TOOLS / "torch/bin/torchrun"), "--standalone", "--local-addr=127.0.0.1"]
LAUNCHERS = {
    harness.OURS: [str(harness.PCOORD), "run", f"-n{RANKS}"],
    harness.FLOOR: [str(harness.OUTPUT / "launch_floor")],
    "Hydra": ["mpiexec.hydra", "-hosts", "localhost", "-localhost", "127.0.0.1", "-n", str(RANKS)],
    "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", str(RANKS)],
    "torchrun": [*TORCHRUN, "--no-python", f"--nproc-per-node={RANKS}"],
}
# These take seconds, so they get only a few turns.
SLOW = ["Open MPI", "torchrun"]


@dataclass
class Run:
    began: float
    ended: float
    code: int
    output: str
    events: dict[tuple[str, int], list[float]]


def launch(launcher: list[str], rank: Path, mode: str) -> Run:
    with tempfile.NamedTemporaryFile("r") as log:
        began = time.monotonic()
        done = subprocess.run(
            [*launcher, str(rank), log.name, mode],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        run = Run(began, time.monotonic(), done.returncode, done.stdout, {})
        for event, _, attempt, seconds in map(str.split, log):
            run.events.setdefault((event, int(attempt)), []).append(float(seconds))
    assert len(run.events.get(("start", 0), [])) == RANKS, run
    return run


def launch_to_exit(rank: Path, name: str, mode: str = "") -> float:
    run = launch(LAUNCHERS[name], rank, mode)
    assert run.code == 0, run
    return run.ended - run.began


def crash_to_exit(rank: Path, name: str) -> float:
    run = launch(LAUNCHERS[name], rank, "crash")
    assert run.code != 0, run
    if name == harness.OURS:
        assert "rank 2" in run.output and "read_bad_pointer" in run.output, run
    return run.ended - run.events["crash", 0][0]


def crash_to_restart(rank: Path, name: str) -> float:
    run = launch([*LAUNCHERS[name], "--max-restarts=1"], rank, "crash")
    assert run.code == 0 and len(run.events["start", 1]) == RANKS, run
    return max(run.events["start", 1]) - run.events["crash", 0][0]


def row(
    work: str,
    measure: Callable[[str], float],
    peers: list[str],
    targets: Mapping[str, float],
    turns: int,
    slow_turns: int = harness.FEW_REPEATS,
) -> None:
    def sample(name: str) -> harness.Figures:
        return {"ms": measure(name) * 1e3}

    def race(names: list[str], repeats: int) -> dict[str, list[float]]:
        contenders = {name: partial(sample, name) for name in names}
        return harness.take_turns(contenders, repeats).get("ms", {})

    if os.environ.get("ROW", "") in work:
        quick = race([harness.OURS, *(name for name in peers if name not in SLOW)], turns)
        slow = race([name for name in peers if name in SLOW], slow_turns)
        harness.report_turns(work, "ms", quick | slow, targets)


def main() -> None:
    harness.need("torch", "apt:mpich", "apt:openmpi-bin")
    harness.isolate()
    rank = harness.build(Path(__file__).with_name("rank.c"), ["-g", *harness.LINK_PCOORD])
    harness.build(Path(__file__).with_name("floor.c"))
    everyone = ["Hydra", "Open MPI", "torchrun", harness.FLOOR]
    # A turn is one launch, and a crash is a tenth of a second in coming.
    launches, crashes = 20 * harness.REPEATS, 2 * harness.REPEATS
    plain = partial(launch_to_exit, rank)
    row("Launch to exit, 4 ranks", plain, everyone, {"Hydra": 1.5}, launches)
    joining = partial(launch_to_exit, rank, mode="join")
    row("Launch, join, barrier and exit, 4 ranks", joining, ["Hydra"], {}, launches)
    crash, restart = partial(crash_to_exit, rank), partial(crash_to_restart, rank)
    row("Segfault to launcher exit", crash, everyone, {"torchrun": 10}, crashes)
    # When torchrun next polls decides much of its time, and this row is near its target.
    work, restarters = "Crash to all ranks running again", ["torchrun", harness.FLOOR]
    row(work, restart, restarters, {"torchrun": 10}, crashes, harness.REPEATS)


if __name__ == "__main__":
    main()
