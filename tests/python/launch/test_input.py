"""What the commands do with the files and flags that users give them."""

import json
import signal
import sys

import pytest

from roost._common.printable import printable
from roost._core import Cause
from roost._run.drills import DrillSchedule, parse_drill
from roost._run.events import Committed, Fault
from roost._run.progress import Progress
from roost.cli import main
from support import Command

TEXT = "Größe: 5 €\n\n日本語 text\n"
FILES = {
    "empty.txt": b"",
    "blank.txt": b"\xef\xbb\xbf \r\n\n",
    "short.txt": b"hello",
    "latin.txt": b"fine\nGr\xf6\xdfe\n",
    "image.png": b"PNG\0\0",
    "typo.toml": b"seed = 1\r\nstepz = 3",
    "broken.toml": b"steps = ",
    "fraction.toml": b"steps = 1.5",
    "table.toml": b"[model]\nname = 'x'",
    "other/events.jsonl": b'{"event": "run_started", "format": 1, "run_id": "1", "model": "x"}\n',
    "torn/events.jsonl": b'{"eve',
    "mine/model/notes": b"precious",
    "nothing/.hidden": b"text",
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data missing.txt", "missing.txt: there is no such file"),
        ("train --data ~nobody-here.txt", "there is no such file"),
        ("train --inject kill:step=501", "after the last"),
        ("train --fast-kernels", "needs --batch elastic"),
        ("train --data empty.txt", "empty.txt is empty"),
        ("train --data blank.txt", "blank.txt is empty"),
        ("train --data nothing", "nothing is empty"),
        ("train --data short.txt", "one sequence needs 129"),
        ("train --data latin.txt", "latin.txt, line 2, is not UTF-8"),
        ("train --data image.png", "not text"),
        ("train --data /dev/null", "not a regular file"),
        ("train --data short.txt latin.txt", "repeat --data"),
        ("train --steps 0", "'--steps'"),
        ("train --steps many", "'many'"),
        ("train --lr nan", "'--lr'"),
        ("train --stepz 3", "--steps"),
        ("train --replicas 9", "more than --shares 8"),
        ("train --min-replicas 5", "more than --replicas 4"),
        ("train --warmup 501", "more than --steps"),
        ("train --sync diloco --sync-every 5 --sync-fragments 2", "multiple of the 2 fragments"),
        ("train --inject kill:step=1,rank=1", "ranks are numbered from 0 to 0"),
        ("verify other", "no run that has taken a step"),
        ("lighthouse --bind host:port", "is not an address"),
        ("train --model llama3-tyny", "llama3-tiny, llama3-1b"),
        ("train --model ./gone", "no folder"),
        ("train --model mine", "no config.json"),
        ("train --tokenizer mine", "no tokenizer.json"),
        ("train --model llama3-8b --replicas 1024 --shares 1024", "GiB"),
        ("train --inject explode", "it must begin with kill:, freeze:"),
        ("train --on slurm --partition gpu", "--sbatch=--partition=VALUE"),
        ("resume other", "repeat its command with the same --out"),
        ("train --inject collective:step=1,role=lighthouse", "no collective"),
        ("train --inject kill:step=1,role=lighthouse,down=1s", "goes without"),
        ("train --inject kill", "every= or step="),
        ("train --inject kill:every=soon", "every=15s"),
        ("train --inject kill:step=1,replica=4", "from 0 to 3"),
        ("train --inject kill:step=1 --replicas 1", "no peer"),
        ("train --config missing.toml", "cannot read missing.toml"),
        ("train --config typo.toml", "line 2: there is no setting 'stepz'; did you mean 'steps'"),
        ("train --config broken.toml", "not valid TOML"),
        ("train --config fraction.toml", "fraction.toml, line 1: steps: expected a whole number"),
        ("train --config table.toml", "table"),
        ("train --out other", "holds another run, with --model x, not llama3-tiny"),
        ("train --out torn", "holds another run"),
        ("train --out mine", "has a 'model' already"),
        ("train --out short.txt/run", "is a file"),
        ("run missing.py", "missing.py is not a file"),
        ("run --dry-run missing.py", "missing.py is not a file"),
        ("run --out other short.txt", "holds another run"),
        ("train --hosts a,b,a", "tcp://a:26600 is named twice"),
        ("train --hosts a:port", "is not an address"),
        ("train --hosts ,", "no host is named"),
        ("train --hosts a --on slurm", "either --hosts or --on"),
        ("train --hosts a,b --spares 2", "needs 3 hosts"),
        ("train --hosts a,b --procs-per-host 1", "needs 4 hosts"),
        ("train --on slurm --procs-per-replica 4 --procs-per-host 3", "must divide"),
        ("train --spares 1", "--spares needs --hosts"),
        ("train --on slurm --image x", "--image needs --on kubernetes"),
        ("host --token-file short.txt", "one line of text"),
        ("host --token-file missing", "missing"),
        ("attach nothing", "not a run folder"),
        ("status nothing", "not a run folder"),
        ("stop nothing", "not a run folder"),
        ("fly", "No such command"),
    ],
)
def test_bad_input_gives_one_line_and_starts_and_changes_nothing(
    tmp_path, monkeypatch, capsys, command, message
):
    for name, data in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["roost", *command.split()])
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    with pytest.raises(SystemExit) as ended:
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert ended.value.code == 2
    assert message in line
    assert contents(tmp_path) == before


def test_flags_win_over_a_config_file_however_it_was_saved(tmp_path):
    (tmp_path / "data.txt").write_text(TEXT * 9)
    config = 'Steps = 9\r\nseq-len = 8\r\nreplicas = 1\r\ndata = "data.txt"\r\nout = "run"'
    (tmp_path / "run.toml").write_bytes(config.encode("utf-16"))
    with Command(tmp_path, "-m", "roost", "train", "--steps", 2, "--config", "run.toml") as command:
        command.finish()
    started = json.loads((tmp_path / "run/events.jsonl").read_text().splitlines()[0])
    assert (started["steps"], started["seq_len"], started["data"]) == (2, 8, ["data.txt"])


def test_escapes_stay_text_on_the_terminal():
    assert printable("a\x1b[2J\x9b\udcff\né") == "a\\x1b[2J\\x9b\\udcff\né"


def test_a_drill_spares_the_last_holder_and_repeats_on_time():
    drill = DrillSchedule(parse_drill("kill:every=1.5m", replicas=3), ranks=1)
    assert drill.take_if_due(0, step=0, holders={0, 1}) is None
    assert drill.take_if_due(100, step=1, holders={0, 1}) is None
    assert drill.take_if_due(190, step=9, holders={1}) is None
    assert drill.take_if_due(191, step=9, holders={1, 2}).replica in (1, 2)
    assert drill.take_if_due(280, step=9, holders={1, 2}) is None


def test_steps_are_logged_once_and_in_order_and_lost_time_is_counted():
    progress = Progress(2)

    def report(replica, step, now):
        news = progress.on_committed(Committed(replica, step, 0, 1, [0, 1], range(2), False), now)
        return [each.step for each in news]

    assert [report(0, 2, 0), report(1, 1, 1), report(1, 2, 1)] == [[], [1, 2], []]
    for step in (3, 4, 5):
        report(0, step, step - 1)
    progress.on_fault(Fault("lighthouse", None, Cause.CRASH, "", ""))
    report(0, 6, 7.5)
    assert progress.seconds_lost == 2.5
