"""A job runs the code that it began with, and a resume says what has changed."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from roost._launch.staging.import_hook import ImportHook
from roost._run.snapshot import Snapshot, sources_under
from support import Command, Job, wait_for

SCRIPT = """
import importlib, importlib.util, inspect, json, multiprocessing, os, pathlib, runpy, sys, time
import traceback
sys.path.append(os.environ["ELSEWHERE"])
import added, package.part
try:
    import optional
except ImportError:
    optional = None
HERE = pathlib.Path(__file__).parent
WORD = "old"

def word():
    return WORD + package.part.WORD

def look():
    spec = importlib.util.spec_from_file_location("loose", os.environ["LOOSE"])
    spec.loader.exec_module(loose := importlib.util.module_from_spec(spec))
    (HERE / "generated.py").write_text(f"PID = {os.getpid():9}")
    os.utime(HERE / "generated.py", (1e9, 1e9))  # As if each restart came within the same second.
    import generated
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        words = [WORD, added.WORD, loose.WORD, pool.apply(word), inspect.getsource(package.part)]
    if os.path.exists("edited"):
        words += [importlib.import_module(name).WORD for name in ("spaces.late", "gone", "theirs")]
        words += [runpy.run_path(str(HERE / "settings.py"))["WORD"]]
    seen = {"words": words, "optional": bool(optional), "generated": generated.PID == os.getpid()}
    seen |= {"line": traceback.extract_stack()[-1].line, "old": 1}
    seen |= {"file": __file__, "argv": sys.argv[0]}
    pathlib.Path("draft").write_text(json.dumps(seen))
    os.rename("draft", "seen")

if __name__ == "__main__":
    import torch, roost.ft
    model = torch.nn.Linear(1, 1)
    for step in roost.ft.Replica(model, shares=1).steps():
        for share in step.shares():
            share.backward(model.weight.sum())
        if not os.path.exists("seen"):
            look()
        time.sleep(0.01)
"""
MODULES = (
    "project/package/part.py",
    "project/spaces/late.py",
    "project/gone.py",
    "project/settings.py",
    "elsewhere/added.py",
    "elsewhere/theirs.py",
    "loose/loose.py",
)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_restart_runs_the_old_code_and_a_resume_the_new(tmp_path):
    project = tmp_path / "project"
    files = [write(tmp_path / name, 'WORD = "old"\n') for name in MODULES]
    files.append(write(project / "train.py", SCRIPT))
    write(project / "package/__init__.py", "")
    write(project / "generated.py", "PID = 0")
    env = {"ELSEWHERE": str(tmp_path / "elsewhere"), "LOOSE": str(tmp_path / "loose/loose.py")}
    flags = ("--replicas", 1, "--checkpoint-every", 1, "--silence-timeout", 60, "train.py")

    def seen_by(job):
        job.wait_for((project / "seen").exists, "it had looked")
        return json.loads((project / "seen").read_text())

    with Job(project, "run", *flags, env=env) as job:
        first = seen_by(job)
        job.wait_for(lambda: job.events("checkpoint"), "a checkpoint")
        for file in files:
            file.write_text("\n" + file.read_text().replace('"old"', '"newer"'))
        (project / "gone.py").unlink()
        (project / "optional.py").touch()
        (project / "edited").touch()
        os.kill(job.pid(), signal.SIGKILL)
        job.wait_for(lambda: job.events("resumed"), "it resumed")
        (project / "seen").unlink()
        second = seen_by(job)
        job.process.terminate()
        job.finish(143)
    words = ["old", "old", "old", "oldold", 'WORD = "old"\n']
    assert first.pop("words") == words
    assert second.pop("words") == [*words, *["old"] * 4]
    assert '"old": 1' in first["line"]
    assert first == second
    expected = {"optional": False, "generated": True, "file": str(project / "train.py")}
    assert first.items() >= {**expected, "argv": "train.py"}.items()
    assert not job.events("code_changed")

    for name in ("seen", "edited"):
        (project / name).unlink()
    with Job(project, "run", *flags, env=env) as job:
        third = seen_by(job)
    assert third["words"][:4] == ["newer", "newer", "newer", "newernewer"]
    assert third["optional"]
    [changed] = job.events("code_changed")
    files.append(project / "generated.py")
    assert set(changed["files"]) == {os.path.relpath(f, project) for f in files if f.exists()}
    assert "code that has changed: ../elsewhere/added.py" in job.stdout


HOOKED = """
import os, pathlib, subprocess, sys
from roost._launch.staging.import_hook import ImportHook
from roost._run.snapshot import Snapshot
hooks = [ImportHook(Snapshot.take(None), pathlib.Path("added").absolute(), None) for _ in "ab"]
hooks[0].install()
"""
GENERATING = """
import used
subprocess.run("echo WORD = 2 > named.py", shell=True)
os.system("sh generate")
import named, marked
assert named.WORD == marked.WORD == 2
assert hooks[1].changed_source(named.__file__) is None
assert hooks[1].changed_source(used.__file__) == b"WORD = 1"
import doubtful
"""


def test_what_a_program_regenerates_is_read_as_it_is_or_refused(tmp_path):
    for name in ("named", "marked", "doubtful", "used"):
        write(tmp_path / f"{name}.py", "WORD = 1")
    lines = "echo WORD = 2 | tee doubtful.py used.py; (echo '# Generated'; cat used.py) > marked.py"
    write(tmp_path / "generate", lines)
    with Command(tmp_path, "-c", HOOKED + GENERATING) as command:
        assert "doubtful.py has changed since the job began" in command.finish(1).stderr


def test_each_late_import_is_stored_once_and_the_first_trainer_decides(tmp_path):
    snapshot, added = Snapshot(tmp_path, tmp_path, {}, 0), tmp_path / "added"
    first, second = (ImportHook(snapshot, added, None) for _ in range(2))
    for number in range(20):
        path = write(tmp_path / f"late{number}.py", text := f"# {os.urandom(1000).hex()}")
        assert first.changed_source(str(path)) is None
        assert second.changed_source(str(write(path, "edited"))) == text.encode()
        first, second = second, first
    assert sum(file.stat().st_size for file in added.rglob("*") if file.is_file()) < 20 * 2000


# Hides two folders from a command.
HOST = 'mount -t tmpfs tmpfs "$1" && mount -t tmpfs tmpfs "$2" && shift 2 && exec "$@"'
SAVING = """
import pathlib, torch, roost.ft, helper
model = torch.nn.Linear(1, 1)
replica = roost.ft.Replica(model, shares=1)
for step in replica.steps(2):
    for share in step.shares():
        share.backward(model.weight.sum())
