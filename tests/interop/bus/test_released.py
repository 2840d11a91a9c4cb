"""Nodes with the library of the first release, linked to nodes with today's."""

import itertools
import tempfile
from pathlib import Path

from hosts import run
from parties import Case, Filter
from peers import eventually, freeze

LIBRARY = Path(__file__).resolve().parents[3] / ".tools/released/lib/libpcoord.so"


class Released(Case):
    def setUp(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "libpcoord.so.0").symlink_to(LIBRARY)
        self.old = {"LD_LIBRARY_PATH": folder}

    def mixed_pair(self, old):
        pair = self.pair(variables=[self.old if index == old else {} for index in (0, 1)])
        self.assertEqual(
            [pair[old].ask("release"), pair[1 - old].ask("release")], ["first", "today's"]
        )
        return pair

    def test_either_calls_and_either_leaves(self):
        for old, leaver in itertools.product((0, 1), repeat=2):
            with self.subTest(old=old, leaver=leaver):
                pair = self.mixed_pair(old)
                pair[leaver].do("emit", 100, 65536)
                pair[leaver].do("leave")
                pair[1 - leaver].do("take", 100)
                self.assertEqual(pair[1 - leaver].ask("take", 1), f"node {leaver} left")

    def test_a_broken_link_is_a_loss_and_nobody_calls_again(self):
        pairs = [self.mixed_pair(old) for old in (0, 1)]
        network = Filter(self)
        network.begin("reject with tcp reset")
        for pair in pairs:
            self.all_do(pair, "emit", 1, 8)
            for index, party in enumerate(pair):
                self.assertRegex(
                    party.ask("take", 1), f"^node {1 - index} was lost: its conn[^,]*$"
                )
        self.assertEqual(network.calls(), 0)

    def test_ranks_find_each_other_whichever_comes_first(self):
        for topology, old, first in itertools.product(("mesh", "star"), (0, 1), (0, 1)):
            with self.subTest(topology, old=old, first=first):
                ranks = self.job([self.old if rank == old else {} for rank in (0, 1)])
                ranks[first].order("open", topology, 0, 0)
                owner = f"pid={ranks[first].process.pid},"
                eventually(lambda owner=owner: owner in run("ss", "-Htlnp"))
                ranks[1 - first].do("open", topology, 0, 0)
                self.assertEqual(ranks[first].answer(), "")
                self.exchange(ranks)

    def test_several_late_leaves_find_a_centre_of_the_first_release(self):
        centre, *leaves = self.job([self.old, *[{}] * 5])
        centre.order("open", "star", 0, 0)
        eventually(lambda: f"pid={centre.process.pid}," in run("ss", "-Htlnp"))
        self.all_do(leaves, "open", "star", 0, 0)
        self.assertEqual(centre.answer(), "")
        self.all_do(leaves, "emit", 1, 8)
        centre.do("take", 5)

    def test_the_job_says_that_a_frozen_rank_of_the_first_release_is_lost(self):
        for topology in ("mesh", "star"):
            old, new = self.job([self.old, {}], "--heartbeat-timeout", "3s")
            self.all_do([old, new], "open", topology, 0, 0)
            freeze(old.process)
            self.assertRegex(new.ask("take", 1), "rank 0 was lost: .*heartbeat")
