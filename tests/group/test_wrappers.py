"""Ranks that are scripts: signals reach the program inside, and what they start can finish."""

import os
import sys
import time
import unittest
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2

from launching import ACTOR, LaunchTest, actor, has_ended

SAVER = """import os, signal, sys
warnings = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in warnings:
    signal.signal(number, lambda *_: None)
print("listening", os.getpid(), os.getppid())
print("warned", os.read(reader, 1)[0])
open(sys.argv[1]).close()
print("saved")
sys.exit(int(os.environ.get("CODE", 0)))
"""


class WrapperTest(LaunchTest):
    def setUp(self):
        super().setUp()
        (self.folder / "saver.py").write_text(SAVER)
        os.mkfifo(self.folder / "go")
        self.saver = f"{sys.executable} saver.py go"

    def bash(self, script, *flags, **options):
        return self.launch(*flags, "bash", "-c", script, cwd=self.folder, **options)

    def let_it_save(self, job, number):
        self.assertEqual(job.expect(r"warned (\d+)"), [f"{number:d}"])
        (self.folder / "go").write_text("")


class Warnings(WrapperTest):
    def test_a_warning_passes_every_kind_of_wrapper(self):
        call = f"{sys.executable} -c 'import subprocess, sys; subprocess.call(sys.argv[1:])'"
        for wrapper in (
            "{}",
            "sh -c '{}; true'",
            "{} | tee log",
            "exec > >(tee log); {}",
            "trap 'echo cleanup' EXIT; {}",
            "trap 'echo trapped' USR1; {}",
            "trap '' USR1; {}",
            "sleep 600 & {}",
            "{} & wait $!",
            "{} & trap 'kill -USR1 $!' USR1; echo listening; while ! wait $!; do :; done",
            "timeout 600 {}",
            call + " {}",
        ):
            with self.subTest(wrapper):
                job = self.bash(wrapper.format(self.saver) + "; echo done $?")
                job.expect("listening", 1 + wrapper.count("listening"))
                job.signal(SIGUSR1)
                self.let_it_save(job, SIGUSR1)
                said = job.ends_with(0).find("] (saved|done .*|cleanup)")
                self.assertEqual(said[:2], ["saved", "done 0"])

    def test_a_warning_reaches_a_program_that_uses_sigwait_and_a_script_with_a_trap(self):
        for script in (
            f"stdbuf -oL {ACTOR} signals:{SIGUSR2:d} say:saved | cat; true",
            "set -e; trap 'echo saved; exit' USR2; echo listening; while :; do sleep 0.01; done",
        ):
            job = self.bash(script)
            job.expect("listening")
            job.signal(SIGUSR2)
            self.assertEqual(job.ends_with(0).lines[-1], "[0] saved")

    def test_a_program_goes_on_if_a_schedulers_warning_kills_its_wrapper(self):
        for code in 0, 7:
            job = self.bash(f"{self.saver}; true", env={"CODE": str(code)})
            ((program, wrapper),) = job.expect(r"listening (\d+) (\d+)")
            for pid in program, wrapper:
                os.kill(int(pid), SIGUSR1)
            job.expect("SIGUSR1 killed the wrapper of rank 0")
            self.let_it_save(job, SIGUSR1)
            self.assertIn("[0] saved", job.ends_with(code).lines)

    def test_a_stopping_signal_reaches_the_program_as_it_is_and_spares_tee(self):
        for number, code in (SIGTERM, 128 + SIGTERM), (SIGINT, 0):
            job = self.bash(f"{self.saver} | tee log; true", "--grace", "1h")
            job.expect("listening")
            job.signal(number)
            self.let_it_save(job, number)
            self.assertIn("[0] saved", job.ends_with(code).lines)
            self.assertIn("saved", (self.folder / "log").read_text())

    def test_ctrl_c_ends_a_program_with_no_handler_behind_bash(self):
        for pipe in "", "| tee log":
            job = self.bash(f"stdbuf -oL {ACTOR} say:up hang {pipe}; echo next", "--grace", "1h")
            job.expect("up")
            job.signal(SIGINT)
            self.assertNotIn("next", job.ends_with(128 + SIGINT).text)

    def test_a_rank_that_the_scheduler_killed_first_has_not_failed(self):
        job = self.launch("-n", 2, *actor(f"pid 0=hang signals:{SIGUSR1:d}"))
        job.expect("listening")
        os.kill(job.pids(2)[0], SIGINT)
        job.expect(f"signal {SIGTERM:d}")
        # The lower number is taken first, so rank 1 ends only once the job has been interrupted.
        job.signal(SIGINT)
        job.signal(SIGUSR1)
        self.assertEqual(job.ends_with(128 + SIGINT).report["result"], "interrupted")


