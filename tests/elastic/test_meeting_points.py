"""Several meeting points, and a first node that comes back."""

import signal
import unittest
from pathlib import Path

from puppets import (
    REJOIN,
    REJOINING,
    RangeTest,
    eventually,
    finish,
    join,
    rejoin,
    vote,
    vote_until_rejoin,
)


class MeetingPoints(RangeTest):
    def setUp(self):
        super().setUp()
        self.points = [f"127.0.0.1:{self.reserve_port()}" for _ in range(3)]

    def at(self, points, *flags, **options):
        place = "--rdzv-endpoint", ",".join(points), "--nnodes", "1:4", "--last-call", "0"
        return self.start(*place, *REJOINING, *flags, **options)

    def three_nodes(self, **options):
        nodes = [self.at(self.points, "--min-ranks", 3, **options) for _ in self.points]
        ranks = join(self.all_started(nodes))
        self.await_voters(nodes[0], 3)
        return [rank.launcher for rank in ranks], ranks

    def test_founding_needs_a_majority(self):
        first = self.at(self.points)
        first.expect("needs launchers at a majority of the meeting points 127.0.0.1")
        # This one listens at none.
        visitor = self.at(self.points, "--rdzv-backend", "c10d", "--rdzv-conf", "is_host=0")
        self.assert_starts_nothing(first)
        nodes = [first, visitor, self.at(self.points)]
        ranks = self.all_started(nodes)
        self.assertEqual(len({rank.env["PCOORD_RUN_ID"] for rank in ranks}), 1)

    def test_sigterm_to_the_founder_takes_only_that_node_out(self):
        founder = self.at(self.points, "--last-call", "1h")
        founder.expect("a majority of the meeting points")
        nodes = [self.at(self.points) for _ in range(2)]
        eventually(lambda: "has 3 nodes" in self.status(founder)["state"])
        founder.signal(signal.SIGTERM)
        founder.ends_with(128 + signal.SIGTERM)
        finish(join(self.all_started(nodes)), *nodes)

    def test_a_minority_says_why_it_has_given_up(self):
        text = self.at(self.points, "--join-timeout", "200ms").ends_with(1).text
        self.assertRegex(text, "did not begin within 200 ms: .* a majority of the meeting points")

    def test_joining_needs_any_one(self):
        nodes, ranks = self.three_nodes()
        for point in self.points:
            node = self.at([point])
            node.expect("joining the running job")
            node.kill()
            nodes[0].expect("was lost", self.points.index(point) + 1)
        finish(ranks, *nodes)

    def test_a_node_joins_after_the_first_meeting_point_is_lost(self):
        nodes, (_, *ranks) = self.three_nodes()
        nodes[0].kill()
        self.assertEqual(vote(ranks, 1), REJOIN)
        nodes[0] = self.at(self.points, "--rdzv-backend", "c10d", "--rdzv-conf", "is_host=0")
        finish(rejoin(ranks, 0, self.newcomers(nodes[0])), *nodes)

    def test_every_launcher_asks_for_the_token(self):
        nodes, (_, *ranks) = self.three_nodes(env={"PCOORD_TOKEN": "right"})
        for point in self.points:
            for env in {"PCOORD_TOKEN": "wrong"}, {}:
                self.assertIn("token", self.at([point], env=env).ends_with(1).text)
        # So the election has been held with it.
        nodes[0].kill()
        nodes[1].expect("has taken over")

    def test_a_stranger_at_a_meeting_point_harms_neither_job(self):
        token = {"env": {"PCOORD_TOKEN": "ours"}}
        nodes, (_, *ranks) = self.three_nodes(**token)
        [free] = [it for it in self.points if it.endswith(f":{ranks[0].env['MASTER_PORT']}")]
        nodes[0].kill()
        nodes[1].expect("has taken over")
        stranger = self.at([free], env={"PCOORD_TOKEN": "theirs"})
        theirs = join(self.started(stranger))
        eventually(lambda: any("is not of this job" in it.so_far() for it in nodes[1:]))
        self.assertEqual(vote(ranks, 1), REJOIN)
        nodes[0] = self.at(self.points, **token)
        ranks = rejoin(ranks, 0, self.newcomers(nodes[0]))
        self.await_voters(nodes[0], 3)
        # The next election calls the stranger too.
        status = self.status(nodes[0])
        [lost] = [it["rank"] for it in status["ranks"] if it["node"] == status["coordinator"]]
        ranks.pop(lost).launcher.kill()
        for rank in ranks:
            rank.launcher.expect(f"node {status['coordinator']} .* was lost")
            self.assertNotIn("joined afresh", rank.launcher.text)
        finish(theirs, stranger)

    def test_a_port_that_a_node_happens_to_hold_leads_no_other_job_to_it(self):
        meeting_point = f"127.0.0.2:{self.reserve_port()}"
        nodes = [self.at([meeting_point], "--min-ranks", 2) for _ in range(2)]
        ranks = join(self.all_started(nodes))
        # The second launcher calls from this address, and listens there.
        other = self.at([meeting_point.replace(".2:", ".1:")], "--node-rank", 0)
        self.assertIn("whose job meets elsewhere", other.ends_with(1).text)
        finish(ranks, *nodes)

    def test_a_node_with_few_descriptors_trains_but_is_no_voter(self):
        self.flags = "--nnodes", "2:2000", "--last-call", "0", *REJOINING
        nodes = self.cluster(1, *self.flags)
        nodes.append(self.add_node(*self.flags, prefix=["prlimit", "--nofile=256"]))
        finish(join(self.all_started(nodes)), *nodes)
        self.assertIn("cannot become the coordinator", nodes[1].text)

    def test_a_list_may_be_typed_loosely(self):
        nodes = [self.at([f" {it} " for it in self.points]) for _ in range(2)]
        finish(join(self.all_started(nodes)), *nodes)

    def test_a_bad_list_is_refused(self):
        many = [f"127.0.0.1:{port}" for port in range(1, 18)]
        for points, flags, cause in [
            (["a:1", "A:1"], [], "has A:1 twice"),
            (["a:1", ""], [], "has an empty entry"),
            (["a:1", "b:0"], [], "cannot meet at b:0"),
            (many, [], "more than 16 addresses"),
            (["a:1", "b:1"], ["--nnodes", "2"], "several meeting points need --restart rejoin"),
        ]:
            flags = flags or ["--nnodes", "1:2"]
            done = self.pcoord("run", *flags, "--rdzv-endpoint", ",".join(points), "true")
            self.assertEqual(done.returncode, 1, done)
            self.assertIn(cause, done.stderr)

    def test_there_may_be_sixteen(self):
        points = [f"127.0.0.1:{self.reserve_port()}" for _ in range(16)]
        self.at(points).expect("a majority of the meeting points")


