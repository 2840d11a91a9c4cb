"""Starts the stepper under `pcoord run`, and looks at it from outside."""

import json
import re
import time
import urllib.request

from launching import BUILD, PATIENCE, NodesTest

STEPPER = str(BUILD / "bin/stepper")
MARKER = str(BUILD / "bin/marker")


def until(look, is_wanted=bool):
    """For what a job shows only when it is asked."""
    deadline = time.monotonic() + PATIENCE
    while not is_wanted(seen := look()):
        assert time.monotonic() < deadline, f"it is still {seen}"
        time.sleep(0.05)
    return seen


def functions(group):
    return [frame["function"] for frame in group["frames"]]


def metrics_url(launcher):
    return launcher.expect(r"metrics are at (\S+)")[0]


def scrape(launcher):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(metrics_url(launcher), timeout=PATIENCE) as response:
        return response.read().decode()


def samples(launcher):
    """By name with its labels, less the prefix."""
    lines = re.findall(r"^pcoord_(.*) (\S+)$", scrape(launcher), re.MULTILINE)
    return {name: float(value) for name, value in lines}


class ObservingTest(NodesTest):
    def stepper(self, *arguments):
        return ["--", STEPPER, *arguments]

    def unseen(self):
        """The argument for a collective that pcoord cannot see."""
        self.launches += 1
        path = self.folder / f"arrived-{self.launches}"
        path.write_bytes(bytes(8))
        return f"meet={path}"

    def show(self, command, launcher, *flags):
        result = self.pcoord(command, launcher.pid, *flags)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout

    def view(self, command, launcher):
        document = json.loads(self.show(command, launcher, "--json"))
        self.assertEqual(document["version"], 1)
        (job,) = document["jobs"]
        return job
