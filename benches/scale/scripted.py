"""Nodes that exist only as sockets, and say what a launcher and its ranks would: docs/protocol.md.

Each rank proves the token in turn, waits for the others, passes a barrier, leaves and exits with 0.
"""

import hmac
import json
import os
import selectors
import socket
import struct
import time
from collections.abc import Iterator

HEADER = struct.Struct("<IBQQQ")
JSON, STORE, GOODBYE = range(3)
OPEN, DATA, CLOSE, ADMITTED, BARRIER, PASSED, CHALLENGED = 1, 2, 3, 5, 8, 9, 10
WELCOME = 4
FOREVER = 2**64 - 1
MEMBERS_ID, BARRIER_ID = 1, 2
ENDING: dict[str, object] = {"code": 0, "signal": None, "summary": "", "message": ""}
ENDING |= {"stderr_tail": "", "at": {"secs": 0, "nanos": 0}, "stopped_with": None}
ENDING |= dict.fromkeys(
    ["out_of_memory", "has_stack", "lost_peer", "killed_from_outside", "unkillable"], False
)


def blob(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def hello(magic: bytes, version: int, greeting: bytes) -> bytes:
    return magic + b"\1" + blob(struct.pack("<H16x", version) + greeting)


def data(stream: int, payload: bytes) -> bytes:
    return struct.pack("<BII", DATA, 1, stream) + blob(payload)


def request(number: int, tag: int, fields: bytes = b"") -> bytes:
    return blob(struct.pack("<IB", number, tag) + fields)


def replies(packet: bytes) -> Iterator[tuple[int, bytes | None]]:
    """Each stream with its bytes, or with None once it is closed."""
    at = 4
    while at < len(packet):
        tag, first = struct.unpack_from("<BI", packet, at)
        at += 5
        if tag == DATA:
            *streams, length = struct.unpack_from(f"<{first + 1}I", packet, at)
            at += 4 * first + 4 + length
            yield from ((stream, packet[at - length : at]) for stream in streams)
        elif tag == PASSED:
            for _ in range(first):
                stream, number = struct.unpack_from("<II", packet, at)
                at += 8
                yield stream, request(number, 0)
        elif tag == CLOSE:
            yield first, None
        else:
            assert tag == ADMITTED, tag
            at += 12


class Node:
    def __init__(self, port: int, number: int, nodes: int, ranks: int) -> None:
        self.host = f"node{number}"
        greeting = {"identity": self.host, "node": number, "nodes": [nodes] * 2, "ranks": ranks}
        greeting |= {"host": self.host, "role": "default", "pid": 1, "run_id": None}
        greeting |= dict.fromkeys(["may_be_renumbered", "writes_report"], False)
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(hello(b"PCLN", 5, json.dumps(greeting).encode()))
        self.unread = self.unsent = b""
        self.sent = self.received = 0
        self.heartbeat = 0.0
        self.ranks, self.world_size, self.token = range(0), 0, b""
        self.past_join = self.past_barrier = 0
        self.exit_code: int | None = None

    def send(self, kind: int, body: bytes) -> None:
        header = HEADER.pack(len(body), kind, self.sent, self.received, time.monotonic_ns())
        self.unsent += header + body
        self.sent += 1

    def flush(self) -> None:
        if self.unsent:
            self.socket.sendall(self.unsent)
            self.unsent = b""

    def tell(self, note: object) -> None:
        self.send(JSON, json.dumps(note).encode())

    def to_store(self, *entries: bytes) -> None:
        self.send(STORE, bytes(4) + b"".join(entries))

    def read(self) -> None:
        more = self.socket.recv(65536)
        assert more, f"node 0 has closed the connection of {self.host}"
        self.unread += more
        if not self.heartbeat:
            assert self.unread[4] == WELCOME, self.unread
            end = 9 + struct.unpack_from("<I", self.unread, 5)[0]
            interval = json.loads(self.unread[9 + 32 : end])["Welcome"]["pace"]["heartbeat"]
            self.heartbeat = interval["secs"] + interval["nanos"] / 1e9
            self.unread = self.unread[end:]
        while len(self.unread) >= HEADER.size:
            length, kind, *_ = HEADER.unpack_from(self.unread)
            if len(self.unread) < (end := HEADER.size + length):
                break
            body, self.unread = self.unread[HEADER.size : end], self.unread[end:]
            self.received += 1
            if kind == STORE:
                for rank, reply in replies(body):
                    self.answer(rank, reply)
            elif body != b'"Heartbeat"':
                self.obey(json.loads(body))

    def obey(self, order: object) -> None:
        match order:
            case {"Plan": plan}:
                own = plan["layout"]["nodes"][-1]["slots"]
                self.ranks = range(own["start"], own["end"])
                self.world_size, self.token = plan["layout"]["slot_count"], plan["seed"].encode()
            case {"Ranks": "StartAll"}:
                self.start(self.ranks[0])
            case {"Survey": survey}:
                stacks = {"groups": [], "left_out": 0, "recent": [], "problems": []}
                findings = {"readings": [], "stacks": stacks, "samples": []}
                self.tell({"Surveyed": {"id": survey["id"], "findings": findings}})
            case {"Finish": report}:
                self.exit_code = report["exit_code"]
                self.send(GOODBYE, b"")
            case _:
                assert isinstance(order, dict) and order.keys() <= {"Announce", "Generation"}

    def claim(self, rank: int) -> bytes:
        place = blob(b"") + struct.pack("<II", rank, self.world_size) + blob(self.host.encode())
        return hello(b"PCST", 1, place + struct.pack("<IQB", 1, FOREVER, 2))

    def start(self, rank: int) -> None:
        self.tell({"Rank": {"Started": {"slot": rank, "pid": 1}}})
        claim, challenge = self.claim(rank), os.urandom(16)
        opening = struct.pack("<BIBI", OPEN, rank, CHALLENGED, rank) + challenge
        self.to_store(opening, data(rank, claim))
        proof = hmac.digest(self.token, blob(b"client") + blob(claim) + blob(challenge), "sha256")
        self.to_store(data(rank, b"PCST\3" + blob(proof)))

    def answer(self, rank: int, reply: bytes | None) -> None:
        """A rank's number is its stream's."""
        if reply is None:
            self.to_store(struct.pack("<BI", CLOSE, rank))
            self.tell({"Rank": {"Ended": {"slot": rank, "pid": 1, **ENDING}}})
        elif reply.startswith(b"PCST"):
            assert reply[4] == WELCOME, reply
            self.to_store(data(rank, request(MEMBERS_ID, 16, struct.pack("<Q", FOREVER))))
            if rank + 1 in self.ranks:
                self.start(rank + 1)
        elif reply == request(MEMBERS_ID, 0):
            self.past_join += 1
            if self.past_join == len(self.ranks):
                arrivals = [struct.pack("<IIQ", it, BARRIER_ID, 300 * 10**6) for it in self.ranks]
                count = struct.pack("<I", len(arrivals))
                self.to_store(bytes([BARRIER]), blob(b"up"), count, *arrivals)
        else:
            assert reply == request(BARRIER_ID, 0), reply
            self.past_barrier += 1
            self.to_store(data(rank, request(0, 134)))


def play(port: int, nodes: int, ranks: int) -> None:
    """Every node but node 0, until the job has succeeded. Like real ones, they answer together."""
    selector, uncalled = selectors.DefaultSelector(), list(range(1, nodes))
    live: set[Node] = set()
    next_heartbeat = time.monotonic()
    while uncalled or live:
        for _ in range(min(len(uncalled), 128)):
            node = Node(port, uncalled.pop(), nodes, ranks)
            selector.register(node.socket, selectors.EVENT_READ, node)
            live.add(node)
        ready = [key.data for key, _ in selector.select(0 if uncalled else 0.1)]
        for node in ready:
            node.read()
        if ready and time.monotonic() >= next_heartbeat:
            next_heartbeat = time.monotonic() + ready[0].heartbeat
            ready = [node for node in live if node.heartbeat]
            for node in ready:
                if node.exit_code is None:
                    node.send(JSON, b'"Heartbeat"')
        for node in ready:
            node.flush()
            if node.exit_code is not None:
                assert (node.exit_code, node.past_barrier) == (0, ranks), vars(node)
                selector.unregister(node.socket)
                node.socket.close()
                live.remove(node)
