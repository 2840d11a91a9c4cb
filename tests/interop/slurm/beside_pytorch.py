"""A task that joins its job, starts PyTorch's store at MASTER_PORT, and then joins again."""

import ctypes
import os
import sys

from torch.distributed import TCPStore

pcoord = ctypes.CDLL(f"{sys.argv[1]}/libpcoord.so")
pcoord.pcoord_last_error.restype = ctypes.c_char_p


def join():
    job = ctypes.c_void_p()
    if pcoord.pcoord_job_join(None, ctypes.c_int64(60000), ctypes.byref(job)):
        sys.exit(pcoord.pcoord_last_error().decode())
    return job


job = join()
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store = TCPStore(*master, world_size=2, is_master=os.environ["SLURM_PROCID"] == "0")
pcoord.pcoord_job_destroy(job)
pcoord.pcoord_job_destroy(join())
print("both have met")
