"""What recovery itself needs may fail too, and no hang is silent."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from obedience import Run, alone, history_in
from support import Job, wait_for


@pytest.fixture
def small_disk(tmp_path):
    """A folder on 8 MiB, and the start of a command that sees it as the folder `run`."""
    (tmp_path / "run").mkdir()
    hold = "mount -t tmpfs -o size=8m tmpfs run && echo mounted && exec cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", hold]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("it needs a mount namespace")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--wd"]
        yield Path(f"/proc/{holder.pid}/cwd/run"), [*enter, "--preserve-credentials"]


def supervisors(run):
    """The oldest first, which is the lighthouse's."""
    announced = {run.process.pid, *(event["pid"] for event in run.events("proc_started"))}
    light = [p for p in run.processes() if p.pid not in announced and p.num_threads() > 2]
    return sorted(light, key=lambda p: (p.create_time(), p.pid))


def test_a_full_run_folder_stops_nothing_and_a_read_only_one_is_waited_for(
    tmp_path, small_disk, monkeypatch
):
    disk, enter = small_disk
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {" ".join(enter)} "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        run = Run(tmp_path, 3, "--checkpoint-every", 0)

    def heals(victim, then=lambda: None):
        known = run.stdout.count("healed: ")
        os.kill(victim, signal.SIGKILL)
        then()
        run.wait_for(lambda: run.stdout.count("healed: ") > known, "it healed")

    def make_writable():
        run.wait_for(lambda: "waits until its run folder" in run.stdout, "it said so")
        os.kill(run.pid("lighthouse"), signal.SIGKILL)
        run.wait_for(lambda: run.stdout.count("waits until its") > 1, "its successor said so")
        subprocess.run([*enter, "umount", "--lazy", "run"], check=True)

    with run:
        run._log.__init__(disk / "events.jsonl")
        run.wait_until_whole(3)
        subprocess.run([*enter, "mount", "--bind", "-o", "ro", "run", "run"], check=True)
        heals(run.pid(replica=0), make_writable)

        run.wait_until_whole(3)
        trainer, lighthouse, (*_, supervisor) = (
            run.pid(replica=1),
            run.pid("lighthouse"),
            supervisors(run),
        )
        with (disk / "filler").open("wb", buffering=0) as filler:

            def fill():
                with contextlib.suppress(OSError):
                    while filler.write(bytes(1 << 20)):
                        pass

            fill()
            heals(trainer)
            fill()
            os.kill(lighthouse, signal.SIGKILL)
            heals(supervisor.pid)
        (disk / "filler").unlink()
        (tmp_path / "orders/stop").touch()
        run.finish()
    assert run.stdout.count("waits until its run folder") == 2
    assert "resumed" not in run.stdout
    history = history_in(tmp_path)
    assert history == alone(history)


def test_a_restart_gets_past_a_frozen_template_and_a_frozen_agent(tmp_path):
    with Run(tmp_path, 2) as run:
        with run.recovering(1):
            os.kill(os.getsid(run.pid(replica=1)), signal.SIGSTOP)  # A template leads a session.
            os.kill(run.pid(replica=1), signal.SIGKILL)
        with run.recovering(2) as faults:
            os.kill(run.pid("host"), signal.SIGSTOP)
            wait_for(lambda: psutil.Process(run.pid("host")).status() == "stopped")
            os.kill(run.pid(replica=1), signal.SIGKILL)
        assert "its host agent was frozen" in faults[0]["cause"]

        os.kill(run.pid("host"), signal.SIGSTOP)
        run.process.kill()
        wait_for(lambda: not run.processes(), "the job to end with its command")


def test_replicas_that_all_stand_still_show_where_and_go_on(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import ctypes, os, torch, roost.ft\n"
        "model = torch.nn.Linear(1, 1)\n"
        "def wait(name):\n"
        "    while not os.path.exists(name): ctypes.PyDLL(None).usleep(200_000)\n"
        "wait('begin')\n"
        "for step in roost.ft.Replica(model, shares=3).steps(3):\n"
        "    for share in step.shares():\n"
        "        if step.number == 2 and share.number == 3: wait('go')\n"
        "        if step.number == 2: wait('go')\n"
        "        share.backward(model.weight.sum())\n"
    )

    def reports_with(*texts):
        return [e for e in job.events("stalled") if all(text in e["stack"] for text in texts)]

    with Job(tmp_path, "run", "--replicas", 3, "--hang-timeout", 3, "slow.py") as job:
        job.wait_for(lambda: reports_with("Replicas 0, 1, 2: ", "line 5 in"), "they were shown")
        (tmp_path / "begin").touch()
        parted = ("Replica 0: ", "line 8 in", "Replicas 1, 2: ", "line 9 in")
        report = job.wait_for(lambda: reports_with(*parted), "they were shown again")[0]
        (tmp_path / "go").touch()
        assert report["stack"] in job.finish().stdout
    assert report["stack"].endswith("line 9 in <module>")
    assert not job.events("fault")
