"""One rank's large value on a link of 20 Mbit/s."""

from hosts import run
from launching import NodesTest, actor


class SlowLink(NodesTest):
    def test_it_holds_up_neither_a_neighbours_timeout_nor_the_end_of_the_job(self):
        run(*"ip link set lo mtu 1500".split())
        run(*"tc qdisc add dev lo root tbf rate 20mbit burst 16k latency 2s".split())
        self.addCleanup(run, *"tc qdisc del dev lo root".split())
        script = actor("join barrier:up 2=upload:200 3=sleep:700 3=meet-within:1000 hang")
        for node in self.nodes("-n", 2, *script):
            self.assertIn("waiting for ranks 0-2 of 4", node.ends_with(1).cause["message"])
            self.assertNotIn("to take the report", node.text)
