"""`pcoord run` names the true first failure, and restarts as it was told to."""

import itertools
import signal
import socket
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

from launching import ACTOR, BUILD, Launcher, LaunchTest, actor, has_ended, shell

# Rank 0 notices rank 1's failure while that interpreter is still shutting down.
SLOW_EXIT = """
import atexit, os, time
if os.environ["RANK"] == "1":
    atexit.register(lambda: (time.sleep(0.2), open("gone", "w").close(), time.sleep(0.3)))
    raise ValueError("first")
while not os.path.exists("gone"):
    time.sleep(0.01)
os._exit(1)
"""

# <regex> brings half a megabyte of debug information.
LARGE_CRASH = """
#include <regex>
int main() { *(volatile int *)8 = std::regex_match("b", std::regex("a*")); }
"""


class Blame(LaunchTest):
    def test_a_crash_is_reported_with_its_stack_and_stderr(self):
        script = "join pid 2=say:buffered 2=complain:last-words barrier:a 2=segfault hang"
        job = self.launch("-n", 4, *actor(script)).ends_with(128 + signal.SIGSEGV)
        pid, host = job.pids(4)[2], socket.gethostname()
        self.assertIn(f"pcoord: rank 2 (host {host}, pid {pid}) was killed by SIGSEGV", job.text)
        self.assertRegex(job.text, r"stack:\n.*read_bad_pointer")
        self.assertIn("last lines of stderr:\n    last-words", job.text)
        self.assertIn("stopped by the launcher: ranks 0-1, 3", job.text)
        self.assertIn("[2] buffered", job.lines)
        self.assertEqual((job.report["version"], job.report["result"]), (1, "failed"))
        expected = {"kind": "signal", "rank": 2, "pid": pid, "host": host, "signal": 11}
        self.assertEqual({key: job.cause[key] for key in expected}, expected)
        self.assertEqual(job.outcomes, ["stopped", "stopped", "cause", "stopped"])

    def test_the_right_rank_is_blamed_in_a_thousand_runs(self):
        failures = {"segfault": 139, "raise:6": 134, "raise:9": 137, "exit:3": 3, "fail:oops": 1}
        # The others ignore SIGTERM and fail too: through the store, or the moment that the kernel
        # closes the culprit's files, which is before the launcher can hear of its end.
        plots = [
            "barrier:a {r}={failure} barrier:b",
            "{r}=lock:{file} barrier:a {r}={failure} lock:{file} exit:9",
            "barrier:a {r}=leave {r}=sleep:2 {r}={failure} barrier:b",
        ]
        cases = itertools.cycle(itertools.product(range(4), failures, plots))

        def run(index, case):
            rank, failure, plot = case
            script = plot.format(r=rank, failure=failure, file=self.folder / f"{index}.lock")
            job = Launcher(self.folder / f"{index}", "-n", 4, *actor(f"ignore-term join {script}"))
            job.ends_with(failures[failure])
            self.assertEqual(job.cause["rank"], rank, f"{script}\n{job.text}")

        with ThreadPoolExecutor(2) as pool:
            self.assertEqual(len(list(pool.map(run, range(1000), cases))), 1000)

    def check_rank_one_is_blamed(self, before, after="sleep:300"):
        """Rank 0 fails because a link to rank 1 closes, and ends first."""
        link = f"lock:{self.folder}/link"
        script = f"ignore-term join 1={link} barrier:a 0={link} 0=fail:closed"
        job = self.launch("-n", 2, *actor(f"{script} {before} report:NaN unlock {after} exit:3"))
        self.assertEqual(job.ends_with(3).outcomes, ["failed_later", "cause"], job.text)

    def test_the_loss_of_what_is_no_rank_excuses_nobody(self):
        self.check_rank_one_is_blamed("lose-simulator")
        self.check_rank_one_is_blamed("lose-own-store")

    def test_a_loss_that_follows_a_failure_does_not_excuse_it(self):
        self.check_rank_one_is_blamed("", after="await-loss")

    def test_each_loss_excuses_and_not_only_the_first(self):
        # The first is of a rank that is restarted, and so long ago that it explains nothing.
        seen = self.folder / "seen"
        first = f"1@1=await-file:{seen} join 1@0=exit:1 0=await-loss 0=say:seen"
        later = "0=get:back 0=sleep:10100 1=set:back barrier:b 1=leave 1=sleep:200 1=exit:7"
        script = actor(f"ignore-term {first} {later} barrier:c")
        job = self.launch("-n", 2, "--restart", "failed", "--max-restarts", 1, *script)
        # The loss is over once the replacement has joined.
        job.expect("seen")
        seen.touch()
        self.assertEqual(job.ends_with(7).outcomes, ["lost_peer", "cause"])

    def test_a_timeout_that_watches_nothing_says_so_once(self):
        go = self.folder / "go"
        job = self.launch("-n", 2, "--progress-timeout", "20ms", *actor(f"await-file:{go}"))
        job.expect("ranks 0-1 did not join .* not watched by --progress-timeout")
        go.touch()
        self.assertEqual(len(job.ends_with(0).lines), 1)
        for flag in "--progress-timeout", "--heartbeat-timeout":
            (line,) = self.launch(flag, "1h", "true").ends_with(0).lines
            self.assertIn(f"not watched by {flag}", line)
            self.assertEqual(self.launch(flag, "1h", *actor("join")).ends_with(0).lines, [])

    def test_a_rank_that_is_slow_to_exit_is_still_the_cause(self):
        script = "join barrier:a 3=report:no-data 3=leave 3=sleep:200 3=exit:7 0=barrier:b hang"
        job = self.launch("-n", 4, *actor(script)).ends_with(7)
        self.assertIn("exited with code 7: no-data", job.text)
        self.assertEqual(job.outcomes, ["lost_peer", "stopped", "stopped", "cause"])
        self.assertIn("failed after losing a peer: rank 0", job.text)

    def test_a_python_rank_fails_when_it_raises_not_when_it_has_exited(self):
        (self.folder / "slow_exit.py").write_text(SLOW_EXIT)
        job = self.launch("-n", 2, sys.executable, "slow_exit.py", cwd=self.folder).ends_with(1)
        self.assertEqual(job.cause["rank"], 1)
        self.assertIn("ValueError: first", job.cause["stderr_tail"])

    def test_a_rank_that_exits_with_zero_lets_the_others_run_on(self):
        lock = self.folder / "lock"
        script = f"join 0=lock:{lock} barrier:a 0=exit:0 lock:{lock} set:k get:k"
        job = self.launch("-n", 2, *actor(script)).ends_with(0)
        self.assertEqual(job.lines, ["[1] k is from life 0"])
        self.assertEqual((job.report["result"], job.cause), ("succeeded", None))

    def test_a_failure_that_ends_in_exit_code_zero_is_still_shown(self):
        job = self.launch("-n", 3, *actor("1=report:disk-full 2=exit:256")).ends_with(0)
        shown = dict(job.find(r"rank (\d) .* exited with code 0, .* a failure: (.*)"))
        self.assertEqual((sorted(shown), shown["1"]), (["1", "2"], "disk-full"))
        self.assertIn("multiple of 256", shown["2"])

    def test_a_script_may_go_on_after_a_trainer_that_did_not_leave(self):
        self.launch("-n", 2, *shell(f"{ACTOR} join && sleep 6")).ends_with(0)

    def test_a_rank_that_never_joins_is_named_at_once(self):
        job = self.launch("-n", 2, *actor("1=exit:0 join")).ends_with(1)
        self.assertIn("rank 1", job.cause["message"])

    def test_an_abort_ends_the_job_without_a_restart(self):
        script = "join barrier:a 1=abort-job:diverged 1=exit:0 hang"
        job = self.launch("-n", 3, "--max-restarts", 2, *actor(script)).ends_with(42)
        self.assertRegex(job.text, r"rank 1 \(.*\) aborted the job: diverged")
        self.assertEqual((job.cause["kind"], job.report["restarts"]), ("aborted", 0))

    def test_a_rank_that_ignores_sigterm_is_killed_after_the_grace(self):
        script = "ignore-term pid join 0=exit:3 hang"
        job = self.launch("-n", 2, "--grace", "100ms", *actor(script)).ends_with(3)
        self.assertIn("stopped by the launcher with SIGKILL: rank 1", job.text)
        self.assertTrue(has_ended(job.pids(2)[1], timeout=0))

    def test_a_message_cannot_drive_the_terminal_or_break_the_json(self):
        message = '\x1b[2J"quoted"\\'
        job = self.launch(*actor(f"fail:{message}")).ends_with(1)
        self.assertNotIn("\x1b", job.text)
        self.assertEqual(job.cause["message"], message)


