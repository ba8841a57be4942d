"""The one way in which all schedulers replace a host, against a scheduler that is a few lists."""

import dataclasses
import pickle
import time

import pytest

from roost.actor._workers import Host
from roost.job import JobError
from roost.job._allocation import Allocation, Listing, Started
from roost.job._replacement import RETRY_SECONDS, Instance, State


class Scheduler(Allocation):
    """Its slots begin with hosts on the machines m0, m1 and so on."""

    def __init__(self, size=2):
        super().__init__()
        self.slots = [[] for _ in range(size)]
        self.starts, self.outcome, self.error, self.ending = [], Started.QUEUED, None, ""
        for slot in range(size):
            self.slots[slot].append(Instance(slot, 0, (slot, 0), State.STARTING))
            self.change(slot, State.UP, f"m{slot}")

    def change(self, slot, state, machine=None, age=0):
        old = self.slots[slot][age]
        host = Host(f"address {old.id}", machine) if state is State.UP else old.host
        changes = {"state": state, "machine": machine or old.machine, "host": host}
        self.slots[slot][age] = dataclasses.replace(old, **changes, reason="no luck")

    def token(self):
        return b""

    def list_hosts(self):
        return Listing([list(slot) for slot in self.slots], ending=self.ending)

    def start_host(self, slot, avoided):
        self.starts.append((slot, set(avoided)))
        if self.error:
            raise self.error
        generation = self.slots[slot][0].generation + 1
        self.slots[slot].insert(0, Instance(slot, generation, (slot, generation), State.STARTING))
        self.ending = ""
        return self.outcome

    def end_host(self, instance):
        if isinstance(self.error, ConnectionError):
            raise self.error
        age = [each.id for each in self.slots[instance.slot]].index(instance.id)
        self.change(instance.slot, State.ENDED, age=age)

    def restart(self):
        return True

    def release(self):
        self.slots.clear()


@pytest.fixture
def let_a_minute_pass(monkeypatch):
    def skip():
        later = time.time() + RETRY_SECONDS
        monkeypatch.setattr(time, "time", lambda: later)

    return skip


def test_a_host_is_replaced_once_however_often_and_by_whichever_copy_that_is_asked():
    scheduler = Scheduler()
    kept, lost = scheduler.poll().hosts
    for _ in range(2):
        scheduler.replace(lost, avoid=False)
        scheduler = pickle.loads(pickle.dumps(scheduler))
        assert scheduler.poll().hosts == [kept, None]
    scheduler.change(1, State.UP, "m1")
    _, new = scheduler.poll().hosts
    scheduler.replace(lost, avoid=False)
    assert scheduler.poll().hosts == [kept, new] != [kept, lost]
    assert scheduler.starts == [(1, set())]


@pytest.mark.parametrize(("machine", "starts"), [("m1", 1), (None, 1), ("m7", 0)])
def test_the_schedulers_own_successor_will_do_unless_it_may_be_on_the_bad_machine(machine, starts):
    scheduler = Scheduler()
    _, bad = scheduler.poll().hosts
    scheduler.slots[1].insert(0, Instance(1, 0, "successor", State.STARTING, machine))
    scheduler.replace(bad, avoid=True)
    scheduler.poll()
    assert scheduler.starts == [(1, {"m1"})] * starts
    assert sum(each.is_live for each in scheduler.slots[1]) == 1


def test_a_job_that_is_pinned_to_the_bad_machine_is_not_replaced_for_ever(let_a_minute_pass):
    scheduler = Scheduler(1)
    scheduler.replace(*scheduler.poll().hosts, avoid=True)
    scheduler.change(0, State.UP, "m0")
    let_a_minute_pass()
    assert None not in scheduler.poll().hosts
    assert len(scheduler.starts) == 1


def test_a_failed_start_avoids_its_machine_and_only_the_queue_gets_a_pause(
    let_a_minute_pass, capsys
):
    scheduler = Scheduler(1)
    scheduler.outcome = Started.IN_PLACE
    scheduler.replace(*scheduler.poll().hosts, avoid=False)
    scheduler.outcome = Started.QUEUED
    for machine in ("m0", "m5"):
        scheduler.change(0, State.FAILED, machine)
        scheduler.poll()
        scheduler.poll()
    assert scheduler.starts == [(0, set()), (0, {"m0"})]
    let_a_minute_pass()
    scheduler.poll()
    assert scheduler.starts[2:] == [(0, {"m0", "m5"})]
    assert capsys.readouterr().err == "roost: no host yet in place of m0: no luck\n" * 2


