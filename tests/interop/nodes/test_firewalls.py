"""Three hosts whose firewalls let in only what the manual names, and that cut links."""

import re
import time
from pathlib import Path

from hosts import HostsTest, run
from launching import actor

ROOT = Path(__file__).resolve().parents[3]
REPLIES = "ct state established accept"
MEETING_PORT = "tcp dport 29500 accept"


class Firewalls(HostsTest):
    def setUp(self):
        super().setUp()
        self.hosts = self.make_hosts(("alpha", "beta", "gamma"), known_to=[""] * 3)
        self.close_other_ports()

    def close_other_ports(self, *more):
        self.hosts[0].filter(REPLIES, MEETING_PORT, *more, "drop")
        for host in self.hosts[1:]:
            host.filter(REPLIES, *more, "drop")

    def start(self, *args, **options):
        flags = ["--nnodes", 3, "--master-addr", "10.78.0.1", "-n", 2]
        return [
            self.launch(*flags, "--node-rank", rank, *args, prefix=host.enter, **options)
            for rank, host in enumerate(self.hosts)
        ]

    def test_a_job_trains_through_the_meeting_port_alone(self):
        nodes = self.start("./train")
        for node in nodes:
            node.ends_with(0)
        self.assertIn("on all 6 ranks", nodes[0].text)

    def test_an_unmodified_ddp_script_needs_only_gloos_ports_besides(self):
        page = (ROOT / "docs/nodes.md").read_text()
        command, first, last = re.search(r'`(sysctl .*="(\d+) (\d+)")`', page).groups()
        for host in self.hosts:
            run(*host.enter, "sh", "-c", command)
        self.close_other_ports(f"tcp dport {first}-{last} accept")
        env = {"PYTHON_EXEC": str(ROOT / ".tools/torch/bin/python"), "GLOO_SOCKET_IFNAME": "eth0"}
        for node in self.start(ROOT / "tests/interop/ddp/ddp.py", env=env):
            node.ends_with(0)

    def check_outage_costs_nothing(self, rule):
        done = self.folder / "done"
        timeouts = ["--node-timeout", "8s", "--progress-timeout", "5s", "--heartbeat-timeout", "5s"]
        nodes = self.start(*timeouts, *actor(f"join count-until:{done}"))
        nodes[0].expect("round")
        began = time.monotonic()
        for host in self.hosts:
            host.filter(rule)
        # The outage itself. TCP's next try would come after 13 s.
        time.sleep(7)
        self.close_other_ports()
        outage = time.monotonic() - began
        done.touch()
        for number, node in enumerate(nodes):
            with self.subTest(node=number, outage=outage):
                node.ends_with(0)

    def test_dropped_packets_cost_nothing(self):
        self.check_outage_costs_nothing("drop")

    def test_resets_and_refusals_cost_nothing(self):
        self.check_outage_costs_nothing("meta l4proto tcp reject with tcp reset")
