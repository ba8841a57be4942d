"""The tokens that a run trains on, and the sequences that it holds out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from roost._common.options import InputError
from roost.train._cache import TokenCache, Tokens
from roost.train._files import Data, Source
from roost.train._settings import TrainSettings
from roost.train._tokenizers import Tokenizer

_USUAL_HELD_OUT = 64
_MOST_NAMED = 3


@dataclass(frozen=True)
class Tokenized:
    train: Tokens
    validation: Tokens | None
    held_out: int
    """Sequences of `validation` if there is that, and else of `train`."""


def tokenize(data: Data, settings: TrainSettings, tokenizer: Tokenizer) -> Tokenized:
    def tokens_of(sources: list[Source]) -> Tokens:
        cache = TokenCache(settings.data_cache, sources, settings.text_field, tokenizer)
        return cache.find_or_make()

    # The smaller comes first, so that a mistake in it shows at once.
    wish = settings.validation
    validation = tokens_of(data.validation) if data.validation and wish != 0 else None
    train = tokens_of(data.train)
    if (sequences := (train.corpus.tokens - 1) // settings.seq_len) < 1:
        raise InputError(
            f"the data has {train.corpus.tokens} tokens, and one sequence needs "
            f"{settings.seq_len + 1}; give more text or a smaller --seq-len"
        )
    if validation is None:
        if wish is not None and wish >= sequences:
            raise InputError(f"--validation {wish} leaves none of the data's {sequences} sequences")
        usual = min(_USUAL_HELD_OUT, sequences // 20)
        return Tokenized(train, None, usual if wish is None else wish)
    if (targets := validation.corpus.tokens - 1) < 1:
        raise InputError("the validation split has less than two tokens; give --validation 0")
    return Tokenized(
        train, validation, min(wish or _USUAL_HELD_OUT, max(targets // settings.seq_len, 1))
    )


def describe_splits(data: Data) -> Iterator[str]:
    for what, sources in (
        ("The validation split is held out", data.validation),
        ("Test and other splits are left out", data.left_out),
        ("Files that are not the dataset's data are skipped", data.skipped),
    ):
        if paths := [file.path for source in sources for file in source.files]:
            rest = f" and {len(paths) - _MOST_NAMED:,} more" * (len(paths) > _MOST_NAMED)
            yield f"{what}: {', '.join(map(str, paths[:_MOST_NAMED]))}{rest}"
