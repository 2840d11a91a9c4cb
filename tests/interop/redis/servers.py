"""A real Redis or Valkey, and a relay in front of it that can cut connections."""

import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

import libpcoord
from peers import PATIENCE, eventually, free_port, in_background, is_listening, start

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = os.environ.get("REDIS_SERVER", "redis-server")


def key(part, job=""):
    return f"pcoord:1:{{{job}}}:{part}"


class Case(unittest.TestCase):
    def connect(self, address, library=libpcoord, **options):
        return self.enterContext(library.Store(address, **options))

    def await_blocked_calls(self, redis, count, job=""):
        eventually(lambda: redis.cli("HLEN", key("parked", job)) == str(count))


class Redis:
    def __init__(self, case, *settings):
        self.case, self.port = case, free_port()
        self.address = f"redis://127.0.0.1:{self.port}"
        self.folder = Path(case.enterContext(tempfile.TemporaryDirectory()))
        self.command_line = [PROGRAM, "--bind", "127.0.0.1", "--port", self.port]
        self.command_line += ["--dir", self.folder, "--save", "", *settings]
        self.start()

    def start(self):
        self.process = start(self.case, self.command_line, stdout=subprocess.DEVNULL)
        eventually(lambda: is_listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def go_back(self):
        """To the data of the last SAVE."""
        self.kill()
        self.start()

    def cli(self, *words):
        command = ["redis-cli", "-p", str(self.port), *words]
        done = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE)
        return done.stdout.decode().strip()

    def configure(self, name, value):
        self.case.assertEqual(self.cli("CONFIG", "SET", name, value), "OK")

    def info(self, field):
        lines = self.cli("INFO", "everything").splitlines()
        return next(line.partition(":")[2] for line in lines if line.startswith(f"{field}:"))


class Relay:
    """Asks `fate(bytes)` about what a client sends. The answers that do not pass it on intact:

    "drop request": cut the connection before the server sees it;
    "drop reply": cut the connection once the server has answered;
    "swallow": lose it, and leave the connection open.

    New connections go to `port`, which can be changed. A reply waits for `on_reply(bytes)`.
    """

    def __init__(self, case, port, fate=lambda data: None, on_reply=lambda data: None):
        self.port, self.fate, self.on_reply, self.cuts = port, fate, on_reply, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"redis://127.0.0.1:{self.listener.getsockname()[1]}"
        case.addCleanup(self.listener.close)
        case.addCleanup(hang_up, self.listener)
        in_background(self.accept)

    def accept(self):
        while True:
            in_background(self.serve, self.listener.accept()[0], self.port)

    def serve(self, client, port):
        doomed = threading.Event()
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = in_background(self.pass_replies, server, client, doomed)
            with contextlib.suppress(OSError):
                self.pass_requests(client, server, doomed)
            hang_up(client, server)
            replies.exception()

    def pass_requests(self, client, server, doomed):
        while data := client.recv(1 << 20):
            fate = self.fate(data)
            self.cuts += fate is not None
            if fate == "drop request":
                return
            if fate == "drop reply":
                doomed.set()
            if fate != "swallow":
                server.sendall(data)

    def pass_replies(self, server, client, doomed):
        try:
            while (data := server.recv(1 << 20)) and not doomed.is_set():
                self.on_reply(data)
                client.sendall(data)
        finally:
            hang_up(client, server)


def hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
