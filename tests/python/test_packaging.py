"""Installs the package as a user would, and trains with it outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest

from support import REPOSITORY

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build_in(name):
    """As deep in the sources as the checkout's own build, so that ccache has all of it."""
    return f"--config-setting=build-dir=build/{name}"


def fresh_python(folder, borrows):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    if borrows:  # Torch. This does not run that folder's own .pth files, so not the checkout's.
        (site,) = folder.glob("venv/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "venv/bin/python"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_trains(tmp_path, source):
    python = fresh_python(tmp_path, borrows=False)
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--no-compile")
    if source == "wheel":  # With all that the extra names, and nothing else.
        # This builds the wheel from the sdist, which so needs no test of its own.
        run(sys.executable, "-m", "build", build_in("wheel"), "--outdir", tmp_path, REPOSITORY)
        wheel = next(tmp_path.glob("*.whl"))
        run(*install, "-c", REPOSITORY / "constraints.txt", f"{wheel}[train]")
    else:
        run(*install, "--no-cache-dir", build_in("git"), f"git+{REPOSITORY.as_uri()}")
        fresh_python(tmp_path, borrows=True)

    env = {**os.environ, "PATH": "/usr/bin:/bin"}
    where = run(python, "-c", "import roost; print(roost._core.__file__)", cwd=tmp_path, env=env)
    assert where.startswith(str(tmp_path))
    lighthouse = (tmp_path / "venv/bin/roost", "compat", "--", "torchft_lighthouse", "--help")
    assert "--min_replicas" in run(*lighthouse, cwd=tmp_path, env=env)
    flags = ["--steps", "10", "--min-replicas", "4", "--inject", "kill:step=1"]
    output = run(tmp_path / "venv/bin/roost", "train", *flags, cwd=tmp_path, env=env)
    assert "Faults survived: 1." in output
    assert len(list(tmp_path.glob("runs/*/model/model.safetensors"))) == 1


def test_the_run_for_gpus_builds_from_its_kit_and_reports(tmp_path):
    """Some of its stages. The others are tests that run here anyway."""
    python = fresh_python(REPOSITORY / "build/plain", borrows=True)  # Each Python gets a build.
    env = {**os.environ, "PATH": f"{python.parent}:{os.environ['PATH']}"}
    env["PYTHONPYCACHEPREFIX"] = ""  # The borrowed packages have their bytecode.
    command = (REPOSITORY / "tests/gpu/run", "--cpu", "--out", tmp_path)
    assert run(*command, "machine", "speed", "train", env=env).endswith(" 0 failed, 0 skipped\n")
    report = (tmp_path / "report.md").read_text()
    assert "| Roost, exact |" in report
    assert "yes: the weights are the same" in report

    assert subprocess.run((*command, "train", "--data", "nowhere"), env=env).returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"\| speed \| the CPU .* passed .*\| train \| the CPU .* FAILED", report, re.S)
    assert "nowhere" in report
