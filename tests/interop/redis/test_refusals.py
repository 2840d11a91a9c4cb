"""A Redis that turns requests away for a while costs no rank, and no request is applied twice."""

import contextlib
import threading

from libpcoord import fails
from peers import PATIENCE, eventually, free_port, in_background
from servers import Case, Redis, Relay, key


@contextlib.contextmanager
def setting(redis, name, value, usual):
    redis.configure(name, value)
    yield
    redis.configure(name, usual)


def no_replicas(redis):
    return setting(redis, "min-replicas-to-write", "1", "0")


def full(redis):
    return setting(redis, "maxmemory", "1", "0")


@contextlib.contextmanager
def failed_snapshot(redis):
    (redis.folder / "dump.rdb").mkdir()
    with setting(redis, "save", "3600 1", ""):
        redis.cli("BGSAVE")
        eventually(lambda: redis.info("rdb_last_bgsave_status") == "err")
        yield


@contextlib.contextmanager
def demoted(redis):
    redis.cli("REPLICAOF", "127.0.0.1", str(free_port()))
    yield
    redis.cli("REPLICAOF", "NO", "ONE")


@contextlib.contextmanager
def without_primary(redis):
    with setting(redis, "replica-serve-stale-data", "no", "yes"), demoted(redis):
        yield


@contextlib.contextmanager
def busy(redis):
    redis.configure("lua-time-limit", "1")
    script = in_background(redis.cli, "EVAL", "while true do end", "0")
    eventually(lambda: "BUSY" in redis.cli("PING"))
    yield
    redis.cli("SCRIPT", "KILL")
    script.result(PATIENCE)


@contextlib.contextmanager
def loading(redis):
    redis.cli("EVAL", "for _ = 1, 300000 do redis.call('INCR', 'filler') end", "0")
    redis.kill()
    redis.command_line += ["--key-load-delay", "20"]
    redis.start()
    eventually(lambda: "LOADING" in redis.cli("GET", "filler"))
    yield
    redis.kill()
    del redis.command_line[-2:]
    redis.start()


