"""A range of nodes under --restart all, with a program that makes no call of ours."""

import signal
import socket
import time
import unittest

from launching import has_ended
from puppets import COMMIT, STOP, ElasticTest, do, eventually, finish, join, tell, vote


class RestartAll(ElasticTest):
    def running(self, nodes, restarts=0, each=1):
        """The ranks that these nodes start next, which must be one whole job."""
        ranks = self.all_started(nodes, each)
        expected = {
            "WORLD_SIZE": len(ranks),
            "LOCAL_WORLD_SIZE": each,
            "GROUP_WORLD_SIZE": len(nodes),
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "MASTER_PORT": ranks[0].env["MASTER_PORT"],
        }
        for rank in ranks:
            self.assertEqual(
                {it: rank.env[it] for it in expected}, {it: str(expected[it]) for it in expected}
            )
            place = int(rank.env["GROUP_RANK"]) * each + int(rank.env["LOCAL_RANK"])
            self.assertEqual(int(rank.env["RANK"]), place)
        self.assertEqual(sorted(int(it.env["RANK"]) for it in ranks), list(range(len(ranks))))
        # A node that is lost before the coordinator has heard of its ranks costs no restart.
        eventually(lambda: all(rank["pid"] for rank in self.status(nodes[0])["ranks"]))
        return ranks

    def test_the_master_moves_with_the_coordinator(self):
        for flags in (), ("--no-torch-store",):
            points = [f"127.0.0.{host}:{self.reserve_port()}" for host in (1, 2, 3)]
            flags += "--nnodes", "2:3", "--max-restarts", 1, "--rdzv-endpoint", ",".join(points)
            nodes = [self.start(*flags) for _ in points]
            lost, *before = sorted(self.running(nodes), key=lambda it: it.env["RANK"])
            lost.launcher.kill()
            nodes = [rank.launcher for rank in before]
            ranks = self.running(nodes, restarts=1)
            self.assertNotEqual(ranks[0].env["MASTER_PORT"], lost.env["MASTER_PORT"])
            status = self.status(nodes[0])
            self.assertEqual(status["ranks"][0]["node"], status["coordinator"])
            for rank in ranks if "--no-torch-store" not in flags else ():
                master = rank.env["MASTER_ADDR"], int(rank.env["MASTER_PORT"])
                with socket.create_connection(master) as store:
                    validate, count_keys = bytes.fromhex("00cef7853c"), b"\x07"
                    store.sendall(validate + count_keys)
                    self.assertEqual(store.recv(8, socket.MSG_WAITALL), bytes(8))
            finish(ranks, *nodes)
            self.assertEqual(nodes[0].report["retried"][0]["kind"], "node_lost")

    def test_node_zero_s_choice_of_pytorch_s_store_outlives_it(self):
        nodes = self.cluster(1, "--nnodes", "1:2", "--no-torch-store", "--torch-port", 1234)
        nodes.append(self.add_node("--nnodes", "1:2"))
        self.running(nodes)
        nodes.pop(0).signal(signal.SIGTERM)
        [rank] = self.running(nodes)
        told = rank.env["MASTER_PORT"], rank.env["TORCHELASTIC_USE_AGENT_STORE"]
        self.assertEqual(told, ("1234", "False"))

    def test_a_drained_coordinator_costs_no_restart(self):
        drained, *nodes = self.cluster(2, "--nnodes", "1:2")
        self.running([drained, *nodes])
        drained.signal(signal.SIGTERM)
        drained.ends_with(0)
        finish(self.running(nodes), *nodes)
        self.assertEqual([it["world_size"] for it in nodes[0].report["generations"]], [1])

    def test_growth_restarts_all_ranks_at_no_cost(self):
        flags = "--nnodes", "1:2", "-n", 2, "--last-call", "0"
        nodes = self.cluster(1, *flags)
        before = self.running(nodes, each=2)
        nodes.append(self.add_node(*flags))
        ranks = self.running(nodes, each=2)
        for rank in before:
            self.assertTrue(has_ended(rank.pid, 0))
        finish(ranks, *nodes)
        for node in nodes:
            self.assertEqual(len(node.find("generation 1 has 4 ranks.*node 1 .*has come")), 1)
            self.assertEqual(node.report["restarts"], 0)

    def test_a_program_that_votes_saves_before_it_grows(self):
        flags = "--nnodes", "1:2", "-n", 2, "--last-call", "0"
        nodes = self.cluster(1, *flags)
        ranks = join(self.running(nodes, each=2))
        do(ranks, "stop-on-term")
        nodes.append(self.add_node(*flags))
        for rank in ranks:
            rank.hear("!signal")
        self.assertEqual(vote(ranks, 1), COMMIT | STOP)
        tell(ranks, "exit", 0)
        ranks = join(self.running(nodes, each=2))
        self.assertEqual((ranks[3].info.generation, vote(ranks, 2)), (1, COMMIT))
        finish(ranks, *nodes)

    def test_the_last_call_lets_a_late_node_into_the_first_start(self):
        flags = "--nnodes", "1:2", "--last-call", "10m"
        nodes = self.cluster(1, *flags)
        self.assert_starts_nothing(nodes[0])
        nodes.append(self.add_node(*flags))
        finish(self.running(nodes), *nodes)
        self.assertEqual(nodes[0].report["generations"], [])

    def test_after_the_last_call_a_job_starts_with_what_it_has(self):
        began = time.monotonic()
        nodes = self.cluster(2, "--nnodes", "2:3", "--last-call", "500ms")
        ranks = self.running(nodes)
        self.assertGreater(time.monotonic() - began, 0.5)
        finish(ranks, *nodes)

    def test_a_range_may_come_from_torchrun_s_variable(self):
        nodes = self.cluster(2, env={"PET_NNODES": "1:2", "PET_MAX_RESTARTS": "1"})
        self.running(nodes)
        nodes.pop().kill()
        finish(self.running(nodes, restarts=1), *nodes)

    def test_a_spare_takes_over_from_a_lost_node_for_one_restart(self):
        flags = "--nnodes", "1:2", "--max-restarts", 1
        first, lost = self.cluster(2, *flags)
        self.running([first, lost])
        spare = self.add_node(*flags)
        first.expect("node 2 .*waits as a spare")
        self.assert_starts_nothing(spare)
        lost.kill()
        finish(self.running([first, spare], restarts=1), first, spare)
        self.assertIn("node 1 ", spare.report["generations"][0]["cause"])

    def test_a_lost_node_fails_a_job_with_no_restart_left(self):
        first, lost = self.cluster(2, "--nnodes", "1:2")
        self.running([first, lost])
        lost.kill()
        self.assertEqual(first.ends_with(1).cause["kind"], "node_lost")
        self.assertIn("no restart is left: --max-restarts is 0", first.text)

    def test_a_drain_restarts_the_rest_at_no_cost(self):
        first, drained = self.cluster(2, "--nnodes", "1:2", "--stopped-exit-code", 75)
        _, saver = self.running([first, drained])
        saver.do("stop-on-term")
        drained.signal(signal.SIGTERM)
        saver.hear("!signal")
        saver.tell("exit", 0)
        drained.ends_with(75)
        finish(self.running([first]), first)
        self.assertIn("is drained", first.report["generations"][0]["cause"])

    def test_a_drain_does_not_excuse_a_code_that_is_never_retried(self):
        nodes = self.cluster(2, "--nnodes", "1:2", "--no-retry-codes", 42)
        failing, slow = self.running(nodes)
        slow.do("stop-on-term")
        failing.tell("exit", 42)
        slow.hear("!signal")
        nodes[1].signal(signal.SIGTERM)
        nodes[0].expect("leaves")
        slow.tell("exit", 0)
        self.assertEqual(nodes[0].ends_with(42).report["generations"], [])

    def test_failures_use_up_the_budget_and_growth_does_not(self):
        flags = "--nnodes", "1:2", "--last-call", "0", "--max-restarts", 1
        nodes = self.cluster(1, *flags)
        tell(self.running(nodes), "exit", 3)
        self.running(nodes, restarts=1)
        nodes.append(self.add_node(*flags))
        self.running(nodes, restarts=1)[1].tell("exit", 4)
        for node in nodes:
            self.assertEqual(node.ends_with(4).report["restarts"], 1)

    def test_below_its_minimum_a_job_runs_nothing_until_a_node_comes(self):
        flags = "--nnodes", "2:3", "--last-call", "0", "--max-restarts", 1
        first, lost = self.cluster(2, *flags)
        before = self.running([first, lost])
        lost.kill()
        eventually(lambda: self.status(first)["state"] == "waiting for nodes")
        before[0].ended()
        self.assert_starts_nothing(first)
        nodes = [first, self.add_node(*flags)]
        finish(self.running(nodes, restarts=1), *nodes)

    def test_below_its_minimum_a_job_fails_after_the_rejoin_timeout(self):
        flags = "--last-call", "0", "--max-restarts", 1, "--rejoin-timeout", "500ms"
        first, lost = self.cluster(2, "--nnodes", "2:3", *flags)
        self.running([first, lost])
        lost.kill()
        self.assertRegex(
            first.ends_with(1).text, "at least 2 nodes, and no more came within 500 ms"
        )

    def test_a_node_that_would_break_the_multiple_runs_nothing(self):
        flags = "--nnodes", "2:4", "--rank-multiple", 2, "--last-call", "0"
        nodes = self.cluster(2, *flags)
        before = self.running(nodes)
        nodes.append(self.add_node(*flags))
        nodes[0].expect("node 2 ")
        do(before, "say", "unharmed")
        self.assert_starts_nothing(nodes[2])
        nodes.append(self.add_node(*flags))
        finish(self.running(nodes), *nodes)
        self.assertEqual([it["world_size"] for it in nodes[0].report["generations"]], [4])


if __name__ == "__main__":
    unittest.main()
