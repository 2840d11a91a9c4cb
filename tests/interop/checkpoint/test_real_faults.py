"""What tests/checkpoint can only imitate."""

import re
import unittest
from pathlib import Path

import numpy as np
from hosts import HostsTest, run
from puppets import NONE, REJOINING, do, finish, join, rejoin
from saving import MIB, SavingTest, fail, restore, save, times_out

ROOT = Path(__file__).resolve().parents[3]
# Root, but with no right to pass over a file's mode.
BOUND_BY_MODES = "setpriv", "--bounding-set", "-dac_override,-dac_read_search"


class Disks(SavingTest):
    def test_a_full_disk_harms_no_earlier_checkpoint(self):
        self.directory.mkdir()
        run("mount", "-t", "tmpfs", "-o", "size=11m", "small", self.directory)
        self.addCleanup(run, "umount", "--lazy", self.directory)
        launcher, ranks = self.saving_job(2, length=MIB)
        for step in 1, 2:
            save(ranks, step, flush=True)
        do(ranks, "length", 4 * MIB)
        save(ranks, 3)
        fail(ranks, "flush", "SYSTEM", "No space left on device")
        self.assert_only_checkpoints(1, 2)
        self.assertEqual(self.pcoord("checkpoint", self.directory).returncode, 0)
        run("mount", "-o", "remount,size=20m", self.directory)
        do(ranks, "flush")
        finish(ranks, launcher)
        restore(self.saving_job(3)[1], 3, "disk")

    def test_modes_that_forbid_writing_or_reading_are_named(self):
        launcher, ranks = self.saving_job(2)
        for step in 1, 2:
            save(ranks, step, flush=True)
        finish(ranks, launcher)
        [rank] = join(self.started(self.start("-n", 1, prefix=BOUND_BY_MODES)))
        (self.directory / "state").chmod(0o555)
        rank.tell("open", self.directory).answer("SYSTEM", "cannot be written: Permission denied")
        rank.do("read-only")
        restore(self.open([rank]), 2, "disk")
        next(self.checkpoints()[1].glob("rank-*")).chmod(0)
        rank.tell("restore").answer("SYSTEM", "step-2/rank-", "Permission denied")

    def test_the_manuals_function_reads_version_1_with_numpy(self):
        manual, names = (ROOT / "docs/checkpoint.md").read_text(), {}
        exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], names)
        step, data = names["read_newest"](ROOT / "tests/checkpoint/version_1", dtype=np.uint8)
        first_word = 120 * 1000003 * 0x9E3779B97F4A7C15 % 2**64
        self.assertEqual((step, data.size, data[:8].view("<u8")[0]), (120, 1033, first_word))


class Hosts(SavingTest, HostsTest):
    def on_hosts(self, *flags):
        self.hosts = self.make_hosts(("alpha", "beta", "gamma"), known_to=[""] * 3)
        flags = "--nnodes", "2:3", "--rdzv-endpoint", "10.78.0.1", *REJOINING, *flags
        nodes = [self.start(*flags, prefix=host.enter) for host in self.hosts]
        # Killing nsenter would leave its launcher.
        self.addCleanup(lambda: [host.kill() for host in self.hosts])
        return self.open(join(self.all_started(nodes)), length=8 * MIB)

    def test_a_firewall_is_named_and_saves_go_on_once_it_opens(self):
        ranks = self.on_hosts()
        for host in self.hosts:
            host.filter("ct state established accept", "tcp dport 29500 accept", "drop")
        save(ranks, 1)
        ranks[0].launcher.expect("copying rank 0's part of step 1 to the node at .* port open")
        times_out(ranks[0], "save 2 0", "being copied to a second node", "port open")
        self.assertEqual(do(ranks, "yes", 1), ["1"] * 3)
        for host in self.hosts:
            host.filter("accept")
        save(ranks, 2, flush=True)
        restore(ranks, 2, "memory")

    def test_memory_outlives_a_coordinator_that_is_cut_off(self):
        ranks = self.on_hosts("--node-timeout", "3s")
        save(ranks, 1, flush=True)
        self.hosts[0].unplug()
        save(ranks, 2)
        fail(ranks[1:], "flush", "PEER_LOST")
        restore(rejoin(ranks[1:], NONE), 1, "memory")
        save(ranks[1:], 3, flush=True)
        self.assertEqual(self.steps_on_disk(), [1, 3])


if __name__ == "__main__":
    unittest.main()
