"""How checkpoints are named, published and pruned in a store. `roost.ft` writes their files."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from roost import _core
from roost._run.store import Store, draft_name


def step_of(name: str) -> int | None:
    """None unless that is a checkpoint's name."""
    match = re.fullmatch(r"step-([0-9]{8,18})", name)
    return int(match[1]) if match else None


def step_in(key: str) -> int | None:
    """None unless that is the key of one of the run's checkpoints."""
    return step_of(key.removeprefix("checkpoints/"))


@dataclass(frozen=True)
class CheckpointFolder:
    store: Store
    prefix: str = "checkpoints"

    @property
    def local_path(self) -> Path:
        return self.store.local.read(self.prefix)

    def key(self, step: int) -> str:
        return self._key(f"step-{step:08d}")

    def steps(self) -> list[int]:
        """The newest first."""
        steps = map(step_of, self.store.list(self.prefix))
        return sorted((step for step in steps if step is not None), reverse=True)

    def read(self, step: int) -> Path:
        return self.store.read(self.key(step))

    def draft(self, step: int, writer: int) -> Path:
        """The folder in which the ranks of that writer put their parts."""
        return self.local_path / draft_name(step, writer)

    def publish(self, draft: Path, step: int) -> bool:
        """False if another rank of the same writer has just done so."""
        try:
            self.store.write(self.key(step), draft)
        except FileNotFoundError:
            return False
        except FileExistsError:  # Another replica wrote it too.
            shutil.rmtree(draft, ignore_errors=True)
        return True

    def prune(self, keep: int, written: int, may_remove: Callable[[int], bool]) -> None:
        """On this machine: keeps the newest, and the drafts from the step just written on."""
        here = CheckpointFolder(self.store.local, self.prefix)
        for step in [*filter(may_remove, here.steps())][keep:]:
            with contextlib.suppress(OSError):
                here.store.remove(self.key(step))
        for name in here.store.list(self.prefix):
            match = re.fullmatch(r"draft-(\d+)-[0-9a-f]{16}", name)
            if match and int(match[1]) < written:
                shutil.rmtree(self.local_path / name, ignore_errors=True)

    def set_aside(self, step: int) -> None:
        """For a damaged one. Its step will be written again, and it must not count as kept."""
        name = f"damaged-{step}-{_core.random_id():016x}"
        self.store.write(self._key(name), self.read(step))
        with contextlib.suppress(ConnectionError):  # The next resume then finds it again.
            self.store.remove(self.key(step))

    def _key(self, name: str) -> str:
        return str(PurePosixPath(self.prefix, name))
