"""The controller's decisions in orders of events that are hard to bring about."""

import signal

import pytest

from roost._launch.endings import Ending, Interrupted, JobFailed
from roost._launch.reports import Leaving
from roost._launch.staging.files import FileServer, fetch
from roost._launch.supervisors.handover import Handover
from roost._run.events import Checkpointed, Committed, Fault, Joined, Position, Resumed, Retired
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
    ending = Ending(JobSettings(replicas=2), progress, checkpoint=None)
    for replica in (0, 1):
        progress.on_joined(Joined(replica, 0, 0, []))
        progress.on_committed(report(replica, 1, 1), 1)
    progress.on_retired(finished := Retired(0, "finished", completed=1))
    ending.on_retired(finished, now=1)
    assert not ending.is_over(1000)
    ending.on_interrupt(signal.SIGTERM, 1000)
    assert ending.is_over(1010)


def interrupted_with_one_replica_behind():
    progress = Progress(2)
    ending = Ending(JobSettings(replicas=2, checkpoint_every=10), progress, checkpoint=None)
    for replica in (0, 1):
        progress.on_joined(Joined(replica, 0, 0, []))
    progress.on_committed(report(0, 1, 1), 1)
    assert ending.on_interrupt(signal.SIGINT, 1)
    ending.on_checkpoint(1, on_leaving=True, now=2)
    progress.on_retired(Retired(0, "left"))
    assert not ending.is_over(3)
    return progress, ending


def test_an_interrupt_waits_for_a_replica_that_takes_one_more_step():
    progress, ending = interrupted_with_one_replica_behind()
    progress.on_committed(report(1, 2, 1), 3)
    assert ending.on_checkpoint(2, on_leaving=True, now=4)
    assert not ending.on_checkpoint(1, on_leaving=False, now=4)
    progress.on_retired(Retired(1, "left"))
    with pytest.raises(Interrupted, match="resumes from step 2"):
        ending.is_over(4)


def test_an_interrupt_with_its_checkpoint_does_not_wait_out_a_replica_that_is_stuck():
    _, ending = interrupted_with_one_replica_behind()
    with pytest.raises(Interrupted, match="resumes from step 1"):
        ending.is_over(60)


def test_a_long_pause_below_the_minimum_ends_with_a_checkpoint():
    progress = Progress(2)
    ending = Ending(JobSettings(replicas=2, min_replicas=2), progress, checkpoint=None)
    progress.on_joined(Joined(0, 0, 0, []))
    progress.on_committed(report(0, 1, 1), 1)
    assert not any(ending.is_over(now) for now in (1, 590))
    assert ending.take_wish_to_wind_down()
    ending.on_checkpoint(1, on_leaving=True, now=591)
    progress.on_retired(Retired(0, "left"))
    with pytest.raises(JobFailed, match="min-replicas; the same command resumes from step 1"):
        ending.is_over(592)


def test_an_exception_after_the_last_step_is_survived_if_a_resume_has_redone_that_code():
    progress = Progress(1)
    ending = Ending(JobSettings(replicas=1), progress, checkpoint=1)
    progress.on_committed(report(0, 1, 1), 1)
    progress.on_fault(Fault("trainer", 0, "exception", "", "", Position(1, committed=True)))
    ending.on_resumed(1, now=2, is_past=False)
    progress.on_retired(finished := Retired(0, "finished", completed=1))
    ending.on_retired(finished, now=3)
    assert ending.is_over(3)


def handover_after_step_5(*news):
    handover = Handover()
    for message in (*(report(replica, 5, 1) for replica in range(3)), *news):
        handover.hear(message, now=0)
    return handover


def test_replicas_that_leave_keep_their_state_until_one_has_saved_it():
    handover = handover_after_step_5(*(Leaving(each, 5, writes=each == 0) for each in range(3)))
    assert handover.decide(doomed=(), now=100) == {}
    handover.hear(Fault("trainer", 0, "crash", "", ""), 100)
    assert handover.decide((), 100) == {1: True}
    handover.hear(Retired(1, "left"), 101)  # Its disk was full.
    assert handover.decide((), 101) == {2: True}


def test_a_replica_that_leaves_is_let_go_once_its_state_is_safe():
    leaving = Leaving(2, 5, writes=False)
    assert handover_after_step_5(leaving).decide(doomed=(), now=0) == {}
    assert handover_after_step_5(leaving).decide(doomed=(), now=3) == {2: False}
    assert handover_after_step_5(leaving, report(0, 7, 2)).decide((), 0) == {2: False}
    assert handover_after_step_5(leaving, Checkpointed(5, True)).decide((0, 1), 0) == {2: False}
    assert handover_after_step_5(leaving).decide(doomed=(0, 1), now=3) == {}
    assert handover_after_step_5(leaving).decide(doomed=(0, 1), now=60) == {2: True}


def test_any_number_of_hosts_can_fetch_one_file_at_once(tmp_path, spawn_procs):
    (original := tmp_path / "tokens").write_bytes(b"abc")
    server = spawn_procs().spawn("server", FileServer)
    offers = [server.offer.call_one(original, False).get()[0] for _ in range(1000)]
    assert fetch(server, original, tmp_path / "copy", tmp_path)
    assert (tmp_path / "copy").read_bytes() == b"abc"
    original.unlink()
    assert server.read.call_one(offers[0], "", 1, 2).get() == b"bc"
