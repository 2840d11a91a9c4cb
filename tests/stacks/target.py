"""A process to take stacks of, for src/process/stacks/tests.rs."""

import threading
import time


def nap() -> None:
    time.sleep(120)


def spin() -> None:
    end = time.monotonic() + 120
    print("ready", flush=True)
    while time.monotonic() < end:
        pass


threading.Thread(target=nap, name="napper", daemon=True).start()
spin()
