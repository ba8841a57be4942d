"""The actor behind `roost.ft.Lighthouse`. It is here so that its proc need not import torch."""

from __future__ import annotations

import tempfile
from pathlib import Path

from roost._run.membership import start_lighthouse
from roost._run.store import FolderStore
from roost.actor import Actor, endpoint
from roost.actor._runtime import process
from roost.rdma._engines import listening_address


class PrivateLighthouse(Actor):
    def __init__(
        self, replicas: int, min_replicas: int, silence_timeout: float, hang_timeout: float
    ) -> None:
        self._views = tempfile.TemporaryDirectory(prefix="roost-")
        self._lighthouse = start_lighthouse(
            FolderStore(Path(self._views.name)),
            "",
            process().core.token,
            address=listening_address(),
            replicas=replicas,
            min_replicas=min_replicas,
            silence_timeout=silence_timeout,
            hang_timeout=hang_timeout,
        )

    @endpoint
    def host_and_address(self) -> tuple[str, str]:
        return process().core.host, self._lighthouse.address

    def __cleanup__(self, exception: BaseException | None) -> None:
        del self._lighthouse
        self._views.cleanup()
