"""--trace. tests/interop/observe reads such a file with Perfetto."""

import json
import os
import signal
import unittest
from statistics import median

from observing import ObservingTest


class Trace(ObservingTest):
    def setUp(self):
        super().setUp()
        self.path = self.folder / "trace.json"

    def events(self, name, rank):
        trace = json.loads(self.path.read_text())
        self.assertEqual(trace["otherData"], {"format_version": 1, "dropped": 0})
        return [it for it in trace["traceEvents"] if (it["name"], it["pid"]) == (name, rank + 1)]

    def test_any_one_node_gets_every_step_of_all_ranks(self):
        program = self.stepper("steps=20", "save=10")
        nodes = [self.node(0, "-n", 2, *program), self.node(1, "--trace", self.path, *program)]
        for node in nodes:
            node.ends_with(0)
        for rank in range(3):
            self.assertEqual(self.events("process_name", rank)[0]["args"], {"name": f"rank {rank}"})
            steps = [it["args"]["step"] for it in self.events("step", rank)]
            self.assertEqual(steps, list(range(1, 21)))
            self.assertEqual([it["args"]["step"] for it in self.events("commit", rank)], [10, 20])
            self.assertEqual(len(self.events("backward", rank)), 20)
            self.assertGreaterEqual(median(it["dur"] for it in self.events("backward", rank)), 9999)
            self.assertTrue(self.events("checkpoint", rank))

    def test_a_rejoin_is_in_it(self):
        flags = ["-n", 3, "--restart", "rejoin", "--min-ranks", 2, "--trace", self.path]
        launcher = self.launch(*flags, *self.stepper("meet=vote", "steps=100"))
        launcher.expect("step 10$", 3)
        os.kill(launcher.pids(3)[2], signal.SIGKILL)
        launcher.ends_with(0)
        self.assertEqual([len(self.events("rejoin", rank)) for rank in range(3)], [1, 1, 0])
        self.assertGreaterEqual(len(self.events("vote", 2)), 10)

    def test_a_hung_job_leaves_its_trace_with_the_section_that_it_hung_in(self):
        flags = ["-n", 2, "--progress-timeout", "2s", "--trace", self.path]
        self.launch(*flags, *self.stepper("mutex=1")).ends_with(124)
        self.assertGreater(self.events("forward", 1)[-1]["dur"], 1_000_000)
        self.assertGreater(self.events("collective", 0)[-1]["dur"], 1_000_000)

    def test_launchers_may_share_the_path(self):
        for node in self.nodes("--trace", self.path, *self.stepper("steps=3"), of=6):
            node.ends_with(0)
        self.assertEqual([len(self.events("step", rank)) for rank in range(6)], [3] * 6)
        self.assertEqual(list(self.folder.glob(".*")), [])

    def test_an_empty_trace_is_explained(self):
        self.assertIn(
            "the trace is empty", self.launch("--trace", self.path, "true").ends_with(0).text
        )
        self.assertEqual(self.events("step", 0), [])

    def test_a_bad_path_costs_no_run(self):
        for path in (self.folder / "absent/trace.json", self.folder, "/dev/null"):
            result = self.pcoord("run", "--trace", path, "echo", "ran")
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertIn(f'the trace "{path}"', result.stderr)

    def test_the_trace_does_not_replace_the_report(self):
        result = self.pcoord("run", "--trace", self.path, "--report", self.path, "true")
        self.assertIn("name the same file", result.stderr)

    def test_a_trace_that_cannot_be_written_fails_a_job_that_succeeded(self):
        folder = self.folder / "traces"
        folder.mkdir()
        launcher = self.launch("--trace", folder / "trace.json", "rmdir", folder).ends_with(1)
        self.assertIn("writing the trace", launcher.text)


if __name__ == "__main__":
    unittest.main()
