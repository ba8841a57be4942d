"""Tells whether a replica's state has changed, or differs from another's, and where."""

from __future__ import annotations

from collections.abc import Callable

import torch

from roost.ft._seeds import seed_generators
from roost.ft._state.fingerprints import Fingerprints, fingerprint
from roost.ft._state.registered import RegisteredState, is_module
from roost.ft._state.snapshot import Versions
from roost.ft._tensors import is_plain


def fingerprints(state: RegisteredState, in_full: bool, with_buffers: bool = True) -> Fingerprints:
    """Returns one for each entry, by its label. Unless `in_full`, large tensors are sampled."""
    entries = state.labelled_contents()
    for label in (state.label(name) for name, each in state.objects.items() if is_module(each)):
        entries |= {f"{label}.{key}": value for key, value in entries.pop(label).items()}
    entries = {**state.model.state_dict(), **entries, **state.loose_parameters()}
    if with_buffers:
        entries["the set of frozen parameters"] = set(state.parameters.frozen())
    else:
        copied, recoverable = state.buffers.addresses()
        addresses, names = copied | recoverable.keys(), state.buffers.names()
        entries = {
            label: each
            for label, each in entries.items()
            if label not in names
            if not (torch.is_tensor(each) and is_plain(each) and each.data_ptr() in addresses)
        }
    return {label: fingerprint(each, state.references, in_full) for label, each in entries.items()}


def fingerprints_of_plain_objects(state: RegisteredState) -> Fingerprints:
    """Returns one for each, in full, by its name."""
    contents = state.contents(state.plain_objects())
    return {name: fingerprint(each, state.references, True) for name, each in contents.items()}


def volatile_labels(state: RegisteredState) -> set[str]:
    """Finds the entries that hold the time or a global generator's state, by seeding those."""
    seed_generators(0)
    first = fingerprints(state, in_full=False)
    seed_generators(1)
    return {label for label, _ in first.items() - fingerprints(state, in_full=False).items()}


def watch_all(state: RegisteredState, in_full: bool) -> Callable[[], bool]:
    """Returns a function that tells whether anything has changed since this call."""

    def look() -> object:
        extras = fingerprint(state.extras(), state.references, in_full)
        return fingerprints(state, in_full), extras

    before, versions = look(), Versions(state.snapshot().aliased)
    return lambda: versions.first_changed() is not None or look() != before


def watch_except_buffers(state: RegisteredState) -> Callable[[], str | None]:
    """Returns a function that names an entry which has changed. It may seed the generators."""
    before = fingerprints(state, in_full=False, with_buffers=False)

    def first_change() -> str | None:
        after = fingerprints(state, in_full=False, with_buffers=False)
        changed = [label for label in before | after if before.get(label) != after.get(label)]
        volatile = volatile_labels(state) if changed else set()
        return next((label for label in changed if label not in volatile), None)

    return first_change
