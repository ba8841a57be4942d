"""Takes any picklable value apart into a small pickle, the head, and its tensors, the parts."""

from __future__ import annotations

import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from roost.ft._devices import is_usable
from roost.ft._script.objects import subclasses
from roost.ft._state import pickles
from roost.ft._state.in_place import twins_on_gpu
from roost.ft._tensors import (
    as_bytes,
    dense_strides,
    distribute,
    is_distributed,
    is_plain,
    is_wrapper,
    local_part,
)

# Tensors up to this size are copied, so counters may change anywhere in the loop.
_COPY_LIMIT_BYTES = 4096

MeshName = tuple[str, tuple[int, ...], tuple[int, ...], tuple[str, ...] | None]


class References:
    """Objects that every process of a job makes for itself, so that only their names travel."""

    def __init__(self, objects: Mapping[str, Any] = {}) -> None:
        self.objects = dict(objects)
        self.names = {id(value): name for name, value in self.objects.items()}
        self.takes_functions = False
        """Whether a function that cannot be imported, such as a lambda, may be added."""

    def add_function(self, function: FunctionType) -> str:
        if not self.takes_functions:
            raise TypeError(
                f"{function.__qualname__} cannot be imported, and was not in the state when the "
                "Replica was made; define it at the top of a module"
            )
        name = function.__qualname__
        while name in self.objects:
            name += "'"
        self.objects[name], self.names[id(function)] = function, name
        return name


# Checkpoints name the next five functions. An unpickler has methods in place of the first three.


def _tensor(*description: Any) -> Any:
    raise TypeError("a snapshot can be loaded only together with its tensors")


def _reference(name: str) -> Any:
    raise TypeError("a snapshot can be loaded only into the state that it is of")


def _gpu() -> Any:
    raise TypeError("a snapshot can be loaded only into the state that it is of")


def _subclassed(kind: type, plain: torch.Tensor, requires_grad: bool, fields: Any) -> Any:
    tensor: torch.Tensor = torch.Tensor._make_subclass(kind, plain, requires_grad)
    vars(tensor).update(fields)
    return tensor


def _local_class(module: str, name: str) -> type:
    """Finds a class that a function has defined: the newest, if that has run more than once."""
    wanted = [
        each
        for each in subclasses(object)
        if (each.__module__, each.__qualname__) == (module, name)
    ]
    if not wanted:
        raise TypeError(f"the state has an object of {name}; define that before making the Replica")
    return wanted[-1]


def _is_importable(value: Any) -> bool:
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    except (KeyError, AttributeError):
        return bool(value.__module__ == "builtins")


