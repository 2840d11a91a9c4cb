"""Trains the GPT example on four nodes through every kind of fault, and again with none. The two
runs must see the same samples at every step, and agree in their losses and their weights.
"""

import argparse
import signal
import statistics
import time
from array import array
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

import picture
from cluster import folder_for_logs
from hits import cut_off, drained, frozen, hit_ranks, killed, rank_frozen, rank_killed, ranks_of

from job import EVERYONE, RANKS_ON_A_NODE, Job

# The example saves every 10 steps, and a checkpoint may still be on its way when it is needed.
MOST_STEPS_LOST = 20
ROUNDING = 1e-5


def put_through_faults(job, gap, random):
    """Returns when each came, and its name."""
    events = []

    @contextmanager
    def fault(name):
        job.train(gap)
        print(f"step {job.lines[-1].step}: {name}", flush=True)
        roles = job.roles()
        events.append((time.time(), name))
        with ExitStack() as stack:
            yield stack.enter_context, roles

    for kind in rank_killed, rank_frozen:
        with fault(kind.__name__.replace("_", " ")) as (hit, nodes):
            hit(kind(random.choice(nodes)))
    for victim in "node", "coordinator":
        for kind in killed, frozen, cut_off, drained:
            with fault(f"{victim} {kind.__name__.replace('_', ' ')}") as (hit, (first, *others)):
                hit(kind(random.choice(others) if victim == "node" else first))
                job.train(gap, EVERYONE - RANKS_ON_A_NODE)
    with fault("four faults at once") as (hit, nodes):
        for kind, node in zip([killed, rank_frozen, rank_killed, cut_off], nodes, strict=True):
            hit(kind(node))
        job.train(gap, EVERYONE - 2 * RANKS_ON_A_NODE)
    with fault("all ranks killed") as (hit, nodes):
        for node, pids in [(node, ranks_of(node)) for node in nodes]:
            hit(hit_ranks(node, pids, signal.SIGKILL))
    with fault("all nodes killed") as (hit, nodes):
        for node in nodes:
            hit(killed(node))
        steps = max(line.step for line in job.read_on()) + 2 * gap
        for node in nodes:
            node.arguments = job.arguments(steps)
    return events, steps


def steps_done_again(job, restored_after):
    """Only the loss of every rank may cost more than the one step that nobody else had applied."""
    again = highest = 0
    for ended, step in sorted((it.ended, it.step) for it in job.lines if it.rank == 0):
        lost = max(highest + 1 - step, 0)
        assert lost <= (MOST_STEPS_LOST if ended > restored_after else 1), (highest, step)
        again, highest = again + lost, step
    return again


def compare(chaos, calm, steps):
    expected = {line.step: line for line in calm.lines}
    assert len(calm.lines) == steps * EVERYONE, "the run with no faults lost a rank"
    assert {line.step for line in chaos.lines} == set(expected) == set(range(1, steps + 1))
    assert len({line.checksum for line in calm.lines}) == steps, "steps have the same samples"
    for line in chaos.lines:
        assert line.checksum == expected[line.step].checksum, f"other samples in {line}"
        assert abs(line.loss - expected[line.step].loss) < ROUNDING, (line, expected[line.step])
    losses = max(abs(line.loss - expected[line.step].loss) for line in chaos.lines)
    pairs = zip(array("f", chaos.weights()), array("f", calm.weights()), strict=True)
    state = max(abs(one - other) for one, other in pairs)
    assert state < 10 * ROUNDING, state
    first, last = calm.lines[0].loss, statistics.mean(it.loss for it in calm.lines[-80:])
    # The frequencies of the bytes alone would give 3.1.
    assert last < 3, "the model has not learnt"
    print(f"{steps} steps with the same samples; the loss fell from {first:.2f} to {last:.2f}")
    print(f"the runs differ by at most {losses:.1e} in a loss, and {state:.1e} in their last state")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps-between", type=int, default=60)
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6))
    options = parser.parse_args()
    with folder_for_logs(options.seed) as folder, ExitStack() as stack:
        chaos = Job(folder / "chaos", 10**9, timeout="1s")
        with ExitStack() as hosts:
            hosts.callback(chaos.remove)
            events, steps = put_through_faults(chaos, options.steps_between, Random(options.seed))
            chaos.finish()
        calm = Job(folder / "calm", steps, timeout="30s")
        stack.callback(calm.remove)
        calm.finish()
        compare(chaos, calm, steps)
        print(f"{steps_done_again(chaos, events[-2][0])} steps were done again")
    Path("build/gpt/chaos.svg").write_text(picture.draw(chaos.lines, calm.lines, events))
    print("the picture is build/gpt/chaos.svg")


if __name__ == "__main__":
    main()
