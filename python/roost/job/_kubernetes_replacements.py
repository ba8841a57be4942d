"""Replaces a host by moving its rank to a stand-in: a new Job of one pod.

The rank's own Job would not do. It backs off for up to minutes, never starts an index again that
has succeeded, and cannot be told to avoid a node.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from roost.job._hosts import JobError
from roost.job._kubernetes_api import Object
from roost.job._kubernetes_manifests import make_stand_in
from roost.job._kubernetes_objects import Objects
from roost.job._kubernetes_pods import Slot
from roost.job._kubernetes_roll import Seat

Meshes = Mapping[str, list[Slot]]


class Replacements:
    def __init__(self, objects: Objects, manifest_of: Callable[[str], Object]) -> None:
        self._objects, self._manifest_of = objects, manifest_of
        self._avoided: set[str] = set()
        self._owed: list[Seat] = []  # Those that could not be submitted yet.

    def replace(self, seat: Seat, *, avoid: bool) -> None:
        if avoid and seat.pod.node is not None:
            self._avoided.add(seat.pod.node)
        try:
            self._replace(seat, self._objects.slots()[seat.mesh][seat.rank])
        except (ConnectionError, JobError):
            self._owed.append(seat)

    def catch_up(self) -> str:
        """Returns why Kubernetes refuses a replacement, if it does."""
        for seat in list(self._owed):
            slot = self._objects.slots()[seat.mesh][seat.rank]
            # Maybe it was this process that was cut off, and the pod has done no wrong.
            is_well = any(pod.uid == seat.pod.uid and pod.is_up for pod in slot.pods)
            if not is_well or seat.pod.node in self._avoided:
                try:
                    self._replace(seat, slot)
                except JobError as error:
                    return str(error)
                self._owed.remove(seat)
        return ""

    def fill(self, meshes: Meshes, is_wanted: Callable[[Slot], bool]) -> None:
        for mesh, slots in meshes.items():
            for rank, slot in enumerate(slots):
                if is_wanted(slot):
                    self._stand_in(mesh, rank, slot)

    def retire_superseded(self, meshes: Meshes) -> None:
        """A Job may have started a successor of its own, just as a stand-in was made."""
        for slot in (slot for slots in meshes.values() for slot in slots):
            for pod in slot.pods:
                if pod.is_live and pod.generation < slot.generation:
                    self._objects.retire(pod)

    def _replace(self, seat: Seat, slot: Slot) -> None:
        # A pod that has no node yet may still get the one that is to be avoided.
        unfit = {None, *self._avoided} if seat.pod.node in self._avoided else set()
        others = [pod for pod in slot.pods if pod.is_live and pod.uid != seat.pod.uid]
        is_coming = not others and slot.generation > seat.pod.generation and not unfit
        has_successor = is_coming or any(pod.node not in unfit for pod in others)
        if has_successor and slot.job is not None and not slot.is_spent:
            self._objects.give_secret_to(slot.job)  # An earlier try may have got half way.
        else:
            self._stand_in(seat.mesh, seat.rank, slot)

    def _stand_in(self, mesh: str, rank: int, slot: Slot) -> None:
        self._objects.token()  # Raises if it is gone, for which a pod would wait for ever.
        manifest = self._manifest_of(mesh)
        generation = 1 + max([slot.generation, *(pod.generation for pod in slot.pods)])
        make_stand_in(manifest, rank, generation, self._avoided)
        self._objects.submit(manifest)
        for pod in slot.pods:
            self._objects.retire(pod)
