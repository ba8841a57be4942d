"""Every parameter of a replica by its name: the model's, and those that its state reaches."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from roost.ft._tensors import is_distributed


class Parameters:
    def __init__(self, roots: Mapping[str, torch.nn.Module]) -> None:
        """`roots` has the model under the empty name, and the modules in the state."""
        self.roots = roots
        self.loose: dict[str, torch.Tensor] = {}
        """Those that are in no module."""
        self.optimizers: Mapping[str, torch.optim.Optimizer] = {}
        self.refresh()
        for root in roots.values():
            _refuse_wrappers(root)
        for name, parameter in self.by_name.items():
            if is_lazy(parameter):
                raise ValueError(
                    f"{name} is lazy; run one batch through the model before making the Replica"
                )

    def add_loose(self, name: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.names:
            self.loose[name] = self.by_name[name] = tensor
            self.names[id(tensor)] = name

    def refresh(self) -> None:
        """Called after the modules have been reordered."""
        self.by_name = self._in_modules() | self.loose
        self.names = {id(parameter): name for name, parameter in self.by_name.items()}
        self._of_model = set(map(id, self.roots[""].parameters()))
        self._note_structure()

    def signature(self) -> object:
        """It stays the same for as long as wanted() does."""
        sizes = [len(g["params"]) for each in self.optimizers.values() for g in each.param_groups]
        return [parameter.requires_grad for parameter in self.by_name.values()], sizes

    def wanted(self) -> set[str]:
        """Names the parameters whose gradients are to be averaged.

        Another module may be a mere copy, such as a moving average, unless an optimizer has it.
        """
        optimized = set(map(id, parameters_of(*self.optimizers.values())))
        updated = optimized | self._of_model | set(map(id, self.loose.values()))
        return {
            name
            for name, each in self.by_name.items()
            if each.requires_grad and (id(each) in updated or not self.optimizers)
        }

    def with_sparse_gradients(self) -> set[str]:
        """Names those of sparse optimizers. Most others take only dense gradients."""
        sparse = [
            each
            for each in self.optimizers.values()
            if any("Sparse" in kind.__name__ for kind in type(each).__mro__)
        ]
        return {self.names.get(id(parameter), "") for parameter in parameters_of(*sparse)}

    def of_model(self) -> list[torch.Tensor]:
        return [each for each in self.by_name.values() if id(each) in self._of_model]

    def frozen(self) -> list[str]:
        return [name for name, each in self.by_name.items() if not each.requires_grad]

    def freeze_only(self, names: Iterable[str]) -> None:
        frozen = set(names)
        for name, parameter in self.by_name.items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)

    def have_moved(self) -> bool:
        """Whether a module has gained or lost anything since the last call. It is cheap."""
        now = map(dict.get, self._owners, self._keys)
        if all(map(operator.is_, now, self._values)) and self._count() == self._counted:
            return False
        self._note_structure()
        return True

    def first_replaced(self) -> str | None:
        now = self._in_modules() | self.loose
        for name in {**now, **self.by_name}:
            old = self.by_name.get(name)
            # FSDP2 puts whole ones in the place of its own for a while.
            if old is not now.get(name) and (old is None or not is_distributed(old)):
                return name
        return None

    def _in_modules(self) -> dict[str, torch.Tensor]:
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, root in self.roots.items():
            for name, parameter in root.named_parameters(prefix):
                found.setdefault(id(parameter), (name, parameter))
        return dict(found.values())

    def _note_structure(self) -> None:
        modules = [module for root in self.roots.values() for module in root.modules()]
        tables = [table for m in modules for table in (m._parameters, m._modules)]
        places: list[tuple[Any, str, Any]] = [
            (table, key, value)
            for table in tables
            if isinstance(table, dict)  # A scripted module cannot change.
            for key, value in table.items()
            if not hasattr(value, "_local_tensor")
        ]
        self._owners: list[dict[str, Any]] = [table for table, _, _ in places]
        self._keys, self._values = [key for _, key, _ in places], [each for _, _, each in places]
        self._tables = [t for t in (*tables, *(m._buffers for m in modules)) if isinstance(t, dict)]
        self._counted = self._count()

    def _count(self) -> int:
        return sum(map(len, self._tables))


def parameters_of(*optimizers: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def reorder(root: torch.nn.Module, names: Sequence[str]) -> None:
    """Puts a module's parts in the order of another's state_dict.

    The order in a model that is built from a set differs between processes, and so would
    every sum over `parameters()`.
    """
    ranks: dict[str, int] = {}
    for name in names:
        while name and name not in ranks:
            ranks[name], name = len(ranks), name.rpartition(".")[0]
    for prefix, module in root.named_modules():
        tables = [module._modules, module._parameters, module._buffers, vars(module).get("_keys")]
        for table in (table for table in tables if isinstance(table, dict)):
            known = {key: ranks.get(f"{prefix}.{key}".lstrip(".")) for key in table}
            keys = [key for key, rank in known.items() if rank is not None]
            if keys != (wanted := sorted(keys, key=known.get)):  # type: ignore[arg-type]
                if isinstance(module, torch.nn.Sequential) and table is module._modules:
                    raise ValueError(f"the layers {keys} are in the order {wanted} in the job")
                queue = iter(wanted)
                for key in [key if known[key] is None else next(queue) for key in table]:
                    table[key] = table.pop(key)


def _refuse_wrappers(root: torch.nn.Module) -> None:
    kinds = {kind.__name__ for module in root.modules() for kind in type(module).__mro__}
    if "DistributedDataParallel" in kinds:
        raise TypeError("Roost does the job of DistributedDataParallel; give it the bare model")
    is_flat = any(getattr(each, "_is_flat_param", False) for each in root.parameters())
    if is_flat or "FullyShardedDataParallel" in kinds:
        raise TypeError(
            "the shards of FullyShardedDataParallel (FSDP1) look like whole parameters; shard the "
            "model with torch.distributed.fsdp.fully_shard (FSDP2)"
        )
