"""All that a replica needs to go on, from which a peer heals and a checkpoint is written."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from roost.ft._seeds import derive_seed
from roost.ft._state.attributes import Attributes
from roost.ft._state.buffers import Buffers
from roost.ft._state.edits import Hyperparameters, program_text, summarize
from roost.ft._state.in_place import DictEntries
from roost.ft._state.internal import InternalState
from roost.ft._state.optimizers import Optimizers, methods_of
from roost.ft._state.parameters import Parameters
from roost.ft._state.snapshot import References, Snapshot, try_loading
from roost.ft._tensors import local_part

_EARLY_STEPS = 2


class RegisteredState:
    """The model, what the script has named in `state`, and Roost's own state.

    This class finds what belongs to the state, and takes snapshots. `restore.py` loads them, and
    `changes.py` tells whether the state has changed.
    """

    def __init__(self, model: torch.nn.Module, state: Mapping[str, Any] | None) -> None:
        if not isinstance(state, Mapping | None):
            raise TypeError("state takes a dict of names, such as {'optimizer': optimizer}")
        self.model = model
        self.given = dict(state or {})
        self.internal: InternalState = {}
        self.is_being_read = False
        """Torch's `get_optimizer_state_dict` takes an optimizer step, which is not the script's."""
        self.objects = dict(self.given)
        """Also has the objects inside dicts that have a state_dict, and unregistered optimizers."""
        trained_in_dicts = self._search_dicts()
        roots = {"": model} | {self.label(k): v for k, v in self.objects.items() if is_module(v)}
        self.modules = _modules_in(roots)
        self.parameters = Parameters(roots)
        for name, tensor in trained_in_dicts.items():
            self.parameters.add_loose(name, tensor)
        self.optimizers = Optimizers(self.objects, self.parameters)
        self.optimizers.drop_those_read_by(self.contents)
        self.objects |= self.optimizers.unregistered
        self.attributes = Attributes(self.modules)
        self.buffers = Buffers(self.modules, self.attributes)

        loadable = {name: v for name, v in self.objects.items() if has_state_dict(v)}
        self.references = References(
            {f"module {name}": module for name, module in self.modules.items()}
            | {f"parameter {name}": each for name, each in self.parameters.by_name.items()}
            | {f"object {k}": v for k, v in (self.optimizers.by_name | loadable).items()}
        )
        self.references.takes_functions = True
        self.check_picklable()
        self.references.takes_functions = False
        self._entry_names = model.state_dict().keys() - self.buffers.names()
        self.initial = self._summarize()
        self.internal["initial"] = pickle.dumps(self.initial)  # Once, and not for each snapshot.

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.by_name.values())).device

    def label(self, name: str) -> str:
        """What messages call an object."""
        return f"state[{name!r}]" if name in self.given else name

    def is_early(self, step: int) -> bool:
        """The first steps since the job began or resumed get checks that would slow the others."""
        return step <= self.internal.get("resumed_at", 0) + _EARLY_STEPS

    def contents(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Returns the state_dict of each object, or a shallow copy where it is a dict."""
        self.is_being_read = True
        try:
            return {
                k: contents_of(self.objects[k]) for k in (self.objects if names is None else names)
            }
        finally:
            self.is_being_read = False

    def labelled_contents(self) -> dict[str, Any]:
        return {self.label(name): each for name, each in self.contents().items()}

    def loose_parameters(self) -> dict[str, torch.Tensor]:
        return {name: each.detach() for name, each in self.parameters.loose.items()}

    def plain_objects(self) -> list[str]:
        """Names those that are neither modules nor optimizers, and so mostly hold few tensors."""
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        return [name for name, value in self.objects.items() if not isinstance(value, kinds)]

    def extras(self) -> dict[str, Any]:
        """Returns the state that no state_dict has."""
        return {
            "loose": self.loose_parameters(),
            "frozen": self.parameters.frozen(),
            "groups": self.optimizers.groups(),
            "buffers": self.buffers.state(),
            "changing buffers": sorted(self.buffers.ever_changed),
            "attributes": self.attributes.state(),
            "other buffers": self.attributes.buffers,
            "replaced": self.entries.replaced(),
        }

    def snapshot(self) -> Snapshot:
        copied, recoverable = self.buffers.addresses()
        contents = self.contents()
        whole = (self.model.state_dict(), contents, {**self.internal, "beside": self.extras()})
        try:
            return Snapshot(whole, self.references, copied, recoverable)
        except TypeError:
            self.check_picklable()  # Its error names the object.
            raise

    def aliased_by(self, snapshot: Snapshot) -> list[torch.Tensor]:
        """Has the modules' own tensors, which last, in place of those of their state_dicts."""
        own = [*self.parameters.by_name.values(), *self.buffers.by_name().values()]
        by_index = {snapshot.index_of(tensor): tensor for tensor in own}
        return [by_index.get(snapshot.index_of(each), each) for each in snapshot.aliased]

    def snapshot_of(self, names: Collection[str]) -> Snapshot:
        return Snapshot((self.contents(names), self.entries.replaced()), self.references)

    def check_picklable(self) -> None:
        """What cannot reach a peer should show at once, and not at the first fault."""
        entries = self.labelled_contents()
        for label, contents in {"the model": self.model.state_dict(), **entries}.items():
            try:
                try_loading(Snapshot(contents, self.references), self.references)
            except Exception as error:
                raise TypeError(
                    f"{label} must be picklable to heal a peer or to be in a checkpoint, and is "
                    f"not: {error.__cause__ or error}. Keep that part outside the state"
                ) from error

    def check_structure(self) -> None:
        """A restarted replica loads the state into the model as it was at `Replica(...)`."""
        if loose := self.parameters.loose.keys() & self.entries.replaced():
            raise RuntimeError(
                f"{min(loose)} is trained, and has been replaced by another tensor, whose gradient "
                "would not be averaged; update it in place, under torch.no_grad()"
            )
        if not self.parameters.have_moved():
            return
        names = self.model.state_dict().keys() - self.buffers.names()
        if name := self.parameters.first_replaced() or min(names ^ self._entry_names, default=None):
            raise RuntimeError(
                f"{name} has been added, removed or replaced since the Replica was made, and a "
                "restarted replica could not follow; build the whole model first, and freeze "
                "what is to be trained only later"
            )

    def has_copy_of(self, tensor: torch.Tensor) -> bool:
        """Whether a plain object has the tensor's values, as one that wraps its module does."""
        ours, theirs = local_part(tensor), self.snapshot_of(self.plain_objects()).tensors
        return any(each.shape == ours.shape and torch.equal(each, ours.to(each)) for each in theirs)

    def holds(self, tensor: torch.Tensor) -> bool:
        index = Snapshot(self.contents(), self.references).index_of(tensor)
        return index is not None or self.has_copy_of(tensor)

    def names_in(self, snapshot: Snapshot) -> list[str]:
        """Names the tensors of a snapshot of the whole state, for a checkpoint."""
        names = [f"state.{index}" for index in range(len(snapshot.tensors))]
        for name, value in reversed(list(snapshot.contents[0].items())):
            if isinstance(value, torch.Tensor) and (index := snapshot.index_of(value)) is not None:
                names[index] = f"model.{name}"
        return names

    def label_of(self, tensor: torch.Tensor) -> str:
        entries = {**self.model.state_dict(), **self.labelled_contents(), **self.loose_parameters()}
        for label, contents in entries.items():
            if Snapshot(contents, self.references).index_of(tensor) is not None:
                return label
        return f"a tensor of shape {list(tensor.shape)} in the state"

    def hyperparameters(self) -> Hyperparameters:
        """Returns what a script may set outside its loops, by labels for the user."""
        values: Hyperparameters = {}
        for name, optimizer in self.optimizers.by_name.items():
            for index, group in enumerate(optimizer.param_groups):
                for key in (key for key in group if key not in ("params", "param_names")):
                    values[f"{key} in group {index} of {name}"] = summarize(group[key])
            values[f"the number of groups of {name}"] = len(optimizer.param_groups)
        pairs = self.parameters.by_name.items()
        return values | {f"requires_grad of {name}": each.requires_grad for name, each in pairs}

    def scheduler_steps(self) -> list[int]:
        return [each.last_epoch for each in self.objects.values() if isinstance(each, LRScheduler)]

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        """Undoes calls of `eval()`, which could leave one replica alone without dropout."""
        # A module that torch.jit has frozen has no mode.
        modes = [(m, m.training) for m in self.modules.values() if hasattr(m, "training")]
        yield
        for module, training in modes:
            module.training = training

    def _summarize(self) -> dict[str, Any]:
        """A resume compares this with the checkpoint's, to find what the user has edited."""
        weights = self.model.state_dict()
        buffers = sorted(self.buffers.names() & weights.keys())
        objects = self.contents(self.plain_objects())
        return {
            "program": derive_seed(program_text()),
            "buffers": {name: summarize(weights[name]) for name in buffers},
            "objects": {name: summarize(contents) for name, contents in objects.items()},
        }

    def _search_dicts(self) -> dict[str, torch.Tensor]:
        """Adds the objects in them that have a state_dict. Returns the tensors that are trained."""
        dicts = {name: value for name, value in self.given.items() if not has_state_dict(value)}
        for name, value in dicts.items():
            if not isinstance(value, dict):
                raise TypeError(
                    f"state[{name!r}] is a {type(value).__name__}; give a dict, or an object with "
                    "state_dict and load_state_dict"
                )
        self.entries = DictEntries({self.label(k): v for k, v in dicts.items()}, has_state_dict)
        trained: dict[str, torch.Tensor] = {}
        known = set(map(id, [self.model, *self.given.values()]))
        for label, each in self.entries.leaves.items():
            if torch.is_tensor(each):
                if each.requires_grad and each.is_leaf:
                    trained[label] = each
            elif id(each) not in known:
                self.objects[label] = each
                known.add(id(each))
        return trained


def is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def has_state_dict(value: object) -> bool:
    has_both = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_both and not isinstance(value, type)


def contents_of(value: Any) -> Any:
    return methods_of(value)[0]() if has_state_dict(value) else dict(value)


def _modules_in(roots: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    seen: set[torch.nn.Module] = set()
    return {k: v for prefix, root in roots.items() for k, v in root.named_modules(seen, prefix)}
