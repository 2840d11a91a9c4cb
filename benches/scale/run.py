"""What a job on many nodes costs. Every node is on this host, in one network namespace.

Arguments choose among: barrier launch join.
"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import harness
import scripted
from harness import OURS, Figures

from store import run as store

PORT, RANKS_ON_A_NODE, FAILURE = 29500, 8, 3
RANK = harness.OUTPUT / "scale_rank"


def launcher(node: int, nodes: int, ranks: int, mode: object) -> subprocess.Popen[str]:
    """Node 0's is listening when this returns."""
    place = ["--nnodes", nodes, "--node-rank", node, "--master-addr", "127.0.0.1", "-n", ranks]
    command = [harness.PCOORD, "run", *place, "--no-labels", "--no-pty", "--", RANK, mode]
    started = subprocess.Popen(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if node == 0 else subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    listening = f":{PORT:04X} 00000000:0000 0A"
    while node == 0 and listening not in Path("/proc/net/tcp").read_text():
        assert started.poll() is None
    return started


def run_job(nodes: int, ranks: int, mode: object) -> str:
    launchers = [launcher(node, nodes, ranks, mode) for node in range(nodes)]
    output = launchers[0].communicate(timeout=600)[0]
    codes = {each.wait(600) for each in launchers}
    assert codes == {FAILURE if mode == "fail" else 0}, codes
    return output


def barrier() -> None:
    def ours() -> Figures:
        return {"cpu": float(run_job(128, RANKS_ON_A_NODE, 50).split()[1])}

    theirs = partial(store.build()[store.TORCH].run, "barrier_cpu", 128 * RANKS_ON_A_NODE)
    medians = harness.interleave({OURS: ours, store.TORCH: theirs})["cpu"]
    harness.report("Barrier, 128 nodes x 8 ranks: server CPU", "ms", medians, {store.TORCH: 5})


def spent() -> tuple[float, int]:
    """The CPU seconds of all children so far, and the bytes of all their packets."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    packets = Path("/proc/net/dev").read_text().partition("lo:")[2]
    return used.ru_utime + used.ru_stime, int(packets.split()[0])


def cost_of_a_node(nodes: int, mode: object) -> Figures:
    before = spent()
    run_job(nodes, 1, mode)
    seconds, sent = (now - then for now, then in zip(spent(), before, strict=True))
    return {"CPU": seconds * 1e3 / nodes, "bytes": sent / nodes}


def launch() -> None:
    small = "32 launchers"
    for mode, outcome in [(0, "succeeds"), ("fail", "fails")]:
        sizes = {OURS: 512, small: 32}
        medians = harness.interleave({n: partial(cost_of_a_node, sizes[n], mode) for n in sizes})
        for figure, unit in [("CPU", "ms"), ("bytes", "B")]:
            work = f"A job of 512 launchers {outcome}: {figure} for each"
            harness.report(work, unit, medians[figure], {small: 1 / 1.5}, headline=False)


def cost_of_scripted_job(nodes: int) -> Figures:
    began, first = time.monotonic(), launcher(0, nodes, RANKS_ON_A_NODE, 0)
    try:
        scripted.play(PORT, nodes, RANKS_ON_A_NODE)
    except BaseException:
        first.kill()
        raise
    _, status, used = os.wait4(first.pid, 0)
    assert status == 0
    seconds, memory = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
    return {"CPU": seconds, "memory": memory, "time": time.monotonic() - began}


def join() -> None:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    nodes = min(12_500, limit - 200)
    if nodes < 12_500:
        print(f"ulimit -Hn is {limit}, so this has {nodes:,} nodes and not 12,500")
    medians = harness.interleave({OURS: partial(cost_of_scripted_job, nodes)})
    work = f"{nodes * RANKS_ON_A_NODE:,} ranks join, pass a barrier and exit"
    for figure, unit, budget in [("CPU", "s", 10), ("memory", "MiB", 256)]:
        row = {OURS: medians[figure][OURS], "budget": budget}
        harness.report(f"{work}: node 0's {figure}", unit, row, {"budget": 1}, headline=False)
    harness.report(work, "s", medians["time"])


def main(chosen: Sequence[str]) -> None:
    store.build()
    harness.isolate()
    harness.build(Path(__file__).with_name("rank.c"), harness.LINK_PCOORD)
    rows = {row.__name__: row for row in (barrier, launch, join)}
    for name in chosen or rows:
        rows[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
