"""From a kill to the job's next commit, and to the victim's, with two replicas of `roost train`.

The models are those of `llama_steps.py`. It prints a Markdown table, a row at a time.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from jobs import read_events, running
from recovery import roost_recovery

from roost._common.gpus import take_inventory

KILLS = 2


def main() -> None:
    model = "llama3-1b" if take_inventory().gpus else "llama3-tiny"
    flags = ("--model", model, "--replicas", 2, "--shares", 2, "--share-size", 1, "--seq-len", 512)
    quiet = ("--steps", 10**6, "--eval-every", 0, "--checkpoint-every", 0, "--silence-timeout", 60)
    print(f"| a kill under {model} | to the next commit | to the victim's | others paused for |")
    print("|---|---|---|---|", flush=True)
    with (
        tempfile.TemporaryDirectory() as name,
        running("-m", "roost", "train", "--out", name, *flags, *quiet) as job,
    ):
        for kill in range(KILLS):
            known = len(read_events(Path(name), "paused"))
            next_commit, victims = roost_recovery(Path(name), kill % 2, job)
            paused = sum(each["seconds"] for each in read_events(Path(name), "paused")[known:])
            cells = " | ".join(f"{each:.2f} s" for each in (next_commit, victims, paused))
            print(f"| of replica {kill % 2} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
