"""Snapshots of a replica's state, from which a peer heals and a checkpoint is written."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.dlpack import from_dlpack

from roost.ft._buffers import MAX_BUFFER_BYTES, SmallBuffers
from roost.ft._devices import is_usable
from roost.ft._filling import Filler, copied, twins_on_gpu
from roost.ft._tensors import as_bytes, dense_strides, distribute, is_distributed, local_part

# Tensors up to this size are copied, so counters may change anywhere in the loop.
_COPY_LIMIT_BYTES = 4096

MeshName = tuple[str, tuple[int, ...], tuple[int, ...], tuple[str, ...] | None]


def _tensor(*description: Any) -> Any:
    """Checkpoints name this function. The unpickler puts a method of its own in its place."""
    raise TypeError("a snapshot can be loaded only together with its tensors")


class _Pickler(pickle.Pickler):
    """Leaves tensors out of the pickle, as parts that are read from where they lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors: list[torch.Tensor] = []
        self.meshes: dict[MeshName, Any] = {}
        self.indices: dict[tuple[Any, ...], int] = {}
        self._mesh_names: dict[int, MeshName] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return NotImplemented
        local = local_part(value)
        if not is_usable(local.device):
            raise TypeError(f"it has a tensor on {local.device}, not on the CPU or a GPU")
        # Tied weights appear under two names and travel once.
        index = self.indices.setdefault(_identity(local), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(value)
        spread = self._spread_of(value) if is_distributed(value) else None
        form = (local.dtype, tuple(local.shape), dense_strides(local))
        return _tensor, (index, *form, spread, not local.is_cpu)

    def _spread_of(self, tensor: Any) -> tuple[Any, ...]:
        mesh = tensor.device_mesh
        if id(mesh) not in self._mesh_names:
            ranks = tuple(mesh.mesh.flatten().tolist())
            name = (mesh.device_type, tuple(mesh.shape), ranks, mesh.mesh_dim_names)
            self._mesh_names[id(mesh)], self.meshes[name] = name, mesh
        return self._mesh_names[id(mesh)], tensor.placements, tuple(tensor.shape), tensor.stride()


def _identity(local: torch.Tensor) -> tuple[Any, ...]:
    return local.data_ptr(), local.is_cpu, local.dtype, local.shape, local.stride()


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        head: bytes,
        parts: Sequence[torch.Tensor],
        own: Callable[[], Snapshot],
        homes: Mapping[int, torch.Tensor],
    ) -> None:
        super().__init__(io.BytesIO(head))
        self._parts = parts
        self._own = functools.cache(own)
        self._homes = homes
        self._on_gpu: dict[int, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        ours = (module, name) == ("roost.ft._state", "_tensor")
        return self._tensor if ours else super().find_class(module, name)

    def _on_host(self, index: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
        part = self._parts[index]
        if part.numel() == 0:
            return torch.empty(shape, dtype=dtype)
        if part.dtype != dtype or part.shape != shape:
            return part.view(dtype).as_strided(shape, strides)
        if part.stride() != strides:  # From a checkpoint, like the next.
            return torch.empty_strided(shape, strides, dtype=dtype).copy_(part)
        return part

    def _tensor(
        self, index: int, dtype: torch.dtype, shape: Any, strides: Any, spread: Any, is_on_gpu: bool
    ) -> torch.Tensor:
        local = self._on_host(index, dtype, shape, strides)
        if is_on_gpu:
            if index in self._homes and index not in self._on_gpu:
                self._on_gpu[index] = self._homes[index].copy_(local)
            elif index not in self._on_gpu:
                self._on_gpu[index] = local.to(self._own().gpu)
            local = self._on_gpu[index]
        if spread is None:
            return local
        if (mesh := self._own().meshes.get(spread[0])) is None:
            raise ValueError(f"the state has a tensor on the device mesh {spread[0]}, unknown here")
        whole: torch.Tensor = distribute(local, mesh, *spread[1:])
        return whole


class _Preview(_Unpickler):
    """Loads nothing onto a GPU, and tells which part each tensor that belongs there is."""

    def __init__(
        self, head: bytes, parts: Sequence[torch.Tensor], own: Callable[[], Snapshot]
    ) -> None:
        super().__init__(head, parts, own, {})
        self.indices: dict[torch.Tensor, int] = {}

    def _tensor(
        self, index: int, dtype: torch.dtype, shape: Any, strides: Any, spread: Any, is_on_gpu: bool
    ) -> torch.Tensor:
        local = self._on_host(index, dtype, shape, strides).detach()
        if is_on_gpu:
            self.indices[local] = index
        return local


class Snapshot:
    """Any picklable value as it is now. It aliases large tensors, so taking one is cheap."""

    def __init__(self, contents: Any, never_aliased: Collection[int] = ()) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(contents)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"the replica's state must be picklable to heal a peer: {error}"
            ) from error
        self.head = file.getvalue()
        self.meshes = pickler.meshes
        self.tensors: list[torch.Tensor] = []
        self.size = 0
        self._indices = pickler.indices
        self._aliased: list[tuple[torch.Tensor, int]] = []
        for tensor in pickler.tensors:
            local = local_part(tensor)
            self.size += local.nbytes
            if local.nbytes <= _COPY_LIMIT_BYTES or local.data_ptr() in never_aliased:
                self.tensors.append(local.clone())
            else:
                self.tensors.append(local)
                self._aliased.append((tensor, tensor._version))

    @functools.cached_property
    def gpu(self) -> torch.device:
        return next((each.device for each in self.tensors if each.is_cuda), torch.device("cuda"))

    def parts(self) -> list[torch.Tensor]:
        return [as_bytes(tensor) for tensor in self.tensors]

    def index_of(self, tensor: torch.Tensor) -> int | None:
        return self._indices.get(_identity(local_part(tensor)))

    def is_same_as(self, later: Snapshot) -> bool:
        def same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
            if ours.nbytes > MAX_BUFFER_BYTES:
                return ours.data_ptr() == theirs.data_ptr()
            return torch.equal(as_bytes(ours), as_bytes(theirs))

        return (
            self.head == later.head
            and not self.changed()
            and all(map(same, self.tensors, later.tensors))
        )

    def versions(self) -> tuple[int, ...]:
        """Of the tensors that it aliases, when it was taken."""
        return tuple(version for _, version in self._aliased)

    def changed(self) -> list[torch.Tensor]:
        return [tensor for tensor, version in self._aliased if tensor._version != version]


def load_snapshot(
    head: bytes, parts: Sequence[Any], own: Callable[[], Snapshot], replaced: Any = None
) -> Any:
    """Device meshes and the GPU are those of `own`, which is called only if one is needed.

    A GPU may have no room for two states. So a tensor is loaded into the one that is at the same
    place in `replaced`, if that is on a GPU and has its form.
    """
    tensors = [part if isinstance(part, torch.Tensor) else from_dlpack(part) for part in parts]
    homes: dict[int, torch.Tensor] = {}
    if replaced is not None:
        preview = _Preview(head, tensors, own)
        for old, new in twins_on_gpu(replaced, preview.load()):
            if new in preview.indices:
                homes.setdefault(preview.indices[new], old)
    return _Unpickler(head, tensors, own, homes).load()


class RegisteredState:
    """A model, the user's further state, and Roost's own."""

    def __init__(self, model: torch.nn.Module, state: Mapping[str, Any] | None) -> None:
        if not isinstance(state, Mapping | None):
            raise TypeError("state takes a dict of names, such as {'optimizer': optimizer}")
        self.model = model
        self.small_buffers = SmallBuffers(model)
        self._norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        self.objects = dict(state or {})
        self.own: dict[str, Any] = {}
        """Only built-in types and tensors, since checkpoints hold it."""
        for name, value in self.objects.items():
            if not (isinstance(value, dict) or _has_state_dict(value)):
                raise TypeError(
                    f"state[{name!r}] is a {type(value).__name__}; give a dict, or an object with "
                    "state_dict and load_state_dict"
                )
        self._weights: Mapping[str, Any] = {}
        self._buffers: dict[str, tuple[torch.Tensor, int]] = {}
        self._wide_norms: list[_NormBase] = []

    def snapshot(self) -> Snapshot:
        self._weights = self.model.state_dict()
        small = self.small_buffers.addresses()
        self._buffers = {
            name: (buffer, buffer._version)
            for name, buffer in self.model.named_buffers()
            if not small or local_part(buffer).data_ptr() not in small
        }
        large = {id(buffer) for buffer, _ in self._buffers.values()}
        self._wide_norms = [norm for norm in self._norms if id(norm.running_mean) in large]
        contents = {name: _contents_of(value) for name, value in self.objects.items()}
        return Snapshot((self._weights, contents, self.own), never_aliased=small)

    def snapshot_of(self, name: str) -> Snapshot:
        return Snapshot(_contents_of(self.objects[name]))

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        """Or an evaluation could leave one replica without dropout."""
        roots = [v for v in (self.model, *self.objects.values()) if isinstance(v, torch.nn.Module)]
        modules = [module for root in roots for module in root.modules()]
        # One that torch.jit has frozen has no mode.
        modes = [(module, module.training) for module in modules if hasattr(module, "training")]
        yield
        for module, training in modes:
            module.training = training

    def names_in(self, snapshot: Snapshot) -> list[str]:
        """For the tensors of the newest snapshot."""
        names = [f"state.{index}" for index in range(len(snapshot.tensors))]
        for name, value in reversed(list(self._weights.items())):
            if isinstance(value, torch.Tensor) and (index := snapshot.index_of(value)) is not None:
                names[index] = f"model.{name}"
        return names

    def check_unchanged(self, snapshot: Snapshot) -> None:
        """Call before the step commits, so that a mistake shows at once and not at a fault."""
        # Batch norm's kernels leave the version of its statistics as it is.
        unseen = {id(norm.running_mean) for norm in self._wide_norms if norm.training}
        changed = {
            name: buffer
            for name, (buffer, version) in self._buffers.items()
            if buffer._version != version or id(buffer) in unseen
        }
        if changed:
            warnings.warn(
                f"the forward pass changes the buffer {next(iter(changed))}, which is not a plain "
                f"tensor of up to {MAX_BUFFER_BYTES >> 10} KiB in the state_dict. It, and all that "
                "reads it, will depend on faults and on the number of replicas",
                stacklevel=1,
            )
        excused = {local_part(buffer).data_ptr() for buffer in changed.values()}
        for tensor in snapshot.changed():
            if local_part(tensor).data_ptr() not in excused:
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} in the model or its state changed "
                    "before the step was committed; change state only after the loop over "
                    "step.shares()"
                )

    def restore(self, head: bytes, parts: Sequence[Any]) -> None:
        weights, contents, own = load_snapshot(head, parts, self.snapshot, self._on_gpu())
        self.model.load_state_dict(weights)
        filler = Filler(self.model.state_dict(), weights)
        filler.fill(self.own, own)
        for name, target in self.objects.items():
            if _has_state_dict(target):
                target.load_state_dict(copied(contents[name]))
            else:
                filler.fill(target, contents[name])

    def _on_gpu(self) -> Any:
        """The parts of a snapshot's contents whose tensors a restore overwrites or drops anyway."""
        if not any(parameter.is_cuda for parameter in self.model.parameters()):
            return None
        kinds = (dict, torch.nn.Module, torch.optim.Optimizer)
        known = {name: _contents_of(v) for name, v in self.objects.items() if isinstance(v, kinds)}
        return self.model.state_dict(), known, self.own


def _has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _contents_of(value: Any) -> Any:
    return value.state_dict() if _has_state_dict(value) else dict(value)
