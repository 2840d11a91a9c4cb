"""What becomes of the ranks' output."""

import os
import pty
import re
import resource
import select
import signal
import subprocess
import unittest
from datetime import datetime, timedelta, timezone

from launching import ENVIRONMENT, PATIENCE, PCOORD, LaunchTest, actor, has_ended, shell

RED = r"printf '\033[31mred\033[0m\n'"


class Output(LaunchTest):
    def test_no_line_is_lost_mixed_or_moved_to_the_other_stream(self):
        done = self.pcoord("run", "-n", 4, *shell("seq 20000; printf 'no newline' >&2"))
        for rank in range(4):
            ours = [line[4:] for line in done.stdout.splitlines() if line[:4] == f"[{rank}] "]
            self.assertEqual(ours, [str(number) for number in range(1, 20001)])
        self.assertEqual(sorted(done.stderr.splitlines()), [f"[{n}] no newline" for n in range(4)])

    def test_without_labels_bytes_pass_unchanged(self):
        data = bytes(range(256)) * 4096 + b"\n"
        done = self.pcoord("run", "--no-labels", "cat", input=data, text=False)
        self.assertEqual(done.stdout, data)

    def test_logs_have_each_stream_of_each_attempt(self):
        logs = self.folder / "new/logs"
        script = actor("say:out complain:err join *@0=exit:1")
        self.launch("-n", 2, "--log-dir", logs, "--max-restarts", 1, *script).ends_with(0)
        self.assertEqual((logs / "rank-1.out").read_text(), "out\nout\n")
        self.assertEqual((logs / "rank-0.err").read_text(), "err\nerr\n")

    def test_a_terminal_gets_colour_and_live_progress_bars(self):
        ours, theirs = pty.openpty()
        script = shell(r"[ -t 2 ] && printf '\r10%%\r20%%' >&2; exec sleep 600")
        options = {"stdout": theirs, "stderr": theirs, "env": {**ENVIRONMENT, "TERM": "xterm"}}
        with subprocess.Popen([PCOORD, "run", *script], **options) as launcher:
            shown = b""
            while b"20%" not in shown and select.select([ours], [], [], PATIENCE)[0]:
                shown += os.read(ours, 4096)
            launcher.kill()
        label = b"\x1b[36m[0]\x1b[0m "
        self.assertTrue(shown.endswith(b"\r" + label + b"10%\r" + label + b"20%"), shown)

    def start_piped(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        launcher = subprocess.Popen([PCOORD, "run", "-n", "2", *args], env=ENVIRONMENT, **pipes)
        self.addCleanup(launcher.__exit__, None, None, None)
        self.addCleanup(launcher.kill)
        return launcher

    def test_piping_into_head_ends_the_job_quietly(self):
        launcher = self.start_piped(*shell("exec yes $$"))
        rank = int(launcher.stdout.readline().split()[1])
        launcher.stdout.close()
        self.assertEqual(launcher.wait(PATIENCE), 128 + signal.SIGPIPE)
        self.assertEqual(launcher.stderr.read(), b"")
        self.assertTrue(has_ended(rank, timeout=0))

    def test_a_reader_who_stops_reading_cannot_keep_the_job_alive(self):
        launcher = self.start_piped("yes")
        launcher.stdout.readline()
        launcher.terminate()
        self.assertEqual(launcher.wait(PATIENCE), 128 + signal.SIGTERM)


class Files(LaunchTest):
    def test_colour_meant_for_a_terminal_reaches_no_file(self):
        script = f"[ -t 1 ] && {RED} && {RED} >&2; echo loss | grep --color=auto loss"
        done = self.pcoord("run", "--log-dir", self.folder, *shell(script), env={"TERM": "xterm"})
        self.assertEqual((done.stdout, done.stderr), ("[0] red\n[0] loss\n", "[0] red\n"))
        self.assertEqual((self.folder / "rank-0.out").read_text(), "red\nloss\n")

    def test_without_a_pseudo_terminal_nothing_is_taken_out(self):
        done = self.pcoord("run", "--no-pty", *shell(f"[ -p /dev/stdout ] && {RED}"))
        self.assertEqual(done.stdout, "[0] \x1b[31mred\x1b[0m\n")

    def test_logs_can_carry_times_and_mark_each_attempt(self):
        for policy, mark in ("all", "attempt 1"), ("failed", "attempt 0, restart 1"):
            logs = self.folder / policy
            flags = ["--timestamps", "--log-dir", logs, "--restart", policy, "--max-restarts", 1]
            job = self.launch(*flags, *actor("pid *@0=exit:1")).ends_with(0)
            first, second = job.find(r"^\S+Z \[0\] pid (\d+)$")
            lines = [line.split(" ", 1) for line in (logs / "rank-0.out").read_text().splitlines()]
            expected = [f"pcoord: attempt 0: rank 0 is pid {first}", f"pid {first}"]
            expected += [f"pcoord: {mark}: rank 0 is pid {second}", f"pid {second}"]
            self.assertEqual([text for _, text in lines], expected)
            for time, _ in lines:
                age = datetime.now(timezone.utc) - datetime.strptime(time, "%Y-%m-%dT%H:%M:%S.%f%z")
                self.assertTrue(timedelta() <= age < timedelta(seconds=PATIENCE), time)


class Losses(LaunchTest):
    def run_into(self, *args, full, limit=None):
        """Returns the exit code and stderr, with one stream on a full disk."""
        with open("/dev/full", "w") as disk:
            streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, full: disk}
            options = {"env": ENVIRONMENT, "text": True, "timeout": PATIENCE, "check": False}
            done = subprocess.run([PCOORD, *map(str, args)], preexec_fn=limit, **options, **streams)
        return done.returncode, done.stderr

    def test_a_failed_write_is_told_once_or_else_by_the_exit_code(self):
        told = "pcoord: the ranks' standard output is incomplete: No space left on device\n"
        self.assertEqual(self.run_into("run", "-n", 2, "seq", 99999, full="stdout"), (0, told))
        self.assertEqual(self.run_into("run", *shell("echo x >&2"), full="stderr")[0], 1)
        self.assertEqual(self.run_into("run", *shell("echo x >&2; exit 5"), full="stderr")[0], 5)

    def test_a_log_beyond_the_file_size_limit_is_told(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

        args = ["run", "--log-dir", self.folder, "seq", 500000]
        code, said = self.run_into(*args, full="stdin", limit=limit)
        self.assertEqual(
            (code, said), (0, "pcoord: the ranks' logs are incomplete: File too large\n")
        )

    def test_every_command_says_that_it_could_not_print(self):
        job = self.launch(*actor("say:up hang"))
        job.expect("up")
        for args in ["status", job.pid], ["env"], ["--help"], ["--version"], ["completions", "zsh"]:
            code, said = self.run_into(*args, full="stdout")
            self.assertEqual(code, 1, args)
            self.assertIn("No space left", said)

    def test_a_report_to_stdout_follows_what_the_log_holds(self):
        script = f"echo earlier >log; {PCOORD} run --report /dev/stdout echo ran >>log"
        subprocess.run(["sh", "-c", script], cwd=self.folder, env=ENVIRONMENT, check=True)
        self.assertRegex((self.folder / "log").read_text(), r"(?s)^earlier\n.*\] ran\n\{.*\}\n$")

    def test_a_report_that_cannot_be_written_hides_no_failure(self):
        for script, code in ("exit:3", 3), ("exit:0", 1):
            done = self.pcoord("run", "--report", "/dev/full", *actor(script))
            self.assertEqual(done.returncode, code)
            self.assertIn('writing the report "/dev/full": No space left', done.stderr)

    def test_a_start_that_fails_for_want_of_memory_says_so(self):
        refusals = []
        for mebibytes in range(8, 400, 2):
            script = f'ulimit -v {mebibytes << 10}; exec "$0" "$@"'
            options = {"env": ENVIRONMENT, "capture_output": True, "timeout": PATIENCE}
            if subprocess.run(
                ["sh", "-c", script, PCOORD, "-V"], check=False, **options
            ).returncode:
                continue
            done = subprocess.run(
                ["sh", "-c", script, PCOORD, "run", "true"], check=False, **options
            )
            if done.returncode == 0:
                break
            self.assertRegex(done.stderr, b"memory", mebibytes)
            refusals.append(done.stderr)
        self.assertTrue(any(re.search(b"thread pcoord-output", said) for said in refusals))


if __name__ == "__main__":
    unittest.main()
