"""Jobs whose ranks have different releases of the library."""

import itertools

import rejoins
from first_release import RELEASED_LIBRARY, released
from jobs import PCOORD, RANK, UNSHARE, JobCase, column
from peers import free_port


class MixedJobs(JobCase):
    def rank(self, rank, size, port, steps, is_released, host="a"):
        named = *UNSHARE, "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        library = {"LD_PRELOAD": RELEASED_LIBRARY} if is_released else {}
        return self.start(*named, RANK, *steps, RANK=rank, WORLD_SIZE=size, **master | library)

    def test_ranks_of_both_releases_find_their_places_whichever_serves(self):
        for releases in itertools.product((False, True), repeat=3):
            with self.subTest(releases):
                port, steps = free_port(), ("join", "report", "hold")
                ranks = [self.rank(r, 3, port, steps, releases[r], "aba"[r]) for r in range(3)]
                for rank, is_released in zip(ranks, releases, strict=True):
                    rank.await_text("holding")
                    with open(f"/proc/{rank.process.pid}/maps") as maps:
                        [library] = {line.split()[-1] for line in maps if "libpcoord" in line}
                    self.assertEqual("released" in library, is_released, library)
                for rank in ranks:
                    rank.process.stdin.write(b"\n")
                reports = self.joined(ranks, "env", 3)
                self.assertEqual(column(reports, "local"), [[0, 2], [0, 1], [1, 2]])
                self.assertEqual(column(reports, "node"), [[0, 2], [1, 2], [0, 2]])

    def test_votes_and_rejoins_work_on_the_released_server(self):
        store = self.enterContext(released.Server()).address

        def start(*steps):
            job = {"PCOORD_STORE": store, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
            return [self.start(RANK, *steps, RANK=rank, WORLD_SIZE=3, **job) for rank in range(3)]

        rejoins.check_all(self, start)

    def test_released_ranks_are_restarted_when_a_job_with_a_range_grows(self):
        flags = "--nnodes", "1:2", "--last-call", 0, "--rdzv-endpoint", f"127.0.0.1:{free_port()}"
        preload = "--env", f"LD_PRELOAD={RELEASED_LIBRARY}"
        script = f"{RANK} join report bus && if [ $WORLD_SIZE = 1 ]; then echo alone; sleep 100; fi"
        node = PCOORD, "run", *flags, *preload, "sh", "-c", script
        first = self.start(*node)
        first.await_text("alone")
        first.output = ""
        self.joined([first, self.start(*node)], "pcoord", 2)

    def test_a_second_claim_of_a_rank_is_told_who_holds_it_whichever_serves(self):
        for is_released in (False, True):
            port = free_port()
            ranks = [self.rank(r, 2, port, ("join", "hold"), is_released) for r in range(2)]
            for rank in ranks:
                rank.await_text("holding")
            holder = f"has formed with host a, pid {ranks[1].process.pid} as rank 1"
            self.rank(1, 2, port, ["join"], False).fails(holder)
