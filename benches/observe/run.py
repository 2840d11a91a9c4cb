"""A section mark beside clock_gettime, and the stacks of a live job beside gdb on each rank."""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import LINK_PCOORD, OURS, PCOORD, build, figures, interleave, need, report

HERE = Path(__file__).resolve().parent
RANKS = 32
LONGEST_PAUSE_MS = 10


def marks() -> None:
    run = partial(figures, PCOORD, "run", "--no-labels", build(HERE / "marks.c", LINK_PCOORD))
    medians = interleave({OURS: run, "clock_gettime": partial(run, "clock")})
    report("A section mark", "ns", medians["call"], {"clock_gettime": 0.5})


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, check=True, timeout=600).stdout


def with_pcoord(launcher: int, _pids: list[int]) -> int:
    groups = json.loads(output(PCOORD, "stacks", "--json", launcher))["jobs"][0]["groups"]
    whole = [it for it in groups if "main" in [frame["function"] for frame in it["frames"]]]
    return sum(len(group["ranks"]) for group in whole)


def with_gdb(_launcher: int, pids: list[int]) -> int:
    gdb = ["gdb", "-nx", "-batch", "-ex", "thread apply all bt", "-p"]
    return sum(" main (" in output(*gdb, pid) for pid in pids)


def first_stacks(program: Path, take: Callable[[int, list[int]], int]) -> dict[str, float]:
    """Of a new job, so that nothing is cached. `take` counts the stacks that reach main."""
    command = [str(word) for word in [PCOORD, "run", "--no-labels", "-n", RANKS, program]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        try:
            pids = [int(job.stdout.readline()) for _ in range(RANKS)]
            start = time.perf_counter()
            whole = take(job.pid, pids)
            elapsed = time.perf_counter() - start
        finally:
            job.terminate()
        assert whole == RANKS, f"only {whole} stacks are whole"
        return {"time": elapsed * 1e3, "pause": float(job.stdout.read().split()[1])}


def stacks() -> None:
    need("apt:gdb")
    run = partial(first_stacks, build(HERE / "rank.c", LINK_PCOORD))
    pauses = []

    def ours() -> dict[str, float]:
        result = run(with_pcoord)
        pauses.append(result["pause"])
        return result

    medians = interleave({OURS: ours, "gdb": partial(run, with_gdb)})
    report(f"Stacks of {RANKS} live ranks", "ms", medians["time"], {"gdb": 20})
    pause = {
        OURS: max(pauses),
        "gdb, its median": medians["pause"]["gdb"],
        "limit": LONGEST_PAUSE_MS,
    }
    report("Stacks: a rank's longest pause in any run", "ms", pause, {"limit": 1}, headline=False)


if __name__ == "__main__":
    marks()
    stacks()
