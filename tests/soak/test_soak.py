"""Four replicas on four machines, through random faults for a given time: `make soak`."""

import collections
import contextlib
import json
import os
import signal
import time

import psutil
import pytest
from footprints import footprint, growth, longest_lives
from machines import Network
from workers import Workers

from obedience import SHARES, Run, alone
from support import Command, is_running

REPLICAS = 4
SPARED = REPLICAS - 1  # The lighthouse starts on the first machine, which is struck too.
SILENCE, HOST_TIMEOUT = 1, 5
MOST_FAULTS_AT_ONCE = 5  # Fewer than the restarts in a row after which a replica is given up.
LEAST_SAMPLES, MOST_SECONDS_BETWEEN_SAMPLES = 30, 10
ODDS = {"kill": 40, "freeze": 15, "lighthouse kill": 20, "lighthouse freeze": 5, "partition": 20}
TRAINERS_ONLY = {"kill": 40, "freeze": 5}


class LongRun(Run):
    pass


class Verification(Command):
    patience = 3600


class Striker:
    """Spares a replica and its machine, so that one trainer lives long enough to show a leak.

    A lighthouse that is cut off together with another replica may still go on without it.
    """

    def __init__(self, run, workers, dice):
        self.run, self.workers, self.dice = run, workers, dice
        self.counts = collections.Counter()
        self._struck = []

    def strike(self, odds):
        """Does nothing if its victim is still down."""
        kinds = {
            "kill": lambda: self._signal(signal.SIGKILL, "trainer", replica=self._victim()),
            "freeze": lambda: self._signal(signal.SIGSTOP, "trainer", replica=self._victim()),
            "lighthouse kill": lambda: self._signal(signal.SIGKILL, "lighthouse"),
            "lighthouse freeze": lambda: self._signal(signal.SIGSTOP, "lighthouse"),
            "partition": self._partition,
        }
        [kind] = self.dice.choices(list(odds), odds.values())
        self.counts[kind] += kinds[kind]()

    def await_recovery(self):
        self.run.wait_for(lambda: not any(map(is_running, self._struck)), "the struck were gone")
        self._struck.clear()
        self.run.wait_until_whole(REPLICAS)

    def _victim(self):
        return self.dice.randrange(SPARED)

    def _signal(self, number, role, **fields):
        started = self.run.events("proc_started", role=role, **fields)[-1]
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(started["pid"])
            # A long soak goes through all process ids.
            is_the_same = process.create_time() < started["time"] + 2
            if is_the_same and is_running(process.pid) and process.pid not in self._struck:
                process.send_signal(number)
                self._struck.append(process.pid)
                return True
        return False

    def _partition(self):
        """From shorter than any timeout to longer than all, in one direction or in both."""
        network = self.workers.network
        machine = network.machines[self._victim()]
        seconds = self.dice.uniform(0.5, 2) * SILENCE
        if self.dice.random() < 0.05:
            seconds += HOST_TIMEOUT
        ends = self.dice.choice([(machine, None), (None, machine)])
        with network.cut(machine) if self.dice.random() < 0.5 else network.cut_one_way(*ends):
            time.sleep(seconds)  # The fault's length.
        return True


def footprints_of(run, workers):
    """By name and by life.

    The lighthouse brings procs to its host, and links between hosts that stay after it has gone.
    """
    everything = [p for each in (run, *workers.commands.values()) for p in each.processes()]
    agents = {each["host"]: each["pid"] for each in run.events("proc_started", role="host")}
    homes = [each["host"] for each in run.events("proc_started", role="lighthouse")]
    spared = f"m{SPARED}"
    agent, trainer = psutil.Process(agents[spared]), psutil.Process(run.pid(replica=SPARED))
    agents_life = agent.pid, spared in homes, spared == homes[-1]
    return {
        ("everything", len(set(homes))): footprint(everything),
        ("the controller", 0): footprint(run.processes()),
        ("the spared host's agent", agents_life): footprint([agent]),
        ("the spared trainer", trainer.pid): footprint([trainer]),
    }


def lighthouse_footprint(run):
    pid = run.pid("lighthouse")
    return {("the lighthouse", pid): footprint([psutil.Process(pid)])}


def strike_for(seconds, striker, odds, sample):
    """Strikes also while others heal, and before the last fault was noticed."""
    samples, start, dice = [], time.monotonic(), striker.dice
    while (elapsed := time.monotonic() - start) < seconds:
        for _ in range(dice.randint(1, MOST_FAULTS_AT_ONCE)):
            striker.strike(odds)
            if dice.random() < 0.8:
                striker.run.wait_for_steps(dice.randint(1, 3))
        striker.await_recovery()
        if elapsed >= len(samples) * min(seconds / LEAST_SAMPLES, MOST_SECONDS_BETWEEN_SAMPLES):
            samples.append(sample())
            print(f"{elapsed:.0f} s: {striker.counts.total()} faults", flush=True)
    return samples


def soak(run, workers, dice, seconds):
    """Returns what has grown. The first part lets one lighthouse live long enough to show it."""
    striker = Striker(run, workers, dice)
    first = strike_for(0.15 * seconds, striker, TRAINERS_ONLY, lambda: lighthouse_footprint(run))
    rest = strike_for(0.85 * seconds, striker, ODDS, lambda: footprints_of(run, workers))
    lives = longest_lives(first + rest)
    (run.folder / "footprints.json").write_text(json.dumps(lives))
    logged = collections.Counter(f"{f['role']} {f['kind']}" for f in run.events("fault"))
    print(f"\n{striker.counts.total()} faults: {dict(striker.counts)}")
    print(f"{logged.total()} logged, in {len(run.events('step'))} steps: {dict(logged)}")
    assert all(striker.counts[kind] for kind in ODDS)
    assert not run.events("resumed")
    return growth(lives)


@pytest.mark.parametrize("batch", ["exact", "elastic"])
def test_faults_change_no_bit_and_leak_nothing(tmp_path, monkeypatch, dice, batch):
    monkeypatch.setenv("PAUSE", "0.02")
    flags = ("--batch", batch, "--silence-timeout", SILENCE, "--host-timeout", HOST_TIMEOUT)
    flags += ("--hang-timeout", 20, "--checkpoint-every", 50)
    with (
        Network(REPLICAS) as network,
        Workers(network, tmp_path) as workers,
        LongRun(tmp_path, REPLICAS, *flags, *workers.flag(), env=workers.env) as run,
    ):
        run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
        grown = soak(run, workers, dice, float(os.environ["SOAK_MINUTES"]) * 60 / 2)
        history = run.stop()
        workers.assert_idle()
    (tmp_path / "orders/stop").unlink()

    if batch == "exact":
        assert history == alone(history)
    else:
        assert any(len(step["shares"]) < SHARES for step in run.history())
        with Verification(tmp_path, "-m", "roost", "verify", run.out) as verify:
            assert f"Verified {len(run.history())} steps" in verify.finish().stdout
    assert not grown
