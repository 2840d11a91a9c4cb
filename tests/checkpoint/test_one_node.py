"""Checkpoints under one launcher: what outlives a rank, and what each call waits for."""

import itertools
import mmap
import os
import signal
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from puppets import REJOINING, do, eventually, finish, freeze, join, rejoin, tell
from saving import MIB, SavingTest, fail, memory_of, restore, save, times_out


def train(flushes, retries, rank, steps):
    """Goes on after an error, as a program does that only logs it."""

    def works(*order):
        return rank.tell(*order).hear("PCOORD_").startswith("OK")

    for step in steps:
        if (works("save", step) or (retries and works("save", step))) and flushes:
            works("flush")


class OneNode(SavingTest):
    def test_a_part_outlives_its_rank_and_a_crash_in_mid_save_harms_nothing(self):
        launcher, ranks = self.saving_job(3, "--max-restarts", 2, on_disk=False)
        fail(ranks, "restore", "NOT_FOUND", "none has been completed")
        save(ranks, 7)
        save(ranks, 8)
        for _ in range(2):
            save(ranks[:2], 9)
            ranks[2].do("begin", 9)
            ranks[2].kill()
            ranks = self.open(join(self.started(launcher, 3)), on_disk=False)
            self.assertEqual(restore(ranks, 8, "memory").world_size, 3)
        finish(ranks, launcher)

    def test_a_commit_counts_though_its_rank_dies_before_the_launcher_has_read_it(self):
        launcher, [rank] = self.saving_job(1, "--max-restarts", 1, on_disk=False)
        supervisor = launcher.supervisor(rank.pid)
        rank.do("begin", 1)
        freeze(supervisor)
        rank.do("commit")
        rank.signal(signal.SIGKILL)
        os.kill(supervisor, signal.SIGCONT)
        restore(self.open(join(self.started(launcher)), on_disk=False), 1, "memory")

    def test_the_newest_is_the_last_completed_whatever_its_step(self):
        launcher, ranks = self.saving_job(2)
        for step in 50, 50, 3:
            save(ranks, step, flush=True)
        restore(ranks, 3, "memory")
        finish(ranks, launcher)
        restore(self.saving_job(2)[1], 3, "disk")

    def test_two_page_aligned_addresses_recur_until_the_part_grows(self):
        launcher, [rank] = self.saving_job(1)
        addresses = set()
        for step, length in enumerate([4 * MIB, 4 * MIB, 1, 0, 4 * MIB, 3 * MIB] * 3):
            rank.do("length", length)
            addresses.add(int(rank.do("save", step)))
        self.assertEqual([address % mmap.PAGESIZE for address in addresses], [0, 0])
        for step in range(40):
            rank.do("length", 4 * MIB + step * MIB // 2)
            addresses.add(int(rank.do("save", step)))
        self.assertLess(len(addresses), 16)
        with open(f"/proc/{rank.pid}/maps") as maps:
            starts = {int(line.split("-")[0], 16) for line in maps if "pcoord-checkpoint" in line}
        self.assertEqual(starts, addresses)
        with open(f"/proc/{rank.pid}/status") as status:
            [resident] = [int(line.split()[1]) for line in status if line.startswith("RssShmem")]
        self.assertLess(resident << 10, 50 * MIB)
        restore([rank], 39, "memory")
        finish([rank], launcher)

    def test_a_wait_names_the_rank_that_it_lacks(self):
        launcher, ranks = self.saving_job(3)
        save(ranks[::2], 5)
        times_out(ranks[0], "flush 0", "waiting for rank 1 to commit step 5")
        times_out(ranks[0], "save 6 20", "waiting for rank 1 to commit step 5")
        ranks[2].tell("flush")
        eventually(lambda: "rank 1" in (self.checkpoint_status(launcher).problem or ""))
        save([ranks[1]], 5)
        ranks[2].answer()
        times_out(ranks[0], "restore 20", "waiting for ranks 1-2 to call restore")
        do(ranks[1:], "restore")
        restore(ranks[:1], 5, "memory")

    def test_a_loss_ends_each_wait_and_discards_the_save(self):
        launcher, ranks = self.saving_job(4, *REJOINING[:2], "--min-ranks", 1)
        save(ranks, 1, flush=True)
        save(ranks[:3], 2)
        for rank, order in zip(ranks, ["flush", "save 3", "restore"], strict=False):
            rank.tell(order)
        ranks.pop().kill()
        for rank in ranks:
            rank.answer("PEER_LOST", "rank 3")
        rejoin(ranks, 1)
        fail(ranks, "flush", "PEER_LOST", "discarded")
        do(ranks, "flush")
        self.assertEqual(restore(ranks, 1, "memory").world_size, 4)
        save(ranks, 3, flush=True)
        self.assertEqual(restore(ranks, 3, "memory").world_size, 3)
        finish(ranks, launcher)
        self.assert_only_checkpoints(1, 3)

    def test_parts_of_two_generations_make_no_checkpoint(self):
        _, ranks = self.saving_job(2, *REJOINING[:2], "--max-restarts", 1)
        save(ranks, 1)
        save(ranks[:1], 2)
        ranks[1].do("begin", 2)
        rejoin(ranks, 1)
        ranks[1].do("commit")
        restore(ranks, 1, "memory")

    def test_a_commit_after_a_loss_completes_nothing(self):
        _, ranks = self.saving_job(2, *REJOINING[:2], "--min-ranks", 1)
        save(ranks, 1)
        save(ranks[1:], 2)
        ranks[0].do("begin", 2)
        ranks.pop().kill()
        ranks[0].tell("barrier").answer("PEER_LOST")
        ranks[0].do("commit")
        restore(rejoin(ranks, 1), 1, "memory")

    def test_a_rank_that_exits_without_its_part_is_named(self):
        launcher, ranks = self.saving_job(2)
        save(ranks[:1], 1)
        ranks[1].tell("exit", 0)
        ranks[0].tell("flush").answer("PEER_LOST", "rank 1 has left", "to commit step 1")
        finish(ranks[:1], launcher)
        self.assert_only_checkpoints()

    def test_a_rank_that_is_restarted_alone_is_waited_for(self):
        launcher, ranks = self.saving_job(2, "--restart", "failed", "--max-restarts", 1)
        save(ranks, 1)
        save(ranks[:1], 2)
        ranks[0].tell("flush")
        ranks[1].kill()
        ranks[1] = self.started(launcher)[0]
        ranks[1].tell("join").entered()
        save(self.open(ranks[1:]), 2)
        ranks[0].answer()
        restore(ranks, 2, "memory")

    def test_different_steps_are_named_and_the_next_save_works(self):
        launcher, ranks = self.saving_job(3)
        save(ranks, 1, flush=True)
        save(ranks[:2], 2)
        save(ranks[2:], 3)
        steps = "rank 0 saved step 2, and rank 2 step 3"
        fail(ranks[:1], "flush", "INVALID", steps)
        fail(ranks[1:], "save 4", "INVALID", steps)
        fail(ranks, "flush", "INVALID", steps)
        save(ranks, 3, flush=True)
        restore(ranks, 3, "memory")
        save(ranks, 4, flush=True)
        save(ranks[:2], 5)
        save(ranks[2:], 6)
        finish(ranks, launcher)
        self.assert_only_checkpoints(3, 4)

    def test_a_rank_that_misses_a_save_is_caught_up_with(self):
        for flushes, retries in itertools.product([False, True], repeat=2):
            with self.subTest(flushes=flushes, retries=retries):
                launcher, ranks = self.saving_job(2, on_disk=False)
                with ThreadPoolExecutor() as pool:
                    steps = [1, *range(3, 9)], range(1, 9)
                    list(pool.map(partial(train, flushes, retries), ranks, steps))
                restore(ranks, 8, "memory")
                finish(ranks, launcher)
                self.assertEqual(len(launcher.find("the ranks saved different steps")), 2)

    def test_a_last_save_that_lacks_a_part_is_named(self):
        launcher, ranks = self.saving_job(3)
        save(ranks[1:], 5)
        finish(ranks, launcher)
        launcher.expect("step 5 is not saved: 2 of 3 ranks committed it")

    def test_a_restore_discards_a_save_that_lacks_a_part(self):
        _, ranks = self.saving_job(2)
        save(ranks, 1)
        save(ranks[:1], 2)
        restore(ranks, 1, "memory")
        save(ranks, 3, flush=True)
        restore(ranks, 3, "memory")

    def test_a_part_that_does_not_fit_in_memory_is_refused(self):
        _, ranks = self.saving_job(2)
        save(ranks, 1)
        ranks[0].do("length", 1 << 46)
        ranks[0].tell("save", 2).answer("LIMIT", "bytes of memory are needed")
        restore(ranks, 1, "memory")
        ranks[0].do("length", 5)
        save(ranks, 2, flush=True)
        restore(ranks, 2, "memory")

    def test_names_are_apart(self):
        launcher, ranks = self.saving_job(2)
        save(ranks, 1, flush=True)
        do(ranks, "name", 'b"st')
        fail(self.open(ranks), "restore", "NOT_FOUND")
        save(ranks, 9, flush=True)
        text = self.pcoord("status", launcher.pid).stdout
        for name, step in ("state", 1), ('b"st', 9):
            line = f"checkpoint {name}: step {step} in memory, step {step} on disk in "
            self.assertIn(f"{line}{self.directory}\n", text)
            self.assertEqual(self.steps_on_disk(name), [step])

    def test_the_disk_holds_up_no_save_and_then_gets_the_newest(self):
        disk = self.faulty_disk()
        launcher, ranks = self.saving_job(2, length=8 * MIB)
        disk.stall()
        save(ranks, 1)
        disk.await_stalls(1)
        addresses = {ranks[0].do("save", step) + ranks[1].do("save", step) for step in range(2, 12)}
        self.assertEqual(len(addresses), 2)
        self.await_complete([launcher], 11)
        self.assertIsNone(self.checkpoint_status(launcher).step_on_disk)
        times_out(ranks[0], "flush 0", "writing step 1 to disk")
        memory = memory_of(launcher)
        self.assertEqual(memory["own"], 32 * MIB)
        self.assertTrue(0 < memory["unwritten"] <= 16 * MIB, memory)
        disk.resume()
        do(ranks, "flush")
        self.assertEqual(memory_of(launcher), {"own": 32 * MIB, "copy": 0, "unwritten": 0})
        self.assert_only_checkpoints(1, 11)
        finish(ranks, launcher)
        self.checkpoints()[1].rename(self.folder / "aside")
        restore(self.saving_job(1)[1], 1, "disk")

    def behind_the_disk(self, *flags):
        disk = self.faulty_disk()
        launcher, ranks = self.saving_job(2, *flags, length=MIB)
        disk.stall()
        save(ranks, 1)
        disk.await_stalls(1)
        save(ranks, 2)
        save(ranks, 3)
        return disk, launcher, ranks

    def check_last_write(self, end, code):
        disk, launcher, ranks = self.behind_the_disk()
        end(launcher, ranks)
        launcher.expect("writing the last checkpoint, for up to")
        disk.resume()
        launcher.ends_with(code)
        self.assert_only_checkpoints(3)
        restore(self.saving_job(3)[1], 3, "disk")

    def test_the_newest_is_written_after_success(self):
        self.check_last_write(lambda _, ranks: tell(ranks, "exit", 0), 0)

    def test_the_newest_is_written_after_a_crash(self):
        self.check_last_write(lambda _, ranks: (save(ranks[:1], 4), ranks[1].kill()), 137)

    def test_the_newest_is_written_after_sigterm(self):
        self.check_last_write(lambda launcher, _: launcher.signal(signal.SIGTERM), 143)

    def test_a_stuck_disk_gets_only_the_grace_and_fails_the_job(self):
        _, launcher, ranks = self.behind_the_disk("--grace", "200ms")
        tell(ranks, "exit", 0)
        launcher.ends_with(1).expect("still not on disk: raise --grace")

    def test_a_second_ctrl_c_gives_the_last_write_up(self):
        _, launcher, _ = self.behind_the_disk("--grace", "1h")
        launcher.signal(signal.SIGINT)
        launcher.expect("writing the last checkpoint")
        launcher.signal(signal.SIGINT)
        launcher.ends_with(130).expect("still not on disk$")


if __name__ == "__main__":
    unittest.main()
