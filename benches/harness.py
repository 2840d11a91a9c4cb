"""Builds benchmark programs, runs them in turns, and prints each row against its targets.

A program prints its figures as lines of `NAME VALUE`, and exits non-zero if its results are wrong.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
BUILD = Path(os.environ.get("PCOORD_BUILD", ROOT / "build/release"))
OUTPUT = ROOT / "build/bench"
PCOORD = BUILD / "bin/pcoord"
REPEATS = int(os.environ.get("REPEATS", "5"))
# For a run that takes seconds, in a row that is far from its target.
FEW_REPEATS = min(REPEATS, 5)
OURS, FLOOR = "pcoord", "floor"

LINK_PCOORD = [f"-I{ROOT}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lpcoord"]

Figures = Mapping[str, float]
# By contender, one for each turn.
Samples = Mapping[str, Sequence[float]]


def need(*names: str) -> None:
    subprocess.run([ROOT / "scripts/need.sh", *names], check=True)


def isolate() -> None:
    """Starts this script again with a network of its own, as peers listen on every interface."""
    if not os.environ.get("BENCH_IS_ISOLATED"):
        need("apt:iproute2")
        isolated = str(ROOT / "tests/interop/support/isolated")
        environment = {**os.environ, "BENCH_IS_ISOLATED": "1"}
        os.execve(isolated, [isolated, sys.executable, *sys.argv], environment)


def children(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


def build(source: Path, flags: Sequence[str] = ()) -> Path:
    """Compiles one C or C++ file, unless the program is newer than the sources beside it."""
    program = OUTPUT / f"{source.parent.name}_{source.stem}"
    inputs = [source, *source.parent.glob("*.h*")]
    if "-lpcoord" in flags:
        inputs.append(ROOT / "include/pcoord.h")
    if not program.exists() or any(p.stat().st_mtime > program.stat().st_mtime for p in inputs):
        OUTPUT.mkdir(parents=True, exist_ok=True)
        compiler = ["cc", "-std=gnu11"] if source.suffix == ".c" else ["c++", "-std=c++20"]
        common = ["-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]
        subprocess.run([*compiler, *common, source, "-o", program, *flags], check=True)
    return program


def figures(*command: object, env: Mapping[str, str] | None = None) -> dict[str, float]:
    """Runs a program, and returns the figures that it printed."""
    output = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=600,
    ).stdout
    return {name: float(value) for name, value in map(str.split, output.splitlines())}


def take_turns(
    contenders: Mapping[str, Callable[[], Figures]], repeats: int = REPEATS
) -> dict[str, dict[str, list[float]]]:
    """Runs the contenders in turns, and returns every sample by figure, then by contender."""
    samples: dict[str, dict[str, list[float]]] = {}
    for _ in range(repeats):
        for contender, run in contenders.items():
            for figure, value in run().items():
                samples.setdefault(figure, {}).setdefault(contender, []).append(value)
    return samples


def medians_of(samples: Samples) -> dict[str, float]:
    return {contender: statistics.median(values) for contender, values in samples.items()}


def interleave(
    contenders: Mapping[str, Callable[[], Figures]], repeats: int = REPEATS
) -> dict[str, dict[str, float]]:
    """As take_turns, but returns the medians."""
    return {figure: medians_of(runs) for figure, runs in take_turns(contenders, repeats).items()}


def show(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def report(
    work: str, unit: str, medians: Figures, targets: Figures | None = None, headline: bool = True
) -> None:
    """Prints one row, and adds it to build/bench/results.jsonl.

    `medians` holds OURS, the peers and any FLOOR. A unit that ends in "/s" is a rate and any other
    is a cost, so that a ratio above 1 always means that pcoord is ahead. `targets` gives the least
    ratio wanted against some of the others. A headline with targets goes into the chart.
    """
    report_turns(work, unit, {name: [it] for name, it in medians.items()}, targets, headline)


def report_turns(
    work: str, unit: str, samples: Samples, targets: Figures | None = None, headline: bool = True
) -> None:
    """As report, from every sample.

    A ratio is the median of the ratios within each turn, which cancels the machine's changes of
    speed, and their middle half is shown. A peer that had fewer turns is compared by its median.
    """
    medians, ours = medians_of(samples), samples[OURS]
    print(f"{work}\n  {OURS:<24}{show(medians[OURS]):>12} {unit}")
    ratios = {}
    for name, theirs in samples.items():
        if name == OURS:
            continue
        is_paired = len(ours) == len(theirs)
        pairs = zip(ours, theirs, strict=True) if is_paired else [(medians[OURS], medians[name])]
        each = [our / their if unit.endswith("/s") else their / our for our, their in pairs]
        ratios[name] = statistics.median(each)
        line = f"  {name:<24}{show(medians[name]):>12} {unit:<10}{ratios[name]:8.2f}x"
        if len(each) > 1:
            low, _, high = statistics.quantiles(each, method="inclusive")
            line += f" ({low:.2f} to {high:.2f})"
        if targets and name in targets:
            verdict = "met" if ratios[name] >= targets[name] else "MISSED"
            line += f"   target {targets[name]:.3g}x {verdict}"
        print(line, flush=True)
    row: dict[str, object]
    row = {"work": work, "unit": unit, "medians": medians, "ratios": ratios, "targets": targets}
    row["headline"] = headline
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with (OUTPUT / "results.jsonl").open("a") as results:
        results.write(json.dumps(row) + "\n")
