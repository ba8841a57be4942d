"""Reads pickles of jobs in their first format, which has other module and attribute names.

A job that was only described is loaded. One that was launched has hosts that run the old code, so
it is refused, with the command that ends it.
"""

from __future__ import annotations

import io
import pickle
import shlex
from typing import Any

from roost.job._errors import JobError

_MOVED = {
    "SbatchOptions": "roost.job.slurm._options",
    "Place": "roost.job.kubernetes._api",
    "OwnPods": "roost.job.kubernetes._manifests",
    "FoundPods": "roost.job.kubernetes._pods",
}
_OLD_MODULES = ("roost.job._slurm_", "roost.job._kubernetes_")
_RENAMED = {"_stand_in": "_cached", "_has_served": "_has_connected"}


class _Obsolete:
    """Holds the attributes of a class that is gone, for the message that refuses their job."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "roost.job._trait":  # A user's own class of jobs refers to it.
            module = "roost.job"
        elif module.startswith(_OLD_MODULES) and name in _MOVED:
            module = _MOVED[name]
        elif module.startswith(_OLD_MODULES) or (module, name) == ("roost.job._hosts", "Terms"):
            return _Obsolete
        return super().find_class(module, name)


def unpickle(data: bytes) -> object:
    """Loads a job of any format. Raises JobError for one that is refused."""
    job = _Unpickler(io.BytesIO(data)).load()
    attributes = getattr(job, "__dict__", {})
    for old in _RENAMED.keys() & attributes.keys():
        attributes[_RENAMED[old]] = attributes.pop(old)
    return job


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Converts the attributes of a `HostsJob`."""
    if state.get("_active"):
        raise JobError(
            "an earlier version of Roost launched this job, and this one cannot control it. "
            f"If it still runs, end it with {_how_to_end(state)}. Then remove the saved job"
        )
    return {**state, "_format": 2, "_allocation": None}


def _how_to_end(state: dict[str, Any]) -> str:
    if "cluster_name" in state:
        return f"`sky down {state['cluster_name']}`"
    if "_place" in state:
        place, selector = state["_place"], f"roost/job={state['_name']}"
        context = f" --context {shlex.quote(place.context)}" if place.context else ""
        return f"`kubectl{context} delete jobs,secrets -n {place.namespace} -l {selector}`"
    if "_workers" in state:
        pids = " ".join(str(worker.pid) for worker in state["_workers"])
        return f"`kill {pids}`, after checking that these are still `roost host`"
    if (slurm := state.get("_allocation")) is None:
        return "the version that launched it"
    # The hosts end when their folder goes, also in an allocation that is the user's own.
    remove = f"`rm -r {shlex.quote(str(slurm.folder.path))}`"
    if slurm._plan.is_borrowed:
        return remove
    cluster = f"--clusters={slurm.cluster} " if slurm.cluster else ""
    return f"`scancel {cluster}{slurm.job}` and {remove}"
