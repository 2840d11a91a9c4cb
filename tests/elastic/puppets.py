"""Jobs of puppet.c, whose every call the test orders, so that it decides what happens first."""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import time
from pathlib import Path
from types import SimpleNamespace

from launching import BUILD, PATIENCE, NodesTest, has_ended

COMMIT, REJOIN, STOP = 1, 2, 4
# A bus's transports.
LOCAL, TCP = 1, 2
# PCOORD_NO_RANK and PCOORD_NO_STEP.
NONE = -1
REJOINING = "--restart", "rejoin", "--backoff", "0"
# A limit that a test runs into. What must beat it is a few round trips.
SHORT = "2s"


def eventually(look):
    """For what sends no event. Returns the first true result."""
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return found


class Puppet:
    def __init__(self, connection, launcher):
        connection.settimeout(PATIENCE)
        self.connection, self.launcher = connection, launcher
        self.stream = connection.makefile()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid = struct.unpack("3i", credentials)[0]
        self.env = dict(line.split("=", 1) for line in iter(self._read, ""))
        self.unread = []
        self.info = None

    def _read(self):
        with contextlib.suppress(TimeoutError, ConnectionResetError):
            if line := self.stream.readline():
                return line.removesuffix("\n")
        raise AssertionError(f"pid {self.pid} did not answer, after:\n{self.launcher.so_far()}")

    def hear(self, start):
        """The rest of the next line that starts so."""
        while not (found := [line for line in self.unread if line.startswith(start)]):
            self.unread.append(self._read())
        self.unread.remove(found[0])
        return found[0].removeprefix(start)

    def tell(self, *words):
        self.connection.sendall(" ".join(map(str, words)).encode() + b"\n")
        return self

    def answer(self, status="OK", *parts, of=""):
        """With of="&", that to an order on another thread."""
        actual, _, text = self.hear(f"{of}PCOORD_").partition(" ")
        is_right = actual.removeprefix("ERR_") == status and all(part in text for part in parts)
        assert is_right, f"{actual} {text!r}, not {status} {parts}:\n{self.launcher.so_far()}"
        return text

    def do(self, *words):
        return self.tell(*words).answer()

    def verdict(self):
        return int(self.answer())

    def entered(self):
        self.info = SimpleNamespace(**json.loads(self.answer()))
        return self.info

    def signal(self, number):
        os.kill(self.pid, number)

    def freeze(self):
        freeze(self.pid)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def ended(self):
        assert has_ended(self.pid), f"pid {self.pid} runs on, after:\n{self.launcher.so_far()}"

    def kill(self):
        self.signal(signal.SIGKILL)
        self.ended()

    def close(self):
        self.stream.close()
        self.connection.close()


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    states = Path(f"/proc/{pid}/task")
    eventually(lambda: all(") T " in stat.read_text() for stat in states.glob("*/stat")))


def holdings(pid):
    """Its descriptors and its threads."""
    return len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task"))


def tell(ranks, *words):
    for rank in ranks:
        rank.tell(*words)
    return ranks


def do(ranks, *words):
    return [rank.answer() for rank in tell(ranks, *words)]


def verdicts(ranks):
    return [rank.verdict() for rank in ranks]


def vote(ranks, step):
    """The verdict, which must be the same for all."""
    [verdict] = set(verdicts(tell(ranks, "yes", step)))
    return verdict


def entered(ranks):
    """Waits until these are the whole of one generation, and returns them in rank order."""
    infos = [rank.entered() for rank in ranks]
    shared = "generation", "world_size", "step", "donor", "stale_ranks", "previous_ranks"
    for info in infos:
        assert all(getattr(info, name) == getattr(infos[0], name) for name in shared), infos
        assert info.previous_rank == info.previous_ranks[info.rank], info
    assert sorted(info.rank for info in infos) == list(range(infos[0].world_size)), infos
    return sorted(ranks, key=lambda rank: rank.info.rank)


def join(ranks):
    return entered(tell(ranks, "join"))


def rejoin(ranks, step, newcomers=()):
    """The newcomers are in their join already."""
    return entered([*tell(ranks, "rejoin", step), *newcomers])


def vote_until_rejoin(ranks, step):
    """The launcher's call for a rejoin takes a moment. Returns the step that it came with."""
    while (verdict := vote(ranks, step)) == COMMIT:
        step += 1
    assert verdict == COMMIT | REJOIN, verdict
    return step


