import re
import subprocess
import sys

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
    "heal",
    "replica",
    "api",
    "bindings",
]
SOURCES = sorted((REPOSITORY / "src").rglob("*.?pp"))
STATE_MACHINES = ["lighthouse", "lighthouse_decisions", "member", "roster", "plan", "view"]


def includes(path):
    return re.findall(r'#include [<"](.*)[>"]', path.read_text())


def test_a_layer_includes_only_those_above_it():
    assert {path.parent.name for path in SOURCES} == set(LAYERS)
    for path in SOURCES:
        below = LAYERS[LAYERS.index(path.parent.name) + 1 :]
        assert not [name for name in includes(path) if name.split("/")[0] in below], path


def test_asio_and_python_stay_in_their_places():
    for path in SOURCES:
        names = " ".join(includes(path))
        assert "boost/asio" not in names or path.name == "event_loop.cpp", path
        assert "nanobind" not in names or path.parent.name == "bindings", path


def test_the_public_headers_need_only_the_standard_library():
    for path in (REPOSITORY / "include").rglob("*.hpp"):
        assert all(name.startswith("roost/") or name.isidentifier() for name in includes(path)), (
            path
        )


def test_the_protocol_has_no_clock_thread_or_socket():
    paths = [p for p in SOURCES if p.parent.name == "quorum" and p.stem in STATE_MACHINES]
    assert len(paths) == 11
    for path in paths:
        assert not re.search(r"Clock::now|mutex|thread>|EventLoop|Link|random", path.read_text())


def test_actors_and_the_controller_need_no_torch():
    code = (
        "import sys, roost.actor, roost.cli, roost.train._command\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