class FirstNode(RangeTest):
    def test_it_comes_back_and_founds_no_second_job(self):
        for flags in (), ("--node-rank", 0):
            self.port = self.reserve_port()
            nodes, (_, *ranks) = self.nodes_with_voters(3, "1:3")
            nodes[0].kill()
            nodes[0] = self.add_node(*self.flags, "--last-call", "0", *flags)
            self.assertEqual(vote(ranks, 1), REJOIN)
            rejoin(ranks, 0)
            newcomers = self.newcomers(nodes[0])
            ranks = rejoin(ranks, vote_until_rejoin(ranks, 1), newcomers)
            self.assertNotIn(self.status(nodes[0])["coordinator"], [0, 3])
            finish(ranks, *nodes)

    def test_a_new_one_with_the_run_id_takes_in_a_node_that_has_lost_its_job(self):
        nodes, (_, orphan) = self.nodes_with_voters(2, "1:2", "--rdzv-id", "job")
        nodes[0].kill()
        orphan.ended()
        nodes[0] = self.add_node(*self.flags)
        ranks = join(self.all_started(nodes))
        self.assertEqual(ranks[0].info.generation, 0)
        finish(ranks, *nodes)

    def test_a_fixed_job_has_no_voters_and_no_further_listener(self):
        counts = []
        for flags in (), REJOINING:
            self.port = self.reserve_port()
            nodes = self.cluster(3, "--nnodes", 3, *flags)
            ranks = join(self.all_started(nodes))
            self.await_voters(nodes[0], 3 if flags else 0)
            counts.append(listeners(nodes[1].supervisor(ranks[1].pid)))
            finish(ranks, *nodes)
        # The relay's.
        self.assertEqual(counts, [1, 2])


def listeners(pid):
    own = {path.readlink().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
    return sum(row[3] == "0A" and f"socket:[{row[9]}]" in own for row in rows)


if __name__ == "__main__":
    unittest.main()
