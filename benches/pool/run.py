"""The pool beside oneTBB and a floor with no transport, and the loader beside PyTorch's.

Arguments choose among: tiny crowded images loader jpeg. The default is all of them.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import busy
from harness import (
    FEW_REPEATS,
    FLOOR,
    LINK_PCOORD,
    OURS,
    OUTPUT,
    REPEATS,
    ROOT,
    TOOLS,
    Figures,
    build,
    figures,
    interleave,
    need,
    report,
    report_turns,
    take_turns,
)

HERE = Path(__file__).resolve().parent
PYTORCH = [TOOLS / "torch/bin/python", HERE / "pytorch.py"]
MODES = ["threads", "processes"]

Contenders = dict[str, Callable[[], Figures]]


def ours(*arguments: object) -> Callable[[], Figures]:
    return partial(figures, build(HERE / "pcoord.cpp", LINK_PCOORD), *arguments)


def tiny(conditions: str = "", count: int = 50_000, turns: int = 3 * REPEATS) -> None:
    """With few cores oneTBB can be faster with one worker than with two, so both are run.

    Every rate follows what the machine gives it from one second to the next, so turns are short.
    """
    need("apt:libtbb-dev")
    tbb = build(HERE / "tbb.cpp", ["-ltbb"])
    for in_flight, tasks in [(256, count), (4, count // 5)]:
        peers: Contenders = {
            "oneTBB": partial(figures, tbb, 2, in_flight, tasks),
            "oneTBB, 1 worker": partial(figures, tbb, 1, in_flight, tasks),
        }
        if not conditions:
            peers[FLOOR] = partial(figures, build(HERE / "rings.cpp"), in_flight, tasks)
        pools = {mode: ours("tiny", mode, in_flight, tasks) for mode in MODES}
        rates = take_turns(pools | peers, turns)["rate"]
        for mode in MODES:
            samples = {OURS: rates[mode]} | {peer: rates[peer] for peer in peers}
            work = f"Tiny tasks, 2 {mode}, {in_flight} in flight{conditions}"
            target = 1.5 if (mode, in_flight, conditions) == ("threads", 256, "") else 1
            report_turns(work, "tasks/s", samples, {"oneTBB": target}, headline=not conditions)


def crowded() -> None:
    with busy.processes(len(os.sched_getaffinity(0))):
        tiny(", a busy process on every core", 20_000, REPEATS)


def images() -> None:
    floor = build(HERE / "floor.cpp")
    for buffers in [8, 64]:
        contenders: Contenders = {
            OURS: ours("images", "processes", buffers, 12_000),
            FLOOR: partial(figures, floor, buffers, 12_000),
        }
        work = f"602,112-byte results from 2 processes, {buffers} buffers"
        report_turns(work, "results/s", take_turns(contenders)["rate"], {FLOOR: 0.8})


def loader() -> None:
    need("torch")
    contenders: Contenders = {
        OURS: ours("loader", "processes", 0, 16_384),
        "PyTorch": partial(figures, *PYTORCH, "images", 2048),
    }
    work = "Loader, 602,112-byte samples in batches of 32, 2 processes"
    report(work, "samples/s", interleave(contenders, FEW_REPEATS)["rate"], {"PyTorch": 8})


def jpeg() -> None:
    need("torch", "apt:libturbojpeg0-dev")
    folder = OUTPUT / "jpegs"
    if not folder.exists():
        figures(*PYTORCH, "make-jpegs", folder)
    example = build(ROOT / "c_examples/jpeg_loader.c", [*LINK_PCOORD, "-lturbojpeg"])

    def run_example() -> Figures:
        output = subprocess.check_output([str(example), str(folder), "2"], text=True)
        images, rate = re.findall(r"(\d+) images, 0 bad, (\d+) images/s", output)[-1]
        assert int(images) == len(list(folder.iterdir()))
        return {"rate": float(rate)}

    contenders: Contenders = {
        OURS: run_example,
        "PyTorch": partial(figures, *PYTORCH, "jpeg", folder),
    }
    work = "JPEG decode, crop and convert, 500 x 375, 2 processes"
    report(work, "images/s", interleave(contenders, FEW_REPEATS)["rate"])


if __name__ == "__main__":
    benches: list[Callable[[], None]] = [tiny, crowded, images, loader, jpeg]
    for bench in benches:
        if bench.__name__ in sys.argv[1:] or not sys.argv[1:]:
            bench()
