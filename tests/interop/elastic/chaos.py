"""Puts a job of four nodes through rounds of seeded faults. A round hits up to four nodes at once.

The seed fixes the faults and their victims, but not how they interleave.
"""

import argparse
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from cluster import NODES, PATIENCE, Cluster
from faults import OF_NODES, OF_ONE_RANK, OF_RANKS, Fault
from hosts import run


def choose_faults(cluster, members, random, most):
    nodes = random.sample(cluster.nodes, min(random.choice([1, 2, 3, 3, 4, 4, 4]), most))
    # Node 0 has the coordinator, and keeps the state if every other node is hit.
    of_node_zero = OF_ONE_RANK if len(nodes) == NODES else OF_RANKS
    kinds = [random.choice(OF_RANKS + OF_NODES if it.number else of_node_zero) for it in nodes]
    return [
        Fault(kind, cluster, node, members, Random(random.random()))
        for kind, node in zip(kinds, nodes, strict=True)
    ]


def strike(fault, first):
    """Comes with the round's first fault, a little after it, or in the rejoin that it causes."""
    try:
        if first and fault.random.random() < 0.3:
            fault.cluster.wait("a rejoin", lambda it: it.latest.is_rejoining or first.done())
        else:
            time.sleep(fault.random.choice([0, 0.01, 0.3]) * fault.random.random())
        fault.kind(fault)
    except Exception as error:
        raise AssertionError(f"{fault}: {error}") from error


def run_round(cluster, before, faults):
    """Returns the members after it."""
    first_generation = cluster.record.latest.number
    with ThreadPoolExecutor(NODES) as threads:
        first = threads.submit(strike, faults[0], None)
        for outcome in [first, *(threads.submit(strike, it, first) for it in faults[1:])]:
            outcome.result()
    lost = {rank for fault in faults for rank in fault.lost}
    at_risk = {rank for fault in faults for rank in fault.at_risk}
    after = cluster.wait_for_all()
    assert not cluster.record.errors, cluster.record.errors
    assert lost.isdisjoint(after), f"lost ranks are members: {lost & set(after)}"
    assert not (gone := set(before) - lost - at_risk - set(after)), f"no fault hit {gone}"
    if all(rank.ending == "left" for rank in lost | (at_risk - set(after))):
        wasted = cluster.record.steps_given_up(first_generation)
        assert not wasted, f"nobody failed, yet steps {wasted} were given up"
    for node in cluster.nodes:
        # The shell, the launcher, its supervisor, and the members.
        count = 3 + sum(rank.host == node.name for rank in after)
        what = f"{node.name} had no process but the job's"
        cluster.wait(what, lambda _, node=node, count=count: len(node.processes()) == count)
    return after


def stop_job(cluster, members):
    first = cluster.nodes[0]
    first.signal(first.processes()[1], signal.SIGUSR1)
    for node in cluster.nodes:
        assert node.launcher.wait(PATIENCE) == 0, f"the launcher of {node.name} failed"
        assert not node.processes(), f"processes are left on {node.name}"
    assert cluster.look(lambda _: {rank.ending for rank in members}) == {"finished"}

    reported = [
        (it["generation"], it["world_size"], it["step"]) for it in first.report()["generations"]
    ]
    # The report keeps only the latest.
    oldest = reported[0][0] if reported else 1
    recorded = [(it.number, it.world_size, it.step) for it in cluster.record.generations.values()]
    recorded = sorted(it for it in recorded if it[0] >= oldest)
    assert reported == recorded, f"report and record differ in {set(reported) ^ set(recorded)}"


def run_job(cluster, count, random, log):
    kinds, circumstances = Counter(), Counter()
    members = cluster.wait_for_all()
    while kinds.total() < count:
        faults = choose_faults(cluster, members, random, count - kinds.total())
        place = f"fault {kinds.total() + 1}, generation {cluster.record.latest.number}"
        print(f"{place}: {', '.join(map(str, faults))}", file=log, flush=True)
        members = run_round(cluster, members, faults)
        for fault in faults:
            kinds[fault.kind.__name__] += 1
            circumstances["in a round with others"] += len(faults) > 1
            circumstances["during a rejoin"] += fault.was_in_rejoin
            circumstances["brief, yet cost a rank"] += not set(fault.at_risk) <= set(members)
    stop_job(cluster, members)
    for name, number in [*sorted(kinds.items()), *circumstances.items()]:
        print(f"{number:8} {name.replace('_', ' ')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6))
    options = parser.parse_args()
    kept = Path(tempfile.mkdtemp(prefix="pcoord-chaos-"))
    print(f"seed {options.seed}; a failure leaves its logs in {kept}", flush=True)
    # In memory, since a rank that waits for a busy disk looks frozen.
    folder = kept / "memory"
    run("mount", "--mkdir", "-t", "tmpfs", "chaos", folder)
    began, cluster = time.monotonic(), Cluster(folder)
    try:
        with (folder / "faults.log").open("w") as log:
            run_job(cluster, options.faults, Random(options.seed), log)
    finally:
        cluster.remove()
        shutil.copytree(folder, kept, dirs_exist_ok=True)
        run("umount", "--lazy", folder)
    shutil.rmtree(kept)
    record, seconds = cluster.record, time.monotonic() - began
    print(
        f"{options.faults} faults in {seconds:.0f} s: {len(record.generations)} generations,"
        f" {len(record.ranks)} processes, {record.step} steps, each done once"
    )


if __name__ == "__main__":
    main()
