"""Who holds a job up, as `pcoord status` and the launcher say. RUNS repeats the first four."""

import json
import os
import subprocess
import unittest

from launching import ENVIRONMENT, PATIENCE, PCOORD
from observing import ObservingTest, until

RUNS = int(os.environ.get("RUNS", "1"))
WARNING = r"^pcoord: (.*) holds the others up: (.*)"


def named(job):
    return [(slow["rank"], slow["section"]) for slow in job["slow"]]


class SlowTest(ObservingTest):
    def after_100_steps(self, *arguments):
        """Of 8 ranks on 2 nodes: what they show, and each launcher's warnings."""
        self.port = self.reserve_port()
        nodes = self.nodes("-n", 4, *self.stepper(*arguments))
        nodes[0].expect(r"\[0\] step 100$")
        job, text = self.view("status", nodes[1]), self.show("status", nodes[0])
        nodes[0].process.terminate()
        return job, text, [node.ends_with(143).find(WARNING) for node in nodes]

    def check_one_slow_rank(self, meet):
        for run in range(RUNS):
            rank = (5 + run) % 8
            job, text, warnings = self.after_100_steps(meet(), f"slow={rank}")
            self.assertEqual(named(job), [(rank, "forward")], text)
            self.assertTrue(1.1 < job["slow"][0]["ratio"] < 1.3, text)
            sentence = (
                rf'rank {rank} \(host .*\) holds the others up: it takes \d+% longer in "forward"'
            )
            self.assertRegex(text, sentence)
            self.assertEqual([len(lines) for lines in warnings], [1, 1])
            self.assertRegex(warnings[0][0][0], rf"^rank {rank} ")

    def check_no_slow_rank(self, meet):
        for _ in range(RUNS):
            job, text, warnings = self.after_100_steps(meet())
            self.assertEqual((job["slow"], warnings), ([], [[], []]), text)
            self.assertRegex(text, r"[\d.]+ steps/s; a step takes [\d.]+ ms: .*forward \d+%")
            times = {it["section"]: it["ms_per_step"] for it in job["sections"]}
            self.assertGreaterEqual(times["forward"], 20)
            self.assertGreaterEqual(times["backward"], 10)
            self.assertAlmostEqual(sum(times.values()) * job["steps_per_second"], 1000, delta=100)


class Slow(SlowTest):
    def test_a_slow_rank_is_named_with_its_section(self):
        self.check_one_slow_rank(lambda: "meet=store")

    def test_a_slow_rank_is_named_where_pcoord_cannot_see_the_others_wait(self):
        self.check_one_slow_rank(self.unseen)

    def test_with_no_slow_rank_none_is_named(self):
        self.check_no_slow_rank(lambda: "meet=store")

    def test_with_no_slow_rank_none_is_named_where_pcoord_cannot_see_waits(self):
        self.check_no_slow_rank(self.unseen)

    def test_a_slow_node_is_named_and_not_the_one_that_waits(self):
        job, text, _ = self.after_100_steps(self.unseen(), "slow=4567")
        self.assertEqual(sorted(named(job)), [(rank, "forward") for rank in range(4, 8)], text)
        self.assertRegex(text, r"\nnode 1 \(host .*, ranks 4-7\) holds the others up")
        self.assertEqual(text.count("holds the others up"), 1)

    def test_waits_for_the_loader_and_for_votes_need_no_marks(self):
        launcher = self.launch("-n", 3, *self.stepper("meet=vote", "loader=1"))
        ((who, how),) = launcher.expect(WARNING)
        self.assertRegex(who + how, r'^rank 1 .* ms longer in "loader"')
        job = until(lambda: self.view("status", launcher), lambda job: job["slow"])
        self.assertEqual(named(job), [(1, "loader")])
        self.assertLessEqual({"loader", "vote"}, {it["section"] for it in job["sections"]})

    def test_a_long_wait_for_the_loader_shows_the_worker_and_the_sample(self):
        launcher = self.launch("-n", 2, *self.stepper("sample=1"))
        launcher.pids(2)
        row = "its loader, with 1 running, the oldest being sample 5 in worker 0"
        until(lambda: self.show("status", launcher), lambda text: row in text)

    def test_a_stuck_job_has_no_rate_and_shows_each_ranks_section(self):
        launcher = self.launch("-n", 2, *self.stepper(self.unseen(), "mutex=1"))
        launcher.pids(2)
        text = until(lambda: self.show("status", launcher), lambda text: "no steps lately" in text)
        self.assertRegex(text, r"SECTION +WAITING ON\n0 .* allreduce +-\n1 .* forward +-\n")
        self.assertEqual(self.view("status", launcher)["steps_per_second"], 0)

    def test_watch_shows_the_job_until_it_ends(self):
        launcher = self.launch("-n", 2, *self.stepper())
        launcher.pids(2)
        command = [PCOORD, "status", "--watch", str(launcher.pid)]
        watch = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, env=ENVIRONMENT)
        self.addCleanup(watch.kill)
        steps, document = set(), b""
        while len(steps - {None}) < 2:
            document += (line := watch.stdout.readline())
            if line in (b"}\n", b""):
                steps.add(json.loads(document)["jobs"][0]["ranks"][0]["step"])
                document = b""
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as unread:
            self.assertIn(b"running", unread.stdout.readline())
        self.assertEqual(unread.returncode, 0)
        launcher.process.terminate()
        watch.communicate(timeout=PATIENCE)
        self.assertEqual(watch.returncode, 0)


if __name__ == "__main__":
    unittest.main()
