"""Today's clients on the first release's server."""

import math
import unittest

from first_release import released
from libpcoord import Store, fails
from peers import on_each


class ReleasedServer(unittest.TestCase):
    def setUp(self):
        address = self.enterContext(released.Server()).address
        self.stores = [self.enterContext(Store(address, rank=r, world_size=3)) for r in range(3)]

    def test_an_allreduce_is_still_exact(self):
        terms = [1e300, 0.1, -1e300]
        for count in (8192, 0, 1):
            sums = on_each(self.stores, lambda s, n=count: s.allreduce("x", [terms[s.rank]] * n))
            self.assertEqual(sums, [[math.fsum(terms)] * count] * 3)

    def test_a_mismatch_fails_all_ranks_and_a_timeout_names_the_absent(self):
        def disagree(store):
            odd = store.rank == 2
            with fails(self, "INVALID", "but rank 2 called allreduce (max of float64[1])"):
                store.allreduce("x", [1], "max" if odd else "sum")
            with fails(self, "INVALID", "sent as an allgather"):
                store.allreduce("x", [1] * (1 + odd))
            return store.allreduce("x", [store.rank], "max")

        self.assertEqual(on_each(self.stores, disagree), [[2]] * 3)
        with fails(self, "TIMEOUT", "ranks 1-2 of 3"):
            self.stores[0].allreduce("x", [1], timeout_ms=0)

    def test_a_watch_is_refused_and_the_rank_stays(self):
        with fails(self, "UNSUPPORTED", "the server is too old to watch keys"):
            self.stores[0].watch("p/")
        on_each(self.stores, lambda store: store.barrier("b"))
