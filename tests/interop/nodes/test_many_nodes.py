"""512 real launchers, on a loopback of their own."""

import resource

from hosts import run
from launching import NodesTest, actor

NODES = 512


class ManyNodes(NodesTest):
    def job(self, script):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return self.nodes("--no-pty", *actor(script), of=NODES, report=False)

    def check_success_and_failure(self):
        for node in self.job("join steps:3 leave"):
            node.ends_with(0)
        failing = self.job("join barrier:a 300=complain:diverged 300=exit:7 barrier:b")
        causes = {node.ends_with(7).text.rpartition("pcoord: rank ")[2] for node in failing}
        self.assertEqual(len(causes), 1)
        self.assertRegex(causes.pop(), r"(?s)^300 \(host .* exited with code 7.*diverged")

    def test_all_end_alike(self):
        self.check_success_and_failure()

    def test_all_end_alike_behind_one_link_of_20_mbit(self):
        run(*"ip link set lo mtu 1500".split())
        run(*"tc qdisc add dev lo root tbf rate 20mbit burst 16k latency 50ms".split())
        self.addCleanup(run, *"tc qdisc del dev lo root".split())
        self.check_success_and_failure()
