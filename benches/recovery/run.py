"""How soon a job goes on after it loses a rank or its coordinator, and what its vote on each step costs."""

import contextlib
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import harness
from harness import OURS, Figures, children

HERE = Path(__file__).parent
OPEN_MPI = harness.TOOLS / "openmpi5"
LINK_MPI = [f"-I{OPEN_MPI}/include", f"-L{OPEN_MPI}/lib", f"-Wl,-rpath,{OPEN_MPI}/lib", "-lmpi"]
ULFM = "Open MPI's ULFM"
MPIRUN = [OPEN_MPI / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--with-ft", "ulfm"]
REJOIN = [harness.PCOORD, "run", "--no-labels", "--restart", "rejoin"]
SURVIVORS, EVERYONE = [0, 1, 3], [0, 1, 2, 3]
KILLS_IN_A_SAMPLE = 5
FIVE_NODES = ["--nnodes=4:5", "--max-restarts=3", "--rdzv-endpoint=127.0.0.1:29400"]
# Its shortest waits, in whole seconds. By default these are 5 s, 3 and 30 s.
TORCHRUN_WAITS = "keep_alive_interval=1,keep_alive_max_attempt=2,last_call_timeout=1"
TORCHRUN = [harness.TOOLS / "torch/bin/torchrun", "--no-python", "--local-addr=127.0.0.1"]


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


def await_commits(log: Path, size: int, skipped: int) -> list[list[str]]:
    """The lines of a whole generation of this size. It polls, since the ranks note the times."""
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        lines = [line.split() for line in log.read_text().splitlines()[skipped:]]
        if len(lines := [line for line in lines if line[0] == str(size)]) >= size:
            return lines[:size]
        time.sleep(0.05)
    raise AssertionError(f"no {size} ranks made a step: {log.read_text()}")


def lose_node(command: Callable[[int], Sequence[object]], victim: int) -> Figures:
    """Kills one launcher of five. A worker of torchrun would outlive that, so it is killed too."""
    program = harness.build(HERE / "commit.c", harness.LINK_PCOORD)
    with tempfile.NamedTemporaryFile() as file:
        log, nowhere = Path(file.name), subprocess.DEVNULL
        commands = [[*map(str, command(node)), str(program), file.name] for node in range(5)]
        nodes = [
            subprocess.Popen(it, stdin=nowhere, stdout=nowhere, stderr=nowhere) for it in commands
        ]
        try:
            await_commits(log, 5, 0)
            # Until all launchers have done with starting.
            time.sleep(1)
            before = len(log.read_text().splitlines())
            workers = children(nodes[victim].pid) if victim else []
            killed = time.monotonic()
            for pid in nodes[victim].pid, *workers:
                os.kill(pid, signal.SIGKILL)
            committed = max(float(line[1]) for line in await_commits(log, 4, before))
        finally:
            for node in nodes:
                with contextlib.suppress(OSError):
                    for pid in children(node.pid):
                        os.kill(pid, signal.SIGKILL)
                node.kill()
                node.wait()
    return {"ms": (committed - killed) * 1e3}


def coordinator_row() -> None:
    def ours(node: int) -> Sequence[object]:
        return [*REJOIN, *FIVE_NODES, f"--node-rank={node}"]

    def theirs(node: int) -> Sequence[object]:
        options = f"--rdzv-conf=is_host={node == 0},{TORCHRUN_WAITS}"
        return [*TORCHRUN, *FIVE_NODES, "--rdzv-backend=c10d", "--rdzv-id=job", options]

    peer = "torchrun, another node"
    contenders = {OURS: partial(lose_node, ours, 0), peer: partial(lose_node, theirs, 4)}
    work = "The coordinator's launcher of 5 is killed, to the next commit"
    harness.report(work, "ms", harness.interleave(contenders)["ms"], {peer: 10})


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
    harness.need("openmpi5", "torch")
    harness.isolate()
    recovery_rows()
    coordinator_row()
    vote_row("A vote, 4 ranks on one node", 1, 4)
    vote_row("A vote, 4 nodes x 2 ranks", 4, 2)


if __name__ == "__main__":
    main()
