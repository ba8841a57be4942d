"""TorchFT's interface, on Roost's own commit protocol and links."""

from roost.torchft import checkpointing, coordination, local_sgd
from roost.torchft.data import DistributedSampler
from roost.torchft.ddp import DistributedDataParallel
from roost.torchft.manager import Manager, WorldSizeMode
from roost.torchft.optim import OptimizerWrapper as Optimizer
from roost.torchft.process_group import (
    ManagedProcessGroup,
    ProcessGroupBabyNCCL,
    ProcessGroupBabyXCCL,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    ProcessGroupXCCL,
)

__all__ = [
    "DistributedDataParallel",
    "DistributedSampler",
    "ManagedProcessGroup",
    "Manager",
    "Optimizer",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupXCCL",
    "WorldSizeMode",
    "checkpointing",
    "coordination",
    "local_sgd",
]
