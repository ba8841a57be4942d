"""One rank of TorchTitan's fault-tolerant trainer, with a tiny Llama 3 on the CPU.

Usage: titan.py step|diloco, with torchrun's variables, REPLICA_GROUP_ID, NUM_REPLICA_GROUPS and
TORCHFT_LIGHTHOUSE set, and the packages of tests/titan.txt on the path.

Each commit appends `GROUP RANK STEP HASH` to the file `hashes`. STEP is the manager's count, which
under DiLoCo is the number of fragment syncs. The run ends after the step named in the file `stop`.

The model keeps TorchTitan's state_dict(), which reshards the weights and all-gathers inside the
group. A manager must therefore call it on all ranks of a group, and never during a forward pass.
"""

# ruff: noqa: E402

import gc
import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

gc.disable()  # It would take a quarter of the imports' time.

import torch
from torch.distributed.fsdp import FSDPModule

# Imported by TorchTitan but unused in this run, and large to install.
for name in (
    "datasets",
    "datasets.distributed",
    "torch.utils.tensorboard",
    "torchtitan.distributed.minimal_async_ep.kernels",  # Needs Triton.
):
    sys.modules[name] = MagicMock()

from torchtitan.tools import utils

# TorchTitan falls back to CUDA. Its other modules copy these two names when they are imported.
utils.device_type, utils.device_module = "cpu", torch.cpu

from torchtitan.components import metrics
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.distributed import utils as dist_utils
from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager
from torchtitan.experiments.torchft.config import FaultTolerance
from torchtitan.experiments.torchft.llama3 import model_registry
from torchtitan.experiments.torchft.optimizer import TorchFTOptimizersContainer
from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer
from torchtitan.models import llama3
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.tools.logging import init_logger

GROUP = int(os.environ["REPLICA_GROUP_ID"])
DILOCO = {"step": False, "diloco": True}[sys.argv[1]]
FRAGMENTS = [["tok_embeddings", "layers.0"], ["layers.1", "norm", "lm_head"]]
VOCABULARY, WIDTH, HEADS, LENGTH = 64, 32, 2, 16

# torch.cpu has no memory statistics for TorchTitan's monitor to read.
metrics.device_module = MagicMock()
metrics.device_module.get_device_name.return_value = "CPU"
metrics.device_module.get_device_properties.return_value.total_memory = 1
metrics.device_module.memory_stats.return_value = {}

# This needs an accelerator's index and torch.distributed.set_timeout, which torch 2.13 lacks.
dist_utils.set_pg_timeouts = lambda **_: None


class Samples(torch.utils.data.Dataset):
    """Random tokens, different for each rank of each group."""

    def __init__(self, shard):
        self.shard = shard

    def __len__(self):
        return 1 << 24

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.shard * len(self) + index)
        tokens = torch.randint(VOCABULARY, (LENGTH + 1,), generator=generator)
        return {"input": tokens[:-1], "positions": torch.arange(LENGTH)}, tokens[1:]


class Loader(ParallelAwareDataloader):
    """Replaces the text loader and its tokenizer, which need downloads."""

    @dataclass(kw_only=True, slots=True)
    class Config(ParallelAwareDataloader.Config):
        pass

    def __init__(self, config, *, dp_rank, dp_world_size, local_batch_size, **_):
        super().__init__(Samples(dp_rank), dp_rank, dp_world_size, batch_size=local_batch_size)


class Trainer(FaultTolerantTrainer):
    """Adds the files `hashes` and `stop`."""

    def train_step(self, data_iterator):
        manager = self.ft_manager.manager
        before = manager.current_step()
        super().train_step(data_iterator)
        step = manager.current_step()
        if step == before:
            return
        # Under DiLoCo the groups agree only on the fragment that they have just synced.
        names = FRAGMENTS[(step - 1) % len(FRAGMENTS)] if DILOCO else [""]
        digest = hashlib.sha256()
        for name in names:
            for weight in self.model_parts[0].get_submodule(name).parameters():
                digest.update(weight.detach().to_local().numpy().tobytes())
        with Path("hashes").open("a") as file:
            file.write(f"{GROUP} {os.environ['RANK']} {step} {digest.hexdigest()}\n")

    def should_continue_training(self):
        last = Path("stop").read_text().strip() if Path("stop").exists() else ""
        return not last or self.ft_manager.manager.current_step() < int(last)


def tiny_llama():
    spec = model_registry("debugmodel")
    model = spec.model
    model.dim = model.tok_embeddings.embedding_dim = WIDTH
    model.norm.normalized_shape = model.lm_head.in_features = WIDTH
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    model.layers = llama3._build_llama3_layers(
        n_layers=2,
        dim=WIDTH,
        n_heads=HEADS,
        hidden_dim=2 * WIDTH,
        rope=llama3.ComplexRoPE.Config(dim=WIDTH // HEADS, max_seq_len=LENGTH),
        attn_backend="flex",
    )
    for layer in model.layers:
        # FlexAttention has no backward pass on the CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return spec


def main():
    init_logger()
    config = Trainer.Config(
        model_spec=tiny_llama(),
        tokenizer=None,
        dataloader=Loader.Config(),
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
        optimizer=TorchFTOptimizersContainer.Config(param_groups=default_adamw(1e-3).param_groups),
        # A constant rate: the optimiser state that TorchTitan serves for healing has a stale one.
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0),
        training=TrainingConfig(
            local_batch_size=2, seq_len=LENGTH, steps=10**9, disable_cuda_graphs=True
        ),
        # The default backend needs a newer FSDP than torch 2.13's.
        parallelism=ParallelismConfig(spmd_backend="partial_dtensor"),
        # Logging runs collectives across groups, and a rejoining group always logs its first step.
        metrics=metrics.MetricsProcessor.Config(log_freq=1),
        # Registers the state for healing. No full checkpoint is due, so a peer must supply it.
        checkpoint=TorchFTCheckpointManager.Config(enable=True, interval=10**9),
        fault_tolerance=FaultTolerance(
            enable=True,
            replica_id=GROUP,
            group_size=int(os.environ["NUM_REPLICA_GROUPS"]),
            semi_sync_method="diloco" if DILOCO else None,
            sync_steps=4,
            num_fragments=len(FRAGMENTS),
            module_fqns_per_model_fragment=FRAGMENTS,
        ),
    )
    trainer = Trainer(config)
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            # Gloo lacks the scaled sum that TorchTitan's gradient divide factor selects.
            module.set_force_sum_reduction_for_comms(True)
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    main()
