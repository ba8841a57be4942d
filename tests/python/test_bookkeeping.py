"""The controller's decisions in orders of events that are hard to bring about."""

import signal

import pytest

from roost._launch.endings import Ending, Interrupted
from roost._launch.events import Committed, Joined, Resumed, Retired
from roost._launch.files import FileServer, fetch
from roost._launch.progress import Progress
from roost._launch.settings import JobSettings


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


def test_any_number_of_hosts_can_fetch_one_file_at_once(tmp_path, spawn_procs):
    (original := tmp_path / "tokens").write_bytes(b"abc")
    server = spawn_procs().spawn("server", FileServer)
    offers = [server.offer.call_one(original, False).get()[0] for _ in range(1000)]
    assert fetch(server, original, tmp_path / "copy", tmp_path)
    assert (tmp_path / "copy").read_bytes() == b"abc"
    original.unlink()
    assert server.read.call_one(offers[0], "", 1, 2).get() == b"bc"
