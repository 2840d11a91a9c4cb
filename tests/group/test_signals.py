"""Signals reach the ranks once, and nothing outlives the launcher."""

import os
import resource
import signal
import unittest
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

from launching import ACTOR, LaunchTest, actor, has_ended, shell

# A rank, its child, a child in a session of its own, and a daemon whose parent is gone.
FAMILY = """sleep 600 & echo member $!
    setsid sh -c 'echo member $$; exec sleep 600' &
    (setsid sh -c 'echo member $$; exec sleep 600' &)
    echo member $$; echo pid $$; wait"""


class Signals(LaunchTest):
    def test_warning_signals_reach_each_rank_once_and_the_job_goes_on(self):
        job = self.launch("-n", 3, *actor(f"pid signals:{SIGTERM:d}"), start_new_session=True)
        job.expect("listening", 3)
        os.killpg(job.pid, SIGUSR1)
        job.expect(f"signal {SIGUSR1:d}", 3)
        # As `killall pcoord` would.
        for pid in (job.pid, job.supervisor(job.pids(3)[0])):
            os.kill(pid, SIGUSR2)
        job.expect(f"signal {SIGUSR2:d}", 3)
        job.signal(SIGTERM)
        job.ends_with(0)
        for rank in range(3):
            seen = [int(number) for number in job.find(rf"^\[{rank}\] signal (\d+)")]
            self.assertEqual(seen, [SIGUSR1, SIGUSR2, SIGTERM])

    def test_a_stopping_signal_is_passed_on_as_it_is_and_nothing_restarts(self):
        def undo_nohup():
            signal.signal(SIGHUP, signal.SIG_DFL)

        for number in (SIGINT, SIGTERM, SIGHUP):
            script = actor("say:up hang")
            job = self.launch("-n", 2, "--max-restarts", 3, *script, preexec_fn=undo_nohup)
            job.expect("up", 2)
            job.signal(number)
            job.ends_with(128 + number)
            self.assertIn(f"the job was stopped by {number.name}", job.text)
            self.assertEqual([rank["signal"] for rank in job.report["ranks"]], [number] * 2)
            self.assertEqual((job.report["result"], job.cause), ("interrupted", None))

    def test_before_the_job_begins_a_signal_simply_ends_the_launcher(self):
        def few_descriptors():
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        # The warning of few descriptors comes just before the report is opened, which never returns.
        os.mkfifo(unread := self.folder / "unread")
        for number in (SIGINT, SIGTERM, SIGUSR1, SIGKILL):
            job = self.launch("--report", unread, "true", report=False, preexec_fn=few_descriptors)
            job.expect("may need")
            job.signal(number)
            job.ends_with(-number)

    def test_a_signal_that_the_job_does_not_take_does_what_it_does_to_any_process(self):
        job = self.launch(*actor("pid hang"))
        rank = job.pids(1)[0]
        job.signal(signal.SIGURG)
        job.signal(signal.SIGALRM)
        job.ends_with(-signal.SIGALRM)
        self.assertTrue(has_ended(rank))

    def test_under_nohup_a_hang_up_is_harmless(self):
        job = self.launch(*actor(f"signals:{SIGUSR1:d}"), prefix=["nohup"])
        job.expect("listening")
        job.signal(SIGHUP)
        job.signal(SIGUSR1)
        self.assertEqual(job.ends_with(0).find(r"signal (\d+)"), [f"{SIGUSR1:d}"])

    def test_a_rank_has_its_whole_grace_even_if_another_dies_first(self):
        script = f"1=say:listening 1=hang signals:{SIGTERM:d} sleep:500 say:saved"
        job = self.launch("-n", 2, "--grace", "1h", *actor(script))
        job.expect("listening", 2)
        job.signal(SIGTERM)
        self.assertIn("[0] saved", job.ends_with(128 + SIGTERM).lines)

    def test_a_trainer_behind_a_wrapper_script_gets_the_grace_too(self):
        job = self.launch(*shell(f"{ACTOR} signals:{SIGTERM:d} sleep:200 say:saved; true"))
        job.expect("listening")
        job.signal(SIGTERM)
        self.assertIn("[0] saved", job.ends_with(128 + SIGTERM).lines)

    def test_an_exit_code_chosen_after_the_signal_is_kept(self):
        job = self.launch(*actor(f"signals:{SIGTERM:d} exit:99"))
        job.expect("listening")
        job.signal(SIGTERM)
        job.ends_with(99)

    def test_a_second_ctrl_c_kills(self):
        job = self.launch("-n", 2, "--grace", "1h", *actor("signals:-1"), start_new_session=True)
        job.expect("listening", 2)
        os.killpg(job.pid, SIGINT)
        job.expect(f"signal {SIGINT:d}", 2)
        # One that comes at once is taken for a copy.
        while not has_ended(job.pid, timeout=0.05):
            os.killpg(job.pid, SIGINT)
        job.ends_with(128 + SIGINT)
        self.assertEqual([rank["signal"] for rank in job.report["ranks"]], [SIGKILL] * 2)

    def test_all_ranks_stop_at_one_step_whoever_is_warned(self):
        for warn_launcher in (True, False):
            job = self.launch("-n", 4, *actor("join pid train"))
            job.expect("training", 4)
            os.kill(*((job.pid, SIGTERM) if warn_launcher else (job.pids(4)[2], SIGUSR1)))
            steps = job.ends_with(0).find(r"stopped at (\d+)")
            self.assertEqual(steps, steps[:1] * 4)


class Orphans(LaunchTest):
    def check_family_dies(self, kill):
        job = self.launch("-n", 2, *shell(FAMILY), start_new_session=True)
        members = [int(pid) for pid in job.expect(r"member (\d+)", 8)]
        supervisor = job.supervisor(job.pids(2)[0])
        kill(job, supervisor)
        self.assertEqual([pid for pid in [*members, supervisor] if not has_ended(pid)], [])
        return job

    def test_nothing_survives_a_sigkill_of_the_launcher(self):
        self.check_family_dies(lambda job, _: job.signal(SIGKILL))

    def test_nothing_survives_a_sigkill_of_the_launchers_process_group(self):
        self.check_family_dies(lambda job, _: os.killpg(job.pid, SIGKILL))

    def test_nothing_survives_a_sigkill_of_the_supervisor(self):
        job = self.check_family_dies(lambda _, supervisor: os.kill(supervisor, SIGKILL))
        self.assertIn("was killed by SIGKILL", job.ends_with(1).text)

    def test_nothing_survives_a_job_that_succeeds(self):
        script = f"""cd {self.folder}; mkfifo ready
            setsid sh -c 'echo member $$; echo >ready; exec sleep 600' & cat ready"""
        (member,) = self.launch(*shell(script)).ends_with(0).find(r"member (\d+)")
        self.assertTrue(has_ended(int(member), timeout=0))

    def test_an_ignored_sigchld_hides_no_exit_code(self):
        def ignore():
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)

        self.launch("-n", 2, *actor("1=exit:6 hang"), preexec_fn=ignore).ends_with(6)


if __name__ == "__main__":
    unittest.main()