def test_a_host_that_keeps_dying_at_once_is_not_started_in_a_loop(let_a_minute_pass):
    scheduler = Scheduler(1)
    scheduler.outcome = Started.IN_PLACE
    scheduler.replace(*scheduler.poll().hosts, avoid=False)
    scheduler.change(0, State.ENDED)
    scheduler.poll()
    assert len(scheduler.starts) == 1
    let_a_minute_pass()
    scheduler.poll()
    assert len(scheduler.starts) == 2


def test_a_refusal_is_reported_and_tried_again_after_a_pause(let_a_minute_pass, capsys):
    scheduler = Scheduler()
    kept, lost = scheduler.poll().hosts
    scheduler.error = JobError("over quota")
    scheduler.replace(lost, avoid=False)
    assert scheduler.poll().hosts == [kept, None]
    assert capsys.readouterr().err == "roost: no host yet in place of m1: over quota\n"
    scheduler.error = None
    let_a_minute_pass()
    scheduler.poll()
    assert scheduler.slots[1][0].state is State.STARTING


def test_a_controller_that_was_cut_off_keeps_its_hosts_while_they_are_up():
    scheduler = Scheduler()
    hosts = scheduler.poll().hosts
    scheduler.error = ConnectionError()
    scheduler.replace(hosts[0], avoid=False)
    scheduler.error = None
    assert (scheduler.poll().hosts, scheduler.starts) == (hosts, [])
    scheduler.change(0, State.ENDED)
    scheduler.poll()
    assert scheduler.starts == [(0, set())]


def test_a_renewal_replaces_each_host_as_it_leaves():
    scheduler = Scheduler()
    hosts = scheduler.poll().hosts
    scheduler.change(0, State.LEAVING)
    assert scheduler.renew()
    assert scheduler.renew()
    assert scheduler.starts == [(0, set())]
    assert scheduler.poll().hosts == hosts
    assert scheduler.poll(is_starting=True).hosts == [None, hosts[1]]
    scheduler.change(1, State.ENDED)
    scheduler.poll()
    assert scheduler.starts[1:] == [(1, set())]


def test_a_job_whose_last_host_has_ended_is_over_unless_that_is_to_be_replaced():
    scheduler = Scheduler(1)
    [host] = scheduler.poll().hosts
    scheduler.change(0, State.ENDED)
    scheduler.ending = "all have ended"
    with pytest.raises(JobError, match="all have ended"):
        scheduler.poll(refill=True)
    scheduler.replace(host, avoid=False)
    assert scheduler.poll().hosts == [None]


def test_a_host_that_ends_during_the_launch_is_replaced_unasked():
    scheduler = Scheduler()
    scheduler.change(0, State.ENDED)
    scheduler.poll()
    assert not scheduler.starts
    scheduler.poll(refill=True)
    assert scheduler.starts == [(0, set())]


def test_a_saved_copy_that_is_only_read_brings_no_ended_job_back(let_a_minute_pass):
    scheduler = Scheduler(1)
    scheduler.replace(*scheduler.poll().hosts, avoid=False)
    saved = pickle.loads(pickle.dumps(scheduler))
    assert scheduler.poll().replacing == {0}
    scheduler.change(0, State.UP, "m0")
    assert not scheduler.poll().replacing  # At which the controller saves it again.

    scheduler.change(0, State.ENDED)
    saved.slots, saved.ending = scheduler.slots, "it has ended"
    let_a_minute_pass()
    with pytest.raises(JobError, match="it has ended"):
        saved.poll(read_only=True)
    assert len(saved.starts) == 1


def test_a_successor_does_not_stay_on_a_machine_that_another_slot_has_shown_to_be_bad():
    scheduler = Scheduler()
    scheduler.change(1, State.UP, "m0")
    bad, lost = scheduler.poll().hosts
    scheduler.replace(bad, avoid=True)
    scheduler.slots[1].insert(0, Instance(1, 0, "successor", State.STARTING, "m0"))
    scheduler.replace(lost, avoid=False)
    assert scheduler.starts == [(0, {"m0"}), (1, {"m0"})]
