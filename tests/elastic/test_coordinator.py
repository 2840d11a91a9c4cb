"""A job that loses its coordinator."""

import os
import signal
import unittest

from puppets import (
    COMMIT,
    NONE,
    REJOIN,
    SHORT,
    STOP,
    RangeTest,
    do,
    finish,
    freeze,
    join,
    rejoin,
    tell,
    vote,
    vote_until_rejoin,
)

# No test outlasts it, so whatever happens is not for a timeout.
NO_TIMEOUT = "--node-timeout", "1h"


class Handover(RangeTest):
    def lose_coordinator(self, nodes, ranks, step):
        """The first of each goes, and the others enter the next generation."""
        nodes.pop(0).kill()
        del ranks[0]
        self.assertEqual(vote(ranks, step + 1), REJOIN)
        self.assertEqual(rejoin(ranks, step), ranks)

    def test_a_killed_coordinator_is_replaced_at_once(self):
        nodes, ranks = self.nodes_with_voters(3, "2:3", *NO_TIMEOUT)
        self.assertEqual(vote(ranks, 1), COMMIT)
        do(ranks[1:], "tell-of-losses")
        ranks[1].do("set", "old")
        self.lose_coordinator(nodes, ranks, 1)
        info = ranks[0].info
        self.assertEqual((info.generation, info.step, info.previous_ranks), (1, 1, [1, 2]))
        self.assertEqual(ranks[0].do("count-keys"), "0")
        self.assertEqual(vote(ranks, 2), COMMIT)
        status = self.status(nodes[1])
        self.assertEqual(status["voters"], [status["coordinator"]])
        finish(ranks, *nodes)
        self.assertEqual(nodes[0].report, nodes[1].report)
        self.assertEqual(nodes[0].report["restarts"], 0)
        line = r"^pcoord: generation 1 has 2 ranks, at step 1 .*node 0 .* was lost.*has taken over"
        self.assertEqual([len(node.find(line)) for node in nodes], [1, 1])

    def test_a_job_outlives_all_of_its_first_nodes(self):
        nodes, ranks = self.nodes_with_voters(3, "2:3", *NO_TIMEOUT)
        step = 0
        for _ in range(3):
            self.lose_coordinator(nodes, ranks, step)
            nodes.append(self.add_node(*self.flags))
            newcomers = self.newcomers(nodes[-1])
            step = vote_until_rejoin(ranks, step + 1)
            ranks = rejoin(ranks, step, newcomers)
            self.await_voters(nodes[0], 3)
        self.assertEqual(self.status(nodes[0])["voters"], [3, 4, 5])
        finish(ranks, *nodes)
        sizes = [(it["generation"], it["world_size"]) for it in nodes[2].report["generations"]]
        self.assertEqual(sizes, list(enumerate([2, 3] * 3, 1)))

    def test_the_rules_the_budget_and_the_causes_survive(self):
        rules = "--restart", "rejoin", "--backoff", "0", "--max-restarts", 1, "--min-ranks", 1
        nodes = self.cluster(1, "--nnodes", "2:3", *rules)
        nodes += [self.add_node("--nnodes", "2:3") for _ in range(2)]
        ranks = join(self.all_started(nodes))
        nodes = [rank.launcher for rank in ranks]
        first_loss = ranks.pop()
        first_loss.kill()
        self.assertEqual(vote(ranks, 1), REJOIN)
        rejoin(ranks, 0)
        newcomers = self.newcomers(nodes[2])
        step = vote_until_rejoin(ranks, 1)
        ranks = rejoin(ranks, step, newcomers)
        self.await_voters(nodes[0], 3)
        self.lose_coordinator(nodes, ranks, step)
        ranks.pop().kill()
        nodes[0].expect("no restart is left for it")
        self.assertEqual(vote(ranks, step + 1), REJOIN)
        finish(rejoin(ranks, step), *nodes)
        report = nodes[1].report
        self.assertEqual((report["restarts"], report["retried"][0]["pid"]), (1, first_loss.pid))
        self.assertEqual([it["generation"] for it in report["generations"]], [1, 2, 3, 4])

    def test_a_pending_stop_survives(self):
        nodes, ranks = self.nodes_with_voters(3, "1:3", "--max-restarts", 9, *NO_TIMEOUT)
        do(ranks, "stop-on-term")
        for node in nodes:
            node.signal(signal.SIGTERM)
        for rank in ranks:
            rank.hear("!signal")
        self.lose_coordinator(nodes, ranks, 0)
        self.assertEqual(vote(ranks, 1), COMMIT | STOP)
        finish(ranks, *nodes)
        self.assertEqual({node.report["result"] for node in nodes}, {"interrupted"})

    def test_a_failure_that_is_ending_the_job_stays_its_cause(self):
        nodes, ranks = self.nodes_with_voters(3, "1:3", "--no-retry-codes", 3, *NO_TIMEOUT)
        do(ranks, "stop-on-term")
        ranks[2].tell("exit", 3)
        ranks[1].hear("!signal")
        nodes[0].kill()
        nodes[1].expect("has taken over")
        ranks[1].tell("exit", 0)
        for node in nodes[1:]:
            self.assertEqual(node.ends_with(3).cause["pid"], ranks[2].pid)

    def test_a_rank_passes_through_a_generation_that_was_lost_before_it_came(self):
        nodes, ranks = self.nodes_with_voters(3, "2:3", *NO_TIMEOUT)
        late = ranks[2].tell("rejoin", 0)
        self.await_state(nodes[0], 2, "rejoining")
        late.freeze()
        for rank in tell(ranks[:2], "rejoin", 0):
            rank.entered()
        nodes.pop(0).kill()
        nodes[1].expect("has taken over")
        late.thaw()
        self.assertEqual(late.entered().generation, 1)
        self.assertEqual(vote(ranks[1:], 1), REJOIN)
        self.assertEqual(rejoin(ranks[1:], 0)[1].info.previous_rank, 2)
        finish(ranks[1:], *nodes)

    def test_a_drained_coordinator_hands_over_at_a_commit(self):
        for count in 2, 3:
            self.port = self.reserve_port()
            nodes, ranks = self.nodes_with_voters(count, f"1:{count}", *NO_TIMEOUT)
            nodes[0].signal(signal.SIGTERM)
            self.drain(ranks[1:], ranks[:1])
            nodes[0].ends_with(0)
            finish(ranks[1:], *nodes[1:])
            [generation] = nodes[1].report["generations"]
            self.assertRegex(generation["cause"], "^node 0 .* is drained; node . .* has taken over")

    def test_a_frozen_coordinator_is_replaced_and_comes_back_as_new(self):
        nodes, (frozen, *ranks) = self.nodes_with_voters(3, "2:3", "--node-timeout", SHORT)
        supervisor = nodes[0].supervisor(frozen.pid)
        freeze(supervisor)
        self.assertEqual(vote(ranks, 1), REJOIN)
        rejoin(ranks, 0)
        coordinator = self.status(nodes[1])["coordinator"]
        os.kill(supervisor, signal.SIGCONT)
        frozen.ended()
        newcomers = self.newcomers(nodes[0])
        ranks = rejoin(ranks, vote_until_rejoin(ranks, 1), newcomers)
        self.assertTrue(self.is_listening())
        self.assertEqual(ranks[0].info.previous_ranks, [0, 1, NONE])
        self.assertEqual(self.status(nodes[0])["coordinator"], coordinator)
        finish(ranks, *nodes)

    def test_a_rank_that_is_frozen_as_the_coordinator_is_lost_is_found(self):
        nodes, ranks = self.nodes_with_voters(3, "1:3", "--heartbeat-timeout", SHORT)
        ranks[2].freeze()
        nodes[0].kill()
        self.assertEqual(vote(ranks[1:2], 1), REJOIN)
        finish(rejoin(ranks[1:2], 0), *nodes[1:])
        self.assertIn("stopped responding", nodes[1].text)

    def test_a_spare_follows_the_new_coordinator(self):
        nodes, (_, *ranks) = self.nodes_with_voters(3, "2:3", "--min-ranks", 3, *NO_TIMEOUT)
        spare = self.spare(nodes[0])
        nodes[0].kill()
        self.assertEqual(vote(ranks, 1), REJOIN)
        finish(rejoin(ranks, 0, self.newcomers(spare)), *nodes[1:], spare)


