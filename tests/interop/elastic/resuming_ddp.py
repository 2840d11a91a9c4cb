"""A DDP script for elastic torchrun. It knows nothing of pcoord.

It saves a checkpoint after each step, and starts from it. A step's batch is split among the ranks,
so the result does not depend on their number. It ends once the file `enough` exists.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT, BATCH_SIZE = Path("checkpoint.pt"), 12


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1, dtype=torch.float64)
    # It learns so slowly that a step that is lost or repeated shows in the result.
    return model, torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)


def train_step(model, optimizer, step, rank=0, world_size=1):
    seeded = torch.Generator().manual_seed(step)
    inputs = torch.randn(BATCH_SIZE, 4, dtype=torch.float64, generator=seeded)[rank::world_size]
    optimizer.zero_grad()
    (model(inputs)[:, 0] - inputs.sum(dim=1)).square().mean().backward()
    optimizer.step()


def main():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    (model, optimizer), step = make_model(), 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    parallel, first, is_over = DistributedDataParallel(model), step, torch.tensor(0)

    while not is_over:
        train_step(parallel, optimizer, step, rank, world_size)
        step += 1
        if rank == 0:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(saved, "checkpoint.new")
            os.replace("checkpoint.new", CHECKPOINT)
            if step == first + 5:
                restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
                print(
                    f"{world_size} ranks went on from step {first}, restart {restarts}", flush=True
                )
            is_over.fill_(Path("enough").exists())
        dist.broadcast(is_over, 0)
        time.sleep(0.02)
    # As in ../ddp/ddp.py: Gloo's threads may abort a Python that shuts down.
    dist.destroy_process_group()
    os._exit(0)


if __name__ == "__main__":
    main()
