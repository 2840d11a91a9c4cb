"""A job of five hosts whose network is split."""

import tempfile
import unittest
from pathlib import Path

from cluster import Cluster
from hosts import run


class Splits(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        # In memory, since a rank that waits for a busy disk looks frozen.
        run("mount", "-t", "tmpfs", "splits", folder.name)
        self.addCleanup(run, "umount", "--lazy", folder.name)
        self.cluster = Cluster(Path(folder.name))
        self.addCleanup(self.cluster.remove)
        self.members = self.cluster.wait_for_all()
        self.coordinator = self.cluster.coordinator()
        self.others = [node for node in self.cluster.nodes if node is not self.coordinator]

    def goes_on_without(self, nodes):
        """All other ranks are the processes that they were."""
        names = {node.name for node in nodes}
        staying = {rank for rank in self.members if rank.host not in names}
        self.cluster.wait_for_step("the others went on", lambda ranks: set(ranks) == staying)

    def heals(self, nodes):
        for node in nodes:
            node.host.unblock()
        self.cluster.stop(self.cluster.wait_for_all())

    def split(self, smaller):
        larger = ",".join(node.address for node in self.cluster.nodes if node not in smaller)
        for node in smaller:
            node.host.block(["in", "out"], larger)
        self.goes_on_without(smaller)
        why = "this node reaches no majority of the voters, nodes 0-4, so it stops its ranks"
        for node in smaller:
            self.cluster.wait("it said why", lambda _, node=node: why in node.log())
            # The shell, the launcher and its supervisor.
            self.cluster.wait("its ranks ended", lambda _, node=node: len(node.processes()) == 3)
        # The record has refused any step of theirs.
        self.goes_on_without(smaller)
        self.heals(smaller)

    def test_the_larger_side_goes_on_without_the_coordinator(self):
        self.split([self.coordinator, self.others[0]])

    def test_the_larger_side_goes_on_with_the_coordinator(self):
        self.split(self.others[:2])

    def test_one_node_that_cannot_hear_the_coordinator_does_not_unseat_it(self):
        deaf = self.others[0]
        deaf.host.block(["in"], self.coordinator.address)
        self.goes_on_without([deaf])
        self.cluster.wait("it said why", lambda _: "reaches no majority" in deaf.log())
        self.heals([deaf])
        self.assertNotIn("has taken over", "".join(node.log() for node in self.cluster.nodes))
