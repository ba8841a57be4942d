"""Encodes the documents of some files into one stream of tokens, in bounded memory."""

from __future__ import annotations

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from roost._common.errors import InputError
from roost.train._dataset.files import DataFile
from roost.train._dataset.readers.documents import Document, read_documents
from roost.train._dataset.tokenizers import Tokenizer

_BATCH_CHARACTERS = 1 << 20
_BATCH_TEXTS = 4096
# A tokenizer encodes a text on one core, in a hundred times its size, so a long text is cut into
# pieces. Where it is cut can change its tokens, so stored runs depend on these four values.
_SHORTEST_PIECE = 1 << 15
_LONGEST_PIECE = 1 << 18
# The best place comes first: the usual tokenizers have no token that spans it.
_PLACES_TO_CUT = [re.compile(r"(?<=\S\n)(?=\S)"), re.compile(r"(?<=\S)(?=\s)")]
_BEFORE_SPECIAL_TOKEN = re.compile(r"(?=[<\[])")

_Item = str | np.ndarray
"""A piece of a document's text, or the special tokens at its beginning or end."""


@dataclass
class Corpus:
    """Describes a stream of tokens, and the documents that went into it."""

    dtype: str
    tokens: int = 0
    sha256: str = ""
    documents: int = 0
    empty: int = 0
    """The number of files and records without text, which are left out."""
    first_empty: str = ""

    def count_empty(self, place: str) -> None:
        self.empty += 1
        self.first_empty = self.first_empty or place


def write_tokens(
    files: Sequence[DataFile],
    field: str,
    tokenizer: Tokenizer,
    output: IO[bytes],
    on_read: Callable[[int], None] = lambda size: None,
) -> Corpus:
    """Writes the files' tokens. `on_read` is called with each further number of bytes read."""
    corpus, digest = Corpus("<u2" if tokenizer.size <= 2**16 else "<u4"), hashlib.sha256()
    places = _PLACES_TO_CUT + [_BEFORE_SPECIAL_TOKEN] * tokenizer.reads_special
    joiner = _Joiner(tokenizer, corpus.dtype)
    documents = _documents(files, field, places, corpus, on_read)
    with ThreadPoolExecutor(1, "roost-tokenizer") as thread:
        batches = (
            (items, thread.submit(tokenizer.encode, texts))
            for items, texts in _batches(documents, joiner.begin, joiner.end)
        )
        # While the thread encodes one batch, this one stores the batch before and reads the next.
        for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
            assert batch is not None
            tokens = joiner.join(batch[0], batch[1].result())
            digest.update(tokens.data)
            output.write(tokens.data)
            corpus.tokens += len(tokens)
    corpus.sha256 = digest.hexdigest()
    return corpus


def _documents(
    files: Sequence[DataFile],
    field: str,
    places: list[re.Pattern[str]],
    corpus: Corpus,
    on_read: Callable[[int], None],
) -> Iterator[Iterable[str]]:
    """Yields the pieces of each document that has any text, and counts all in `corpus`."""
    for source, group in itertools.groupby(files, lambda file: file.source):
        before, its_files = corpus.documents, list(group)
        for file in its_files:
            number = 0
            for number, document in enumerate(read_documents(file, field, on_read), 1):
                if (pieces := _pieces(document, places)) is not None:
                    corpus.documents += 1
                    yield pieces
                else:
                    record = f"record {number} of " if isinstance(document, str) else ""
                    corpus.count_empty(f"{record}{file.path}")
            if number == 0:
                corpus.count_empty(str(file.path))
        if corpus.documents == before:
            split = its_files[0].split
            part = f"the {split.name.lower()} split of " if split else ""
            raise InputError(f"{part}--data {source} is empty; give files with text in them")


def _pieces(document: Document, places: list[re.Pattern[str]]) -> Iterable[str] | None:
    """Returns None if there is no text. NFC joins the accents that some systems save apart."""
    if not isinstance(document, str):
        pieces = _cut((unicodedata.normalize("NFC", block) for block in document), places)
        return itertools.chain([first], pieces) if (first := next(pieces, "")) else None
    if not document or document.isspace():
        return None
    # A record's text gets the same treatment as if it were a file of its own.
    text = unicodedata.normalize("NFC", document).removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _cut([text], places) if len(text) > _LONGEST_PIECE else (text,)


def _cut(blocks: Iterable[str], places: list[re.Pattern[str]]) -> Iterator[str]:
    """The pieces depend on the text alone, and not on how it is divided into blocks."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _LONGEST_PIECE:
            first, last = start + _SHORTEST_PIECE, start + _LONGEST_PIECE
            found = next(filter(None, (place.search(text, first, last) for place in places)), None)
            end = last if found is None else found.start()
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _batches(
    documents: Iterable[Iterable[str]], begin: np.ndarray, end: np.ndarray
) -> Iterator[tuple[list[_Item], list[str]]]:
    """Yields the items of each batch, and the texts among them, of which it has at least one."""
    items: list[_Item] = []
    texts: list[str] = []
    characters = 0
    for pieces in documents:
        items.append(begin)
        for piece in pieces:
            if characters >= _BATCH_CHARACTERS or len(texts) >= _BATCH_TEXTS:
                yield items, texts
                items, texts, characters = [], [], 0
            items.append(piece)
            texts.append(piece)
            characters += len(piece)
        items.append(end)
    if texts:
        yield items, texts


class _Joiner:
    """Joins the encoded texts of one batch after another with the special tokens between them."""

    def __init__(self, tokenizer: Tokenizer, dtype: str) -> None:
        self._tokenizer = tokenizer
        self.begin = np.array(tokenizer.prefix, dtype)
        self.end = np.array([] if tokenizer.eos is None else [tokenizer.eos], dtype)
        self._last = self.end  # The part that came last, which may be in an earlier batch.

    def join(self, items: list[_Item], encoded: Iterable[ArrayLike]) -> np.ndarray:
        ids, dtype = iter(encoded), self.end.dtype
        parts = [np.asarray(next(ids), dtype) if isinstance(i, str) else i for i in items]
        if self._tokenizer.reads_special:
            parts = list(self._without_doubles(parts))
        return np.concatenate(parts or [self.end[:0]])

    def _without_doubles(self, parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """A text that spells out its own first or last special token gets no second one."""
        for part in filter(len, parts):
            if self._last is self.begin and part.item(0) == self._tokenizer.bos:
                yield part[1:]
            elif not (part is self.end and self._last.item(-1) == self._tokenizer.eos):
                yield part
            self._last = part
