"""State that Redis has lost gives an error, and never a wrong value."""

import subprocess
from ctypes import c_void_p

import libpcoord
from libpcoord import fails
from peers import PATIENCE, eventually, in_background
from servers import Case, Redis, Relay, key

# The keys of `busy_job`. Only a subgroup's is not among them.
PARTS = ["job", "values", "index", "queues", "calls", "parked", "waiters", "results", "rounds"]
PARTS += ["arrivals", "members", "leases", "events"]
POLICIES = [f"{keys}-{by}" for keys in ("volatile", "allkeys") for by in ("lru", "lfu", "random")]
POLICIES += ["volatile-ttl"]
GONE = "it no longer holds the job"

CALLS = [
    lambda store: store.add("n", 1),
    lambda store: store.try_get("n"),
    lambda store: store.get("n"),
    lambda store: store.compare_set("n", None, b"1"),
    lambda store: store.append("n", b"1"),
    lambda store: store.list(""),
    lambda store: store.queue_pop("q"),
    lambda store: store.queue_push("q", b"item"),
]


def busy_job(case, redis, job, library=libpcoord):
    """Two of three ranks, a client for each of `CALLS`, and two calls that wait."""
    address = f"{redis.address}?reconnect=200ms"
    first = case.connect(address, library, job=job, rank=0, world_size=3)
    second = case.connect(address, job=job, rank=1, world_size=3)
    clients = [case.connect(redis.address, job=job) for _ in CALLS]
    large = in_background(case.connect(redis.address, job=job).get, "large")
    case.await_blocked_calls(redis, 1, job)
    first.set("large", bytes(5000))
    large.result(PATIENCE)
    first.add("n", 35)
    first.queue_push("q", b"item")
    waits = [in_background(second.barrier, "b"), in_background(second.get, "never")]
    case.await_blocked_calls(redis, 2, job)
    return first, clients, waits


