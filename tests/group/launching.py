"""Runs `pcoord run` as a user would, and waits for it by events."""

import fcntl
import json
import os
import queue
import re
import select
import signal
import socket
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

BUILD = Path(os.environ["PCOORD_BUILD"])
PCOORD = str(BUILD / "bin/pcoord")
ACTOR = str(BUILD / "bin/actor")
PATIENCE = 60

# The tests may themselves run in a Slurm step or a pod.
ENGINES = (
    "SLURM_",
    "PET_",
    "TORCH",
    "PCOORD_",
    "JOB_COMPLETION_",
    "MASTER_",
    "OMP_NUM",
    "NO_COLOR",
)
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(ENGINES)}


def actor(script):
    return ["--", ACTOR, *script.split()]


def shell(script):
    return ["--", "sh", "-c", script]


def has_ended(pid, timeout=PATIENCE):
    try:
        pidfd = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    with os.fdopen(pidfd) as file:
        return bool(select.select([file], [], [], timeout)[0])


class Launcher:
    """A running `pcoord run`, with stdout and stderr as one stream of lines."""

    def __init__(self, report_path, *args, env=None, prefix=(), **options):
        self.report_path = report_path
        report = ["--report", report_path] if report_path else []
        self.process = subprocess.Popen(
            [*prefix, PCOORD, "run", *report, *map(str, args)],
            env={**ENVIRONMENT, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **{"stdin": subprocess.DEVNULL, **options},
        )
        self.pid = self.process.pid
        self.lines = []
        self.unread = queue.SimpleQueue()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with self.process.stdout as stream:
            for line in stream:
                self.unread.put(line.decode(errors="replace").removesuffix("\n"))
        self.unread.put(None)

    def _next_line(self):
        try:
            line = self.unread.get(timeout=PATIENCE)
        except queue.Empty:
            raise AssertionError(f"the launcher went quiet after:\n{self.text}") from None
        if line is not None:
            self.lines.append(line)
        return line

    @property
    def text(self):
        return "\n".join(self.lines)

    def so_far(self):
        """All that it has written, without waiting."""
        while not self.unread.empty():
            if self._next_line() is None:
                self.unread.put(None)
                break
        return self.text

    def find(self, pattern):
        return re.findall(pattern, self.text, re.MULTILINE)

    def expect(self, pattern, count=1):
        """Waits until the output has this many matches, and returns them."""
        while len(self.find(pattern)) < count:
            assert self._next_line() is not None, f"no {count} x {pattern!r} in:\n{self.text}"
        return self.find(pattern)

    def pids(self, count):
        """The pids that the ranks have printed, by rank."""
        return {int(r): int(pid) for r, pid in self.expect(r"^\[(\d+)\] pid (\d+)", count)}

    def supervisor(self, rank_pid):
        return int(Path(f"/proc/{rank_pid}/stat").read_text().rpartition(")")[2].split()[1])

    def signal(self, number):
        self.process.send_signal(number)

    def ends_with(self, code):
        while self._next_line() is not None:
            pass
        actual = self.process.wait(PATIENCE)
        assert actual == code, f"exit code {actual}, not {code}, after:\n{self.text}"
        return self

    @property
    def report(self):
        return json.loads(self.report_path.read_text())

    @property
    def cause(self):
        return self.report["cause"]

    @property
    def outcomes(self):
        return [rank["outcome"] for rank in self.report["ranks"]]

    def kill(self):
        self.process.kill()
        self.process.wait()


class LaunchTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.launches = 0

    def launch(self, *args, report=True, **options):
        self.launches += 1
        path = self.folder / f"report-{self.launches}.json"
        launcher = Launcher(path if report else None, *args, **options)
        self.addCleanup(launcher.kill)
        return launcher

    def pcoord(self, *args, env=None, **options):
        return subprocess.run(
            [PCOORD, *map(str, args)],
            env={**ENVIRONMENT, **(env or {})},
            capture_output=True,
            timeout=PATIENCE,
            check=False,
            **{"text": True, **options},
        )

    def hold_up_exec(self, program):
        """An exec of it waits until the file that this returns is closed."""
        self.addCleanup(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
        lease = Path(program).open("rb")
        self.addCleanup(lease.close)
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        return lease

    def reserve_port(self):
        """A port that only a listener who asks for it by number can get, on any address.

        A launcher also listens at the address that it calls from, so one address is not enough to
        keep tests apart. The holder itself never listens.
        """
        holder = socket.socket()
        self.addCleanup(holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        return holder.getsockname()[1]


class NodesTest(LaunchTest):
    def setUp(self):
        super().setUp()
        self.port = self.reserve_port()

    def node(self, rank, *args, of=2, port=None, **options):
        place = ["--nnodes", of, "--master-addr", "127.0.0.1", "--master-port", port or self.port]
        return self.launch(*place, "--node-rank", rank, *args, **options)

    def nodes(self, *args, of=2, **options):
        return [self.node(rank, *args, of=of, **options) for rank in range(of)]
