"""c_examples/elastic.cpp reaches the same weights, whatever happens to its ranks."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

BIN = Path(os.environ["PCOORD_BUILD"]) / "bin"
ENDLESS = 10**15


def command(flags, *arguments):
    run = [BIN / "pcoord", "run", "--no-labels", *flags.split(), "--", BIN / "elastic"]
    return [*run, *map(str, arguments)]


def weights(flags, *arguments):
    output = subprocess.check_output(command(flags, *arguments), text=True, timeout=60)
    return [float(word) for word in re.search(r"^weights (.*)", output, re.M)[1].split()]


class Elastic(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.directory = Path(scratch.name)

    def saved_step(self):
        saved = self.directory.glob("state/*-step-*")
        return max((int(path.name.split("-")[-1]) for path in saved), default=0)

    def await_progress(self, ranks):
        """Waits for a generation of this size, and for a checkpoint from it."""
        lines = (re.fullmatch(rf"{ranks} ranks from step (\d+)\n", it) for it in self.job.stdout)
        start = int(next(filter(None, lines))[1])
        while self.saved_step() <= start:
            self.assertIsNone(self.job.poll())
            time.sleep(0.01)
        return start

    def send(self, number, rank):
        status = subprocess.check_output([BIN / "pcoord", "status", "--json", str(self.job.pid)])
        (job,) = json.loads(status)["jobs"]
        (pid,) = [it["pid"] for it in job["ranks"] if it["rank"] == rank]
        os.kill(pid, number)

    def test_the_example_gives_the_same_weights_after_kills(self):
        flags = "-n 4 --restart rejoin --min-ranks 2 --max-restarts 1"
        self.job = subprocess.Popen(
            command(flags, ENDLESS, self.directory), stdout=subprocess.PIPE, text=True
        )
        self.addCleanup(self.job.communicate)
        self.addCleanup(self.job.kill)
        self.assertEqual(self.await_progress(4), 0)
        # The first is replaced. The budget is then spent, and the job shrinks.
        for rank, ranks_left in (0, 4), (2, 3), (0, 2):
            saved = self.saved_step()
            self.send(signal.SIGKILL, rank)
            self.assertGreaterEqual(self.await_progress(ranks_left), saved)
        self.send(signal.SIGTERM, 1)
        self.assertEqual(self.job.wait(timeout=60), 0)

        steps = self.saved_step() + 10
        undisturbed = weights("-n 1", steps)
        self.assertEqual(weights("-n 3", steps, self.directory), undisturbed)
        self.assertNotEqual(weights("-n 1", steps - 1), undisturbed)
        self.assertEqual([round(weight) for weight in undisturbed], list(range(8)))


if __name__ == "__main__":
    unittest.main()
