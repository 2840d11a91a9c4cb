"""A job of the GPT example on four hosts, and what its ranks write of each step."""

import json
import time
from collections import namedtuple
from pathlib import Path

from cluster import Node, wait
from hosts import run
from launching import PCOORD

NODES, RANKS_ON_A_NODE = 4, 2
EVERYONE = NODES * RANKS_ON_A_NODE
BUILT = Path("build/gpt").resolve()
FLAGS = f"""--nnodes 2:{NODES} -n {RANKS_ON_A_NODE} --restart rejoin --max-restarts 100
    --rdzv-endpoint 10.78.0.1,10.78.0.2,10.78.0.3 --min-ranks 1 --backoff 0 --timestamps""".split()

Line = namedtuple("Line", "step rank world_size loss checksum began ended")


class Job:
    def __init__(self, folder, steps, timeout):
        folder.mkdir()
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "run").mkdir()
        self.folder, self.timeout, self.lines, self.unended = folder, timeout, [], ""
        self.log = (folder / "run/steps.log").open("a+")
        self.nodes = [Node(number, folder, self.arguments(steps)) for number in range(NODES)]

    def arguments(self, steps):
        timeouts = ["--node-timeout", self.timeout, "--heartbeat-timeout", self.timeout]
        return [*FLAGS, *timeouts, BUILT / "gpt", BUILT / "text", str(steps), "run"]

    def read_on(self):
        *lines, self.unended = (self.unended + self.log.read()).split("\n")
        self.lines += [Line(*map(json.loads, line.split())) for line in lines]
        return self.lines

    def train(self, steps, world_size=EVERYONE):
        """Waits until so many steps have begun and ended on so many ranks."""
        since, first = time.time(), len(self.read_on())

        def count():
            lines = self.read_on()[first:]
            return len(
                {it.step for it in lines if it.began > since and it.world_size == world_size}
            )

        for made in range(steps):
            wait(f"{world_size} ranks made a step", lambda made=made: count() > made)

    def roles(self):
        """The coordinator, the other two voters, and the node that is no voter."""
        [status] = json.loads(run(*self.nodes[0].host.enter, PCOORD, "status", "--json"))["jobs"]
        by_name = {node.name: node for node in self.nodes}
        numbers = {by_name[rank["host"]]: rank["node"] for rank in status["ranks"]}

        def standing(node):
            return numbers[node] != status["coordinator"], numbers[node] not in status["voters"]

        return sorted(self.nodes, key=standing)

    def finish(self):
        """Waits for as long as there are new steps."""
        for node in self.nodes:
            while node.launcher.poll() is None:
                count = len(self.read_on())

                def has_moved(node=node, count=count):
                    return len(self.read_on()) > count or node.launcher.poll() is not None

                wait("a step or the end", has_moved)
            assert node.launcher.returncode == 0, f"the launcher of {node.name} failed"
            assert not node.processes(), f"processes are left on {node.name}"
        self.read_on()

    def weights(self):
        """The bytes of the last checkpoint."""
        last = max((self.folder / "run/state").glob("*-step-*"))
        parts = json.loads((last / "manifest.json").read_text())["parts"]
        return b"".join((last / part["file"]).read_bytes() for part in parts)

    def remove(self):
        self.log.close()
        for node in self.nodes:
            node.host.remove()
