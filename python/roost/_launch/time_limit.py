"""Stops a job with a checkpoint before the SLURM allocation that its controller runs in ends."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

from roost._common.errors import InputError
from roost._common.output import say
from roost._launch.plan import Plan
from roost.job.slurm._commands import own_allocation
from roost.job.slurm._time_limit import TimeLimit


@contextlib.contextmanager
def stopping_before_time_limit(plan: Plan) -> Iterator[None]:
    """SLURM's own SIGTERM comes only at the limit, and may reach only a shell."""
    settings, job = plan.settings, own_allocation()
    # Under --on slurm the hosts get notice, and detached ones elsewhere outlive the allocation.
    if job is None or settings.on == "slurm" or (settings.detach and not settings.is_local):
        yield
        return
    has_ended, has_notice = threading.Event(), threading.Event()

    def watch() -> None:
        limit = TimeLimit(job)
        began_late = limit.is_near()  # Then it may use the time that is left.
        while not has_ended.wait(0.5):
            if has_notice.is_set() or (not began_late and limit.is_near()):
                say(f"SLURM job {job} is about to end")
                with contextlib.suppress(InputError):  # No checkpoint could be written either.
                    plan.folder.request("stop")
                return

    usual = signal.signal(signal.SIGUSR1, lambda *_: has_notice.set())
    threading.Thread(target=watch, name="roost-time-limit", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        signal.signal(signal.SIGUSR1, usual)