class _Pickler(pickle.Pickler):
    """Leaves tensors out of the pickle, as parts that are read from where they lie."""

    def __init__(self, file: io.BytesIO, references: References) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each with its local part.
        self.meshes: dict[MeshName, Any] = {}
        self.indices: dict[tuple[Any, ...], int] = {}
        self._references = references
        self._mesh_names: dict[int, MeshName] = {}

    def reducer_override(self, value: Any) -> Any:
        if (name := self._references.names.get(id(value))) is not None:
            return _reference, (name,)
        if type(value) is torch.Tensor and is_plain(value):
            return self._reduce_plain(value, value.detach())
        if isinstance(value, torch.Tensor):
            return self._reduce_other(value)
        if isinstance(value, torch.device) and value.type == "cuda":
            return _gpu, ()
        if isinstance(value, type) and not _is_importable(value):
            return _local_class, (value.__module__, value.__qualname__)
        if isinstance(value, FunctionType) and not _is_importable(value):
            return _reference, (self._references.add_function(value),)
        return NotImplemented

    def _reduce_plain(self, tensor: torch.Tensor, local: torch.Tensor, spread: Any = None) -> Any:
        if not is_usable(local.device):
            raise TypeError(f"it has a tensor on {local.device}, not on the CPU or a GPU")
        # Tied weights appear under two names and travel once.
        index = self.indices.setdefault(_identity(local), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append((tensor, local))
        form = (local.dtype, tuple(local.shape), dense_strides(local))
        return _tensor, (index, *form, spread, not local.is_cpu)

    def _reduce_other(self, tensor: Any) -> Any:
        if is_distributed(tensor) and is_plain(local := local_part(tensor)):
            return self._reduce_plain(tensor, local, self._spread_of(tensor))
        if is_distributed(tensor):
            return _tensor, (local, None, None, None, self._spread_of(tensor), False)
        if type(tensor) is torch.Tensor or is_wrapper(tensor):
            return NotImplemented  # Torch takes it apart, and its inner tensors come here.
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        return _subclassed, (type(tensor), plain, tensor.requires_grad, vars(tensor))

    def _spread_of(self, tensor: Any) -> tuple[Any, ...]:
        mesh = tensor.device_mesh
        if id(mesh) not in self._mesh_names:
            ranks = tuple(mesh.mesh.flatten().tolist())
            name = (mesh.device_type, tuple(mesh.shape), ranks, mesh.mesh_dim_names)
            self._mesh_names[id(mesh)], self.meshes[name] = name, mesh
        return self._mesh_names[id(mesh)], tensor.placements, tuple(tensor.shape), tensor.stride()


def _identity(local: torch.Tensor) -> tuple[Any, ...]:
    return local.data_ptr(), local.is_cpu, local.dtype, local.shape, local.stride(), local.is_conj()


class Snapshot:
    """A snapshot aliases large tensors rather than copy them, so taking one is cheap.

    Memory that may change while it is in use is given by its address: `copied` is copied at once,
    and `recoverable` has functions that give a copy of what it holds now, whenever they are called.
    """

    def __init__(
        self,
        contents: Any,
        references: References | None = None,
        copied: Collection[int] = (),
        recoverable: Mapping[int, Callable[[], torch.Tensor]] = {},
    ) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, references or References())
        try:
            pickler.dump(contents)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"the state must be picklable to heal a peer: {error}") from error
        self.contents = contents
        self.head = file.getvalue()
        self.meshes = pickler.meshes
        self.tensors: list[torch.Tensor] = []
        self.size = 0
        self._indices = pickler.indices
        self.aliased: list[torch.Tensor] = []
        self._recoverable: dict[int, Callable[[], torch.Tensor]] = {}
        for tensor, local in pickler.tensors:
            self.size += local.nbytes
            if local.nbytes <= _COPY_LIMIT_BYTES or (address := local.data_ptr()) in copied:
                local = local.clone()
            elif address in recoverable:
                self._recoverable[len(self.tensors)] = recoverable[address]
            elif not tensor.is_inference():  # Such a one has no version, and cannot change here.
                self.aliased.append(tensor)
            self.tensors.append(local)

    @functools.cached_property
    def gpu(self) -> torch.device:
        return next((each.device for each in self.tensors if each.is_cuda), torch.device("cuda"))

    def parts(self) -> list[torch.Tensor]:
        while self._recoverable:
            index, recover = self._recoverable.popitem()
            self.tensors[index] = recover()
        return [as_bytes(tensor) for tensor in self.tensors]

    def index_of(self, tensor: torch.Tensor) -> int | None:
        local = getattr(tensor, "_local_tensor", tensor)
        return self._indices.get(_identity(local)) if is_plain(local) else None


