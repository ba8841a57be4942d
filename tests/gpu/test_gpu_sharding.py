"""FSDP2 replicas on GPUs."""

import pytest

from gpus import DEVICE, assert_sums_went, with_one_gpu
from obedience import Run, assert_as_without_faults

pytestmark = pytest.mark.skipif(DEVICE == "double", reason="torch has no collectives on the double")


def test_sharded_replicas_keep_the_bits_through_a_kill(tmp_path):
    backend = "Path('backend').write_text(torch.distributed.get_backend())"
    with Run(tmp_path, 2, procs=2, orders=[(0, "committed", backend)], env=with_one_gpu()) as run:
        with run.recovering(1):
            run.order("1.1", "backward", "die()")
        history = run.stop()
    assert (tmp_path / "backend").read_text() == ("gloo" if DEVICE == "cpu" else "nccl")
    assert_sums_went(run, "nccl", ranks=4)
    assert_as_without_faults(tmp_path, history, procs=2, env=with_one_gpu())


def test_the_probe_of_a_replicas_sums_gives_the_same_after_a_restart(tmp_path):
    """The resume compares it with the checkpoint's. It takes three ranks for an order to matter."""
    with Run(tmp_path, 1, "--checkpoint-every", 2, procs=3, env=with_one_gpu()) as run:
        run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
        run.order("0.2", "forward", "die()")
        run.wait_for(lambda: run.events("resumed"), "it resumed")
        run.wait_until_whole(1)
        run.stop()
    assert "NCCL_ALGO" in next(run.out.glob("checkpoints/step*/rank-0/manifest.json")).read_text()
