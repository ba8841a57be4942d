"""A tensor that is on each proc of a mesh, of which the controller has only the shape."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from roost.actor import ProcMesh
from roost.actor._tensors import DistributedArgument
from roost.tensor._handles import Handle
from roost.tensor._operators import explain_refusals, refusal
from roost.tensor._places import Stream, active
from roost.tensor._specs import needs_values

if TYPE_CHECKING:
    from roost.tensor._moving import TensorSlice

_make_wrapper = torch.Tensor._make_wrapper_subclass
_DATA: Any = vars(torch._C.TensorBase)["data"]


class Tensor(torch.Tensor):
    """Torch's own functions make these, inside `with procs.activate():`."""

    _handle: Handle
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise TypeError("make a distributed tensor with torch, inside `with procs.activate():`")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch.dispatch(op, args, kwargs)

    @property
    def mesh(self) -> ProcMesh:
        return self._handle.place.mesh

    @property
    def stream(self) -> Stream:
        return self._handle.place.stream

    def reduce(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Combines the ranks that differ only in these dimensions of the mesh, in their order.

        Args:
            reduction: sum, avg, product, min, max, band, bor or bxor; or stack, which puts the
                ranks' tensors along a new first dimension.
            scatter: the first dimension has an entry for each rank, which gets only the result for
                its own.
        """
        return _moving.reduce_one(self, dims, reduction, scatter, out)

    def reduce_(
        self, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
    ) -> Tensor:
        return _moving.reduce_one(self, dims, reduction, scatter, self)

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """Copies each rank's tensor to its counterpart in another mesh."""
        return self.slice_mesh().to_mesh(mesh, stream)

    def slice_mesh(self, **dims: int | slice) -> TensorSlice:
        """The tensors of some ranks, for `to_mesh`."""
        return _moving.TensorSlice(self, self.mesh.slice(**dims))

    def backward(self, *args: Any, **kwargs: Any) -> None:
        # Torch's derivatives make tensors of their own, which need a mesh.
        with self.mesh.activate() if active.mesh is None else contextlib.nullcontext():
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError("the data of a distributed tensor must be a distributed tensor")
        _DATA.__set__(self, other)
        self._handle = other._handle

    def tolist(self) -> NoReturn:
        raise RuntimeError(needs_values("tolist()"))

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise RuntimeError(needs_values("numpy()"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin: Any = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = None if self.grad is None else self.grad.clone()
        vars(twin).update({**vars(self), "_handle": twin._handle})
        return twin  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DistributedArgument.reduce(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"roost.Tensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device}, "
            f"mesh={self._handle.place.team})"
        )

    def __format__(self, specification: str) -> str:
        if specification:
            raise RuntimeError(needs_values(f"the format {specification!r}"))
        return repr(self)


explain_refusals(Tensor)


def wrap(handle: Handle) -> Tensor:
    spec = handle.spec
    shape, strides, dtype, device, offset, is_conj, is_neg = spec.facts
    tensor: Tensor = _make_wrapper(
        Tensor, shape, strides, offset, dtype=dtype, device=device, storage_size=spec.storage_bytes
    )
    if is_conj or is_neg:
        torch._C._set_conj(tensor, is_conj)
        torch._C._set_neg(tensor, is_neg)
    tensor._handle = handle
    return tensor


def become(tensor: Tensor, handle: Handle) -> None:
    """Takes on another shape, as after `t_()` or `resize_()`."""
    _DATA.__set__(tensor, wrap(handle))
    tensor._handle = handle


def local_tensor_error(operation: object) -> TypeError:
    return refusal(
        f"{operation} mixes distributed tensors with a local one. Make it inside "
        "`with procs.activate():`, or send it with `roost.tensor.replicate(tensor, procs)`"
    )


from roost.tensor import _dispatch, _moving  # noqa: E402 - they need the class.
