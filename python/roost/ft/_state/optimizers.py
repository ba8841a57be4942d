"""Finds the optimizers and schedulers of a replica's parameters, and loads their state exactly."""

from __future__ import annotations

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from roost.ft._script.objects import alive
from roost.ft._state.parameters import Parameters, parameters_of

Groups = dict[str, list[list[str]]]
"""For each optimizer, the names of the parameters in each of its groups."""
Options = dict[tuple[str, int, str], Any]
"""By the optimizer, the group's index and the option's name."""


class Optimizers:
    """All optimizers of the replica's parameters when it is made, be they in `state` or not."""

    def __init__(self, registered: Mapping[str, Any], parameters: Parameters) -> None:
        self._parameters = parameters
        self.by_name = {k: v for k, v in registered.items() if isinstance(v, Optimizer)}
        self._add_loose_parameters()
        self._known = set(map(id, registered.values()))
        unregistered = alive(Optimizer, lambda each: not self.knows(each) and self.trains(each))
        self.unregistered: dict[str, Any] = self._name(unregistered, self._first_parameter)
        self.by_name |= self.unregistered
        self._add_loose_parameters()
        parameters.optimizers = self.by_name
        self._first_counts = {name: len(each.param_groups) for name, each in self.by_name.items()}
        names = {id(optimizer): name for name, optimizer in self.by_name.items()}
        schedulers = self._unregistered_schedulers()
        self.unregistered |= self._name(schedulers, lambda each: names[id(each.optimizer)])
        self._holders = self._count_holders()

    def knows(self, value: object) -> bool:
        return id(value) in self._known

    def trains(self, optimizer: Optimizer) -> bool:
        groups = vars(optimizer).get("param_groups", ())  # Its constructor may have failed.
        return any(id(p) in self._parameters.names for group in groups for p in group["params"])

    def drop_those_read_by(self, read: Callable[[], object]) -> None:
        """Forgets the unregistered optimizers that a registered object wraps, and so saves."""
        with contextlib.ExitStack() as hooks:
            for name, each in list(self.unregistered.items()):
                if hasattr(each, "_optimizer_state_dict_pre_hooks"):
                    drop = functools.partial(self.unregistered.pop, name)
                    hooks.enter_context(each.register_state_dict_pre_hook(drop))
            read()

    def new_scheduler(self) -> Any:
        """Finds one that was made after the Replica. It searches only if a refcount has risen."""
        if (holders := self._count_holders()) <= self._holders:
            return None
        self._holders = holders
        return next(iter(self._unregistered_schedulers()), None)

    def groups(self) -> Groups:
        names = self._parameters.names
        try:
            return {
                name: [[names[id(p)] for p in group["params"]] for group in each.param_groups]
                for name, each in self.by_name.items()
            }
        except KeyError:
            name, shape = next(
                (name, list(parameter.shape))
                for name, each in self.by_name.items()
                for parameter in parameters_of(each)
                if id(parameter) not in names
            )
            raise RuntimeError(
                f"the optimizer {name} has been given a parameter of shape {shape} that a "
                "restarted replica would not have; make it a part of the model from the start"
            ) from None

    def options(self) -> Options:
        """Returns the options that a scheduler may set."""
        return {
            (name, index, key): value.tolist() if torch.is_tensor(value) else value
            for name, optimizer in self.by_name.items()
            for index, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key in ("lr", "betas") or isinstance(value, numbers.Real)
        }

    def set_options(self, options: Options) -> None:
        for (name, index, key), value in options.items():
            group = self.by_name[name].param_groups[index]
            if torch.is_tensor(old := group.get(key)):
                old.copy_(old.new_tensor(value))
            else:
                group[key] = value

    def accept_new_groups(self, accepts: bool) -> None:
        """A script that is catching up may add groups that the loaded state has already."""
        for name, optimizer in self.by_name.items():
            vars(optimizer).pop("add_param_group", None)
            if not accepts and len(optimizer.param_groups) > self._first_counts[name]:
                vars(optimizer)["add_param_group"] = lambda param_group: None

    def arrange(self, groups: Groups) -> None:
        """Orders the parameters as the job does, since torch matches state to them by position."""
        ours, by_name = self.groups(), self._parameters.by_name
        for name, optimizer in self.by_name.items():
            if (wanted := groups.get(name, ours[name])) == ours[name]:
                continue
            if missing := {each for group in wanted for each in group} - by_name.keys():
                raise ValueError(f"the job's {name} trains {min(missing)}, which this script lacks")
            del optimizer.param_groups[len(wanted) :]
            for group in optimizer.param_groups:
                group["params"] = []
            for index, names in enumerate(wanted):
                members = [by_name[each] for each in names]
                if index < len(optimizer.param_groups):
                    optimizer.param_groups[index]["params"] = members
                else:
                    optimizer.add_param_group({"params": _as_given(optimizer, names, members)})

    @contextlib.contextmanager
    def loading_exactly(self, moves_state: bool) -> Iterator[None]:
        """Torch would cast the state to its parameter's type, and make new dicts for the groups."""
        with contextlib.ExitStack() as hooks:
            for optimizer in self.by_name.values():
                if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
                    before, after = _exact_loading(moves_state)
                    hooks.enter_context(optimizer.register_load_state_dict_pre_hook(before))
                    hooks.enter_context(optimizer.register_load_state_dict_post_hook(after, True))
            yield

    def _add_loose_parameters(self) -> None:
        for name, optimizer in self.by_name.items():
            for number, group in enumerate(optimizer.param_groups):
                for index, parameter in enumerate(group["params"]):
                    self._parameters.add_loose(
                        f"parameter {index} in group {number} of {name}", parameter
                    )

    def _first_parameter(self, optimizer: Optimizer) -> str:
        names = map(self._parameters.names.get, map(id, parameters_of(optimizer)))
        return min(filter(None, names))

    def _name(self, found: Iterable[Any], owner: Callable[[Any], str]) -> dict[str, Any]:
        """Names them alike in every process, in whatever order they were found."""
        named: dict[str, Any] = {}
        for each in sorted(found, key=_plain_settings):
            name = f"{type(each).__name__} of {owner(each)}"
            while name in named:
                name += "'"
            named[name] = each
            self._known.add(id(each))
        return dict(sorted(named.items()))

    def _unregistered_schedulers(self) -> list[Any]:
        optimizers = set(map(id, self.by_name.values()))

        def is_ours(scheduler: Any) -> bool:
            return id(getattr(scheduler, "optimizer", None)) in optimizers

        found = alive(LRScheduler, is_ours, lambda each: not self.knows(each))
        parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
        self._known |= parts
        return [each for each in found if not self.knows(each)]

    def _count_holders(self) -> int:
        return sum(map(sys.getrefcount, self.by_name.values()))


