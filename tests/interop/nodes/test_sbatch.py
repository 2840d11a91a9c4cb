"""The shipped sbatch script, and `srun pcoord run` with no flags, on two real Slurm nodes."""

import json
import os
import re
import subprocess
from pathlib import Path

from launching import BUILD, LaunchTest

SCRIPT = Path(__file__).resolve().parents[3] / "deploy/train.sbatch"


class Slurm(LaunchTest):
    def slurm(self, *command):
        env = {**os.environ, "PATH": f"{BUILD}/bin:{os.environ['PATH']}", "RANKS_PER_NODE": "2"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, env=env, cwd=self.folder, check=False, **streams)

    def test_the_sbatch_script_trains_on_two_nodes(self):
        done = self.slurm("sbatch", "--wait", "--nodes=2", "--output=log", SCRIPT, "train")
        log = (self.folder / "log").read_text()
        self.assertEqual(done.returncode, 0, log)
        self.assertIn("node 1 (host node02): ranks 2-3", log)
        self.assertRegex(log, r"on all 4 ranks\n.*test accuracy 0\.9")
        (report,) = self.folder.glob("report-*.json")
        self.assertEqual(json.loads(report.read_text())["result"], "succeeded")

    def test_a_launcher_for_each_task_is_refused(self):
        done = self.slurm("srun", "--nodes=2", "--ntasks=4", "pcoord", "run", "true")
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("--ntasks-per-node=1", done.stdout)

    def masters(self, settings, *flags):
        """What each host's rank is told, by host."""
        show = ["sh", "-c", "echo $(hostname) is $GROUP_RANK at $MASTER_ADDR:$MASTER_PORT"]
        done = self.slurm("env", *settings.split(), "srun", "-N2", "pcoord", "run", *flags, *show)
        self.assertEqual(done.returncode, 0, done.stdout)
        return [told for _, told in sorted(re.findall(r"(node\d+) is (.*)", done.stdout))]

    def test_master_addr_and_master_port_are_used_whichever_node_they_name(self):
        for host, numbers in ("1", "01"), ("2", "10"):
            told = self.masters(f"MASTER_ADDR=node0{host} MASTER_PORT=1234")
            self.assertEqual(told, [f"{number} at 10.77.0.{host}:1234" for number in numbers])

    def test_a_loopback_master_addr_is_not_meant_for_several_nodes(self):
        self.assertRegex(self.masters("MASTER_ADDR=localhost")[1], "1 at 10.77.0.1:")

    def test_c10d_does_not_mind_a_node_rank_that_the_batch_script_expanded(self):
        told = self.masters("", "--rdzv_backend=c10d", "--rdzv_endpoint=node01", "--node_rank=0")
        self.assertEqual(told, [f"{number} at 10.77.0.1:29400" for number in range(2)])
