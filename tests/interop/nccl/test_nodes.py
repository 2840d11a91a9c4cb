"""A second node comes into a running job, and is then drained. Nobody is lost."""

import os
import signal
import unittest

from launching import LaunchTest

AFRESH = "ncclGetUniqueId, ncclCommInitRank"


class Nodes(LaunchTest):
    def come_and_go(self, version, growth, drain, own_node):
        command = ["-n", 2, "--nnodes", "1:2", "--restart", "rejoin", "--last-call", "0s"]
        command += ["--rdzv-endpoint", f"127.0.0.1:{self.reserve_port()}"]
        command += ["--", os.environ["NCCL_REJOIN"], "nodes_come_and_go", version]
        first = self.launch(*command)
        first.expect("job of 2: ", 2)

        second = self.launch(*command)
        self.assertEqual(first.expect("job of 4: (.*)", 2), [f"{growth}; node: {own_node}"] * 2)
        self.assertEqual(second.expect("job of 4: (.*)", 2), [f"{growth}; node: {AFRESH}"] * 2)

        second.signal(signal.SIGTERM)
        second.ends_with(0)
        self.assertEqual(first.expect("job of 2: (.*)", 4)[2:], [f"{drain}; node: {own_node}"] * 2)

    def test_newest(self):
        growth = "ncclCommGetUniqueId, ncclCommGrow"
        self.come_and_go("newest", growth, "ncclCommShrink", "unchanged")

    def test_with_shrink_alone(self):
        self.come_and_go("22703", AFRESH, "ncclCommShrink", "unchanged")

    def test_without_shrink(self):
        self.come_and_go("22605", AFRESH, AFRESH, AFRESH)


if __name__ == "__main__":
    unittest.main()
