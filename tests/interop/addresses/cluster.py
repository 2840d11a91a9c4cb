"""Hosts, each a network namespace, and a name server. All are inside the suite's own namespace."""

import collections
import os
import socket
import struct
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

from peers import PATIENCE, in_background, start

BIN = Path(os.environ["PCOORD_BUILD"]) / "bin"
os.environ["PATH"] += f":/usr/sbin:/sbin:{BIN}"

# Each way to call: the part that listens, and the scheme that goes before the address.
CALLS = [("store", ""), ("store", "torch://"), ("store", "cupy://"), ("bus", ""), ("channel", "")]
PARTS = ["store", "bus", "channel"]
FOREVER = -1


def shell(script, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", script], check=True, timeout=PATIENCE)


def next_line(process, stream="stdout"):
    return in_background(getattr(process, stream).readline).result(PATIENCE).rstrip("\n")


class NameServer:
    """Answers DNS queries with the IPv4 addresses in `records`."""

    def __init__(self, ip):
        self.records, self.answers = {}, collections.Counter()
        self.changed = threading.Condition()
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind((ip, 53))
        in_background(self.serve)

    def serve(self):
        while True:
            query, caller = self.socket.recvfrom(512)
            labels, at = [], 12
            while length := query[at]:
                labels.append(query[at + 1 : at + 1 + length].decode())
                at += 1 + length
            name, wants_ipv4 = ".".join(labels), query[at + 1 : at + 3] == b"\0\1"
            with self.changed:
                known = self.records.get(name)
                ips = known if known and wants_ipv4 else []
                flags = 0x8580 if known else 0x8583  # The second is "no such name".
                reply = (
                    query[:2] + struct.pack(">5H", flags, 1, len(ips), 0, 0) + query[12 : at + 5]
                )
                for ip in ips:
                    reply += struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(ip)
                self.socket.sendto(reply, caller)
                self.answers[name] += wants_ipv4
                self.changed.notify_all()

    def change_after(self, count, name, *ips):
        """Gives the name new addresses, once it has been asked for this often."""
        with self.changed:
            was_asked = self.changed.wait_for(lambda: self.answers[name] >= count, PATIENCE)
            assert was_asked, f"{name} was looked up {self.answers[name]} times, not {count}"
            self.records[name] = ips


class Host:
    def __init__(self, case, name_server):
        self.case = case
        files = {
            "hosts": "127.0.0.1 localhost\n",
            "nsswitch.conf": "hosts: files dns\n",
            "resolv.conf": f"nameserver {name_server}\nsearch .\n",
        }
        folder = Path(case.enterContext(tempfile.TemporaryDirectory()))
        for name, text in files.items():
            (folder / name).write_text(text)
        mounts = "".join(f"mount --bind {folder / name} /etc/{name}; " for name in files)
        script = f"{mounts} ip link set lo up; echo ready; exec cat"
        holder = start(case, ["unshare", "--net", "--mount", "sh", "-ec", script])
        assert next_line(holder) == "ready"
        self.pid = holder.pid
        self.enter = ["nsenter", "--target", str(self.pid), "--net", "--mount"]

    def shell(self, script):
        shell(script, self.enter)

    def start(self, *command, **options):
        return start(self.case, [*self.enter, *command], **options)

    def serve_redis(self):
        settings = "--bind * ::* --protected-mode no --save".split()
        server = self.start("redis-server", *settings, "")
        while "Ready to accept connections" not in (line := next_line(server)):
            assert line or server.poll() is None

    def listen(self, part, address, timeout_ms=PATIENCE * 1000, prefix=()):
        return self.start(*prefix, "address_party", part, "listen", address, timeout_ms)

    def call(self, part, address, timeout_ms=PATIENCE * 1000, prefix=()):
        return self.start(*prefix, "address_party", part, "call", address, timeout_ms)


class ClusterTest(unittest.TestCase):
    def check_ends(self, process, code=0):
        """Returns its output."""
        output, _ = process.communicate(timeout=PATIENCE)
        self.assertEqual(process.returncode, code, f"{process.args}: {output}")
        return output

    def check_met(self, listener, caller):
        self.check_ends(caller)
        self.assertEqual(next_line(listener), "word")
