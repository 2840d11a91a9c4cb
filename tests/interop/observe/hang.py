"""An ordinary PyTorch script, whose rank 1 hangs in its data: in a worker, or in the main process."""

import sys
import time

import torch
import torch.distributed as dist


def read_shard(index):
    time.sleep(1000 if (rank, index) == (1, 5) else 0.01)
    return torch.ones(4)


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return read_shard(index)


dist.init_process_group("gloo")
rank = dist.get_rank()
loader = torch.utils.data.DataLoader(Shards(), num_workers=int(sys.argv[1] == "worker"))
for step, batch in enumerate(loader):
    dist.all_reduce(batch)
    print("step", step)
