"""Runs a command as the ranks of two hosts whose names stand for loopback addresses."""

import sys
import unittest

from hosts import HostsTest


class TwoHosts(HostsTest):
    def test_the_ranks_connect_and_succeed(self):
        flags = ["--nnodes", 2, "--master-addr", "10.78.0.1", "-n", 1]
        nodes = [
            self.launch(*flags, "--node-rank", rank, "--", *sys.argv[1:], prefix=host.enter)
            for rank, host in enumerate(self.make_hosts())
        ]
        for node in nodes:
            node.ends_with(0)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
