"""`pcoord stacks` on jobs that run on."""

import os
import re
import signal
import sys
import unittest
from pathlib import Path

from launching import actor, shell
from observing import STEPPER, ObservingTest, functions, until

PYTHON = """
import os, signal, time
def wait_for_the_others():
    signal.pause()
def fetch_next_shard():
    time.sleep(1000)
print("ready")
if os.environ["RANK"] == "1":
    fetch_next_shard()
wait_for_the_others()
"""


class Stacks(ObservingTest):
    def first_is(self, launcher, rank, function):
        """Returns the text, once the ranks have come to rest."""
        pattern = (
            rf"launcher \d+: .*\n\nrank {rank} \(host \S+, pid \d+\), .*:\n(  .*\n)*?  {function}\b"
        )
        return until(lambda: self.show("stacks", launcher), lambda text: re.match(pattern, text))

    def stuck(self, *arguments):
        launcher = self.launch("-n", 4, *self.stepper(self.unseen(), *arguments))
        launcher.expect("at the bad step", 4)
        return launcher

    def test_a_rank_deadlocked_in_a_mutex_is_first(self):
        text = self.first_is(self.stuck("mutex=2"), 2, "lock_the_cache")
        self.assertRegex(text, r"  lock_the_cache at .*stepper.cpp:\d+\n")
        self.assertRegex(text, r"(?m)^ranks? .*:\n(  .*\n)*  sum_gradients ")
        self.assertIn("\n  rank 2: after step 4; allreduce > forward > backward > forward\n", text)

    def test_a_spinning_rank_is_first(self):
        text = self.first_is(self.stuck("spin=1"), 1, "spin_on_a_flag")
        self.assertRegex(text, r"rank 1 \(host \S+, pid \d+\), running:\n  spin_on_a_flag")

    def test_a_stopped_rank_is_first_and_stays_stopped(self):
        launcher = self.launch("-n", 4, *self.stepper(self.unseen(), "steps=60"))
        launcher.expect("step 10", 4)
        pid = launcher.pids(4)[3]
        os.kill(pid, signal.SIGSTOP)
        until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        self.assertIn(f", pid {pid}), stopped:", self.first_is(launcher, 3, "main"))
        until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        os.kill(pid, signal.SIGCONT)
        launcher.ends_with(0)

    def test_a_rank_asleep_in_python_is_first(self):
        script = self.folder / "train.py"
        script.write_text(PYTHON)
        launcher = self.launch("-n", 3, "--", sys.executable, script)
        launcher.expect("ready", 3)
        text = self.first_is(launcher, 1, "fetch_next_shard")
        self.assertIn(f"  fetch_next_shard at {script}:6\n  <module> at {script}:9\n", text)

    def test_ranks_of_all_nodes_are_merged_and_any_node_can_be_asked(self):
        nodes = self.nodes("-n", 4, *self.stepper("mutex=6"))
        for node in nodes:
            node.expect("at the bad step", 4)
            self.first_is(node, 6, "lock_the_cache")
            job = until(lambda it=node: self.view("stacks", it), lambda it: len(it["recent"]) == 2)
        self.assertEqual(job["problems"], [])
        main = [group for group in job["groups"] if group["role"] == "main"]
        self.assertEqual([group["ranks"] for group in main], [[6], [0, 1, 2, 3, 4, 5, 7]])
        self.assertEqual(functions(main[1])[0], "pcoord_store_barrier")
        self.assertIn("\nranks 0-5, 7, ", self.show("stacks", nodes[0]))

    def test_workers_and_programs_behind_wrappers_are_found(self):
        script = f"timeout 100 {STEPPER} sample=1 | cat; echo done"
        launcher = self.launch("-n", 3, *shell(script))
        launcher.expect("at the bad step", 3)
        self.first_is(launcher, 1, "pcoord_loader_next")
        groups = self.view("stacks", launcher)["groups"]
        (worker,) = [group for group in groups if "decode_sample" in functions(group)]
        self.assertEqual((worker["role"], worker["ranks"]), ("worker", [1]))
        wrappers = {group["process"] for group in groups if group["role"] == "wrapper"}
        self.assertEqual(wrappers, {"sh", "timeout", "cat"})

    def test_a_program_without_pcoord_is_found_behind_its_wrappers(self):
        launcher = self.launch("-n", 2, *shell("echo started; timeout 100 sleep 100; echo done"))
        launcher.expect("started", 2)
        main = until(
            lambda: self.view("stacks", launcher)["groups"][:1],
            lambda groups: groups
            and (groups[0]["process"], groups[0]["ranks"]) == ("sleep", [0, 1]),
        )
        until(lambda: "nanosleep" in functions(self.view("stacks", launcher)["groups"][0])[0])
        self.assertEqual(main[0]["role"], "main")

    def test_a_rank_that_blocks_every_signal_gets_none_and_misses_none(self):
        launcher = self.launch(*actor(f"join signals:{signal.SIGUSR1:d}"))
        launcher.expect("listening")
        for _ in range(5):
            self.assertIn("main", functions(self.view("stacks", launcher)["groups"][0]))
        launcher.signal(signal.SIGUSR1)
        self.assertEqual(launcher.ends_with(0).find(r"signal (\d+)"), [f"{signal.SIGUSR1:d}"])

    def test_a_job_that_is_asked_without_a_break_ends_as_it_would_have(self):
        launcher = self.launch("-n", 4, *self.stepper("loader=", "save=10", "steps=60"))
        launcher.pids(4)
        answers = 0
        while launcher.process.poll() is None:
            answers += "  main" in self.pcoord("stacks", launcher.pid).stdout
        self.assertGreater(answers, 0)
        self.assertEqual(launcher.ends_with(0).outcomes, ["succeeded"] * 4)

    def test_a_frozen_node_is_named_and_a_frozen_coordinator_leaves_the_own_ranks(self):
        nodes = self.nodes("--node-timeout", "100s", *actor("join pid hang"))
        pids = nodes[0].pids(1) | nodes[1].pids(1)
        for frozen, why in [(1, "node 1 gave no stacks in time"), (0, "other nodes are missing")]:
            supervisor = nodes[frozen].supervisor(pids[frozen])
            os.kill(supervisor, signal.SIGSTOP)
            text = self.show("stacks", nodes[1 - frozen])
            os.kill(supervisor, signal.SIGCONT)
            self.assertIn(why, text)
            self.assertRegex(
                text, rf"rank {1 - frozen} \(host \S+, pid \d+\), asleep:\n.*\n  hang_for_ever"
            )

    def test_a_launcher_that_waits_for_nodes_says_that_no_rank_runs(self):
        node = self.node(0, "true")
        node.expect("waiting for node 1")
        self.assertIn("no rank is running", self.show("stacks", node))

    def test_a_job_that_is_stopped_says_so(self):
        launcher = self.launch(*actor("pid hang"))
        supervisor = launcher.supervisor(launcher.pids(1)[0])
        os.kill(supervisor, signal.SIGSTOP)
        until(lambda: ") T " in Path(f"/proc/{supervisor}/stat").read_text())
        result = self.pcoord("stacks", launcher.pid)
        os.kill(supervisor, signal.SIGCONT)
        self.assertEqual((result.returncode, "as by Ctrl-Z" in result.stdout), (1, True))

    def test_what_is_no_launcher_is_refused(self):
        result = self.pcoord("stacks", os.getpid())
        self.assertEqual(result.returncode, 1)
        self.assertIn("is not a running `pcoord run`", result.stderr)


if __name__ == "__main__":
    unittest.main()
