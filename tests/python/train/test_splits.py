"""Which files of a dataset are trained on, which are held out, and which are left out."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from roost._common.errors import InputError
from roost.train._dataset.files import describe_splits, find_data
from support import Job

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: [en/a*, en/b.csv]
  - split: validation
    path: en/ab.csv
  - split: test_hard
    path: en/c.csv
  - split: unlabelled
    path: en/d.csv
- config_name: de
  data_files: de/*
---
"""
ON_THE_HUB = "README.md load.py en/a.csv en/ab.csv en/b.csv en/c.csv en/d.csv de/x.csv de/test.csv"
CONTENTS = {
    "README.md": CARD,
    "dataset_dict.json": '{"splits": ["train", "validation", "rest"]}',
    "state.json": '{"_data_files": [{"filename": "data-0.arrow"}]}',
    "package.json": '{"name": "a"}',
    "days.json": '[{"body": "a"}]',
}
SAVED = "dataset_dict.json " + " ".join(
    f"{split}/{name}"
    for split in ("train", "validation", "rest")
    for name in ("data-0.arrow", "cache-1.arrow", "state.json", "dataset_info.json")
)


@pytest.fixture
def splits_of(tmp_path, monkeypatch):
    """Makes those files, and gives them as "trained on | held out | left out"."""

    def find(files, *names, **contents):
        for path in (tmp_path / "test/data" / name for name in files.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(contents.get(path.stem, CONTENTS.get(path.name, "a")))
        monkeypatch.chdir(tmp_path / "test/data")
        parts = ([str(file.path) for file in part] for part in find_data(names)[:3])
        return " | ".join(map(" ".join, parts)).strip(" |")

    return find


@pytest.mark.parametrize(
    "expected",
    [
        "train.jsonl | valid.jsonl | test.jsonl",
        "c4-train.0001.json.gz | c4-validation.0000.json.gz",
        "data/train-00000-of-00002-a1f.parquet |  | data/test-00000-of-00001-9c.parquet",
        "train/test-1.csv | Dev/a.csv | test/train.csv",
        "dev-talk/train.jsonl web/train.jsonl |  | dev-talk/test.jsonl",
        "corpus.jsonl more.jsonl | my_val2.jsonl | testset.jsonl",
        "latest.jsonl more.jsonl train.jsonl",
        "wiki.train.raw | wiki.valid.raw | wiki.test.raw",
        "corpus.train | corpus.dev",
        "train.de train.en | valid.de valid.en",
        "train/1.txt | val/2.txt",
        "a.txt b.txt | validation.txt",
        "blood-test.txt diary.txt dev/setup.txt",
        "owt_train_part1.txt owt_train_part2.txt | owt_valid.txt | owt_test.txt",
        "train.txt | valid_small.txt | test_clean.txt",
        "train/a.txt |  | test_hard/a.txt test_hard/train_times.txt",
        "train/a.md |  | test_hard/a.html",
        "train/README train/license-mit.txt train/notice_001.txt | valid/notice.txt",
        "a.py train.py docs/testing.md docs/train.md tests/test_a.py",
        "a.py b.py fixtures/x.csv",
        "model.py package.json test.py train.py test/a.py",
        "a.py b.py c.py requirements-dev.txt requirements.txt",
        "README notes.txt",
        "test.txt",
    ],
)
def test_a_folder_is_split_by_its_names(splits_of, expected):
    assert splits_of(expected.replace("|", ""), ".") == expected


@pytest.mark.parametrize(
    ("files", "names", "expected"),
    [
        ("README LICENSE.txt dataset_infos.json days.json", ".", "days.json"),
        ("README train.txt test.txt", ".", "train.txt |  | test.txt"),
        ("train.csv val.csv", "*.csv", "train.csv | val.csv"),
        ("a.csv val.csv", "a.csv val.csv", "a.csv | val.csv"),
        ("train/a.txt dev/b.txt", "train/*.txt dev/*.txt", "train/a.txt | dev/b.txt"),
        ("dev/a.csv web/dev-talk.csv", "dev/a.csv web/dev-talk.csv", "dev/a.csv web/dev-talk.csv"),
        ("test.csv", "test.csv", "test.csv"),
        ("train.csv val_matched.csv", "train.csv val_matched.csv", "train.csv | val_matched.csv"),
        ("a/train.txt my_val.txt", "a my_val.txt", "a/train.txt | my_val.txt"),
        ("train.txt u/dev/a.txt", "train.txt u/dev/a.txt", "train.txt u/dev/a.txt"),
        (ON_THE_HUB, ".", "en/a.csv en/b.csv | en/ab.csv | en/c.csv en/d.csv"),
        (ON_THE_HUB, "en", "en/a.csv en/b.csv | en/ab.csv | en/c.csv en/d.csv"),
        (ON_THE_HUB, "en/[bc].csv", "en/b.csv |  | en/c.csv"),
        (ON_THE_HUB, "de", "de/x.csv |  | de/test.csv"),
        (SAVED, ".", "train/data-0.arrow | validation/data-0.arrow | rest/data-0.arrow"),
        (SAVED, "rest", "rest/data-0.arrow"),
    ],
)
def test_what_a_dataset_declares_and_what_the_user_names_count(splits_of, files, names, expected):
    assert splits_of(files, *names.split()) == expected


@pytest.mark.parametrize(
    ("files", "contents", "words"),
    [
        ("all.csv train.csv test.csv", {}, "all.csv is in none of them"),
        ("stats.md train/a.md test/a.md", {}, "stats.md is in none of them"),
        ("notice_1.txt train.txt test.txt", {}, "notice_1.txt is in none of them"),
        ("a.py b.py x.csv", {"x": "text\nmore than the code"}, r"\*.py' for the text"),
        ("a.py b.py c.py train.csv test.csv", {}, "both records"),
        ("test.csv README", {}, "has no training split"),
        ("days.json a.txt b.txt", {}, "both records"),
        ("days.csv a.txt b.txt", {}, "both records"),
        ("state.json dataset_info.json", {}, "data-0.arrow is missing"),
        ("README.md x.csv", {}, "none of the files"),
        (ON_THE_HUB, {"README": CARD.replace("true", "false")}, r"several configs \(en, de\)"),
        (ON_THE_HUB, {"README": CARD.replace("path", "pat")}, "README.md: it lacks 'path'"),
    ],
)
def test_what_is_unclear_is_refused(splits_of, files, contents, words):
    with pytest.raises(InputError, match=words):
        splits_of(files, ".", **contents)


def test_what_is_skipped_is_said(splits_of):
    assert splits_of("LICENSE-MIT train/README train/a.csv", ".") == "train/a.csv"
    (said,) = describe_splits(find_data((".",)))
    assert said.endswith("skipped: LICENSE-MIT, train/README")


def test_the_held_out_loss_is_that_of_the_validation_split(tmp_path):
    def write(split, text):
        Path(tmp_path, f"data/{split}.jsonl").write_text(json.dumps({"text": text}))

    (tmp_path / "data").mkdir()
    write("train", "abc" * 200)
    write("valid", "xyzzy")
    (tmp_path / "data/test.jsonl").write_text("It is never read.")
    flags = ("--data", "data", "--data-cache", "cache", "--steps", 2, "--seq-len", 8)
    with Job(tmp_path, "train", *flags, "--replicas", 1, "--silence-timeout", 60) as job:
        said = job.finish().stdout
    assert "on 601 tokens" in said
    assert "left out: data/test.jsonl" in said
    batch = torch.tensor([[*b"xyzzy", 257]])
    loss = AutoModelForCausalLM.from_pretrained(job.out / "model")(batch, labels=batch).loss
    logged = [each["values"].get("eval_loss") for each in job.events("metrics")]
    assert list(filter(None, logged)) == [pytest.approx(loss.item(), rel=1e-4)]

    (tmp_path / "data/valid.jsonl").unlink()  # Other sequences would be trained on.
    with Job(tmp_path, "train", *flags) as again:
        assert "validation split has since been changed" in again.finish(2).stderr
