"""Where a run keeps its files: one interface, and the back end for a folder."""

from __future__ import annotations

import abc
import contextlib
import errno
import os
import shutil
from pathlib import Path

from roost import _core
from roost._common.private_files import save_private
from roost._run.lease import LeaseTaken


class Store(abc.ABC):
    """The files of one run, by keys such as `checkpoints/step-00000100`.

    A key names a file or a whole folder. Content goes in and out as paths on this machine, since
    that is what torch and transformers read and write. Any thread may call, and so may several
    processes that each have a store of their own for the same run. Failures are `OSError`s.
    """

    local: FolderStore
    """The folder on this machine that has the drafts, and what has been read or written here."""

    @abc.abstractmethod
    def read(self, key: str) -> Path:
        """A path on this machine with the key's content. It does not exist if the key does not."""

    @abc.abstractmethod
    def write(self, key: str, content: Path | bytes) -> None:
        """Makes the content appear whole or not at all. A path must lie in `local`, and is moved.

        A file is replaced, but a folder that exists raises FileExistsError. The write may stay on
        this machine until `flush`, so that training never waits for a network.
        """

    @abc.abstractmethod
    def list(self, key: str) -> list[str]:
        """The names in a folder, sorted."""

    @abc.abstractmethod
    def remove(self, key: str) -> None:
        """Nobody sees a part of it meanwhile. A key that does not exist is no error."""

    @abc.abstractmethod
    def load(self, key: str) -> tuple[int, bytes]:
        """The version and content of a key that `compare_and_swap` writes. The first is 0."""

    @abc.abstractmethod
    def compare_and_swap(self, key: str, expected: int, content: bytes) -> bool:
        """Writes the next version, unless somebody else has written since the expected one."""

    def is_flushed(self) -> bool:
        """Whether other machines see all that has been written on this one."""
        return True

    def flush(self) -> dict[str, OSError]:
        """Waits until they do. Returns the keys that failed, which the next call tries again."""
        return {}

    def check_owner(self) -> None:  # noqa: B027
        """Raises LeaseTaken if it is known here that another job has taken the run over."""


class FolderStore(Store):
    """`owner_file` is a key that exists until another job takes the folder over."""

    def __init__(self, root: Path, owner_file: str | None = None) -> None:
        self.root, self.local = root, self
        self._owner_file = owner_file

    def read(self, key: str) -> Path:
        return self.root / key

    def write(self, key: str, content: Path | bytes) -> None:
        self.check_owner()
        target = self.root / key
        if isinstance(content, bytes):
            save_private(target, content)
        elif content != target:
            target.parent.mkdir(parents=True, exist_ok=True)
            fsync(content)
            try:
                content.rename(target)
            except OSError as error:
                if error.errno == errno.ENOTEMPTY:
                    raise FileExistsError(errno.EEXIST, "it exists", str(target)) from None
                raise
            fsync(target.parent)

    def list(self, key: str) -> list[str]:
        try:
            return sorted(path.name for path in (self.root / key).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove(self, key: str) -> None:
        self.check_owner()
        path = self.root / key
        with contextlib.suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path.rename(path.with_name(draft_name())), ignore_errors=True)
            else:
                path.unlink()

    def load(self, key: str) -> tuple[int, bytes]:
        return _core.VersionedFolder(bytes(self.root / key)).load()

    def compare_and_swap(self, key: str, expected: int, content: bytes) -> bool:
        return _core.VersionedFolder(bytes(self.root / key)).compare_and_swap(expected, content)

    def check_owner(self) -> None:
        if self._owner_file is None:
            return
        try:
            (self.root / self._owner_file).open("rb").close()  # Unlike stat, this asks NFS.
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE) and self.root.is_dir():
                raise LeaseTaken(f"another job has taken over {self.root}") from None


def draft_name(step: int = 0, writer: int | None = None) -> str:
    """For a folder that is not whole. One of step 0 is being removed, or belongs to no step."""
    return f"draft-{step}-{_core.random_id() if writer is None else writer:016x}"


def fsync(*paths: Path) -> None:
    """Waits until these files, or the entries of these folders, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
