"""Builds Roost from the kit, against this Python, into a folder of its own."""

import hashlib
import os
import shutil
import sys
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
KIT = REPOSITORY / ".gpu-kit"
# One for each interpreter, since the extension and CMake's cache are.
FOLDER = REPOSITORY / "build" / f"gpu-{hashlib.sha256(sys.executable.encode()).hexdigest()[:8]}"
UNPACKED, SITE = FOLDER / "kit", FOLDER / "site"
TARGETS = ("all", "roost-unit", "roost-echo", "roost-owner", "roost-gpu-double", "roost-add-bench")
WHAT_TRAINERS_IMPORT = (
    "torch.distributed.fsdp, roost.train._training.loop, roost.ft._checkpoints.checkpointer"
)

WHERE_PROCS_FIND_IT = """
import roost.actor

class Asker(roost.actor.Actor):
    @roost.actor.endpoint
    def ask(self):
        return roost._core.__file__

found = roost.actor.this_host().spawn_procs().spawn("asker", Asker).ask.call_one().get()
assert found.startswith({site!r}), f"this Python has a Roost of its own, at {{found}}; use another"
"""


def variables():
    """With which Python, and each proc that Roost starts, finds this build."""
    path = os.pathsep.join(filter(None, [str(SITE), str(UNPACKED), os.environ.get("PYTHONPATH")]))
    return {
        "PYTHONPATH": path,
        # The interpreter's own folder may lack bytecode, and is not to be written to.
        "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", str(FOLDER / "bytecode")),
        "PYTHONDONTWRITEBYTECODE": "",
        "PATH": os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)]),
        "ROOST_TEST_BUILD": str(FOLDER),
    }


def unpack_kit():
    files = sorted(KIT.iterdir())
    stamp = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    if (UNPACKED / stamp).exists():
        return
    shutil.rmtree(UNPACKED, ignore_errors=True)
    for wheel in KIT.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(UNPACKED)
    # Where cmake/headers.cmake looks.
    shutil.unpack_archive(KIT / "headers.tar.xz", UNPACKED / "cmeel.prefix")
    (UNPACKED / stamp).touch()


def build(commands):
    """Yields each step's result. A build that is up to date takes seconds."""
    unpack_kit()
    shutil.rmtree(SITE, ignore_errors=True)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "python/roost", SITE / "roost", ignore=ignored)
    options = ("-DROOST_PYTHON=ON", "-DROOST_TESTS=ON", f"-DPython_EXECUTABLE={sys.executable}")
    steps = {
        "configure": ("cmake", "-S", REPOSITORY, "-B", FOLDER, "-G", "Ninja", *options),
        "compile": ("cmake", "--build", FOLDER, "--target", *TARGETS, "--", "-k", 0),
        "install": ("cmake", "--install", FOLDER, "--component", "python", "--prefix", SITE),
        "bytecode": (sys.executable, "-c", f"import {WHAT_TRAINERS_IMPORT}"),
        "procs find it": (sys.executable, "-c", WHERE_PROCS_FIND_IT.format(site=str(SITE))),
    }
    for name, command in steps.items():
        yield (done := commands.run(*command)).result(name)
        if done.status != 0:
            return
