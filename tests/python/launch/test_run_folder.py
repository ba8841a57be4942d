"""What a run folder accepts, and how it keeps a second job out."""

import contextlib
import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from roost._common.options import InputError, user_path
from roost._launch.display import Display
from roost._launch.event_writer import EventWriter
from roost._launch.staging.folder_check import probe
from roost._run import lease
from roost._run.events import Checkpointed
from roost._run.lease import Lease, LeaseTaken
from roost._run.run_folder import RunFolder
from roost.cli import main
from support import Command, Job, wait_for

# Its locks reach no other process, as they reach no other machine on some file systems.
HOLDER = """
import fcntl, pathlib, signal, sys, time
from roost._run import lease, run_folder

fcntl.flock = lambda *arguments: None
lease.TERM_SECONDS = 0.3
if sys.argv[2:]:
    lease._machine = lambda: sys.argv[2]
signal.signal(signal.SIGXFSZ, lambda *arguments: pathlib.Path("refused").touch())
log = run_folder.RunFolder(sys.argv[1]).take_over()
print("held", flush=True)
while True:
    time.sleep(0.01)
"""


def folder_with(tmp_path, *names, **started):
    folder = RunFolder(str(tmp_path / "run"))
    folder.make_parts()
    events = [{"event": "run_started", "format": 1, "run_id": "a", **started}]
    events += [{"event": name, "step": 1} for name in names]
    folder.events.write_text("".join(json.dumps(event) + "\n" for event in events))
    return folder


def log_checkpoint(folder, step):
    with contextlib.closing(folder.take_over()) as log:
        EventWriter(folder, log, Display(None, None)).record(Checkpointed(step, on_leaving=False))


def test_a_run_without_a_checkpoint_begins_again(tmp_path):
    assert not folder_with(tmp_path).earlier_run({}).has_trained
    assert folder_with(tmp_path, "step").earlier_run({}).has_trained


def test_a_run_that_is_older_than_a_flag_had_its_default(tmp_path):
    assert folder_with(tmp_path).earlier_run({"threads": 1})
    with pytest.raises(InputError, match="with --threads 1, not 2"):
        folder_with(tmp_path).earlier_run({"threads": 2})


def test_a_run_whose_checkpoints_are_gone_is_refused_unless_they_were_elsewhere(tmp_path):
    with pytest.raises(InputError, match="are gone"):
        folder_with(tmp_path, "step", "checkpoint").earlier_run({})
    folder = folder_with(tmp_path, "step", script="own.py")
    log_checkpoint(folder, 1)
    assert folder.earlier_run({}).has_trained
    (written := folder.checkpoints / "step-00000002").mkdir()
    log_checkpoint(folder, 2)
    written.rmdir()
    with pytest.raises(InputError, match="are gone"):
        folder.earlier_run({})


@contextlib.contextmanager
def holder(folder, *where):
    with Command(folder.root.parent, "-c", HOLDER, folder.root, *where) as command:
        wait_for(lambda: "held" in command.stdout, "it held the folder")
        yield command


def test_a_holder_on_this_machine_counts_until_it_is_killed_and_not_for_a_copy(tmp_path):
    folder = folder_with(tmp_path)
    with holder(folder) as first:
        first.process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="another job is running"):
            folder.earlier_run({})
        assert not RunFolder(str(shutil.copytree(folder.root, tmp_path / "copy"))).is_running()
    assert not folder.is_running()
    folder.claim(folder.earlier_run({})).close()
    assert not (folder.root / ".lease").exists()


@pytest.mark.parametrize("successor_has_ended", [False, True])
def test_a_holder_elsewhere_counts_while_it_renews_and_stops_once_replaced(
    tmp_path, monkeypatch, successor_has_ended
):
    folder = folder_with(tmp_path)
    with holder(folder, "elsewhere") as first:
        with pytest.raises(InputError, match="has a controller"):
            folder.take_over()
        first.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(lease, "TERM_SECONDS", 0.3)
        with contextlib.closing(folder.claim(folder.earlier_run({}))) as log:
            if successor_has_ended:
                log.close()
            first.process.send_signal(signal.SIGCONT)
            assert "another job has taken over" in first.finish(1).stderr


