"""`roost verify`: computes a run again on one replica, and compares it with its event log."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from roost._common.errors import InputError
from roost._common.output import say
from roost._core import Reason, describe
from roost._launch.event_writer import as_hex
from roost._launch.launcher import JobFailed, Launcher, Program
from roost._run.events import Committed, Event, Weighed
from roost._run.membership import Rerun
from roost._run.run_folder import FORMAT, RunFolder
from roost._run.settings import JobSettings

S = TypeVar("S")


class _Logged(NamedTuple):
    shares: range | list[int]
    loss: float | None
    digest: str


class _Verified(Exception):
    pass


@contextlib.contextmanager
def verification_of(name: str) -> Iterator[Verification]:
    with tempfile.TemporaryDirectory(prefix="roost-verify-") as scratch:
        yield Verification(RunFolder(name), scratch)


class Verification:
    def __init__(self, original: RunFolder, scratch: str) -> None:
        self.original = original
        self.started: dict[str, Any] = {}
        self.finished: dict[str, Any] = {}
        self._steps: list[_Logged] = []  # The surviving history.
        self._weights: dict[int, set[str]] = {}  # More than one, if the replicas differed.
        self._has_diverged = False
        self._results: dict[tuple[int, int], list[object]] = {}
        try:
            for event in original.read_events():
                self._read(event)
            if not self._steps:
                raise InputError(f"{original.path} holds no run that has taken a step")
            names = self.started.keys() & {*JobSettings().deciding(), "hash_every"}
            same = {name: self.started[name] for name in names}
            settings = JobSettings(
                out=scratch, replicas=1, checkpoint_every=0, max_restarts=0, **same
            )
            with contextlib.suppress(OSError):  # A run that was moved may still find its files.
                os.chdir(self.started["directory"])
        except (KeyError, TypeError):
            raise InputError(f"{original.events} is not an event log of Roost's") from None
        self.launcher = Launcher(settings, {})

    def recorded(self, cls: type[S]) -> S:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        # A run that is older than a switch had it off.
        started = {**{each.name: False for each in fields if each.default is False}, **self.started}
        try:
            values = {field.name: started[field.name] for field in fields}
        except KeyError as error:
            raise InputError(f"{self.original.events} does not record {error}") from None
        return cls(**{key: tuple(v) if isinstance(v, list) else v for key, v in values.items()})

    def run(self, program: Program, announcement: Sequence[str] = ()) -> None:
        last = len(self._steps)
        if self._has_diverged:
            raise JobFailed("Not reproduced: the run stopped because its replicas differed.")
        steps = [] if self.launcher.settings.batch == "exact" else self._steps
        shares = {number: step.shares for number, step in enumerate(steps, 1)}
        rerun = Rerun(self.started["run_id"], last, shares, self._results)
        with contextlib.suppress(_Verified):
            program = dataclasses.replace(program, total_steps=last, saves_model=False)
            self.launcher.run(
                program, {}, announcement=announcement, rerun=rerun, observe=self._compare
            )
            raise JobFailed(f"Not reproduced: the program ended before step {last}.")
        count = sum(len(step.shares) for step in self._steps)
        what = "final weights" if last in self._weights else "weights before the last step"
        say(f"Verified {last} steps and {count} shares: the same losses, and the same {what}.")

    def _read(self, event: dict[str, Any]) -> None:
        match event.get("event"):
            case "run_started":
                if event["format"] != FORMAT:
                    raise InputError(f"{self.original.path} is from another version of Roost")
                self.started = self.started or event
            case "resumed":
                self._has_diverged = False
                del self._steps[event["step"] :]
                self._weights = {s: w for s, w in self._weights.items() if s <= event["step"]}
            case "step" if "digest" not in event:
                raise InputError("only a run of roost.ft that syncs at every step can be verified")
            case "step" if event["step"] != len(self._steps) + 1:
                raise InputError(f"{self.original.events} lacks step {len(self._steps) + 1}")
            case "step":
                self._steps.append(
                    _Logged(_compact(event["shares"]), event["loss"], event["digest"])
                )
            case "weights":
                self._weights.setdefault(event["step"], set()).add(event["digest"])
            # The log has this cause only as text.
            case "run_stopped" if describe(Reason.NO_MAJORITY) in event["cause"]:
                self._has_diverged = True
            case "once":
                self._results[event["step"], event["call"]] = event["results"]
            case "run_finished":
                self.finished = event

    def _compare(self, event: Event) -> None:
        if isinstance(event, Committed) and event.step <= len(self._steps):
            logged = self._steps[event.step - 1]
            loss = event.loss if math.isfinite(event.loss) else None
            if as_hex(event.digest or 0) != logged.digest:
                advice = "; seed the generators before building the model" * (event.step == 1)
                raise JobFailed(
                    f"Not reproduced: step {event.step} began with other weights{advice}."
                )
            if list(event.shares) != list(logged.shares):
                raise JobFailed(f"Not reproduced: step {event.step} drops or repeats a share.")
            if loss != logged.loss:
                raise JobFailed(
                    f"Not reproduced: the loss of step {event.step} is {loss}, and the log has "
                    f"{logged.loss}."
                )
            if event.step == len(self._steps) and event.step not in self._weights:
                raise _Verified
        elif isinstance(event, Weighed) and event.step in self._weights:
            if {as_hex(event.digest)} != self._weights[event.step]:
                raise JobFailed(f"Not reproduced: the weights after step {event.step} differ.")
            if event.step == len(self._steps):
                raise _Verified


def _compact(shares: list[int]) -> range | list[int]:
    whole = range(shares[0], shares[0] + len(shares)) if shares else range(0)
    return whole if shares == list(whole) else shares
