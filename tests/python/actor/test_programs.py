"""Programs as users write and start them: examples, Monarch's imports, notebooks, editors."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import BUILD, PATIENCE, REPOSITORY, Command


@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("supervised_workers", "[0, 1, 4, 9]"),
        ("restarts", "steps taken by each rank: [3, 1, 3]"),
        ("pipeline", "sum of squares: 285"),
        ("parameter_server", "learned slope: 3.0"),
        ("two_hosts", "8 procs on 2 hosts"),
    ],
)
def test_an_example_runs(tmp_path, name, last_line):
    with Command(tmp_path, REPOSITORY / f"examples/{name}.py") as command:
        assert command.finish().stdout.splitlines()[-1] == last_line


MONARCH_PROGRAM = """
import subprocess, sys
import monarch, monarch.actor, roost.actor
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch._src.actor.actor_mesh import ActorMesh
from monarch.actor import Actor, endpoint, this_host
from monarch.config import configured
from monarch.spmd import setup_torch_elastic_env
from monarch.tools.network import AddrType

class Child(Actor):
    @endpoint
    def look(self):
        from monarch.actor import current_rank
        return current_rank().rank

    @endpoint
    def die(self):
        sys.exit()

assert monarch.actor is roost.actor and roost.actor.__spec__.name == "roost.actor"
monarch.actor.unhandled_fault_hook = lambda failure: None
children = this_host().spawn_procs({"gpus": 2}).spawn("children", Child)
assert isinstance(children, ActorMesh)
assert isinstance(children.die.call().exception(), SupervisionError)
print(list(this_host().spawn_procs({"gpus": 2}).spawn("c", Child).look.call().get().values()))
subprocess.run([sys.executable, "-c", "from monarch.actor import Actor"], check=True)
for name in ("monarch.no_such_thing", "monarch.tools.commands"):
    try:
        __import__(name)
    except (ImportError, NotImplementedError) as error:
        print(error)
sys.exit(int(sys.argv[1]))
"""


def test_a_monarch_program_runs_under_compat(tmp_path):
    (tmp_path / "program.py").write_text(MONARCH_PROGRAM)
    arguments = ("-m", "roost", "compat", "--", sys.executable, "program.py", "7")
    with Command(tmp_path, *arguments) as command:
        ranks, missing, unsupported = command.finish(7).stdout.splitlines()
    assert (ranks, "No module named" in missing, "TorchX" in unsupported) == ("[0, 1]", True, True)
    with Command(tmp_path, "-m", "roost", "compat", "no-such-program") as command:
        assert "cannot run 'no-such-program'" in command.finish(2).stderr


MONARCH_NAMES = """
import logging, os, monarch
from monarch import Extent, Shape, configured
from monarch._src.actor.actor_mesh import Instance, configure
from monarch._src.actor.telemetry import TracingForwarder, log_with_tracing
from monarch._src.job.process import ProcessJob
from monarch._src.job.kubernetes import ImageSpec
from monarch._src.rdma.rdma import RDMABuffer
from monarch.actor import Actor, endpoint, span, this_host
from monarch.actor.concurrent import concurrent_endpoint
from monarch.config import Encoding
from monarch.job import MeshAdminConfig, TelemetryConfig, exec_command
from monarch.job.kubernetes import KubeConfig
from monarch.rdma import RDMAReadTransferWarning
from monarch.tools.network import get_sockaddr
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

class Echo(Actor):
    @endpoint
    def echo(self, value, shape: Shape | None = None): return value

configure(default_encoding=Encoding.Json)
echo, config = this_host().spawn_procs().spawn("echo", Echo), TelemetryConfig(dashboard_port=0)
assert echo.echo.call_one(config).get() == config
assert os.fspath(KubeConfig.from_path("/config")) == "/config"
assert get_sockaddr("127.0.0.1", 80) == "127.0.0.1:80"

trace.set_tracer_provider(TracerProvider())
(log := logging.getLogger("program")).addHandler(TracingForwarder())
with span("work") as work:
    log.warning("one %s", "warning")
    log_with_tracing(logging.DEBUG, "two %s", "words")
assert [event.name for event in work.events] == ["one warning", "two words"]

