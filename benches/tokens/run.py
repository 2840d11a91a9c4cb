"""Token batches beside a loop over mmap and PyTorch, and seeks in a sparse data set of 1 TB."""

import struct
import tempfile
from functools import partial
from pathlib import Path

from harness import (
    FLOOR,
    LINK_PCOORD,
    OURS,
    OUTPUT,
    TOOLS,
    build,
    figures,
    interleave,
    need,
    report,
)

HERE = Path(__file__).resolve().parent
PYTORCH = [TOOLS / "torch/bin/python", HERE / "pytorch.py"]


def batches(ours: Path, folder: Path) -> None:
    """The target is against as many workers as pcoord has. PyTorch is faster with none."""
    need("torch")
    file = folder / "tokens.bin"
    figures(*PYTORCH, file, "make")
    contenders = {
        OURS: partial(figures, ours, "batches", file),
        "pcoord, inline": partial(figures, ours, "batches", file, "inline"),
        FLOOR: partial(figures, build(HERE / "floor.cpp", ["-O3"]), file),
        "PyTorch": partial(figures, *PYTORCH, file, 2),
        "PyTorch, no workers": partial(figures, *PYTORCH, file, 0),
    }
    targets = {FLOOR: 0.7, "PyTorch": 10}
    work = "Token batches, shuffled, 64 samples of 1,024"
    report(work, "samples/s", interleave(contenders)["rate"], targets)


def seeks(ours: Path, folder: Path) -> None:
    tokens = 2_000_000_000
    for number in range(250):
        with (folder / f"sparse_{number:03}.bin").open("wb") as shard:
            shard.write(struct.pack("<3i", 20240520, 1, tokens))
            shard.truncate(1024 + 2 * tokens)
    patterns = {OURS: "sparse_*.bin", "one shard, 4 GB": "sparse_000.bin"}
    runs = {name: partial(figures, ours, "seeks", folder / it) for name, it in patterns.items()}
    medians = interleave(runs)
    for figure, work, unit in [
        ("open", "creating the loader", "ms"),
        ("first", "a seek to the first step, and its batch", "ms"),
        ("last", "a seek to one of the last steps, and its batch", "ms"),
        ("memory", "peak memory", "MiB"),
    ]:
        report(f"A sparse 1 TB in 250 shards: {work}", unit, medians[figure], headline=False)


if __name__ == "__main__":
    program = build(HERE / "pcoord.cpp", LINK_PCOORD)
    with tempfile.TemporaryDirectory(dir=OUTPUT) as scratch:
        batches(program, Path(scratch))
        seeks(program, Path(scratch))
