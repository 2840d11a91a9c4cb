"""`torchrun --no-python` on its own. tests/interop/slurm has it inside srun."""

import rejoins
from jobs import PCOORD, REFUSED, TORCHRUN, TRAIN, JobCase, addresses_of, column, reports_of

STATIC = "--master-addr", "127.0.0.1", "--master-port"


class Torchrun(JobCase):
    @classmethod
    def setUpClass(cls):
        cls.rank = cls.build()

    def torchrun(self, size, *words, **variables):
        return self.start(*TORCHRUN, "--nproc-per-node", size, *words, **variables)

    def test_the_demo_trains(self):
        self.trains(self.torchrun(2, TRAIN))

    def test_two_jobs_called_none_stay_apart_and_off_the_master_port(self):
        steps = self.rank, *["join", "report", "leave"] * 2
        jobs = {port: self.torchrun(3, *STATIC, port, *steps) for port in (29500, 29501)}
        for port, job in jobs.items():
            for reports in self.joined_twice(job, "torchrun", 3):
                self.assertEqual(column(reports, "local"), [[0, 3], [1, 3], [2, 3]])
                self.assertNotEqual(self.server(reports)["port"], port)
                self.assertEqual(self.server(reports)["stranger"], REFUSED)

    def test_a_restart_reads_nothing_of_the_attempt_before(self):
        store = self.start(PCOORD, "serve", "127.0.0.1:0").await_text(":").strip()
        steps = self.rank, "join", "report", "0.0:die", "1.1:fail=again", "barrier"
        jobs = [self.torchrun(2, "--max-restarts", 2, *steps, PCOORD_STORE=s) for s in ("", store)]
        for reports in map(reports_of, jobs):
            for attempt in range(3):
                self.one_job([r for r in reports if r["attempt"] == attempt], "torchrun", 2)

    def test_votes_work_and_rejoins_do_until_a_loss(self):
        rejoins.check_all(self, lambda *steps: self.torchrun(3, self.rank, *steps))

    def test_pcoord_fail_reaches_the_error_summary(self):
        job = self.torchrun(2, self.rank, "join", "report", '1:fail=shard "7" is corrupt', "hold")
        job.fails(r'(?s)Root Cause.*rank +: 1 .*traceback : shard "7" is corrupt')

    def test_a_killed_rank_is_named(self):
        job = self.torchrun(3, self.rank, "join", "report", "2:die", "barrier")
        job.fails(r"(?s)rank +: 2 \(local_rank: 2\)\s+exitcode +: -9")

    def test_ranks_meet_without_the_agent_s_store(self):
        steps = "--standalone", self.rank, "join", "report"
        self.joined(self.torchrun(2, *steps, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1), "torchrun", 2)

    def test_virtual_local_ranks_are_distinct_and_each_has_its_own_gpu(self):
        # Both agents are on one host, so only torchrun's own grouping can tell their ranks apart.
        words = "--virtual-local-rank", "--nnodes", 2, *STATIC, 29500, self.rank, "join", "report"
        agents = [
            self.torchrun(2, "--node-rank", 0, *words),
            self.torchrun(3, "--node-rank", 1, *words, CUDA_VISIBLE_DEVICES="7,5,6"),
        ]
        reports = self.joined(agents, "torchrun", 5)
        self.assertEqual(column(reports, "local"), [[0, 2], [1, 2], [0, 3], [1, 3], [2, 3]])
        self.assertEqual(column(reports, "gpus"), ["0", "1", "7", "5", "6"])

    def test_the_agent_s_store_carries_a_link_local_address(self):
        agents = []
        variables = {"PCOORD_INTERFACE": "fe80::a%near,fe80::b%far", "PCOORD_LOG": "info"}
        for node, (host, link) in enumerate(zip(self.linked_hosts(), ("near", "far"), strict=True)):
            # torchrun refuses a zone, so its agents need other addresses.
            self.start(*host, "ip", "addr", "add", f"10.0.0.{node + 1}/24", "dev", link).succeeds()
            words = "--nnodes", 2, "--node-rank", node, "--master-addr", "10.0.0.1"
            steps = self.rank, "join", "report"
            agents.append(self.start(*host, *TORCHRUN, *words, *steps, **variables))
        self.joined(agents, "torchrun", 2)
        self.assertEqual(addresses_of(*agents), ["fe80::a", "fe80::b"])

    def test_pcoord_run_may_be_inside_or_outside(self):
        steps = self.rank, "join", "report"
        inside = self.torchrun(1, PCOORD, "run", "-n", 2, "--", *steps)
        outside = self.start(PCOORD, "run", "--", *TORCHRUN, "--nproc-per-node", 2, *steps)
        self.joined(inside, "pcoord", 2)
        self.joined(outside, "torchrun", 2)
