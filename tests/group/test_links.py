"""A node whose connection to node 0 goes through a proxy, which breaks it."""

import contextlib
import os
import select
import signal
import socket
import struct
import threading
import unittest

from launching import PATIENCE, NodesTest, actor, shell


class Proxy:
    def __init__(self, target):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.target = self.listener.getsockname()[1], target
        self.lock = threading.Lock()
        self.peers = {}
        self.calls = 0
        # So many more calls are reset as node 0 answers them.
        self.answers_to_drop = 0
        self.is_open = True
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def serve(self):
        while self.is_open:
            with self.lock:
                ready = select.select([self.listener, *self.peers], [], [], 0)[0]
                for source in ready:
                    with contextlib.suppress(OSError):
                        self.accept() if source is self.listener else self.forward(source)
                watched = [self.listener.fileno(), *(each.fileno() for each in self.peers)]
            with contextlib.suppress(OSError):
                select.select(watched, [], [], 0.01)

    def accept(self):
        with self.listener.accept()[0] as caller:
            far = socket.create_connection(("127.0.0.1", self.target), PATIENCE)
            near = caller.dup()
        self.peers |= {near: far, far: near}
        self.calls += 1

    def forward(self, source):
        if source not in self.peers:
            return
        try:
            data = source.recv(1 << 16)
        except ConnectionResetError:
            return self.end(source, True)
        if data.startswith(b"PCLN\x04") and self.answers_to_drop:
            self.answers_to_drop -= 1
            return self.end(source, True)
        return self.peers[source].sendall(data) if data else self.end(source, False)

    def end(self, source, resets):
        for each in (self.peers.pop(self.peers[source]), self.peers.pop(source)):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
            each.close()

    def cut(self, resets=True):
        with self.lock:
            while self.peers:
                self.end(next(iter(self.peers)), resets)

    def close(self):
        self.is_open = False
        self.thread.join()
        self.cut()
        self.listener.close()


class Links(NodesTest):
    def setUp(self):
        super().setUp()
        self.proxy = Proxy(self.port)
        self.addCleanup(self.proxy.close)

    def pair(self, *args):
        first = self.node(0, *args)
        first.expect("waiting for node 1")
        return [first, self.node(1, *args, port=self.proxy.port)]

    def test_all_of_a_nodes_ranks_share_one_connection(self):
        for node in self.pair("-n", 4, *actor("join steps:20 3=set:k 7=get:k leave")):
            node.ends_with(0)
        self.assertEqual(self.proxy.calls, 1)

    def test_connections_that_break_lose_no_request_and_repeat_none(self):
        done = self.folder / "done"
        nodes = self.pair("-n", 2, *actor(f"join count-until:{done}"))
        for cuts in range(1, 21):
            nodes[1].expect(r"^\[3\] round", cuts)
            self.proxy.answers_to_drop = cuts % 3
            self.proxy.cut()
        done.touch()
        for node in nodes:
            self.assertEqual(node.ends_with(0).report["restarts"], 0)
        self.assertGreater(self.proxy.calls, 20)

    def test_both_sides_tell_of_an_outage_and_of_its_end(self):
        done = self.folder / "done"
        nodes = self.pair("--node-timeout", "10s", *actor(f"join count-until:{done}"))
        nodes[1].expect("round")
        with self.proxy.lock:
            for node, other in zip(nodes, (1, 0), strict=True):
                node.expect(f"node {other}: out of reach, and lost if that lasts 10 s")
        for node, other in zip(nodes, (1, 0), strict=True):
            node.expect(f"node {other}: in reach again")
        done.touch()
        for node in nodes:
            node.ends_with(0)

    def test_a_node_whose_welcome_was_lost_is_not_taken_for_a_second(self):
        self.proxy.answers_to_drop = 3
        for node in self.pair(*actor("join barrier:a")):
            node.ends_with(0)
        self.assertEqual(self.proxy.calls, 4)

    def test_a_link_that_stays_broken_is_named_and_ends_the_ranks_waits(self):
        nodes = self.pair("--node-timeout", "2s", *actor("ignore-term join say:up get:never"))
        for node in nodes:
            node.expect("] up")
        self.proxy.answers_to_drop = 1 << 30
        self.proxy.cut()
        for node, other in zip(nodes, (1, 0), strict=True):
            self.assertEqual(node.ends_with(1).cause["node"], other)
            self.assertIn(f"node {other} (host", node.report["ranks"][1 - other]["message"])

    def test_a_launcher_that_was_frozen_names_itself_though_it_was_never_told(self):
        for victim in (0, 1):
            nodes = self.pair("--node-timeout", "2s", *actor("pid hang"))
            pids = [node.pids(1)[rank] for rank, node in enumerate(nodes)]
            supervisor = nodes[victim].supervisor(pids[victim])
            os.kill(supervisor, signal.SIGSTOP)
            try:
                self.proxy.answers_to_drop = 1 << 30
                self.proxy.cut()
                self.assertEqual(nodes[1 - victim].ends_with(1).cause["node"], victim)
            finally:
                os.kill(supervisor, signal.SIGCONT)
            self.assertEqual(nodes[victim].ends_with(1).cause["node"], victim)
            self.proxy.answers_to_drop = 0

    def test_a_launcher_that_is_started_again_takes_its_place_in_the_meeting(self):
        first = self.node(0, "true", of=3)
        first.expect("waiting for nodes 1-2")
        earlier = self.node(1, "true", of=3, port=self.proxy.port)
        earlier.expect("waiting for node 2")
        self.proxy.close()
        later = [self.node(rank, "true", of=3) for rank in (1, 2)]
        for node in [first, *later]:
            node.ends_with(0)

    def test_rank_zeros_own_torch_store_can_have_a_fixed_port(self):
        flags = ["--no-torch-store", "--torch-port", 12345]
        for node in self.pair(*flags, *shell("echo port $MASTER_PORT")):
            self.assertEqual(node.ends_with(0).find(r"port (\d+)"), ["12345"])
        refused = self.node(0, *flags[:2], self.port, "true").ends_with(1)
        self.assertIn("is the meeting port", refused.text)
        self.assertIn("--no-torch-store", self.pcoord("run", *flags[1:], "true").stderr)


if __name__ == "__main__":
    unittest.main()
