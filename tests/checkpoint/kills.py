"""Kills ranks, launchers and whole jobs while saver.c saves, and checks every restore.

KILLS says how many, and SEED repeats their order. Where each lands is up to the scheduler.
"""

import collections
import contextlib
import os
import random
import signal
import time
import unittest
from pathlib import Path

from launching import BUILD, PATIENCE
from puppets import REJOINING, ElasticTest, eventually

KILLS = int(os.environ.get("KILLS", "40"))
SEED = int(os.environ.get("SEED") or random.randrange(1 << 32))
NODES, EACH = 3, 2


def children(pid):
    found = []
    for task in os.listdir(f"/proc/{pid}/task"):
        # Threads come and go.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found += map(int, Path(f"/proc/{pid}/task/{task}/children").read_text().split())
    return found


def ranks_of(launcher):
    return [rank for supervisor in children(launcher.pid) for rank in children(supervisor)]


class History:
    """The ranks' log, of which each line is checked as it is read."""

    def __init__(self, file):
        self.file, self.rest = file, ""
        self.filled = collections.defaultdict(set)
        self.flushed = 0
        # By pid: the generation and its size, and the newest flush when its restore began.
        self.entered, self.floor = {}, {}
        # The processes that have restored in their present generation.
        self.restored = set()
        self.sources = collections.Counter()
        self.failures = []

    def catch_up(self):
        *lines, self.rest = (self.rest + self.file.read()).split("\n")
        for line in lines:
            pid, event, *words = line.split()
            assert self.note(int(pid), event, words), f"{line}; flushed {self.floor.get(int(pid))}"

    def note(self, pid, event, words):
        if event == "entered":
            self.entered[pid] = tuple(map(int, words))
            self.restored.discard(pid)
        elif event == "filled":
            *save, rank = words
            self.filled[tuple(save)].add(rank)
        elif event == "flushed":
            self.flushed = max(self.flushed, int(words[0]))
        elif event == "restoring":
            self.floor[pid] = self.flushed
        elif event == "none":
            self.restored.add(pid)
            return self.floor[pid] == 0
        elif event == "restored":
            *save, source, verdict = words
            self.restored.add(pid)
            self.sources[source] += 1
            is_complete = len(self.filled[tuple(save)]) == int(save[2])
            return is_complete and verdict == "right" and int(save[1]) >= self.floor[pid]
        else:
            self.failures.append((pid, " ".join(words)))
        return True


class Kills(ElasticTest):
    def add_saver(self):
        others = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        flags = "--nnodes", f"2:{NODES}", "-n", EACH, "--rdzv-endpoint", others, *REJOINING
        program = BUILD / "bin/saver", self.folder / "saved", self.folder / "log"
        budget = "--max-restarts", 10**6, "--rdzv-id", self.run_id
        return self.launch(*flags, *budget, "--", *program, report=False)

    def start_job(self):
        self.run_id, self.ports = f"job{self.launches}", [self.reserve_port() for _ in range(NODES)]
        self.flushed_before = self.history.flushed
        self.all = [self.add_saver() for _ in range(NODES)]

    def await_restore(self, dead):
        """Until all ranks are in one generation, and have restored there."""
        history, deadline = self.history, time.monotonic() + PATIENCE
        while True:
            history.catch_up()
            ranks = {rank for launcher in self.all for rank in ranks_of(launcher)} - dead
            generations = {history.entered.get(rank) for rank in ranks}
            if len(ranks & history.restored) == NODES * EACH and len(generations) == 1:
                return sorted(ranks)
            if time.monotonic() > deadline:
                texts = "\n\n".join(launcher.so_far()[-3000:] for launcher in self.all)
                self.fail(f"no restore, after {history.failures}:\n{texts}")
            time.sleep(0.005)

    def test_every_restore_is_one_whole_save_and_no_older_than_a_flush(self):
        print(f"SEED={SEED}", flush=True)
        chance, kinds, doomed = random.Random(SEED), collections.Counter(), set()
        self.history = History((self.folder / "log").open("w+"))
        self.addCleanup(self.history.file.close)
        self.start_job()
        ranks = self.await_restore(set())
        for _ in range(KILLS):
            kind = chance.choice(["rank"] * 5 + ["two ranks"] * 2 + ["launcher"] * 2 + ["job"])
            kinds[kind] += 1
            if kind == "launcher":
                self.prepare_to_lose_a_node()
            # This picks the moment, and waits for nothing.
            time.sleep(chance.random() * 0.05)
            self.history.catch_up()
            from_disk = self.history.sources["disk"]
            has_saved = self.history.flushed > self.flushed_before
            dead = self.kill(kind, ranks, chance)
            doomed |= dead
            ranks = self.await_restore(dead)
            if kind != "job" and has_saved:
                self.assertEqual(self.history.sources["disk"], from_disk, f"after a {kind}")
        for launcher in self.all:
            launcher.signal(signal.SIGKILL)
        for launcher in self.all:
            launcher.ends_with(-signal.SIGKILL)
        self.assertEqual([it for it in self.history.failures if it[0] not in doomed], [])
        self.assertGreater(self.history.flushed, 0)
        print(f"{dict(kinds)}; restores {dict(self.history.sources)}; step {self.history.flushed}")

    def prepare_to_lose_a_node(self):
        """Until there are three voters, and a checkpoint that is on the present nodes twice."""
        eventually(lambda: all(len(self.status(it)["voters"]) == NODES for it in self.all))
        self.history.catch_up()
        before = self.history.flushed
        eventually(lambda: self.history.catch_up() or self.history.flushed > before)

    def kill(self, kind, ranks, chance):
        """Returns the ranks that die of it."""
        if kind in ("rank", "two ranks"):
            dead = set(chance.sample(ranks, 1 if kind == "rank" else 2))
            for rank in dead:
                os.kill(rank, signal.SIGKILL)
                time.sleep(chance.random() * 0.005)
            return dead
        victims = list(self.all) if kind == "job" else [chance.choice(self.all)]
        dead = {rank for launcher in victims for rank in ranks_of(launcher)}
        for launcher in victims:
            launcher.signal(signal.SIGKILL)
        for launcher in victims:
            launcher.ends_with(-signal.SIGKILL)
            self.all.remove(launcher)
        if kind == "job":
            self.history.catch_up()
            self.start_job()
        else:
            self.all.append(self.add_saver())
        return dead


if __name__ == "__main__":
    unittest.main()
