"""The `Replica`, which checks its arguments and puts the parts of `roost.ft` together."""

from __future__ import annotations

import dataclasses
import operator
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from roost import _core
from roost._common.nccl import pin_nccl_algorithm
from roost._run.algorithms import DiLoCo
from roost._run.events import Position, WarmingUp
from roost._run.membership import Checkpoints, Membership, granted
from roost.ft._checks.checks import Checks
from roost.ft._data.keys import ShareKey, StreamKey
from roost.ft._data.sources import FunctionSource, Source
from roost.ft._data.streams import StreamSource
from roost.ft._data.workers import PrefetchingSource
from roost.ft._gradients import Gradients
from roost.ft._joining import find_membership, resolve_method, warn_unless_deterministic
from roost.ft._loader import Loader
from roost.ft._loop import Loop
from roost.ft._ranks.ranks import Ranks
from roost.ft._required_settings import RequiredSettings, by_name, required_settings
from roost.ft._saver import Saver
from roost.ft._session import Session, StateCallbacks
from roost.ft._state.loop_history import LoopHistory
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Step
from roost.ft._sync.diloco import DiLoCoSync
from roost.ft._sync.every_step import StepSync
from roost.ft._sync.warm_up import run_warm_up
from roost.ft._sync.worker import Worker

if TYPE_CHECKING:
    from roost.ft._checkpoints.checkpointer import Checkpointer

T = TypeVar("T")