def finish(ranks, *launchers):
    tell(ranks, "exit", 0)
    for launcher in launchers:
        launcher.ends_with(0)


class ElasticTest(NodesTest):
    def listen(self):
        """A socket for puppets to call."""
        listener = socket.socket(socket.AF_UNIX)
        self.addCleanup(listener.close)
        listener.bind(str(self.folder / f"orders-{listener.fileno()}"))
        listener.listen()
        listener.settimeout(PATIENCE)
        return listener

    def start(self, *flags, **options):
        """A launcher of puppets."""
        listener = self.listen()
        launcher = self.launch(
            *flags, "--", BUILD / "bin/puppet", listener.getsockname(), **options
        )
        launcher.listener = listener
        return launcher

    def started(self, launcher, count=1):
        """The next processes that it starts, by local rank."""
        try:
            ranks = [Puppet(launcher.listener.accept()[0], launcher) for _ in range(count)]
        except TimeoutError:
            self.fail(f"{count} more did not start, after:\n{launcher.so_far()}")
        for rank in ranks:
            self.addCleanup(rank.close)
        return sorted(ranks, key=lambda rank: int(rank.env.get("LOCAL_RANK", 0)))

    def assert_starts_nothing(self, launcher):
        self.assertEqual(select.select([launcher.listener], [], [], 0)[0], [])

    def newcomers(self, launcher, count=1):
        return tell(self.started(launcher, count), "join")

    def job(self, size, *flags):
        """One node under --restart rejoin, and its ranks, which have joined."""
        launcher = self.start("-n", size, *REJOINING, *flags)
        return launcher, join(self.started(launcher, size))

    def add_node(self, *flags, **options):
        return self.start("--rdzv-endpoint", f"127.0.0.1:{self.port}", *flags, **options)

    def cluster(self, count, *flags, **options):
        """Launchers, of which the first is the coordinator."""
        first = self.add_node(*flags, **options)
        eventually(self.is_listening)
        return [first, *(self.add_node(*flags, **options) for _ in range(count - 1))]

    def is_listening(self):
        rows = [row.split() for name in ("tcp", "tcp6") for row in read_lines(f"/proc/net/{name}")]
        return any(row[1].endswith(f":{self.port:04X}") and row[3] == "0A" for row in rows)

    def all_started(self, nodes, count=1):
        return [rank for node in nodes for rank in self.started(node, count)]

    def status(self, launcher):
        return json.loads(self.pcoord("status", "--json", launcher.pid).stdout)["jobs"][0]

    def await_waiting(self, launcher, count):
        """Until so many newcomers have told the coordinator that they wait."""

        def states():
            return [newcomer["state"] for newcomer in self.status(launcher)["newcomers"]]

        eventually(lambda: states() == ["waiting"] * count)

    def await_state(self, launcher, rank, state):
        eventually(lambda: self.status(launcher)["ranks"][rank]["state"] == state)


class RangeTest(ElasticTest):
    def nodes_and_ranks(self, count, sizes, *flags, each=1):
        """Both are in rank order."""
        self.flags = "--nnodes", sizes, "-n", each, *REJOINING, *flags
        ranks = join(self.all_started(self.cluster(count, *self.flags), each))
        return [rank.launcher for rank in ranks[::each]], ranks

    def await_voters(self, launcher, count):
        eventually(lambda: len(self.status(launcher)["voters"]) == count)

    def nodes_with_voters(self, count, *args):
        nodes, ranks = self.nodes_and_ranks(count, *args)
        for node in nodes:
            self.await_voters(node, count if count % 2 else count - 1)
        return nodes, ranks

    def spare(self, coordinator):
        node = self.add_node(*self.flags)
        for launcher in coordinator, node:
            launcher.expect("waits as a spare")
        return node

    def drain(self, staying, leaving, step=1):
        step = vote_until_rejoin(staying + leaving, step)
        tell(leaving, "rejoin", step)
        rejoin(staying, step)
        for rank in leaving:
            rank.answer("DONE")
        self.assertEqual((staying[0].info.step, staying[0].info.stale_ranks), (step, 0))
        self.assertEqual(vote(staying, step + 1), COMMIT)
        tell(leaving, "exit", 0)


def read_lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []
