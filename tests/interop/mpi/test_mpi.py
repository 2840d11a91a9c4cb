"""Open MPI's mpirun and MPICH's Hydra on one node. tests/interop/slurm has them on several."""

import os
import re

import rejoins
from jobs import (
    HYDRA,
    MPI_AFTER,
    MPI_AFTER_LEAVING,
    MPI_BEFORE,
    MPIRUN,
    PCOORD,
    REFUSED,
    TRAIN,
    JobCase,
    column,
    reports_in,
)


class EitherLauncher:
    @classmethod
    def setUpClass(cls):
        cls.rank = cls.build()
        cls.mpi_rank = cls.build(cls.compiler, "-DWITH_MPI")

    def launch(self, size, *words, **variables):
        return self.start(*self.command, "-n", size, *words, **variables)

    def test_the_demo_trains(self):
        self.trains(self.launch(2, TRAIN))

    def test_ranks_join_on_loopback_behind_a_random_token(self):
        reports = self.joined(self.launch(3, self.rank, "join", "report"), self.name, 3)
        self.assertEqual(column(reports, "local"), [[0, 3], [1, 3], [2, 3]])
        self.assertEqual(column(reports, "node"), [[0, 1]] * 3)
        server = self.server(reports)
        self.assertEqual((server["bound"], server["stranger"]), ("127.0.0.1", REFUSED))

    def test_votes_work_and_rejoins_do_until_a_loss(self):
        rejoins.check_all(self, lambda *steps: self.launch(3, self.rank, *steps))

    def test_mpi_init_may_come_before_after_or_never(self):
        for steps in MPI_BEFORE, MPI_AFTER, MPI_AFTER_LEAVING, ("join", "report"):
            with self.subTest(steps):
                self.joined(self.launch(2, self.mpi_rank, *steps), self.name, 2)

    def test_a_second_join_gets_a_fresh_store_and_a_token(self):
        twice = self.launch(3, self.rank, *["join", "report", "leave"] * 2)
        for reports in self.joined_twice(twice, self.name, 3):
            self.assertEqual(self.server(reports)["stranger"], REFUSED)

    def test_the_launcher_is_content_with_a_rank_that_skips_exit_handlers(self):
        self.joined(self.launch(2, self.rank, "join", "report", "leave", "quit"), self.name, 2)

    def test_two_jobs_at_once_stay_apart(self):
        # Two mpiruns that start together race to make the same session folder.
        jobs = []
        for name in "ab":
            (folder := self.folder / name).mkdir()
            jobs.append(self.launch(2, self.rank, "join", "report", TMPDIR=folder))
        self.assertEqual(len({self.joined(job, self.name, 2)[0]["id"] for job in jobs}), 2)

    def test_a_late_rank_times_out_the_first_join_but_not_the_next(self):
        os.mkfifo(gate := self.folder / "gate")
        early = self.rank, "try-join=50", "join", "report"
        job = self.launch(1, *early, ":", "-n", 1, self.rank, f"hold-for={gate}", "join", "report")
        job.await_text("not every rank has called")
        gate.write_text("")
        self.joined(job, self.name, 2)

    def test_rank_0_s_failure_to_serve_reaches_the_others(self):
        taken = self.start(PCOORD, "serve", "127.0.0.1:0").await_text(":").split(":")[1].strip()
        output = self.launch(2, self.rank, "try-join", PCOORD_PORT=taken).succeeds()
        self.assertRegex(output, f"PEER_LOST.*rank 0 could not open the job's store.*:{taken}")

    def test_an_outside_store_serves_the_run_after_a_killed_one(self):
        native = self.start(PCOORD, "serve", "127.0.0.1:0").await_text(":").strip()
        self.start("redis-server", "--bind", "127.0.0.1", "--save", "").await_text("Ready")
        for store in native, "redis://127.0.0.1":
            steps = self.rank, "join", "report"
            self.launch(2, *steps, "1:die", "barrier", PCOORD_STORE=store).fails()
            job = self.launch(2, *steps, PCOORD_STORE=store)
            self.assertEqual(column(self.joined(job, self.name, 2), "port"), [0, 0])

    def test_pcoord_run_may_be_inside_or_outside(self):
        steps = self.rank, "join", "report"
        self.joined(self.launch(1, PCOORD, "run", "-n", 2, "--", *steps), "pcoord", 2)
        self.joined(self.start(PCOORD, "run", "--", *self.command, "-n", 2, *steps), self.name, 2)

    def test_a_leftover_rank_variable_does_not_make_jobs_of_one(self):
        job = self.launch(2, self.rank, "join", "report", RANK=0, WORLD_SIZE=1)
        self.joined(job, self.name, 2)

    def test_survivors_name_a_killed_rank_if_the_launcher_lets_them_live(self):
        shielded = "sh", "-c", '"$@"; true', "-", self.rank, "join", "report", "2:die", "barrier"
        output = self.launch(3, *shielded).succeeds()
        self.assertEqual(len(re.findall("PEER_LOST.*rank 2 ", output)), 2, output)


class OpenMpi(EitherLauncher, JobCase):
    name, command, compiler = "openmpi", MPIRUN, "mpicc.openmpi"

    def test_a_killed_rank_is_named(self):
        self.launch(3, self.rank, "join", "report", "2:die", "barrier").fails("rank 2 ")

    def test_one_node_needs_no_pmix_library(self):
        job = self.launch(2, self.rank, "join", "report", PCOORD_PMIX_LIBRARY=self.folder / "none")
        self.joined(job, "openmpi", 2)

    def test_env_says_when_mpirun_has_pinned_the_rank(self):
        pinned = "--bind-to", "core:overload-allowed"
        [report, _] = reports_in(self.launch(2, *pinned, PCOORD, "env", "--json").succeeds())
        self.assertIn("PMIx", report["store"])
        self.assertIn("--bind-to none", report["notes"][0])


class Hydra(EitherLauncher, JobCase):
    name, command, compiler = "hydra", HYDRA, "mpicc.mpich"
    way = "PMI_FD"

    def test_a_killed_rank_ends_the_job(self):
        # Hydra kills the node's other ranks at once, and names one of them all by its pid.
        self.launch(3, self.rank, "join", "report", "2:die", "barrier").fails("BAD TERMINATION")

    def test_a_rank_that_fails_is_named_by_the_others(self):
        job = self.launch(3, self.rank, "join", "report", "2:fail=boom", "barrier")
        job.fails("PEER_LOST.*rank 2 ")

    def test_a_statically_linked_mpi_keeps_its_connection(self):
        static = "-Wl,-Bstatic", "-lmpich", "-Wl,-Bdynamic", "-lhwloc", "-lucp", "-lucs", "-lm"
        rank = self.build("mpicc.mpich", "-DWITH_MPI", "-Wl,--as-needed", *static)
        for steps in MPI_BEFORE, MPI_AFTER:
            self.joined(self.launch(2, rank, *steps), "hydra", 2)

    def test_a_join_after_mpi_finalize_says_why_it_cannot_work(self):
        job = self.launch(2, self.mpi_rank, "mpi-init", "mpi-finalize", "join")
        job.fails(f"MPI_Finalize .* {self.way}", "MASTER_ADDR")

    def test_a_rank_s_second_program_needs_a_master(self):
        twice = "sh", "-c", '"$@" && "$@"', "-", self.rank, "join", "report"
        self.launch(2, *twice).fails(f"{self.way}.*MASTER_ADDR", "earlier program")
        job = self.launch(2, *twice, MASTER_ADDR="127.0.0.1", MASTER_PORT=29500)
        self.joined_twice(job, "hydra", 2)


class HydraOnAPort(Hydra):
    command, way = (*HYDRA, "-pmi-port"), "PMI_PORT"

    def test_one_rank_is_a_job(self):
        self.joined(self.launch(1, self.rank, "join", "report"), "hydra", 1)

    def test_env_explains_the_port_and_leaves_it_for_the_program(self):
        script = f"{PCOORD} env && {PCOORD} env --json >$PMI_ID && {self.rank} join report"
        job = self.launch(2, "sh", "-c", script)
        self.joined(job, "hydra", 2)
        self.assertRegex(job.output, "rank +1, of a number found when the ranks meet")
        [report] = reports_in((self.folder / "1").read_text())
        self.assertEqual((report["rank"], report["world_size"]), (1, None))
        self.assertIn("PMI_PORT", report["store"])

    def test_a_bad_setting_fails_the_program_and_not_the_launcher(self):
        script = f"PCOORD_HEARTBEAT_TIMEOUT=x {self.rank} join || exec {self.rank} join report"
        self.joined(self.launch(2, "sh", "-c", script), "hydra", 2)
