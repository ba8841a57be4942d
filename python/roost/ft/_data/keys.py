"""What Roost tells a script's `data` or `streams` function about the batch that it wants."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ShareKey:
    """All that a share's batch may depend on.

    Attributes:
        number: Counts the shares of the whole run, from 0.
        data_rank: This proc's place among those of its replica that see different data.
        seed: Derived from the run's seed, `number` and `data_rank`.
        data_ranks: How many procs of a replica see different data.
    """

    number: int
    data_rank: int
    seed: int
    data_ranks: int = 1


@dataclass(frozen=True)
class StreamKey:
    """Names one of the `slots * data_ranks` streams of a job.

    Attributes:
        slot: The position within each step of the shares that this stream feeds.
        slots: The number of shares in a step.
        data_rank: This proc's place among those of its replica that see different data.
        data_ranks: How many procs of a replica see different data.
        seed: Derived from the run's seed, `slot` and `data_rank`.
    """

    slot: int
    slots: int
    data_rank: int
    data_ranks: int
    seed: int
