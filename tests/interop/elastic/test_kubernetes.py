"""The command of deploy/elastic.yaml, on hosts that have the names and variables of its pods."""

import json
import os
import re
import signal
from pathlib import Path

from hosts import Host, HostsTest
from puppets import eventually
from record import Record, build_trainer

MANIFEST = (Path(__file__).resolve().parents[3] / "deploy/elastic.yaml").read_text()
COMMAND = json.loads(re.search(r"command: (\[.*\])", MANIFEST)[1])
ARGS = re.findall(r"- (\S+)", re.search(r"args:\n((?: +- .*\n)+)", MANIFEST)[1])


class Pods(HostsTest):
    def start(self, index, address):
        """A new pod has a new address, and its name follows it."""
        self.addresses[index] = address
        names = (f"{it} train-{n}.train\n" for n, it in self.addresses.items())
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
        host = Host(f"train-{index}", address, self.folder / "hosts", self.folder)
        self.addCleanup(host.remove)
        env = {"JOB_COMPLETION_INDEX": str(index), "HOSTNAME": f"train-{index}"}
        env |= {"PCOORD_TOKEN": "from a secret", "CUDA_VISIBLE_DEVICES": "0"}
        launcher = self.launch(*COMMAND[2:], *ARGS, "record", env=env, prefix=host.enter)
        launcher.host = host
        return launcher

    def signal(self, pod, number):
        """To the child of nsenter, which passes none on."""
        os.kill(int(Path(f"/proc/{pod.pid}/task/{pod.pid}/children").read_text()), number)

    def test_the_job_outlives_an_evicted_pod_and_a_killed_one(self):
        build_trainer(self.folder).rename(self.folder / "train")
        record, self.addresses = Record(self.folder / "record"), {}
        pods = [self.start(index, f"10.78.0.{index + 1}") for index in range(5)]
        pods[4].expect("all 5 nodes have joined")
        for turn, (index, number, code) in enumerate(
            [(0, signal.SIGTERM, 75), (1, signal.SIGKILL, -9)]
        ):
            self.await_training(record)
            self.signal(pods[index], number)
            pods[index].ends_with(code)
            pods[index].host.remove()
            pods[index] = self.start(index, f"10.78.0.{turn + 10}")
            pods[index].expect(r"generation \d+ has 5 ranks")
        members = self.await_training(record)
        self.signal(pods[4], signal.SIGUSR1)
        for pod in pods:
            self.assertEqual(pod.ends_with(75).report["restarts"], 0)
        record.read_on()
        self.assertEqual({rank.ending for rank in members}, {"finished"})

    def await_training(self, record):
        def members():
            record.read_on()
            return len(ranks := record.training(after_step=0)) == 5 and ranks

        return eventually(members)
