"""Submits the main job and the extra ones, all with the same batch script."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from roost.job.slurm._commands import submit
from roost.job.slurm._folder import JobFolder, Record
from roost.job.slurm._options import SbatchOptions
from roost.job.slurm._supervisor import PROGRAM

# All that varies is in its arguments, so that neither a shell nor sbatch reads the user's text.
_BATCH_SCRIPT = f"""#!/bin/sh
python=$1
shift
if [ ! -d "$1" ]; then
  printf '%s cannot see %s; work in a folder that all nodes share\\n' "$SLURMD_NODENAME" "$1" >&2
  exit 1
fi
exec "$python" -c '{PROGRAM}' "$@"
"""


@dataclass(frozen=True)
class Sbatch:
    folder: JobFolder
    nodes: int
    options: SbatchOptions
    python: str
    directory: Path
    logs: Path

    def describe(self) -> str:
        return f"{shlex.join(self._main_command())}\n\n# batch.sh:\n{_BATCH_SCRIPT}"

    def submit_main(self) -> tuple[int, str]:
        """Returns the job, and its cluster if one was asked for."""
        (self.folder.path / "batch.sh").write_text(_BATCH_SCRIPT)
        return submit(self._main_command(), self.directory)

    def submit_extra(self, host: Record, cluster: str, excluded: Collection[str]) -> int:
        """Returns a new job of one node for that host."""
        options = [*self.options.for_one_of(self.nodes, excluded), "--no-requeue"]
        options += [f"--clusters={cluster}"] if cluster else []
        command = self._command(options, host.restarts, host.slot, host.generation)
        return submit(command, self.directory)[0]

    def log_file(self, job: int) -> Path:
        return _log_file(self.logs, job)

    def _main_command(self) -> list[str]:
        return self._command([f"--nodes={self.nodes}", *self.options.words])

    def _command(self, options: Sequence[str], *arguments: int) -> list[str]:
        special = "\\" if "\\" in str(self.logs) else "%"
        output = _log_file(Path(str(self.logs).replace(special, 2 * special)), "%j")
        return [
            *("sbatch", "--parsable", "--no-kill", "--requeue", "--open-mode=append"),
            *(f"--output={output}", *options),
            *map(str, (self.folder.path / "batch.sh", self.python, self.folder.path, *arguments)),
        ]


def _log_file(folder: Path, job: int | str) -> Path:
    # A backslash anywhere in --output turns off its patterns, also the one for the job's number.
    return folder / ("slurm.out" if "\\" in str(folder) else f"slurm-{job}.out")
