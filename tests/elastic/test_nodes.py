"""--restart rejoin on several nodes: losses, spares, growth, drains and fencing."""

import os
import signal
import unittest
from pathlib import Path

from puppets import (
    COMMIT,
    NONE,
    REJOIN,
    SHORT,
    STOP,
    RangeTest,
    do,
    entered,
    eventually,
    finish,
    freeze,
    rejoin,
    tell,
    vote,
    vote_until_rejoin,
)


def has_unread_tcp(pid):
    own = {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    # Established, with bytes in its receive queue.
    return any(f"socket:[{it[9]}]" in own and it[3] == "01" and int(it[4][9:], 16) for it in rows)


class Changes(RangeTest):
    def test_a_lost_node_costs_no_restart_and_every_launcher_says_why(self):
        nodes, ranks = self.nodes_and_ranks(3, "2:3", each=2)
        nodes.pop(1).kill()
        survivors = ranks[:2] + ranks[4:]
        self.assertEqual(vote(survivors, 1), REJOIN)
        self.assertEqual(rejoin(survivors, 0), survivors)
        info = survivors[3].info
        self.assertEqual(
            (info.previous_ranks, info.node_rank, info.node_count), ([0, 1, 4, 5], 1, 2)
        )
        finish(survivors, *nodes)
        for node in nodes:
            self.assertEqual(len(node.find(r"^pcoord: generation 1 has 4 ranks.*node 1 ")), 1)
            self.assertEqual(node.report["restarts"], 0)
            self.assertIn("node 1 ", node.report["generations"][0]["cause"])

    def test_a_node_whose_death_resets_its_connection_is_not_waited_for(self):
        nodes, (survivor, lost) = self.nodes_and_ranks(2, "1:2", "--node-timeout", "1h")
        supervisor = nodes[1].supervisor(lost.pid)
        freeze(supervisor)
        # A process that dies with a heartbeat unread resets the connection.
        eventually(lambda: has_unread_tcp(supervisor))
        os.kill(supervisor, signal.SIGKILL)
        self.assertEqual(vote([survivor], 1), REJOIN)
        finish(rejoin([survivor], 0), nodes[0])
        self.assertIn("nothing listens there", nodes[0].report["generations"][0]["cause"])

    def test_a_spare_takes_the_place_of_a_lost_node(self):
        nodes, (survivor, _) = self.nodes_and_ranks(2, "1:2", "--min-ranks", 2)
        spare = self.spare(nodes[0])
        self.assertEqual([it["node"] for it in self.status(nodes[0])["spares"]], [2])
        self.assert_starts_nothing(spare)
        nodes[1].kill()
        self.assertEqual(vote([survivor], 1), REJOIN)
        ranks = rejoin([survivor], 0, self.newcomers(spare))
        self.assertEqual(survivor.info.previous_ranks, [0, NONE])
        finish(ranks, nodes[0], spare)

    def test_a_spare_takes_the_place_of_a_node_whose_ranks_are_gone_for_good(self):
        nodes, (survivor, lost) = self.nodes_and_ranks(2, "2")
        spare = self.spare(nodes[0])
        lost.kill()
        self.assertEqual(vote([survivor], 1), REJOIN)
        finish(rejoin([survivor], 0, self.newcomers(spare)), *nodes, spare)
        self.assertIn("has no rank left, and gives way to a spare", nodes[1].text)

    def test_a_spare_exits_with_the_code_of_the_job(self):
        for code in 0, 7:
            nodes, ranks = self.nodes_and_ranks(2, "1:2", "--no-retry-codes", 7)
            spare = self.spare(nodes[0])
            tell(ranks, "exit", code)
            for node in *nodes, spare:
                node.ends_with(code)
            self.assert_starts_nothing(spare)

    def test_a_node_that_comes_later_enters_at_a_commit(self):
        [first], ranks = self.nodes_and_ranks(1, "1:2", "--last-call", "0", each=2)
        second = self.add_node(*self.flags)
        newcomers = self.newcomers(second, 2)
        step = vote_until_rejoin(ranks, 1)
        grown = rejoin(ranks, step, newcomers)
        self.assertEqual(grown, ranks + newcomers)
        self.assertEqual((grown[3].info.step, grown[3].info.stale_ranks), (step, 2))
        finish(grown, first, second)
        self.assertEqual(second.report["generations"][0]["cause"], "2 ranks came in, on node 1")

    def test_a_node_that_is_lost_in_a_rejoin_is_one_more_loss(self):
        nodes, (survivor, waiting, _) = self.nodes_and_ranks(3, "1:3")
        nodes[2].kill()
        waiting.tell("rejoin", 9)
        self.await_state(nodes[0], 1, "rejoining")
        nodes[1].kill()
        self.await_state(nodes[0], 1, "down")
        self.assertEqual(rejoin([survivor], 8)[0].info.step, 8)
        finish([survivor], nodes[0])

    def test_a_job_below_its_minimum_waits_for_a_node(self):
        nodes, (survivor, _) = self.nodes_and_ranks(2, "2:3", "--last-call", "0")
        nodes[1].kill()
        survivor.tell("rejoin", 3)
        nodes[0].expect("has 1 rank and 1 node, but needs at least 2 nodes; waiting for more")
        third = self.add_node(*self.flags)
        finish(entered([survivor, *self.newcomers(third)]), nodes[0], third)

    def test_a_job_below_its_minimum_fails_after_the_rejoin_timeout(self):
        nodes, (survivor, _) = self.nodes_and_ranks(2, "2", "--rejoin-timeout", "500ms")
        nodes[1].kill()
        survivor.tell("rejoin", 3)
        self.assertIn("no more came within 500 ms", nodes[0].ends_with(1).text)
        self.assertEqual(nodes[0].cause["kind"], "node_lost")

    def test_a_node_that_has_lost_its_job_joins_no_other(self):
        nodes, _ = self.nodes_and_ranks(2, "1:2")
        nodes[0].kill()
        nodes[1].expect("until it has joined afresh")
        self.add_node(*self.flags, "--last-call", "0")
        self.assertIn("another job runs there now", nodes[1].ends_with(1).text)

    def test_a_newcomer_that_never_joins_is_named(self):
        flags = "--last-call", "0", "--rejoin-timeout", "100ms"
        [first], ranks = self.nodes_and_ranks(1, "1:2", *flags)
        second = self.add_node(*self.flags)
        first.expect("new ranks on node 1 have not called pcoord_job_join within 100 ms")
        finish(ranks, first, second)

    def test_a_job_that_never_had_enough_ranks_does_not_end_well(self):
        [node] = self.cluster(1, "--nnodes", "1:2", "--min-ranks", 2, "--last-call", "0")
        node.expect("waiting for more")
        node.signal(signal.SIGTERM)
        node.ends_with(128 + signal.SIGTERM)

    def test_a_frozen_node_changes_nothing_and_comes_back_as_new(self):
        nodes, (survivor, cut_off) = self.nodes_and_ranks(2, "1:2", "--node-timeout", SHORT)
        supervisor = nodes[1].supervisor(cut_off.pid)
        freeze(supervisor)
        cut_off.tell("set", "stale").tell("yes", 1).tell("rejoin", 99)
        self.assertEqual(vote([survivor], 1), REJOIN)
        rejoin([survivor], 0)
        os.kill(supervisor, signal.SIGCONT)
        cut_off.ended()
        newcomers = self.newcomers(nodes[1])
        step = vote_until_rejoin([survivor], 1)
        self.assertEqual(survivor.do("count-keys"), "0")
        ranks = rejoin([survivor], step, newcomers)
        self.assertEqual((survivor.info.step, survivor.info.previous_ranks), (step, [0, NONE]))
        finish(ranks, *nodes)
        self.assertEqual(nodes[0].report["restarts"], 0)


class Drains(RangeTest):
    def test_sigterm_takes_one_node_out_at_a_commit(self):
        nodes, ranks = self.nodes_and_ranks(2, "1:2", each=2)
        nodes[1].signal(signal.SIGTERM)
        self.drain(ranks[:2], ranks[2:])
        nodes[1].ends_with(0)
        finish(ranks[:2], nodes[0])
        self.assertRegex(
            nodes[0].report["generations"][0]["cause"], r"^node 1 .* is drained; 2 ranks went out$"
        )
        self.assertEqual(nodes[0].report["restarts"], 0)

    def test_a_stop_that_a_rank_of_a_draining_node_requests_is_that_drain(self):
        nodes, ranks = self.nodes_and_ranks(2, "1:2", "--stopped-exit-code", 75)
        do(ranks, "stop-on-term")
        ranks[1].signal(signal.SIGTERM)
        nodes[1].signal(signal.SIGTERM)
        ranks[1].hear("!signal")
        self.drain(ranks[:1], ranks[1:])
        nodes[1].ends_with(75)
        finish(ranks[:1], nodes[0])

    def test_a_stop_that_is_requested_with_no_drain_is_for_all(self):
        nodes, ranks = self.nodes_and_ranks(2, "1:2")
        ranks[1].do("request-stop")
        self.assertEqual(vote(ranks, 1), COMMIT | STOP)
        finish(ranks, *nodes)

    def test_a_draining_node_with_the_only_state_stays_to_hand_it_on(self):
        nodes, (staying, donor) = self.nodes_and_ranks(2, "1:2")
        nodes[1].signal(signal.SIGTERM)
        step = vote_until_rejoin([staying, donor], 1)
        entered([staying.tell("rejoin", NONE), donor.tell("rejoin", step)])
        self.assertEqual((staying.info.donor, staying.info.step), (1, step))
        self.drain([staying], [donor], step + 1)
        finish([staying], *nodes)

    def test_a_spare_replaces_a_drained_node(self):
        nodes, (staying, leaving) = self.nodes_and_ranks(2, "1:2", "--min-ranks", 2)
        spare = self.spare(nodes[0])
        nodes[1].signal(signal.SIGTERM)
        newcomers = self.newcomers(spare)
        step = vote_until_rejoin([staying, leaving], 1)
        leaving.tell("rejoin", step)
        ranks = rejoin([staying], step, newcomers)
        leaving.answer("DONE")
        finish([leaving], nodes[1])
        finish(ranks, nodes[0], spare)
        self.assertEqual([it["world_size"] for it in spare.report["generations"]], [2])

    def test_a_drained_spare_leaves_and_changes_nothing(self):
        nodes, ranks = self.nodes_and_ranks(2, "1:2")
        spare = self.spare(nodes[0])
        spare.signal(signal.SIGTERM)
        spare.ends_with(0)
        self.assertEqual(vote(ranks, 1), COMMIT)
        finish(ranks, *nodes)

    def test_a_hang_up_takes_only_a_spare_out(self):
        nodes, ranks = self.nodes_and_ranks(2, "1:2")
        spare = self.spare(nodes[0])
        spare.signal(signal.SIGHUP)
        spare.ends_with(0)
        self.assertEqual(vote(ranks, 1), COMMIT)
        finish(ranks, *nodes)

    def test_a_drain_is_forced_after_the_grace(self):
        nodes, (staying, slow) = self.nodes_and_ranks(2, "1:2", "--grace", "200ms")
        nodes[1].signal(signal.SIGTERM)
        self.assertEqual(vote([staying], 1), REJOIN)
        slow.ended()
        finish(rejoin([staying], 0), *nodes)
        self.assertIn("has not left within the grace of 200 ms", nodes[0].text)
        self.assertEqual(nodes[0].report["restarts"], 0)

    def stops_all(self, nodes, ranks, signalled):
        do(ranks, "stop-on-term")
        for node in signalled:
            node.signal(signal.SIGTERM)
        for rank in ranks:
            rank.hear("!signal")
        self.assertEqual(vote(ranks, 1), COMMIT | STOP)
        finish(ranks, *nodes)
        self.assertEqual({node.report["result"] for node in nodes}, {"interrupted"})

    def test_a_drain_below_the_minimum_stops_all_ranks(self):
        nodes, ranks = self.nodes_and_ranks(2, "2:3", "--last-call", "0")
        self.stops_all(nodes, ranks, nodes[1:])
        self.assertIn("below its minimum", nodes[0].text)

    def test_ranks_that_are_gone_for_good_do_not_count_towards_a_drain(self):
        nodes, ranks = self.nodes_and_ranks(2, "1:2", each=2)
        ranks.pop(1).kill()
        self.assertEqual(vote(ranks, 1), REJOIN)
        self.stops_all(nodes, rejoin(ranks, 0), nodes[1:])

    def test_sigterm_to_all_nodes_stops_all_ranks(self):
        nodes, ranks = self.nodes_and_ranks(3, "1:3")
        self.stops_all(nodes, ranks, nodes[::-1])


if __name__ == "__main__":
    unittest.main()
