"""Several launchers as one job. Here they share a host; tests/interop/nodes separates them."""

import json
import os
import shutil
import signal
import socket
import struct
import time
import unittest

from launching import PATIENCE, NodesTest, actor, has_ended, shell


class Nodes(NodesTest):
    def test_uneven_nodes_get_their_ranks_and_say_who_joined(self):
        late = self.node(1, "-n", 1, *actor("join info"))
        late.expect(f"waiting for node 0 at 127.0.0.1:{self.port}")
        first = self.node(0, "-n", 3, *actor("join info"))
        host = socket.gethostname()
        for node in (first, late):
            roll = f"  node 0 (host {host}): ranks 0-2\n  node 1 (host {host}): rank 3"
            self.assertIn(roll, node.ends_with(0).text)
        self.assertIn("[2] pcoord rank 2/4 local 2/3 node 0/2 attempt 0 restarts 0", first.lines)
        self.assertIn("[3] pcoord rank 3/4 local 0/1 node 1/2 attempt 0 restarts 0", late.lines)

    def test_without_node_ranks_whoever_can_listen_hosts(self):
        flags = ["--nnodes", 3, "--rdzv-endpoint", f"localhost:{self.port}"]
        nodes = [self.launch(*flags, *actor("join info")) for _ in range(3)]
        numbers = [n for node in nodes for n in node.ends_with(0).find(r"node (\d)/3")]
        self.assertEqual(sorted(numbers), ["0", "1", "2"])

    def test_kubeflows_variables_replace_the_flags(self):
        env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "127.0.0.1"}
        env["PET_MASTER_PORT"] = str(self.port)
        nodes = [self.launch(*actor("join info"), env={**env, "PET_NODE_RANK": n}) for n in "01"]
        self.assertIn("rank 3/4 local 1/2 node 1/2", nodes[1].ends_with(0).text)
        nodes[0].ends_with(0)

    def test_missing_nodes_are_named_while_waiting_and_at_the_end(self):
        third = self.node(2, "true", of=4)
        third.expect("waiting for node 0")
        nodes = [self.node(0, "--join-timeout", "4s", "true", of=4), third]
        for node in nodes:
            self.assertIn("nodes 1, 3 did not join within 4 s", node.ends_with(1).text)
        self.assertIn("waiting for nodes 1", nodes[0].text)

    def test_ctrl_c_ends_the_wait_for_other_nodes(self):
        for rank in (0, 1):
            node = self.node(rank, "true")
            node.expect("waiting for node")
            self.assertIn("waiting for node", self.pcoord("status", node.pid).stdout)
            node.signal(signal.SIGINT)
            node.ends_with(128 + signal.SIGINT)

    def test_a_launcher_that_does_not_belong_is_refused_and_the_job_goes_on(self):
        token, script = {"PCOORD_TOKEN": "secret"}, actor(f"join signals:{signal.SIGUSR1:d}")
        nodes = [self.node(rank, *script, env=token) for rank in range(2)]
        for node in nodes:
            node.expect("listening")
        twin = self.node(1, "true", env=token).ends_with(1)
        self.assertRegex(twin.text, rf"claimed twice: .*pid {nodes[1].pid}\).*pid {twin.pid}\)")
        for intruder, part in [
            (self.node(2, "true", of=3, env=token), "expects 2 nodes"),
            (self.node(1, "--rdzv-id", "other", "true", env=token), '"other"'),
            (self.node(1, "true", env={"PCOORD_TOKEN": "wrong"}), "wrong token"),
            (self.node(1, "true"), "needs a token"),
            (self.node(0, "true", env=token), "in use"),
        ]:
            self.assertIn(part, intruder.ends_with(1).text)
        for node in nodes:
            node.signal(signal.SIGUSR1)
        for node in nodes:
            node.ends_with(0)

    def test_stray_connections_do_not_disturb_the_meeting(self):
        first = self.node(0, *actor("join"))
        first.expect("waiting for node 1")
        for greeting in [b"", b"GET / HTTP/1.0\r\n\r\n", b"PCLN\x01\xff\xff\xff\xff"] * 30:
            stray = socket.create_connection(("127.0.0.1", self.port))
            self.addCleanup(stray.close)
            stray.sendall(greeting)
        self.node(1, *actor("join")).ends_with(0)
        first.ends_with(0)

    def test_every_launcher_reports_the_same_first_cause(self):
        nodes = self.nodes("-n", 2, *actor("ignore-term join barrier:a 3=segfault barrier:b"), of=3)
        reports = [node.ends_with(128 + signal.SIGSEGV).report for node in nodes]
        self.assertEqual(reports, reports[:1] * 3)
        self.assertEqual((nodes[0].cause["rank"], nodes[0].cause["node"]), (3, 1))
        self.assertIn("read_bad_pointer", nodes[2].text)

    def test_attempts_are_counted_by_node_zero_and_share_no_key(self):
        script = "join info peek:id barrier:a set:id barrier:b 1@0=exit:1 0@1=exit:1 barrier:c"
        nodes = [self.node(0, "--max-restarts", 2, *actor(script)), self.node(1, *actor(script))]
        for node in nodes:
            self.assertEqual(node.ends_with(0).find(r"attempt (\d)"), ["0", "1", "2"])
            self.assertEqual(node.find("id is (.*)"), ["unset"] * 3)

    def test_an_abort_on_another_node_is_not_answered_with_a_restart(self):
        script = "join 1=abort-job:diverged 1=exit:0 hang"
        for node in self.nodes("--max-restarts", 1, *actor(script)):
            self.assertEqual(node.ends_with(42).report["restarts"], 0)

    def test_a_rank_restarts_alone_on_another_node(self):
        flags = ["--restart", "failed", "--max-restarts", 1]
        nodes = self.nodes(*flags, *actor("join 1@0=raise:9 1=set:k get:k"))
        for node in nodes:
            self.assertIn("k is from life 1", node.ends_with(0).text)

    def test_a_signal_to_one_launcher_stops_all_nodes_at_one_step(self):
        nodes = self.nodes("-n", 2, *actor("join train"))
        for node in nodes:
            node.expect("training", 2)
        status = json.loads(self.pcoord("status", "--json", nodes[1].pid).stdout)
        self.assertEqual([rank["node"] for rank in status["jobs"][0]["ranks"]], [0, 0, 1, 1])
        nodes[1].signal(signal.SIGTERM)
        steps = [step for node in nodes for step in node.ends_with(0).find(r"stopped at (\d+)")]
        self.assertEqual(steps, steps[:1] * 4)

    def test_a_signal_blames_no_rank_of_a_node_that_it_reaches_late(self):
        for signalled in [0, 1] * 10:
            self.port = self.reserve_port()
            nodes = self.nodes("-n", 4, *actor("join steps:1 pid steps:1000000"))
            for node in nodes:
                node.pids(4)
            nodes[signalled].signal(signal.SIGTERM)
            for node in nodes:
                node.ends_with(128 + signal.SIGTERM)

    def test_a_killed_node_is_named_by_all_the_others(self):
        for victim in (0, 2):
            nodes = self.nodes("--max-restarts", 1, *actor("join pid steps:1000000"), of=3)
            pids = [node.pids(1)[rank] for rank, node in enumerate(nodes)]
            nodes.pop(victim).kill()
            for node in nodes:
                self.assertRegex(node.ends_with(1).text, rf"node {victim} \(host .*\) was lost")
                self.assertEqual((node.cause["kind"], node.cause["node"]), ("node_lost", victim))
            self.assertTrue(all(has_ended(pid) for pid in pids))

    def test_a_silent_node_is_named(self):
        first, frozen = self.nodes("--node-timeout", "3s", *actor("join pid hang"))
        supervisor = frozen.supervisor(frozen.pids(1)[1])
        os.kill(supervisor, signal.SIGSTOP)
        try:
            self.assertRegex(first.ends_with(1).text, "node 1 .* nothing was heard from it for 3 s")
        finally:
            os.kill(supervisor, signal.SIGCONT)
        self.assertEqual(frozen.ends_with(1).cause["summary"], first.cause["summary"])

    def test_a_node_zero_that_was_frozen_does_not_blame_the_node_that_left(self):
        frozen, other = self.nodes("--node-timeout", "3s", *actor("pid hang"))
        supervisor = frozen.supervisor(frozen.pids(1)[0])
        other.pids(1)
        os.kill(supervisor, signal.SIGSTOP)
        try:
            self.assertEqual(other.ends_with(1).cause["node"], 0)
        finally:
            os.kill(supervisor, signal.SIGCONT)
        self.assertRegex(frozen.ends_with(1).text, "node 0 .* node 1 heard nothing from it for 3 s")

    def slow_program(self):
        program = shutil.copy("/bin/true", self.folder / "slow")
        return program, self.hold_up_exec(program)

    def test_a_slow_exec_is_explained_and_loses_no_node(self):
        program, lease = self.slow_program()
        nodes = [self.node(rank, "--node-timeout", "3s", program) for rank in range(2)]
        for rank, node in enumerate(nodes):
            node.expect(f"waiting for rank {rank} to start")
        lease.close()
        for node in nodes:
            node.ends_with(0)

    def test_an_exec_that_never_returns_does_not_hold_up_the_report(self):
        program, _ = self.slow_program()
        nodes = [self.node(0, *shell("exit 3")), self.node(1, "--grace", "0s", program)]
        for node in nodes:
            self.assertEqual(node.ends_with(3).outcomes, ["cause", "stopped"])
            self.assertIn("never started: rank 1", node.text)

    def test_suspending_every_process_of_the_job_ends_nothing(self):
        timeouts = ["--node-timeout", "3s", "--heartbeat-timeout", "3s", "--progress-timeout", "3s"]
        nodes = self.nodes(*timeouts, *actor("join pid train"))
        ranks = [node.pids(1)[rank] for rank, node in enumerate(nodes)]
        job = [*ranks, *map(nodes[0].supervisor, ranks), *(node.pid for node in nodes)]
        for node in nodes:
            node.expect("training")
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for pid in job:
                os.kill(pid, number)
            # The suspension itself, and then time for any timeout that it has spoilt to fire.
            time.sleep(5 if number == signal.SIGSTOP else 1)
        nodes[0].signal(signal.SIGUSR1)
        for node in nodes:
            self.assertIn("stopped at", node.ends_with(0).text)

    def test_a_launcher_of_another_release_is_refused_by_name(self):
        self.node(0, "true").expect("waiting for node 1")
        for version, part in [(1, b"speaks version 1 of the node"), (6, b"speaks up to version 5")]:
            hello = struct.pack("<H16s", version, b"") + b"{}"
            with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as caller:
                caller.sendall(b"PCLN\x01" + struct.pack("<I", len(hello)) + hello)
                self.assertIn(part, caller.recv(4096))

    def torch_key_count(self, port):
        with socket.create_connection(("127.0.0.1", int(port))) as store:
            validate, count_keys = bytes.fromhex("00cef7853c"), b"\x07"
            store.sendall(validate + count_keys)
            return struct.unpack("<q", store.recv(8, socket.MSG_WAITALL))[0]

    def test_pytorchs_store_shows_none_of_the_jobs_keys(self):
        _, program, *words = actor("join set:secret say:set hang")
        _, node = self.nodes(*shell(f"echo port $MASTER_PORT; exec {program} {' '.join(words)}"))
        node.expect("] set")
        self.assertEqual(self.torch_key_count(*node.find(r"port (\d+)")), 0)

    def test_pytorchs_store_can_be_turned_off(self):
        script = "echo $TORCHELASTIC_USE_AGENT_STORE; exec sleep 600"
        job = self.launch("--no-torch-store", "--master-port", self.port, *shell(script))
        job.expect("False")
        self.assertRaises(ConnectionRefusedError, self.torch_key_count, self.port)


if __name__ == "__main__":
    unittest.main()
