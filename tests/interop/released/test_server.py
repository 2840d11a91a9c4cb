"""Today's clients on the first release's server, and the reverse."""

import math
import unittest

import libpcoord
from first_release import released
from libpcoord import Store, fails
from peers import on_each


class EitherServer(unittest.TestCase):
    def check(self, server, client):
        address = self.enterContext(server.Server(token="secret")).address
        with self.assertRaisesRegex(client.Error, "REFUSED"):
            client.Store(address, token="wrong")
        first, second = stores = [
            self.enterContext(client.Store(address, token="secret", rank=rank, world_size=2))
            for rank in range(2)
        ]
        large = bytes(range(256)) * 8192
        first.set("k", large)
        first.append("k", b"end")
        self.assertEqual((second.get("k"), second.try_get("absent")), (large + b"end", None))
        self.assertEqual([store.add("n", 21) for store in stores], [21, 42])
        self.assertEqual(first.compare_set("n", b"42", b"mine"), (True, b"mine"))
        self.assertEqual(second.compare_set("n", b"42", b"late"), (False, b"mine"))
        self.assertEqual(second.list(""), [b"k", b"n"])
        first.queue_push("q", b"item")
        self.assertEqual(second.queue_pop("q"), b"item")
        self.assertEqual(on_each(stores, lambda s: s.broadcast("b", 1, b"%d" % s.rank)), [b"1"] * 2)
        self.assertEqual(on_each(stores, lambda s: s.allgather("g", b"%d" % s.rank)), [b"01"] * 2)
        with self.assertRaisesRegex(client.Error, "TIMEOUT.*rank 1"):
            first.barrier("all", timeout_ms=0)
        on_each(stores, lambda store: store.barrier("all"))
        second.shutdown()
        with self.assertRaisesRegex(client.Error, "PEER_LOST.*rank 1 .* has left"):
            first.barrier("all")

    def test_the_released_client_on_todays_server(self):
        self.check(server=libpcoord, client=released)

    def test_todays_client_on_the_released_server(self):
        self.check(server=released, client=libpcoord)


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
