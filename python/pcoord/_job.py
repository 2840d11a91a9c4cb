"""This process as one rank."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import traceback
from ctypes import c_bool, c_uint32
from dataclasses import dataclass
from typing import Any

from . import _abi, _arguments, _helpers, _sections
from ._arguments import DEFAULT_TIMEOUT
from ._errors import ClosedError, InvalidError, check
from ._handle import Handle, create
from ._library import lib
from ._losses import Handler, Losses, Subscription
from ._memory import Owned
from ._sections import Section
from ._store import Store

_LINGER = 60.0


@dataclass(frozen=True)
class JobInfo:
    """A rank's place in one generation, as `pcoord_job_info_t` has it, with None for no rank."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    node_rank: int
    node_count: int
    attempt: int
    restarts: int
    launcher: str
    generation: int
    step: int
    donor: int | None
    stale_ranks: int
    previous_rank: int | None
    previous_world_size: int
    address: str


@dataclass(frozen=True)
class Verdict:
    """What the ranks agreed on. All false: a rank voted against, and nobody is lost."""

    commit: bool
    """Every rank voted ok: apply the step."""
    rejoin: bool
    """A rank is lost, leaving or waiting to come in: call `Job.rejoin`."""
    stop: bool
    """A rank has called `Job.request_stop`."""

    def __bool__(self) -> bool:
        raise TypeError("a Verdict is neither true nor false: test its commit, rejoin or stop")


def _rank(number: int) -> int | None:
    return None if number == _abi.NO_RANK else number


