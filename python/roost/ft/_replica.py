"""One whole copy of the model, and its part in the job."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from roost import _core
from roost._common.nccl import pin_nccl_algorithm
from roost._run.algorithms import DiLoCo
from roost._run.events import Position, WarmingUp, Weighed
from roost._run.membership import Checkpoints, Left, Membership, granted
from roost.ft._checks import Checks
from roost.ft._course import Course
from roost.ft._data import Function, Prefetched, ShareKey, Source, StreamKey, Streams
from roost.ft._diloco import Periodic
from roost.ft._every_step import EveryStep
from roost.ft._gradients import Gradients
from roost.ft._joining import (
    Terms,
    by_name,
    describe_terms,
    find_membership,
    resolve_method,
    warn_unless_deterministic,
)
from roost.ft._keeper import Keeper
from roost.ft._objects import bind_loop_variable
from roost.ft._once import Once
from roost.ft._ranks import Ranks
from roost.ft._rounds import Rounds
from roost.ft._seeds import derive_seed, keeping_generators, seed_generators
from roost.ft._session import Session
from roost.ft._state import RegisteredState
from roost.ft._step import Share, Step, StepOutcome
from roost.ft._warm_up import run_warm_up
from roost.ft._worker import Worker

if TYPE_CHECKING:
    from roost.ft._checkpoints import Checkpointer

T = TypeVar("T")


class Replica:
    """Joins the job, and returns once `model` and `state` are restored from a peer or a checkpoint.

    Under `roost run` it is one of several; in a plain process it is alone, and gives the same bits.

    Args:
        model: its gradients are averaged, and its `state_dict` heals peers.
        state: all else that a peer needs to go on: dicts, and objects with `state_dict`.
        shares: how many pieces each step's batch has. It decides the bits.
        data: gives `share.batch`, from the key alone.
        workers: processes that call `data` ahead of time.
        streams: in place of `data`, gives an iterable of batches for each slot of a step.
        seed: the random generators are seeded from it for each share.
        batch: "exact", where every step sums all its shares, or "elastic".
        sync: "step", or the settings of LocalSGD or DiLoCo.
        data_group: the ranks of this replica that see different data.
        scale_loss: for fp16. By default it is on if a parameter has that type.
        checkpoints: in place of those that `roost run` keeps in its run folder.
        warm_up: gives the loss of a batch from `data`. A forward and a backward pass through it
            come before the join, so that a joiner has compiled by the time it takes its snapshot.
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
        shares, self._seed = operator.index(shares), operator.index(seed)
        if not 1 <= shares <= _core.MAX_SHARES:
            raise ValueError(f"shares must be from 1 to {_core.MAX_SHARES}, not {shares}")
        self._state = registered = RegisteredState(model, state)
        own = self._own = registered.own
        own.update(run_id="", completed=0, last_step=None, cursors={}, worker={})
        self._course = Course(own.setdefault("course", {}))
        gradients = Gradients(registered.parameters, own)
        ranks = Ranks(data_group, registered, gradients)
        source = _source(data, workers, streams, shares, self._seed, own["cursors"])
        if warm_up is not None and not callable(warm_up):
            raise TypeError("warm_up takes a function that gives the loss of a batch")
        if ranks.size > 1 and batch != "elastic" and granted() is None:  # A launcher has done so.
            pin_nccl_algorithm()
        ranks.align()
        membership = find_membership(ranks)
        if membership.replicas > shares:
            raise ValueError(
                f"{membership.replicas} replicas need at least as many shares, not {shares}; "
                "raise shares, or lower --replicas"
            )
        batch, method = resolve_method(batch, sync, membership.directions)
        if method is not None and streams is not None:
            raise ValueError("streams need sync='step', since a lost share cannot be read again")
        if batch == "exact":
            warn_unless_deterministic(gradients.device)
        if scale_loss is None:
            scale_loss = any(p.dtype == torch.float16 for p in gradients.parameters)

        self._worker = worker = Worker(gradients, ranks, source, seed, scale_loss, own["worker"])
        if warm_up is not None:
            if ranks.rank == 0:
                membership.report(WarmingUp())
            run_warm_up(warm_up, worker, registered)
            self._seed_generators("after warm-up")
        self._checks = Checks(
            registered, gradients, ranks, method is None, data, streams is not None
        )
        worker.inspect = self._checks.inspect
        self._rounds: Rounds = (
            EveryStep(worker, registered, shares, membership.directions)
            if method is None
            else Periodic(worker, registered, shares, method)
        )
        arguments = {"shares": shares, "the seed": seed, "batch": batch, "scale_loss": scale_loss}
        terms = describe_terms(registered, ranks, gradients.device, method, arguments)
        checkpointer = _checkpointer(checkpoints, membership, ranks, registered, terms)
        exact_shares = shares if batch == "exact" else None
        self._keeper = keeper = Keeper(
            registered, self._course, self._rounds, checkpointer, exact_shares
        )
        self._session = worker.session = keeper.session = Session(
            membership,
            keeper,
            _core.Charter(shares, batch == "elastic", True, method is None, by_name(terms)),
            rank=ranks.rank,
            ranks=ranks.size,
            broadcast=ranks.broadcast,
            floats=self._rounds.floats,
            device=gradients.device,
        )
        if checkpointer is not None:
            checkpointer.attach(self._session)
        if checkpointer is not None and not membership.supervised:
            self._session.leave_at(signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        elif membership.supervised or membership.standalone:
            self._session.leave_at(signal.SIGTERM)

        self._rerun = membership.directions.rerun
        self._step: Step | None = None  # Until its body has ended.
        self._last_step: Step | None = None  # Of the newest loop that is over.
        self._loops = 0
        self._total: int | None = None  # Of the newest.
        self._once = Once(
            self._session,
            self._rounds,
            registered,
            self._checks,
            gradients.device,
            self._seed_generators,
        )
        try:
            keeper.announce_unless(self._session.join())
        except BaseException:
            if checkpointer is not None:
                checkpointer.release()  # The process may try again, as in a notebook.
            raise
        membership.before_finishing = self._check_arrival
        keeper.settle()
        membership.position = Position(self.completed, committed=True)

    @property
    def run_id(self) -> str:
        """The same on all replicas of a job, and across restarts and resumes."""
        return str(self._own["run_id"])

    @property
    def completed(self) -> int:
        """The number of the last step that was committed."""
        return int(self._own["completed"])

    def steps(self, total: int | None = None) -> Iterator[Step]:
        """The steps after `completed`, up to number `total`."""
        self._keeper.before_loop()
        self._course.announce_loop(total)
        self._loops, self._total = self._loops + 1, total
        taken, step = 0, None
        try:
            while self._begin_step(total, is_first=step is None):
                assert self._step is not None
                self._course.count_step(total, taken := taken + 1)
                yield (step := self._step)
        finally:
            self._loops -= 1
            self._keeper.after_loop()
            self._last_step = step
            if step is not None and step is self._step and step._outcome is not None:  # A `break`.
                self._watch_leader(step)
                self._seed_generators("after loop", str(total))
        if not self._course.is_catching_up:
            if step is not None and self._rounds.keeps_state:
                self._course.keep_metrics(step.number, step.metrics)
            if self.completed in (total, self._own["last_step"]):
                self._end_loop()
            self._session.is_at_end = True
        self._leave_last_step(total, step)
        # Or code between loops would draw other numbers after a restart, when they are empty.
        self._seed_generators("after loop", str(total))

    def once(self, function: Callable[[], T]) -> T:
        """One replica calls it, or another if that one dies, and all get its result.

        All replicas must make the same calls. No deadline runs meanwhile.
        """
        self._once.check_returned()
        if self._step and self._step._begun and not self._step._outcome:
            raise RuntimeError("once cannot be called inside a share")
        if self._loops > 0:
            result = self._call_once(function, outside=False)
        elif recalled := self._course.recall(function, bool(self._own.get("is_edited"))):
            result = recalled
        else:
            with keeping_generators():  # As a restarted script does, which may leave the call out.
                self._keeper.before_loop()
                result = self._call_once(function, outside=True)
            self._course.keep_result(function, result)
            self._name_last_leader()
        value: T = pickle.loads(result)
        return value

    def stop(self) -> None:
        """Ends `steps` on all replicas: after this step if all call it, and else after the next.

        Under LocalSGD and DiLoCo it ends at the next sync.
        """
        self._rounds.wants_stop = True

    def _leave_last_step(self, total: int | None, step: Step | None) -> None:
        """Code after a loop may go on to use its variable, also if it was empty after a restart."""
        if step is None:
            number = self.completed if total is None else min(total, self.completed)
            step = Step(number, self._course.is_catching_up, self._run, self._session.report)
            step._begun = True
            step._outcome = StepOutcome(self._course.metrics_at(number), [], False, False)
            if number > 0:
                bind_loop_variable(sys._getframe(2), step)
        self._last_step = step
        self._name_last_leader()

    def _name_last_leader(self) -> None:
        """The last step's own may have died."""
        step = self._last_step
        if step and step._outcome and self._session.is_at_end and self._rerun is None:
            leads = self._rounds.leads and self._session.rank == 0
            step._outcome = replace(step._outcome, leader=leads)
            self._watch_leader(step)

    def _watch_leader(self, step: Step) -> None:
        """The job fails if the script asks for it, and no replica that ends is the leader."""
        if self._rerun is None:
            step._on_leader = functools.partial(setattr, self._session.membership, "leads_at_end")

    def _check_arrival(self) -> None:
        is_open = self._course.awaits_loop(self.completed) and self._own["last_step"] is None
        if is_open and not self._own.get("is_edited"):
            raise RuntimeError(
                f"after a restart the script has not come back to its loop, which is at step "
                f"{self.completed}. The code between its loops runs again with the newest state, "
                "and must not end the script early then; end it with replica.stop() inside a loop"
            )

    def _call_once(self, function: Callable[[], Any], outside: bool) -> bytes:
        self._check_arrival()
        self._keeper.arrive()
        self._prepare_once(outside)
        if self._step is not None:
            self._state.attributes.keep_changes()
        return self._once.agree_on(function, is_in_loop=self._step is not None)

    def _prepare_once(self, outside: bool) -> None:
        if self._step is None:
            if outside and self._course.has_broken and not self._session.is_at_end:  # A resume.
                self._keeper.end_loop(is_early=True)
                self._session.is_at_end = True
            return
        is_committed, has_broken = (
            self._step._outcome is not None,
            self._course.has_looped(self.completed),
        )
        if outside and (is_committed or has_broken):
            if not is_committed:  # The `break` came before the shares.
                self._step = None
                self._checks.end_step(is_skipped=True)
            self._end_step()
            self._is_at_end(None)
            self._rounds.end_loop()
            self._session.is_at_end = True
        if outside and has_broken:
            self._once.check_weights()
            self._course.has_broken = True
            self._keeper.end_loop(is_early=True)
        elif is_committed and not self._once.has_changed_weights:
            self._keeper.before_once(self.completed in (self._total, self._own["last_step"]))

    def _is_at_end(self, total: int | None) -> bool:
        if self._rerun is not None and self.completed >= self._rerun.last_step:
            self._end_loop()
        ends = [end for end in (total, self._own["last_step"]) if end is not None]
        return bool(ends) and self.completed >= min(ends)

    def _reaches(self, total: int | None) -> bool:
        """False for a loop that had ended before the restored state was saved."""
        if self._course.has_passed(total, self.completed):
            return False
        self._course.enter_loop(total, self.completed, self._keeper.arrive)
        return True

    def _begin_step(self, total: int | None, is_first: bool) -> bool:
        self._once.check_returned()
        self._end_step()
        if not self._reaches(total):
            return False
        self._once.check_weights()
        if not self._is_at_end(total):
            if self._rounds.at_entry:
                self._keeper.compare_if_due()
            self._rounds.agree_on_stop()
        if self._is_at_end(total):
            return False
        self._session.membership.position = Position(self.completed + 1)
        self._session.is_at_end, self._session.membership.leads_at_end = False, None
        replaying = self._rounds.at_entry and self._keeper.enter()
        # It may have healed again meanwhile, from a later step.
        if not self._reaches(total) or self._is_at_end(total):
            return False
        self._once.begin_step(self.completed + 1)
        replaying = self._rounds.begin_step(replaying)
        self._step = Step(self.completed + 1, replaying, self._run, self._session.report)
        self._checks.begin_step(self._step, is_first)
        self._state.attributes.ignore_changes()
        self._seed_generators("before", self._step.number)
        return True

    def _run(self, step: Step, count: int | None) -> Iterator[Share]:
        keeper, shares = self._keeper, self._rounds.run(step, count)
        self._once.check_weights()
        keeper.check_unchanged()
        self._state.attributes.keep_changes()
        if self._checks.before_shares():
            keeper.excuse_changes()
        try:
            while True:
                yield next(shares)
                keeper.check_unchanged()
        except StopIteration as end:
            outcome = end.value
        keeper.settle()
        self._state.attributes.changes_of_forward()
        self._checks.after_shares(self._worker.has_read_key)
        step._outcome = outcome if self._rerun is None else replace(outcome, leader=False)
        self._own["completed"] = step.number
        keeper.count_step(step.number)
        self._session.membership.position = Position(step.number, committed=True)
        # Or the generators would be left as this replica's last share happened to leave them.
        self._seed_generators("after", step.number)
        self._worker.check_progress()

    def _end_step(self) -> None:
        if self._step is not None:
            self._checks.end_step(self._step.skipped or not self._step.committed)
            self._state.attributes.keep_changes()
            self._worker.end_step(self._step.number)
            self._step = None
            self._rounds.between_steps()

    def _end_loop(self) -> None:
        self._rounds.end_loop()
        self._keeper.end_loop(is_early=self._own["last_step"] is not None)
        digest = _core.hash_of(self._session.confer(self._rounds.audit()))
        self._session.report(Weighed(self.completed, digest))
        if self._rerun is not None and self.completed >= self._rerun.last_step:
            raise Left  # Before the program saves over the run's results.

    def _seed_generators(self, *occasion: int | str) -> None:
        seed_generators(derive_seed(self._seed, *occasion))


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
        return Streams(streams, shares, seed, cursors)
    if data is None:
        return Source()
    return Prefetched(data, workers) if workers else Function(data)


def _checkpointer(
    given: Checkpoints | None,
    membership: Membership,
    ranks: Ranks,
    state: RegisteredState,
    terms: Terms,
) -> Checkpointer | None:
    if not isinstance(given, Checkpoints | None):
        raise TypeError("checkpoints takes a roost.ft.Checkpoints(folder)")
    options = given or membership.directions.checkpoints
    if options is None or membership.directions.rerun is not None:
        return None
    from roost.ft._checkpoints import Checkpointer  # Its import takes a second.

    if (flags := membership.directions.checkpoints) is not None and flags.any_platform:
        options = dataclasses.replace(options, any_platform=True)
    checkpointer = Checkpointer(options, membership, state, terms)
    if not checkpointer.is_in_run_folder:
        job = membership.lighthouse_address if membership.standalone else membership.run_id
        checkpointer.claim(job or ranks.broadcast(f"{os.getpid()} {_core.random_id()}"))
    return checkpointer