class Versions:
    """Tells whether torch has changed any of some tensors in place."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self.ignore_changes()

    def ignore_changes(self) -> None:
        self._versions = [tensor._version for tensor in self._tensors]

    def first_changed(self) -> torch.Tensor | None:
        if (versions := [tensor._version for tensor in self._tensors]) == self._versions:
            return None
        triples = zip(self._tensors, versions, self._versions, strict=True)
        return next(tensor for tensor, now, then in triples if now != then)


class _Preview(pickles.Unpickler):
    """Loads a snapshot without copying any tensor, and notes which part each tensor is."""

    def __init__(self, head: bytes, parts: Sequence[torch.Tensor], references: References) -> None:
        super().__init__(io.BytesIO(head))
        self.indices: dict[int, int] = {}  # By the tensor's id.
        self.on_gpu: set[int] = set()
        self._parts = parts
        self._references = references

    def load(self) -> Any:
        try:
            return super().load()
        finally:
            self.memo.clear()  # It has this object's methods, and so would keep the parts alive.

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("roost.ft."):  # Each release may have these in another module.
            if name in ("_tensor", "_reference", "_gpu"):
                return getattr(self, name)
            if name in ("_subclassed", "_local_class"):
                module = __name__
        return super().find_class(module, name)

    def _reference(self, name: str) -> Any:
        if name not in self._references.objects:
            raise TypeError(f"the job's state refers to {name}, which is not in this script's")
        return self._references.objects[name]

    def _gpu(self) -> torch.device:
        return torch.device("cpu")

    def _tensor(
        self, index: Any, dtype: torch.dtype, shape: Any, strides: Any, spread: Any, is_on_gpu: bool
    ) -> Any:
        if not isinstance(index, int):
            return index
        local = self._on_host(index, dtype, shape, strides).detach()
        self.indices[id(local)] = index
        self.on_gpu.update([index] * is_on_gpu)
        return local

    def _on_host(self, index: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
        part = self._parts[index]
        if part.numel() == 0:
            return torch.empty(shape, dtype=dtype)
        if part.dtype != dtype or part.shape != shape:
            return part.view(dtype).as_strided(shape, strides)
        if part.stride() != strides:  # From a checkpoint, like the next.
            return torch.empty_strided(shape, strides, dtype=dtype).copy_(part)
        return part


class _Unpickler(_Preview):
    def __init__(
        self,
        head: bytes,
        parts: Sequence[torch.Tensor],
        references: References,
        own: Callable[[], Snapshot],
    ) -> None:
        super().__init__(head, parts, references)
        self.homes: dict[int, torch.Tensor] = {}
        self.to_copy: set[int] = set()
        self._own = functools.cache(own)
        self._loaded: dict[int, torch.Tensor] = {}

    def _gpu(self) -> torch.device:
        return self._own().gpu

    def _tensor(
        self, index: Any, dtype: torch.dtype, shape: Any, strides: Any, spread: Any, is_on_gpu: bool
    ) -> Any:
        """In place of an index there may be the local part itself."""
        if isinstance(index, int) and index not in self._loaded:
            local = self._on_host(index, dtype, shape, strides)
            if index in self.homes:
                local = self.homes[index].copy_(local)
            elif is_on_gpu:
                local = local.to(self._gpu())
            elif index in self.to_copy:
                local = local.clone()
            self._loaded[index] = local
        local = self._loaded[index] if isinstance(index, int) else index
        if spread is None:
            return local
        if (mesh := self._own().meshes.get(spread[0])) is None:
            raise ValueError(f"the state has a tensor on the device mesh {spread[0]}, unknown here")
        return distribute(local, mesh, *spread[1:])


def load_snapshot(
    head: bytes,
    parts: Sequence[Any],
    own: Callable[[], Snapshot],
    references: References | None = None,
    replaced: Any = None,
    lent_to: Callable[[Any], Iterator[Any]] | None = None,
) -> Any:
    """Device meshes and the GPU are those of `own`, which is called only if one is needed.

    A GPU may have no room for two states. So a tensor is loaded into the one that is at the same
    place in `replaced`, if that is on a GPU and has its form.

    With `lent_to` the parts are views of one transfer, which a tensor that is kept must not keep
    alive. It picks from the contents those that are only read, and the others are copies.
    """
    tensors = [part if isinstance(part, torch.Tensor) else from_dlpack(part) for part in parts]
    unpickler = _Unpickler(head, tensors, references := references or References(), own)
    if replaced is not None or lent_to is not None:
        contents = (preview := _Preview(head, tensors, references)).load()
        for old, new in twins_on_gpu(replaced, contents):
            if (index := preview.indices.get(id(new))) in preview.on_gpu:
                unpickler.homes.setdefault(index, old)
        if lent_to is not None:
            lent = {preview.indices.get(id(tensor)) for tensor in lent_to(contents)}
            unpickler.to_copy = set(range(len(tensors))) - lent
    return unpickler.load()


def try_loading(snapshot: Snapshot, references: References) -> None:
    """What can be pickled can still fail to be unpickled. This copies no tensor."""
    stand_ins = [
        torch.empty_like(each, device="cpu") if each.is_cuda else each  # No page is touched.
        for each in snapshot.tensors
    ]
    _Preview(snapshot.head, stand_ins, references).load()
