"""Why a replica cannot go on."""

from __future__ import annotations

from roost._core import Dismissal, Reason, RoostError, describe
from roost._launch.membership import Dismissed, JobOver


class EvictedError(Dismissed):
    """The job has gone on without this replica. A new process can join and heal."""


class MismatchError(Dismissed):
    """This replica differs from the job in something that decides the bits."""


class StateLostError(Dismissed):
    """The job cannot go on: no replica with the newest state is left, or too few are."""


class DivergedError(RoostError):
    """The shares of a step were computed with different weights."""


def error_for(dismissal: Dismissal) -> RoostError | JobOver:
    reason = dismissal.reason
    if reason is Reason.JOB_OVER:
        return JobOver()
    if reason is Reason.MISMATCH:
        return MismatchError(reason, f"this replica cannot join: {dismissal.detail}")
    if reason in (Reason.STATE_LOST, Reason.TOO_FEW_REPLICAS):
        return StateLostError(reason, describe(reason))
    return EvictedError(reason, f"this replica is out of the job: {describe(reason)}")
