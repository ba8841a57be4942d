"""A round in which the replicas compare all their state, before any of it is saved."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable
from typing import Any

from roost._core import Reason
from roost._run.events import Halted
from roost.ft._errors import DivergedError, diverged
from roost.ft._rounds import Kind, Rounds
from roost.ft._seeds import derive_seed
from roost.ft._session import Session
from roost.ft._state import Fingerprints


def compare(session: Session, rounds: Rounds, unsteady: Callable[[], set[str]]) -> None:
    """Returns only if this replica's is the majority's. It may seed the global generators."""

    def exchange(note: object, vote: int = 0) -> list[Any]:
        pickled = pickle.dumps(note)
        session.participant.begin(
            Kind.COMPARISON, 0, dealt=False, quantized=False, idle=False, digest=vote, note=pickled
        )
        commit = session.await_commit(Kind.COMPARISON)
        rounds.on_compared(commit.leader)
        return [said for seat in commit.notes if (said := pickle.loads(seat.note)) is not None]

    rounds.before_once()
    # One that is alone spares itself the hashing. A joiner has just been compared with it.
    is_alone = session.confer(len(session.participant.seats()[1]) == 1)[0]
    ours = None if is_alone else rounds.fingerprints()
    totals = exchange(ours and derive_seed(repr(sorted(ours.items()))))
    if not any(session.confer(len(set(totals)) > 1)):
        return

    ignored = unsteady()
    ours = {k: v for k, v in (ours or rounds.fingerprints()).items() if k not in ignored}
    everyones: list[Fingerprints] = exchange(ours)
    holders = collections.Counter(item for each in everyones for item in each.items())
    labels = sorted({label for (label, _), count in holders.items() if count < len(everyones)})
    # Faulty hardware changes tensors. Anything else comes from the program, and would come again.
    plain = [k for k in labels if len({k in each and each[k].values for each in everyones}) > 1]
    for theirs in session.confer(plain):
        if theirs:
            raise RuntimeError(
                f"{theirs[0]} differs between the replicas. Change it on all of them alike, from "
                "what all have, such as step.metrics; keep what is one replica's own, such as a "
                "time, out of the state"
            )
    labels = [label for theirs in session.confer(labels) for label in theirs]
    if not labels:
        return
    detail = f"the difference is in {labels[0]}" + f" and {len(labels) - 1} more" * (
        len(labels) > 1
    )
    most = max(map(everyones.count, everyones))
    if any(session.confer(2 * most <= len(everyones))):
        session.report(Halted(str(verdict := diverged(Reason.NO_MAJORITY, detail))))
        raise verdict
    try:
        exchange(None, vote=derive_seed(repr(sorted(ours.items()))))
    except DivergedError as error:
        raise diverged(error._reason, f"{error._detail}, and {detail}") from None
    if any(session.confer(everyones.count(ours) < most)):  # The majority has died meanwhile.
        raise diverged(Reason.DIVERGED, detail)
