import re
import subprocess
import sys
from collections import Counter

from support import REPOSITORY

LAYERS = [
    "base",
    "mesh",
    "net",
    "actor",
    "host",
    "device",
    "rdma",
    "collective",
    "quorum",
    "recovery",
    "heal",
    "replica",
    "api",
    "bindings",
]
SRC = REPOSITORY / "src"
SOURCES = sorted(SRC.rglob("*.?pp"))

# These layers are state machines apart from a folder `driver`. Others keep theirs in `protocol`.
PROTOCOL_LAYERS = {"quorum", "recovery"}
# These lie among the other files of their layer. So does any whose header says that it has no I/O.
OTHER_STATE_MACHINES = {"supervision", "deadlocks"}
IO = re.compile(
    r"Clock::now|\bwarn\(|\brandom_(id|bytes)\(|getenv|\bvariable\(|std::(async|cout|cerr)"
    r"|mutex|condition_variable|thread\b|future|fstream|filesystem|<\w+/\w+\.h>|<\w+\.h>"
    r"|\b(EventLoop|Link|LinkPtr|Listener|Pump|Doorbell|Fd)\b"
)


def includes(path):
    return re.findall(r'#include [<"](.*)[>"]', path.read_text())


def layer_of(path):
    return path.relative_to(SRC).parts[0]


def is_state_machine(path):
    folders = path.relative_to(SRC).parts[:-1]
    header = path.with_suffix(".hpp")
    return bool(
        "protocol" in folders
        or (folders[0] in PROTOCOL_LAYERS and "driver" not in folders)
        or path.stem in OTHER_STATE_MACHINES
        or (header.exists() and re.search(r"(?i)(no|without)[\s/]+I/O", header.read_text()))
    )


def test_a_layer_includes_only_those_above_it():
    for path in SOURCES:
        below = LAYERS[LAYERS.index(layer_of(path)) + 1 :]
        assert not [name for name in includes(path) if name.split("/")[0] in below], path


def test_a_folder_holds_two_dozen_files_at_most():
    folders = ["bench", "docs", "examples", "include", "python", "src", "tests"]
    files = [path for name in folders for path in (REPOSITORY / name).rglob("*.*")]
    sizes = Counter(path.parent for path in files if path.suffix != ".pyc" and path.is_file())
    assert not {folder: size for folder, size in sizes.items() if size > 24}


def test_asio_and_python_stay_in_their_places():
    for path in SOURCES:
        names = " ".join(includes(path))
        assert "boost/asio" not in names or path.name == "event_loop.cpp", path
        assert "nanobind" not in names or layer_of(path) == "bindings", path


def test_the_public_headers_need_only_the_standard_library():
    for path in (REPOSITORY / "include").rglob("*.hpp"):
        assert all(name.startswith("roost/") or name.isidentifier() for name in includes(path)), (
            path
        )


def test_state_machines_have_no_clock_thread_socket_or_randomness():
    paths = [path for path in SOURCES if is_state_machine(path)]
    assert {path.stem for path in paths} >= OTHER_STATE_MACHINES | {"lighthouse", "nccl_agreement"}
    for path in paths:
        code = re.sub(r'//.*|(?<!#include )"(\\.|[^"\\\n])*"', "", path.read_text())
        assert not IO.search(code), path
        assert not [name for name in includes(path) if "/driver/" in name], path


def test_actors_and_the_controller_need_no_torch():
    code = (
        "import sys, roost.actor, roost.cli, roost.train._command\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