class Damage(Case):
    def test_any_one_key_that_goes_fails_every_call(self):
        # As on a managed server.
        redis = Redis(self, "--rename-command", "CONFIG", "")
        for turn, part in enumerate(PARTS):
            with self.subTest(part):
                first, clients, waits = busy_job(self, redis, part)
                if part == "events":
                    first.shutdown()
                    waits.pop(0).exception(PATIENCE)
                self.assertEqual(redis.cli("DEL", key(part, part)), "1")
                cause = "keys were evicted" if part == "job" else f"{key(part, part)} was evicted"
                # Each kind of call gets to be the first.
                for index, client in enumerate(clients):
                    with fails(self, "PEER_LOST", cause):
                        CALLS[(index + turn) % len(CALLS)](client)
                for wait in waits:
                    with fails(self, "PEER_LOST", "set maxmemory-policy noeviction"):
                        wait.result(PATIENCE)
                with fails(self, "PEER_LOST", f"delete {key('*', part)}"):
                    self.connect(redis.address, job=part)

    def test_the_key_of_the_subgroups(self):
        redis = Redis(self)
        store = self.connect(redis.address, world_size=1)
        store._call("split", ["s", 0, 0], c_void_p())
        redis.cli("DEL", key("groups"))
        with fails(self, "PEER_LOST", f"{key('groups')} was evicted"):
            store.barrier("b")

    def test_a_counter_never_falls_under_eviction(self):
        for policy in POLICIES:
            with self.subTest(policy):
                redis = Redis(self, "--maxmemory-policy", policy)
                store = self.connect(redis.address, world_size=1)
                self.assertEqual(store.add("n", 35), 35)
                redis.configure("maxmemory", str(int(redis.info("used_memory")) + 500_000))
                with fails(self, "PEER_LOST", "set maxmemory-policy noeviction"):
                    for total in range(36, 1000):
                        # Another tenant, whose keys last longer and are used more.
                        fill = "for i = 1, 200 do local k = ARGV[1] .. ' ' .. i; "
                        fill += "redis.call('SETEX', k, 99999, string.rep('x', 500)); "
                        fill += "for _ = 1, 50 do redis.call('GET', k) end end"
                        redis.cli("EVAL", fill, "0", str(total))
                        self.assertEqual(store.add("n", 1), total)
                self.assertNotEqual(redis.info("evicted_keys"), "0")

    def test_a_key_that_expires_early(self):
        redis = Redis(self)
        with libpcoord.Store(redis.address) as store:
            store.add("n", 35)
        redis.cli("PEXPIRE", key("values"), "1")
        eventually(lambda: redis.cli("EXISTS", key("values")) == "0")
        for _ in range(2):
            command = [libpcoord.BUILD / "bin/pcoord", "get", "--store", redis.address, "n"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
            self.assertEqual(done.stdout, "")
            self.assertIn(f"{key('values')} was evicted, deleted or expired", done.stderr)
        redis.cli("DEL", *redis.cli("KEYS", key("*")).split())
        self.assertEqual(self.connect(redis.address).add("n", 1), 1)

    def test_a_job_whose_keys_are_expiring_in_turn_is_over(self):
        redis = Redis(self)
        for part in ("job", "values"):
            with libpcoord.Store(redis.address, job=part) as store:
                store.add("n", 35)
            redis.cli("DEL", key(part, part))
            for other in redis.cli("KEYS", key("*", part)).split():
                redis.cli("PEXPIRE", other, "4000")
            self.assertEqual(self.connect(redis.address, job=part).list(""), [])

    def test_a_server_that_is_emptied(self):
        redis = Redis(self)
        for empty in (lambda: redis.cli("FLUSHALL"), lambda: (redis.kill(), redis.start())):
            _, clients, waits = busy_job(self, redis, "")
            empty()
            # A newcomer makes the job again, which must not pass for the old one.
            with libpcoord.Store(redis.address) as newcomer:
                self.assertEqual(newcomer.list(""), [])
            for call, client in zip(CALLS, clients, strict=True):
                with fails(self, "PEER_LOST", f"{GONE}: it was restarted or flushed"):
                    call(client)
            for wait in waits:
                with fails(self, "PEER_LOST", GONE):
                    wait.result(PATIENCE)

    def test_a_new_run_replaces_a_damaged_one(self):
        redis = Redis(self)
        for part in ("job", "values", "members", "leases"):
            with self.subTest(part):
                failed = self.connect(redis.address, job=part, world_size=2)
                failed.add("n", 35)
                redis.cli("DEL", key(part, part))
                with fails(self, "PEER_LOST", GONE):
                    failed.add("n", 1)
                eventually(lambda: not redis.cli("PUBSUB", "CHANNELS"))
                with libpcoord.Store(redis.address, job=part, world_size=2) as store:
                    self.assertEqual(store.add("n", 1), 1)

    def test_a_late_rank_is_not_given_an_empty_job(self):
        redis = Redis(self)
        with libpcoord.Store(redis.address, rank=0, world_size=2) as store:
            store.add("n", 35)
        redis.cli("DEL", key("values"))
        with fails(self, "PEER_LOST", f"{key('values')} was evicted"):
            self.connect(redis.address, rank=1, world_size=2)

    def test_a_restart_from_an_older_snapshot(self):
        for writes_before in (0, 1):
            redis = Redis(self)
            address = f"{redis.address}?reconnect=60s"
            writer, other = (self.connect(address, rank=rank, world_size=2) for rank in (0, 1))
            for _ in range(writes_before):
                writer.add("n", 1)
            redis.cli("SAVE")
            writer.add("n", 34)
            redis.kill()
            redis.start()
            # The writer makes no call: its heartbeat finds the loss.
            with fails(self, "PEER_LOST", "it went back to older data"):
                other.get("never")

    def test_a_fail_over_to_a_replica_that_lags(self):
        primary = Redis(self, "--repl-diskless-sync-delay", "0")
        replica = Redis(self, "--replicaof", "127.0.0.1", primary.port)
        relay = Relay(self, primary.port)
        store = self.connect(relay.address)
        store.add("n", 1)
        eventually(lambda: replica.cli("HGET", key("values"), "n") == "1")
        replica.cli("REPLICAOF", "NO", "ONE")
        self.assertEqual(store.add("n", 34), 35)
        relay.port = replica.port
        primary.kill()
        with fails(self, "PEER_LOST", "it went back to older data"):
            store.add("n", 1)
