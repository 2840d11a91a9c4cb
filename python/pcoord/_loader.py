"""Epochs of batches from token files."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Union

from . import _abi, _arguments
from ._arguments import DEFAULT_TIMEOUT, positive_or_default, unsigned
from ._batch import Batch
from ._errors import InvalidError, check
from ._handle import Handle, create
from ._helpers import POLL_MS
from ._library import lib
from ._memory import Owned

_PLACES = {"after": _abi.DELIMITER_AFTER, "before": _abi.DELIMITER_BEFORE}
_GRACE_MS = 1000


@dataclass(frozen=True)
class Tokens:
    """A data set of token files: llm.c's, Megatron's, NumPy's, or ones with no header."""

    path: str | os.PathLike[str]
    """A file, a glob of shards, or the prefix of a Megatron .bin and .idx."""
    weight: float = 0.0
    """Its share of the samples; 0 in all of them: by size."""
    token_size: int | None = None
    """1, 2 or 4; needed only for a file with no header."""
    delimiter: int | None = None
    """The end-of-text token, which marks documents in place of an index."""
    delimiter_place: Literal["after", "before"] | None = None
    """Whether the delimiter is the last token of each document, or the first."""


_Dataset = Union[Tokens, str, "os.PathLike[str]"]


def _describe(dataset: _Dataset) -> _abi.tokens_t:
    tokens = dataset if isinstance(dataset, Tokens) else Tokens(dataset)
    place = tokens.delimiter_place
    if (tokens.delimiter is None) != (place is None):
        raise InvalidError("give both delimiter and delimiter_place, or neither")
    return _arguments.options(
        _abi.tokens_t,
        path=_arguments.path(tokens.path, "path"),
        weight=tokens.weight,
        token_size=positive_or_default(tokens.token_size, "token_size", 32),
        delimiter=unsigned(tokens.delimiter or 0, "delimiter", 32),
        delimiter_place=0
        if place is None
        else _arguments.choice(place, "delimiter_place", _PLACES),
    )


class Loader(Handle):
    """Reads token files on threads of the library. `tokens` is a data set, or several to mix.

    The other arguments are the options and flags of `pcoord_loader_create`, and None is the
    library's default. After `start` or `seek`, iterating gives the rest of the epoch.
    """

    def __init__(
        self,
        tokens: _Dataset | Sequence[_Dataset],
        *,
        sequence_length: int,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        no_repeat: bool = False,
        documents: bool = False,
        pack: bool = False,
        seed: int = 0,
        workers: int | None = None,
        depth: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._has_share = rank is not None and world_size is not None
        datasets = [tokens] if isinstance(tokens, (Tokens, str, os.PathLike)) else tokens
        described = [ctypes.pointer(_describe(dataset)) for dataset in datasets]
        flags = {
            _abi.LOADER_SHUFFLE: shuffle,
            _abi.LOADER_DROP_LAST: drop_last,
            _abi.LOADER_NO_REPEAT: no_repeat,
            _abi.LOADER_DOCUMENTS: documents,
            _abi.LOADER_PACK: pack,
        }
        pool = _arguments.options(
            _abi.pool_options_t,
            seed=unsigned(seed, "seed", 64),
            workers=positive_or_default(workers, "workers", 32),
            depth=positive_or_default(depth, "depth", 32),
        )
        options = _arguments.options(
            _abi.loader_options_t,
            pool=ctypes.pointer(pool),
            tokens=(ctypes.POINTER(_abi.tokens_t) * (len(described) + 1))(*described),
            sequence_length=unsigned(sequence_length, "sequence_length", 32),
            batch_size=positive_or_default(batch_size, "batch_size", 32),
            global_batch_size=positive_or_default(global_batch_size, "global_batch_size", 64),
            rank=unsigned(rank or 0, "rank", 32),
            world_size=positive_or_default(world_size, "world_size", 32),
            flags=sum(flag for flag, is_set in flags.items() if is_set),
        )
        self._owned = create(lib.loader_create, lib.loader_destroy, (options,), timeout)

    def close(self) -> None:
        """Ends the loader's threads and calls. Batches that are held stay valid."""
        self._close(lambda loader: lib.loader_shutdown(loader, _GRACE_MS))

    def start(self, epoch: int, first_batch: int = 0) -> None:
        """Begins an epoch, and drops the rest of the present one."""
        if not self._has_share:  # By default, every rank would get the same samples.
            raise InvalidError("start needs the loader's rank and world_size: give both, or seek")
        place = unsigned(epoch, "epoch", 64), unsigned(first_batch, "first_batch", 64)
        check(lib.loader_start(self._pointer(), *place))

    def seek(self, epoch: int, step: int, rank: int, world_size: int) -> None:
        """As `start`, at a step and as this rank of this many. Call it after each rejoin."""
        place = unsigned(epoch, "epoch", 64), unsigned(step, "step", 64)
        share = unsigned(rank, "rank", 32), unsigned(world_size, "world_size", 32)
        check(lib.loader_seek(self._pointer(), *place, *share))
        self._has_share = True

    def next(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Batch | None:
        """The next batch, or None at the epoch's end."""
        ms, batch, start = (
            _arguments.milliseconds(timeout),
            Owned(lib.batch_release),
            time.monotonic(),
        )
        # Short waits, and no helper, which would take the batch after an interrupt.
        while True:
            left = (
                POLL_MS + 1 if ms == _abi.FOREVER else ms - int((time.monotonic() - start) * 1000)
            )
            status = lib.loader_next(self._pointer(), max(0, min(left, POLL_MS)), batch)
            if status != _abi.ERR_TIMEOUT or left <= POLL_MS:
                return Batch(batch) if check(status) else None

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.next, None)

    def _count(self, function: Any, *inputs: int) -> int:
        count = ctypes.c_uint64()
        check(function(self._pointer(), *inputs, count))
        return count.value

    def batches(self) -> int:
        """The batches in an epoch, the same on every rank."""
        return self._count(lib.loader_batches)

    def steps(self) -> int:
        """The steps in an epoch."""
        return self._count(lib.loader_steps)

    def samples(self, dataset: int = 0) -> int:
        """The samples in one data set."""
        return self._count(lib.loader_samples, unsigned(dataset, "dataset", 32))
