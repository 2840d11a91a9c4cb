"""torchrun's flags and variables, where tests/interop/drop_in has nothing to compare them with."""

import json
import os
import signal
import socket
import sys
import unittest
from pathlib import Path

from launching import ACTOR, LaunchTest, actor, shell


def script(text):
    """A Python rank, which turns into a shell."""
    return [Path(__file__).with_name("execute.py"), *shell(text)[1:]]


class Spelling(LaunchTest):
    def test_a_flag_wins_over_its_variable_even_if_that_is_unusable(self):
        env = {"PET_ROLE": "a", "PET_MAX_RESTARTS": "many", "PET_TEE": "", "PET_MODULE": "0"}
        show = shell("echo $ROLE_NAME $TORCHELASTIC_MAX_RESTARTS")
        self.assertEqual(self.launch("--max_r=2", *show, env=env).ends_with(0).lines, ["[0] a 2"])

    def test_all_unusable_variables_are_named_in_one_line(self):
        env = {"PET_MAX_RESTARTS": "many", "PET_TEE": "4", "PET_STANDALONE": "maybe"}
        done = self.pcoord("run", "true", env=env)
        self.assertEqual((done.returncode, done.stderr.count("\n")), (2, 1))
        for name, value in env.items():
            self.assertIn(f'{name}="{value}"', done.stderr)

    def test_a_variable_from_a_file_with_windows_line_ends_means_the_same(self):
        env = {"PET_ROLE": "a\r", "PET_NPROC_PER_NODE": "2\r", "PET_STANDALONE": "True\r"}
        job = self.launch(*shell("echo $ROLE_NAME."), env={**env, "PET_NNODES": "2"})
        self.assertEqual(job.ends_with(0).find("] (.*)"), ["a."] * 2)

    def test_empty_values_from_unset_shell_variables_count_as_absent(self):
        flags = ["rdzv_endpoint", "rdzv_conf", "log_dir", "local_ranks_filter", "local_addr"]
        job = self.launch(*(f"--{flag}=" for flag in flags), "echo", "up")
        self.assertEqual(job.ends_with(0).lines, ["[0] up"])

    def test_the_programs_own_words_are_left_alone(self):
        words = ["--nnode=1", "--max_restarts", "${local_rank}"]
        job = self.launch("--nnode=1", "--max_restarts", 0, "echo", *words)
        self.assertEqual(job.ends_with(0).lines, ["[0] " + " ".join(words)])

    def test_what_has_no_effect_is_said(self):
        taken = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        flags = ["--rdzv-conf=timout=5", f"--rdzv-endpoint=localhost:{taken.getsockname()[1]}"]
        job = self.launch(*flags, "true", env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}).ends_with(0)
        for part in 'no key "timout"', "MASTER_PORT is a free port", "FILE_TIMER has no effect":
            self.assertIn(part, job.text)
        flags = ["--master-addr=192.0.2.1", "--local-ranks-filter=1"]
        job = self.launch(*flags, "true", env={"PET_NODE_RANK": "1"}).ends_with(0)
        for part in "MASTER_ADDR is loopback", "no output is shown", "PET_NODE_RANK has no effect":
            self.assertIn(part, job.text)


class Endpoints(LaunchTest):
    def test_jobs_of_one_node_may_share_a_static_endpoint(self):
        port = self.reserve_port()
        rank = shell("echo port $MASTER_PORT; exec sleep 1000")
        jobs = [self.launch(f"--rdzv-endpoint=127.0.0.2:{port}", *rank) for _ in range(4)]
        ports = {int(*job.expect(r"\] port (\d+)")) for job in jobs}
        self.assertEqual((len(ports), port in ports), (4, True))

    def test_under_c10d_nodes_may_claim_one_number(self):
        flags = [
            "--nnodes=3",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=localhost:{self.reserve_port()}",
        ]
        nodes = [
            self.launch(*flags, "--node-rank", n, *shell("echo node $GROUP_RANK")) for n in "011"
        ]
        numbers = [n for node in nodes for n in node.ends_with(0).find(r"\] node (\d)")]
        self.assertEqual(sorted(numbers), ["0", "1", "2"])