words = ["sh", "-c", "echo $WORD; exit 3"]
status = exec_command(this_host(), words, {"WORD": "hi"}, output_dir="out", per_host={"n": 2})
assert status.get() == 3
assert open("out/stdout.txt").read() == "hi\\nhi\\n"
Shape([], None)
"""


def test_compat_has_the_names_that_monarchs_programs_import(tmp_path):
    with Command(
        tmp_path, "-m", "roost", "compat", "--", sys.executable, "-c", MONARCH_NAMES
    ) as run:
        lines = run.finish(1).stderr.splitlines()
    assert lines[0] == "one warning"
    assert lines[-1].startswith("NotImplementedError: Roost does not have Shape")


def test_a_notebook_spawns_awaits_shows_output_and_survives_a_fault(tmp_path):
    from jupyter_client.manager import KernelManager

    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    shown = []

    def note(message):
        shown.append(message["content"].get("text", ""))

    def run(cell):
        reply = client.execute_interactive(cell, output_hook=note, timeout=PATIENCE)["content"]
        assert reply["status"] == "ok", reply

    def wait_until_shown(text):
        while text not in "".join(shown):
            note(client.get_iopub_msg(timeout=PATIENCE))

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        run("import os\nfrom roost.actor import *\nprocs = this_host().spawn_procs({'n': 2})")
        for version in (1, 2):
            run(
                "class Greeter(Actor):\n"
                "    @endpoint\n"
                f"    def greet(self): print('version {version}'); return os.getpid()\n"
                "pids = await procs.spawn('greeters', Greeter).greet.call()"
            )
            wait_until_shown(f"] version {version}")
        run("print('pid', pids.get(0))")
        subprocess.run(["kill", "-9", re.search(r"pid (\d+)", "".join(shown))[1]], check=True)
        wait_until_shown("Unhandled failure")
        run("await this_host().spawn_procs().spawn('fresh', Greeter).greet.call_one()")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()


TYPED_PROGRAM = """
from roost.actor import Actor, Port, concurrent_endpoint, endpoint, this_host

class Counter(Actor):
    @endpoint
    def add(self, amount: int) -> int: return amount
    @concurrent_endpoint(instrument=False)
    async def name(self) -> str: return ""
    @endpoint(explicit_response_port=True)
    def later(self, port: Port[bytes], size: int) -> None: ...

counters = this_host().spawn_procs().spawn("counters", Counter).flatten("all")
reveal_type(counters.add.call(1).get().item())
reveal_type(counters.slice(all=0).name.call_one().get())
reveal_type(counters.later.choose(size=1).get())
counters.add.broadcast("one")
"""


def test_a_type_checker_follows_endpoints(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED_PROGRAM)
    arguments = ("-m", "mypy", "--follow-imports=silent", "--no-site-packages", "typed.py")
    with Command(tmp_path, *arguments, env={"MYPYPATH": str(REPOSITORY / "python")}) as command:
        report = command.finish(1).stdout
    assert re.findall(r'Revealed type is "(?:builtins\.)?(.*)"', report) == ["int", "str", "bytes"]
    assert re.findall(r"typed.py:(\d+): error", report) == ["16"]


def test_the_cpp_example_builds_outside_the_tree(tmp_path):
    def cmake(*arguments):
        subprocess.run(["cmake", *map(str, arguments)], check=True, cwd=tmp_path)

    cmake("--install", BUILD, "--component", "cpp", "--prefix", tmp_path / "usr")
    shutil.copytree(REPOSITORY / "examples/cpp", tmp_path / "example")
    cmake("-S", "example", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'usr'}")
    cmake("--build", "build")
    done = subprocess.run([tmp_path / "build/counters"], capture_output=True, text=True, check=True)
    before, error, after = done.stdout.splitlines()
    assert (before.split(), after.split()) == (
        ["110", "111", "112", "113"],
        ["110", "111", "102", "113"],
    )
    assert "exited with status 112" in error


def test_a_python_without_the_newer_calls_of_os_will_do(tmp_path):
    """Conda's builds lack them, although the kernel has them."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfor name in ('pidfd_open', 'memfd_create'): vars(os).pop(name, None)"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    with Command(tmp_path, "-m", "roost", "doctor", env=env) as doctor:
        report = doctor.finish().stdout
    assert "free in /dev/shm" in report
    assert ("pidfd_open" in report) != _kernel_has_pidfds()
    with Command(tmp_path, REPOSITORY / "examples/restarts.py", env=env) as command:
        command.finish()


def _kernel_has_pidfds():
    if (descriptor := ctypes.CDLL(None).syscall(434, os.getpid(), 0)) >= 0:
        os.close(descriptor)
    return descriptor >= 0
