"""The folder of a host's mirror goes away, however its process ends."""

import itertools
import shutil
import subprocess
import sys
import tempfile

import pytest

from roost._launch.staging.scratch import Scratch, mirror_in
from roost._run.snapshot import Snapshot

DIES_WHILE_REMOVING = """
import itertools, os, sys
from roost._launch.staging.scratch import Scratch

scratch = Scratch()
for part in ("run", "input-0", "input-1", "input-2"):
    (scratch.path / part).mkdir()
(scratch.path / "run/weights").touch()
removals = itertools.count()

def die_in_time(event, arguments):
    if event in ("os.remove", "os.rmdir") and next(removals) == int(sys.argv[1]):
        os._exit(9)

sys.addaudithook(die_in_time)
scratch.remove()
"""


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_the_next_job_finishes_a_removal_that_was_cut_short(tmp_path):
    for removals in itertools.count():
        ended = subprocess.run([sys.executable, "-c", DIES_WHILE_REMOVING, str(removals)])
        if ended.returncode != 9:
            break
        Scratch().remove()
        assert not list(tmp_path.glob("*/*"))
    assert (ended.returncode, removals) == (0, 7)


def test_what_a_program_saved_outlasts_its_mirror(tmp_path):
    (script := tmp_path / "train.py").touch()
    mirror = mirror_in((scratch := Scratch()).path)
    Snapshot.take(script).copy_to(copy := mirror.from_hosts / "host")
    mirror.model.mkdir()
    for folder in (mirror.model, copy / tmp_path.relative_to("/")):
        (folder / "weights").touch()
    shutil.copy2(copied := copy / script.relative_to("/"), copied.with_name("backup.py"))
    scratch.remove()
    [kept] = tmp_path.glob("roost-*")
    names = sorted(path.name for path in kept.rglob("*") if path.is_file())
    assert names == ["backup.py", "weights", "weights"]


def test_a_sweep_spares_the_mirror_of_another_host(tmp_path):
    (theirs := tmp_path / "roost-mirror-theirs").mkdir()
    (theirs / "claim").write_text("another-host")
    Scratch().remove()
    assert theirs.exists()


def test_a_sweep_spares_what_is_in_use_and_what_is_not_a_mirror(tmp_path):
    (elsewhere := tmp_path / "elsewhere/run").mkdir(parents=True)
    (elsewhere.parent / "claim").touch()
    (tmp_path / "roost-mirror-link").symlink_to(elsewhere.parent)
    living = Scratch()
    (living.path / "run").mkdir()
    Scratch().remove()
    assert (living.path / "run").exists()
    living.remove()
    assert {path.name for path in tmp_path.iterdir()} == {"elsewhere", "roost-mirror-link"}
    assert elsewhere.exists()
