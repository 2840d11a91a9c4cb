"""PyTorch's default process group, for one generation."""

from __future__ import annotations

import os
import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import PeerLostError
from .._job import Job
from ._gloo import GlooGroup, Outcomes
from ._store import TorchStore

_GLOO = "pcoord-gloo"


class DefaultGroup:
    """A loss, or a revoked generation, ends its collectives and those of its subgroups."""

    def __init__(self, job: Job, device: torch.device, timeout: float) -> None:
        self.device = device
        self._job, self._timeout = job, timeout
        self._is_nccl = device.type == "cuda"
        self._view = job.store.view("torch/")
        self._store = TorchStore(self._view, timeout)
        self._outcomes = Outcomes()
        self._gloo_groups: list[GlooGroup] = []
        self._aborting = threading.Lock()
        self._subscription = job.on_peer_lost(lambda _, why: self._interrupt(why))

    @property
    def has_failed(self) -> bool:
        """A connection has broken or timed out, whether or not the job knows of a loss."""
        return self._outcomes.has_failed

    def connect(self) -> None:
        info, store = self._job.info, self._job.store
        # So that the back end's own timeouts start together.
        store.barrier("pcoord/torch/connecting", timeout=self._timeout)
        if self._is_nccl:
            # PyTorch's watchdog would end the process at an error, and NCCL can abort only a
            # communicator that does not block.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
            os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
        else:
            _present[:] = [self]
        # Each init would put one more "[rank0]:" before a traceback's lines.
        excepthook = sys.excepthook
        try:
            dist.init_process_group(
                "nccl" if self._is_nccl else _GLOO,
                store=self._store,
                rank=info.rank,
                world_size=info.world_size,
                timeout=timedelta(seconds=self._timeout),
            )
        finally:
            sys.excepthook = excepthook
        store.barrier("pcoord/torch/connected", timeout=self._timeout)

    def _make_gloo(self, store: Any, rank: int, size: int, timeout: timedelta) -> GlooGroup:
        try:
            group = GlooGroup(
                store, rank, size, timeout, job=self._job.info, outcomes=self._outcomes
            )
        except RuntimeError:
            self._outcomes.has_failed = True
            raise
        self._gloo_groups.append(group)
        return group

    def _interrupt(self, why: str) -> None:
        if self._outcomes.loss is not None:
            return
        self._outcomes.interrupt(why)
        for group in list(self._gloo_groups):
            group.close_connections()
        if self._is_nccl:
            self._abort_nccl()

    def _abort_nccl(self) -> None:
        with self._aborting:
            if dist.is_initialized():
                dist.distributed_c10d._abort_process_group()

    def synchronize(self) -> None:
        """Raises unless the results so far are sound: an aborted NCCL collective just ends."""
        if self._is_nccl:
            torch.cuda.synchronize(self.device)
        if self._outcomes.loss is not None:
            raise PeerLostError(self._outcomes.loss)

    def close(self) -> None:
        self._subscription.close()
        self._outcomes.interrupt("its generation is over")
        for group in self._gloo_groups:
            group.let_go()
        self._gloo_groups.clear()
        _present.clear()
        if self._is_nccl:
            # An orderly shutdown would wait for peers, which may be lost at any moment.
            self._abort_nccl()
        elif dist.is_initialized():
            dist.destroy_process_group()
        # Ends the wait of a thread that was left connecting.
        self._view.close()
        # A failed init has counted its group, and ranks must agree on the next one's name.
        dist.distributed_c10d._world.group_count = 0


_present: list[DefaultGroup] = []


def _make_gloo(store: Any, rank: int, size: int, timeout: timedelta) -> GlooGroup:
    if not _present:
        raise RuntimeError(f"the back end {_GLOO} works only inside pcoord.torch.run_elastic")
    return _present[0]._make_gloo(store, rank, size, timeout)


dist.Backend.register_backend(_GLOO, _make_gloo, devices=["cpu"])