class StoppedExitCode(WrapperTest):
    FLAG = ("--stopped-exit-code", 75)

    def test_a_job_that_stopped_well_gets_the_code(self):
        for number in SIGTERM, SIGUSR1:
            for script in "exec {}", "{}; true", "bash -c '{}; true'; true":
                job = self.bash(script.format(self.saver), *self.FLAG)
                job.expect("listening")
                job.signal(number)
                self.let_it_save(job, number)
                report = job.ends_with(75).report
                outcome = report["result"], report["interrupted_by"], report["exit_code"]
                self.assertEqual(outcome, ("interrupted", number, 75))

    def test_programs_that_exit_at_once_count_though_their_wrappers_are_slow_to_die(self):
        # On one CPU, a wrapper of low priority acts on its signal only after its program.
        one_cpu = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
        script = f"{ACTOR} signals:{SIGTERM:d} & renice 19 $$; echo listening; wait"
        job = self.bash(script, "-n", 8, *self.FLAG, prefix=one_cpu)
        job.expect("listening", 16)
        job.signal(SIGTERM)
        job.ends_with(75)

    def test_a_stop_that_one_rank_requested_gets_the_code(self):
        job = self.launch("-n", 2, *self.FLAG, *actor("join pid train"))
        job.expect("training", 2)
        os.kill(job.pids(2)[1], SIGUSR1)
        job.ends_with(75)

    def test_all_nodes_get_the_code_whichever_is_warned(self):
        meeting = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{self.reserve_port()}"]
        script = actor(f"1=signals:{SIGUSR1:d}")
        nodes = [self.launch(*meeting, "--node-rank", n, *self.FLAG, *script) for n in range(2)]
        nodes[1].expect("listening")
        nodes[1].signal(SIGUSR1)
        for node in nodes:
            node.ends_with(75)

    def test_a_job_that_finished_or_did_not_stop_well_keeps_its_own_code(self):
        self.launch(*self.FLAG, "true").ends_with(0)
        for script, code in ("say:listening hang", 143), (f"signals:{SIGTERM:d} exit:9", 9):
            job = self.launch(*self.FLAG, *actor(script))
            job.expect("listening")
            job.signal(SIGTERM)
            job.ends_with(code)

    def test_a_program_that_outlasts_the_grace_has_not_stopped_well_though_its_helper_has(self):
        helper = f"stdbuf -oL {ACTOR} signals:{SIGTERM:d}"
        job = self.bash(f"{helper} & {self.saver}; true", *self.FLAG, "--grace", "500ms")
        job.expect("listening", 2)
        job.signal(SIGTERM)
        self.assertEqual(job.ends_with(128 + SIGTERM).report["ranks"][0]["signal"], SIGKILL)

    def test_a_checkpoint_that_fails_behind_a_script_gives_its_own_code(self):
        job = self.bash(f"sleep 600 & {self.saver}; true", *self.FLAG, env={"CODE": "3"})
        job.expect("listening")
        job.signal(SIGTERM)
        self.let_it_save(job, SIGTERM)
        self.assertEqual(job.ends_with(3).report["result"], "failed")


class Leftovers(WrapperTest):
    def test_a_slow_tee_passes_on_the_last_lines_however_the_rank_ends(self):
        for end, code in ("exit 0", 0), ("exit 3", 3), ("kill -KILL $$", 128 + SIGKILL):
            job = self.bash(f"exec > >(sleep 0.2; tee log); seq 2000; {end}").ends_with(code)
            self.assertIn("[0] 2000", job.lines)
            self.assertEqual((self.folder / "log").read_text().split()[-1], "2000")

    def test_what_lingers_gets_sigterm_and_the_grace_before_a_restart_or_the_end(self):
        for prefix, policy in ("", "all"), ("setsid", "all"), ("", "failed"):
            script = f"""[ -e ready ] && exec echo restarted
                mkfifo ready; {prefix} {self.saver} & cat ready; exit 1"""
            job = self.bash(script, "--restart", policy, "--max-restarts", 1, "--grace", "1h")
            job.expect("listening")
            (self.folder / "ready").write_text("")
            self.let_it_save(job, SIGTERM)
            self.assertEqual(job.ends_with(0).find("] (saved|restarted)"), ["saved", "restarted"])
            (self.folder / "ready").unlink()

    def test_a_restart_ends_what_a_stalled_rank_left_though_it_exited_with_zero(self):
        script = f"""[ -e ran ] && exec echo restarted
            touch ran; trap 'exit 0' ABRT; {ACTOR} join progress hang & wait"""
        flags = "--progress-timeout", "500ms", "--restart", "failed", "--max-restarts", 1
        self.assertIn("[0] restarted", self.bash(script, *flags).ends_with(0).lines)

    def test_what_ignores_sigterm_is_killed_after_the_grace_or_a_second_ctrl_c(self):
        script = "trap '' TERM; sleep 600 & echo member $!; setsid sleep 600 & echo member $!"
        for grace in "100ms", "1h":
            job = self.bash(script, "--grace", grace)
            if grace == "1h":
                job.expect("waiting for processes that a rank left running")
                job.signal(SIGTERM)
                while not has_ended(job.pid, timeout=0.05):
                    job.signal(SIGINT)
            members = job.ends_with(0).find(r"member (\d+)")
            self.assertEqual([has_ended(int(pid), timeout=0) for pid in members], [True, True])


class Suspension(WrapperTest):
    def suspend_within_the_grace(self, job, *pids):
        job.expect("warned")
        pids = [*map(int, pids), job.pid]
        for pid in pids:
            os.kill(pid, SIGSTOP)
        # What is tested is that time passes.
        time.sleep(6)
        for pid in pids:
            os.kill(pid, SIGCONT)
        self.assertFalse(has_ended(pids[0], timeout=0.5), "it was killed as it woke")
        self.let_it_save(job, SIGTERM)
        self.assertIn("[0] saved", job.ends_with(0).lines)

    def test_it_uses_none_of_a_ranks_grace(self):
        job = self.bash(f"exec {self.saver}", "--grace", "5s")
        ((rank, supervisor),) = job.expect(r"listening (\d+) (\d+)")
        job.signal(SIGTERM)
        self.suspend_within_the_grace(job, rank, supervisor)

    def test_it_uses_none_of_the_grace_of_what_a_rank_left(self):
        os.mkfifo(self.folder / "ready")
        job = self.bash(f"{self.saver} & cat ready", "--grace", "5s")
        ((leftover, rank),) = job.expect(r"listening (\d+) (\d+)")
        supervisor = job.supervisor(rank)
        (self.folder / "ready").write_text("")
        self.suspend_within_the_grace(job, leftover, supervisor)


if __name__ == "__main__":
    unittest.main()
