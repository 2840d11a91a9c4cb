"""The scripted player's gRPC, with an HTTP proxy in its environment."""

import ctypes
import os
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from libpcoord import BUILD
from peers import PATIENCE, start

PLAYER = [sys.executable, str(Path(__file__).resolve().parent / "player.py")]
library = ctypes.CDLL(str(BUILD / "lib/libpcoord.so"))
library.pcoord_last_error.restype = ctypes.c_char_p


class Proxy(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.proxy = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        self.proxy.settimeout(PATIENCE)
        self.place = f"127.0.0.1:{self.proxy.getsockname()[1]}"
        self.url = f"http://user:secret@{self.place}"
        self.enterContext(mock.patch.dict(os.environ, PLAYER_RECORD=str(self.folder / "record")))

    def play(self, **variables):
        """Trains a build that pcoord starts, and returns the proxy variables that the build had."""
        build = self.folder / "game"
        build.write_text(f'#!/bin/sh\nenv >"$0.env"\nexec {shlex.join(PLAYER)} "$@"\n')
        build.chmod(0o755)
        trainer = [os.environ["OUR_TRAINER"], build, "normal", "2"]
        done = subprocess.run(
            trainer, env=os.environ | variables, capture_output=True, text=True, timeout=100
        )
        self.assertEqual(done.stdout.splitlines()[-1], "outcome: finished", done.stderr)
        self.assertEqual(select.select([self.proxy], [], [], 0)[0], [])
        pairs = (line.partition("=") for line in (self.folder / "game.env").read_text().split("\n"))
        return {name: value for name, _, value in pairs if name.endswith("_proxy")}

    def test_a_build_that_we_start_keeps_its_proxy_for_all_but_localhost(self):
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            proxy = {name: self.url}
            self.assertEqual(self.play(**proxy), proxy | {"no_proxy": "localhost"})

    def test_the_users_own_exceptions_stay(self):
        proxy = {"http_proxy": self.url}
        self.assertEqual(
            self.play(**proxy, no_proxy="a.test", no_grpc_proxy="b.test"),
            proxy | {"no_proxy": "a.test,localhost", "no_grpc_proxy": "b.test,localhost"},
        )
        self.assertEqual(self.play(**proxy, NO_PROXY="a.test")["no_proxy"], "a.test,localhost")
        self.assertEqual(self.play(**proxy, no_proxy="*"), {"no_proxy": "*"})

    def open(self, kind, *arguments):
        handle = ctypes.c_void_p()
        opener = library.pcoord_unity_start if kind == "unity" else library.pcoord_channel_listen
        self.assertEqual(opener(*arguments, None, ctypes.byref(handle)), 0)
        self.addCleanup(getattr(library, f"pcoord_{kind}_destroy"), handle)
        return handle

    def reset(self, unity, timeout_ms):
        """Returns the error, if there is one."""
        state = ctypes.c_void_p()
        failed = library.pcoord_unity_reset(unity, ctypes.c_int64(timeout_ms), ctypes.byref(state))
        return library.pcoord_last_error().decode() if failed else None

    def test_for_a_player_that_others_start_the_error_names_the_proxy_and_the_cure(self):
        os.environ["http_proxy"] = self.url
        unity = self.open("unity")
        player = [*PLAYER, "--mlagents-port", 5004, "--scenario", "normal"]
        start(self, player)
        with self.proxy.accept()[0] as caller:
            self.assertRegex(caller.recv(4096), b"^CONNECT localhost:5004 ")
            error = self.reset(unity, 10)
        self.assertRegex(error, f"http_proxy is set.*{self.place}.*localhost in no_proxy")
        self.assertNotIn("secret", error)
        start(self, player, env=os.environ | {"no_proxy": "localhost"})
        self.assertIsNone(self.reset(unity, PATIENCE * 1000))

    def test_a_proxy_that_spares_localhost_is_not_blamed(self):
        os.environ.update(http_proxy=self.url, no_proxy="a.test,localhost")
        error = self.reset(self.open("unity"), 10)
        self.assertIn("press Play", error)
        self.assertNotIn(self.place, error)

    def test_a_bare_channel_names_the_proxy_too(self):
        os.environ.update(grpc_proxy=self.url, no_proxy="localhost", no_grpc_proxy="a.test")
        channel, data, size = (
            self.open("channel", b"unity://0"),
            ctypes.c_void_p(),
            ctypes.c_size_t(),
        )
        outputs = map(ctypes.byref, (data, size))
        self.assertNotEqual(library.pcoord_channel_recv(channel, ctypes.c_int64(10), *outputs), 0)
        error = library.pcoord_last_error().decode()
        self.assertRegex(error, f"grpc_proxy is set.*{self.place}.*localhost in no_grpc_proxy")
