"""Keeps the tokens of a corpus, so that they are made once for all runs."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from roost._common.options import InputError, user_path
from roost._common.output import say
from roost._launch.staging.fingerprints import sampled_digest
from roost._run.run_folder import flush
from roost.train._corpus import Corpus, write_tokens
from roost.train._files import Source
from roost.train._meter import metering
from roost.train._tokenizers import Tokenizer

_RULES = 1  # It changes whenever the same files could give other tokens.
_DEAD_DRAFT_SECONDS = 3600


@dataclass(frozen=True)
class Tokens:
    path: Path
    sample: str
    """Its sampled digest."""
    corpus: Corpus


class TokenCache:
    """One entry. Any change to a file, or to how it is read, makes that another."""

    def __init__(
        self, folder: str | None, sources: Sequence[Source], field: str, tokenizer: Tokenizer
    ) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache")
        folder = folder or os.environ.get("ROOST_DATA_CACHE")
        self.folder = (user_path(folder) if folder else Path(home, "roost/tokens")).absolute()
        self._sources, self._field, self._tokenizer = sources, field, tokenizer
        self._stamps = self._stamp_files()
        self.size = sum(stamp[2] for stamp in self._stamps)
        """Of the files, in bytes."""
        facts = json.dumps([_RULES, field, tokenizer.identity(), self._stamps])
        self._record = self.folder / f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}.json"

    def find(self) -> Tokens | None:
        try:
            record = json.loads(self._record.read_bytes())
            corpus = Corpus(**record["corpus"])
            tokens = Tokens(self._path_of(corpus), record["sample"], corpus)
            return tokens if sampled_digest(tokens.path) == tokens.sample else None
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def find_or_make(self) -> Tokens:
        self._sweep()
        if (found := self.find()) is not None:
            return found
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with self._turn():
                return self.find() or self._make()
        except OSError as error:
            raise InputError(
                f"cannot keep the tokens in {self.folder}: {error.strerror}; give another "
                "--data-cache"
            ) from None

    def _sweep(self) -> None:
        """Removes the drafts of killed commands. A live one grows with each batch, on any host."""
        for draft in self.folder.glob("[0-9a-f]" * 32 + "*.draft"):
            with contextlib.suppress(OSError):  # It is gone, or another user's.
                if time.time() - draft.stat().st_mtime > _DEAD_DRAFT_SECONDS:
                    draft.unlink()

    def _make(self) -> Tokens:
        # The name is its own, since the lock may not reach other hosts.
        draft = self._record.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            with draft.open("wb") as output, metering("Tokenising", self.size) as on_progress:
                corpus = write_tokens(
                    self._sources, self._field, self._tokenizer, output, on_progress
                )
            for before, after in zip(self._stamps, self._stamp_files(), strict=True):
                if before != after:
                    raise InputError(f"{before[0]} changed while it was being read; start again")
            flush(draft)
            tokens = Tokens(self._path_of(corpus), sampled_digest(draft), corpus)
            draft.replace(tokens.path)
            draft.write_text(json.dumps({"corpus": asdict(corpus), "sample": tokens.sample}))
            draft.replace(self._record)
            return tokens
        finally:
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._record.with_suffix(".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say("Waiting for another command, which is tokenising the same data.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _path_of(self, corpus: Corpus) -> Path:
        """By its contents, so that a file of that name on another host is the same."""
        return self.folder / f"{corpus.sha256}.tokens"

    def _stamp_files(self) -> list[tuple[str, str, int, int, int]]:
        stamps = []
        for path, form, *_ in (file for source in self._sources for file in source.files):
            try:
                facts = path.stat()
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from None
            times = facts.st_mtime_ns, facts.st_ctime_ns
            stamps.append((str(path.absolute()), form.name, facts.st_size, *times))
        return stamps
