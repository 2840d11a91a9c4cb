"""Flags and programs that cannot work. Each ends at once, and says why."""

import unittest

from launching import PATIENCE, actor
from puppets import REJOIN, REJOINING, ElasticTest, do, join, tell, vote


class BadInput(ElasticTest):
    def test_sizes_that_cannot_be_are_refused_before_anything_starts(self):
        meeting = f"--rdzv-endpoint 127.0.0.1:{self.port}"
        for flags, parts in {
            f"--nnodes 3:2 {meeting}": ["--nnodes", "3:2"],
            f"--nnodes 0:2 {meeting}": ["number of nodes", "0:2"],
            f"--nnodes 1: {meeting}": ["number of nodes", "1:"],
            f"--nnodes 1:2 --restart failed {meeting}": ["write --restart rejoin"],
            f"--nnodes 1:3 --rank-multiple 4 {meeting}": ["from 1 to 3", "--rank-multiple 4"],
            f"--nnodes 1:2 -n 3 --rank-multiple 4 {meeting}": ["--rank-multiple 4"],
            "-n 3 --restart rejoin --rank-multiple 2": ["--rank-multiple 2"],
            "-n 3 --restart rejoin --rank-multiple 0": ["--rank-multiple"],
            "-n 3 --restart rejoin --min-ranks 4": ["--min-ranks"],
            "-n 3 --restart rejoin --min-ranks 0": ["--min-ranks"],
            "-n 3 --min-ranks 2": ["need --restart rejoin"],
            "--restart rejoin --rejoin-timeout 0": ["--rejoin-timeout"],
            "--last-call soon": ["--last-call"],
            "--stopped-exit-code 256": ["--stopped-exit-code"],
        }.items():
            with self.subTest(flags):
                refusal = self.pcoord("run", *flags.split(), "--", "echo", "started")
                self.assertEqual((refusal.returncode > 0, refusal.stdout), (True, ""))
                for part in parts:
                    self.assertIn(part, refusal.stderr)

    def test_a_fixed_job_whose_nodes_miss_the_multiple_fails_on_all(self):
        for node in self.cluster(2, "--nnodes", 2, "-n", 3, *REJOINING, "--rank-multiple", 4):
            self.assertIn("multiple of 4", node.ends_with(1).text)
            self.assert_starts_nothing(node)

    def test_a_node_with_other_rules_is_refused_and_the_job_goes_on(self):
        flags = "--last-call", "0", *REJOINING
        [first] = self.cluster(1, "--nnodes", "1:2", *flags)
        ranks = join(self.started(first))
        self.assertIn(
            "expects 1 to 2 nodes", self.add_node("--nnodes", "1:3", *flags).ends_with(1).text
        )
        tell(ranks, "exit", 0)
        self.assertEqual(first.ends_with(0).report["generations"], [])

    def test_a_program_that_fails_with_its_peer_is_told_to_restart_all(self):
        script = actor("join barrier:a 1=exit:3 barrier:b")
        job = self.launch("-n", 2, *REJOINING, *script).ends_with(3)
        self.assertIn("no rank called pcoord_job_rejoin after the loss; --restart all", job.text)

    def test_ranks_that_meet_one_error_or_are_all_killed_get_no_such_advice(self):
        for end in lambda rank: rank.tell("fail", "bad-data"), lambda rank: rank.kill():
            launcher, (first, second) = self.job(2, "--min-ranks", 1)
            end(first)
            second.tell("barrier", "never").answer("PEER_LOST")
            end(second)
            launcher.process.wait(PATIENCE)
            self.assertNotIn("no rank called", launcher.ends_with(launcher.process.returncode).text)

    def test_a_program_that_never_rejoins_is_ended_after_the_rejoin_timeout(self):
        script = actor("join barrier:a 1=exit:3 hang")
        job = self.launch("-n", 2, *REJOINING, "--rejoin-timeout", "500ms", *script).ends_with(3)
        self.assertIn("did not rejoin within 500 ms", job.text)
        self.assertIn("no rank called pcoord_job_rejoin", job.text)

    def test_a_rejoin_after_a_loss_under_another_policy_names_the_flag(self):
        for policy in "all", "failed":
            job = self.start("-n", 2, "--restart", policy)
            ranks = join(self.started(job, 2))
            do(ranks, "ignore-term")
            ranks[1].tell("exit", 3)
            self.assertEqual(vote(ranks[:1], 1), REJOIN)
            ranks[0].tell("rejoin", 0).answer("UNSUPPORTED", "pcoord run --restart rejoin")
            ranks[0].tell("exit", 1)
            self.assertEqual(job.ends_with(3).cause["rank"], 1)


if __name__ == "__main__":
    unittest.main()
