"""State that Redis has lost gives an error, and never a wrong value."""

import socket
import subprocess
import threading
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
WENT_BACK = "it went back to older data"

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


def lose_heartbeats(data):
    return "swallow" if b"\r\nbeat\r\n" in data else None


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

    def test_a_newcomer_does_not_replace_a_damaged_job_that_is_in_use(self):
        redis = Redis(self)
        # So that the rank does not find the damage and go.
        relay = Relay(self, redis.port, lose_heartbeats)
        for part, status in (("members", "REFUSED"), ("job", "PEER_LOST")):
            with self.subTest(part):
                self.connect(relay.address, job=part, rank=0, world_size=2).add("n", 35)
                redis.cli("DEL", key(part, part))
                with fails(self, status, GONE):
                    self.connect(redis.address, job=part, rank=1, world_size=2, timeout_ms=300)
                # As with a short `expire`.
                for other in redis.cli("KEYS", key("*", part)).split():
                    redis.cli("PEXPIRE", other, "5000")
                with fails(self, status, GONE):
                    self.connect(redis.address, job=part, timeout_ms=300)

    def test_a_rank_that_would_start_a_new_run_does_so_in_a_damaged_job(self):
        redis = Redis(self)
        claims = {"size": {"world_size": 4}, "token": {"token": "another" * 4}, "timeout": {}}
        for job, claim in claims.items():
            with self.subTest(job):
                with libpcoord.Store(redis.address, job=job, rank=0, world_size=2) as store:
                    store.set("k", b"v")
                    if job == "timeout":
                        with fails(self, "TIMEOUT", ""):
                            store.barrier("b", timeout_ms=0)
                redis.cli("DEL", key("values", job))
                claim = {"job": job, "rank": 1, "world_size": 2, **claim}
                self.assertEqual(self.connect(redis.address, **claim).list(""), [])

    def test_the_keys_of_a_job_expire_together(self):
        def lives():
            measure = "local t = {} for i, k in ipairs(redis.call('KEYS', '*')) do "
            measure += "t[i] = redis.call('PTTL', k) end return t"
            return [int(life) for life in redis.cli("EVAL", measure, "0").split()]

        def age():
            for name in redis.cli("KEYS", "*").split():
                redis.cli("PEXPIRE", name, "600000")

        redis = Redis(self)
        relay = Relay(self, redis.port, lose_heartbeats)
        with libpcoord.Store(relay.address, world_size=1) as store:
            store.set("k", b"v")
            age()
            store.queue_push("q", b"item")
            self.assertLessEqual(max(lives()), 600_000)
        self.assertGreater(min(lives()), 3_000_000)
        # Nor does a client that finds damage keep the job's name from expiring.
        age()
        redis.cli("DEL", key("values"))
        with fails(self, "PEER_LOST", GONE):
            self.connect(redis.address)
        self.assertLessEqual(max(lives()), 600_000)

    def test_a_snapshot_from_before_a_rank_joined(self):
        redis = Redis(self)
        address = f"{redis.address}?reconnect=60s"
        other = self.connect(address, rank=0, world_size=2)
        redis.cli("SAVE")
        writer = self.connect(address, rank=1, world_size=2)
        writer.add("n", 35)
        redis.go_back()
        for store in (writer, other):
            with fails(self, "PEER_LOST", WENT_BACK):
                store.try_get("n")

    def test_a_snapshot_in_which_the_writer_s_lease_has_run_out(self):
        redis, cut_off = Redis(self), threading.Event()
        relay = Relay(self, redis.port, lambda _: "drop request" if cut_off.is_set() else None)
        writer = self.connect(relay.address, rank=0, world_size=2)
        other = self.connect(f"{redis.address}?reconnect=60s", rank=1, world_size=2)
        writer.add("n", 1)
        redis.cli("SAVE")
        writer.add("n", 34)
        cut_off.set()
        redis.go_back()
        redis.cli("ZADD", key("leases"), "1", "0")
        with fails(self, "PEER_LOST", "its lease ran out"):
            other.barrier("b")
        cut_off.clear()
        for store in (writer, other):
            with fails(self, "PEER_LOST", WENT_BACK):
                store.get("n")

    def test_a_late_reply_does_not_hide_the_loss_of_a_later_write(self):
        held, go_on = threading.Event(), threading.Event()

        def hold(reply):
            if b"\r\n777\r\n" in reply and not held.is_set():
                held.set()
                go_on.wait(PATIENCE)

        redis = Redis(self)
        relay = Relay(self, redis.port, on_reply=hold)
        store = self.connect(f"{relay.address}?reconnect=60s", world_size=1)
        earlier = in_background(store.add, "a", 777)
        self.assertTrue(held.wait(PATIENCE))
        redis.cli("SAVE")
        store.add("n", 35)
        go_on.set()
        earlier.result(PATIENCE)
        redis.go_back()
        with fails(self, "PEER_LOST", WENT_BACK):
            store.add("n", 1)

    def test_a_snapshot_in_which_a_finished_pop_still_waits(self):
        redis = Redis(self)
        store = self.connect(f"{redis.address}?reconnect=60s", world_size=1)
        popped = in_background(store.queue_pop, "q")
        self.await_blocked_calls(redis, 1)
        redis.cli("SAVE")
        with libpcoord.Store(redis.address) as pusher:
            pusher.queue_push("q", b"item")
        popped.result(PATIENCE)
        redis.go_back()
        with fails(self, "PEER_LOST", WENT_BACK):
            store.list("")

    def test_a_late_request_of_a_rank_that_has_gone_is_no_damage(self):
        redis, sent = Redis(self), []
        relay = Relay(self, redis.port, sent.append)

        def send_late_copy():
            with socket.create_connection(("127.0.0.1", redis.port), PATIENCE) as connection:
                connection.sendall(next(data for data in sent if b"\r\nlist\r\n" in data))
                self.assertIn(b"gone", connection.recv(1000))

        with libpcoord.Store(relay.address, world_size=1) as store:
            store.add("n", 35)
            store.list("")
        send_late_copy()
        self.assertEqual(self.connect(redis.address).get("n"), b"35")
        next_run = self.connect(redis.address, world_size=1)
        send_late_copy()
        self.assertEqual(next_run.add("n", 1), 1)

    def test_a_restart_from_an_older_snapshot(self):
        for writes_before in (0, 1):
            redis = Redis(self)
            address = f"{redis.address}?reconnect=60s"
            writer, other = (self.connect(address, rank=rank, world_size=2) for rank in (0, 1))
            for _ in range(writes_before):
                writer.add("n", 1)
            redis.cli("SAVE")
            writer.add("n", 34)
            redis.go_back()
            # The writer makes no call: its heartbeat finds the loss.
            with fails(self, "PEER_LOST", WENT_BACK):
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
        with fails(self, "PEER_LOST", WENT_BACK):
            store.add("n", 1)
