"""The result of a check, and how it is printed."""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from roost._common.output import say

_NAMES_SHOWN = 6


class Verdict(enum.Enum):
    OK = "ok"
    WARNING = "warn"
    FAILURE = "FAIL"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    topic: str
    text: str
    remedy: str = ""


def ok(topic: str, text: str) -> Finding:
    return Finding(Verdict.OK, topic, text)


def warning(topic: str, text: str, remedy: str) -> Finding:
    return Finding(Verdict.WARNING, topic, text, remedy)


def failure(topic: str, text: str, remedy: str) -> Finding:
    return Finding(Verdict.FAILURE, topic, text, remedy)


def abbreviated(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class Report:
    """Prints as it goes, as a check may have to wait for its timeout."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Verdict] = collections.Counter()

    def add(self, title: str, findings: Iterable[Finding], table: Sequence[str] = ()) -> None:
        say("\n".join([title, *(f"  {line}" for line in table)]))
        for finding in findings:
            self._counts[finding.verdict] += 1
            text = " ".join(finding.text.split())
            say(f"  {finding.verdict.value:<4}  {finding.topic:<13} {text}")
            if finding.remedy:
                say(f"        {'remedy':<13} {finding.remedy}")
        say("")

    def finish(self) -> int:
        """Returns the exit status."""
        passed, warned, failed = (self._counts[verdict] for verdict in Verdict)
        say(f"Checks: {passed} passed, {warned} warned, {failed} failed")
        return 1 if failed else 0
