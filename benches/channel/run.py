"""Lock step beside ZeroMQ and iceoryx2: one simulator, 16 of them, and one on a machine that is busy."""

import functools
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import busy
import harness

HERE = Path(__file__).parent
SIZES = {"64 B": 64, "21 KB": 84 * 84 * 3, "1 MB": 1 << 20}
SHM_TARGETS = {"64 B": 20, "21 KB": 10, "1 MB": 3}
TRANSPORTS = {"shm": ("shared memory", "ZeroMQ ipc"), "tcp": ("TCP", "ZeroMQ tcp")}


@functools.cache
def build_iceoryx2() -> Path:
    manifest, target = HERE / "iceoryx2/Cargo.toml", harness.OUTPUT / "iceoryx2"
    cargo = ["cargo", "build", "--quiet", "--release", "--locked"]
    subprocess.run([*cargo, "--manifest-path", manifest, "--target-dir", target], check=True)
    # The harness does not notice a newer library.
    (harness.OUTPUT / "channel_iceoryx2").unlink(missing_ok=True)
    library = target / "release/libchannel_iceoryx2.a"
    return harness.build(HERE / "iceoryx2.c", [str(library), "-lm", "-ldl"])


def compare(work: str, target: float, transport: str, simulators: int, *sizes: int) -> None:
    def run(program: Path, **env: str) -> Callable[[], harness.Figures]:
        return functools.partial(harness.figures, program, transport, simulators, *sizes, env=env)

    medium, peer = TRANSPORTS[transport]
    contenders = {
        harness.OURS: run(harness.build(HERE / "pcoord.c", harness.LINK_PCOORD)),
        peer: run(harness.build(HERE / "zeromq.c", ["-lzmq"])),
    }
    targets, has_free_cores = {peer: target}, target > 1
    if transport == "shm" and simulators == 1:
        contenders["iceoryx2 polling"] = run(build_iceoryx2())
        if not has_free_cores:
            contenders["iceoryx2 events"] = run(build_iceoryx2(), WAIT_ON_EVENTS="1")
        # A large message is one copy for every contender, so only the small one has a target.
        if sizes[0] == SIZES["64 B"]:
            targets |= {name: 1 for name in contenders if name.startswith("iceoryx2")}
    if has_free_cores:
        contenders[harness.FLOOR] = run(harness.build(HERE / "floor.c"))
    # On a busy machine, polling is fast or a thousand times slower, as the scheduler places it.
    repeats = harness.REPEATS * (3 if "iceoryx2 events" in contenders else 1)
    medians = harness.interleave(contenders, repeats)
    harness.report(f"Channel {work}, {medium}", "us", medians["step"], targets, has_free_cores)


def main() -> None:
    harness.need("apt:libzmq3-dev")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for transport in TRANSPORTS:
        for name, size in SIZES.items():
            target = SHM_TARGETS[name] if transport == "shm" else 1.5
            compare(f"round trip, {name} each way", target, transport, 1, size, size)
        compare(
            "step, 16 simulators on 2 cores, 21 KB in, 64 B out",
            1,
            transport,
            16,
            SIZES["21 KB"],
            64,
        )
        with busy.processes(2):
            compare("round trip beside 2 busy processes on 2 cores, 64 B", 1, transport, 1, 64, 64)


if __name__ == "__main__":
    main()
