"""Checkpoints with no `pcoord run`, where each rank holds and writes its own part."""

import unittest

from puppets import do, finish, rejoin, tell
from saving import MIB, SavingTest, fail, restore, save, times_out


class NoLauncher(SavingTest):
    def test_a_lone_process_writes_its_last_save_as_it_closes(self):
        ranks = self.open(self.without_launcher(1))
        fail(ranks, "restore", "NOT_FOUND")
        for step in range(5):
            save(ranks, step)
        restore(ranks, 4, "memory")
        do(ranks, "close")
        self.assertEqual(self.steps_on_disk()[-1], 4)
        restore(self.open(ranks), 4, "memory")
        ranks[0].kill()
        restore(self.open(self.without_launcher(1)), 4, "disk")

    def test_four_ranks_and_a_launchers_three_read_each_others_files(self):
        ranks = self.open(self.without_launcher(4))
        save(ranks, 1, flush=True)
        restore(ranks, 1, "memory")
        self.assertEqual(do(ranks, "count-keys"), ["0"] * 4)
        save(ranks, 2)
        do(ranks, "leave")
        self.assert_only_checkpoints(1, 2)
        launcher, ranks = self.saving_job(3)
        restore(ranks, 2, "disk")
        save(ranks, 3)
        finish(ranks, launcher)
        restore(self.open(self.without_launcher(7)), 3, "disk")

    def test_a_rank_that_leaves_stays_for_the_others_flush_and_reads(self):
        ranks = self.open(self.without_launcher(3), length=MIB)
        save(ranks[1:], 1)
        times_out(ranks[2], "flush 0", "rank 0 to commit")
        ranks[2].tell("leave")
        save(ranks[:1], 1, flush=True)
        ranks[2].answer()
        do(ranks[:2], "leave")
        ranks = self.open(self.without_launcher(3), length=MIB)
        save(ranks, 2)
        do(ranks, "restore")
        tell(ranks[:2], "leave")
        self.assertEqual(ranks[2].do("check", 4096), "right")
        ranks[2].do("leave")
        for rank in ranks[:2]:
            rank.answer()

    def test_a_rank_that_never_commits_holds_up_no_end(self):
        ranks = self.open(self.without_launcher(2))
        save(ranks, 1, flush=True)
        restore(ranks, 1, "memory")
        save(ranks[:1], 2)
        do(ranks, "leave")
        self.assertEqual(self.steps_on_disk(), [1])

    def test_every_rank_knows_what_is_damaged_when_it_deletes(self):
        ranks = self.open(self.without_launcher(2))
        for step in 1, 2:
            save(ranks, step, flush=True)
        do(ranks, "leave")
        next(self.checkpoints()[1].glob("rank-*")).unlink()
        ranks = self.open(self.without_launcher(2))
        restore(ranks, 1, "disk")
        save(ranks, 3)
        do(ranks, "close")
        do(ranks, "leave")
        self.assertEqual(self.steps_on_disk(), [1, 2, 3])

    def test_a_handle_follows_a_rejoin(self):
        ranks = self.open(self.without_launcher(2))
        save(ranks, 1)
        rejoin(ranks, 1)
        ranks[0].do("flush")
        restore(ranks, 1, "memory")
        save(ranks, 2, flush=True)
        self.assert_only_checkpoints(1, 2)

    def test_a_loss_ends_a_wait_and_leaves_the_last_flush(self):
        ranks = self.open(self.without_launcher(3))
        save(ranks, 1, flush=True)
        save(ranks[:2], 2)
        tell(ranks[:2], "flush")
        ranks.pop().kill()
        for rank in ranks:
            rank.answer("PEER_LOST", "rank 2")
        do(ranks, "leave")
        restore(self.open(self.without_launcher(2)), 1, "disk")
        self.assert_only_checkpoints(1)

    def test_the_disk_holds_up_no_save_without_a_launcher(self):
        disk = self.faulty_disk()
        ranks = self.open(self.without_launcher(2), length=2 * MIB)
        disk.stall()
        save(ranks, 1)
        disk.await_stalls(2)
        for step in range(2, 8):
            save(ranks, step)
        times_out(ranks[1], "flush 0", "to write step 1 to disk")
        disk.resume()
        do(ranks, "flush")
        self.assert_only_checkpoints(1, 7)


if __name__ == "__main__":
    unittest.main()