class Replica:
    """One whole copy of the model, and its part in the job.

    The constructor joins the job, and returns once `model` and `state` have been restored from a
    peer or a checkpoint. Under `roost run` a replica is one of several. In a plain process it is
    alone, and gives the same bits.

    Args:
        model: Its gradients are averaged over the replicas, and its `state_dict` heals them.
        state: All else that a restarted replica needs, by name: dicts, and objects that have
            `state_dict` and `load_state_dict`.
        shares: How many pieces each step's batch has. The bits depend on it.
        data: Gives `share.batch`, from the share's key alone.
        workers: How many processes call `data` ahead of time.
        streams: In place of `data`, gives an iterable of batches for each slot of a step.
        seed: The random generators are seeded from it for each share.
        batch: "exact", where every step sums all its shares, or "elastic", where a step leaves
            out those of a lost replica.
        sync: "step", "localsgd", "diloco", or the settings of one of the last two.
        data_group: The ranks of this replica that see different data.
        scale_loss: Whether to scale the loss for fp16. By default it is on if a parameter has
            that type.
        checkpoints: Where to keep them, in place of the run folder of `roost run`.
        warm_up: Gives the loss of a batch from `data`. A forward and a backward pass through it
            come before the join, so that a restarted replica has compiled before it heals.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        state: Mapping[str, Any] | None = None,
        *,
        shares: int,
        data: Callable[[ShareKey], Any] | None = None,
        workers: int = 0,
        streams: Callable[[StreamKey], Iterable[Any]] | None = None,
        seed: int = 0,
        batch: str | None = None,
        sync: str | DiLoCo | None = None,
        data_group: Any = None,
        scale_loss: bool | None = None,
        checkpoints: Checkpoints | None = None,
        warm_up: Callable[[Any], torch.Tensor] | None = None,
    ) -> None:
        shares, seed = operator.index(shares), operator.index(seed)
        if not 1 <= shares <= _core.MAX_SHARES:
            raise ValueError(f"shares must be from 1 to {_core.MAX_SHARES}, not {shares}")
        if warm_up is not None and not callable(warm_up):
            raise TypeError("warm_up takes a function that gives the loss of a batch")

        registered = RegisteredState(model, state)
        internal = self._internal = registered.internal
        internal.update({"run_id": "", "completed": 0, "last_step": None, "cursors": {}})
        history = LoopHistory(internal.setdefault("course", {}))
        gradients = Gradients(registered.parameters, internal)
        ranks = Ranks(data_group, registered, gradients)
        source = _source(data, workers, streams, shares, seed, internal["cursors"])
        if ranks.size > 1 and batch != "elastic" and granted() is None:  # A launcher has done so.
            pin_nccl_algorithm()
        ranks.align()

        membership = find_membership(ranks, shares)
        batch, diloco = resolve_method(batch, sync, membership.directions)
        if diloco is not None and streams is not None:
            raise ValueError("streams need sync='step', since a lost share cannot be read again")
        if batch == "exact":
            warn_unless_deterministic(gradients.device)
        if scale_loss is None:
            scale_loss = any(p.dtype == torch.float16 for p in gradients.parameters)

        self._session = session = Session(membership, ranks.rank, ranks.size)
        worker = Worker(session, gradients, ranks, source, seed, scale_loss, internal)
        if warm_up is not None:
            session.report(WarmingUp())
            run_warm_up(warm_up, worker, registered)
        checks = Checks(registered, gradients, ranks, diloco is None, data, streams is not None)
        worker.inspect = checks.inspect
        self._sync = method = (
            StepSync(worker, registered, shares)
            if diloco is None
            else DiLoCoSync(worker, registered, shares, diloco)
        )
        arguments = {"shares": shares, "the seed": seed, "batch": batch, "scale_loss": scale_loss}
        settings = required_settings(registered, ranks, gradients.device, diloco, arguments)
        checkpointer = _checkpointer(checkpoints, membership, ranks, registered, settings)
        saver = Saver(session, registered, method, checkpointer)
        exact_shares = shares if batch == "exact" else None
        loader = Loader(session, registered, history, method, saver, checkpointer, exact_shares)
        self._loop = Loop(session, registered, history, worker, method, checks, saver, loader)

        session.connect(
            StateCallbacks(
                saver.snapshot,
                loader.initialize,
                loader.heal,
                method.full_digest,
                saver.before_exit,
            ),
            _core.JobConfig(shares, batch == "elastic", True, diloco is None, by_name(settings)),
            ranks.broadcast,
            floats=method.floats,
            device=gradients.device,
        )
        if not _join(session, checkpointer):
            loader.report_join()
        membership.before_finishing = self._loop.check_arrival
        saver.wait_for_copies()
        membership.position = Position(self.completed, committed=True)

    @property
    def run_id(self) -> str:
        """An id that is the same on all replicas of a job, and across restarts and resumes."""
        return self._internal["run_id"]

    @property
    def completed(self) -> int:
        """The number of the last step that was committed."""
        return self._internal["completed"]

    def steps(self, total: int | None = None) -> Iterator[Step]:
        """Yields the steps after `completed`, up to number `total`, or until `stop` is called."""
        return self._loop.steps(total)

    def once(self, function: Callable[[], T]) -> T:
        """Calls the function on one replica, or another if that one dies, and gives all its result.

        All replicas must make the same calls in the same order. The hang timeout does not run
        while the function does.
        """
        result: T = self._loop.once(function)
        return result

    def stop(self) -> None:
        """Ends `steps` on all replicas: after this step if all call it, and else after the next.

        Under LocalSGD and DiLoCo the loop ends at the next sync.
        """
        self._sync.wants_stop = True


def _join(session: Session, checkpointer: Checkpointer | None) -> bool:
    """Returns whether the replica has steps to replay before it takes part."""
    membership = session.membership
    if checkpointer is not None:
        checkpointer.attach(session)
    if checkpointer is not None and not membership.supervised:
        session.leave_at(signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    elif membership.supervised or membership.standalone:
        session.leave_at(signal.SIGTERM)
    try:
        return session.join()
    except BaseException:
        if checkpointer is not None:
            checkpointer.release()  # The process may try again, as in a notebook.
        raise


def _source(
    data: Any, workers: int, streams: Any, shares: int, seed: int, cursors: dict[int, Any]
) -> Source:
    if data is not None and not callable(data):
        raise TypeError("data takes a function that gives a share's batch from its ShareKey")
    if streams is not None and not callable(streams):
        raise TypeError("streams takes a function that gives an iterable for a StreamKey")
    if streams is not None and data is not None:
        raise ValueError("give either data or streams")
    if operator.index(workers) < 0 or (workers > 0 and data is None):
        raise ValueError("workers must not be negative, and needs data")
    if streams is not None:
        return StreamSource(streams, shares, seed, cursors)
    if data is None:
        return Source()
    return PrefetchingSource(data, workers) if workers else FunctionSource(data)


def _checkpointer(
    given: Checkpoints | None,
    membership: Membership,
    ranks: Ranks,
    state: RegisteredState,
    settings: RequiredSettings,
) -> Checkpointer | None:
    if not isinstance(given, Checkpoints | None):
        raise TypeError("checkpoints takes a roost.ft.Checkpoints(folder)")
    options = given or membership.directions.checkpoints
    if options is None or membership.directions.rerun is not None:
        return None
    from roost.ft._checkpoints.checkpointer import Checkpointer  # Its import takes a second.

    if (flags := membership.directions.checkpoints) is not None and flags.any_platform:
        options = dataclasses.replace(options, any_platform=True)
    checkpointer = Checkpointer(options, membership, state, settings)
    if not checkpointer.is_in_run_folder:
        job = membership.lighthouse_address if membership.standalone else membership.run_id
        checkpointer.claim(job or ranks.broadcast(f"{os.getpid()} {_core.random_id()}"))
    return checkpointer
