"""What can happen to a node. Each hits when it is entered, and mends when it is left."""

from contextlib import contextmanager
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from cluster import PATIENCE

from job import RANKS_ON_A_NODE


def ranks_of(node):
    _shell, _launcher, _supervisor, *ranks = node.processes()
    assert len(ranks) == RANKS_ON_A_NODE, ranks
    return ranks


@contextmanager
def hit_ranks(job, node, pids, number):
    for pid in pids:
        node.signal(pid, number)
    yield
    job.wait("the ranks were ended", lambda: not any(map(node.states, pids)))


def rank_killed(job, node):
    return hit_ranks(job, node, ranks_of(node)[:1], SIGKILL)


def rank_frozen(job, node):
    return hit_ranks(job, node, ranks_of(node)[-1:], SIGSTOP)


@contextmanager
def killed(_, node):
    """As when the power fails: nobody is told."""
    node.host.unplug()
    node.host.remove()
    assert node.launcher.wait(PATIENCE) == -SIGKILL
    yield
    node.boot()
    node.launch()


@contextmanager
def frozen(_, node):
    _shell, *pids = node.processes()
    for pid in pids:
        node.signal(pid, SIGSTOP)
    yield
    # A launcher that wakes may kill and reap its ranks at once, so it wakes last.
    for pid in reversed(pids):
        node.signal(pid, SIGCONT)


@contextmanager
def cut_off(_, node):
    node.host.block(["in", "out"])
    yield
    node.host.unblock()


@contextmanager
def drained(_, node):
    node.signal(node.processes()[1], SIGTERM)
    assert node.launcher.wait(PATIENCE) == 0, "the drained launcher failed"
    yield
    node.launch()
