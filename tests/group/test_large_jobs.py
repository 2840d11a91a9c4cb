"""Jobs that are too large for every node to be told of every other."""

import json
import re
import unittest

from launching import NodesTest, actor, shell

NODES = 20


def with_descriptors(count):
    return ["sh", "-c", f'ulimit -n {count}; exec "$0" "$@"']


class LargeJobs(NodesTest):
    def job(self, *args, writers=()):
        return [self.node(rank, *args, of=NODES, report=rank in writers) for rank in range(NODES)]

    def test_all_print_one_report_and_those_that_write_it_have_every_rank(self):
        nodes = self.job("-n", 2, *actor("join barrier:a 21=fail:diverged hang"), writers=(0, 7))
        texts = {node.ends_with(1).text.rpartition("pcoord: ")[2] for node in nodes}
        self.assertEqual(len(texts), 1)
        self.assertRegex(texts.pop(), r"(?s)^rank 21 .* diverged.*launcher: ranks 0-20, 22-39$")
        self.assertEqual(nodes[0].report, nodes[7].report)
        self.assertEqual([rank["node"] for rank in nodes[7].report["ranks"]][-3:], [18, 19, 19])

    def test_a_node_that_is_cut_off_still_accounts_for_every_rank(self):
        first, *others = self.job(*actor("join say:up hang"), writers=(7,))
        for node in others:
            node.expect("] up")
        first.kill()
        for node in others:
            node.ends_with(1)
        self.assertIn("out of reach: ranks 0-2, 4-19", others[2].text)
        self.assertEqual([outcome == "unknown" for outcome in others[6].outcomes].count(True), 19)

    def test_roles_are_counted_over_all_nodes(self):
        script = shell("echo role $ROLE_RANK/$ROLE_WORLD_SIZE")
        nodes = [self.node(n, "--role", "ab"[n % 4 > 0], *script, of=NODES) for n in range(NODES)]
        roles = [role for node in nodes for role in node.ends_with(0).find(r"role (\S+)")]
        self.assertEqual(roles[-5:], ["11/15", "4/5", "12/15", "13/15", "14/15"])

    def test_status_groups_the_ranks_and_shows_the_odd_one_first(self):
        nodes = self.job("-n", 2, *actor("join 27=say:late 27=hang barrier:sync"))
        nodes[13].expect("late")
        rows = []
        while len(rows) != 2 or not rows[0].startswith("27 ") or "waiting" not in rows[1]:
            rows = self.pcoord("status", nodes[5].pid).stdout.splitlines()[2:]
            self.assertIsNone(nodes[0].process.poll())
        self.assertRegex(rows[0], r"^27 +\S+ +\d+ +running")
        self.assertRegex(rows[1], r'^0-26, 28-39 .* barrier "sync" \(for rank 27\)')
        status = json.loads(self.pcoord("status", "--json", nodes[5].pid).stdout)
        self.assertEqual(len(status["jobs"][0]["ranks"]), 2 * NODES)

    def test_a_wait_lists_the_first_of_many_absent_ranks(self):
        job, waits = self.launch("-n", 34, *actor("join 0=say:up 0=barrier:sync hang")), []
        job.expect("] up")
        while not waits:
            status = json.loads(self.pcoord("status", "--json", job.pid).stdout)
            waits = status["jobs"][0]["ranks"][0]["waiting_on"]
        self.assertEqual((waits[0]["absent"], waits[0]["absent_count"]), ([*range(1, 33)], 33))

    def test_a_report_keeps_the_latest_of_many_restarts(self):
        job = self.launch(
            "--max-restarts", 33, "--backoff", 0, *shell("exit $((PCOORD_ATTEMPT + 1))")
        )
        self.assertEqual(
            [it["code"] for it in job.ends_with(34).report["retried"]], [*range(2, 34)]
        )

    def test_only_the_first_lines_about_single_ranks_go_to_every_node(self):
        nodes = [self.node(0, "true"), self.node(1, "-n", 20, *actor("report:unheeded"))]
        self.assertEqual([len(it.ends_with(0).find("unheeded")) for it in nodes], [16, 20])

    def test_only_the_cause_keeps_a_long_message(self):
        job = self.launch("-n", 2, *actor(f"join ignore-term barrier:a fail:{'x' * 600}"))
        self.assertEqual(job.ends_with(1).cause["message"], "x" * 600)
        self.assertEqual(job.report["ranks"][1 - job.cause["rank"]]["message"], "x" * 512 + "...")

    def test_a_node_takes_4096_ranks_and_gives_terminals_to_256(self):
        self.launch("-n", 256, *shell("test -t 1")).ends_with(0)
        self.launch("-n", 257, *shell("test ! -t 1")).ends_with(0)
        self.assertEqual(len(self.launch("-n", 4096, "true").ends_with(0).outcomes), 4096)
        self.assertIn("the limit is 4096", self.pcoord("run", "-n", 4097, "true").stderr)

    def test_a_launcher_that_lacks_descriptors_names_a_number_that_is_enough(self):
        def needed(launcher):
            return re.search(
                r"needs (\d+) file descriptors.*ulimit -n", launcher.ends_with(1).text
            )[1]

        script = actor("join barrier:a")
        enough = needed(self.launch("-n", 30, *script, prefix=with_descriptors(64)))
        self.launch("-n", 30, *script, prefix=with_descriptors(enough)).ends_with(0)
        self.launch("-n", 30, *script, prefix=with_descriptors(128)).expect(f"may need {enough} ")

        enough = needed(self.node(0, *script, of=70, prefix=with_descriptors(64)))
        for node in self.nodes(*script, of=70, report=False, prefix=with_descriptors(enough)):
            node.ends_with(0)


if __name__ == "__main__":
    unittest.main()
