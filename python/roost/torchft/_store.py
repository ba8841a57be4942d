"""Lets the ranks of a group find each other through their TCPStore."""

from __future__ import annotations

import json
import os
import secrets
import time
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from roost.torchft import _environment

_POLL_SECONDS = 0.005


class Ranks:
    def __init__(
        self,
        rank: int | None = 0,
        size: int | None = 1,
        host: str | None = None,
        port: int | None = None,
        *,
        timeout: timedelta,
    ) -> None:
        self.rank = _environment.number("RANK", 0) if rank is None else rank
        self.size = _environment.number("WORLD_SIZE", 1) if size is None else size
        if not 0 <= self.rank < self.size:
            raise ValueError(f"there is no rank {self.rank} in a group of {self.size}")
        self._timeout = timeout
        self._broadcasts = 0
        self._store: Store | None = None
        if self.size > 1:
            host = host or os.environ.get("MASTER_ADDR")
            port = port or _environment.number("MASTER_PORT", 0)
            if not (host and port):
                raise ValueError(
                    "a group of several ranks needs its TCPStore: give store_addr and store_port, "
                    "or set MASTER_ADDR and MASTER_PORT"
                )
            self._store = TCPStore(host, port, timeout=timeout, wait_for_workers=False)

    def broadcast(self, value: Any) -> Any:
        """A store outlives restarts, so no fixed key will do: each rank draws a new ticket."""
        if self._store is None:
            return value
        self._broadcasts += 1
        store = PrefixStore(f"roost/{self._broadcasts}", self._store)
        if self.rank == 0:
            self._answer_tickets(store, value)
            return value
        receipt, value = json.loads(store.get(f"answer/{store.add('tickets', 1)}"))
        store.add(receipt, 1)
        return value

    def _answer_tickets(self, store: Store, value: Any) -> None:
        receipt, answered = secrets.token_hex(8), 0
        deadline = time.monotonic() + self._timeout.total_seconds()
        while (missing := self.size - 1 - store.add(receipt, 0)) > 0:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{missing} of this group's ranks did not call start_quorum")
            drawn = store.add("tickets", 0)
            for ticket in range(answered + 1, drawn + 1):
                store.set(f"answer/{ticket}", json.dumps([receipt, value]))
            answered = drawn
            time.sleep(_POLL_SECONDS)
