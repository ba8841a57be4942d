"""Runs scripts/obedient.py, and tells it when to fail."""

import contextlib
import importlib.util
import tempfile
from pathlib import Path

import pytest
import torch

from support import Job, is_running

SCRIPT = Path(__file__).parent / "scripts/obedient.py"
SHARES = 7


def order(folder, replica, phase, statement):
    (folder / "orders").mkdir(exist_ok=True)
    (folder / "draft").write_text(statement)
    (folder / "draft").rename(folder / "orders" / f"{replica}-{phase}")


def history_in(folder):
    """The hash of each rank at each step, which must be the same whoever logged it."""
    history = {}
    for line in (folder / "hashes").read_text().split("\n")[:-1]:  # The last may be half there.
        step, rank, digest = line.split()
        place = int(step), int(rank)
        assert history.setdefault(place, digest) == digest, f"replicas differ at {place}"
    return history


def alone(history, **variables):
    """The history of as many steps, from one replica of one proc without faults."""
    plain = {}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in variables.items():
            patch.setenv(name, value)
        spec = importlib.util.spec_from_file_location("obedient", SCRIPT)
        script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        script.train(plain.__setitem__, max(history)[0])
    return plain


class Run(Job):
    def __init__(self, folder, replicas, *flags, procs=1, orders=(), steps=None, **options):
        self.folder, self.replicas, self.procs = folder, replicas, procs
        (folder / "orders").mkdir(parents=True, exist_ok=True)
        for each in orders:
            self.order(*each)
        # Long, so that only a test of silence depends on how loaded the machine is.
        flags = ("--replicas", replicas, "--nproc-per-node", procs, "--silence-timeout", 60, *flags)
        super().__init__(folder, "run", *flags, SCRIPT, *([steps] if steps else []), **options)

    def order(self, replica, phase, statement):
        order(self.folder, replica, phase, statement)

    def pids(self):
        return {replica: self.pid(replica=replica, rank=0) for replica in range(self.replicas)}

    def wait_for_steps(self, count):
        goal = len(self.events("step")) + count
        self.wait_for(lambda: len(self.events("step")) >= goal, f"{count} more steps")

    @contextlib.contextmanager
    def waiting_at(self, replica, phase):
        """Keeps that replica in that phase."""
        self.order(replica, phase, "wait_at('waiting')")
        yield lambda: self.wait_for((self.folder / "waiting").exists, f"it got to {phase}")
        (self.folder / "waiting").unlink()

    @contextlib.contextmanager
    def recovering(self, faults):
        """Yields a list that is filled with the faults, once the job has recovered from them."""
        self.wait_until_whole(self.replicas)
        known, before, found = len(self.events("fault")), self.pids(), []
        yield found
        self.wait_for(lambda: len(self.events("fault")) >= known + faults, "the faults came")
        self.wait_until_whole(self.replicas)
        # One that a joiner's donor takes along when it dies is part of that fault.
        found += [fault for fault in self.events("fault")[known:] if fault["kind"] != "lost_track"]
        assert len(found) == faults, found
        restarted = {replica for replica, pid in self.pids().items() if pid != before[replica]}
        assert restarted == {fault["replica"] for fault in found if "replica" in fault}
        assert not any(is_running(before[replica]) for replica in restarted)

    def stop(self):
        (self.folder / "orders/stop").touch()
        self.finish()
        self.assert_every_share_once(SHARES)
        history = history_in(self.folder)
        if self.events("resumed"):  # It may have ended before it had repeated all that was undone.
            last = self.history()[-1]["step"]
            return {place: digest for place, digest in history.items() if place[0] <= last}
        return history


def assert_as_without_faults(folder, history, **options):
    """For a run that `alone` cannot repeat in this process."""
    with Run(folder / "alone", 1, steps=max(history)[0], **options) as calm:
        assert history == calm.stop()
