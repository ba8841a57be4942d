"""What `roost run` makes of scripts that were written for torchrun."""

import pytest

from support import Job

ALONE = """
import torch
{imports}
model = torch.nn.Linear(1, 1)
try:
    {training}
finally:
    torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.parametrize(
    ("imports", "training"),
    [
        ("", "torch.optim.SGD(model.train().parameters()).step()"),
        ("import roost.ft  # No Replica yet.", "torch.autograd.grad(model.bias.sum(), model.bias)"),
    ],
)
def test_a_script_that_trains_alone_is_stopped_before_it_saves(tmp_path, imports, training):
    (tmp_path / "alone.py").write_text(ALONE.format(imports=imports, training=training))
    (tmp_path / "train.py").write_text(LOOP)  # It shares only its name with a method.
    with Job(tmp_path, "run", "--replicas", 2, "alone.py") as job:
        assert "Convert its loop to a roost.ft.Replica" in job.finish(1).stderr
    assert not (tmp_path / "model.pt").exists()
    assert len(job.events("proc_started", role="trainer")) <= 2


PROBING = """
import importlib, os, psutil, time, torch, torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

def store_listens():
    listening = [c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    return int(os.environ["MASTER_PORT"]) in listening

dist.init_process_group("gloo")
dist.barrier()
assert not store_listens()
dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).set("key", "value")
assert store_listens()

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
while os.path.getsize("parts/loop.py"):  # What counts is the code that the job began with.
    open("waiting", "w").close()
    time.sleep(0.01)
optimizer.step()
model.weight.sum().backward()
assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
assert not any("unconverted" in hook.__module__ for hook in hooks.values())

importlib.import_module("parts").train(model, optimizer)
"""

LOOP = """
from roost import ft

def train(model, optimizer):
    for step in ft.Replica(model, {"optimizer": optimizer}, shares=2).steps(2):
        for share in step.shares():
            share.backward(model.weight.sum())
        optimizer.step()
"""


def test_a_converted_script_may_train_first_and_opens_no_store_unasked(tmp_path):
    (tmp_path / "probing.py").write_text(PROBING)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/loop.py").write_text(LOOP)
    (tmp_path / "parts/__init__.py").write_text("from .loop import train")
    with Job(tmp_path, "run", "--replicas", 2, "probing.py") as job:
        job.wait_for((tmp_path / "waiting").exists, "it had begun")
        (tmp_path / "parts/loop.py").write_text("")
        assert "Finished 2 steps" in job.finish().stdout
    assert not job.events("fault")
