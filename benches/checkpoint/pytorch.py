"""How long torch.distributed.checkpoint.async_save holds up ranks that have 256 MiB each."""

import shutil
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

WARM_UP, TURNS = 2, 5


def main(directory: str) -> None:
    dist.init_process_group("gloo")
    state = {f"weights{dist.get_rank()}": torch.arange(32 << 20, dtype=torch.int64)}
    times = []
    for _ in range(WARM_UP + TURNS):
        dist.barrier()
        start = time.perf_counter()
        written = dcp.async_save(state, checkpoint_id=f"{directory}/torch")
        stall = torch.tensor([time.perf_counter() - start])
        written.result()
        dist.all_reduce(stall, dist.ReduceOp.MAX)
        times.append(stall.item() * 1000)
        if dist.get_rank() == 0:
            shutil.rmtree(f"{directory}/torch")
    if dist.get_rank() == 0:
        print("first", times[0])
        print("time", statistics.median(times[WARM_UP:]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
