"""Where a share's batch comes from: a function of its number, or a stream."""

from __future__ import annotations

import collections
import ctypes
import itertools
import multiprocessing
import os
import pickle
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from roost.ft._fingerprints import fingerprint
from roost.ft._positions import Kind, Positions
from roost.ft._seeds import derive_seed, seed_generators
from roost.ft._snapshot import References
from roost.ft._tensors import full_digest
from roost.ft._variables import reach

_BATCHES_AHEAD_PER_WORKER = 2
_CHECKED_LOADS = 2
_MAX_DEATHS_FOR_A_BATCH = 3
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ShareKey:
    """All that a share's batch may depend on."""

    number: int
    """Counts the shares of the whole run, from 0."""
    data_rank: int
    seed: int
    """Derived from the run's seed and the other two."""
    data_ranks: int = 1


@dataclass(frozen=True)
class StreamKey:
    """Names one of the `slots * data_ranks` streams of a job."""

    slot: int
    slots: int
    data_rank: int
    data_ranks: int
    seed: int


class Source:
    """Gives no batches, for a loop that makes its own."""

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        """The batch, and the cursor to commit with it."""
        return None, None

    def expect(self, keys: Iterable[ShareKey]) -> None:
        """These are likely to be loaded next, in this order."""

    def commit(self, slot: int, cursor: Any) -> None:
        pass


class Function(Source):
    def __init__(self, data: Callable[[ShareKey], Any]) -> None:
        self._data = data
        self._loads = 0

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        self._loads += 1
        if self._loads > _CHECKED_LOADS:
            return self._call(key), None
        positions = Positions(reach([("data", self._data)]))
        batch = self._call(key)
        # It may have been seeded from the key, or have skipped ahead to it.
        label = positions.first_moved(Kind.ANY)
        if label is not None and _digest(batch) != _digest(batch := self._call(key)):
            raise RuntimeError(
                f"data draws from `{label}`, and so gives two batches for one key. Every replica "
                "would train on the same draws; make the batch from key.number and key.seed "
                "alone, or give the Replica streams"
            )
        return batch, None

    def _call(self, key: ShareKey) -> Any:
        seed_generators(key.seed)
        return self._data(key)


def _digest(batch: Any) -> object:
    """Beside tensors, a batch may have such values as the time that it took to load."""
    tensors, values = fingerprint(batch, References(), in_full=True)
    return values if tensors == full_digest([]) else tensors


class Prefetched(Function):
    """Loads in forked processes, since the random generators of threads would mix."""

    def __init__(self, data: Callable[[ShareKey], Any], workers: int) -> None:
        super().__init__(data)
        self._depth = workers * _BATCHES_AHEAD_PER_WORKER + 1
        self._workers = workers
        self._ahead: dict[ShareKey, Future[bytes]] = {}
        self._start_workers()

    def expect(self, keys: Iterable[ShareKey]) -> None:
        ahead = {key: self._take(key) for key in dict.fromkeys(itertools.islice(keys, self._depth))}
        for unwanted in self._ahead.values():
            unwanted.cancel()
        self._ahead = ahead

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        # The first failure may be older than this batch, and one worker's death fails all.
        for _ in range(1 + _MAX_DEATHS_FOR_A_BATCH):
            try:
                return pickle.loads(self._take(key).result()), None
            except BrokenExecutor:
                self._stop_workers()
                self._start_workers()
        raise RuntimeError(
            f"the workers died {_MAX_DEATHS_FOR_A_BATCH} times while loading share {key.number}; "
            "look for a crash in `data` with workers=0, or for a lack of memory"
        )

    def _start_workers(self) -> None:
        self._ahead.clear()
        fork = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(
            self._workers, fork, _become_worker, (self._data, os.getpid())
        )
        self._pool.submit(int)  # Forks now, when there is the least memory to share.
        self._stop_workers = weakref.finalize(self, self._pool.shutdown, False, cancel_futures=True)

    def _take(self, key: ShareKey) -> Future[bytes]:
        if key in self._ahead:
            return self._ahead.pop(key)
        try:
            return self._pool.submit(_load_in_worker, key)
        except BrokenExecutor as error:
            failed: Future[bytes] = Future()
            failed.set_exception(error)
            return failed


_in_worker: Function


def _become_worker(data: Callable[[ShareKey], Any], parent: int) -> None:
    global _in_worker
    _in_worker = Function(data)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # By that a broken pool ends its other workers.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def _load_in_worker(key: ShareKey) -> bytes:
    # Left to itself, multiprocessing would pass each tensor through a file.
    return pickle.dumps(_in_worker.load(0, key)[0], protocol=5)


class Streams(Source):
    """A cursor is how many batches a slot has given, and any pickled state of its stream."""

    def __init__(
        self, factory: Callable[[StreamKey], Any], slots: int, seed: int, cursors: dict[int, Any]
    ) -> None:
        self._factory = factory
        self._slots = slots
        self._seed = seed
        self._cursors = cursors
        self._open: dict[int, tuple[int, Any, Iterator[Any]]] = {}

    def load(self, slot: int, key: ShareKey) -> tuple[Any, Any]:
        position, saved = self._cursors.get(slot, (0, None))
        seed = derive_seed(self._seed, "stream", slot, key.data_rank)
        reached, stream, batches = self._open.get(slot, (position + 1, None, iter(())))
        if reached > position or (reached < position and saved is not None):
            seed_generators(seed)
            stream = self._factory(
                StreamKey(slot, self._slots, key.data_rank, key.data_ranks, seed)
            )
            if saved is not None:
                stream.load_state_dict(pickle.loads(saved))
            reached, batches = 0 if saved is None else position, iter(stream)

        def draw(index: int) -> Any:
            seed_generators(derive_seed(seed, index))
            try:
                return next(batches)
            except StopIteration:
                raise RuntimeError(
                    f"the stream of slot {slot} ended after {index} batches; make it start over, "
                    "or take fewer steps"
                ) from None

        (batch,) = collections.deque(map(draw, range(reached, position + 1)), maxlen=1)
        self._open[slot] = (position + 1, stream, batches)
        saves = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        return batch, (position + 1, pickle.dumps(stream.state_dict()) if saves else None)

    def commit(self, slot: int, cursor: Any) -> None:
        self._cursors[slot] = cursor


def spread(count: int, slots: int) -> Sequence[int]:
    """The slots that a step of fewer shares uses, so that all replicas have about as many."""
    return range(slots) if count == slots else [index * slots // count for index in range(count)]
