"""What the report of a hang says, and whom it blames."""

import os
import signal
import subprocess
import sys
import unittest

from launching import PATIENCE, PCOORD, shell
from observing import MARKER, STEPPER, ObservingTest

WATCHED = ["--progress-timeout", "2s", "--grace", "2s"]

PYTHON = """
import os, signal, time
def wait_for_the_others():
    signal.pause()
def fetch_next_shard():
    time.sleep(1000)
for step in range(30):
    time.sleep(0.1)
    if os.environ.get("TALKS"):
        print("step", step)
print("stuck")
if os.environ["RANK"] == "1":
    fetch_next_shard()
wait_for_the_others()
"""


class Hangs(ObservingTest):
    def hang(self, *arguments, flags=WATCHED, ranks=4):
        return self.launch("-n", ranks, *flags, *self.stepper(*arguments)).ends_with(124)

    def test_of_ranks_that_stop_at_one_step_the_one_whose_stack_differs_is_the_cause(self):
        for fault, rank, function in [
            ("mutex", 2, "lock_the_cache"),
            ("spin", 3, "spin_on_a_flag"),
        ]:
            launcher = self.hang(self.unseen(), f"{fault}={rank}")
            headline = rf"^pcoord: rank {rank} .* after step 4: it has not reached the section that the rest are in$"
            self.assertEqual(len(launcher.find(headline)), 1, launcher.text)
            self.assertEqual((launcher.cause["kind"], launcher.cause["rank"]), ("stalled", rank))
            stacks = rf"^rank {rank} .*\n(  .*\n)*?  {function} (.*\n)*  sum_gradients "
            self.assertRegex(launcher.cause["stacks"], stacks)
            self.assertRegex(
                launcher.cause["recent"], rf"^rank {rank}: after step 4; .* > forward\n"
            )
            self.assertIn("where the ranks were:", launcher.text)
            self.assertIn("their last sections and collectives:", launcher.text)

    def test_the_cause_is_found_on_another_node_and_both_report_it(self):
        for node in self.nodes("-n", 2, *WATCHED, *self.stepper(self.unseen(), "mutex=3")):
            self.assertEqual(node.ends_with(124).cause["rank"], 3)
            self.assertIn("ranks 0-2: after step 4;", node.text)

    def test_of_two_ranks_the_one_that_is_earlier_in_its_step_is_the_cause(self):
        for rank, flags in enumerate([WATCHED, ["--section-timeout", "allreduce=2s"]]):
            launcher = self.hang(self.unseen(), f"mutex={rank}", flags=flags, ranks=2)
            self.assertEqual(launcher.cause["rank"], rank)

    def test_a_rank_that_hangs_in_its_first_step_on_a_second_thread_is_found(self):
        cause = self.hang(self.unseen(), "mutex=2", "bad=1", "thread=1").cause
        self.assertEqual((cause["rank"], cause["message"]), (2, "its stack differs from the rest"))
        self.assertRegex(cause["stacks"], r"^rank 2 .*\n(  .*\n)*  lock_the_cache")

    def test_a_stopped_rank_is_the_cause(self):
        launcher = self.launch("-n", 2, *WATCHED, *self.stepper(self.unseen()))
        launcher.expect("step 10", 2)
        os.kill(launcher.pids(2)[1], signal.SIGSTOP)
        self.assertEqual(launcher.ends_with(124).cause["rank"], 1)
        self.assertIn(", stopped:", launcher.cause["stacks"])
        self.assertIn("it is stopped", launcher.cause["message"])

    def test_if_no_stack_differs_it_is_a_tie_and_nobody_is_blamed(self):
        launcher = self.hang("mutex=0123")
        cause = launcher.cause
        self.assertEqual((cause["kind"], cause["rank"], cause["pid"]), ("stalled", None, None))
        self.assertEqual(launcher.outcomes, ["stopped"] * 4)
        self.assertIn("pcoord: all 4 ranks made no progress for 2 s after step 4: ", launcher.text)
        self.assertIn("it is a tie and nobody is blamed", launcher.text)
        self.assertRegex(cause["stacks"], r"^ranks 0-3, asleep:\n(  .*\n)*  lock_the_cache")
        self.assertEqual(launcher.find("^pcoord: rank"), [])

    def test_a_job_is_restarted_after_a_tie(self):
        flags = [*WATCHED, "--max-restarts", 1]
        launcher = self.launch("-n", 2, *flags, *self.stepper("mutex=01", "steps=10")).ends_with(0)
        self.assertEqual([cause["rank"] for cause in launcher.report["retried"]], [None])
        self.assertRegex(
            launcher.text, r"a tie.*\n(.*\n)*.*lock_the_cache.*\n(.*\n)*.*restarting all"
        )

    def test_a_job_that_rejoins_says_where_the_lost_rank_hung(self):
        flags = [*WATCHED, "--restart", "rejoin", "--max-restarts", 1]
        program = self.stepper("meet=vote", "mutex=1", "steps=60")
        launcher = self.launch("-n", 3, *flags, *program).ends_with(0)
        (cause,) = launcher.report["retried"]
        self.assertEqual(cause["rank"], 1)
        self.assertRegex(cause["recent"], r"ranks 0, 2: after step 5; .* > vote; 5 collectives")

    def test_a_rank_that_skipped_a_collective_stands_out(self):
        cause = self.hang("skip=1").cause
        self.assertEqual(cause["rank"], 1)
        odd, usual = cause["recent"].splitlines()
        self.assertRegex(odd, r'^rank 1: .*9 collectives, .*barrier "loss" > barrier "loss"$')
        self.assertRegex(usual, r'^ranks 0, 2-3: .*barrier "loss" > barrier "gradients"$')

    def test_a_rank_that_waits_for_its_loader_shows_the_worker_and_the_sample(self):
        cause = self.hang(self.unseen(), "sample=2", ranks=3).cause
        self.assertEqual(cause["rank"], 2)
        self.assertRegex(cause["message"], "it waits for its loader, .* sample 5 in worker 0")
        self.assertRegex(cause["stacks"], r"rank 2, worker .*\n(  .*\n)*  decode_sample")

    def test_a_section_has_a_timeout_of_its_own(self):
        flags = ["--section-timeout", "forward=2s", "--section-timeout", "a=b=1h"]
        cause = self.hang(self.unseen(), "mutex=1", flags=flags, ranks=2).cause
        self.assertEqual(cause["rank"], 1)
        self.assertIn('passed the timeout of 2 s for "forward"', cause["summary"])

    def test_ranks_that_pass_a_timeout_while_they_wait_are_not_blamed(self):
        for section, meet in [("allreduce", self.unseen()), ("collective", "meet=store")]:
            flags = ["--section-timeout", f"{section}=2s"]
            cause = self.hang(meet, "mutex=0", flags=flags).cause
            self.assertEqual(cause["rank"], 0)
            self.assertIn(
                f'kept ranks 1-3 in "{section}" beyond its timeout of 2 s', cause["summary"]
            )

    def test_a_longer_timeout_for_a_section_replaces_the_progress_timeout(self):
        program = self.stepper("nap=0", "steps=8")
        self.launch("-n", 2, *WATCHED, *program).ends_with(124)
        self.launch("-n", 2, *WATCHED, "--section-timeout", "evaluate=1m", *program).ends_with(0)

    def watch_python(self, what, **env):
        script = self.folder / "train.py"
        script.write_text(PYTHON)
        flags = ["-n", 3, *WATCHED, "--progress-from", what]
        launcher = self.launch(*flags, "--", sys.executable, script, env=env).ends_with(124)
        self.assertEqual(len(launcher.find(r"\] stuck$")), 3, launcher.text)
        self.assertEqual(launcher.cause["rank"], 1)
        self.assertRegex(launcher.cause["stacks"], r"^rank 1 .*\n(  .*\n)*?  fetch_next_shard at")
        self.assertNotIn("pcoord_job_join", launcher.text)
        return launcher.cause["summary"]

    def test_an_unmodified_script_is_watched_by_its_output(self):
        self.assertIn("wrote nothing for 2 s", self.watch_python("output", TALKS="1"))

    def test_an_unmodified_script_is_watched_by_its_stacks(self):
        self.assertIn("stood still for 2 s", self.watch_python("stacks"))

    def test_a_long_computation_in_one_function_is_no_hang_while_it_writes(self):
        code = "from time import time\nfor step in range(15):\n end = time() + 0.2\n while time() < end: sum(range(9999))\n print(step)"
        self.launch(*WATCHED, "--progress-from", "stacks", sys.executable, "-c", code).ends_with(0)

    def test_one_rank_that_writes_is_progress_for_all_nodes(self):
        script = 'for n in $(seq 30); do sleep 0.1; [ "$RANK" = 0 ] || echo $n; done'
        for node in self.nodes(*WATCHED, "--progress-from", "output", *shell(script)):
            node.ends_with(0)

    def test_the_exit_of_the_only_rank_that_writes_starts_the_clock_again(self):
        script = 'for n in $(seq 30); do sleep 0.1; [ "$RANK" = 1 ] || echo $n; done; sleep "0.$((RANK * 9))"'
        for node in self.nodes(*WATCHED, "--progress-from", "output", *shell(script)):
            node.ends_with(0)

    def test_silence_in_a_section_with_a_timeout_does_not_count_afterwards(self):
        flags = [*WATCHED, "--progress-from", "output", "--section-timeout", "evaluate=1m"]
        self.launch(*flags, *shell(f"{STEPPER} nap=0 steps=5; sleep 0.9")).ends_with(0)

    def test_output_that_waits_for_a_slow_reader_is_progress(self):
        run = f"{PCOORD} run --progress-timeout 1s --progress-from output seq 200000"
        lines = subprocess.check_output(f"{run} | (sleep 3; wc -l)", shell=True, timeout=PATIENCE)
        self.assertEqual(int(lines), 200000)

    def test_a_section_ends_with_its_program_though_the_wrapper_goes_on(self):
        script = f"{MARKER} names forward </dev/null; sleep 3"
        self.launch("--section-timeout", "forward=2s", *shell(script)).ends_with(0)

    def test_a_section_timeout_without_a_job_is_said_to_watch_nothing(self):
        launcher = self.launch("--section-timeout", "forward=1m", "true").ends_with(0)
        self.assertIn("not watched by --section-timeout", launcher.text)

    def test_bad_flags_are_refused_by_name(self):
        for flags, why in [
            (["--section-timeout", "10s"], "as in forward=30s"),
            (["--section-timeout", "=10s"], "as in forward=30s"),
            (["--section-timeout", "forward=0s"], "at least 1ms"),
            (["--section-timeout", "x" * 64 + "=1s"], "only its first 63"),
            (["--section-timeout", "a=1s,b=2s"], "once for each section"),
            (["--progress-from", "output"], "--progress-timeout"),
            (["--progress-timeout", "1s", "--progress-from", "logs"], "steps, output, stacks"),
        ]:
            result = self.pcoord("run", *flags, "true")
            self.assertEqual(result.returncode, 2, flags)
            self.assertIn(why, result.stderr)
        self.launch("--section-timeout", "x" * 63 + "=1s", "true").ends_with(0)


if __name__ == "__main__":
    unittest.main()
