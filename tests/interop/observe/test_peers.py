"""What other programs make of a job's metrics and trace, and what pcoord makes of theirs."""

import os
import re
import shutil
import signal
import subprocess
import unittest
from pathlib import Path

import test_slow
from launching import BUILD, PATIENCE, PCOORD
from observing import MARKER, ObservingTest, scrape, until
from perfetto import query
from test_sections import NASTY

HERE = Path(__file__).resolve().parent
TOOLS = HERE.parents[2] / ".tools"
TORCH = ["--", TOOLS / "torch/bin/python", HERE / "hang.py"]
FAULTS = "select name from stats where severity in ('error', 'data_loss') and value > 0"


class Gloo(test_slow.SlowTest):
    def stepper(self, *arguments):
        return ["--", BUILD / "bin/gloo_stepper", *arguments]

    def test_a_slow_rank_is_named(self):
        self.check_one_slow_rank(lambda: "meet=gloo")

    def test_with_no_slow_rank_none_is_named(self):
        self.check_no_slow_rank(lambda: "meet=gloo")

    def test_even_of_two_ranks_the_one_that_is_not_in_gloo_is_the_cause(self):
        for rank in range(2):
            program = self.stepper("meet=gloo", f"mutex={rank}")
            launcher = self.launch("-n", 2, "--progress-timeout", "2s", *program)
            self.assertEqual(launcher.ends_with(124).cause["rank"], rank)


class PyTorch(ObservingTest):
    def test_stacks_show_pythons_frames_and_a_data_loaders_worker(self):
        launcher = self.launch("-n", 2, *TORCH, "worker")
        launcher.expect("step 4", 2)
        wanted = (
            r"(?s)\n\nrank 1 .*__next__ at .*\nrank 0 .*all_reduce at .*rank 1, worker.*read_shard"
        )
        until(lambda: self.show("stacks", launcher), re.compile(wanted).search)

    def test_an_unmodified_script_is_watched_by_its_stacks(self):
        flags = ["-n", 2, "--progress-timeout", "5s", "--progress-from", "stacks"]
        launcher = self.launch(*flags, *TORCH, "main").ends_with(124)
        self.assertEqual((launcher.cause["rank"], len(launcher.find("step 4"))), (1, 2))
        self.assertRegex(
            launcher.cause["stacks"], r"(?s)^rank 1 .*read_shard.*\nrank 0 .*all_reduce"
        )


class Readers(ObservingTest):
    def test_promtool_accepts_the_metrics(self):
        programs = [(self.stepper("save=5"), "step 10"), (["--", MARKER, "names", NASTY], "marked")]
        for program, ready in programs:
            launcher = self.launch("--metrics", "127.0.0.1:0", *program, stdin=subprocess.PIPE)
            self.addCleanup(launcher.process.stdin.close)
            launcher.expect(ready)
            text = scrape(launcher)
            self.assertIn("pcoord_section_seconds_total{", text)
            check = [TOOLS / "promtool/usr/bin/promtool", "check", "metrics"]
            subprocess.run(check, input=text.encode(), check=True, timeout=PATIENCE)

    def test_perfetto_reads_two_nodes_on_one_clock_through_a_rejoin(self):
        trace, program = (
            self.folder / "trace.json",
            self.stepper("meet=vote", "steps=100", "save=90"),
        )
        flags = ["-n", 2, "--restart", "rejoin", "--min-ranks", 3]
        another_clock = ["unshare", "--time", "--monotonic", "86400", "--fork", "--kill-child"]
        first = self.node(0, *flags, "--trace", trace, *program)
        second = self.node(1, *flags, *program, prefix=another_clock)
        second.expect("step 10$", 2)
        os.kill(second.pids(2)[2], signal.SIGKILL)
        first.ends_with(0), second.ends_with(0)
        ranks = "from slice join thread_track on track_id = thread_track.id join thread using (utid) join process using (upid)"
        faults, counts, spreads = query(
            trace,
            FAULTS,
            f"select slice.name, count(distinct process.name) {ranks} group by 1",
            "select max(ts) - min(ts) from slice where name = 'step' "
            "group by extract_arg(arg_set_id, 'args.step') order by 1",
        )
        self.assertEqual(faults, [])
        of_all = dict.fromkeys(["forward", "backward", "vote", "step"], 4)
        self.assertLessEqual((of_all | {"commit": 3}).items(), dict(counts).items())
        self.assertLessEqual({"rejoin", "checkpoint"}, dict(counts).keys())
        self.assertLess(spreads[len(spreads) // 2][0], 15e6, "a step takes 30 ms")

    def test_perfetto_reads_any_name(self):
        trace = self.folder / "trace.json"
        self.launch("--trace", trace, "--", MARKER, "names", NASTY).ends_with(0)
        faults, names = query(trace, FAULTS, "select distinct name from slice where dur > 0")
        self.assertEqual(faults, [])
        ((name,),) = names
        self.assertTrue(name.startswith('a"b\\c\nrank 9') and name.endswith("{é}"), name)


class Users(ObservingTest):
    def setUp(self):
        super().setUp()
        self.folder.chmod(0o755)
        self.command = shutil.copy(PCOORD, self.folder)

    def as_user(self, uid, *arguments):
        options = {"user": uid, "group": uid, "extra_groups": [], "text": True, "cwd": "/"}
        process = subprocess.Popen([self.command, *arguments], stdout=subprocess.PIPE, **options)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def test_only_the_jobs_user_gets_stacks(self):
        launcher = self.as_user(4001, "run", "sh", "-c", "echo started; exec sleep 100")
        launcher.stdout.readline()
        until(lambda: "nanosleep" in self.as_user(4001, "stacks", str(launcher.pid)).stdout.read())
        text = self.as_user(4002, "stacks", str(launcher.pid)).stdout.read()
        self.assertIn("another user's", text)
        self.assertNotIn("sleep", text)

    def test_a_program_that_may_not_be_traced_says_what_to_change(self):
        program = shutil.copy(shutil.which("sleep"), self.folder)
        Path(program).chmod(0o711)
        launcher = self.as_user(4001, "run", program, "100")
        text = until(
            lambda: self.as_user(4001, "stacks", str(launcher.pid)).stdout.read(),
            lambda text: "asleep" in text,
        )
        self.assertRegex(text, r"\nrank 0: .*(ptrace|dumpable)")


if __name__ == "__main__":
    unittest.main()
