"""What a run folder accepts, and how it keeps a second job out."""

import json

import pytest

from roost._launch.options import InputError
from roost._launch.run_folder import RunFolder


def folder_with(tmp_path, *names, **started):
    folder = RunFolder(str(tmp_path / "run"))
    folder.make_parts()
    events = [{"event": "run_started", "format": 1, "run_id": "a", **started}]
    events += [{"event": name, "step": 1} for name in names]
    folder.events.write_text("".join(json.dumps(event) + "\n" for event in events))
    return folder


def test_a_run_without_a_checkpoint_begins_again(tmp_path):
    assert not folder_with(tmp_path).earlier_run({}).has_trained
    assert folder_with(tmp_path, "step").earlier_run({}).has_trained


def test_a_run_whose_checkpoints_are_gone_is_refused_unless_they_were_elsewhere(tmp_path):
    with pytest.raises(InputError, match="are gone"):
        folder_with(tmp_path, "step", "checkpoint").earlier_run({})
    folder = folder_with(tmp_path, "step", "checkpoint", script="own.py")
    assert folder.earlier_run({}).has_trained
    (folder.checkpoints / ".job-0").touch()
    with pytest.raises(InputError, match="are gone"):
        folder.earlier_run({})
