"""Rounds in which the replicas compare their state, before any of it is saved."""

from __future__ import annotations

import collections
from typing import Any

from roost._core import Reason
from roost._run.events import Halted
from roost.ft._errors import DivergedError, diverged
from roost.ft._seeds import derive_seed
from roost.ft._session import Session
from roost.ft._state.changes import volatile_labels
from roost.ft._state.fingerprints import Fingerprints
from roost.ft._state.registered import RegisteredState
from roost.ft._sync.method import RoundKind, SyncMethod


def witness_agrees(session: Session, sync: SyncMethod, turn: int) -> bool:
    """Whether the leader's state is that of one other replica, which `turn` picks.

    That is enough for the leader to save it, and spares a host's memory the reads of all others.
    A replica that is alone has no witness.
    """
    voters = [voter.replica for voter in session.participant.voters()[1]]
    pair = [voters[0], voters[1 + turn % (len(voters) - 1)]] if len(voters) > 1 else []
    takes_part = session.all_gather(session.membership.replica in pair)[0]
    own = _digest(sync.fingerprints()) if takes_part else None
    leaders, *others = session.rounds.exchange(RoundKind.COMPARISON, own).notes
    sync.on_compared(session.rounds.leads)
    return all(session.all_gather({each for each in others if each is not None} == {leaders}))


def compare(session: Session, sync: SyncMethod, state: RegisteredState) -> None:
    """Returns only if this replica's state is the majority's. It may seed the global generators.

    The first round carries one digest from each replica. If those differ, a second carries all
    fingerprints, to name the difference, and a third has the lighthouse evict the minority.
    """

    def exchange(note: object, digest: int = 0) -> list[Any]:
        commit = session.rounds.exchange(RoundKind.COMPARISON, note, digest)
        sync.on_compared(session.rounds.leads)
        return [note for note in commit.notes if note is not None]

    sync.finish_round()
    # A replica that is alone skips the hashing. One that joins has just been compared with it.
    is_alone = session.all_gather(session.count_voters() == 1)[0]
    ours = None if is_alone else sync.fingerprints()
    digests = exchange(ours and _digest(ours))
    if not any(session.all_gather(len(set(digests)) > 1)):
        return

    ignored = volatile_labels(state)
    ours = {k: v for k, v in (ours or sync.fingerprints()).items() if k not in ignored}
    everyones: list[Fingerprints] = exchange(ours)
    if not (labels := _differing_tensors(session, everyones)):
        return
    detail = f"the difference is in {labels[0]}"
    if len(labels) > 1:
        detail += f" and {len(labels) - 1} more"
    majority = max(map(everyones.count, everyones))
    if any(session.all_gather(2 * majority <= len(everyones))):
        session.report(Halted(str(error := diverged(Reason.NO_MAJORITY, detail))))
        raise error
    try:
        exchange(None, _digest(ours))
    except DivergedError as eviction:
        raise diverged(eviction._reason, f"{eviction._detail}, and {detail}") from None
    if any(session.all_gather(everyones.count(ours) < majority)):  # The majority has died since.
        raise diverged(Reason.DIVERGED, detail)


def _digest(fingerprints: Fingerprints) -> int:
    return derive_seed(repr(sorted(fingerprints.items())))


def _differing_tensors(session: Session, everyones: list[Fingerprints]) -> list[str]:
    """Faulty hardware changes tensors. Any other difference is the script's, and is raised here."""
    holders = collections.Counter(item for each in everyones for item in each.items())
    labels = sorted({label for (label, _), count in holders.items() if count < len(everyones)})
    others = [k for k in labels if len({k in each and each[k].values for each in everyones}) > 1]
    for of_rank in session.all_gather(others):
        if of_rank:
            raise RuntimeError(
                f"{of_rank[0]} differs between the replicas. Change it on all of them alike, from "
                "what all have, such as step.metrics; keep what is one replica's own, such as a "
                "time, out of the state"
            )
    return [label for of_rank in session.all_gather(labels) for label in of_rank]