class Failures(LaunchTest):
    def test_a_rank_whose_output_is_hidden_is_still_explained(self):
        flags = ["-n", 2, "--local-ranks-filter", 0]
        job = self.launch(*flags, *shell('[ $RANK = 0 ] || { echo "no data" >&2; exit 3; }'))
        self.assertRegex(job.ends_with(3).text, "^pcoord: rank 1 .*\n.*stderr:\n +no data")

    def test_an_error_file_gives_the_message_and_is_not_left_behind(self):
        temporary = self.folder / "tmp"
        temporary.mkdir()
        for write, message in [
            ("""echo '{"message": {"message": "a bad batch"}}' >""", "a bad batch"),
            ("""echo '{"message": "a bad batch"}' >""", "a bad batch"),
            ("""echo '{"message": ' >""", ""),
            ("mkfifo", ""),
            ("ln -s /dev/zero", ""),
        ]:
            rank = script(f'{write} "$TORCHELASTIC_ERROR_FILE"; exit 1')
            job = self.launch(*rank, env={"TMPDIR": temporary}).ends_with(1)
            self.assertEqual((job.cause["message"], list(temporary.iterdir())), (message, []))

    def test_an_error_file_is_read_up_to_its_limit(self):
        for size, message in (1 << 20, "a bad batch"), ((1 << 20) + 1, ""):
            (self.folder / "error").write_text('{"message": "a bad batch"}'.rjust(size))
            rank = script('cp error "$TORCHELASTIC_ERROR_FILE"; exit 1')
            job = self.launch(*rank, cwd=self.folder).ends_with(1)
            self.assertEqual(job.cause["message"], message)

    def test_a_rank_gets_no_error_file_that_it_could_not_write(self):
        rank = script("echo ${TORCHELASTIC_ERROR_FILE-unset}")
        job = self.launch(*rank, env={"TMPDIR": self.folder / "absent"})
        self.assertEqual(job.ends_with(0).lines, ["[0] unset"])

    def test_an_earlier_attempts_error_file_is_not_taken_for_this_ones(self):
        write = """echo '{"message": "first"}' > $TORCHELASTIC_ERROR_FILE"""
        rank = script(f"[ $PCOORD_ATTEMPT = 1 ] || {write}; exit 1")
        job = self.launch("--max-restarts", 1, "--log-dir", self.folder, *rank).ends_with(1)
        self.assertEqual((job.report["retried"][0]["message"], job.cause["message"]), ("first", ""))

    def test_the_launchers_own_error_file_gets_the_cause_and_no_rank_writes_there(self):
        path = self.folder / "cause.json"
        env = {"TORCHELASTIC_ERROR_FILE": path}
        job = self.launch(*shell("echo ${TORCHELASTIC_ERROR_FILE-unset}"), env=env).ends_with(0)
        self.assertEqual((job.lines, path.exists()), (["[0] unset"], False))
        self.launch("-n", 2, *actor("join 1=segfault barrier:a"), env=env).ends_with(139)
        error = json.loads(path.read_text())["message"]
        self.assertRegex(error["message"], "rank 1 .* SIGSEGV")
        self.assertIn("read_bad_pointer", error["extraInfo"]["py_callstack"])

    def test_the_launchers_error_file_may_be_a_link_or_a_pipe_that_nobody_reads(self):
        link, pipe = self.folder / "link", self.folder / "pipe"
        link.symlink_to("target")
        os.mkfifo(pipe)
        for code in 3, 4:
            self.launch(*shell(f"exit {code}"), env={"TORCHELASTIC_ERROR_FILE": link}).ends_with(
                code
            )
            error = json.loads((self.folder / "target").read_text())
            self.assertEqual(error["message"]["errorCode"], code)
        job = self.launch("false", env={"TORCHELASTIC_ERROR_FILE": pipe}).ends_with(1)
        self.assertIn("writing TORCHELASTIC_ERROR_FILE", job.text)

    def test_a_rank_with_an_error_file_still_joins_our_store(self):
        job = self.launch(*script(f'test "$TORCHELASTIC_ERROR_FILE" && exec {ACTOR} join info'))
        self.assertIn("pcoord rank 0/1", job.ends_with(0).text)

    def test_no_error_file_misleads_the_first_releases_library_where_that_would_matter(self):
        show = "echo ${TORCHELASTIC_ERROR_FILE-unset} ${PCOORD_LAUNCHER-unset}"
        for words in ["--no-python", *shell(show)], ["--restart=failed", *script(show)]:
            self.assertEqual(self.launch(*words).ends_with(0).lines, ["[0] unset unset"])

    def test_a_signal_to_handle_reaches_the_program_behind_a_wrapper_and_ends_the_job(self):
        saver = self.folder / "saver.py"
        saver.write_text(
            "import signal, sys\n"
            "numbers = {int(sys.argv[1])}\n"
            "signal.pthread_sigmask(signal.SIG_BLOCK, numbers)\n"
            "print('ready'); signal.sigwait(numbers); print('saved')\n"
        )
        for number in signal.SIGUSR2, signal.SIGXCPU:
            rank = shell(f"ulimit -c 0; {sys.executable} {saver} {number:d}; exit 5")
            job = self.launch("--signals-to-handle", "usr2, SIGXCPU", "--max-restarts", 1, *rank)
            job.expect("ready")
            job.signal(number)
            job.ends_with(5 if number == signal.SIGUSR2 else 128 + number)
            self.assertEqual(job.find("] (.*)"), ["ready", "saved"])
            self.assertEqual(job.report["interrupted_by"], number)


class Logs(LaunchTest):
    def test_logs_without_a_folder_are_kept_where_the_launcher_says(self):
        flags = ["--redirects", 1, "--rdzv-id", "../a/" + "b" * 300]
        job = self.launch(*flags, "echo", "kept", env={"TMPDIR": self.folder}).ends_with(0)
        (log,) = self.folder.glob("torchelastic_*/*/attempt_0/0/stdout.log")
        self.assertEqual(log.read_text(), "kept\n")
        self.assertEqual(job.lines, [f'pcoord: the logs are in "{log.parents[2]}"'])

    def test_local_ranks_beyond_nine_can_be_chosen(self):
        flags = ["-n", 12, "--log-dir", self.folder, "--redirects", 3, "--tee", "11:1"]
        self.assertEqual(self.launch(*flags, "echo", "up").ends_with(0).lines, ["[default11]:up"])


if __name__ == "__main__":
    unittest.main()
