"""The bus against ZeroMQ: one-way streams, round trips and a mesh, on one host and over TCP."""

import os
from functools import partial
from pathlib import Path

import busy
import harness
from harness import FLOOR, OURS

HERE = Path(__file__).resolve().parent
PEER = "ZeroMQ"
TRANSPORTS = {"local": "one host", "tcp": "TCP"}
TARGETS = {"local": 1.5, "tcp": 1.0}
STREAMS = {"64 B": (64, 1_000_000), "64 KiB": (65536, 8000)}
# The CPUs that the ranks may use, and the busy processes on them.
CROWDS = [("one CPU", 1, 0), ("beside 2 busy processes on 2 cores", 2, 2)]
# Far above the rings and the program, and far below the bytes that a stream carries.
MOST_MIB = 32


def main() -> None:
    harness.need("apt:libzmq3-dev")
    programs = {
        OURS: harness.build(HERE / "pcoord.c", harness.LINK_PCOORD),
        PEER: harness.build(HERE / "zeromq.c", ["-lzmq"]),
    }

    def measure(*arguments: object, cpus: int = 0) -> dict[str, dict[str, float]]:
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cpus]))
        prefix = ["taskset", "-c", allowed] if cpus else []
        has_floor = arguments[0] == "stream" and not cpus
        floor = {FLOOR: harness.build(HERE / "floor.c")} if has_floor else {}
        return harness.interleave(
            {
                name: partial(harness.figures, *prefix, program, *arguments)
                for name, program in (programs | floor).items()
            }
        )

    for transport, where in TRANSPORTS.items():
        for size, (length, count) in STREAMS.items():
            work = f"Bus, {size} one way, {where}"
            medians = measure("stream", transport, length, count, 2)
            targets = {PEER: TARGETS[transport]}
            if (transport, size) == ("local", "64 B"):
                targets[FLOOR] = 0.7
            harness.report(work, "events/s", medians["rate"], targets)
            harness.report(f"{work}, peak memory of a process", "MiB", medians["peak_mib"])
            if medians["peak_mib"][OURS] > MOST_MIB:
                raise SystemExit(f"the bus used more than {MOST_MIB} MiB")

        medians = measure("latency", transport, 64, 3000, 2)
        for figure in ("p50", "p99"):
            harness.report(f"Bus, 64 B round trip, {where}, {figure}", "us", medians[figure])

        medians = measure("mesh", transport, 64, 300, 32)
        harness.report(f"Bus, 64 B in a mesh of 32, {where}", "events/s", medians["rate"])

        for setting, cpus, others in CROWDS:
            with busy.processes(others):
                medians = measure("stream", transport, 64, 500_000, 2, cpus=cpus)
                work = f"Bus, 64 B one way, {where}, {setting}"
                harness.report(work, "events/s", medians["rate"], {PEER: 1.0}, headline=False)
                medians = measure("latency", transport, 64, 3000, 2, cpus=cpus)
                work = f"Bus, 64 B round trip, {where}, {setting}"
                harness.report(work, "us", medians["p50"], {PEER: 1.0}, headline=False)


if __name__ == "__main__":
    main()
