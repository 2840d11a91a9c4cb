"""The demo trainer on two `pcoord run` nodes, each with its own network, name and processes."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from hosts import HostsTest, run
from launching import PCOORD

ROOT = Path(__file__).resolve().parents[3]
ENDLESS = ["./train", "--epochs", "1000000"]


class Namespaces(HostsTest):
    def start(self, *args, master="10.78.0.1", known_to=("", "")):
        self.hosts = self.make_hosts(known_to=known_to)
        flags = ["--nnodes", 2, "--master-addr", master, "-n", 2, "--node-timeout", "5s"]
        return [
            self.launch(*flags, "--node-rank", rank, *args, prefix=host.enter)
            for rank, host in enumerate(self.hosts)
        ]

    def check_trained(self, nodes, ranks):
        for node in nodes:
            node.ends_with(0)
        self.assertIn(f"on all {ranks} ranks", nodes[0].text)
        self.assertGreater(float(*nodes[0].find(r"test accuracy (\S+)")), 0.9)

    def kill_rank_three(self):
        status = json.loads(run(*self.hosts[1].enter, PCOORD, "status", "--json"))
        run(*self.hosts[1].enter, "sh", "-c", f"kill -9 {status['jobs'][0]['ranks'][3]['pid']}")

    def test_hosts_have_the_same_pids_and_so_share_no_memory(self):
        claim = "set -C; : >/dev/shm/$$; echo $$"
        first, second = (run(*host.enter, "sh", "-c", claim) for host in self.make_hosts())
        self.assertEqual(first, second)
        self.assertFalse(Path("/dev/shm", first.strip()).exists())

    def test_the_documented_commands_work_as_written(self):
        page = (ROOT / "docs/nodes.md").read_text()
        commands = dict(re.findall(r"^(\w+)\$ pcoord run (.*)", page, re.MULTILINE))
        hosts = self.make_hosts(list(commands), known_to=("", "10.78.0.1 alpha"))
        nodes = [
            self.launch(*shlex.split(command), prefix=host.enter)
            for host, command in zip(hosts, commands.values(), strict=True)
        ]
        self.check_trained(nodes, 4)
        roll_call = re.search(r"^pcoord: all 2 nodes.*\n.*\n.*", page, re.MULTILINE)[0]
        for node in nodes:
            self.assertIn(roll_call, node.text)

    def test_node_zero_need_not_know_the_name_that_it_is_called_by(self):
        nodes = self.start("./train", master="head", known_to=("", "10.78.0.1 head"))
        self.check_trained(nodes, 4)

    def test_the_kubernetes_manifests_command_finds_its_peers(self):
        manifest = (ROOT / "deploy/train.yaml").read_text()
        lists = re.findall(r"^ *(?:command|args): (\[.*\])", manifest, re.MULTILINE)
        _, _, *args = [word for words in lists for word in json.loads(words)]
        hosts = self.make_hosts(("train-0", "train-1"), known_to=["10.78.0.1 train-0.train"] * 2)
        nodes = []
        for index, host in enumerate(hosts):
            env = {"JOB_COMPLETION_INDEX": str(index), "HOSTNAME": f"train-{index}"}
            env |= {"PCOORD_TOKEN": "from a secret", "CUDA_VISIBLE_DEVICES": "0,1"}
            nodes.append(self.launch(*args, env=env, prefix=host.enter))
        self.check_trained(nodes, 4)

    def test_a_killed_rank_is_named_on_both_nodes(self):
        nodes = self.start(*ENDLESS)
        nodes[0].expect("epoch 1/")
        self.kill_rank_three()
        for node in nodes:
            self.assertRegex(node.ends_with(137).text, r"rank 3 \(host beta, .* killed by SIGKILL")
        self.assertEqual(nodes[0].report, nodes[1].report)

    def test_both_nodes_restart_after_a_killed_rank(self):
        nodes = self.start("--max-restarts", 1, *ENDLESS, "--checkpoint", "state")
        nodes[0].expect("epoch 2/")
        self.kill_rank_three()
        nodes[0].expect("resuming at step")
        nodes[1].expect(r"restarting all ranks \(restart 1 of 1\)")

    def check_lost(self, survivor, node, host):
        self.assertIn(f"pcoord: node {node} (host {host}) was lost", survivor.ends_with(1).text)
        self.assertEqual((survivor.cause["kind"], survivor.cause["node"]), ("node_lost", node))

    def test_a_killed_node_is_named(self):
        nodes = self.start(*ENDLESS)
        nodes[0].expect("epoch 1/")
        self.hosts[1].kill()
        self.check_lost(nodes[0], 1, "beta")

    def test_a_killed_node_zero_is_named(self):
        nodes = self.start(*ENDLESS)
        nodes[0].expect("epoch 1/")
        self.hosts[0].kill()
        self.check_lost(nodes[1], 0, "alpha")

    def test_an_outage_as_the_job_ends_only_delays_the_report(self):
        hosts = self.make_hosts()
        flags = ["--nnodes", 2, "--master-addr", "10.78.0.1", "--node-timeout", "60s"]
        first, second = (
            self.launch(
                *flags, "--node-rank", rank, program, prefix=host.enter, stdin=subprocess.PIPE
            )
            for rank, (host, program) in enumerate(zip(hosts, ["cat", "true"], strict=True))
        )
        self.addCleanup(second.process.stdin.close)
        second.expect("all 2 nodes have joined")
        status = [*hosts[0].enter, PCOORD, "status"]
        while not re.search(r"^1 .* finished", run(*status), re.MULTILINE):
            pass
        hosts[1].unplug()
        first.process.stdin.close()
        first.expect("waiting for node 1 to take the report")
        hosts[1].plug_in()
        self.assertEqual(first.ends_with(0).report, second.ends_with(0).report)

    def test_after_a_partition_each_side_names_the_other(self):
        nodes = self.start("--grace", "2s", *ENDLESS)
        nodes[0].expect("epoch 1/")
        self.hosts[1].unplug()
        self.check_lost(nodes[0], 1, "beta")
        self.check_lost(nodes[1], 0, "alpha")