class Restarts(LaunchTest):
    def test_the_whole_job_restarts_with_a_fresh_store(self):
        script = "join info peek:id barrier:a 0=set:id barrier:b 1@0=segfault 1@1=exit:2 barrier:c"
        job = self.launch("-n", 2, "--max-restarts", 5, *actor(script)).ends_with(0)
        self.assertEqual(len(job.find("id is unset")), 6)
        self.assertEqual(job.find(r"^\[0\].*attempt (\d) restarts 0"), ["0", "1", "2"])
        self.assertIn("restarting all ranks (restart 1 of 5)", job.text)
        self.assertIn("restarting all ranks in 100 ms (restart 2 of 5)", job.text)
        self.assertIn("read_bad_pointer", job.text)
        self.assertEqual([cause["kind"] for cause in job.report["retried"]], ["signal", "exit"])

    def test_the_launcher_gives_back_the_memory_for_source_lines(self):
        program, lib = self.folder / "crash", BUILD / "lib"
        link = [f"-L{lib}", f"-Wl,-rpath,{lib},--no-as-needed", "-lpcoord"]
        compiler = ["c++", "-g", "-xc++", "-", "-o", program, *link]
        subprocess.run(compiler, input=LARGE_CRASH, text=True, check=True)
        script = f"""
            kib() {{ awk '/RssAnon/ {{ print $2 }}' /proc/$PPID/status; }}
            [ -f first ] || kib > first
            [ $PCOORD_ATTEMPT = 3 ] || exec {program}
            until [ $(($(kib) - $(cat first))) -lt 2048 ]; do sleep 0.01; done
        """
        job = self.launch("--max-restarts", 3, *shell(script), cwd=self.folder).ends_with(0)
        self.assertEqual(len(job.report["retried"]), 3)
        self.assertIn("<stdin>:3", job.report["retried"][0]["stack"])

    def test_only_the_failed_rank_restarts_and_the_store_is_kept(self):
        script = "join info 1@0=set:old 1@0=raise:9 1=get:old 1=set:new !1=get:new barrier:end"
        flags = ["--restart", "failed", "--max-restarts", 1]
        job = self.launch("-n", 3, *flags, *actor(script)).ends_with(0)
        self.assertEqual(job.find(r"^\[1\].*attempt 0 restarts (\d)"), ["0", "1"])
        self.assertEqual(len(job.find("pcoord rank")), 4)
        self.assertIn("[1] old is from life 0", job.lines)
        self.assertIn("[2] new is from life 1", job.lines)
        self.assertEqual([rank["restarts"] for rank in job.report["ranks"]], [0, 1, 0])

    def test_a_replacement_is_never_taken_for_the_rank_that_was_lost(self):
        flags = ["--restart", "failed", "--max-restarts", 200, "--backoff", "0"]
        script = "join 1=pid 1@200=set:done 1@200=exit:0 1=raise:9 get:done"
        job = self.launch("-n", 2, *flags, *actor(script)).ends_with(0)
        self.assertEqual((len(job.find(r"\] pid")), job.find("stopped responding")), (201, []))

    def test_the_budget_runs_out_under_either_policy(self):
        for policy in ("all", "failed"):
            flags = ["--restart", policy, "--max-restarts", 2, "--backoff", "1ms"]
            job = self.launch("-n", 2, *flags, *actor("1=say:try 1=exit:5 hang")).ends_with(5)
            self.assertEqual(len(job.find(r"\[1\] try")), 3)
            self.assertIn("this came after 2 restarts", job.text)

    def test_some_exit_codes_are_not_retried(self):
        flags = ["--max-restarts", 9, "--no-retry-codes", "4,64"]
        job = self.launch(*flags, *actor("*@0=exit:5 exit:64")).ends_with(64)
        self.assertEqual(job.report["restarts"], 1)

    def test_a_restart_leaves_nothing_of_the_earlier_attempt(self):
        script = f"""cd {self.folder}
            if [ $PCOORD_ATTEMPT = 1 ]; then ! kill -0 $(cat pid) 2>/dev/null; exit; fi
            mkfifo ready; setsid sh -c 'echo $$ >pid; echo >ready; exec sleep 600' &
            cat ready; exit 1"""
        self.launch("--max-restarts", 1, *shell(script)).ends_with(0)

    def test_each_rank_that_never_started_has_a_reason(self):
        job = self.launch("-n", 8, "--restart", "rejoin", "--min-ranks", 1, "--", "./absent")
        for what in job.ends_with(127).find(r"rank \d \(host \S+\)(.*)"):
            self.assertRegex(what, "^ (could not be|was not) started")
        self.assertIn("no such file", job.text)

    def test_a_signal_ends_the_back_off(self):
        job = self.launch("--max-restarts", 9, "--backoff", "1h", *actor("exit:5"))
        job.expect("restarting all ranks in")
        job.signal(signal.SIGINT)
        self.assertEqual(job.ends_with(5).report["restarts"], 1)