def _plain_settings(value: Any) -> str:
    settings = {**vars(value), **vars(value).get("defaults", {})}
    return repr(sorted((k, v) for k, v in settings.items() if isinstance(v, int | float | str)))


def _as_given(optimizer: Optimizer, names: list[str], members: list[Any]) -> list[Any]:
    """Torch wants names in all groups or in none."""
    has_names = "param_names" in optimizer.param_groups[0]
    return list(zip(names, members, strict=True)) if has_names else members


def _exact_loading(moves_state: bool) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Hooks that take the state past torch's `load_state_dict`, though not past a subclass's."""
    kept: dict[str, Any] = {}

    def before(optimizer: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        keys = [key for group in given["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, parameters_of(optimizer), strict=False))
        state = {} if moves_state else {k: v for k, v in given["state"].items() if k in owners}
        kept.update(groups=optimizer.param_groups, state={owners[k]: v for k, v in state.items()})
        return {**given, "state": {k: v for k, v in given["state"].items() if k not in state}}

    def after(optimizer: Optimizer) -> None:
        optimizer.state.update(kept["state"])
        for old, new in zip(kept["groups"], optimizer.param_groups, strict=True):
            old.clear()
            old.update(new)
        optimizer.param_groups = kept["groups"]

    return before, after


def methods_of(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Returns its `state_dict` and `load_state_dict`."""
    if type(value).__name__ == "ZeroRedundancyOptimizer":
        # Its own gather all ranks' state. This rank's is in an optimizer inside, which is found.
        save, load = Optimizer.state_dict, Optimizer.load_state_dict
        return functools.partial(save, value), functools.partial(load, value)
    return value.state_dict, value.load_state_dict
