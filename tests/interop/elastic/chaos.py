"""Puts a job of five nodes through rounds of seeded faults. A round hits up to four nodes at once,
and at most two as a whole, since three voters must be left. With --in-turn, each round kills and
replaces the next node, the coordinator first.

The seed fixes the faults and their victims, but not how they interleave.
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from cluster import NODES, Cluster, folder_for_logs
from faults import OF_NODES, OF_ONE_RANK, Fault, kill_host, kill_launcher


def choose_faults(cluster, members, random, done, count):
    nodes = random.sample(cluster.nodes, min(random.choice([1, 2, 3, 3, 4, 4, 4]), count - done))
    kinds = [random.choice(OF_ONE_RANK + OF_NODES) for _ in nodes[:2]]
    kinds += [random.choice(OF_ONE_RANK) for _ in nodes[2:]]
    return [
        Fault(kind, cluster, node, members, Random(random.random()))
        for kind, node in zip(kinds, nodes, strict=True)
    ]


def next_in_turn(cluster, members, random, done, _):
    if not done:
        first = cluster.nodes.index(cluster.coordinator())
        cluster.nodes = cluster.nodes[first:] + cluster.nodes[:first]
    kind, node = random.choice([kill_launcher, kill_host]), cluster.nodes[done % NODES]
    return [Fault(kind, cluster, node, members, Random(random.random()))]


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


def run_job(cluster, choose, count, random, log):
    kinds, circumstances = Counter(), Counter()
    members = cluster.wait_for_all()
    while kinds.total() < count:
        faults = choose(cluster, members, random, kinds.total(), count)
        place = f"fault {kinds.total() + 1}, generation {cluster.record.latest.number}"
        print(f"{place}: {', '.join(map(str, faults))}", file=log, flush=True)
        coordinator, done_again = cluster.coordinator(), cluster.record.steps_done_again
        members = run_round(cluster, members, faults)
        on_coordinator = [it for it in faults if it.node is coordinator and it.kind in OF_NODES]
        if not on_coordinator:
            assert cluster.coordinator() is coordinator, "a healthy coordinator was unseated"
        if not any(it.kind in OF_NODES for it in faults):
            assert cluster.record.steps_done_again == done_again, "a step was done again"
        circumstances["on the coordinator"] += len(on_coordinator)
        for fault in faults:
            kinds[fault.kind.__name__] += 1
            circumstances["in a round with others"] += len(faults) > 1
            circumstances["during a rejoin"] += fault.was_in_rejoin
            circumstances["brief, yet cost a rank"] += not set(fault.at_risk) <= set(members)
    cluster.stop(members)
    for name, number in [*sorted(kinds.items()), *circumstances.items()]:
        print(f"{number:8} {name.replace('_', ' ')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6))
    parser.add_argument("--in-turn", action="store_true")
    options = parser.parse_args()
    with folder_for_logs(options.seed) as folder, (folder / "faults.log").open("w") as log:
        began, cluster = time.monotonic(), Cluster(folder)
        try:
            choose = next_in_turn if options.in_turn else choose_faults
            run_job(cluster, choose, options.faults, Random(options.seed), log)
        finally:
            cluster.remove()
    record, seconds = cluster.record, time.monotonic() - began
    print(
        f"{options.faults} faults in {seconds:.0f} s: {len(record.generations)} generations,"
        f" {len(record.ranks)} processes, {record.step} steps,"
        f" {record.steps_done_again} of them done again"
    )


if __name__ == "__main__":
    main()
