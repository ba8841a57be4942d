"""Installs the package as a user would, and trains with it outside the checkout."""

import os
import subprocess
import sys
import sysconfig

import pytest

from support import REPOSITORY

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1200)]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # This builds the wheel from the sdist, which so needs no test of its own.
    run(sys.executable, "-m", "build", "--outdir", folder, REPOSITORY)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_trains(tmp_path, built, source):
    target = {
        "wheel": next(built.glob("*.whl")),
        "git": f"git+{REPOSITORY.as_uri()}",
    }[source]
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    if source == "wheel":  # With all that the extra names, and nothing else.
        constraints = REPOSITORY / "constraints.txt"
        run(python, "-m", "pip", "install", "--no-compile", "-c", constraints, f"{target}[train]")
    else:
        quickly = ("-C", "cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0")
        run(python, "-m", "pip", "install", "--no-cache-dir", *quickly, target)
        # Borrows torch. This does not run that folder's own .pth files, so not the checkout's.
        (site,) = tmp_path.glob("venv/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    env = {**os.environ, "PATH": "/usr/bin:/bin"}
    where = run(python, "-c", "import roost; print(roost._core.__file__)", cwd=tmp_path, env=env)
    assert where.startswith(str(tmp_path))
    lighthouse = (tmp_path / "venv/bin/roost", "compat", "--", "torchft_lighthouse", "--help")
    assert "--min_replicas" in run(*lighthouse, cwd=tmp_path, env=env)
    flags = ["--steps", "60", "--inject", "kill:step=3"]
    output = run(tmp_path / "venv/bin/roost", "train", *flags, cwd=tmp_path, env=env)
    assert "Faults survived: 1." in output
    assert len(list(tmp_path.glob("runs/*/model/model.safetensors"))) == 1
