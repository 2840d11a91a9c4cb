"""Each command under both launchers: the ranks' variables, what is shown and logged, and the exit code."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from commands import COMMANDS
from launching import ENVIRONMENT, PATIENCE, PCOORD

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
OURS = [PCOORD, "run"]
# Less than the default grace.
STOP_TIME = 25


def as_variables(words):
    """The same command with a PET_* variable in place of each flag."""
    variables = {}
    while words[0].startswith("--"):
        flag, _, value = words.pop(0).partition("=")
        variables["PET_" + flag[2:].upper().replace("-", "_")] = value or "1"
    return words, variables


def probes_lines(text):
    """Without the labels that we put on lines where torchrun has none."""
    lines = [re.sub(r"^\[\d+\] ", "", line) for line in text.splitlines()]
    return sorted(line for line in lines if re.match(r"(\[\w+\]:|<.*>)?probe \d", line))


def files_in(folder):
    """Logs by their place in the run's folder, and what error files say."""
    found = {}
    for path in folder.rglob("attempt_*/**/*.log"):
        found[re.search("attempt_.*", str(path))[0]] = probes_lines(path.read_text())
    for path in folder.rglob("*.json"):
        error = json.loads(path.read_text())["message"]
        said = error["message"], error["extraInfo"]["py_callstack"]
        found[path.name] = [re.findall("ValueError: .*", text) for text in said]
        found[path.name].append(error.get("errorCode"))
    return found


class SameResults(unittest.TestCase):
    maxDiff = None

    def launch(self, launcher, command, spell=lambda words: (words, {})):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copy(Path(__file__).with_name("probe.py"), folder)
        os.mkfifo(folder / "ready")
        path = f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"
        nodes = []
        for line in command.nodes:
            words, variables = spell(line.split())
            node = subprocess.Popen(
                [*launcher, *words],
                env={**ENVIRONMENT, "PATH": path, "TMPDIR": folder, **command.env, **variables},
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGQUIT, signal.SIG_DFL),
            )
            self.addCleanup(node.kill)
            nodes.append(node)
        if command.signal:
            subprocess.run(["cat", "ready"], cwd=folder, timeout=PATIENCE, capture_output=True)
            nodes[0].send_signal(command.signal)
        streams = [
            node.communicate(timeout=STOP_TIME if command.signal else PATIENCE) for node in nodes
        ]
        code = command.exit_code if launcher is OURS else min(command.exit_code, 1)
        self.assertEqual([node.returncode for node in nodes], [code] * len(nodes), streams)
        return [[probes_lines(text) for text in pair] for pair in streams], files_in(folder)

    def compare(self, command):
        shown, files = self.launch(TORCHRUN, command)
        self.assertTrue(all(stdout or stderr for stdout, stderr in shown), shown)
        if "--log-dir=/dev/null" in command.nodes[0]:
            # We always give a script an error file.
            shown[0][0] = [line.replace('file": false', 'file": true') for line in shown[0][0]]
        self.assertEqual(self.launch(OURS, command), (shown, files))
        self.assertEqual(self.launch(OURS, command, as_variables), (shown, files))


for name, command in COMMANDS.items():
    setattr(SameResults, f"test_{name}", lambda self, command=command: self.compare(command))
