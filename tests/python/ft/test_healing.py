"""A joiner catches up while the others train."""

import os
import signal

from obedience import Run, alone


def test_nobody_waits_for_a_joiner_unless_it_cannot_catch_up(tmp_path):
    flags = ("--hang-timeout", 5, "--checkpoint-every", 0)
    with Run(tmp_path, 4, *flags) as run:
        # It loads a snapshot and compiles, for as long as the test likes.
        for phase in ("healing", "rehearsal"):
            with run.recovering(1), run.waiting_at(1, phase) as arrived:
                run.order(1, "forward", "die()")
                arrived()
                run.wait_for_steps(30)
            healed = run.events("healed")[-1]
            assert healed["donors"] == [0, 2, 3]
            assert healed["replayed"] >= 29

        with run.recovering(2), run.waiting_at(1, "replaying") as arrived:  # It loses a donor.
            run.order(1, "forward", "die()")
            arrived()
            run.wait_for_steps(30)
            run.order(2, "forward", "die()")
            run.wait_for(lambda: run.events("healed", replica=2), "its donor was back")

        with run.recovering(1):  # It replays more slowly than the others train.
            (tmp_path / "orders/slow").touch()
            pauses = len(run.events("paused"))
            run.order(3, "forward", "die()")
        assert [pause["replica"] for pause in run.events("paused")[pauses:]] == [3]
        history = run.stop()
    assert "so that replica 3 could join" in run.stdout
    assert history == alone(history)
    assert not any((tmp_path / "run/checkpoints").iterdir())


def test_a_joiner_whose_buffer_overflows_while_it_compiles_takes_a_new_snapshot(tmp_path):
    width = {"WIDTH": "100000"}  # A gradient of 20 MB, so that 14 of them fill the buffer.
    with Run(tmp_path, 2, "--checkpoint-every", 0, env=width) as run:
        with run.recovering(1), run.waiting_at(1, "rehearsal") as arrived:
            run.order(1, "forward", "die()")
            arrived()
            run.wait_for_steps(16)
        history = run.stop()
    assert run.events("healed")[0]["replayed"] < 14
    plain = alone(history, **width)
    assert history == plain  # It sums over shared memory, overlapped with the backward pass.


def test_a_joiner_that_warms_up_takes_its_snapshot_afterwards(tmp_path):
    with Run(tmp_path, 2, env={"WARM_UP": "1"}) as run:
        with run.recovering(1), run.waiting_at(1, "warm-up") as arrived:
            run.order(1, "forward", "die()")
            arrived()
            run.wait_for_steps(30)
            warm_at, joins = len(run.history()), len(run.events("joining"))
        history = run.stop()
    (healed,) = run.events("healed")
    assert healed["step"] - healed["replayed"] >= warm_at
    assert len(run.events("joining")) == joins + 1
    assert history == alone(history)  # Which has no warm-up.


def test_a_warm_up_that_hangs_is_a_fault(tmp_path):
    stuck = (0, "warm-up", "time.sleep(999)")
    flags = ("--hang-timeout", 0.5, "--silence-timeout", 2)
    with Run(tmp_path, 1, *flags, steps=2, orders=[stuck], env={"WARM_UP": "1"}) as run:
        run.finish()
    assert "its warm-up has taken 3 s" in run.events("fault", kind="hung")[0]["cause"]


def test_a_flipped_bit_is_found_and_healed_unless_there_is_no_majority(tmp_path):
    with Run(tmp_path, 3, "--hash-every", 1) as run:
        with run.recovering(1) as faults:
            run.order(0, "optimizer", "flip(model[0].weight)")
        assert (faults[0]["replica"], faults[0]["kind"]) == (0, "diverged")
        assert "2 of 3 agree" in faults[0]["cause"]

        os.kill(run.pid(replica=2), signal.SIGTERM)
        run.wait_for(lambda: run.events("left", replica=2), "it left")
        run.order(0, "optimizer", "flip(model[0].weight)")
        run.finish(1)
    assert "no majority agrees" in run.stderr
    assert len(run.events("fault")) == 1


def test_once_has_no_deadline_and_moves_on_if_its_replica_dies(tmp_path):
    with Run(tmp_path, 3, "--hang-timeout", 2) as run:
        with run.recovering(0):
            run.order("any", "once", "time.sleep(4); Path('evaluated').touch()")
            run.wait_for((tmp_path / "evaluated").exists, "it was done")
        with run.recovering(1):
            run.order("any", "once", "die()")
        with run.recovering(0):
            run.order(1, "loss", "loss.mul_(float('nan'))")
            run.wait_for(lambda: run.events("step", skipped=True), "the step was skipped")
        run.order(2, "optimizer", "replica.stop()")
        run.finish()
    assert "was skipped: its gradient is not finite" in run.stdout
    assert len(run.events("step", skipped=True)) == 1
    run.assert_every_share_once(7)
    last = run.events("run_finished")[0]["steps"]
    lines = [line.split() for line in (tmp_path / "hashes").read_text().splitlines()]
    assert [int(step) for step, _, _ in lines].count(last) == 3
    assert len({digest for step, _, digest in lines if int(step) == last}) == 1
