"""The demo trainer, under `pcoord run`."""

import gzip
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

BIN = Path(os.environ["PCOORD_BUILD"]) / "bin"
DIGITS = Path(__file__).resolve().parents[2] / "c_examples/data"
# The first release wrote it on 4 ranks, when it was stopped at step 38, in its fourth epoch.
FIRST_CHECKPOINT = Path(__file__).with_name("first_release.checkpoint")
# Long enough that a signal sent after an early epoch arrives well before the end.
LONG_RUN = "--epochs", "150"


def start(*arguments, flags=(), ranks=4):
    command = [BIN / "pcoord", "run", "-n", str(ranks), "--no-labels", *flags, "--", BIN / "train"]
    return subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(launcher):
    with launcher:
        output = launcher.stdout.read()
    return launcher.returncode, output


def await_line(launcher, start):
    seen = ""
    for line in launcher.stdout:
        if line.startswith(start):
            return
        seen += line
    raise AssertionError(f"no line starts with {start!r} in:\n{seen}")


def pid_of_rank(launcher, rank):
    # By pid, since another test's suspended job would hold up the list of all.
    status = subprocess.check_output([BIN / "pcoord", "status", "--json", str(launcher.pid)])
    (job,) = json.loads(status)["jobs"]
    return job["ranks"][rank]["pid"]


class Train(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(tempfile.mkdtemp(prefix="pcoord demo "))
        self.addCleanup(shutil.rmtree, self.scratch)
        self.data = shutil.copytree(DIGITS, self.scratch / "data")
        self.checkpoint = "--checkpoint", self.scratch / "state"

    def weights(self, launcher):
        code, self.output = finish(launcher)
        self.assertEqual(code, 0, self.output)
        accuracy = re.fullmatch(r"test accuracy (\d\.\d{3})", self.output.splitlines()[-1])
        self.assertGreaterEqual(float(accuracy[1]), 0.90)
        return re.search(r"weights (\w+) on all", self.output)[1]

    def assert_fails(self, message, *arguments):
        code, output = finish(start(*arguments))
        self.assertNotEqual(code, 0, output)
        self.assertIn(message, output)

    def compress(self, name):
        plain = self.data / name
        packed = plain.with_name(f"{name}.gz")
        packed.write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
        return packed

    def test_built_in_plain_and_gzipped_data_learn_alike(self):
        built_in = self.weights(start())
        self.assertEqual(self.weights(start(self.data)), built_in)
        for path in list(self.data.glob("*-ubyte")):
            self.compress(path.name)
        self.assertEqual(self.weights(start(self.data)), built_in)

    def test_runs_with_no_launcher(self):
        self.weights(subprocess.Popen([BIN / "train"], stdout=subprocess.PIPE, text=True))
        self.assertIn("on all 1 ranks", self.output)

    def test_missing_file_is_named(self):
        (self.data / "t10k-labels-idx1-ubyte").unlink()
        self.assert_fails(f"{self.data}/t10k-labels-idx1-ubyte is missing", self.data)

    def test_truncated_file_is_named(self):
        plain = self.data / "t10k-images-idx3-ubyte"
        for path in plain, self.compress("train-images-idx3-ubyte"):
            for length in 5000, 3, 0:
                os.truncate(path, length)
                self.assert_fails(f"{path} is truncated", self.data)

    def test_wrong_files_are_named(self):
        shutil.copy(self.data / "t10k-labels-idx1-ubyte", self.data / "train-labels-idx1-ubyte")
        self.assert_fails("differ in their number of items", self.data)
        (self.data / "train-labels-idx1-ubyte").write_text("<html>Not found</html>")
        self.assert_fails("train-labels-idx1-ubyte is not an IDX file", self.data)
        (self.scratch / "state").write_text("something else")
        self.assert_fails("state is truncated, or is not a checkpoint", *self.checkpoint)

    def test_killed_rank_restarts_and_ends_with_the_same_weights(self):
        undisturbed = self.weights(start(*LONG_RUN))
        launcher = start(*LONG_RUN, *self.checkpoint, flags=["--max-restarts", "1"])
        await_line(launcher, "epoch 2/")
        os.kill(pid_of_rank(launcher, 2), signal.SIGKILL)
        self.assertEqual(self.weights(launcher), undisturbed)
        self.assertIn("resuming at step", self.output)

    def test_preempted_job_saves_its_step_and_ends_with_the_same_weights(self):
        undisturbed = self.weights(start(*LONG_RUN))
        launcher = start(*LONG_RUN, *self.checkpoint)
        await_line(launcher, "epoch 2/")
        launcher.terminate()
        step = re.search(r"stopped at step (\d+)", finish(launcher)[1])[1]
        self.assertEqual(self.weights(start(*LONG_RUN, *self.checkpoint)), undisturbed)
        self.assertIn(f"resuming at step {step}\n", self.output)

    def saved_floats(self):
        return [it for (it,) in struct.iter_unpack("f", self.checkpoint[1].read_bytes()[16:-8])]

    def assert_close(self, ours, theirs):
        self.assertLess(max(abs(a - b) for a, b in zip(ours, theirs, strict=True)), 1e-3)

    def test_three_ranks_end_what_four_began_with_the_same_weights_to_rounding(self):
        brief = "--epochs", "6", *self.checkpoint
        self.weights(start(*brief, "--batch-size", "50"))
        undisturbed = self.saved_floats()
        self.checkpoint[1].unlink()
        _, output = finish(start(*brief, "--batch-size", "50", "--stop-after-epoch", "2"))
        self.assertIn("stopped at step 58\n", output)
        self.weights(start(*brief, ranks=3))
        self.assertIn("resuming at step 58\n", self.output)
        self.assert_close(self.saved_floats(), undisturbed)

    def test_a_checkpoint_of_the_first_release_opens_whole_and_resumes_on_three_ranks(self):
        shutil.copy(FIRST_CHECKPOINT, self.checkpoint[1])
        finish(start(*self.checkpoint, "--stop-after-epoch", "1"))
        self.assertEqual(self.checkpoint[1].read_bytes()[8:-8], FIRST_CHECKPOINT.read_bytes()[8:])
        ends = []
        for ranks in 4, 3:
            shutil.copy(FIRST_CHECKPOINT, self.checkpoint[1])
            self.weights(start(*self.checkpoint, "--epochs", "8", ranks=ranks))
            self.assertIn("resuming at step 38\nepoch 4/8 ", self.output)
            ends.append(self.saved_floats())
        self.assert_close(*ends)


if __name__ == "__main__":
    unittest.main()
