"""Keeps the modules' buffers, such as batch norm's statistics, the same on all replicas.

A forward pass changes buffers, and replicas compute different shares. So what each share did to
them is undone, and after the commit all replicas apply what the step's first share did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _NormBase

from roost.ft._state.attributes import AttributeKey, Attributes
from roost.ft._tensors import (
    as_bytes,
    dense_strides,
    from_builtins,
    is_plain,
    to_builtins,
    to_bytearray,
    version_of,
)

_SMALL_BYTES = 64 << 10
_MAX_BACKUP_BYTES = 1 << 30
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class BufferView(NamedTuple):
    """A buffer, and the memory that it had when it was found."""

    tensor: torch.Tensor
    data: torch.Tensor
    view: torch.Tensor

    def is_still(self, buffer: torch.Tensor | None) -> bool:
        is_there = buffer is self.tensor and self.tensor.data_ptr() == self.data.data_ptr()
        return is_there and self.tensor.shape == self.data.shape


class Watched(NamedTuple):
    """A buffer that is not expected to change, with its bytes on the host if there is room."""

    tensor: torch.Tensor | None
    version: int
    held: BufferView | None = None
    backup: torch.Tensor | None = None

    def is_untouched(self, buffer: torch.Tensor | None) -> bool:
        is_there = buffer is self.tensor if self.held is None else self.held.is_still(buffer)
        return is_there and version_of(buffer) == self.version

    def has_its_bytes(self) -> bool:
        if self.held is None or self.backup is None:
            return True
        return torch.equal(self.held.view.cpu(), self.backup)

    def as_it_was(self) -> torch.Tensor:
        assert self.held is not None
        assert self.backup is not None
        data = self.held.data
        raw = self.backup
        if version_of(self.tensor) == self.version:
            raw = self.held.view.to("cpu", copy=True)
        return raw.view(data.dtype).as_strided(data.shape, data.stride())


def _no_changes() -> dict[AttributeKey, Any]:
    return {}


@dataclass
class BufferChanges:
    buffers: dict[AttributeKey, bytearray | tuple[Any, ...] | None] = field(default_factory=dict)
    """The new bytes of one that was changed in place, and else the whole new tensor."""
    attributes: dict[AttributeKey, Any] = field(default_factory=dict)
    """Those that changed along with a buffer, like a flag that says that it is filled."""

    def __bool__(self) -> bool:
        return bool(self.buffers)

    def with_those_of(self, own: BufferChanges, names: Collection[str]) -> BufferChanges:
        """Returns these changes, with `own` in their place for the buffers of those names."""
        theirs = {p: new for p, new in self.buffers.items() if _name_of(p) not in names}
        ours = {p: new for p, new in own.buffers.items() if _name_of(p) in names}
        return BufferChanges(theirs | ours, self.attributes)


class BufferCopy(NamedTuple):
    held: dict[AttributeKey, BufferView]
    contents: torch.Tensor
    others: dict[str, object]
    """The other attributes of the modules that may have caches."""

    def split(self, contents: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(contents, [each.view.nbytes for each in self.held.values()])


class Buffers:
    """Small buffers, and those that a share has been seen to change, are copied before each share.

    Those are compared by value, since batch norm's kernels and `.data` leave a tensor's version as
    it is. The rest are mostly constants, and are only watched.
    """

    def __init__(self, modules: Mapping[str, torch.nn.Module], attributes: Attributes) -> None:
        self._modules = modules
        self._attributes = attributes
        self._places = [
            (name, key)
            for name, module in sorted(modules.items())
            for key in sorted(module._buffers.keys())  # A scripted module has no dict.
        ]
        self._changing = {place for place in self._places if _is_norm(modules[place[0]])}
        self.ever_changed: set[AttributeKey] = set()
        """By a commit. A change through `.data` is looked for only in these, and in first steps."""
        self._in_state: set[AttributeKey] = set()  # A state_dict may not restore these.
        self._forms = {place: _form_of(self._at(place)) for place in self._places}
        self._held: dict[
            AttributeKey, BufferView
        ] = {}  # Making the views would cost more than all else.
        self._watched: dict[AttributeKey, Watched] = {}
        self._caches: set[AttributeKey] = set()
        self._caching = {name for name, each in modules.items() if each._non_persistent_buffers_set}

    def addresses(self) -> tuple[set[int], dict[int, Callable[[], torch.Tensor]]]:
        """Tells a Snapshot which buffers to copy, and how to recover the others later."""
        self._find()
        recoverable: dict[int, Callable[[], torch.Tensor]] = {
            each.held.view.data_ptr(): each.as_it_was
            for each in self._watched.values()
            if each.held is not None and each.backup is not None
        }
        return {each.view.data_ptr() for each in self._held.values()}, recoverable

    def names(self) -> set[str]:
        return set(map(_name_of, self._places))

    def by_name(self) -> dict[str, torch.Tensor]:
        return {_name_of(p): each for p in self._places if (each := self._at(p)) is not None}

    def state(self) -> dict[AttributeKey, torch.Tensor | None]:
        return {place: self._at(place) for place in sorted(self._in_state)}

    def restore(
        self, state: Mapping[AttributeKey, torch.Tensor | None], changed: Collection[AttributeKey]
    ) -> None:
        self.ever_changed = self._forms.keys() & changed
        self._changing |= self.ever_changed
        for place, value in state.items():
            if place in self._forms:
                self._assign(place, value)

    def read(self, in_full: bool = False) -> BufferCopy:
        """Copies the buffers. With `in_full`, a change shows even if it went through `.data`."""
        self._find()
        if stale := [
            p for p, each in self._watched.items() if in_full and not each.has_its_bytes()
        ]:
            self._changing.update(stale)
            self._find()
        others: dict[str, object] = {n: self._attributes.others_of(n) for n in self._caching}
        return BufferCopy(self._held, _joined([each.view for each in self._held.values()]), others)

    def changed_in_place(self, before: BufferCopy) -> BufferChanges:
        """Returns the changes, and does not undo them."""
        changed = self._changed(before)().items()
        return BufferChanges({p: raw for p, raw in changed if before.held[p].is_still(self._at(p))})

    def undo_changes(
        self, before: BufferCopy, report: bool, in_full: bool = False
    ) -> tuple[Callable[[], BufferChanges], bool]:
        """Returns the changes, if it is to `report` them, and whether a module's mode changed.

        On a GPU, asking for the changes waits for the share.
        """
        numbers = self._attributes.changes_of_forward(in_full)
        beside = {name for name, key in numbers if key != "training"}
        touched = self._touched(before, bool(beside), in_full)
        changed = self._changed(before) if report or beside else _no_changes
        moved = {p: each for p, each in before.held.items() if not each.is_still(self._at(p))}
        owners = {name for name, _ in [*touched, *moved, *changed()]} if beside else set()
        undone = {p: old for p, old in numbers.items() if p[0] in owners and p[1] != "training"}
        replaced: dict[AttributeKey, Any] = {}
        for place in [*touched, *moved] if report else ():
            replaced[place] = None if (now := self._at(place)) is None else to_builtins(now)
        attributes = self._attributes.values_of(undone)

        def changes() -> BufferChanges:
            return BufferChanges(changed() | replaced, attributes) if report else BufferChanges()

        self._attributes.assign(undone, as_state=False)
        for place, each in touched.items():
            self._put_back(place, each.held)
            if each.held is not None and each.backup is not None:
                each.held.view.copy_(each.backup)
        for place, held in moved.items():
            self._put_back(place, held)
        if before.held:
            views = [each.view for each in before.held.values()]
            torch._foreach_copy_(views, before.split(before.contents))  # type: ignore[arg-type]
        return changes, any(key == "training" for _, key in numbers)

    def apply(self, changes: BufferChanges, gpu: torch.device) -> None:
        if changes:
            self._find()
        self.ever_changed.update(changes.buffers)
        views, raws = [], []
        for place, new in changes.buffers.items():
            if not isinstance(new, bytearray):
                self._assign(place, new and from_builtins(new, gpu))
                continue
            held = self._held.get(place) or self._watched[place].held
            if held is not None and held.view.nbytes == len(new):
                views.append(held.view)
                raws.append(new)
                self._changing.add(place)
                if not self._is_persistent(place):
                    self._in_state.add(place)
        if views:
            joined = torch.frombuffer(bytearray().join(raws), dtype=torch.uint8)
            torch._foreach_copy_(
                views, joined.to(views[0].device).split_with_sizes(list(map(len, raws)))
            )
        self._attributes.assign(changes.attributes)

    def _at(self, place: AttributeKey) -> torch.Tensor | None:
        buffers = self._modules[place[0]]._buffers
        return buffers[place[1]] if place[1] in buffers else None  # noqa: SIM401

    def _is_persistent(self, place: AttributeKey) -> bool:
        return place[1] not in self._modules[place[0]]._non_persistent_buffers_set

    def _assign(self, place: AttributeKey, value: Any) -> None:
        now = self._at(place)
        if not self._is_persistent(place) or _form_of(value) != self._forms[place]:
            self._in_state.add(place)
        if now is not None and _form_of(now) == _form_of(value) and _is_dense(now):
            now.data.copy_(value)
            self._changing.add(place)
        else:
            self._modules[place[0]]._buffers[place[1]] = None if value is None else value.clone()

    def _find(self) -> None:
        held, watched = self._held, self._watched
        self._held, self._watched = {}, {}
        for place in self._places:
            buffer = self._at(place)
            is_changing = place in self._changing
            if place in held and held[place].is_still(buffer):
                self._held[place] = held[place]
            elif place in watched and watched[place].is_untouched(buffer) and not is_changing:
                self._watched[place] = watched[place]
            else:
                self._take_in(place, buffer, is_changing)

    def _take_in(self, place: AttributeKey, buffer: torch.Tensor | None, is_changing: bool) -> None:
        if self._is_persistent(place) and _form_of(buffer) != self._forms[place]:
            self._in_state.add(place)
        if buffer is None or not _is_dense(buffer):
            self._watched[place] = Watched(buffer, version_of(buffer))
            return
        held = BufferView(buffer, buffer.data, as_bytes(buffer.data))
        if is_changing or (buffer.nbytes <= _SMALL_BYTES and self._is_persistent(place)):
            self._held[place] = held
            return
        used = sum(each.backup.nbytes for each in self._watched.values() if each.backup is not None)
        fits = place not in self._caches and used + buffer.nbytes <= _MAX_BACKUP_BYTES
        backup = held.view.to("cpu", copy=True) if fits else None
        self._watched[place] = Watched(buffer, version_of(buffer), held, backup)

    def _touched(
        self, before: BufferCopy, has_counted: bool, in_full: bool
    ) -> dict[AttributeKey, Watched]:
        """Finds the watched buffers that have changed. They are copied from now on."""
        touched = {}
        for place, each in self._watched.items():
            now = self._at(place)
            if each.is_untouched(now) and (not in_full or each.has_its_bytes()):
                continue
            is_undoable = each.tensor is None or each.backup is not None
            if not self._is_persistent(place):
                is_alike = _form_of(now) == _form_of(each.held and each.held.data)
                has_key = has_counted or before.others[place[0]] != self._attributes.others_of(
                    place[0]
                )
                if has_key or place in self._caches or not (is_alike and is_undoable):
                    self._caches.add(place)
                    continue
            if not is_undoable or not (now is None or is_plain(now)):
                raise RuntimeError(
                    f"the forward pass changes the buffer {_name_of(place)}, which Roost cannot "
                    "keep alike on all replicas: it is no plain dense tensor, or lies beyond the "
                    f"first {_MAX_BACKUP_BYTES >> 30} GiB of the buffers. Change it after the loop "
                    "over step.shares()"
                )
            touched[place] = each
        self._changing.update(touched)
        return touched

    def _changed(self, before: BufferCopy) -> Callable[[], dict[AttributeKey, Any]]:
        """Finds the copied buffers that have changed in place by now, with their new bytes."""
        if not before.held:
            return _no_changes
        now = _joined([each.view for each in before.held.values()])

        @functools.cache
        def compare() -> dict[AttributeKey, Any]:
            old, new, changed, end = to_bytearray(before.contents), to_bytearray(now), {}, 0
            for place, each in before.held.items():
                start, end = end, end + each.view.nbytes
                if (raw := new[start:end]) != old[start:end]:
                    changed[place] = raw
            return changed

        return compare

    def _put_back(self, place: AttributeKey, held: BufferView | None) -> None:
        """Memory that has taken a buffer's place must not be written: it may be the batch's."""
        if held is None:
            self._modules[place[0]]._buffers[place[1]] = None
        elif not held.is_still(self._at(place)):
            held.tensor.data = held.data
            self._modules[place[0]]._buffers[place[1]] = held.tensor


def _name_of(place: AttributeKey) -> str:
    return ".".join(filter(None, place))


def _is_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, _NormBase) or "Norm" in getattr(module, "original_name", "")


def _form_of(buffer: torch.Tensor | None) -> object:
    return None if buffer is None else (buffer.shape, buffer.dtype)


def _is_dense(buffer: torch.Tensor) -> bool:
    is_writable = is_plain(buffer) and not (buffer.is_inference() or buffer.is_conj())
    return is_writable and dense_strides(buffer) == buffer.stride()


def _joined(views: Sequence[torch.Tensor]) -> torch.Tensor:
    if not views:
        return _NOTHING
    device = views[0].device
    return torch.cat([view if view.device == device else view.to(device) for view in views])