class Refusals(Case):
    def outlast(self, outage, word, *server_settings, status="TIMEOUT", timeout_ms=0):
        redis, beats = Redis(self, *server_settings), []
        relay = Relay(self, redis.port, lambda data: beats.append(1) if b"beat" in data else None)
        settings = "?reconnect=2s"
        first = self.connect(relay.address + settings, rank=0, world_size=3)
        second = self.connect(redis.address + settings, rank=1, world_size=3)
        first.add("n", 35)
        first.queue_push("q", b"old")
        gathered = in_background(first.allgather, "x", b"0")
        self.await_blocked_calls(redis, 1)
        with outage(redis):
            beats.clear()
            total = in_background(first.add, "n", 1)
            pushed = in_background(second.queue_push, "q", b"new")
            joined = in_background(self.connect, redis.address, rank=2, world_size=3)
            with fails(self, status, f"it answered: {word}"):
                second.set("refused", b"v", timeout_ms=timeout_ms)
            # The lease's renewal has met it too.
            eventually(lambda: len(beats) >= 2)
            self.assertFalse(total.done() or pushed.done())
        self.assertEqual((total.result(PATIENCE), pushed.result(PATIENCE)), (36, None))
        other = in_background(second.allgather, "x", b"1")
        self.assertEqual(joined.result(PATIENCE).allgather("x", b"2"), b"012")
        self.assertEqual([gathered.result(PATIENCE), other.result(PATIENCE)], [b"012"] * 2)
        self.assertEqual((first.list(""), first.get("n")), ([b"n"], b"36"))
        self.assertEqual([first.queue_pop("q"), first.queue_pop("q")], [b"old", b"new"])
        self.assertEqual(redis.cli("EXISTS", key("queues")), "0")

    def test_too_few_replicas(self):
        redis = Redis(self)
        if not redis.info("redis_version").startswith("6."):
            return self.outlast(no_replicas, "NOREPLICAS")
        # This version lets scripts through.
        with no_replicas(redis):
            self.assertIn("NOREPLICAS", redis.cli("SET", "k", "v"))
            self.assertEqual(self.connect(redis.address, world_size=1).add("n", 1), 1)

    def test_a_failed_snapshot(self):
        self.outlast(failed_snapshot, "MISCONF")

    def test_a_primary_that_is_demoted(self):
        self.outlast(demoted, "READONLY")

    def test_a_replica_without_its_primary(self):
        self.outlast(without_primary, "MASTERDOWN")

    def test_another_script_that_runs_on(self):
        self.outlast(busy, "BUSY")

    def test_loading(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always"]
        # Meanwhile Redis answers only now and then.
        self.outlast(loading, "LOADING", *durable, timeout_ms=1000)

    def test_full_memory(self):
        self.outlast(full, "OOM", status="LIMIT")

    def test_a_server_that_stays_full_keeps_its_members(self):
        redis = Redis(self)
        store = self.connect(redis.address, world_size=1, heartbeat_timeout_ms=3000)
        # A large value that was awaited is freed by the next call.
        awaited = in_background(store.get, "k")
        self.await_blocked_calls(redis, 1)
        self.connect(redis.address).set("k", bytes(5000))
        awaited.result(PATIENCE)
        with full(redis):
            self.assertEqual(store.get("k"), bytes(5000))
            with fails(self, "LIMIT", "OOM"):
                store.set("k", b"w", timeout_ms=-1)
            self.assertEqual(store.get("k"), bytes(5000))
            redis.cli("DEL", key("values"))
            with fails(self, "PEER_LOST", "was evicted"):
                store.get("k")

    def test_every_failure_quotes_redis(self):
        redis = Redis(self)
        store = self.connect(redis.address, world_size=2)
        short_lived = self.connect(redis.address, heartbeat_timeout_ms=1000)
        with failed_snapshot(redis):
            calls = [
                in_background(store.get, "k", timeout_ms=0),
                in_background(store.queue_pop, "q", timeout_ms=0),
                in_background(store.barrier, "b", timeout_ms=0),
                in_background(self.connect, redis.address, timeout_ms=300),
            ]
            with fails(self, "PEER_LOST", "it answered: MISCONF"):
                short_lived.set("k", b"v")
            for call in calls:
                with fails(self, "TIMEOUT", "it answered: MISCONF"):
                    call.result(PATIENCE)

    def test_a_rank_that_leaves_meanwhile_is_not_lost(self):
        redis, tries = Redis(self), []
        relay = Relay(self, redis.port, lambda data: tries.append(1) if b"leave" in data else None)
        leaver = self.connect(f"{relay.address}?reconnect=60s", rank=0, world_size=2)
        other = self.connect(redis.address, rank=1, world_size=2)
        with demoted(redis):
            left = in_background(leaver.shutdown)
            # More than fit into the second that a silent server is given.
            eventually(lambda: len(tries) > 20 or left.done())
        with fails(self, "PEER_LOST", "has left"):
            other.barrier("b")

    def test_a_replica_is_not_read(self):
        redis = Redis(self)
        store = self.connect(redis.address)
        store.set("k", b"v")
        with demoted(redis), fails(self, "TIMEOUT", "it answered: READONLY"):
            store.get("k", timeout_ms=0)
        # A primary's data is current, even while it takes no writes.
        with no_replicas(redis):
            self.assertEqual(store.get("k"), b"v")

    def test_a_replica_that_is_still_empty_does_not_end_the_job(self):
        redis, empty = Redis(self), Redis(self, "--replicaof", "127.0.0.1", free_port())
        relay = Relay(self, redis.port)
        store = self.connect(f"{relay.address}?reconnect=60s", world_size=1)
        store.add("n", 35)
        relay.port = empty.port
        redis.cli("CLIENT", "KILL", "TYPE", "normal")
        with fails(self, "TIMEOUT", "it answered: READONLY"):
            store.set("k", b"v", timeout_ms=300)
        relay.port = redis.port
        self.assertEqual(store.add("n", 1), 36)

    def test_a_pop_that_was_turned_away_takes_no_item_later(self):
        redis = Redis(self)
        store = self.connect(redis.address)
        store.queue_push("q", b"item")
        with demoted(redis), fails(self, "TIMEOUT", "READONLY"):
            store.queue_pop("q", timeout_ms=0)
        # The record of the call, once it has been withdrawn.
        eventually(lambda: "timeout" in redis.cli("--no-raw", "HVALS", key("calls")))
        self.assertEqual(store.queue_pop("q"), b"item")

    def test_an_item_that_was_popped_too_late_goes_back_into_a_full_server(self):
        redis, go_on = Redis(self), threading.Event()
        relay = Relay(self, redis.port, on_reply=lambda it: b"first" in it and go_on.wait(PATIENCE))
        store = self.connect(relay.address)
        store.queue_push("q", b"first")
        with full(redis):
            with fails(self, "TIMEOUT", "queue"):
                store.queue_pop("q", timeout_ms=0)
            self.assertEqual(redis.cli("EXISTS", key("queues")), "0")
            go_on.set()
            eventually(lambda: redis.cli("EXISTS", key("queues")) == "1")
        self.assertEqual(store.queue_pop("q"), b"first")

    def test_a_wait_follows_a_planned_fail_over(self):
        primary = Redis(self, "--repl-diskless-sync-delay", "0")
        replica = Redis(self, "--replicaof", "127.0.0.1", primary.port)
        relay = Relay(self, primary.port)
        popper = self.connect(f"{relay.address}?reconnect=400ms")
        popper.add("n", 35)
        popped = in_background(popper.queue_pop, "q", timeout_ms=-1)
        self.await_blocked_calls(replica, 1)
        # The old primary becomes a replica, and keeps its connections.
        self.assertEqual(primary.cli("FAILOVER"), "OK")
        eventually(lambda: replica.info("role") == "master")
        self.connect(replica.address).queue_push("q", b"item")
        relay.port = replica.port
        self.assertEqual(popped.result(PATIENCE), b"item")
        self.assertEqual(popper.add("n", 1), 36)
