"""Ranks with the first release's library, under today's launchers on several nodes."""

import os
import signal
from pathlib import Path

from first_release import RELEASED_LIBRARY
from launching import NodesTest, actor

RELEASED = ["-n", 2, "--env", f"LD_PRELOAD={RELEASED_LIBRARY}"]


class ReleasedRanks(NodesTest):
    def test_they_train_until_all_stop_at_one_step(self):
        nodes = self.nodes(*RELEASED, *actor("join 5=set:k get:k pid train leave"), of=3)
        for node in nodes:
            node.expect("] training", 2)
            self.assertEqual(len(node.find("k is from life 0")), 2)
        pid = nodes[2].pids(2)[5]
        self.assertIn("released/lib/libpcoord.so", Path(f"/proc/{pid}/maps").read_text())
        os.kill(pid, signal.SIGUSR1)
        steps = [step for node in nodes for step in node.ends_with(0).find(r"stopped at (\d+)")]
        self.assertEqual(steps, steps[:1] * 6)

    def test_they_learn_of_a_crash_and_are_restarted(self):
        script = actor("ignore-term join steps:3 4@0=segfault steps:3")
        for node in self.nodes("--max-restarts", 1, *RELEASED, *script, of=3):
            report = node.ends_with(0).report
            self.assertEqual([cause["rank"] for cause in report["retried"]], [4])

    def test_a_frozen_one_is_named(self):
        script = actor(f"join barrier:up 3=raise:{signal.SIGSTOP} barrier:never")
        for node in self.nodes("--heartbeat-timeout", "1s", "--grace", 1, *RELEASED, *script):
            cause = node.ends_with(124).cause
            self.assertEqual((cause["kind"], cause["rank"]), ("unresponsive", 3))