def test_a_job_of_a_release_without_leases_keeps_others_out(tmp_path):
    with (folder := folder_with(tmp_path)).events.open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        with pytest.raises(InputError, match="another job is running"):
            folder.earlier_run({})


FENCED = """
import os, pathlib, time, torch, roost.ft
model = torch.nn.Linear(1, 1)
try:
    for step in roost.ft.Replica(model, shares=1).steps(8):
        for share in step.shares():
            share.backward(model.weight.sum())
        while step.number == 3 and not os.path.exists("taken"):
            time.sleep(0.01)
except Exception as error:
    pathlib.Path("draft").write_text(str(error))
    os.rename("draft", "refusal")
"""


def test_the_trainers_of_a_suspended_controller_leave_its_successor_alone(tmp_path):
    (tmp_path / "train.py").write_text(FENCED)
    with Job(tmp_path, "run", "--replicas", 1, "--checkpoint-every", 2, "train.py") as job:
        job.wait_for(lambda: job.events("checkpoint"), "a checkpoint")
        job.process.send_signal(signal.SIGSTOP)
        shutil.rmtree(job.out / ".lease")  # As if it had run out, and its lock did not reach here.
        folder = RunFolder(str(job.out))
        with contextlib.closing(folder.claim(folder.earlier_run({}))):
            before = set(folder.checkpoints.iterdir())
            (tmp_path / "taken").touch()
            wait_for((tmp_path / "refusal").exists, "the trainer stopped")
            assert "another job has taken over" in (tmp_path / "refusal").read_text()
            assert set(folder.checkpoints.iterdir()) == before
            job.process.send_signal(signal.SIGCONT)


def test_the_processes_of_one_owner_share_a_lease(tmp_path):
    first, second, other = (Lease(tmp_path, owner) for owner in "aab")
    first.acquire()
    second.acquire()
    first.close()
    with pytest.raises(LeaseTaken):
        other.acquire()
    second.close()
    other.acquire()
    other.close()


def test_a_holder_that_cannot_write_goes_on(tmp_path):
    folder = folder_with(tmp_path)
    with holder(folder) as command:

        def renewed():
            return max(int(view.stem) for view in (folder.root / ".lease").glob("*.view"))

        resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        wait_for((tmp_path / "refused").exists, "a renewal failed")
        before = renewed()
        resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        wait_for(lambda: renewed() > before + 1, "it renewed again")
        assert not list((folder.root / ".lease").glob("draft-*"))[1:]


def test_a_file_system_that_falls_short_is_refused_with_all_that_it_lacks(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "as on a bucket's mount")

    probe(folder := RunFolder(str(tmp_path / "runs/a")))
    monkeypatch.setattr(os, "fsync", unsupported)
    monkeypatch.setattr(Path, "rename", unsupported)
    with pytest.raises(InputError, match="lacks fsync, and renaming of folders, which"):
        probe(folder)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "run --out s3://bucket/run script.py",
        "run https://example.invalid/script.py",
        "train --out gs://bucket/run",
        "train --config s3://bucket/run.toml",
        "lighthouse --state s3://bucket/views",
        *(f"{verb} s3://bucket/run" for verb in ("status", "stop", "verify", "report")),
    ],
)
def test_a_url_is_not_taken_for_a_path(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").touch()
    monkeypatch.setattr(sys, "argv", ["roost", *command.split()])
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "is a URL" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "script.py"]


def test_a_url_is_known_after_path_has_mangled_it():
    with pytest.raises(InputError, match="is a URL"):
        user_path(Path("s3://bucket") / "checkpoints")
    assert user_path("runs/12:30/a") == Path("runs/12:30/a")
