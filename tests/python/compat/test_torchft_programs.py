"""TorchFT programs, in processes that fail."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from roost import _compat
from support import REPOSITORY, Command, Job, wait_for
from torchft_support import Hashes, under_compat

SCRIPT = REPOSITORY / "tests/python/scripts/torchft_ddp.py"
COMPAT_PATH = Path(_compat.__file__).with_name("path")

pytestmark = pytest.mark.usefixtures("torchft_settings")


def test_a_torchft_program_goes_through_a_kill_a_freeze_and_a_hang(tmp_path):
    hashes = Hashes(tmp_path)
    flags = "--min_replicas 1 --bind 127.0.0.1:0 --heartbeat_timeout_ms 2000 --hang-timeout 2"
    with contextlib.ExitStack() as stack:
        shell = ("-m", "roost", "compat", "sh", "-c", f"torchft_lighthouse {flags}")
        lighthouse = stack.enter_context(Command(tmp_path, *shell))
        address = wait_for(lambda: re.search(r"tcp(://\S+)\n", lighthouse.stdout))[1]

        def start(group):
            env = {"TORCHFT_LIGHTHOUSE": f"http{address}", "REPLICA_GROUP_ID": str(group)}
            return stack.enter_context(under_compat(tmp_path, SCRIPT, env=env))

        steady, victim = start(0), start(1)
        hashes.wait_until_trained([0, 1], [steady, victim])
        victim.process.kill()
        hashes.wait_until_trained([0], [steady])
        victim = start(1)
        hashes.wait_until_trained([0, 1], [steady, victim])

        victim.process.send_signal(signal.SIGSTOP)
        hashes.wait_until_trained([0], [steady])
        victim.process.send_signal(signal.SIGCONT)
        hashes.wait_until_trained([0, 1], [steady, victim])

        (tmp_path / "hang-1").touch()
        wait_for(lambda: "torchft_ddp.py" in victim.stderr, "the stack of the hung group")
        hashes.wait_until_trained([0], [steady])
        (tmp_path / "hang-1").unlink()
        hashes.wait_until_trained([0, 1], [steady, victim])

        last = hashes.stop_in(100)
        assert "leaked" not in steady.finish().stderr
        assert victim.finish().stderr.count("joining again") >= 2
    assert {(row[0], row[3]) for row in hashes.rows() if row[2] == last} == {(0, 2), (1, 2)}
    hashes.assert_one_history()


def test_roost_run_restarts_and_logs_a_torchft_program(tmp_path):
    hashes = Hashes(tmp_path)
    flags = ("--replicas", 2, "--procs-per-replica", 2, "--silence-timeout", 60)
    with Job(tmp_path, "run", *flags, SCRIPT, env={"PYTHONPATH": str(COMPAT_PATH)}) as job:
        job.wait_until_whole(2)
        os.kill(job.pid(replica=1, rank=1), signal.SIGKILL)
        job.wait_for(lambda: job.events("healed", replica=1), "the group healed")
        job.wait_until_whole(2)
        last = hashes.stop_in(100)
        assert f"Finished {last} steps" in job.finish().stdout
    assert [event["step"] for event in job.events("step")] == list(range(1, last + 1))
    assert [fault["replica"] for fault in job.events("fault")] == [1]
    hashes.assert_one_history()


def test_a_drill_fails_a_torchft_programs_collective(tmp_path):
    hashes = Hashes(tmp_path)
    flags = ("--replicas", 2, "--inject", "collective:step=5,replica=1")
    with Job(tmp_path, "run", *flags, SCRIPT, env={"PYTHONPATH": str(COMPAT_PATH)}) as job:
        job.wait_for(lambda: job.events("fault"), "the drill struck")
        job.wait_until_whole(2)
        hashes.stop_in(100)
        job.finish()
    assert [(each["replica"], each["kind"]) for each in job.events("fault")] == [(1, "collective")]
    hashes.assert_one_history()


def test_compat_gives_roosts_own_modules(tmp_path):
    code = (
        "import importlib.util; assert importlib.util.find_spec('torchft')\n"
        "from torchft.checkpointing.pg_transport import PGTransport\n"
        "import torchft.local_sgd, roost.torchft\n"
        "assert torchft is roost.torchft and importlib.util.find_spec('torchft')\n"
        "assert not importlib.util.find_spec('torchft.nothing')\n"
        "print(PGTransport.__module__, torchft.local_sgd.__name__)"
    )
    with under_compat(tmp_path, "-c", code) as command:
        modules = command.finish().stdout.split()
    assert modules == ["roost.torchft.checkpointing.pg_transport", "roost.torchft.local_sgd"]
