"""Monarch's `exec_command`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from roost.actor import Actor, Future, HostMesh, endpoint
from roost.actor._messaging.future import in_background


class _Runner(Actor):
    @endpoint
    def run(
        self, words: list[str], env: Mapping[str, str], folder: str | None, out: str | None
    ) -> int:
        if words[0] == "-m" or words[0].endswith(".py"):
            words = [sys.executable, *words]
        with contextlib.ExitStack() as stack:
            stdout = stderr = None
            if out is not None:
                Path(out).mkdir(parents=True, exist_ok=True)
                # The procs of a host share them.
                stdout = stack.enter_context(Path(out, "stdout.txt").open("ab"))
                stderr = stack.enter_context(Path(out, "stderr.txt").open("ab"))
            status = subprocess.call(
                words, env={**os.environ, **env}, cwd=folder, stdout=stdout, stderr=stderr
            )
        return status if status >= 0 else 128 - status


def exec_command(
    host_mesh: HostMesh,
    cmd: Sequence[str],
    env: Mapping[str, str] | None = None,
    workdir: str | None = None,
    output_dir: str | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> Future[int]:
    """Runs a command on each host, or on those at `rank` or `point`. Gives the highest status."""
    if isinstance(cmd, str) or not cmd:
        raise ValueError(f"the command is a list of words, not {cmd!r}")
    if rank is not None and point is not None:
        raise ValueError("give either rank or point")
    if rank is not None:
        host_mesh, point = host_mesh.flatten("rank"), {"rank": rank}
    procs = host_mesh.slice(**point or {}).spawn_procs(per_host, name="command")
    statuses = procs.spawn("command", _Runner).run.call(list(cmd), env or {}, workdir, output_dir)

    def finish() -> int:
        try:
            return max(statuses.get().values())
        finally:
            procs.stop().get()

    return in_background(finish)
