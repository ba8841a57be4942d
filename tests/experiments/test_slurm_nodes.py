"""Experiment 2: `make experiment-slurm`."""

import math
import os
import statistics

import pytest
from trials import assert_full_size_config_is_accepted, compare, fresh_folder, plot, run_to_its_end

SEEDS = (1, 2, 3, 4, 5)
STUDENT_T = 2.132  # Its 95th percentile at len(SEEDS) - 1 degrees of freedom.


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


def shares_of(trial):
    return max(trial.tokens().values()) * 16 // trial.tokens()[1]


def without_faults(folder, seed, replicas, steps):
    flags = ("--seed", seed, "--replicas", replicas, "--shares", replicas, "--steps", steps)
    plain = run_to_its_end(folder, f"plain-{seed}-{replicas}x{steps}", *flags, without=["inject"])
    assert set(plain.taking_part()) == {replicas}
    return plain


def test_faults_raise_the_loss_of_diloco_by_less_than_two_percent(folder):
    """A test of non-inferiority, on pairs of runs that share a seed.

    One pair cannot decide this, since pairs scatter by about 1%. Nor is there a lower limit to
    test: the run with faults has its largest batches first, as its replicas go from 16 to about 9,
    and no run without faults has that schedule.
    """
    pairs = []
    for seed in SEEDS:
        faulty = run_to_its_end(folder, f"diloco-{seed}", "--seed", seed)
        assert faulty.events("fault", kind="collective")
        # Rounded up, so that the baseline has as many steps and never fewer tokens.
        steps = faulty.result["steps"]
        plain = without_faults(folder, seed, math.ceil(shares_of(faulty) / steps), steps)
        assert max(plain.tokens().values()) >= max(faulty.tokens().values())
        pairs.append((faulty, plain))

    # All 16 need fewer steps for these tokens, and so small a model gains mostly from steps.
    faulty, plain = pairs[0]
    full = without_faults(folder, SEEDS[0], 16, round(shares_of(faulty) / 16))
    plot("slurm-diloco", "16 SLURM nodes under DiLoCo; collectives fail", faulty, full, plain)
    over_full = compare(faulty, full)

    excesses = [compare(*pair) for pair in pairs]
    mean, error = statistics.mean(excesses), statistics.stdev(excesses) / math.sqrt(len(SEEDS))
    bound = mean + STUDENT_T * error
    print(f"mean {mean:+.2%}, standard error {error:.2%}, upper 95% bound {bound:+.2%}")
    assert_as_published(faulty)
    assert over_full < 0.02
    assert bound < 0.02


def test_exact_batches_end_with_the_same_weights(folder):
    flags, diloco = ("--sync", "step", "--batch", "exact", "--steps", 600), ["sync", "sync-every"]
    faulty = run_to_its_end(folder, "exact", *flags, without=diloco)
    plain = run_to_its_end(folder, "exact-plain", *flags, without=[*diloco, "inject"])
    plot("slurm-exact", "16 SLURM nodes with exact batches; collectives fail", faulty, plain)
    compare(faulty, plain)
    weights = [(trial.out / "model/model.safetensors").read_bytes() for trial in (faulty, plain)]
    assert weights[0] == weights[1]
    assert_as_published(faulty)
