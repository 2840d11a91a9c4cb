"""A Gloo process group whose waits a loss ends.

PyTorch's own cannot be aborted, and waits out its timeout for a message that is half transferred,
even from a dead peer.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _helpers
from .._errors import PeerLostError
from .._job import JobInfo

_POLL = timedelta(milliseconds=_helpers.POLL_MS)
# Time for Gloo's threads to fail by themselves, after which they touch no tensor.
_GRACE = 0.1
# A thread that waits for a lost peer to connect gives up after five times this.
_CONNECT_TIMEOUT = timedelta(seconds=30)
# Time for a thread that was left connecting to notice that its store is closed.
_EXIT_GRACE = 3.0
_CONNECTING = "pcoord-connect"
_UNUSED_TAG = 2**31 - 1024

_COLLECTIVES = """
    allreduce allreduce_coalesced barrier broadcast gather reduce scatter
    allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced
    all_gather_single all_gather_single_coalesced alltoall alltoall_base all_to_all_single
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced
""".split()

# Groups with a thread that is stuck. Their destructor would wait for it, so the list is never
# freed, not even when Python exits.
_stuck: list[GlooGroup] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_stuck))


class _Work(dist.Work):  # type: ignore[misc, unused-ignore]
    def __init__(self, inner: Any, outcomes: Outcomes) -> None:
        super().__init__()
        self._inner, self._outcomes = inner, outcomes

    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else float("inf")
        while not self._inner.is_completed():
            self._outcomes.check()
            if time.monotonic() >= deadline:
                raise RuntimeError(f"the collective has not ended within {timeout}")
            try:
                self._inner.wait(min(_POLL, timeout or _POLL))
            except RuntimeError:
                pass  # Its timeout leaves the collective running, and its failure is raised below.
        try:
            return bool(self._inner.wait())
        except RuntimeError:
            self._outcomes.has_failed = True
            self._outcomes.check()
            raise

    def get_future(self) -> Any:
        return self._outcomes.follow(self._inner.get_future())

    def is_completed(self) -> bool:
        return self._outcomes.loss is not None or bool(self._inner.is_completed())

    def result(self) -> Any:
        return self._inner.result()


class Outcomes:
    """How one generation's collectives end: by themselves, or at the first loss."""

    def __init__(self) -> None:
        self.loss: str | None = None
        self.has_failed = False
        self._open: dict[object, Any] = {}

    def check(self) -> None:
        if self.loss is not None:
            raise PeerLostError(f"Gloo was interrupted: {self.loss}")

    def follow(self, inner: Any) -> Any:
        """A future that ends with `inner` or at a loss. DistributedDataParallel waits on these."""
        key = object()
        first: Any = torch.futures.Future()
        self._open[key] = first

        def result(ended: Any) -> Any:
            self.check()
            try:
                return ended.value().value()
            except RuntimeError:
                self.has_failed = True
                raise

        outer = first.then(result)
        inner.add_done_callback(lambda ended: self._end(key, ended))
        if self.loss is not None:
            self._end(key, None)
        return outer

    def _end(self, key: object, inner: Any) -> None:
        first = self._open.pop(key, None)
        if first is not None:
            first.set_result(inner)

    def interrupt(self, why: str) -> None:
        self.loss = self.loss or why
        for key in list(self._open):
            self._end(key, None)


class GlooGroup(dist.ProcessGroup):  # type: ignore[misc, unused-ignore]
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: timedelta,
        *,
        job: JobInfo,
        outcomes: Outcomes,
    ) -> None:
        super().__init__(rank, size)
        self._outcomes = outcomes
        self._running: list[Any] = []
        options: Any = dist.ProcessGroupGloo._Options()
        options._timeout = min(timeout, _CONNECT_TIMEOUT)
        options._devices = _devices(job)
        options._threads = 2 * len(options._devices)
        self._gloo = _connect(outcomes, store, rank, size, options)
        self._gloo._set_default_timeout(timeout)
        self._plain = dist.ProcessGroup(store, rank, size)
        for group in self, self._plain:
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            group._register_backend(
                torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self._gloo
            )

    def getBackendName(self) -> str:
        return "gloo"

    def close_connections(self) -> None:
        """Fails what is pending, but not half transferred. Gloo does that only at a timeout."""
        # A tag picks a device, and a peer that has gone already gives no timeout.
        for tag in range(_UNUSED_TAG, _UNUSED_TAG + len(self._gloo.options._devices)):
            for peer in set(range(self.size())) - {self.rank()}:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1, device="cpu")], peer, tag).wait(
                        timedelta(milliseconds=1)
                    )

    def _is_busy(self) -> bool:
        self._running = [work for work in self._running if not work.is_completed()]
        return bool(self._running)

    def let_go(self) -> None:
        """Makes it safe to drop the group."""
        if self._is_busy():
            self.close_connections()
        deadline = time.monotonic() + _GRACE
        while self._is_busy() and time.monotonic() < deadline:
            time.sleep(0.001)
        _stuck[:] = [group for group in [*_stuck, self] if group._is_busy()]


def _connect(outcomes: Outcomes, *arguments: Any) -> Any:
    """On a thread that can be left behind, since nothing ends Gloo's wait for a peer.

    Not on one of `_helpers`, which outlive their calls and so cannot be joined at exit.
    """
    made: futures.Future[Any] = futures.Future()

    def connect() -> None:
        try:
            made.set_result(dist.ProcessGroupGloo(*arguments))
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=connect, name=_CONNECTING, daemon=True).start()
    while not futures.wait([made], _POLL.total_seconds()).done:
        outcomes.check()
    return made.result()


@atexit.register
def _await_connecting_threads() -> None:
    """One that is in PyTorch, and wakes while Python exits, crashes the process."""
    deadline = time.monotonic() + _EXIT_GRACE
    for thread in threading.enumerate():
        if thread.name == _CONNECTING and thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))


def _devices(job: JobInfo) -> list[Any]:
    gloo = dist.ProcessGroupGloo
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [gloo.create_device(interface=name) for name in interfaces.split(",")]
    host = "127.0.0.1" if job.node_count == 1 else job.address
    # Gloo cannot tell its peers the zone of a link-local address.
    return [
        gloo.create_default_device()
        if host.startswith("fe80:")
        else gloo.create_device(hostname=host)
    ]


def _collective(name: str) -> Callable[..., _Work]:
    def start(self: GlooGroup, *arguments: Any, **options: Any) -> _Work:
        self._outcomes.check()
        self._is_busy()
        work = getattr(self._plain, name)(*arguments, **options)
        self._running.append(work)
        return _Work(work, self._outcomes)

    return start


for _name in _COLLECTIVES:
    if hasattr(dist.ProcessGroup, _name):
        setattr(GlooGroup, _name, _collective(_name))
