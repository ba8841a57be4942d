"""Keeps files of tokens, so that data is tokenised once for all runs."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.progress import DownloadColumn, Progress

from roost._common.errors import InputError
from roost._common.options import user_path
from roost._common.output import say
from roost._launch.staging.fingerprints import sampled_digest
from roost._run.store import fsync
from roost.train._dataset.encoding import Corpus, write_tokens
from roost.train._dataset.files import DataFile
from roost.train._dataset.tokenizers import Tokenizer

_VERSION = 1  # Raise it whenever the same files could give other tokens.
_STALE_DRAFT_SECONDS = 3600
_SECONDS_BETWEEN_PROGRESS_LINES = 10


@dataclass(frozen=True)
class TokenFile:
    path: Path
    sampled_digest: str
    corpus: Corpus

    def is_intact(self) -> bool:
        return sampled_digest(self.path) == self.sampled_digest


class TokenCache:
    """The cache's entry for these files. A change to them or to the tokenizer makes it another."""

    def __init__(
        self, folder: str | None, files: Sequence[DataFile], field: str, tokenizer: Tokenizer
    ) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache")
        folder = folder or os.environ.get("ROOST_DATA_CACHE")
        self.folder = (user_path(folder) if folder else Path(home, "roost/tokens")).absolute()
        self._files, self._field, self._tokenizer = files, field, tokenizer
        self._versions = list(map(_version_of, files))
        self.size = sum(size for _, _, size, _, _ in self._versions)
        """The bytes in the data files."""
        key = json.dumps([_VERSION, field, tokenizer.identity(), self._versions])
        self._entry = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def find(self) -> TokenFile | None:
        """Returns None if the entry is missing or damaged."""
        try:
            entry = json.loads(self._entry.read_bytes())
            found = self._token_file(Corpus(**entry["corpus"]), entry["sample"])
            return found if found.is_intact() else None
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def find_or_make(self) -> TokenFile:
        self._remove_stale_drafts()
        if (found := self.find()) is not None:
            return found
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with self._entry.with_suffix(".lock").open("a") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    say("Waiting for another command, which is tokenising the same data.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                return self.find() or self._make()
        except OSError as error:
            raise InputError(
                f"cannot keep the tokens in {self.folder}: {error.strerror}; give another "
                "--data-cache"
            ) from None

    def _remove_stale_drafts(self) -> None:
        """Killed commands leave these. A draft that is in use, on any host, keeps growing."""
        for draft in self.folder.glob("[0-9a-f]" * 32 + "*.draft"):
            with contextlib.suppress(OSError):  # It is gone, or belongs to another user.
                if time.time() - draft.stat().st_mtime > _STALE_DRAFT_SECONDS:
                    draft.unlink()

    def _make(self) -> TokenFile:
        # The draft has a random name, since the lock may not reach other hosts.
        draft = self._entry.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            with draft.open("wb") as output, _progress("Tokenising", self.size) as on_read:
                corpus = write_tokens(self._files, self._field, self._tokenizer, output, on_read)
            for file, version in zip(self._files, self._versions, strict=True):
                if _version_of(file) != version:
                    raise InputError(f"{file.path} changed while it was being read; start again")
            fsync(draft)
            made = self._token_file(corpus, sampled_digest(draft))
            draft.replace(made.path)
            draft.write_text(json.dumps({"corpus": asdict(corpus), "sample": made.sampled_digest}))
            draft.replace(self._entry)
            return made
        finally:
            draft.unlink(missing_ok=True)

    def _token_file(self, corpus: Corpus, digest: str) -> TokenFile:
        """It is named for its contents, so a file of that name on another host is the same."""
        return TokenFile(self.folder / f"{corpus.sha256}.tokens", digest, corpus)


def _version_of(file: DataFile) -> tuple[str, str, int, int, int]:
    try:
        stat = file.path.stat()
    except OSError as error:
        raise InputError(f"cannot read {file.path}: {error.strerror}") from None
    path = str(file.path.absolute())
    return path, file.format.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal, and lines elsewhere. It yields a function that adds bytes."""
    is_terminal, shown_at = sys.stdout.isatty(), time.monotonic()
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), transient=True)
    task = bar.add_task(title, total=total)

    def advance(size: int) -> None:
        nonlocal shown_at
        bar.advance(task, size)
        if not is_terminal and time.monotonic() - shown_at >= _SECONDS_BETWEEN_PROGRESS_LINES:
            shown_at = time.monotonic()
            say(f"{title}: {bar.tasks[0].percentage:.0f}% of {total / 1e6:,.0f} MB")

    with bar if is_terminal else contextlib.nullcontext():
        yield advance
