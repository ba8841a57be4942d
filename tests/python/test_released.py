"""What was released keeps working. CONTRIBUTING.md says how to add to released/."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file

from support import Command, Job

RELEASED = Path(__file__).with_name("released")


def test_the_public_names_signatures_and_flags_are_the_pinned_ones(tmp_path):
    with Command(tmp_path, Path(__file__).with_name("interface.py")) as interface:
        now = set(interface.finish().stdout.splitlines())
    pinned = set((RELEASED / "interface.txt").read_text().splitlines())
    assert not pinned - now, "unless these only gained optional parameters, programs would break"
    assert not now - pinned, "pin these, or make them private"


def roost(folder, *arguments):
    with Command(folder, "-m", "roost", *arguments) as command:
        return command.finish().stdout


@pytest.mark.parametrize("stored", sorted(RELEASED.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_and_resumes(tmp_path, stored):
    folder = shutil.copytree(stored, tmp_path / "project")
    before = (folder / "run/events.jsonl").read_text()
    events = [json.loads(line) for line in before.splitlines()]
    [fault] = [event for event in events if event["event"] == "fault"]
    newest = [event["step"] for event in events if event["event"] == "checkpoint"][-1]

    assert "Stopped" in roost(folder, "status", "run")
    roost(folder, "report", "run", "--out", "report.html")
    assert fault["cause"] in (folder / "report.html").read_text()

    with Job(folder, "train", "--config", "run.toml", "--any-platform") as job:
        job.finish()
    assert (job.out / "events.jsonl").read_text().startswith(before)
    assert [event["step"] for event in job.events("resumed")] == [newest]
    job.assert_every_share_once(2)
    # Not the same bits, since this may be another torch or CPU.
    unbroken = load_file(folder / "unbroken.safetensors")
    torch.testing.assert_close(
        load_file(job.out / "model/model.safetensors"), unbroken, rtol=0, atol=1e-4
    )


def test_a_stored_run_keeps_its_test_split_and_its_spelled_special_tokens(tmp_path):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "project")
    texts = {"test.txt": "a<|end_of_text|>b\n" * 9, "train.txt": "c\n" * 99, "valid.txt": "d\n"}
    (folder / "data").mkdir()
    for name, text in texts.items():
        (folder / "data" / name).write_text(text)
    tokens = numpy.array([t for text in texts.values() for t in (*text.encode(), 257)], "<u2")
    log = folder / "run/events.jsonl"
    recorded = json.loads(log.read_text().partition("\n")[0])["data_sha256"]
    log.write_text(log.read_text().replace(recorded, hashlib.sha256(tokens).hexdigest()))

    with Job(folder, "train", "--config", "run.toml", "--any-platform", "--data", "data") as job:
        assert f"on {len(tokens)} tokens of 3 documents" in job.finish().stdout
    assert job.events("resumed")


def test_a_stored_checkpoint_may_name_classes_that_have_moved(tmp_path):
    folder = shutil.copytree(RELEASED / "pickled-1", tmp_path / "project")
    with Command(folder, "train.py", 4, env={"OMP_NUM_THREADS": "1"}) as script:
        resumed, kinds = script.finish().stdout.splitlines()
    assert resumed == "2 2"  # The step that it resumes from, and what once gave before.
    assert kinds == "DiLoCo Checkpoints ShareKey"
