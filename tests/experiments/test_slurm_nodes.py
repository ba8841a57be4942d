"""Experiment 2: `make experiment-slurm`."""

import os

import pytest
from trials import assert_full_size_config_is_accepted, compare, fresh_folder, plot, run_to_its_end


@pytest.fixture(scope="module")
def folder():
    assert "SLURM_RIG" in os.environ, "run this under tests/cluster/slurm.sh"
    folder = fresh_folder("slurm")
    assert_full_size_config_is_accepted(folder)
    return folder


def assert_as_published(trial):
    assert len({each["host"] for each in trial.events("proc_started", role="trainer")}) == 16
    # A joiner loses track if its donor is struck.
    assert {fault["kind"] for fault in trial.events("fault")} - {"lost_track"} == {"collective"}
    assert 8 <= min(trial.taking_part()) < 12
    assert max(trial.taking_part()) == 16


def test_diloco_loses_nothing_at_equal_tokens(folder):
    faulty = run_to_its_end(folder, "diloco")
    shares = max(faulty.tokens().values()) * 16 // faulty.tokens()[1]
    steps = faulty.result["steps"]

    def without_faults(replicas, steps):
        flags = ("--replicas", replicas, "--shares", replicas, "--steps", steps)
        plain = run_to_its_end(folder, f"diloco-{replicas}", *flags, without=["inject"])
        assert set(plain.taking_part()) == {replicas}
        tokens = [max(trial.tokens().values()) for trial in (plain, faulty)]
        assert tokens[0] == pytest.approx(tokens[1], rel=0.06)  # Half a replica of nine.
        return plain

    # All 16 need fewer steps for these tokens, and so small a model gains mostly from steps.
    full = without_faults(16, round(shares / 16))
    matched = without_faults(round(shares / steps), steps)
    plot("slurm-diloco", "16 SLURM nodes under DiLoCo; collectives fail", faulty, full, matched)
    over_full, over_matched = compare(faulty, full), compare(faulty, matched)
    assert_as_published(faulty)
    assert over_full < 0.02
    assert abs(over_matched) < 0.02


def test_exact_batches_end_with_the_same_weights(folder):
    flags, diloco = ("--sync", "step", "--batch", "exact", "--steps", 600), ["sync", "sync-every"]
    faulty = run_to_its_end(folder, "exact", *flags, without=diloco)
    plain = run_to_its_end(folder, "exact-plain", *flags, without=[*diloco, "inject"])
    plot("slurm-exact", "16 SLURM nodes with exact batches; collectives fail", faulty, plain)
    compare(faulty, plain)
    weights = [(trial.out / "model/model.safetensors").read_bytes() for trial in (faulty, plain)]
    assert weights[0] == weights[1]
    assert_as_published(faulty)