class NoMajority(RangeTest):
    def test_a_node_that_is_left_alone_says_why_it_has_stopped(self):
        flags = "--rejoin-timeout", SHORT, *NO_TIMEOUT
        nodes, ranks = self.nodes_with_voters(3, "1:3", *flags)
        freeze(nodes[1].supervisor(ranks[1].pid))
        nodes[0].kill()
        os.kill(nodes[1].supervisor(ranks[1].pid), signal.SIGKILL)
        ranks[2].ended()
        nodes[2].expect("too few of the voters, nodes 0-2, are left.*\n.* tries that for 2 s")
        nodes[2].ends_with(1)
        self.assertEqual((nodes[2].cause["kind"], nodes[2].cause["node"]), ("node_lost", 0))

    def cut_off_the_coordinator(self, *flags):
        nodes, ranks = self.nodes_with_voters(3, "1:3", "--node-timeout", SHORT, *flags)
        supervisors = [rank.launcher.supervisor(rank.pid) for rank in ranks[1:]]
        for supervisor in supervisors:
            freeze(supervisor)
        ranks[0].tell("yes", 1)
        nodes[0].expect("reaches no majority of the voters, nodes 0-2, so it stops its ranks")
        ranks[0].ended()
        return nodes, ranks, supervisors

    def test_a_job_goes_on_once_its_majority_is_back(self):
        nodes, (_, *ranks), supervisors = self.cut_off_the_coordinator("--min-ranks", 3)
        for supervisor in supervisors:
            os.kill(supervisor, signal.SIGCONT)
        self.assertEqual(vote(ranks, 1), REJOIN)
        ranks = rejoin(ranks, 0, self.newcomers(nodes[0]))
        self.assertEqual(vote(ranks, 1), COMMIT)
        finish(ranks, *nodes)
        self.assertEqual(nodes[0].report["restarts"], 0)

    def test_it_gives_up_after_the_rejoin_timeout(self):
        nodes, _, supervisors = self.cut_off_the_coordinator("--rejoin-timeout", "5s")
        text = nodes[0].ends_with(1).text
        self.assertIn("it reached no majority of the voters, nodes 0-2, within 5 s", text)
        for supervisor in supervisors:
            os.kill(supervisor, signal.SIGKILL)

    def test_a_signal_ends_it_at_once(self):
        nodes, _, supervisors = self.cut_off_the_coordinator()
        nodes[0].signal(signal.SIGINT)
        self.assertIn("it was told to end meanwhile", nodes[0].ends_with(1).text)
        for supervisor in supervisors:
            os.kill(supervisor, signal.SIGKILL)


if __name__ == "__main__":
    unittest.main()
