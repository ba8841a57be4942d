"""Many real replicas on one machine."""

import pytest

from support import Job

SCRIPT = """
import pathlib, sys, torch, roost.ft

model = torch.nn.Linear(128, 128)
replica = roost.ft.Replica(model, shares=256, data=lambda key: torch.randn(2, 128))
for step in replica.steps(int(sys.argv[1])):
    for share in step.shares():
        share.backward(model(share.batch).square().mean())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    if pathlib.Path("stop").exists():
        replica.stop()
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "replicas",
    [pytest.param(19, marks=pytest.mark.slow), pytest.param(256, marks=pytest.mark.large)],
)
def test_many_replicas_get_through_a_kill_with_the_bits_of_one(tmp_path, replicas):
    (tmp_path / "train.py").write_text("import torch; torch.manual_seed(0)" + SCRIPT)
    flags = ("--replicas", replicas, "--silence-timeout", 60, "--inject", "kill:step=3")
    with Job(tmp_path, "run", *flags, "train.py", 10**6) as job:
        job.patience *= 4
        job.wait_for(lambda: job.events("healed"), "it healed")
        job.wait_until_whole(replicas)
        (tmp_path / "stop").touch()
        job.finish()
    (tmp_path / "stop").unlink()
    job.assert_every_share_once(256)
    assert len(job.events("fault")) == 1
    assert len(job.events("healed")[0]["donors"]) == 8
    weights = job.events("weights")[-1]
    with Job(tmp_path, "run", "--replicas", 1, "train.py", weights["step"], out="one") as alone:
        assert alone.finish().events("weights")[-1]["digest"] == weights["digest"]
