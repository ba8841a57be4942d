"""The order of all that happens around a script's steps and its calls of `once`.

One step goes through `_begin_step`, then `_run_shares`, which ends with the commit, then the rest
of the script's loop body, and then `_end_step`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from roost import _core
from roost._run.events import Position, Weighed
from roost._run.membership import Left
from roost.ft._checks.checks import Checks
from roost.ft._loader import Loader
from roost.ft._once import Once
from roost.ft._saver import Saver
from roost.ft._script.objects import bind_loop_variable
from roost.ft._seeds import keeping_generators
from roost.ft._session import Session
from roost.ft._state import pickles
from roost.ft._state.loop_history import LoopHistory
from roost.ft._state.registered import RegisteredState
from roost.ft._step import Share, Step, StepOutcome
from roost.ft._sync.method import SyncMethod
from roost.ft._sync.worker import Worker


class Loop:
    def __init__(
        self,
        session: Session,
        state: RegisteredState,
        history: LoopHistory,
        worker: Worker,
        sync: SyncMethod,
        checks: Checks,
        saver: Saver,
        loader: Loader,
    ) -> None:
        self._session = session
        self._membership = session.membership
        self._state = state
        self._internal = state.internal
        self._history = history
        self._worker = worker
        self._sync = sync
        self._checks = checks
        self._saver = saver
        self._loader = loader
        self._once = Once(session, state, worker, sync, checks)
        self._rerun = session.membership.directions.rerun  # Set by `roost verify`.
        self._step: Step | None = None  # Until the loop's body has ended.
        self._last_step: Step | None = None  # Of the newest loop that is over.
        self._open_loops = 0
        self._total: int | None = None  # Of the newest loop.

    @property
    def _completed(self) -> int:
        return self._internal["completed"]

    def steps(self, total: int | None) -> Iterator[Step]:
        history = self._history
        self._loader.before_loop()
        history.announce_loop(total)
        self._open_loops, self._total = self._open_loops + 1, total
        taken, step = 0, None
        try:
            while (begun := self._begin_step(total, is_first=step is None)) is not None:
                history.count_step(total, taken := taken + 1)
                yield (step := begun)
        finally:
            self._open_loops -= 1
            self._loader.after_loop()
            self._last_step = step
            if step is not None and step is self._step and step._outcome is not None:  # A `break`.
                self._watch_leader(step)
                self._worker.seed("after loop", str(total))
        if not history.is_catching_up:
            if step is not None and self._sync.is_every_step:
                history.keep_metrics(step.number, step.metrics)
            if self._completed in (total, self._internal["last_step"]):
                self._end_loop()
            self._session.is_at_end = True
        self._last_step = step or self._stand_in_for_last_step(total)
        self._name_last_leader()
        # Or code between loops would draw other numbers after a restart, when the loops are empty.
        self._worker.seed("after loop", str(total))

    def once(self, function: Callable[[], Any]) -> Any:
        self._once.check_returned()
        if self._step and self._step._begun and not self._step._outcome:
            raise RuntimeError("once cannot be called inside a share")
        if self._open_loops > 0:
            result = self._call_once(function, is_outside_loops=False)
        elif recalled := self._history.recall(function, self._internal.get("is_edited", False)):
            result = recalled
        else:
            with keeping_generators():  # As in a restarted script, which only recalls the result.
                self._loader.before_loop()
                result = self._call_once(function, is_outside_loops=True)
            self._history.keep_result(function, result)
            self._name_last_leader()
        return pickles.loads(result)

    def check_arrival(self) -> None:
        """Refuses a restarted script that goes on to its end without coming back to its loop."""
        is_open = self._history.awaits_loop(self._completed) and self._internal["last_step"] is None
        if is_open and not self._internal.get("is_edited"):
            raise RuntimeError(
                f"after a restart the script has not come back to its loop, which is at step "
                f"{self._completed}. The code between its loops runs again with the newest state, "
                "and must not end the script early then; end it with replica.stop() inside a loop"
            )

    def _begin_step(self, total: int | None, is_first: bool) -> Step | None:
        """Returns None if the loop is over."""
        sync = self._sync
        self._once.check_returned()
        self._end_step()
        if not self._enter_loop(total):
            return None
        self._once.check_weights()
        if not self._is_at_end(total):
            if sync.can_admit:
                self._saver.compare_if_due()
            sync.agree_on_stop()
        if self._is_at_end(total):
            return None
        self._membership.position = Position(self._completed + 1)
        self._session.is_at_end, self._membership.leads_at_end = False, None
        is_replay = sync.can_admit and self._wait_for_step()
        # The replica may have healed again meanwhile, from a later step.
        if not self._enter_loop(total) or self._is_at_end(total):
            return None
        number = self._completed + 1
        self._once.begin_step(number)
        step = Step(number, sync.begin_step(is_replay), self._run_shares, self._session.report)
        self._step = step
        self._checks.begin_step(step, is_first)
        self._state.attributes.ignore_changes()
        self._worker.seed("before", number)
        return step

    def _wait_for_step(self) -> bool:
        """Waits until the job lets the next step begin. Returns whether it is only replayed."""
        self._saver.before_entry()
        is_replay = self._session.rounds.enter()
        self._saver.after_entry()
        if not is_replay:
            self._loader.report_join()
        return is_replay

    def _run_shares(self, step: Step, count: int | None) -> Iterator[Share]:
        """Is `step.shares()`. The step is committed when the sync method runs out of shares."""
        saver, shares = self._saver, self._sync.run(step, count)
        self._once.check_weights()
        saver.check_unchanged()
        self._state.attributes.keep_changes()
        if self._checks.before_shares():
            saver.ignore_changes()
        try:
            while True:
                yield next(shares)
                if self._state.is_early(step.number):  # Later, once before the vote will do.
                    saver.check_unchanged()
        except StopIteration as end:
            outcome = end.value
        saver.wait_for_copies()
        self._state.attributes.changes_of_forward()
        self._checks.after_shares(self._worker.has_read_key)
        step._outcome = outcome if self._rerun is None else replace(outcome, leader=False)
        self._internal["completed"] = step.number
        saver.after_commit(step.number)
        self._membership.position = Position(step.number, committed=True)
        # Or the generators would be left as this replica's last share happened to leave them.
        self._worker.seed("after", step.number)
        self._worker.check_progress()

    def _end_step(self) -> None:
        if self._step is not None:
            self._checks.end_step(self._step.skipped or not self._step.committed)
            self._state.attributes.keep_changes()
            self._worker.end_step(self._step.number)
            self._step = None
            self._sync.between_steps()

    def _enter_loop(self, total: int | None) -> bool:
        """Returns False for a loop that had ended before the loaded state was saved."""
        if self._history.has_passed(total, self._completed):
            return False
        self._history.enter_loop(total, self._completed, self._loader.arrive)
        return True

    def _is_at_end(self, total: int | None) -> bool:
        self._end_rerun_if_done()
        ends = [end for end in (total, self._internal["last_step"]) if end is not None]
        return bool(ends) and self._completed >= min(ends)

    def _end_rerun_if_done(self) -> None:
        if self._rerun is not None and self._completed >= self._rerun.last_step:
            self._end_loop()

    def _end_loop(self) -> None:
        self._sync.end_loop()
        self._saver.end_loop(is_early=self._internal["last_step"] is not None)
        digest = _core.hash_of(self._session.all_gather(self._sync.full_digest()))
        self._session.report(Weighed(self._completed, digest))
        if self._rerun is not None and self._completed >= self._rerun.last_step:
            raise Left  # Before the script saves over the run's results.

    def _call_once(self, function: Callable[[], Any], is_outside_loops: bool) -> bytes:
        self.check_arrival()
        self._loader.arrive()
        if is_outside_loops:
            self._end_loop_left_by_break()
        if self._step is not None:
            if self._step._outcome is not None and not self._once.has_changed_weights:
                ends = (self._total, self._internal["last_step"])
                self._saver.before_once(is_last_step=self._completed in ends)
            self._state.attributes.keep_changes()
        return self._once.agree_on(function, is_in_loop=self._step is not None)

    def _end_loop_left_by_break(self) -> None:
        """A generator cannot tell a `break` from an exception. A call of `once` after it can."""
        step, history = self._step, self._history
        if step is None:
            if history.has_broken and not self._session.is_at_end:  # The job has resumed there.
                self._saver.end_loop(is_early=True)
                self._session.is_at_end = True
            return
        is_committed = step._outcome is not None
        was_loop = history.has_looped(self._completed)  # And not a single `next(replica.steps())`.
        if not (is_committed or was_loop):
            return
        if not is_committed:  # The `break` came before the shares.
            self._step = None
            self._checks.end_step(is_skipped=True)
        self._end_step()
        self._end_rerun_if_done()
        self._sync.end_loop()
        self._session.is_at_end = True
        if was_loop:
            self._once.check_weights()
            history.has_broken = True
            self._saver.end_loop(is_early=True)
        elif not self._once.has_changed_weights:
            self._saver.before_once(self._completed in (self._total, self._internal["last_step"]))

    def _stand_in_for_last_step(self, total: int | None) -> Step:
        """Code after a loop may use the loop's variable, also if a restart has left it empty."""
        number = self._completed if total is None else min(total, self._completed)
        step = Step(number, self._history.is_catching_up, self._run_shares, self._session.report)
        step._begun = True
        step._outcome = StepOutcome(self._history.metrics_at(number), [], False, False)
        if number > 0:
            bind_loop_variable(sys._getframe(2), step)
        return step

    def _name_last_leader(self) -> None:
        """Updates `step.leader` for code after the loop, since that step's leader may have died."""
        step = self._last_step
        if step and step._outcome and self._session.is_at_end and self._rerun is None:
            leads = self._sync.leads and self._session.rank == 0
            step._outcome = replace(step._outcome, leader=leads)
            self._watch_leader(step)

    def _watch_leader(self, step: Step) -> None:
        """The job fails if the script asks for the leader, and no replica that ends was it."""
        if self._rerun is None:
            step._on_leader = functools.partial(setattr, self._membership, "leads_at_end")
