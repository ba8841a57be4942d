"""Shows a job's progress: live on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import sys
import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from roost._common.output import say
from roost._common.printable import printable
from roost._launch.plan import Program
from roost._run.progress import Progress, State

_STYLES = {
    State.TRAINING: "green",
    State.HEALING: "yellow",
    State.DOWN: "red",
    State.WAITING: "red",
    State.ABANDONED: "red",
}
_SECONDS_BETWEEN_LINES = 2.0
_SECONDS_BETWEEN_FRAMES = 0.1


class Display:
    """Plain lines. Steps are shown only if their total is known, as it is not for a script."""

    def __init__(self, progress: Progress, total: int | None, unit: str | None = None) -> None:
        self._progress = progress
        self._total, self._unit = total, unit
        self._shown_step = 0
        self._shown_at = -_SECONDS_BETWEEN_LINES

    def note(self, text: str, style: str = "") -> None:
        say(text)

    def refresh(self) -> None:
        step, now = self._progress.step, time.monotonic()
        due = now - self._shown_at >= _SECONDS_BETWEEN_LINES or step == self._total
        if self._total is not None and step != self._shown_step and due:
            self._shown_step, self._shown_at = step, now
            training = len(self._progress.replicas_in(State.TRAINING))
            say(f"{self._headline()}  {training}/{len(self._progress.states)} replicas")

    def close(self) -> None:
        pass

    def _headline(self) -> str:
        last, rate = self._progress.last, self._progress.weight_per_second
        if last is None:
            return "starting the replicas"
        speed = "" if rate is None or self._unit is None else f"  {rate:,.0f} {self._unit}/s"
        return f"step {last.step}/{self._total}  loss {last.loss:.4f}{speed}"


class LiveDisplay(Display):
    def __init__(self, progress: Progress, total: int, unit: str | None) -> None:
        super().__init__(progress, total, unit)
        self._live = Live(console=Console(highlight=False), auto_refresh=False)
        self._live.start()

    def note(self, text: str, style: str = "") -> None:
        self._live.console.print(Text(printable(text), style))

    def refresh(self) -> None:
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_FRAMES:
            self._shown_at = time.monotonic()
            self._live.update(self._frame(), refresh=True)

    def close(self) -> None:
        self._live.update(self._frame())
        self._live.stop()

    def _frame(self) -> Group:
        states = (
            Text(f"{replica}: {state.value:9}", _STYLES.get(state, "dim"))
            for replica, state in self._progress.states.items()
        )
        return Group(
            Text(self._headline(), "bold"),
            Group(ProgressBar(self._total, self._progress.step, width=60), Text()),
            Text("replica ") + Text("  ").join(states),
        )


def open_display(progress: Progress, program: Program | None) -> Display:
    total, unit = (None, None) if program is None else (program.total_steps, program.weight_unit)
    if total is not None and sys.stdout.isatty() and not Console().is_dumb_terminal:
        return LiveDisplay(progress, total, unit)
    return Display(progress, total, unit)
