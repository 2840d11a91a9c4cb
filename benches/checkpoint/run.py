"""A checkpoint of 256 MiB on each of two ranks, beside memcpy, a plain write and PyTorch."""

import socket
import subprocess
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


def on_two_nodes(program: Path, mode: str) -> Figures:
    with tempfile.TemporaryDirectory(dir=OUTPUT) as directory, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        place = "--master-addr", "127.0.0.1", "--master-port", reserved.getsockname()[1]
        node = [PCOORD, "run", "--nnodes", 2, *place, "--no-labels", "--node-rank"]
        with subprocess.Popen([*map(str, [*node, 1, "--", program, mode, directory])]):
            return figures(*node, 0, "--", program, mode, directory)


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
    modes = {OURS: "vote", "with no save": "vote-idle"}
    votes = interleave({name: partial(on_two_nodes, program, it) for name, it in modes.items()})
    for figure, work in ("time", "a vote"), ("worst", "the slowest vote"):
        report(f"Two nodes that copy and write: {work}", "ms", votes[figure], headline=False)
