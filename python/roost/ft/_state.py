"""All that a replica needs to go on, from which a peer heals and a checkpoint is written."""

from __future__ import annotations

import contextlib
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from roost.ft._attributes import Attributes
from roost.ft._buffers import Buffers
from roost.ft._filling import Filler, Places
from roost.ft._fingerprints import Fingerprint, fingerprint
from roost.ft._hyperparameters import (
    Settings,
    Trust,
    merge,
    outline,
    program_text,
    refuse_other_order,
)
from roost.ft._optimizers import Optimizers, methods_of
from roost.ft._parameters import Parameters, reorder
from roost.ft._seeds import derive_seed, seed_generators
from roost.ft._snapshot import References, Snapshot, load_snapshot, try_loading
from roost.ft._tensors import is_distributed, is_plain, local_part, plain_parts

Fingerprints = dict[str, Fingerprint]

_EARLY_STEPS = 2


class RegisteredState:
    """A model, the user's further state, and Roost's own."""

    def __init__(self, model: torch.nn.Module, state: Mapping[str, Any] | None) -> None:
        if not isinstance(state, Mapping | None):
            raise TypeError("state takes a dict of names, such as {'optimizer': optimizer}")
        self.model = model
        self.given = dict(state or {})
        self.own: dict[str, Any] = {}
        """Only built-in types and tensors, since checkpoints hold it."""
        self.is_being_read = False
        """Torch's `get_optimizer_state_dict` takes a step, which is not the script's."""
        self.objects = dict(self.given)
        """With those inside the dicts that have a state_dict, and unregistered optimizers."""
        leaves = self._search_dicts()
        roots = {"": model} | {self.label(k): v for k, v in self.objects.items() if _is_module(v)}
        self.modules = _modules_in(roots)
        self.parameters = Parameters(roots)
        for name, leaf in leaves.items():
            self.parameters.add_loose(name, leaf)
        self.optimizers = Optimizers(self.objects, self.parameters)
        self.optimizers.drop_those_read_by(self._contents)
        self.objects |= self.optimizers.unregistered
        self.attributes = Attributes(self.modules)
        self.buffers = Buffers(self.modules, self.attributes)

        loadable = {name: v for name, v in self.objects.items() if _has_state_dict(v)}
        self._references = References(
            {f"module {name}": module for name, module in self.modules.items()}
            | {f"parameter {name}": each for name, each in self.parameters.by_name.items()}
            | {
                f"object {name}": each
                for name, each in (self.optimizers.by_name | loadable).items()
            }
        )
        self._references.takes_functions = True
        self.try_shipping()
        self._references.takes_functions = False
        self._weights: Mapping[str, Any] = model.state_dict()
        self._entry_names = self._weights.keys() - self.buffers.names()
        self._initial = self._outline(self._weights, self._contents())
        self.own["initial"] = pickle.dumps(self._initial)  # Once, and not for each snapshot.

    def label(self, name: str) -> str:
        return f"state[{name!r}]" if name in self.given else name

    def is_early(self, step: int) -> bool:
        """The first steps since the job began or resumed get checks that would slow the others."""
        return bool(step <= self.own.get("resumed_at", 0) + _EARLY_STEPS)

    def snapshot(self) -> Snapshot:
        copied, recoverable = self.buffers.addresses()
        contents = self._contents()
        self._weights = self.model.state_dict()
        whole = (self._weights, contents, {**self.own, "beside": self._beside()})
        try:
            return Snapshot(whole, self._references, copied, recoverable)
        except TypeError:
            self.try_shipping()  # That names the culprit.
            raise

    def try_shipping(self) -> None:
        """So that what cannot travel shows at once, and not at the first fault."""
        entries = self._labelled()
        for label, contents in {"the model": self.model.state_dict(), **entries}.items():
            try:
                try_loading(Snapshot(contents, self._references), self._references)
            except Exception as error:
                raise TypeError(
                    f"{label} must be picklable to heal a peer or to be in a checkpoint, and is "
                    f"not: {error.__cause__ or error}. Keep that part outside the state"
                ) from error

    def fingerprints(self, in_full: bool, with_buffers: bool = True) -> Fingerprints:
        """By labels for the user. Unless `in_full`, they have only a sample of large tensors."""
        entries = self._labelled()
        for name, module in self.objects.items():
            if _is_module(module):
                inner = entries.pop(self.label(name))
                entries |= {f"{self.label(name)}.{key}": value for key, value in inner.items()}
        entries = {**self.model.state_dict(), **entries}
        entries |= {name: each.detach() for name, each in self.parameters.loose.items()}
        if with_buffers:
            entries["the set of frozen parameters"] = set(self.parameters.frozen())
        else:
            copied, recoverable = self.buffers.addresses()
            buffers, names = copied | recoverable.keys(), self.buffers.names()
            entries = {
                label: each
                for label, each in entries.items()
                if label not in names and not (_is_plain(each) and each.data_ptr() in buffers)
            }
        return {k: fingerprint(v, self._references, in_full) for k, v in entries.items()}

    def fingerprints_of_plain_objects(self) -> Fingerprints:
        """By their names. It is mostly cheap, since modules and optimizers have the tensors."""
        with self._reading():
            return {
                name: fingerprint(_contents_of(self.objects[name]), self._references, True)
                for name in self._plain_objects()
            }

    def snapshot_of(self, names: Collection[str]) -> Snapshot:
        with self._reading():
            contents = {name: _contents_of(self.objects[name]) for name in names}
        return Snapshot((contents, self._places.replaced()), self._references)

    def has_copy_of(self, tensor: torch.Tensor) -> bool:
        """Whether a dict or a plain object has its values, as one that wraps its module does."""
        ours, theirs = local_part(tensor), self.snapshot_of(self._plain_objects()).tensors
        return any(each.shape == ours.shape and torch.equal(each, ours.to(each)) for each in theirs)

    def holds(self, tensor: torch.Tensor) -> bool:
        is_among_contents = (
            Snapshot(self._contents(), self._references).index_of(tensor) is not None
        )
        return is_among_contents or self.has_copy_of(tensor)

    def restore_some(self, head: bytes, parts: Sequence[Any]) -> None:
        """From what snapshot_of gave."""
        contents, replaced = load_snapshot(head, parts, self.snapshot, self._references)
        weights = self.model.state_dict()
        filler = Filler(weights, {}, self._references.objects, self._places, replaced)
        self._load_objects(contents, filler)

    def unsteady(self) -> set[str]:
        """The labels of what holds the time or a global generator's state. It seeds those."""
        seed_generators(0)
        first = self.fingerprints(in_full=False)
        seed_generators(1)
        return {label for label, _ in first.items() - self.fingerprints(in_full=False).items()}

    def first_change(self, before: Fingerprints, after: Fingerprints) -> str | None:
        """It may seed the global generators."""
        changed = [label for label in {**before, **after} if before.get(label) != after.get(label)]
        unsteady = self.unsteady() if changed else set()
        return next((label for label in changed if label not in unsteady), None)

    def watch(self, in_full: bool) -> Callable[[], bool]:
        """Returns a function that tells whether anything has changed since."""

        def look() -> object:
            beside = fingerprint(self._beside(), self._references, in_full)
            return self.fingerprints(in_full), beside

        before, snapshot = look(), self.snapshot()
        return lambda: snapshot.changed() is not None or look() != before

    def settings(self) -> Settings:
        """What a script may set outside its loops, by labels for the user."""
        settings = {
            f"{key} in group {index} of {name}": outline(value)
            for name, optimizer in self.optimizers.by_name.items()
            for index, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        pairs = self.parameters.by_name.items()
        for name, optimizer in self.optimizers.by_name.items():
            settings[f"the number of groups of {name}"] = len(optimizer.param_groups)
        return settings | {f"requires_grad of {name}": each.requires_grad for name, each in pairs}

    def scheduled_steps(self) -> list[int]:
        return [each.last_epoch for each in self.objects.values() if isinstance(each, LRScheduler)]

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        """Or an evaluation could leave one replica without dropout."""
        # One that torch.jit has frozen has no mode.
        modes = [
            (each, each.training) for each in self.modules.values() if hasattr(each, "training")
        ]
        yield
        for module, training in modes:
            module.training = training

    def names_in(self, snapshot: Snapshot) -> list[str]:
        """For the tensors of the newest snapshot."""
        names = [f"state.{index}" for index in range(len(snapshot.tensors))]
        for name, value in reversed(list(self._weights.items())):
            if isinstance(value, torch.Tensor) and (index := snapshot.index_of(value)) is not None:
                names[index] = f"model.{name}"
        return names

    def label_of(self, tensor: torch.Tensor) -> str:
        entries = self._labelled()
        entries |= {name: each.detach() for name, each in self.parameters.loose.items()}
        for label, contents in {**self._weights, **entries}.items():
            if Snapshot(contents, self._references).index_of(tensor) is not None:
                return str(label)
        return f"a tensor of shape {list(tensor.shape)} in the state"

    def check_structure(self) -> None:
        """A restarted replica loads the state into the model as it is at Replica(...)."""
        if loose := self.parameters.loose.keys() & self._places.replaced():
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

    def restore(self, head: bytes, parts: Sequence[Any], from_peers: bool = False) -> None:
        weights, contents, own = load_snapshot(
            *(head, parts, self.snapshot, self._references, self._on_gpu()),
            lent_to=(lambda whole: iter(whole[0].values())) if from_peers else None,
        )
        beside = own.pop("beside", {})  # Checkpoints of format 1 may lack it.
        if not from_peers:
            self._keep_edits(weights, contents, own)
        self.attributes.restore_buffers(beside.get("other buffers", {}), self._device())
        self.buffers.restore(beside.get("buffers", {}))
        self.attributes.assign(beside.get("attributes", {}))
        self._load_module(self.model, weights)
        for name, value in beside.get("loose", {}).items():
            if name in self.parameters.loose:
                self.parameters.loose[name].detach().copy_(value)
        if "frozen" in beside:
            self.parameters.freeze_only(beside["frozen"])
        self.optimizers.arrange(beside.get("groups", {}))

        own_objects = self._references.objects if beside else {}
        filler = Filler(
            self.model.state_dict(), weights, own_objects, self._places, beside.get("replaced")
        )
        filler.fill(self.own, own)
        has_gpu = [any(_is_on_gpu(each) for each in w.values()) for w in (weights, self._weights)]
        self._load_objects(contents, filler, moves_state=has_gpu[0] != has_gpu[1])
        if not from_peers:
            self._warn_of_missing(contents, beside)

    def _load_objects(self, contents: Any, filler: Filler, moves_state: bool = False) -> None:
        with self.optimizers.loading_exactly(moves_state):
            for name, target in self.objects.items():
                if name not in contents:
                    continue
                if _is_module(target):
                    self._load_module(target, contents[name])
                elif _has_state_dict(target):
                    methods_of(target)[1](contents[name])
                else:
                    filler.fill(target, contents[name])

    def _load_module(self, module: torch.nn.Module, weights: Any) -> None:
        ours = module.state_dict()
        if ours.keys() == weights.keys() and list(ours) != list(weights):
            reorder(module, list(weights))
            self.parameters.refresh()
        # A subclass's own copy_ may round.
        packed = {
            name: (plain_parts(each), plain_parts(weights[name]))
            for name, each in ours.items()
            if torch.is_tensor(each) and type(weights.get(name)) is type(each) is not torch.Tensor
            if not (is_distributed(each) or is_plain(each))
        }
        for name, parts in packed.items():
            for old, new in zip(*parts, strict=True):
                old.copy_(new)
            del weights[name]
        module.load_state_dict(weights, strict=False) if packed else module.load_state_dict(weights)

    def _outline(self, weights: Mapping[str, Any], contents: Mapping[str, Any]) -> dict[str, Any]:
        """An optimizer's settings are among the terms of the job."""
        buffers = [name for name in self.buffers.names() if name in weights]
        return {
            "program": derive_seed(program_text()),
            "buffers": {name: outline(weights[name]) for name in sorted(buffers)},
            "objects": {name: outline(contents[name]) for name in self._plain_objects()},
        }

    def _keep_edits(self, weights: Any, contents: dict[str, Any], own: dict[str, Any]) -> None:
        then = pickle.loads(own["initial"]) if "initial" in own else self._initial
        own["initial"] = pickle.dumps(self._initial)
        is_edited = own["is_edited"] = then["program"] != self._initial["program"]
        if is_edited:
            refuse_other_order(list(weights), list(self.model.state_dict()))
        for kind, saved in (("buffers", weights), ("objects", contents)):
            for name, now in self._initial[kind].items():
                if name in saved and name in then[kind]:
                    is_schedule = isinstance(self.objects.get(name), LRScheduler)
                    trust = Trust.ALL if is_schedule else Trust.TYPED if is_edited else Trust.ROUND
                    saved[name] = merge(saved[name], then[kind][name], now, self.label(name), trust)

    def _warn_of_missing(self, contents: Mapping[str, Any], beside: Mapping[str, Any]) -> None:
        missing = [
            name
            for name, each in self.optimizers.unregistered.items()
            if name not in contents and getattr(each, "last_epoch", 0) <= 0
        ]
        loose = self.parameters.loose.keys() - beside.get("loose", {}).keys()
        for name in missing + [each for each in sorted(loose) if each.startswith("parameter ")]:
            warnings.warn(f"the checkpoint lacks {name}, which starts afresh", stacklevel=1)

    def _beside(self) -> dict[str, Any]:
        """What no state_dict has."""
        return {
            "loose": {name: each.detach() for name, each in self.parameters.loose.items()},
            "frozen": self.parameters.frozen(),
            "groups": self.optimizers.groups(),
            "buffers": self.buffers.state(),
            "attributes": self.attributes.state(),
            "other buffers": self.attributes.buffers,
            "replaced": self._places.replaced(),
        }

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        self.is_being_read = True
        try:
            yield
        finally:
            self.is_being_read = False

    def _contents(self) -> dict[str, Any]:
        with self._reading():
            return {name: _contents_of(value) for name, value in self.objects.items()}

    def _labelled(self) -> dict[str, Any]:
        return {self.label(name): each for name, each in self._contents().items()}

    def _plain_objects(self) -> list[str]:
        kinds = (torch.nn.Module, torch.optim.Optimizer)
        return [name for name, value in self.objects.items() if not isinstance(value, kinds)]

    def _search_dicts(self) -> dict[str, torch.Tensor]:
        """Adds the objects in them that have a state_dict. Returns the tensors that are trained."""
        dicts = {name: value for name, value in self.given.items() if not _has_state_dict(value)}
        for name, value in dicts.items():
            if not isinstance(value, dict):
                raise TypeError(
                    f"state[{name!r}] is a {type(value).__name__}; give a dict, or an object with "
                    "state_dict and load_state_dict"
                )
        self._places = Places({self.label(k): v for k, v in dicts.items()}, _has_state_dict)
        trained: dict[str, torch.Tensor] = {}
        known = set(map(id, [self.model, *self.given.values()]))
        for label, each in self._places.leaves.items():
            if torch.is_tensor(each):
                trained |= {label: each} if each.requires_grad and each.is_leaf else {}
            elif id(each) not in known:
                self.objects[label] = each
                known.add(id(each))
        return trained

    def _device(self) -> torch.device:
        return next(iter(self.parameters.by_name.values())).device

    def _on_gpu(self) -> Any:
        """The parts of a snapshot's contents whose tensors a restore overwrites or drops anyway."""
        if not any(parameter.is_cuda for parameter in self.model.parameters()):
            return None
        kinds = (dict, torch.nn.Module, torch.optim.Optimizer)
        known = {name: _contents_of(v) for name, v in self.objects.items() if isinstance(v, kinds)}
        return self.model.state_dict(), known, self.own


def _modules_in(roots: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    seen: set[torch.nn.Module] = set()
    return {k: v for prefix, root in roots.items() for k, v in root.named_modules(seen, prefix)}


def _is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def _is_plain(value: Any) -> bool:
    return torch.is_tensor(value) and is_plain(value)


def _is_on_gpu(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_cuda


def _has_state_dict(value: object) -> bool:
    has_both = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_both and not isinstance(value, type)


def _contents_of(value: Any) -> Any:
    return methods_of(value)[0]() if _has_state_dict(value) else dict(value)
