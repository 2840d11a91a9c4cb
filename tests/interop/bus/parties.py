"""Bus nodes in processes of their own, and the packet filter of the suite's namespace."""

import re
import socket
import tempfile
import unittest
from pathlib import Path

from hosts import run
from launching import BUILD, ENVIRONMENT, PCOORD
from peers import PATIENCE, free_port, start

PARTY = BUILD / "bin/bus_party"


class Party:
    """The test's end of a `party.c` that is started by `launch(command)`."""

    def __init__(self, case, launch):
        path = Path(case.enterContext(tempfile.TemporaryDirectory())) / "socket"
        self.case, self.stream = case, None
        self.listener = case.enterContext(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(path))
        self.listener.listen()
        self.listener.settimeout(PATIENCE)
        self.process = launch([PARTY, path])

    def order(self, *words):
        if not self.stream:
            with self.listener.accept()[0] as connection:
                connection.settimeout(2 * PATIENCE)
                self.stream = self.case.enterContext(connection.makefile("rw"))
        print(*words, file=self.stream, flush=True)

    def answer(self):
        line = self.stream.readline()
        self.case.assertTrue(line, "the party has ended")
        return line.strip()

    def ask(self, *words):
        self.order(*words)
        return self.answer()

    def do(self, *words):
        self.case.assertEqual(self.ask(*words), "")


class Case(unittest.TestCase):
    def party(self, **variables):
        env = {**ENVIRONMENT, **{name: str(value) for name, value in variables.items()}}
        return Party(self, lambda command: start(self, command, env=env))

    def all_do(self, parties, *words):
        for party in parties:
            party.order(*words)
        self.assertEqual([party.answer() for party in parties], [""] * len(parties))

    def pair(self, timeout_ms=0, variables=({}, {})):
        """A listener and its caller, which have heard each other."""
        parties, address = [self.party(**each) for each in variables], f"127.0.0.1:{free_port()}"
        for index, party in enumerate(parties):
            party.do("open", address, index, timeout_ms)
        self.exchange(parties)
        return parties

    def job(self, variables, *flags):
        """Ranks that have joined, with a store that they reach by a Unix socket."""
        server = start(self, [PCOORD, "serve", "127.0.0.1:0", *flags], env=ENVIRONMENT)
        return self.job_at(server.stdout.readline().strip(), variables)

    def job_at(self, store, variables):
        common = {"PCOORD_STORE": store, "PCOORD_WORLD_SIZE": len(variables)}
        ranks = [
            self.party(PCOORD_RANK=rank, **common, **each) for rank, each in enumerate(variables)
        ]
        self.all_do(ranks, "join")
        return ranks

    def exchange(self, pair):
        self.all_do(pair, "emit", 100, 1000)
        self.all_do(pair, "take", 100)


class Filter:
    """Treats the packets that arrive in this namespace, or in the one that `enter` leads to."""

    def __init__(self, case, enter=()):
        self.enter = enter
        self.nft("add table inet outage")
        case.addCleanup(self.nft, "delete table inet outage")
        for priority, chain in enumerate(("old", "now")):
            self.nft(
                f"add chain inet outage {chain} {{ type filter hook input priority {priority}; }}"
            )

    def nft(self, command):
        return run(*self.enter, "nft", command)

    def begin(self, verdict, match="meta l4proto tcp"):
        self.nft(f"add rule inet outage now {match} tcp flags == syn counter")
        self.nft(f"add rule inet outage now {match} tcp flags & rst == 0 {verdict}")
        if verdict == "drop":
            self.nft(f"add rule inet outage now {match} drop")

    def end(self):
        self.nft("flush chain inet outage now")

    def calls(self):
        return int(re.search(r"packets (\d+)", self.nft("list chain inet outage now"))[1])

    def slow_calls(self):
        """Each connection takes TCP three attempts, as long as over a round trip of 2 or 3 s."""
        rule = "add rule inet outage old tcp flags == syn"
        for name in ("once", "twice"):
            self.nft(f"add set inet outage {name} {{ type inet_service; flags dynamic; }}")
        self.nft(f"{rule} tcp sport @twice accept")
        self.nft(f"{rule} tcp sport @once add @twice {{ tcp sport }} drop")
        self.nft(f"{rule} add @once {{ tcp sport }} drop")

    def drop_for_good(self):
        """Today's connections, so that TCP cannot be what mends a link."""
        for line in run("ss", "-Htn").splitlines():
            source, target = re.findall(r":(\d+)", line)
            self.nft(f"add rule inet outage old tcp sport {source} tcp dport {target} drop")