class Job(Handle):
    """Joins the job that the launcher started this process in; with none, as rank 0 of 1.

    It returns once every rank has joined. `store` is the store's address, if the launcher's is not
    to be used. A job that is still open when Python exits is closed then.
    """

    _has_run_elastic = False
    _info_at_close: JobInfo | None = None

    def __init__(self, *, store: str | None = None, timeout: float | None = DEFAULT_TIMEOUT):
        address = _arguments.optional_text(store, "store")
        options = _arguments.options(_abi.job_options_t, store=address)
        self._owned = create(lib.job_join, lib.job_destroy, (options,), timeout)
        # The callback outlasts `close` by a moment, and the handle outlasts the callback.
        address_of_job = self._owned.value
        self._losses = Losses(lambda: int(lib.job_info(address_of_job)[0].generation))
        self._owned.keeps = _abi.LossCallback(self._losses.report)
        atexit.register(self._close_at_exit)
        check(lib.job_on_peer_lost(self._owned, self._owned.keeps, None))
        # The library took the helper that joined for the thread that trains.
        self.section(None)

    def close(self, linger: float | None = _LINGER) -> None:
        """Leaves in good order, and ends the calls on the job's store and checkpoints.

        A rank that hosts the store stays until the others have left, for at most `linger` seconds.
        """
        ms = _arguments.milliseconds(linger, "linger")
        if self._losses.thread_in_handler == threading.get_ident():
            raise InvalidError("a job cannot be closed from its peer-lost handler")

        def leave(job: Owned) -> None:
            # First, so that a handler that waits in the store returns.
            lib.job_shutdown(job, ms)
            # A callback into a Python that is exiting would abort the process.
            lib.job_on_peer_lost(job, _abi.LossCallback(), None)

        with contextlib.suppress(ClosedError):
            self._info_at_close = self.info
        atexit.unregister(self._close_at_exit)
        self._close(leave)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception) and self._owned and not self._owned.is_inherited():
            # Before leaving makes the others fail, so that the launcher blames this rank.
            message = "".join(traceback.format_exception_only(type(error), error)).strip()
            lib.fail(message.replace("\0", "\\0").encode(errors="backslashreplace"))
        is_orderly = error is None or (isinstance(error, SystemExit) and not error.code)
        self.close(_LINGER if is_orderly else 0)

    def _close_at_exit(self) -> None:
        is_interactive = hasattr(sys, "ps1")
        self.__exit__(None, None if is_interactive else getattr(sys, "last_value", None), None)

    @property
    def info(self) -> JobInfo:
        """This rank's place in the present generation, or in its last once the job is closed."""
        info = self._info()
        if isinstance(info, JobInfo):
            return info
        fields = {name: getattr(info, name) for name, _ in info._fields_}
        for name in "launcher", "address":
            fields[name] = fields[name].decode()
        for name in "donor", "previous_rank":
            fields[name] = _rank(fields[name])
        return JobInfo(**fields)

    def _info(self) -> Any:
        if self._info_at_close:
            return self._info_at_close
        owned = self._pointer()
        info = lib.job_info(owned)[0]
        info.owner = owned
        return info

    @property
    def rank(self) -> int:
        """It may change at a rejoin."""
        return int(self._info().rank)

    @property
    def world_size(self) -> int:
        """It may change at a rejoin."""
        return int(self._info().world_size)

    @property
    def local_rank(self) -> int:
        """Distinct among this node's ranks, and never changed by a rejoin: it picks the GPU."""
        return int(self._info().local_rank)

    @property
    def generation(self) -> int:
        """0 at first. It rises with each rejoin or restart, not always by 1."""
        return int(self._info().generation)

    @property
    def store(self) -> Store:
        """The present generation's store. After a rejoin its calls fail, so ask again."""
        job = self._pointer()
        store = Owned(None, keeps=job)
        store.value = lib.job_store(job)
        return Store._adopt(store, is_a_jobs=True)

    def previous_rank(self, rank: int) -> int | None:
        """What a rank of this generation was in the one before; None if it has come in since."""
        return _rank(lib.job_previous_rank(self._pointer(), _arguments.unsigned(rank, "rank", 32)))

    def progress(self, step: int) -> None:
        """Tells the job that this rank is advancing, and ends a pause. Call it on every step."""
        lib.job_progress(self._pointer(), _arguments.step(step))
        _sections.note_trainer(self._mark)

    def section(self, name: str | None) -> Section:
        """From now on this rank is in the named part of its step, or with None in none.

        In a `with`, that lasts until the block ends. Call it on the thread that trains.
        """
        self._pointer()
        return Section(self._mark, _sections.encode(name))

    def _mark(self, name: bytes) -> None:
        owned = self._owned
        if owned is not None:
            lib.job_section(owned, name)

    def pause(self, duration: float | None) -> None:
        """Suspends the progress timeout for this many seconds, or until the next `progress`."""
        check(lib.job_pause(self._pointer(), _arguments.milliseconds(duration, "duration")))

    def request_stop(self) -> None:
        """Asks all ranks to stop at one step. Fit for a signal's handler, even after `close`."""
        owned = self._owned
        if owned is not None:
            lib.job_request_stop(owned)

    def should_stop(self, step: int, *, timeout: float | None = DEFAULT_TIMEOUT) -> bool:
        """After a `request_stop`, turns true at the same step on all ranks. All must call it."""
        stop = c_bool()
        self._once(lib.job_should_stop, (_arguments.step(step),), timeout, stop)
        return stop.value

    def agree(
        self, step: int, ok: bool = True, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Verdict:
        """One vote on one step, by all ranks. A lost peer is a verdict, and no error.

        After a TimeoutError, repeat the call or rejoin.
        """
        bits = c_uint32()
        _sections.note_trainer(self._mark)
        self._call(lib.job_agree, (_arguments.step(step), bool(ok)), timeout, bits, section=b"vote")
        return Verdict(
            commit=bool(bits.value & _abi.VERDICT_COMMIT),
            rejoin=bool(bits.value & _abi.VERDICT_REJOIN),
            stop=bool(bits.value & _abi.VERDICT_STOP),
        )

    def _on_helper(self, function: Any, arguments: tuple[Any, ...]) -> bool:
        if function is not lib.job_agree or not arguments[1]:
            return super()._on_helper(function, arguments)
        # A vote for a step makes its thread the one whose stack and waits the launcher shows.
        # A report of progress takes that back, but only once: it also resets the rank's idle time.
        steps = [arguments[0]]

        def take_back() -> None:
            self._poll()
            if steps:
                self.progress(steps.pop())

        try:
            return _helpers.run(lambda: check(function(self._pointer(), *arguments)), take_back)
        finally:
            with contextlib.suppress(ClosedError):
                take_back()

    def rejoin(self, step: int | None, *, timeout: float | None = None) -> bool:
        """Enters the next generation with the last step applied, or None if the state is not whole.

        False if this node is drained or the job is over: exit with 0. The launcher limits the wait.
        """
        brought = _abi.NO_STEP if step is None else _arguments.step(step)
        return self._call(lib.job_rejoin, (brought,), timeout, section=b"rejoin")

    def abort(self, code: int, message: str, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Ends the whole job, with this rank as the cause and an exit code from 1 to 255.

        The caller should then exit.
        """
        inputs = _arguments.integer(code, "code", 1, 255), _arguments.text(message, "message")
        self._once(lib.job_abort, inputs, timeout)

    def on_peer_lost(self, handler: Handler) -> Subscription:
        """Calls `handler(rank, why)` on a library thread for each loss; None is the store's rank.

        This generation's earlier losses are given to it here. There may be several handlers.
        """
        if not callable(handler):
            raise TypeError(f"handler must be callable, not {type(handler).__name__}")
        # It reads the generation, so no other thread may destroy the job meanwhile.
        _job = self._pointer()
        return self._losses.add(handler)
