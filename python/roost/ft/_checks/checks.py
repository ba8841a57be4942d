"""Refuses a loop that breaks one of the rules, before anything comes of it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from roost.ft._checks.counters import check_counters
from roost.ft._checks.handwritten import HandwrittenState
from roost.ft._checks.unregistered import UnregisteredModules
from roost.ft._gradients import Gradients
from roost.ft._ranks.graph import Graph
from roost.ft._ranks.ranks import Ranks
from roost.ft._script.objects import alive, name_in_script
from roost.ft._script.positions import Kind, Positions
from roost.ft._script.variables import reach, script_frames, script_variables
from roost.ft._state.changes import watch_except_buffers
from roost.ft._state.parameters import parameters_of
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Step
from roost.ft._tensors import full_digest, plain_parts

CHANGED_IN_SHARES = (
    "{} changed before the step was committed, so it would depend on which replica computes which "
    "share. Change state only after the loop over step.shares(); a forward pass may change "
    "buffers, but no parameter, as an embedding's max_norm does. If it is a .grad that "
    "the script has kept, keep a clone, since the next step reuses that memory"
)


class Checks:
    """The loop calls these around each step. Those that take time run only in the early steps."""

    def __init__(
        self,
        state: RegisteredState,
        gradients: Gradients,
        ranks: Ranks,
        syncs_every_step: bool,
        data: object,
        has_streams: bool,
    ) -> None:
        self._state = state
        self._gradients = gradients
        self._ranks = ranks
        self._syncs_every_step = syncs_every_step
        self._data = data
        self._has_streams = has_streams
        self._unregistered = UnregisteredModules(state)
        self._handwritten = HandwrittenState(state)
        self._positions: Positions | None = None
        self._loops: set[tuple[object, int]] = set()  # Those whose source has been read.
        self._step: Step | None = None
        self._thread = 0
        self._is_early = self._is_second = False
        self._first_change: Callable[[], str | None] | None = None  # During early steps' shares.
        self._has_seen_graph = False
        self._unknown_leaves: list[
            torch.Tensor
        ] = []  # Leaves of the graph that are not in the state.
        self._unknown_digests: list[int] = []
        self._first_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._has_gradient = False
        self._has_updated = False
        self._erased = 0
        self._idle = [0]  # For the first few updates, how many steps went by without one.
        _watch(self)

    def begin_step(self, step: Step, begins_loop: bool) -> None:
        self._step, self._thread = step, threading.get_ident()
        self._is_early = self._state.is_early(step.number)
        # In the first step much has yet to be made, such as the loader that a generator opens.
        self._is_second = self._is_early and not self._state.is_early(step.number + 1)
        self._has_seen_graph = self._has_gradient = self._has_updated = False
        if begins_loop:
            self._before_loop()
        self._unregistered.note(may_have_changed=begins_loop)

    def _before_loop(self) -> None:
        # Code between loops may load other modules, also after a restart.
        self._unregistered.check(AveragedModel)
        frames = script_frames()
        if frames and (loop := (frames[0].f_code, frames[0].f_lineno)) not in self._loops:
            self._loops.add(loop)
            check_counters(frames[0], self._state)

    def before_shares(self) -> bool:
        """Returns whether it has read the state."""
        self._state.check_structure()
        if self._is_second and alive(GradScaler, lambda each: vars(each).get("_scale") is not None):
            raise RuntimeError(
                "the script has a GradScaler, whose scale Roost would take for a part of the "
                "loss; remove it, and give the Replica scale_loss=True"
            )
        if self._is_second and not self._has_streams:  # Those of `data` are checked as it loads.
            self._positions = Positions(reach(script_variables(), beside=[self._data]))
        if self._is_early and self._syncs_every_step:
            self._first_change = watch_except_buffers(self._state)
        return self._first_change is not None

    def inspect(self, loss: torch.Tensor) -> None:
        if self._is_early and not self._has_seen_graph:
            self._has_seen_graph = True
            self._ranks.check(graph := Graph(loss))
            known = self._state.parameters.names
            self._unknown_leaves = [leaf for key, leaf in graph.leaves.items() if key not in known]

    def after_shares(self, has_read_key: bool) -> None:
        """It may seed the global generators."""
        self._handwritten.note(must_search=self._is_second)
        if not self._is_early:
            return
        self._state.check_structure()
        positions, self._positions = self._positions, None
        kinds = Kind.FORWARD if has_read_key else Kind.FORWARD | Kind.SEEKABLE
        if positions is not None and (label := positions.first_moved(kinds)):
            raise RuntimeError(
                f"the shares draw from `{label}`, so every replica would train on the same draws, "
                "and a restart would begin with the first; give the Replica data or streams, as "
                "docs/training/converting.md shows, and seed a generator from share.key.seed"
            )
        first_change, self._first_change = self._first_change, None
        if first_change is not None and (label := first_change()) is not None:
            raise RuntimeError(CHANGED_IN_SHARES.format(label))
        # FSDP2 has taken the gradients of its whole parameters, and freed their memory.
        self._unknown_leaves = [leaf for leaf in self._unknown_leaves if leaf.grad is not None]
        self._unknown_digests = [full_digest([leaf]) for leaf in self._unknown_leaves]
        self._has_gradient = _has_gradient(self._gradients.parameters)

    def end_step(self, is_skipped: bool) -> None:
        self._step = None
        for leaf, digest in zip(self._unknown_leaves, self._unknown_digests, strict=False):
            if full_digest([leaf]) != digest:
                raise RuntimeError(
                    f"{name_in_script(leaf)} of shape {list(leaf.shape)} is trained, but is "
                    "neither in the model nor in the state, so its gradient is not averaged; put "
                    "it into one of them"
                )
        self._unknown_leaves = []
        self._unregistered.check()
        self._handwritten.check()
        if (scheduler := self._state.optimizers.new_scheduler()) is not None:
            raise RuntimeError(_unknown(scheduler))
        if len(self._idle) <= 2 and not (is_skipped or self._has_updated):
            self._idle[-1] += 1

    @contextlib.contextmanager
    def in_once(self) -> Iterator[None]:
        """A function may train and fill modules of its own, as for an evaluation."""
        step, self._step = self._step, None
        if step is not None:
            self._unregistered.check()
        is_after_shares = self._handwritten.check()
        yield
        self._step = step
        self._unregistered.note()
        if is_after_shares:
            self._handwritten.note()

    def before_update(self, optimizer: Optimizer) -> None:
        step, optimizers = self._step, self._state.optimizers
        if step is None or self._state.is_being_read or threading.get_ident() != self._thread:
            return
        is_known = optimizers.knows(optimizer)
        if not is_known and self._first_steps.setdefault(optimizer, step.number) != step.number:
            self._check_unknown(optimizer)
        if not (is_known or optimizers.trains(optimizer)):
            return
        if step._outcome is None:
            if any(each.grad is not None for each in parameters_of(optimizer)):
                raise RuntimeError(
                    f"{name_in_script(optimizer)} takes a step before the gradient is agreed; "
                    "call its step() after the loop over step.shares()"
                )
        elif not self._has_updated and not step.skipped:
            self._has_updated = True
            self._check_first_update(optimizer)

    def _check_unknown(self, optimizer: Optimizer) -> None:
        """The optimizer has outlived a step, which is harmless only if it has no state."""
        known = self._state.parameters.names
        is_scheduled = "initial_lr" in optimizer.param_groups[0]
        has_state = is_scheduled or any(optimizer.state.values())
        if has_state or not all(id(each) in known for each in parameters_of(optimizer)):
            raise RuntimeError(_unknown(optimizer))

    def _check_first_update(self, optimizer: Optimizer) -> None:
        if self._has_gradient:
            trained = [*self._gradients.parameters, *parameters_of(optimizer)]
            self._erased += not _has_gradient(trained)
            if self._erased == 2:
                raise RuntimeError(
                    "the agreed gradient is erased before the optimizer's step; remove zero_grad()"
                )
        if len(self._idle) <= 2:
            if len(self._idle) == 2 and self._idle[0] == self._idle[1] > 0:
                raise RuntimeError(
                    f"the optimizer steps once in {self._idle[0] + 1} steps, but gradients do not "
                    "add up from one step to the next; to accumulate them, raise shares instead"
                )
            self._idle.append(0)


_newest: weakref.ref[Checks] | None = None


def _watch(checks: Checks) -> None:
    """A process has one replica at a time."""
    global _newest
    if _newest is None:
        register_optimizer_step_pre_hook(_before_update)
    _newest = weakref.ref(checks)


def _before_update(optimizer: Optimizer, arguments: object, keywords: object) -> None:
    if not torch.compiler.is_compiling() and _newest and (checks := _newest()) is not None:
        checks.before_update(optimizer)


def _has_gradient(parameters: list[torch.Tensor]) -> bool:
    gradients = (each.grad for each in parameters if each.grad is not None)
    return any(part.any() for gradient in gradients for part in plain_parts(gradient))


def _unknown(value: object) -> str:
    return (
        f"{name_in_script(value)} outlives a step, but a restarted replica would not get its "
        "state; make it before the Replica, and name it in state"
    )
