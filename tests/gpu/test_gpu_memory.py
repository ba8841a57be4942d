"""A GPU's memory: buffers, distributed tensors, streams and restores."""

from pathlib import Path

import pytest

from gpus import DEVICE, with_one_gpu
from roost import _core
from support import Command

SCRIPTS = Path(__file__).parent / "scripts"
needs_gpus = pytest.mark.skipif(DEVICE == "cpu", reason="the CPU has no streams, and one memory")


def printed_by(script, folder, **variables):
    with Command(folder, SCRIPTS / script, env=with_one_gpu(**variables)) as command:
        return command.finish().stdout.splitlines()


@pytest.mark.parametrize("shared_memory", ["1", "0"], ids=["same host", "between hosts"])
def test_buffers(tmp_path, shared_memory):
    values, paths = printed_by(
        "buffers.py", tmp_path, ROOST_SHARED_MEMORY=shared_memory, ROOST_NIC="off"
    )
    assert values == "[1, 2, 3, 4] [1, 2, 3, 4] [1, 2, 7, 8]"
    if shared_memory == "0" or not _core.can_copy_between_processes():
        assert paths == "TCP TCP TCP"
    elif DEVICE != "cpu":  # By IPC between GPUs. To the host's memory, the owner stages it.
        assert paths == "SAME_HOST TCP SAME_HOST"


@pytest.mark.slow
def test_distributed_tensors(tmp_path):
    assert printed_by("tensors.py", tmp_path) == ["cpu" if DEVICE == "cpu" else "cuda"]


@needs_gpus
def test_a_gradient_from_another_stream_is_kept_until_it_has_been_copied(tmp_path):
    assert printed_by("streams.py", tmp_path) == ["[1.0]"]


@needs_gpus
def test_a_restore_needs_no_room_for_a_second_state(tmp_path):
    (growth,) = printed_by("restore.py", tmp_path)
    assert int(growth) < 1 << 20  # Each of its eight tensors has 4 MiB.
