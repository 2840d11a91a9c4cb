"""Ranks that wait in Gloo for a dead or frozen peer are freed, and finish the job.

PROGRAM runs the ranks of elastic_ranks.hpp. Gloo's own timeouts are longer than any test here.
"""

import os
import re
import signal
import socket
import subprocess
import time
import unittest
from pathlib import Path


def state_and_parent(pid):
    state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return state, int(parent)


def is_frozen(pid):
    return state_and_parent(pid)[0] == "T"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Case(unittest.TestCase):
    def start(self, flags, number, place, revoke=""):
        run = [os.environ["LAUNCHER"], "run", "--no-labels", "--restart", "rejoin", *flags.split()]
        fault = {"FAULT_SIGNAL": str(int(number)), "FAULT_PLACE": place, "FAULT_REVOKE": revoke}
        launcher = subprocess.Popen(
            [*run, "--", os.environ["PROGRAM"], "train_through_a_fault"],
            env=os.environ | fault,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(launcher.stdout.close)
        self.addCleanup(launcher.wait)
        self.addCleanup(launcher.kill)
        return launcher

    def await_lines(self, launcher, *patterns):
        """Reads until each pattern has matched, in any order, and returns the first's match."""
        output = ""
        for line in launcher.stdout:
            output += line
            matches = [re.search(pattern, output) for pattern in patterns]
            if all(matches):
                return matches[0]
        self.fail(f"{patterns} are not all in:\n{output}")

    def await_frozen(self, launcher, *patterns):
        pid = int(self.await_lines(launcher, r"fault in (\d+)", *patterns)[1])
        while not is_frozen(pid):
            time.sleep(0.01)
        return pid

    def finish(self, launcher, ranks):
        output = launcher.stdout.read()
        self.assertEqual(launcher.wait(), 0, output)
        self.assertEqual(re.findall(r"finished as one of (\d+)", output), [str(ranks)] * ranks)
        return output


class Killed(Case):
    def test_the_job_shrinks(self):
        for place in "connect", "in_broadcast":
            with self.subTest(place):
                self.finish(self.start("-n 3 --min-ranks 2", signal.SIGKILL, place), 2)

    def test_the_rank_is_replaced(self):
        self.finish(self.start("-n 3 --max-restarts 1", signal.SIGKILL, "before_sum"), 3)


class NobodyLost(Case):
    def test_broken_connections_are_replaced(self):
        self.finish(self.start("-n 3", 0, "in_the_network"), 3)

    def test_a_revoke_frees_a_rank(self):
        launcher = self.start("-n 3 --max-restarts 1", signal.SIGSTOP, "in_send", revoke="yes")
        os.kill(self.await_frozen(launcher, "rank 0 is freed"), signal.SIGKILL)
        self.finish(launcher, 3)


class FrozenNode(Case):
    def test_the_other_node_finishes_while_it_stays_frozen(self):
        frozen = {}
        for place in "connect", "before_sum", "in_broadcast", "in_send":
            flags = f"--nnodes 1:2 --node-timeout 3s --rdzv-endpoint 127.0.0.1:{free_port()}"
            first = self.start(f"{flags} --node-rank 0 -n 2", signal.SIGSTOP, place)
            second = self.start(f"{flags} --node-rank 1 -n 1", signal.SIGSTOP, place)
            pid = self.await_frozen(second)
            # With its launcher frozen too, nobody kills it and its sockets stay open.
            _, launcher = state_and_parent(pid)
            os.kill(launcher, signal.SIGSTOP)
            self.addCleanup(os.kill, launcher, signal.SIGKILL)
            frozen[place] = first, pid
        for place, (first, pid) in frozen.items():
            with self.subTest(place):
                self.assertIn("rank 0 is freed", self.finish(first, 2))
                self.assertTrue(is_frozen(pid))


if __name__ == "__main__":
    unittest.main()
