"""The options that a user gives for sbatch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_SHORT_NAMES = {
    "-a": "--array",
    "-b": "--begin",
    "-d": "--dependency",
    "-F": "--nodefile",
    "-G": "--gpus",
    "-H": "--hold",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-s": "--oversubscribe",
    "-W": "--wait",
    "-w": "--nodelist",
    "-x": "--exclude",
}
_REFUSED = {
    "--array": "makes several jobs",
    "--wait": "blocks until the job has ended",
    "--wrap": "replaces the script that starts the hosts",
}
_CONFLICTS = {
    "--exclusive": ("--oversubscribe",),
    "--ntasks-per-node": ("--ntasks", "--ntasks-per-gpu"),
    "--cpus-per-task": ("--cpus-per-gpu",),
    "--mem": ("--mem-per-cpu", "--mem-per-gpu"),
}
# They give the size and place of the main job, or say when it may start.
_MAIN_JOB_ONLY = (
    *("--nodes", "--ntasks", "--nodelist", "--nodefile", "--exclude", "--gpus", "--clusters"),
    *("--begin", "--dependency", "--hold"),
)
_NOTICES = ("URG", "23", "TERM", "15", "USR1", "10")


class SbatchOptions:
    def __init__(self, words: Sequence[str]) -> None:
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"slurm_args takes a list of strings, like ['--time=5'], not {words!r}")
        self.words = tuple(_as_argument(word) for word in words)
        if any("\0" in word for word in self.words):
            raise ValueError("an option for sbatch has a NUL character")
        if self.words and not self.words[0].startswith("-"):
            raise ValueError(f"{self.words[0]!r} is not an option for sbatch, like --time=4:00:00")
        for name, problem in _REFUSED.items():
            if self.value(name) is not None:
                raise ValueError(f"sbatch's {name} {problem}; leave it out")
        self.margin_seconds = _margin(self.value("--signal"))

    def value(self, name: str) -> str | None:
        """The last one counts, as for sbatch."""
        return {key: value for key, value, _ in self._parsed()}.get(name)

    def conflicts_with(self, name: str) -> bool:
        """Whether sbatch would refuse that option beside these."""
        return any(self.value(other) is not None for other in _CONFLICTS.get(name, ()))

    def for_one_of(self, nodes: int, excluded: Iterable[str]) -> list[str]:
        """Returns the same request for one node, with `excluded` in place of its --exclude."""
        words = [
            word
            for key, _, given in self._parsed()
            if not any(name.startswith(key) for name in _MAIN_JOB_ONLY)  # Names may be cut short.
            for word in given
        ]
        if gpus := re.fullmatch(r"(.*:)?(\d+)", self.value("--gpus") or ""):
            words.append(f"--gpus={gpus[1] or ''}{max(1, int(gpus[2]) // nodes)}")
        names = ",".join(sorted(excluded))
        return [*words, "--nodes=1", *([f"--exclude={names}"] if names else [])]

    def _parsed(self) -> list[tuple[str, str, list[str]]]:
        """Returns the name, the value and the words of each option."""
        groups: list[list[str]] = []
        for word in self.words:
            if word.startswith("-"):
                groups.append([])
            groups[-1].append(word)
        parsed = []
        for first, *rest in groups:
            name, _, value = first.partition("=")
            if not first.startswith("--"):
                name, value = _SHORT_NAMES.get(first[:2], first[:2]), first[2:]
            parsed.append((name, value or "".join(rest), [first, *rest]))
        return parsed


def _as_argument(word: str) -> str:
    """Allows "--time 5" and "-t 5", as in a line that starts with #SBATCH."""
    word = re.sub(r"^(--[\w-]+)\s+", r"\1=", word)
    return re.sub(r"^(-\w)\s+", r"\1", word)


def _margin(signal: str | None) -> int | None:
    if signal is None:
        return None
    match = re.fullmatch(r"(?:[BR]{1,2}:)?(?:SIG)?(\w+)(?:@(\d{1,5}))?", signal.upper())
    if not match or match[1] not in _NOTICES:
        raise ValueError(
            f"--signal={signal} is no notice to a host; use URG, TERM or USR1, as in "
            "--signal=URG@600"
        )
    return int(match[2] or 60)
