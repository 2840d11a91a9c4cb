"""A checkpoint of 256 MiB on each of two ranks, beside memcpy, a plain write and PyTorch."""

import tempfile
from functools import partial
from pathlib import Path

from harness import (
    LINK_PCOORD,
    OURS,
    OUTPUT,
    PCOORD,
    TOOLS,
    Figures,
    build,
    figures,
    interleave,
    need,
    report,
)

HERE = Path(__file__).resolve().parent
RUN = [PCOORD, "run", "-n", 2, "--no-labels", "--max-restarts", 1, "--backoff", 0, "--"]


def measure(*commands: list[object]) -> Figures:
    """They share one new directory, and the last one's figures count."""
    with tempfile.TemporaryDirectory(dir=OUTPUT) as directory:
        return [figures(*RUN, *command, directory) for command in commands][-1]


if __name__ == "__main__":
    need("torch")
    program = build(HERE / "pcoord.cpp", LINK_PCOORD)
    copy = partial(measure, [program, "memcpy"])
    saves = interleave(
        {
            OURS: partial(measure, [program, "save"]),
            "pcoord, disk behind": partial(measure, [program, "save-often"]),
            "memcpy": copy,
            "write and fsync": partial(measure, [program, "write"]),
            "PyTorch": partial(measure, [TOOLS / "torch/bin/python", HERE / "pytorch.py"]),
        }
    )
    targets = {"memcpy": 1 / 1.2, "write and fsync": 1, "PyTorch": 1}
    report("Checkpoint of 256 MiB a rank: the trainer's stall", "ms", saves["time"], targets)
    report("The same: the first save", "ms", saves["first"], headline=False)
    report("The same: the worst of nine later saves", "ms", saves["worst"], headline=False)
    restores = {
        OURS: partial(measure, [program, "restore"]),
        "pcoord, from disk": partial(measure, [program, "restore"], [program, "restore-from-disk"]),
        "memcpy": copy,
    }
    report("Restore after a restart", "ms", interleave(restores)["time"], {"memcpy": 1 / 2.5})
