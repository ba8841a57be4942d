"""Replicas of several procs."""

import contextlib
import os
import signal

import pytest
import torch

from obedience import Run, history_in
from support import REPOSITORY, Command, Job, free_port, is_running


def test_sharded_replicas_restart_as_a_whole_and_keep_the_bits(tmp_path):
    flags = ("--hang-timeout", 6, "--silence-timeout", 3, "--checkpoint-every", 10)
    with Run(tmp_path, 2, *flags, procs=2) as run:
        with run.recovering(1) as faults:  # Rank 0 is left in FSDP2's own collective.
            stuck = run.pid(replica=1, rank=0)
            run.order("1.1", "loss", "die()")
        assert (faults[0]["kind"], faults[0]["rank"]) == ("crash", 1)
        assert not is_running(stuck)

        # It comes back while its donor is between the forward pass and the backward pass.
        with run.recovering(1), run.waiting_at("0.0", "loss") as arrived:
            arrived()
            before = run.pid(replica=1, rank=1)
            os.kill(before, signal.SIGKILL)
            run.wait_for(lambda: run.pid(replica=1, rank=1) != before, "it started again")

        with run.recovering(1) as faults:
            os.kill(run.pid(replica=0, rank=1), signal.SIGSTOP)
        assert (faults[0]["kind"], faults[0]["cause"][-6:]) == ("silent", "rank 1")

        # Tearing down its own communicator never returns, and it holds the GIL meanwhile.
        with run.recovering(1) as faults:
            run.order("1.1", "forward", "import ctypes\nwhile True: ctypes.PyDLL(None).sleep(99)")
        assert faults[0]["kind"] == "hung"
        first, second = faults[0]["stack"].split("Rank 1:")
        assert "all_gather" in first or "unshard" in first
        assert "in obey" in second

        with run.recovering(2):
            run.wait_for(lambda: run.events("checkpoint"), "a checkpoint")
            victims = [run.pid(replica=replica, rank=replica) for replica in (0, 1)]
            for victim in victims:
                os.kill(victim, signal.SIGKILL)
            run.wait_for(lambda: run.events("resumed"), "it resumed")

        faults = len(run.events("fault"))
        os.kill(run.pid(replica=0, rank=1), signal.SIGTERM)
        run.wait_for(lambda: run.events("left", replica=0), "the leader left")
        last = max(step["step"] for step in run.history() if 0 in step["replicas"])
        assert run.events("checkpoint")[-1]["step"] >= last  # The next leader may overtake it.
        history = run.stop()
    assert len(run.events("fault")) == faults

    with Run(tmp_path / "plain", 1, procs=2, steps=max(history)[0]) as plain:
        plain.finish()
    assert history == history_in(tmp_path / "plain")


MEANS = """
import copy, os, torch, torch.distributed as dist, roost.ft
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(n, m) for n, m in [(5, 801), (801, 801), (801, 1)]))
plain = copy.deepcopy(model)
for layer in model[:2]:  # The last layer stays a plain one.
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
model[2].weight.data += dist.get_rank()  # As if each rank had a seed of its own.
model.register_buffer("rank", torch.tensor(dist.get_rank()))

def load(number, rank):
    rows = (number + 2 * rank) % 4  # Some ranks have none.
    return torch.randn(rows, 5, generator=torch.Generator().manual_seed(2 * number + rank))

data = lambda key: load(key.number, key.data_rank)

class Optimizer:  # As torch's guide to checkpoints has it. This fails while the weights are whole.
    inner, load_state_dict = torch.optim.Adam(model.parameters()), lambda self, state: None
    state_dict = lambda self: get_optimizer_state_dict(model, self.inner)

options = dict(data=data, data_group=dist.group.WORLD, warm_up=lambda batch: model(batch).sum())
step = next(roost.ft.Replica(model, {"optimizer": Optimizer()}, shares=5, **options).steps())
for share in step.shares():
    model.rank += 1 + dist.get_rank()
    share.backward(model(share.batch).square().mean(), weight=len(share.batch))
assert model.rank == 1
loss = plain(torch.cat([load(n, rank) for n in range(5) for rank in (0, 1)])).square().mean()
loss.backward()
for ours, theirs in zip(model.parameters(), plain.parameters()):
    whole = ours.grad.full_tensor() if hasattr(ours, "full_tensor") else ours.grad
    torch.testing.assert_close(whole, theirs.grad)
# In one write, as the ranks share a pipe.
print(f"loss {step.metrics['loss']} {loss.item()} {step.leader}\\n", end="")
"""


