"""The library of the first release and today's, on the same data."""

import libpcoord
from first_release import released
from libpcoord import fails
from peers import PATIENCE, on_each
from servers import Case, Redis, key
from test_damage import CALLS, GONE, PARTS, busy_job


class Released(Case):
    def test_what_one_stored_opens_whole_in_the_other(self):
        for writer, reader in ((released, libpcoord), (libpcoord, released)):
            redis = Redis(self)
            with writer.Store(redis.address, rank=0, world_size=2) as store:
                store.set("large", bytes(5000))
                store.add("n", 35)
                store.queue_push("q", b"first")
                store.queue_push("q", b"second")
            store = self.connect(redis.address, reader, rank=1, world_size=2)
            self.assertEqual(store.list(""), [b"large", b"n"])
            self.assertEqual((store.get("large"), store.add("n", 1)), (bytes(5000), 36))
            self.assertEqual([store.queue_pop("q"), store.queue_pop("q")], [b"first", b"second"])
            with self.assertRaisesRegex(reader.Error, "rank 0 .* has left"):
                store.barrier("b")
            # So they were two libraries.
            self.assertEqual(redis.info("number_of_cached_scripts"), "2")

    def test_they_share_a_job_and_empty_each_other_s_keys(self):
        def run(store):
            items = []
            for step in range(10):
                store.add("n", 1)
                mine = bytes([step]) * (1 if step % 2 else 5000)
                self.assertEqual(store.allgather("x", mine), mine * 2)
                if step % 2 == store.rank:
                    store.queue_push("q", bytes([step]))
                else:
                    items.append(store.queue_pop("q"))
            return items

        for libraries in ((released, libpcoord), (libpcoord, released)):
            redis = Redis(self)
            address = f"{redis.address}?reconnect=1s"
            watchers = [self.connect(address, library) for library in libraries]
            # The first to come starts each run, and deletes the keys of the one before.
            for order in (libraries, libraries[::-1], libraries):
                stores = [
                    self.connect(address, library, rank=rank, world_size=2)
                    for rank, library in enumerate(order)
                ]
                items = sorted(sum(on_each(stores, run), []))
                self.assertEqual(items, [bytes([step]) for step in range(10)])
                for store in stores:
                    store.shutdown()
                self.assertEqual([watcher.get("n") for watcher in watchers], [b"20"] * 2)

    def test_a_visit_of_a_released_client_is_no_damage(self):
        redis = Redis(self)
        store = self.connect(redis.address, world_size=1)
        store.queue_push("q", b"item")
        with released.Store(redis.address) as visitor:
            self.assertEqual(visitor.queue_pop("q"), b"item")
        self.assertEqual(store.add("n", 1), 1)

    def test_a_shared_job_that_loses_a_key_ends_for_both(self):
        redis = Redis(self)
        # Nothing shows that a job had queues; events and results matter only to who has some.
        for part in sorted(set(PARTS) - {"queues", "events", "results"}):
            with self.subTest(part):
                old, clients, waits = busy_job(self, redis, part, released)
                redis.cli("DEL", key(part, part))
                for wait in waits:
                    with fails(self, "PEER_LOST", GONE):
                        wait.result(PATIENCE)
                with fails(self, "PEER_LOST", GONE):
                    CALLS[0](clients[0])
                with self.assertRaisesRegex(released.Error, "PEER_LOST"):
                    old.add("n", 1)
