"""An ML-Agents step beside mlagents_envs, with the same grpcio client playing Unity."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import harness

HERE = Path(__file__).parent
PEER = "mlagents_envs"
PORT = "5004"
PACKAGES = {"PYTHONPATH": str(harness.TOOLS / "mlagents")}


def play(trainer: Sequence[str | Path], agents: int, mode: str) -> harness.Figures:
    with subprocess.Popen([*trainer, PORT], env={**os.environ, **PACKAGES}) as process:
        try:
            figures = harness.figures(
                sys.executable, HERE / "player.py", PORT, agents, mode, env=PACKAGES
            )
            if process.wait(timeout=60) != 0:
                raise RuntimeError("the trainer failed")
            return figures
        finally:
            process.kill()


def main() -> None:
    harness.need("mlagents")
    harness.isolate()
    trainers: dict[str, list[str | Path]] = {
        harness.OURS: [harness.build(HERE / "trainer.c", harness.LINK_PCOORD)],
        PEER: [sys.executable, HERE / "trainer.py"],
        harness.FLOOR: [harness.build(HERE / "floor.c")],
    }
    for agents, label in ((1, "1 agent"), (12, "12 agents")):
        runs = {
            name: functools.partial(
                play, trainer, agents, "echo" if name == harness.FLOOR else "act"
            )
            for name, trainer in trainers.items()
        }
        medians = harness.interleave(runs)["step"]
        harness.report(f"ML-Agents step, {label}", "us", medians, {PEER: 3})


if __name__ == "__main__":
    main()