replica.once(lambda: pathlib.Path(__file__).with_name("result").write_text(helper.WORD))
"""


@pytest.mark.parametrize(
    ("hidden", "program"), [("runs", ["train.py"]), ("project", ["-m", "train"])]
)
def test_a_host_without_the_code_gets_it_and_what_is_saved_there_comes_back(
    tmp_path, hidden, program
):
    unshare = [shutil.which("unshare") or "false", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    project = write(tmp_path / "project/own/train.py", SAVING).parent
    write(project / "helper.py", 'WORD = "precious"')
    for name in ("runs", "tmp"):
        (tmp_path / name).mkdir()
    write(tmp_path / "token", "a secret of some length\n").chmod(0o600)
    env = {"ROOST_TOKEN_FILE": str(tmp_path / "token"), "TMPDIR": str(tmp_path / "tmp")}
    serve = [sys.executable, "-m", "roost", "host", "--bind", "127.0.0.1:0", "--address-file", "at"]
    line = [*unshare, "sh", "-c", HOST, "sh", "project", hidden, *serve]
    with Command(tmp_path, "-c", f"import os; os.execv({line[0]!r}, {line!r})", env=env):
        wait_for((tmp_path / "at").exists, "the host listened")
        flags = ("--replicas", 1, "--hosts", (tmp_path / "at").read_text().strip(), *program)
        with Job(project, "run", *flags, out=tmp_path / "runs/a", env=env) as job:
            job.finish()
    [result] = (path for path in (job.out / "from-hosts").rglob("*") if path.is_file())
    assert (result.name, result.read_text()) == ("result", "precious")
    assert "from-hosts" in job.stdout
    assert not list(tmp_path.glob("tmp/roost-mirror-*")) + list(tmp_path.glob("tmp/roost-saved-*"))


CONCLUDING = """
from pathlib import Path
from roost._launch.supervisors.job import collect_results
from roost.actor import Actor, endpoint, this_proc

class Host(Actor):
    @endpoint
    def upload_results(self):
        return ""

(host := this_proc().spawn("host", Host)).stop().get()
print(collect_results({Path("mirror").absolute(): host}))
"""


def test_a_host_that_is_gone_at_the_end_is_not_passed_over(tmp_path):
    with Command(tmp_path, "-c", CONCLUDING) as command:
        assert f"not handed over what was saved in {tmp_path}/mirror" in command.finish().stdout


def test_a_search_finds_code_beside_much_data_and_leaves_out_environments(tmp_path, monkeypatch):
    monkeypatch.setattr("roost._run.snapshot._MAX_COST", 1000)
    code = {str(write(tmp_path / name, "")) for name in ("a.py", "src/deep/er/still/b.py")}
    for name in ("venv/pyvenv.cfg", "venv/c.py", ".hidden/d.py", "lib/site-packages/e.py"):
        write(tmp_path / name, "")
    for number in range(200):
        write(tmp_path / f"data/{number}/image", "")
    (tmp_path / "circle").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.py")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert sources_under([str(tmp_path)]).keys() == code
    assert len(listed) < 60


def test_a_snapshot_has_editable_installs_and_the_rest_of_the_project(tmp_path, monkeypatch):
    origin = {"url": (tmp_path / "my library").as_uri(), "dir_info": {"editable": True}}
    write(tmp_path / "site-packages/mine-1.dist-info/direct_url.json", json.dumps(origin))
    write(tmp_path / "site-packages/mine-1.dist-info/METADATA", "Name: mine\n")
    names = ("my library/mine/__init__.py", "project/setup.py", "project/scripts/train")
    code = [write(tmp_path / name, "") for name in names]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages")])
    monkeypatch.chdir(tmp_path / "project/scripts")
    assert Snapshot.take(Path("train")).sources.keys() == set(map(str, code))
