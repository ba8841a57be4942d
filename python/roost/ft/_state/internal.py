"""Roost's own part of a replica's state."""

from __future__ import annotations

from typing import Any, TypedDict


class InternalState(TypedDict, total=False):
    """It is healed and checkpointed with the user's state, so it is the same on all replicas.

    Checkpoints hold it. So the keys never change, the values are built-in types and tensors, and a
    key that was added after a release may be missing. A restore fills it in place, also the inner
    dicts, which other objects hold.
    """

    run_id: str
    completed: int
    """The last step that was committed."""
    last_step: int | None
    """The step after which the replicas have agreed to stop."""
    resumed_at: int
    """The step that the job began with, or last resumed from."""
    last_call: tuple[int, int]
    """The step of the newest call of `once`, and the call's number within that step."""
    compared_for_once: int
    """The step at which the replicas last compared their state before such a call."""
    trained: tuple[str, ...]
    """The parameters that have ever been trained."""

    # All replicas must take the same rounds, so these two come from the one that started the job.
    checkpoint_every: int
    hash_every: int

    initial: bytes
    """A pickled summary of the script and its settings when the run began."""
    is_edited: bool
    """Whether the script differs from the one that wrote the checkpoint."""

    course: dict[str, Any]
    """Belongs to LoopHistory."""
    between_loops: dict[str, Any]
    """Belongs to ChangesBetweenLoops."""
    worker: dict[str, Any]
    """Belongs to Worker."""
    queue: dict[str, Any]
    """Belongs to ShareQueue."""
    cursors: dict[int, Any]
    """Belongs to StreamSource."""

    # The rest is for DiLoCo and LocalSGD.
    ledger: dict[str, Any]
    fragments: list[dict[str, Any]]
    period_ends: int | None
    """The last step for which shares are dealt, or None while none are."""
    dealt_in: int
    """The round in which they were dealt."""
    syncs: int
    synced_at: list[int]
    """For each fragment, the step of its last sync."""
    logged: int
    """The last step that has been reported."""
    requeued: list[int]
    """Shares that were reported, and are trained again since their replica was lost."""
    writer: tuple[int, dict[int, tuple[Any, ...]]] | None
    """The id and the unsynced statistics of the replica that this state is from."""
