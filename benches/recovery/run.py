"""How soon a job goes on after it loses a rank, and what its vote on each step costs."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import harness
from harness import OURS, Figures

HERE = Path(__file__).parent
OPEN_MPI = harness.TOOLS / "openmpi5"
LINK_MPI = [f"-I{OPEN_MPI}/include", f"-L{OPEN_MPI}/lib", f"-Wl,-rpath,{OPEN_MPI}/lib", "-lmpi"]
ULFM = "Open MPI's ULFM"
MPIRUN = [OPEN_MPI / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--with-ft", "ulfm"]
REJOIN = [harness.PCOORD, "run", "--no-labels", "--restart", "rejoin"]
SURVIVORS, EVERYONE = [0, 1, 3], [0, 1, 2, 3]
KILLS_IN_A_SAMPLE = 5


def output_of(*command: object) -> str:
    """Unlike harness.figures, it hides what a launcher says of its nodes and its losses."""
    words = [str(word) for word in command]
    # Open MPI trips over the folder that an earlier run with the same pid has left.
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
            timeout=120,
            env={**os.environ, "TMPDIR": folder},
        )
    assert done.returncode == 0, done
    return done.stdout


def recover(command: Sequence[object], members: list[int]) -> float:
    """Seconds from the kill until the last of these ranks has passed a barrier."""
    with tempfile.NamedTemporaryFile("r") as log:
        output_of(*command, log.name)
        lines = [line.split() for line in log]
    expected = [["killed"]] + [["recovered", str(len(members)), str(sum(members))]] * len(members)
    results = [[event, *rest] for event, _, *rest in lines]
    assert results == expected, (command, lines)
    killed, *recovered = (float(line[1]) for line in lines)
    return max(recovered) - killed


def sample(command: Sequence[object], members: list[int]) -> Figures:
    seconds = [recover(command, members) for _ in range(KILLS_IN_A_SAMPLE)]
    return {"ms": statistics.median(seconds) * 1e3}


def recovery_rows() -> None:
    ours = harness.build(HERE / "pcoord.c", harness.LINK_PCOORD)
    theirs = harness.build(HERE / "ulfm.c", LINK_MPI)
    contenders = {
        OURS: partial(sample, [*REJOIN, "-n", 4, "--min-ranks", 3, ours], SURVIVORS),
        ULFM: partial(sample, [*MPIRUN, "-n", 4, theirs], SURVIVORS),
    }
    work = "A rank of 4 is killed, to the survivors' first barrier"
    harness.report(work, "ms", harness.interleave(contenders)["ms"], {ULFM: 5})

    replace = partial(sample, [*REJOIN, "-n", 4, "--max-restarts", 1, ours], EVERYONE)
    work = "A rank of 4 is killed, to the first barrier with its replacement"
    harness.report(work, "ms", harness.interleave({OURS: replace})["ms"])


def vote(nodes: int, ranks: int) -> Figures:
    program = harness.build(HERE / "vote.c", harness.LINK_PCOORD)
    flags = ["--nnodes", nodes, "--master-addr", "127.0.0.1", "-n", ranks]

    def launch(node: int) -> str:
        return output_of(*REJOIN, *flags, "--node-rank", node, program)

    with ThreadPoolExecutor(nodes) as threads:
        output = "".join(threads.map(launch, range(nodes)))
    figures = {name: float(value) for name, value in map(str.split, output.splitlines())}
    assert figures["ranks"] == nodes * ranks, figures
    return figures


def vote_row(work: str, nodes: int, ranks: int) -> None:
    medians = harness.interleave({OURS: partial(vote, nodes, ranks)})
    times = {OURS: medians["vote"][OURS], "our barrier": medians["barrier"][OURS]}
    harness.report(work, "us", times, {"our barrier": 1 / 1.2}, headline=False)


def main() -> None:
    if sys.argv[1:] != ["--isolated"]:
        harness.need("openmpi5", "apt:iproute2")
        # Open MPI listens on every interface.
        isolated = str(harness.ROOT / "tests/interop/support/isolated")
        os.execv(isolated, [isolated, sys.executable, __file__, "--isolated"])
    recovery_rows()
    vote_row("A vote, 4 ranks on one node", 1, 4)
    vote_row("A vote, 4 nodes x 2 ranks", 4, 2)


if __name__ == "__main__":
    main()
