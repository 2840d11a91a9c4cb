"""Checkpoints on several launchers: copies, lost nodes and fencing."""

import os
import signal
import unittest

from puppets import (
    NONE,
    do,
    eventually,
    finish,
    freeze,
    holdings,
    join,
    rejoin,
    tell,
    vote,
    vote_until_rejoin,
)
from saving import MIB, SavingTest, fail, memory_of, restore, save, times_out


def lose(nodes, ranks, index, each):
    """Kills a node, and leaves it and its ranks out of the lists."""
    nodes.pop(index).kill()
    for _ in range(each):
        ranks.pop(index * each).ended()


class Nodes(SavingTest):
    def check_loss_of(self, index):
        nodes, ranks = self.three_nodes()
        save(self.open(ranks, on_disk=False), 1)
        save(ranks, 2, flush=True)
        save(ranks[1:], 3)
        lose(nodes, ranks, index, 2)
        self.assertEqual(restore(rejoin(ranks, NONE), 2, "memory").world_size, 6)
        save(ranks, 4, flush=True)
        self.assertEqual(restore(ranks, 4, "memory").world_size, 4)
        finish(ranks, *nodes)

    def three_nodes(self, *flags):
        nodes, ranks = self.nodes_and_ranks(3, "2:3", *flags, each=2)
        for node in nodes:
            self.await_voters(node, 3)
        return nodes, ranks

    def test_memory_outlives_the_coordinator(self):
        self.check_loss_of(0)

    def test_memory_outlives_the_middle_node(self):
        self.check_loss_of(1)

    def test_memory_outlives_the_last_node(self):
        self.check_loss_of(2)

    def test_memory_outlives_a_node_when_all_ranks_restart(self):
        flags = "--nnodes", "1:2", "-n", 2, "--max-restarts", 1, "--backoff", 0
        nodes = self.cluster(2, *flags)
        save(self.open(join(self.all_started(nodes, 2)), on_disk=False), 1, flush=True)
        nodes.pop().kill()
        ranks = self.open(join(self.all_started(nodes, 2)), on_disk=False)
        self.assertEqual(restore(ranks, 1, "memory").world_size, 4)

    def test_parts_are_copied_again_after_each_loss(self):
        nodes, ranks = self.nodes_and_ranks(4, "1:4")
        save(self.open(ranks, on_disk=False), 1, flush=True)
        while len(nodes) > 1:
            self.await_voters(nodes[0], 3 if len(nodes) > 2 else 1)
            lose(nodes, ranks, 1, 1)
            self.assertEqual(restore(rejoin(ranks, NONE), 1, "memory").world_size, 4)
            held = 2 * 3 * 70000 if len(nodes) > 1 else 0
            eventually(lambda held=held: self.bytes_held(nodes) >= held)

    def bytes_held(self, nodes):
        """By a job that has saved once."""
        return sum(sum(memory_of(node).values()) for node in nodes)

    def test_a_node_that_is_left_out_with_its_block_gives_up_its_copies(self):
        nodes, ranks = self.nodes_and_ranks(4, "2:4", "--rank-multiple", 2)
        self.await_voters(nodes[0], 3)
        save(self.open(ranks, on_disk=False), 1, flush=True)
        lose(nodes, ranks, 2, 1)
        ranks.pop().tell("rejoin", NONE)
        self.assertEqual(restore(rejoin(ranks, NONE), 1, "memory").world_size, 4)

    def two_neighbours_lost(self, on_disk):
        nodes, ranks = self.nodes_with_voters(5, "2:5")
        save(self.open(ranks, on_disk=on_disk), 1, flush=True)
        for rank in ranks[2:4]:
            freeze(rank.launcher.supervisor(rank.pid))
        lose(nodes, ranks, 2, 1)
        lose(nodes, ranks, 2, 1)
        return rejoin(ranks, NONE)

    def test_two_neighbours_take_the_memory_and_the_disk_serves(self):
        self.assertEqual(restore(self.two_neighbours_lost(on_disk=True), 1, "disk").damage, "")

    def test_a_lost_checkpoint_is_not_reported_as_none(self):
        ranks = self.two_neighbours_lost(on_disk=False)
        fail(ranks, "restore", "PROTOCOL", "step 1 is lost with the nodes that held it")
        save(ranks, 2, flush=True)
        restore(ranks, 2, "memory")

    def test_two_neighbours_that_are_drained_together_hold_up_no_restore(self):
        nodes, ranks = self.nodes_and_ranks(4, "2:4")
        save(self.open(ranks, length=16 * MIB), 1, flush=True)
        for node in nodes[1:3]:
            node.signal(signal.SIGTERM)
        staying, step = ranks, 0
        while len(staying) > 2:
            step = vote_until_rejoin(staying, step + 1)
            answers = [rank.hear("PCOORD_") for rank in tell(staying, "rejoin", step)]
            leaving = [rank for rank, it in zip(staying, answers, strict=True) if "DONE" in it]
            staying = [rank for rank in staying if rank not in leaving]
            tell(leaving, "exit", 0)
        self.assertEqual({answer.split()[0] for answer in do(staying, "restore")}, {"1"})
        self.assertEqual(do(staying, "check", MIB), ["right"] * 2)

    def test_a_new_node_restores_from_the_others(self):
        nodes, ranks = self.nodes_and_ranks(2, "2:3", "--last-call", 0)
        save(self.open(ranks, length=3 * MIB, on_disk=False), 1, flush=True)
        newcomers = self.newcomers(self.add_node(*self.flags))
        self.await_waiting(nodes[0], 1)
        vote(ranks, 1)
        ranks = rejoin(ranks, NONE, newcomers)
        times_out(ranks[0], "restore 0", "waiting for rank 2 to open it")
        self.open(newcomers, on_disk=False)
        self.assertEqual(restore(ranks, 1, "memory").length, 6 * MIB)

    def test_memory_is_two_of_its_own_and_at_most_two_of_its_neighbours(self):
        nodes, ranks = self.three_nodes()
        self.open(ranks, length=4 * MIB)
        for step in range(12):
            save(ranks, step)
            for memory in map(memory_of, nodes):
                self.assertLessEqual(max(memory["own"], memory["copy"]), 16 * MIB)
                self.assertLessEqual(memory["unwritten"], 8 * MIB)
        do(ranks, "flush")
        at_rest = {"own": 16 * MIB, "copy": 8 * MIB, "unwritten": 0}
        eventually(lambda: all(memory_of(node) == at_rest for node in nodes))

    def test_saves_and_generations_leak_nothing(self):
        nodes, ranks = self.nodes_and_ranks(2, "2:2", "--max-restarts", 100)
        pids = [pid for rank in ranks for pid in (rank.pid, rank.launcher.supervisor(rank.pid))]
        self.open(ranks)
        for step in range(100):
            save(ranks, step)
            restore(rejoin(ranks, NONE), step, "memory")
            if step == 9:
                do(ranks, "flush")
                early = [holdings(pid) for pid in pids]
        do(ranks, "flush")
        for pid, (descriptors, threads) in zip(pids, early, strict=True):
            eventually(lambda p=pid, d=descriptors: holdings(p)[0] <= d + 8)
            eventually(lambda p=pid, t=threads: holdings(p)[1] <= t + 4)
        finish(ranks, *nodes)

    def test_a_node_with_no_room_for_a_copy_is_named_and_the_disk_is_written(self):
        first = self.add_node("--nnodes", 2)
        eventually(self.is_listening)
        second = self.add_node("--nnodes", 2, prefix=["prlimit", f"--fsize={MIB}"])
        ranks = self.open(join(self.all_started([first, second])))
        ranks[0].do("length", 2 * MIB)
        for step in 1, 2:
            save(ranks, step)
            fail(ranks, "flush", "LIMIT", f"copying rank 0's part of step {step}", "ulimit -f")
        restore(ranks, 2, "memory")
        self.assert_only_checkpoints(1, 2)

    def test_a_lost_nodes_part_goes_to_disk_from_its_copy(self):
        disk = self.faulty_disk()
        nodes, ranks = self.three_nodes()
        disk.stall()
        save(self.open(ranks), 1)
        disk.await_stalls(3)
        lose(nodes, ranks, 0, 2)
        rejoin(ranks, 1)
        disk.resume()
        do(ranks, "flush")
        self.assert_only_checkpoints(1)
        self.assertIn("6 ranks", self.pcoord("checkpoint", self.directory).stdout)

    def check_last_write_without(self, index):
        disk = self.faulty_disk()
        nodes = self.fixed_job()
        ranks = self.open(join(self.all_started(nodes, 2)), length=MIB)
        disk.stall()
        save(ranks, 1)
        disk.await_stalls(3)
        save(ranks, 2)
        self.await_complete(nodes, 2)
        save(ranks[1:], 3)
        nodes.pop(index).kill()
        for node in nodes:
            node.expect("writing the last checkpoint")
        disk.resume()
        for node in nodes:
            node.ends_with(1)
        self.assertEqual(self.steps_on_disk()[-1], 2)
        restore(self.saving_job(2)[1], 2, "disk")
        self.assert_only_checkpoints(*self.steps_on_disk())

    def fixed_job(self):
        return self.cluster(3, "--nnodes", 3, "-n", 2)

    def test_a_job_that_ends_with_a_node_still_writes_the_newest(self):
        self.check_last_write_without(1)

    def test_a_job_that_ends_with_its_coordinator_still_writes_the_newest(self):
        self.check_last_write_without(0)

    def test_ranks_that_exit_at_once_get_their_last_save_written(self):
        nodes = self.fixed_job()
        ranks = self.open(join(self.all_started(nodes, 2)), length=8 * MIB)
        save(ranks, 1)
        tell(ranks, "save", 2)
        finish(ranks, *nodes)
        self.assertEqual(self.steps_on_disk()[-1], 2)
        self.assert_only_checkpoints(*self.steps_on_disk())
        restore(self.saving_job(1)[1], 2, "disk")

    def test_a_node_that_was_left_out_writes_nothing(self):
        disk = self.faulty_disk()
        nodes, ranks = self.nodes_and_ranks(2, "1:2", "--node-timeout", "2s")
        save(self.open(ranks, length=MIB), 1, flush=True)
        disk.full.touch()
        save(ranks, 2)
        fail(ranks, "flush", "SYSTEM", "No space left")
        frozen = nodes[1].supervisor(ranks[1].pid)
        freeze(frozen)
        fail(rejoin(ranks[:1], 2), "flush", "SYSTEM", "No space left")
        disk.full.unlink()
        os.kill(frozen, signal.SIGCONT)
        self.started(nodes[1])
        self.assert_only_checkpoints(1)

    def test_a_directory_that_the_nodes_do_not_share_is_named(self):
        nodes = []
        for name in "ab":
            (self.folder / name).mkdir()
            nodes.append(self.add_node("--nnodes", 2, cwd=self.folder / name))
            eventually(self.is_listening)
        self.directory = "/proc/self/cwd/saved"
        ranks = self.open(join(self.all_started(nodes)))
        save(ranks, 1)
        fail(ranks, "flush", "SYSTEM", "does not see the files of rank 1", "all nodes share")


if __name__ == "__main__":
    unittest.main()