def test_the_gradient_is_the_mean_over_all_ranks_sharded_or_not(tmp_path):
    (tmp_path / "means.py").write_text(MEANS)
    with Job(tmp_path, "run", "--nnodes", 2, "--nproc_per_node", 2, "-m", "means") as job:
        if torch.__version__ < "2.9":  # Its Gloo gives FSDP2 a sum for a mean.
            assert "adds the ranks' gradients up" in job.finish(1).stderr
            return
        lines = [line.split() for line in job.finish().stdout.splitlines() if line[:4] == "loss"]
    assert sorted(line[3] for line in lines) == ["False", "False", "False", "True"]
    for _, ours, plain, _ in lines:
        assert float(ours) == pytest.approx(float(plain))


def test_tensors_that_differ_between_ranks_on_purpose_stay_so_or_are_refused(tmp_path):
    outcomes = {
        "fsdp1()": "fully_shard (FSDP2)",
        "tensor_parallel(MESH)": "0.weight is tensor parallel over the ranks [0, 1]",
        "tensor_parallel(ALONE)": "right",
        "experts(None)": "expert gets its inputs from other ranks",
        **{f"experts({way!r})": "right" for way in ("list", "attribute", "name", "mesh")},
        "shards_by_hand()": "shard differed between ranks",
        "seeded_differently()": "right",
        "zero()": "right",
    }
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    world |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    script = REPOSITORY / "tests/python/scripts/parallel.py"
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Command(tmp_path, script, *outcomes, env={**world, "RANK": rank}))
            for rank in "01"
        ]
        for rank in ranks:
            lines = rank.finish().stdout.splitlines()
            for line, words in zip(lines, outcomes.values(), strict=True):
                assert words in line


@pytest.mark.slow
def test_roost_train_shards_and_saves_a_whole_model(tmp_path):
    from transformers import AutoModelForCausalLM

    # Few steps, since training amplifies rounding, in which the last two runs differ.
    flags = ("--steps", 8, "--seq-len", 16, "--shares", 3, "--silence-timeout", 60)
    sharded = (*flags, "--procs-per-replica", 2, "--share-size", 1)
    runs = {
        "faulty": (*sharded, "--replicas", 2, "--min-replicas", 2, "--inject", "kill:step=1"),
        "sharded": (*sharded, "--replicas", 1),
        "whole": (*flags, "--replicas", 1, "--share-size", 2),
    }
    weights = {}
    for name, arguments in runs.items():
        with Job(tmp_path, "train", *arguments, out=name) as job:
            model = AutoModelForCausalLM.from_pretrained(job.finish().out / "model")
        assert len(job.events("healed")) == (name == "faulty")
        weights[name] = model.state_dict()
        assert model.config.architectures == ["LlamaForCausalLM"]
    torch.testing.assert_close(weights["faulty"], weights["sharded"], rtol=0, atol=0)
    torch.testing.assert_close(weights["sharded"], weights["whole"], rtol=0, atol=2e-3)


@pytest.mark.slow
def test_the_converted_ddp_script_passes_the_check_in_its_guide(tmp_path):
    script, digests = REPOSITORY / "examples/classifier.py", []
    for out, flags in (("a", ("--nnodes", 1)), ("b", ("--nnodes", 2, "--inject", "kill:step=40"))):
        with Job(tmp_path, "run", *flags, "--nproc-per-node", 2, script, out=out) as job:
            digests.append(job.finish().events("weights")[-1]["digest"])
    assert digests[0] == digests[1]
    assert len(job.events("fault")) == 1
    assert "best 0.9" in job.stdout
    assert (tmp_path / "model.pt").exists()


def test_a_replica_whose_ranks_add_in_another_order_is_refused(tmp_path):
    backwards = """
def all_reduce(tensor, group):
    torch.distributed.all_gather(parts := [tensor.clone() for _ in range(3)], tensor)
    tensor.copy_(parts[2] + parts[1] + parts[0])
torch.distributed.all_reduce = all_reduce
"""
    variables = "Path('algorithm').write_text(os.environ['NCCL_ALGO'])"
    with Run(tmp_path, 2, procs=3, orders=[(0, "start", variables)]) as run:
        with run.recovering(2) as faults:
            for rank in range(3):
                run.order(f"1.{rank}", "start", backwards)
            run.order("1.0", "forward", "die()")
        run.stop()
    assert "the order of torch's sums within a replica" in faults[1]["cause"]
    assert (tmp_path / "algorithm").read_text() == "Ring"
