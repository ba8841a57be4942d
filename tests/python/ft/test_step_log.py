"""`step.log`, in one process."""

import pytest
import torch

from roost.ft import Replica


def test_only_single_numbers_of_a_committed_step_can_be_logged():
    model = torch.nn.Linear(1, 1)
    step = next(Replica(model, shares=1).steps())
    for share in step.shares():
        with pytest.raises(RuntimeError, match="not committed"):
            step.log(lr=1)
        share.backward(model.weight.sum())
    step.log(lr=1, norm=model.weight.norm(), peak_flops=None, self=2.5)
    with pytest.raises(TypeError, match="lr is a list"):
        step.log(lr=[0.1])
    with pytest.raises(TypeError, match="norms has 3"):
        step.log(norms=torch.ones(3))
    with pytest.raises(ValueError, match="logs 'loss' itself"):
        step.log(loss=1)
