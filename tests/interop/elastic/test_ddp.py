"""A script for elastic torchrun, on hosts that come and go. It runs in PyTorch's Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import resuming_ddp
import torch
from hosts import HostsTest
from launching import ENVIRONMENT as CLEAN_ENVIRONMENT
from launching import PATIENCE

FLAGS = "--rdzv-backend=c10d", "--rdzv-endpoint=10.78.0.1:29400", "--rdzv-id=job"
FLAGS += "--rdzv-conf=last_call_timeout=1", "--max-restarts=1"
ENVIRONMENT = {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "eth0"}


class ElasticDdp(HostsTest):
    def start(self, host, *flags, **variables):
        env = ENVIRONMENT | variables
        flags += ("--node-timeout=5s",)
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

        self.check_weights()

    def test_it_trains_on_after_node_zero_is_killed(self):
        hosts = self.make_hosts(("alpha", "beta", "gamma"), known_to=[""] * 3)
        first, *others = (self.start(it, "--nnodes=2:3", "--last-call=1m") for it in hosts)
        first.expect("3 ranks went on from step 0")
        hosts[0].kill()
        [coordinator] = others[0].expect(r"node (\d) .* has taken over as the coordinator$")[:1]
        others[int(coordinator) - 1].expect(r"2 ranks went on from step [1-9]\d*, restart 1")
        (self.folder / "enough").touch()
        for node in others:
            self.assertEqual(node.ends_with(0).report["retried"][0]["host"], "alpha")
        self.check_weights()

    def test_torchrun_does_not(self):
        """The manual says so."""
        names = "alpha", "beta", "gamma"
        known = "\n".join(f"10.78.0.{index} {name}.test" for index, name in enumerate(names, 1))
        hosts, agents = self.make_hosts(names, known_to=[known] * 3), []
        for index, host in enumerate(hosts, 1):
            flags = "--nnodes=2:3", f"--local-addr=10.78.0.{index}"
            flags += (f"--rdzv-conf=is_host={index == 1}",)
            command = [*host.enter, Path(sys.executable).with_name("torchrun"), *FLAGS, *flags]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            env = CLEAN_ENVIRONMENT | ENVIRONMENT
            agents.append(subprocess.Popen([*command, resuming_ddp.__file__], env=env, **streams))
        self.assertTrue(any("3 ranks went on" in line for line in agents[0].stdout))
        hosts[0].kill()
        outputs = [agent.communicate(timeout=3 * PATIENCE)[0] for agent in agents]
        for agent, output in zip(agents[1:], outputs[1:], strict=True):
            self.assertEqual(agent.returncode, 1, output)
            self.assertIn("RendezvousConnectionError", output)
            self.assertNotIn("2 ranks went on", output)

    def check_weights(self):
        saved = torch.load(self.folder / resuming_ddp.CHECKPOINT)
        model, optimizer = resuming_ddp.make_model()
        for step in range(saved["step"]):
            resuming_ddp.train_step(model, optimizer, step)
        torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=1e-12)
