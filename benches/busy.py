"""Other work for the CPUs, for rows with more runnable processes than cores."""

import contextlib
import os
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def processes(count: int) -> Iterator[None]:
    """Keeps this many processes running, on the first as many of our CPUs."""
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))
    command = ["taskset", "-c", cpus, "sh", "-c", "while :; do :; done"]
    running = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for process in running:
            process.kill()
            process.wait()
