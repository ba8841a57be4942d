"""Why a replica cannot go on."""

from __future__ import annotations

from roost._core import Dismissal, Reason, RoostError, describe
from roost._run.membership import Dismissed, JobOver, cause_of


class EvictedError(Dismissed):
    """The job has gone on without this replica. A new process can join and heal."""


class MismatchError(Dismissed):
    """This replica differs from the job or its checkpoint in something that decides the bits."""


class StateLostError(Dismissed):
    """The job cannot go on: its state is lost without a checkpoint, or it has too few replicas."""


class DivergedError(Dismissed):
    """This replica's weights are not the majority's, or there is no majority."""


def error_for(dismissal: Dismissal) -> RoostError | JobOver:
    reason, detail = dismissal.reason, dismissal.detail
    cause = cause_of(reason, detail)
    if reason is Reason.JOB_OVER:
        return JobOver()
    if reason is Reason.MISMATCH:
        return MismatchError(reason, f"this replica cannot join: {detail}")
    if reason in (Reason.STATE_LOST, Reason.TOO_FEW_REPLICAS):
        return StateLostError(reason, cause)
    if reason in (Reason.DIVERGED, Reason.NO_MAJORITY):
        return diverged(reason, detail)
    return EvictedError(reason, f"this replica is out of the job: {cause}", detail)


def diverged(reason: Reason, detail: str) -> DivergedError:
    return DivergedError(reason, cause_of(reason, detail), detail)


def state_lost(detail: str) -> StateLostError:
    return StateLostError(Reason.STATE_LOST, f"{describe(Reason.STATE_LOST)}: {detail}", detail)
