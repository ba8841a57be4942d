"""A lighthouse for replicas that somebody else starts and restarts."""

from __future__ import annotations

import socket
import tempfile
from pathlib import Path

from roost import _core
from roost._common.addresses import EVERYWHERE, join_address, lighthouse_address, split_address
from roost._common.tokens import user_token
from roost._run.membership import start_lighthouse
from roost._run.store import FolderStore


class StandaloneLighthouse:
    def __init__(
        self,
        bind: str,
        state: Path | None,
        *,
        replicas: int,
        min_replicas: int,
        start_timeout: float,
        silence_timeout: float,
        hang_timeout: float = 300,
    ) -> None:
        host, port = split_address(bind)
        everywhere = host in EVERYWHERE
        address = join_address("*", port) if everywhere else lighthouse_address(bind)
        self._scratch = tempfile.TemporaryDirectory(prefix="roost-") if state is None else None
        folder = Path(state or getattr(self._scratch, "name", ""))
        folder.mkdir(parents=True, exist_ok=True)
        self.core: _core.Lighthouse = start_lighthouse(
            FolderStore(folder),
            "",
            _core.Token(user_token()),
            address=address,
            replicas=max(replicas, min_replicas),
            min_replicas=min_replicas,
            start_timeout=start_timeout,
            silence_timeout=silence_timeout,
            hang_timeout=hang_timeout,
        )
        port = split_address(self.core.address)[1]
        self.address = join_address(socket.gethostname() if everywhere else host, port)

    def close(self) -> None:
        del self.core
        if self._scratch is not None:
            self._scratch.cleanup()
