"""Ranks that start slowly or never, as on a stalled file system, beside ranks that run."""

import contextlib
import os
import shutil
import threading
import unittest
from pathlib import Path
from signal import SIGKILL, SIGTERM

from launching import ACTOR, LaunchTest, actor, has_ended

SAVER = f"signals:{SIGTERM:d}"


def children(pid):
    for status in (Path("/proc", name, "status") for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text(errors="replace"):
                yield int(status.parent.name)


class SlowStarts(LaunchTest):
    def launch_rank_0_of(self, ranks, *args):
        """Each other rank starts only once it is released, since its log is a FIFO."""
        for rank in range(1, ranks):
            os.mkfifo(self.folder / f"rank-{rank}.out")
        job = self.launch("-n", ranks, "--log-dir", self.folder, *args)
        job.expect("listening")
        return job

    def release(self, rank):
        reader = os.open(self.folder / f"rank-{rank}.out", os.O_RDONLY | os.O_NONBLOCK)
        self.addCleanup(os.close, reader)

    def codes_after_sigterm(self, job):
        job.signal(SIGTERM)
        return [rank["code"] for rank in job.ends_with(128 + SIGTERM).report["ranks"]]

    def test_a_rank_that_never_starts_keeps_no_signal_from_the_others(self):
        job = self.launch_rank_0_of(2, *actor(SAVER))
        job.expect("waiting for rank.*1 to start")
        self.assertEqual(self.codes_after_sigterm(job), [0, None])

    def test_a_stop_does_not_wait_for_a_long_line_of_slow_starts(self):
        job, ended = self.launch_rank_0_of(100, *actor(SAVER)), threading.Event()
        self.release(1)
        job.expect("listening", 2)

        def release_in_turn():
            for rank in range(2, 100):
                if not ended.wait(0.25):  # The slowness of one start.
                    self.release(rank)

        (releasing := threading.Thread(target=release_in_turn)).start()
        try:
            self.assertEqual(self.codes_after_sigterm(job)[0], 0)
        finally:
            ended.set()
            releasing.join()
        self.assertRegex(job.text, "never started: ranks .*99")

    def test_an_exec_that_never_returns_hides_no_exit_behind_a_wrapper(self):
        program = self.folder / "wrapper"
        program.write_text(f"#!/bin/sh\nexec sh -c '{ACTOR} {SAVER}; true'\n")
        program.chmod(0o755)
        job = self.launch_rank_0_of(2, "--stopped-exit-code", 75, program)
        self.hold_up_exec(program)
        self.release(1)
        job.expect("waiting for rank.*1 to start")
        self.assertEqual(self.codes_after_sigterm(job), [0, None])

    def test_a_killed_launcher_takes_an_exec_that_never_returns_with_it(self):
        program = shutil.copy("/bin/true", self.folder / "slow")
        self.hold_up_exec(program)
        job = self.launch(program)
        job.expect("waiting for rank 0 to start")
        (supervisor,) = children(job.pid)
        (stuck,) = children(supervisor)
        job.kill()
        # The kernel itself lets the exec go on after 45 s.
        self.assertTrue(has_ended(stuck, timeout=20))
        job.ends_with(-SIGKILL)


if __name__ == "__main__":
    unittest.main()
