"""The example of reinforcement learning, as a user runs it."""

import re

import pytest

from support import REPOSITORY, Command


@pytest.mark.slow
def test_grpo_learns_while_a_learner_and_a_generator_are_killed(tmp_path):
    with Command(tmp_path, REPOSITORY / "examples/grpo.py", "--kill") as command:
        output, remarks = command.finish().stdout, command.stderr
    reports = re.findall(r"step (\d+): held-out reward (\S+)", output)
    (first, untrained), (last, trained) = reports[0], reports[-1]
    assert (first, last) == ("0", "200")
    assert float(untrained) < 0.15, output  # Chance is 1 in 11.
    assert float(trained) > 0.6, output
    killed = re.findall(r"restarting rank (\d) .* killed by SIGKILL", remarks)
    assert sorted(killed) == ["0", "2"], remarks  # The first learner and the first generator.
    assert "replica 0 has healed" in remarks
