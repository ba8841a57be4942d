"""Gives a random operation the same numbers when activation checkpointing computes it again.

Torch rewinds only the controller's generator. So each such operation draws a token from that, and a
token that comes again in a backward pass rewinds the worker's.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator

import torch

_KEPT_STATES = 4096
_KEPT_TOKENS = 1 << 16
_lock = threading.Lock()  # The streams share the generators.


def draw_token() -> tuple[int, bool]:
    """Is called in the controller. It also says whether a backward pass is running."""
    with torch._C._DisableTorchDispatch():
        token = torch.empty((), dtype=torch.int64, device="cpu").random_().item()
    return int(token), torch._C._current_graph_task_id() != -1


class GeneratorHistory:
    def __init__(self) -> None:
        self._states: collections.OrderedDict[int, torch.Tensor] = collections.OrderedDict()
        self._forgotten: collections.OrderedDict[int, None] = collections.OrderedDict()

    @contextlib.contextmanager
    def drawing(self, token: int, is_in_backward: bool, device: torch.device) -> Iterator[None]:
        generator = (
            torch.default_generator
            if device.type == "cpu"
            else torch.cuda.default_generators[device.index]
        )
        with _lock:
            present = generator.get_state()
            if is_in_backward and token in self._states:
                generator.set_state(self._states[token])
                try:
                    yield
                finally:
                    generator.set_state(present)
                return
            if is_in_backward and token in self._forgotten:
                raise RuntimeError(
                    f"more than {_KEPT_STATES} random operations lie between a checkpointed "
                    "forward pass and its backward pass; run both in one `roost.remote` function"
                )
            self._remember(token, present)
            yield

    def _remember(self, token: int, state: torch.Tensor) -> None:
        self._states[token] = state
        self._states.move_to_end(token)
        if len(self._states) > _KEPT_STATES:
            self._forgotten[self._states.popitem(last=False)[0]] = None
        if len(self._forgotten) > _KEPT_TOKENS:
            self._forgotten.popitem(last=False)
