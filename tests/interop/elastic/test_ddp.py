"""A script for elastic torchrun, on hosts that come and go. It runs in PyTorch's Python."""

import os
import signal
import sys
from pathlib import Path

import resuming_ddp
import torch
from hosts import HostsTest

FLAGS = "--rdzv-backend=c10d", "--rdzv-endpoint=10.78.0.1:29400", "--rdzv-id=job"
FLAGS += "--rdzv-conf=last_call_timeout=1", "--max-restarts=1", "--node-timeout=5s"
ENVIRONMENT = {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "eth0"}


class ElasticDdp(HostsTest):
    def start(self, host, *flags, **variables):
        env = ENVIRONMENT | variables
        return self.launch(*FLAGS, *flags, resuming_ddp.__file__, prefix=host.enter, env=env)

    def test_it_trains_on_through_growth_a_drain_and_a_lost_node(self):
        hosts = self.make_hosts(("alpha", "beta", "gamma"), known_to=[""] * 3)
        first = self.start(hosts[0], "--nnodes=1:3")
        first.expect("1 ranks went on from step 0")

        drained = self.start(hosts[1], "--nnodes=1:3")
        lost = self.start(hosts[2], PET_NNODES="1:3")
        first.expect("3 ranks went on")

        # The child of nsenter, which passes no signal on.
        launcher = Path(f"/proc/{drained.pid}/task/{drained.pid}/children").read_text()
        os.kill(int(launcher), signal.SIGTERM)
        drained.ends_with(0)
        first.expect(r"is drained\n(.*\n)*.*2 ranks went on")

        hosts[2].unplug()
        hosts[2].kill()
        lost.ends_with(-signal.SIGKILL)
        first.expect("1 ranks went on", 2)
        (self.folder / "enough").touch()
        first.ends_with(0)

        starts = [int(step) for step in first.find(r"went on from step (\d+)")]
        self.assertEqual(starts, sorted(set(starts)), first.text)
        self.assertEqual(first.report["restarts"], 1, first.text)
        sizes = [generation["world_size"] for generation in first.report["generations"]]
        self.assertEqual(sizes[-3:], [3, 2, 1], first.text)

        saved = torch.load(self.folder / resuming_ddp.CHECKPOINT)
        model, optimizer = resuming_ddp.make_model()
        for step in range(saved["step"]):
            resuming_ddp.train_step(model, optimizer, step)
        torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=1e-12)
