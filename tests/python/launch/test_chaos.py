"""Four replicas of two procs, through fifty random kills and freezes."""

import contextlib
import os
import signal

import pytest

from obedience import Run, history_in
from support import Command, is_running

FAULTS = 50
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def strike_at_random(run, dice):
    """Often while others are still healing, and sometimes before the last fault was noticed."""
    run.wait_until_whole(4)
    struck = set()
    while len(struck) < FAULTS:
        role = "lighthouse" if dice.random() < 0.25 else "trainer"
        place = (
            {"replica": dice.randrange(4), "rank": dice.randrange(2)} if role == "trainer" else {}
        )
        pid = run.pid(role, **place)
        if pid not in struck and is_running(pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP if dice.random() < 0.3 else signal.SIGKILL)
                struck.add(pid)
        if dice.random() < 0.2:
            run.wait_until_whole(4)
        elif dice.random() < 0.8:
            run.wait_for_steps(dice.randrange(1, 4))
    run.wait_for(lambda: not any(map(is_running, struck)), "all who were struck were gone")
    run.wait_until_whole(4)


def chaotic_run(folder, dice, *flags):
    flags += ("--silence-timeout", 1, "--hang-timeout", 10, "--checkpoint-every", 5)
    with Run(folder, 4, *flags, procs=2, env={"PAUSE": "0.05"}) as run:
        run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
        strike_at_random(run, dice)
        (folder / "orders/stop").touch()
        run.finish()
    run.assert_every_share_once(7)
    return run


def test_exact_batches_end_with_the_bits_of_a_run_without_faults(tmp_path, dice):
    faulty = chaotic_run(tmp_path, dice)
    history = history_in(tmp_path)
    with Run(tmp_path / "plain", 1, procs=2, steps=len(faulty.history())) as plain:
        assert not plain.finish().events("fault")
    assert history == history_in(tmp_path / "plain")


def test_elastic_batches_lose_no_share_and_are_reproduced_from_the_log(tmp_path, dice):
    run = chaotic_run(tmp_path, dice, "--batch", "elastic")
    assert any(len(step["shares"]) < 7 for step in run.history())
    (tmp_path / "orders/stop").unlink()
    with Command(tmp_path, "-m", "roost", "verify", run.out) as verify:
        assert f"Verified {len(run.history())} steps" in verify.finish().stdout
