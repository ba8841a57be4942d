"""Turns documents into one run of tokens, a batch at a time."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from roost._common.options import InputError
from roost.train._documents import Document, documents_of
from roost.train._files import Source
from roost.train._tokenizers import Tokenizer

_BATCH_CHARACTERS = 1 << 20
_BATCH_TEXTS = 4096
# A tokenizer takes one text on one core, and needs a hundred times its size.
_SHORTEST_PIECE = 1 << 15
_LONGEST_PIECE = 1 << 18
# The usual tokenizers have no token across the first of these.
_SEAMS = [re.compile(r"(?<=\S\n)(?=\S)"), re.compile(r"(?<=\S)(?=\s)")]
_BEFORE_SPECIAL = re.compile(r"(?=[<\[])")


@dataclass(frozen=True)
class Corpus:
    tokens: int
    dtype: str
    sha256: str
    documents: int
    empty: int
    """Files and records without text, which are left out."""
    first_empty: str


def write_tokens(
    sources: Sequence[Source],
    field: str,
    tokenizer: Tokenizer,
    output: IO[bytes],
    on_progress: Callable[[int], None] = lambda read_bytes: None,
) -> Corpus:
    with ThreadPoolExecutor(1, "roost-tokenizer") as encoder:
        return _write_all(sources, field, _Writer(tokenizer, output, encoder), on_progress)


def _write_all(
    sources: Sequence[Source], field: str, writer: _Writer, on_progress: Callable[[int], None]
) -> Corpus:
    empty, first_empty, done = 0, "", 0
    for source in sources:
        before = writer.documents
        for file in source.files:
            size, count = file.path.stat().st_size if file.path.exists() else 0, 0

            def tell(fraction: float, done: int = done, size: int = size) -> None:
                on_progress(done + int(fraction * size))

            for count, document in enumerate(documents_of(file, field, tell), 1):
                if not writer.add(document):
                    empty += 1
                    place = f"record {count} of " if isinstance(document, str) else ""
                    first_empty = first_empty or f"{place}{file.path}"
            if count == 0:
                empty, first_empty = empty + 1, first_empty or str(file.path)
            done += size
        if writer.documents == before:
            split = source.files[0].split if source.files else None
            part = f"the {split.name.lower()} split of " if split else ""
            raise InputError(f"{part}--data {source.name} is empty; give files with text in them")
    writer.finish()
    digest = writer.digest.hexdigest()
    return Corpus(writer.tokens, writer.dtype.str, digest, writer.documents, empty, first_empty)


class _Writer:
    """While the encoder has one batch, the caller stores the one before and reads the next."""

    def __init__(self, tokenizer: Tokenizer, output: IO[bytes], encoder: Executor) -> None:
        self.dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
        self.digest = hashlib.sha256()
        self.tokens = 0
        self.documents = 0
        self._tokenizer = tokenizer
        self._output = output
        self._opening = np.array(tokenizer.opening, self.dtype)
        self._closing = np.array([] if tokenizer.eos is None else [tokenizer.eos], self.dtype)
        self._order: list[np.ndarray | None] = []  # None stands for the next text's tokens.
        self._texts: list[str] = []
        self._characters = 0
        self._seams = _SEAMS + [_BEFORE_SPECIAL] * tokenizer.reads_special
        self._last = self._closing  # The part that was stored last.
        self._encoder = encoder
        self._encoding: tuple[list[np.ndarray | None], Future[Sequence[ArrayLike]]] | None = None

    def add(self, document: Document) -> bool:
        """False if it has no text."""
        if isinstance(document, str):
            if not document or document.isspace():
                return False
            document = _composed(document).removeprefix("\ufeff")
            if "\r" in document:  # As in a file of its own.
                document = document.replace("\r\n", "\n").replace("\r", "\n")
            is_long = len(document) > _SHORTEST_PIECE
            pieces = _pieces([document], self._seams) if is_long else iter([document])
        else:
            pieces = _pieces(map(_composed, document), self._seams)
        has_text = False
        for piece in pieces:
            if not has_text:
                self._order.append(self._opening)
            has_text = True
            self._order.append(None)
            self._texts.append(piece)
            self._characters += len(piece)
            if self._characters >= _BATCH_CHARACTERS or len(self._texts) >= _BATCH_TEXTS:
                self._hand_over()
        if has_text:
            self._order.append(self._closing)
            self.documents += 1
        return has_text

    def finish(self) -> None:
        self._hand_over()
        self._store_encoded()

    def _hand_over(self) -> None:
        texts, encode = self._texts, self._tokenizer.encode
        following = self._order, self._encoder.submit(lambda: encode(texts) if texts else ())
        self._order, self._texts, self._characters = [], [], 0
        self._store_encoded()
        self._encoding = following

    def _store_encoded(self) -> None:
        if self._encoding is None:
            return
        order, encoded = self._encoding[0], iter(self._encoding[1].result())
        parts = [np.asarray(next(encoded), self.dtype) if p is None else p for p in order]
        if self._tokenizer.reads_special:
            parts = self._without_doubles(parts)
        tokens = np.concatenate(parts) if parts else self._opening[:0]
        self.digest.update(tokens.data)
        self._output.write(tokens.data)
        self.tokens += len(tokens)

    def _without_doubles(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """A text that spells out its own first or last token gets no second one."""
        kept, last = [], self._last
        for part in filter(len, parts):
            if last is self._opening and part.item(0) == self._tokenizer.bos:
                kept.append(part[1:])
            elif not (part is self._closing and last.item(-1) == self._tokenizer.eos):
                kept.append(part)
            last = part
        self._last = last
        return kept


def _composed(text: str) -> str:
    """Some systems save a letter and its accent apart."""
    return unicodedata.normalize("NFC", text)


def _pieces(blocks: Document, seams: list[re.Pattern[str]]) -> Iterator[str]:
    """They depend on the text alone, and not on its blocks."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _LONGEST_PIECE:
            yield text[start : (start := _seam(text, start, seams))]
        text = text[start:]
    if text:
        yield text


def _seam(text: str, start: int, seams: list[re.Pattern[str]]) -> int:
    limits = start + _SHORTEST_PIECE, start + _LONGEST_PIECE
    found = next(filter(None, (seam.search(text, *limits) for seam in seams)), None)
    return limits[1] if found is None else found.start()
