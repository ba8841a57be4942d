"""Follows TorchFT programs through the files `hashes` and `stop` in their folder."""

import sys

from support import Command, wait_for


def under_compat(folder, *arguments, env=None):
    return Command(folder, "-m", "roost", "compat", "--", sys.executable, *arguments, env=env)


class Hashes:
    """Lines of `GROUP RANK STEP ... HASH`."""

    def __init__(self, folder):
        self._folder = folder

    def rows(self):
        file = self._folder / "hashes"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [(*map(int, words[:-1]), words[-1]) for words in map(str.split, lines)]

    def steps(self, group):
        return {row[2] for row in self.rows() if row[0] == group}

    def newest(self):
        return max((row[2] for row in self.rows()), default=0)

    def wait_until_trained(self, groups, commands, steps=3):
        """Until those groups have committed that many more steps together."""
        before = self.newest()

        def check():
            for command in commands:
                assert command.process.poll() is None, command.stdout + command.stderr
            shared = set.intersection(*map(self.steps, groups))
            return sum(step > before for step in shared) >= steps

        wait_for(check, f"the groups {groups} trained")

    def stop_in(self, steps):
        last = self.newest() + steps
        (self._folder / "draft").write_text(str(last))
        (self._folder / "draft").rename(self._folder / "stop")
        return last

    def assert_one_history(self):
        history = {}
        for _, rank, step, *_, digest in self.rows():
            assert history.setdefault((rank, step), digest) == digest, f"groups differ at {step}"
        assert len(set(history.values())) == len(history), "the weights stood still"
