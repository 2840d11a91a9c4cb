"""The faults. Each shows that it has hit, and then lets its node come back."""

import time
from contextlib import contextmanager
from signal import SIGKILL, SIGSTOP, SIGTERM

from cluster import PATIENCE, TIMEOUT


class Fault:
    """One fault on one node, whose ranks are all members that train."""

    def __init__(self, kind, cluster, node, members, random):
        self.kind, self.cluster, self.node, self.random = kind, cluster, node, random
        self.ranks = [rank for rank in members if rank.host == node.name]
        self.ranks.sort(key=lambda rank: rank.pid)
        self.rank = random.choice(self.ranks)
        _, self.launcher, self.supervisor, *_ = node.processes()
        self.pids = [self.launcher, self.supervisor, *(rank.pid for rank in self.ranks)]
        # The ranks that must not come through, and those that may or may not.
        self.lost, self.at_risk = [], []
        self.was_in_rejoin = False

    def __str__(self):
        return f"{self.kind.__name__} on {self.node.name}"

    @contextmanager
    def hitting(self):
        """Notes whether one rejoin was under way from before the hit until after it."""
        rejoining = self.cluster.look(lambda record: record.latest.is_rejoining and record.latest)
        yield
        self.was_in_rejoin |= self.cluster.look(lambda record: record.latest is rejoining)

    def signal(self, pids, number):
        assert all(self.node.states(pid) for pid in pids), "its victim had ended already"
        with self.hitting():
            for pid in pids:
                self.node.signal(pid, number)

    def wait_for_states(self, what, pids, states):
        self.cluster.wait(what, lambda _: all(self.node.states(pid) == states for pid in pids))

    def wait_for_loss(self, ranks):
        self.lost = ranks
        self.cluster.wait_for_step("the others went on", set(ranks).isdisjoint)

    def hold_briefly(self, ranks):
        """For too short a time to be lost, unless the machine is very busy."""
        self.at_risk = ranks
        time.sleep(self.random.uniform(0.05, 0.3) * TIMEOUT)

    def wait_for_exit(self):
        code = self.node.launcher.wait(PATIENCE)
        self.cluster.wait("its processes ended", lambda _: not self.node.processes())
        return code

    def excuse_errors(self):
        """Ranks may outlive their launcher for just long enough to find it gone."""
        self.cluster.look(lambda record: [record.errors.pop(rank, None) for rank in self.ranks])

    def come_back(self):
        """Half of the time the job has not yet noticed the loss."""
        self.lost = self.ranks
        if self.random.random() < 0.5:
            self.wait_for_loss(self.ranks)
        self.node.launch()

    def freeze(self, pids):
        self.signal(pids, SIGSTOP)
        self.wait_for_states("it froze", pids, {"T"})

    def cut(self, directions, hold):
        with self.hitting():
            self.node.host.block(directions)
        hold(self.ranks)
        deadline = time.monotonic() + PATIENCE
        while not self.node.host.packets_blocked():
            assert time.monotonic() < deadline, "no packet was dropped"
        self.node.host.unblock()


def kill_rank(fault):
    fault.signal([fault.rank.pid], SIGKILL)
    fault.wait_for_loss([fault.rank])


def kill_rank_and_its_replacement(fault):
    def youngest(record):
        return next(it for it in reversed(record.ranks.values()) if it.host == fault.node.name)

    before = fault.cluster.look(youngest)
    fault.signal([fault.rank.pid], SIGKILL)
    fault.cluster.wait("a replacement started", lambda record: youngest(record) is not before)
    replacement = fault.cluster.look(youngest)
    time.sleep(fault.random.uniform(0, 0.03))
    fault.signal([replacement.pid], SIGKILL)
    fault.wait_for_loss([fault.rank, replacement])


def freeze_rank(fault):
    fault.freeze([fault.rank.pid])
    fault.wait_for_loss([fault.rank])


def freeze_rank_briefly(fault):
    fault.freeze([fault.rank.pid])
    fault.hold_briefly([fault.rank])
    fault.node.thaw([fault.rank.pid])


def kill_all_ranks(fault):
    fault.signal([rank.pid for rank in fault.ranks], SIGKILL)
    fault.wait_for_loss(fault.ranks)


def kill_launcher(fault):
    fault.signal([fault.random.choice([fault.launcher, fault.supervisor])], SIGKILL)
    assert fault.wait_for_exit() != 0, "the launcher ended well"
    fault.excuse_errors()
    fault.come_back()


def kill_host(fault):
    with fault.hitting():
        fault.node.power_off()
    fault.excuse_errors()
    fault.node.boot()
    fault.come_back()


def freeze_node(fault):
    fault.freeze(fault.pids)
    fault.wait_for_loss(fault.ranks)
    fault.node.thaw(fault.pids)


def freeze_node_briefly(fault):
    fault.freeze(fault.pids)
    fault.hold_briefly(fault.ranks)
    fault.node.thaw(fault.pids)


def cut_link(fault):
    fault.cut(["in", "out"], fault.wait_for_loss)


def cut_link_briefly(fault):
    fault.cut(["in", "out"], fault.hold_briefly)


def cut_link_one_way(fault):
    fault.cut([fault.random.choice(["in", "out"])], fault.wait_for_loss)


def cut_link_one_way_briefly(fault):
    fault.cut([fault.random.choice(["in", "out"])], fault.hold_briefly)


def drain(fault, pids):
    fault.signal(pids, SIGTERM)
    assert fault.wait_for_exit() == 0, "the drained launcher failed"
    endings = fault.cluster.look(lambda _: {rank.ending for rank in fault.ranks})
    assert endings == {"left"}, "a drained rank did not get PCOORD_DONE"
    fault.come_back()


def drain_by_launcher(fault):
    drain(fault, [fault.launcher])


def drain_by_every_process(fault):
    drain(fault, fault.random.sample(fault.pids, len(fault.pids)))


OF_ONE_RANK = [kill_rank, kill_rank_and_its_replacement, freeze_rank, freeze_rank_briefly]
# Each of these may cost the job a voter.
OF_NODES = [
    kill_all_ranks,
    kill_launcher,
    kill_host,
    freeze_node,
    freeze_node_briefly,
    cut_link,
    cut_link_briefly,
    cut_link_one_way,
    cut_link_one_way_briefly,
    drain_by_launcher,
    drain_by_every_process,
]
