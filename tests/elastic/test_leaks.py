"""Many generations cost no descriptor and no thread."""

import unittest

from puppets import (
    LOCAL,
    REJOINING,
    TCP,
    ElasticTest,
    do,
    eventually,
    finish,
    holdings,
    join,
    rejoin,
)

GENERATIONS = 1000


class Leaks(ElasticTest):
    def test_a_thousand_generations_leak_nothing_in_ranks_or_launchers(self):
        flags = "--nnodes", 2, *REJOINING, "--max-restarts", GENERATIONS
        nodes = self.cluster(2, *flags, "--log-dir", self.folder)
        ranks = join(self.all_started(nodes))
        ranks[0].do("tell-of-losses")
        pids = [ranks[0].pid, *(rank.launcher.supervisor(rank.pid) for rank in ranks)]
        for generation in range(1, GENERATIONS + 1):
            if generation % 50 == 1:
                ranks[1].kill()
                ranks = rejoin(ranks[:1], generation, self.newcomers(nodes[1]))
            else:
                rejoin(ranks, generation)
            if generation % 10 == 0:
                do(ranks, "open-bus", TCP if generation % 20 else LOCAL)
            ranks[0].unread.clear()
            if generation == 100:
                early = [holdings(pid) for pid in pids]
        for pid, (descriptors, threads) in zip(pids, early, strict=True):
            with self.subTest(pid=pid, descriptors=descriptors, threads=threads):
                eventually(lambda p=pid, d=descriptors: holdings(p)[0] <= d)
                eventually(lambda p=pid, t=threads: holdings(p)[1] <= t)
        self.assertEqual(ranks[0].info.generation, GENERATIONS)
        finish(ranks, *nodes)


if __name__ == "__main__":
    unittest.main()
