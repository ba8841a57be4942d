"""The controller's decisions in orders of events that are hard to bring about."""

import signal
from pathlib import Path

import pytest

from roost._core import Cause, ReplicaOutcome
from roost._launch.endings import Ending, Interrupted, JobFailed
from roost._run.events import Committed, Fault, Joined, Position, Resumed, Retired
from roost._run.progress import Progress
from roost._run.settings import JobSettings


def report(replica, step, epoch):
    return Committed(replica, step, 1.0, 1.0, [replica], (), False, epoch=epoch)


def test_reports_from_before_a_resume_stay_out_of_the_new_history():
    progress = Progress(2)
    progress.on_resumed(Resumed(100, reported=100, epoch=7))
    assert not any(progress.on_committed(report(0, step, 5), 0) for step in range(101, 300))
    assert progress.on_committed(report(1, 101, 8), 0) == [report(1, 101, 8)]


def test_a_stop_ends_the_wait_for_a_replica_that_hangs_after_the_last_step():
    progress = Progress(2)
    ending = Ending(JobSettings(replicas=2), progress, checkpoint=None, folder=Path("runs/a"))
    for replica in (0, 1):
        progress.on_joined(Joined(replica, 0, 0, []))
        progress.on_committed(report(replica, 1, 1), 1)
    progress.on_retired(finished := Retired(0, ReplicaOutcome.FINISHED, completed=1))
    ending.on_retired(finished, now=1)
    assert not ending.is_over(1000)
    ending.on_interrupt(signal.SIGTERM, 1000)
    assert ending.is_over(1010)


def interrupted_with_one_replica_behind():
    progress = Progress(2)
    ending = Ending(
        JobSettings(replicas=2, checkpoint_every=10),
        progress,
        checkpoint=None,
        folder=Path("runs/a"),
    )
    for replica in (0, 1):
        progress.on_joined(Joined(replica, 0, 0, []))
    progress.on_committed(report(0, 1, 1), 1)
    assert ending.on_interrupt(signal.SIGINT, 1)
    ending.on_checkpoint(1, on_leaving=True, now=2)
    progress.on_retired(Retired(0, ReplicaOutcome.LEFT))
    assert not ending.is_over(3)
    return progress, ending


def test_an_interrupt_waits_for_a_replica_that_takes_one_more_step():
    progress, ending = interrupted_with_one_replica_behind()
    progress.on_committed(report(1, 2, 1), 3)
    assert ending.on_checkpoint(2, on_leaving=True, now=4)
    assert not ending.on_checkpoint(1, on_leaving=False, now=4)
    progress.on_retired(Retired(1, ReplicaOutcome.LEFT))
    with pytest.raises(Interrupted, match="resumes from step 2"):
        ending.is_over(4)


def test_an_interrupt_with_its_checkpoint_does_not_wait_out_a_replica_that_is_stuck():
    _, ending = interrupted_with_one_replica_behind()
    with pytest.raises(Interrupted, match="resumes from step 1"):
        ending.is_over(60)


def test_a_long_pause_below_the_minimum_ends_with_a_checkpoint():
    progress = Progress(2)
    ending = Ending(
        JobSettings(replicas=2, min_replicas=2), progress, checkpoint=None, folder=Path("runs/a")
    )
    progress.on_joined(Joined(0, 0, 0, []))
    progress.on_committed(report(0, 1, 1), 1)
    assert not any(ending.is_over(now) for now in (1, 590))
    assert ending.take_wind_down_request()
    ending.on_checkpoint(1, on_leaving=True, now=591)
    progress.on_retired(Retired(0, ReplicaOutcome.LEFT))
    with pytest.raises(
        JobFailed, match="min-replicas; the same command with --out runs/a resumes from step 1"
    ):
        ending.is_over(592)


def test_an_exception_after_the_last_step_is_survived_if_a_resume_has_redone_that_code():
    progress = Progress(1)
    ending = Ending(JobSettings(replicas=1), progress, checkpoint=1, folder=Path("runs/a"))
    progress.on_committed(report(0, 1, 1), 1)
    progress.on_fault(Fault("trainer", 0, Cause.EXCEPTION, "", "", Position(1, committed=True)))
    ending.on_resumed(1, now=2, is_past=False)
    progress.on_retired(finished := Retired(0, ReplicaOutcome.FINISHED, completed=1))
    ending.on_retired(finished, now=3)
    assert ending.is_over(3)
