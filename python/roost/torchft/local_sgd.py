"""Groups that train apart, and sync only every so many steps."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch.optim import Optimizer

from roost.ft._tensors import local_part
from roost.torchft._buckets import DEFAULT_CAP_BYTES, Buckets
from roost.torchft._fragment import Fragment
from roost.torchft.manager import Manager

__all__ = ["DiLoCo", "LocalSGD"]

_Self = TypeVar("_Self", bound="_AfterEachStep")


class _AfterEachStep(abc.ABC):
    def __init__(self, manager: Manager, optimizer: Optimizer) -> None:
        self._manager = manager
        self._optimizer = optimizer
        self._steps = 0  # Since the last sync.
        manager._state.is_alike = False

    def __enter__(self: _Self) -> _Self:
        self._hook = self._optimizer.register_step_post_hook(self._count)
        return self

    def __exit__(self, *exception: object) -> None:
        self._hook.remove()

    def _count(self, *_: object) -> None:
        self._steps += 1
        self._after_step()

    @abc.abstractmethod
    def _after_step(self) -> None: ...


class LocalSGD(_AfterEachStep):
    """Within its `with`, the parameters are averaged after every `sync_every` optimizer steps."""

    def __init__(
        self, manager: Manager, model: torch.nn.Module, optimizer: Optimizer, sync_every: int
    ) -> None:
        if sync_every < 1:
            raise ValueError(f"sync_every must be at least 1, not {sync_every}")
        super().__init__(manager, optimizer)
        self._model = model
        self._sync_every = sync_every

    def sync(self) -> None:
        """Averages the parameters now. If that is not committed, the local weights stay."""
        self._manager.start_quorum()
        weights = self._weights()
        buckets = Buckets(weights)
        for copy, weight in zip(buckets.tensors, weights, strict=True):
            copy.copy_(weight)
        buckets.average(self._manager)
        self._steps = 0
        if self._manager.should_commit():
            for weight, mean in zip(self._weights(), buckets.tensors, strict=True):
                weight.copy_(mean)

    def _after_step(self) -> None:
        if self._steps >= self._sync_every:
            self.sync()

    def _weights(self) -> list[torch.Tensor]:
        return [local_part(parameter) for parameter in self._model.parameters()]


class DiLoCo(_AfterEachStep):
    """Within its `with`, the fragments take turns to sync, each once in `sync_every` inner steps.

    A fragment's average travels during `fragment_sync_delay` inner steps. Afterwards its weights
    are the global ones, moved towards the local ones by `fragment_update_alpha`.
    """

    def __init__(
        self,
        manager: Manager,
        model_fragments: Sequence[torch.nn.Module],
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer | Sequence[Optimizer],
        sync_every: int,
        backup_device: torch.device | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: int | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
    ) -> None:
        count = len(model_fragments)
        outer = outer_optimizer
        outers = list(outer) if isinstance(outer, Sequence) else [outer] * count
        if manager._use_async_quorum:
            raise ValueError("DiLoCo needs a Manager with use_async_quorum=False")
        if count == 0 or sync_every < count or sync_every % count:
            raise ValueError(f"sync_every={sync_every} is no multiple of the {count} fragments")
        if len(outers) != count:
            raise ValueError(f"there are {len(outers)} outer optimizers for {count} fragments")
        self._period = sync_every // count
        if not 0 <= fragment_sync_delay < self._period:
            raise ValueError(f"fragment_sync_delay must be from 0 to {self._period - 1}")
        if not 0 <= fragment_update_alpha <= 1:
            raise ValueError("fragment_update_alpha must be from 0 to 1")
        super().__init__(manager, inner_optimizer)
        self._delay = fragment_sync_delay
        self._alpha = fragment_update_alpha
        self._quantized = should_quantize
        self._cap_bytes = int((bucket_cap_mb or 0) * 2**20) or DEFAULT_CAP_BYTES
        self._under_way: tuple[Fragment, Buckets] | None = None

        home = backup_device or torch.device("cpu")
        self._fragments = [
            Fragment(module, outer, home, pin_memory)
            for module, outer in zip(model_fragments, outers, strict=True)
        ]
        for index, fragment in enumerate(self._fragments):
            key = f"StreamingDiLoCoFragment_{index}"
            manager.register_state_dict_fn(key, fragment.load_state_dict, fragment.state_dict)

    def _after_step(self) -> None:
        if self._under_way is None and self._steps >= self._period - self._delay:
            self._manager.start_quorum()  # Healing may change whose turn it is.
            fragment = self._fragments[self._manager.current_step() % len(self._fragments)]
            drift = fragment.drift(self._cap_bytes)
            drift.average(self._manager, self._quantized)
            self._under_way = (fragment, drift)
        if self._under_way is not None and self._steps >= self._period:
            under_way, self._under_way, self._steps = self._under_way, None, 0
            self._finish_sync(*under_way)

    def _finish_sync(self, fragment: Fragment, drift: Buckets) -> None:
        local = fragment.live_weights() if self._alpha else None
        fragment.reset()
        if self._manager.should_commit():
            fragment.step(drift.tensors)
            if local is not None:
                fragment.blend(local, self._alpha)
