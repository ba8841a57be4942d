"""Whole actor programs: how they end, and what they leave behind."""

import os
import signal

import pytest

from support import REPOSITORY, Command, wait_for

PROGRAM = """
import os, subprocess, sys, threading
from roost.actor import Actor, endpoint, this_host

class Parent(Actor):
    @endpoint
    def start_daemon(self):
        subprocess.Popen(["sleep", "600"], start_new_session=True)

    @endpoint
    def hang(self):
        threading.Event().wait()

    @endpoint
    def crash(self):
        os._exit(9)

parents = this_host().spawn_procs({"n": 3}).spawn("parents", Parent)
parents.start_daemon.call().get()
"""
WAIT = "print('ready', flush=True); parents.hang.call().get()"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_a_signal_to_the_controller(tmp_path, number):
    code = f"import signal; signal.signal(2, signal.default_int_handler)\n{PROGRAM}{WAIT}"
    with Command(tmp_path, "-c", code) as command:
        wait_for(lambda: "ready" in command.stdout)
        assert len(command.processes()) == 9  # With the agent, the template and the daemons.
        os.killpg(command.process.pid, number)
        assert command.process.wait() == -number
        wait_for(lambda: not command.processes())


def test_a_forked_child_neither_ends_the_job_nor_keeps_it_alive(tmp_path):
    forks = (
        "if os.fork() == 0: sys.exit()\nos.wait()\nif os.fork() == 0: threading.Event().wait()\n"
    )
    code = f"{PROGRAM}{forks}parents.start_daemon.call().get(); {WAIT}"
    with Command(tmp_path, "-c", code) as command:
        wait_for(lambda: "ready" in command.stdout)
        command.process.kill()
        wait_for(lambda: len(command.processes()) == 1)


def test_exit_with_calls_in_flight_is_clean(tmp_path):
    code = f"{PROGRAM}threading.Thread(target=parents.hang.call().get, daemon=True).start()"
    with Command(tmp_path, "-c", f"{code}; sys.exit(3)") as run:
        assert "Fatal" not in run.finish(3).stderr


def test_an_unhandled_failure_ends_the_program_with_its_report(tmp_path):
    code = f"{PROGRAM}parents.slice(n=2).crash.broadcast(); threading.Event().wait()"
    with Command(tmp_path, "-c", code) as command:
        assert command.process.wait() != 0
        assert "Rank 2 of the mesh 'parents' has failed" in command.stderr
        assert not command.processes()


def test_the_example_runs(tmp_path):
    with Command(tmp_path, REPOSITORY / "examples/supervised_workers.py") as command:
        lines = command.finish().stdout.splitlines()
    assert lines[0] == lines[-1] == "[0, 1, 4, 9]"
    assert "status 1" in lines[1]
