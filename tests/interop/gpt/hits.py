"""What can happen to a node. Each hits when it is entered, and mends when it is left."""

from contextlib import contextmanager
from signal import SIGKILL, SIGSTOP, SIGTERM

from cluster import PATIENCE, wait

from job import RANKS_ON_A_NODE


def ranks_of(node):
    _shell, _launcher, _supervisor, *ranks = node.processes()
    assert len(ranks) == RANKS_ON_A_NODE, ranks
    return ranks


@contextmanager
def hit_ranks(node, pids, number):
    for pid in pids:
        node.signal(pid, number)
    yield
    wait("the ranks were ended", lambda: not any(map(node.states, pids)))


def rank_killed(node):
    return hit_ranks(node, ranks_of(node)[:1], SIGKILL)


def rank_frozen(node):
    return hit_ranks(node, ranks_of(node)[-1:], SIGSTOP)


@contextmanager
def killed(node):
    node.power_off()
    yield
    node.boot()
    node.launch()


@contextmanager
def frozen(node):
    _shell, *pids = node.processes()
    for pid in pids:
        node.signal(pid, SIGSTOP)
    yield
    node.thaw(pids)


@contextmanager
def cut_off(node):
    node.host.block(["in", "out"])
    yield
    node.host.unblock()


@contextmanager
def drained(node):
    node.signal(node.processes()[1], SIGTERM)
    assert node.launcher.wait(PATIENCE) == 0, "the drained launcher failed"
    yield
    node.launch()
