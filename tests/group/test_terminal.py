"""A job at a terminal: pdb, Ctrl-C, Ctrl-Z, fg and bg."""

import fcntl
import os
import signal
import struct
import sys
import termios
import time
import unittest

from launching import ACTOR, PCOORD, has_ended
from terminal import CTRL_C, CTRL_Z, TerminalTest, await_state, await_true, has_members

# `timeout` ignores SIGTTIN, and in a script it leads a process group of its own.
WRAPPERS = "{}", "bash -c '{}; true'", "timeout 600 {}", "sh -c 'timeout 600 {}; true'"


class Input(TerminalTest):
    def start_pdb(self, wrapper):
        script = (
            "import os\nloss = 6 * 707\nif os.environ['RANK'] == '0':\n    breakpoint()\npass\n"
        )
        (self.folder / "train.py").write_text(script)
        command = f"{sys.executable} train.py"
        self.run_job(f"-n 2 {wrapper.format(command)}")
        self.expect(r"\(Pdb\) ")

    def test_pdb_works_on_rank_zero(self):
        for wrapper in WRAPPERS:
            self.start_pdb(wrapper)
            self.type("p loss\n")
            self.expect("4242")
            self.type("c\n")
            self.check_status(0)

    def test_ctrl_z_at_a_prompt_and_fg(self):
        for wrapper in WRAPPERS:
            self.start_pdb(wrapper)
            self.type("p loss\n")
            self.expect(r"(?s)4242.*\(Pdb\) ")
            self.type(CTRL_Z)
            self.expect("(?s)Stopped.*ready> ")
            self.type("fg\n")
            self.expect("train.py.*\r\n")
            self.type("p loss + 1\n")
            self.expect("4243")
            self.type("c\n")
            self.check_status(0)

    def test_ctrl_c_stops_the_whole_job_while_rank_zero_has_the_terminal(self):
        self.run_job("-n 2 --max-restarts 3 sh -c '[ $RANK = 0 ] && exec tr a b; exec sleep 600'")
        self.expect("600'\r\n")
        self.type("aaa\n")
        self.expect("bbb")
        self.type(CTRL_C)
        self.expect("the job was stopped by SIGINT")
        self.check_status(130)

    def test_ctrl_c_works_once_the_process_that_had_the_terminal_is_gone(self):
        killed = """[ -e go ] && echo pid $$ && exec sleep 600
            [ $RANK = 0 ] && trap '' TERM && cat up && read line && touch go && exec sleep 600
            : >up; until [ -e go ]; do sleep 0.01; done; exit 1"""
        os.mkfifo(self.folder / "up")
        for flags, script in (
            ("-n 2 --grace 50ms --max-restarts 1", killed),
            ("", "timeout 600 head -1; echo pid $$; exec sleep 600"),
        ):
            (self.folder / "rank").write_text(script)
            self.run_job(f"{flags} sh rank")
            self.expect("sh rank\r\n")
            self.type("line\n")
            self.pids(1)
            await_true(lambda: has_members(os.tcgetpgrp(self.terminal)))
            self.type(CTRL_C)
            self.expect("the job was stopped by SIGINT")
            self.check_status(130)

    def test_a_job_in_the_background_takes_no_input_until_fg(self):
        for wrapper in WRAPPERS:
            self.run_job(wrapper.format("tr a b"), end=" &")
            self.expect("Stopped")
            self.type("echo $((6 * 7))\n")
            self.expect("(?s)42.*ready> ")
            self.type("fg\n")
            self.expect("tr a b.*\r\n")
            self.type("aaa\n\x04")
            self.expect("bbb")
            self.check_status(0)

    def test_ctrl_c_ends_a_loop_of_jobs(self):
        (self.folder / "rank").write_text("echo pid $$; exec sleep 600")
        (self.folder / "script").write_text(f"for i in 1 2; do {PCOORD} run sh rank; done")
        self.type("bash script\n")
        self.pids(1)
        self.type(CTRL_C)
        self.check_status(130)

    def test_a_copy_of_ctrl_c_from_a_wrapper_of_the_launcher_leaves_the_grace(self):
        self.type(f"timeout 600 {PCOORD} run {ACTOR} signals:{signal.SIGINT:d} sleep:300\n")
        self.expect("listening")
        self.type(CTRL_C)
        self.check_status(0)

    def test_a_job_that_waits_for_the_terminal_in_the_background_can_be_ended(self):
        (self.folder / "rank").write_text("trap '' TERM; read line")
        self.run_job("--grace 100ms sh rank", end=" &")
        self.expect("Stopped")
        self.type("kill %1\n")
        self.expect("Exit 143")

    def test_a_script_gets_its_terminal_back_as_it_was(self):
        rank = "sh -c 'stty -echo; kill -KILL $$'"
        script = f'{PCOORD} run {rank}; echo after; read line; stty -a | grep -o " echo " | tr e E'
        (self.folder / "script").write_text(script)
        self.type("sh script\n")
        self.expect("after")
        self.type("line\n")
        self.expect(" Echo ")
        self.check_status(0)

    def test_ranks_see_a_new_size(self):
        rank = "trap 'stty size <&1; exit' WINCH; echo pid $$; while :; do sleep 0.01; done"
        (self.folder / "rank").write_text(rank)
        self.run_job("--no-labels sh rank")
        self.pids(1)
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
        self.expect("33 111")
        self.check_status(0)


class Suspension(TerminalTest):
    def suspend(self, pids):
        self.type(CTRL_Z)
        self.expect("(?s)Stopped.*ready> ")
        await_state(pids, lambda now: now == "T")

    def test_no_timeout_counts_the_time_that_a_job_was_suspended(self):
        timeouts = "--progress-timeout 3s --heartbeat-timeout 2s"
        script = "join steps:1 pid 1=await-file:go 1=sleep:100 meet-within:3000 steps:1"
        self.run_job(f"-n 2 {timeouts} {ACTOR} {script}")
        self.expect("(?s)(?=.*waiting)(?=.*pid \\d+\\s.*pid \\d+\\s)")
        self.suspend(self.pids(2))
        # What is tested is that time passes.
        time.sleep(4)
        (self.folder / "go").touch()
        self.type("fg\n")
        self.check_status(0)

    def start_family(self):
        family = "setsid sleep 600 & echo pid $!; sleep 600 & echo pid $!; echo pid $$; wait"
        self.run_job(f"-n 2 sh -c '{family}'")
        pids = self.pids(6)
        self.suspend(pids)
        return pids

    def test_every_descendant_pauses_and_bg_resumes_them(self):
        pids = self.start_family()
        self.type("bg\n")
        await_state(pids, lambda now: now != "T")
        self.type("kill %1\n")
        self.assertEqual([pid for pid in pids if not has_ended(pid)], [])

    def test_nothing_survives_a_sigkill_of_a_suspended_job(self):
        pids = self.start_family()
        self.type(f"kill -{signal.SIGKILL:d} %1\n")
        self.assertEqual([pid for pid in pids if not has_ended(pid)], [])


if __name__ == "__main__":
    unittest.main()