class Hangs(LaunchTest):
    def test_the_rank_that_the_others_wait_for_is_named_with_its_stack(self):
        script = "join steps:3 2=hang steps:1"
        job = self.launch("-n", 4, "--progress-timeout", "2s", *actor(script)).ends_with(124)
        self.assertRegex(job.text, r"rank 2 \(.*\) made no progress for 2 s after step 3")
        self.assertIn('barrier "step"', job.cause["message"])
        self.assertIn("ranks 0-1, 3", job.cause["message"])
        self.assertIn("hang_for_ever", job.cause["stack"])
        self.assertEqual(job.cause["kind"], "stalled")

    def test_a_slow_start_and_an_announced_pause_are_left_alone(self):
        script = "1=sleep:2500 join steps:1 0=pause:60000 0=sleep:2500 steps:1"
        self.launch("-n", 2, "--progress-timeout", "2s", *actor(script)).ends_with(0)

    def test_the_time_after_the_last_step_counts_until_a_pause_or_leaving(self):
        flags = "-n", 2, "--progress-timeout", "2s"
        script = "join steps:1 0={} 0=sleep:3000"
        spared = [self.launch(*flags, *actor(script.format(it))) for it in ("pause:60000", "leave")]
        job = self.launch(*flags, *actor("join steps:1 0=hang")).ends_with(124)
        self.assertRegex(job.text, r"rank 0 \(.*\) made no progress for 2 s after step 1")
        for job in spared:
            job.ends_with(0)

    def test_without_a_progress_timeout_a_quiet_rank_is_left_alone(self):
        script = "join steps:1 1=sleep:3000 steps:1"
        self.launch("-n", 2, "--heartbeat-timeout", "2s", *actor(script)).ends_with(0)

    def test_a_stuck_rank_can_be_restarted_alone(self):
        flags = ["--progress-timeout", "2s", "--restart", "failed", "--max-restarts", 1]
        script = "join progress 1@0=hang 1=set:done get:done"
        job = self.launch("-n", 2, *flags, *actor(script)).ends_with(0)
        self.assertEqual([(c["rank"], c["kind"]) for c in job.report["retried"]], [(1, "stalled")])

    def test_a_replacement_that_freezes_too_is_noticed(self):
        flags = ["--heartbeat-timeout", "2s", "--restart", "failed", "--max-restarts", 1]
        job = self.launch(*flags, *actor(f"join raise:{signal.SIGSTOP:d}")).ends_with(124)
        self.assertEqual(job.report["restarts"], 1)

    def test_a_frozen_rank_is_named(self):
        script = f"join barrier:a 1=raise:{signal.SIGSTOP:d} barrier:b"
        job = self.launch("-n", 3, "--heartbeat-timeout", "2s", *actor(script)).ends_with(124)
        self.assertEqual((job.cause["rank"], job.cause["kind"]), (1, "unresponsive"))


if __name__ == "__main__":
    unittest.main()
