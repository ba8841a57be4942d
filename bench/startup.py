"""`roost train --steps 1` against a process that only imports what its trainers need."""

from __future__ import annotations

import tempfile

from figures import in_turns, verdict
from jobs import running

MODULES = (
    "roost.train._training.loop",
    "roost.ft._checkpoints.checkpointer",
    "transformers.models.llama.modeling_llama",
)


def run(*arguments: object) -> None:
    with running(*arguments) as process:
        assert process.wait() == 0


def train() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run("-m", "roost", "train", "--steps", 1, "--out", folder)


if __name__ == "__main__":
    # To take the modules apart again would add a second.
    imports = f"import os, {', '.join(MODULES)}; os._exit(0)"
    times = in_turns({"train": train, "imports": lambda: run("-c", imports)}, 7)
    ratio = times["train"] / times["imports"]
    name = f"one step {times['train'].shown('s')}, the imports {times['imports'].shown('s')}"
    verdict(name, f"{ratio:.2f}", "1.3", ratio <= 1.3)
