"""The store beside libtorch's TCPStore, Redis and a bare socket.

Arguments choose among: latency crowded barrier gather growth million.
Every run gets a fresh server.
"""

import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from os import cpu_count, environ
from pathlib import Path

import busy
import harness
from harness import FLOOR, OURS, Figures, report_turns

HERE = Path(__file__).resolve().parent
TCP, TORCH, REDIS = "pcoord over TCP", "TCPStore", "Redis"
TOKEN = {"PCOORD_TOKEN": "benchmark"}
CORES = cpu_count() or 1

# A server's port and pid.
Server = AbstractContextManager[tuple[int, int]]


@contextmanager
def running(*command: object, env: Mapping[str, str] = TOKEN) -> Iterator[subprocess.Popen[str]]:
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, env={**environ, **env}, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def announcing(*command: object) -> Iterator[tuple[int, int]]:
    with running(*command) as server:
        assert server.stdout
        yield int(server.stdout.readline().rpartition(":")[2]), server.pid


@contextmanager
def redis_server() -> Iterator[tuple[int, int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--tcp-backlog", 4096]
    with running("redis-server", *flags) as server:
        if not any("Ready to accept" in line for line in server.stdout or []):
            sys.exit("redis-server did not start")
        yield port, server.pid


@dataclass
class Contender:
    program: Path
    server: Callable[[], Server]
    env: Mapping[str, str] = field(default_factory=dict)

    def run(self, work: str, ranks: int) -> Figures:
        with self.server() as (port, pid):
            watched = [pid] if work in ("growth", "million", "barrier_cpu") else []
            return harness.figures(self.program, work, port, ranks, *watched, env=self.env)


def build() -> dict[str, Contender]:
    harness.need("torch", "apt:redis-server", "apt:libhiredis-dev")
    prefix = harness.TOOLS / "torch"
    libtorch = [f"-isystem{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    ours = harness.build(HERE / "ours.cpp", harness.LINK_PCOORD)
    torch = harness.build(HERE / "tcpstore.cpp", [*libtorch, "-ltorch_cpu", "-lc10", "-rdynamic"])
    floor = harness.build(HERE / "floor.cpp")
    serve = partial(announcing, harness.PCOORD, "serve", "127.0.0.1:0")
    return {
        OURS: Contender(ours, serve, TOKEN),
        TCP: Contender(ours, serve, {**TOKEN, "TCP_ONLY": "1"}),
        TORCH: Contender(torch, partial(announcing, torch, "serve")),
        REDIS: Contender(harness.build(HERE / "redis.cpp", ["-lhiredis"]), redis_server),
        FLOOR: Contender(floor, partial(announcing, floor, "serve")),
    }


def race(
    contenders: Mapping[str, Contender], work: str, ranks: int, floor: bool = False
) -> dict[str, dict[str, list[float]]]:
    chosen = {name: each for name, each in contenders.items() if floor or name != FLOOR}
    return harness.take_turns(
        {name: partial(each.run, work, ranks) for name, each in chosen.items()}
    )


def latency(contenders: Mapping[str, Contender]) -> None:
    turns = race(contenders, "latency", 1, floor=True)
    report_turns("Store get, 128 B, p50", "us", turns["get"], {TORCH: 1.7, REDIS: 1.1})
    report_turns("Store acknowledged set, p50", "us", turns["set"], {TORCH: 1, REDIS: 1})
    report_turns("Store add, p50", "us", turns["add"], {TORCH: 1, REDIS: 1})


def crowded(contenders: Mapping[str, Contender]) -> None:
    """Spinning must not lose to the peers when there is no CPU to spare."""
    even = {TORCH: 1, REDIS: 1}
    turns = race(contenders, "latency", 4 * CORES)
    report_turns("Store get, 4 clients a core, p50", "us", turns["get"], even, headline=False)
    with busy.processes(2 * CORES):
        turns = race(contenders, "latency", 1)
    report_turns(
        "Store get beside 2 busy processes a core, p50", "us", turns["get"], even, headline=False
    )
    report_turns(
        "Store get beside 2 busy processes a core, mean",
        "us",
        turns["mean"],
        even,
        headline=False,
    )


def barrier(contenders: Mapping[str, Contender]) -> None:
    by_keys = "TCPStore by keys"
    contenders = {**contenders, by_keys: replace(contenders[TORCH], env={"BY_KEYS": "1"})}
    turns = race(contenders, "barrier", 1024, floor=True)
    ahead = {TORCH: 1.3, by_keys: 1.3}
    report_turns("Store barrier, 1,024 connected ranks", "ms", turns["barrier"], ahead)
    over_tcp = {name: turns["barrier"][name] for name in (TORCH, FLOOR)}
    over_tcp[OURS] = turns["barrier"][TCP]
    report_turns("Store barrier, 1,024 connected ranks over TCP", "ms", over_tcp, {TORCH: 1})
    report_turns("Store connect and barrier, 1,024 ranks", "ms", turns["connect"], {TORCH: 1})


def gather(contenders: Mapping[str, Contender]) -> None:
    turns = race(contenders, "gather", 256)
    report_turns("Store all-gather, 256 x 128 B", "ms", turns["gather"], {TORCH: 1.5})


def growth(contenders: Mapping[str, Contender]) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard_limit < 16_100:
        sys.exit(f"16,000 ranks need 16,100 descriptors, and ulimit -Hn is {hard_limit}")
    run, small = partial(contenders[OURS].run, "growth"), "1,600 ranks"
    sizes = {OURS: partial(run, 16_000), small: partial(run, 1_600)}
    medians = harness.interleave(sizes, harness.FEW_REPEATS)
    linear = {small: 1 / 1.5}
    harness.report("Store time for each of 16,000 ranks", "us", medians["time"], linear)
    harness.report(
        "Store server CPU for each of 16,000 ranks", "us", medians["cpu"], linear, headline=False
    )
    memory = {OURS: medians["memory"][OURS], "budget": 4}
    harness.report("Store server memory for each of 16,000 ranks", "KiB", memory, {"budget": 1})


def million(contenders: Mapping[str, Contender]) -> None:
    grown = contenders[OURS].run("million", 1)["memory"]
    harness.report("Store server growth over a million barriers", "KiB", {OURS: grown})


def main(chosen: Sequence[str]) -> None:
    rows = {row.__name__: row for row in (latency, crowded, barrier, gather, growth, million)}
    contenders = build()
    for name in chosen or rows:
        rows[name](contenders)


if __name__ == "__main__":
    main(sys.argv[1:])
