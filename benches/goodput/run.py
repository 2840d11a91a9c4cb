"""The share of its time that the GPT example spends on steps that are kept, while ranks are killed."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import harness
from harness import OURS, Figures

GPT = harness.ROOT / "build/gpt"
RANKS, KILLS, SECONDS_BETWEEN = 4, 2, 10
RUN = [harness.PCOORD, "run", "--backoff=0"]
TORCHRUN = [harness.TOOLS / "torch/bin/torchrun", "--no-python", "--master-addr=127.0.0.1"]
CALM = "no faults"
random = Random(1)


class Step(NamedTuple):
    number: int
    began: float
    ended: float


def steps_of(log: Path) -> list[Step]:
    """Those that rank 0 applied. Whoever did a step, and however often, its result is the same."""
    lines = [line.split() for line in log.read_text().split("\n")[:-1]] if log.exists() else []
    assert all(line[2] == str(RANKS) for line in lines), "the world size changed"
    assert len({(line[0], line[4]) for line in lines}) == len({line[0] for line in lines})
    return [Step(int(it[0]), float(it[5]), float(it[6])) for it in lines if it[1] == "0"]


def ranks_under(pid: int) -> list[int]:
    if Path(f"/proc/{pid}/comm").read_text() == "gpt\n":
        return [pid]
    return [rank for child in harness.children(pid) for rank in ranks_under(child)]


def train(launcher: Sequence[object], kills: bool) -> Figures:
    with tempfile.TemporaryDirectory(dir=GPT) as folder:
        command = [*launcher, f"--nproc-per-node={RANKS}", f"--max-restarts={KILLS}"]
        command += [GPT / "gpt", GPT / "text", 10**9, folder]
        log, nowhere = Path(folder, "steps.log"), subprocess.DEVNULL
        with subprocess.Popen([*map(str, command)], stdout=nowhere, stderr=nowhere) as job:
            try:
                while not steps_of(log):
                    assert job.poll() is None, command
                    time.sleep(0.1)
                for _ in range(KILLS):
                    # At any phase of the steps and the saves.
                    early = random.uniform(1, 3)
                    time.sleep(early)
                    if kills:
                        os.kill(random.choice(ranks_under(job.pid)), signal.SIGKILL)
                    time.sleep(SECONDS_BETWEEN - early)
                steps = steps_of(log)
                assert time.time() - steps[-1].ended < 1, f"{command} has stopped training"
            finally:
                job.terminate()
    kept = {step.number: step.ended - step.began for step in steps}
    seconds = steps[-1].ended - steps[0].began
    return {"share": sum(kept.values()) / seconds, "rate": len(kept) / seconds}


def main() -> None:
    harness.need("torch", "apt:bible-kjv", "apt:libgloo-dev")
    harness.isolate()
    subprocess.run([harness.ROOT / "tests/interop/gpt/build"], check=True)
    contenders = {
        OURS: partial(train, [*RUN, "--restart=rejoin"], kills=True),
        CALM: partial(train, [*RUN, "--restart=rejoin"], kills=False),
        "pcoord, --restart all": partial(train, [*RUN, "--restart=all"], kills=True),
        "torchrun": partial(train, TORCHRUN, kills=True),
    }
    medians = harness.interleave(contenders, min(harness.REPEATS, 3))
    work = f"Goodput, with a kill every {SECONDS_BETWEEN} s"
    harness.report(work, "s/s", medians["share"], {CALM: 0.95}, headline=False)
    harness.report("The same, as steps that are kept", "/s", medians["rate"])


if __name__ == "__main__":
    main()
