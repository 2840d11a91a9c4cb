"""A rank that shows its variables on stdout and a line on stderr, and then does as it is told."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

NAMES = """RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE
    ROLE_WORLD_SIZE TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS CUDA_VISIBLE_DEVICES
    TORCHELASTIC_USE_AGENT_STORE TORCH_NCCL_ASYNC_ERROR_HANDLING""".split()

words = sys.argv[1:]
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]


def say(stream, text):
    """In one write, since torchrun's ranks share their streams."""
    os.write(stream, f"probe {rank} {text}\n".encode())


def note_signal(number, _):
    say(1, f"got {signal.Signals(number).name}")
    if "stubborn" not in words:
        os._exit(3)


seen = {name: os.environ.get(name) for name in [*NAMES, *filter(str.isupper, words)]}
seen["has error file"] = bool(os.environ.get("TORCHELASTIC_ERROR_FILE"))
seen["start method"] = multiprocessing.get_start_method(allow_none=True)
say(1, json.dumps([__name__, Path(sys.argv[0]).name, words, seen]))
say(1, "loss 1,5")
say(2, "warning")

if "wait" in words:
    for number in signal.SIGUSR1, signal.SIGQUIT, signal.SIGTERM:
        signal.signal(number, note_signal)
    with Path("ready").open("w") as ready:
        ready.write("x")
    while True:
        signal.pause()
if f"fail@{attempt}" in words:
    sys.exit(7)
if "raise" in words:
    from torch.distributed.elastic.multiprocessing.errors import record

    record(lambda: int("a bad batch"))()
if "meet" in words:
    import torch.distributed as dist

    url = "tcp://127.0.0.1:1234"
    dist.init_process_group("gloo", url, rank=int(rank), world_size=int(seen["WORLD_SIZE"]))
    dist.barrier()
    say(1, "met")
    os._exit(0)
