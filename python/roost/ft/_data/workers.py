"""Loads batches ahead of time, in worker processes."""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
import pickle
import signal
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

import torch

from roost.ft._data.keys import ShareKey
from roost.ft._data.sources import FunctionSource

_BATCHES_AHEAD_PER_WORKER = 2
_MAX_DEATHS_FOR_A_BATCH = 3
_PR_SET_PDEATHSIG = 1


class PrefetchingSource(FunctionSource):
    """The workers are forked processes, since threads would share the random generators."""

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


_in_worker: FunctionSource


def _become_worker(data: Callable[[ShareKey], Any], parent: int) -> None:
    global _in_worker
    _in_worker = FunctionSource(data)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # By that a broken pool ends its other workers.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def _load_in_worker(key: ShareKey) -> bytes:
    # Left to itself, multiprocessing would pass each tensor through a file.
    return pickle.dumps(_in_worker.load(0, key)[0], protocol=5)
