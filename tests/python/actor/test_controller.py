"""Whole actor programs: how they end, and what they leave behind."""

import gzip
import os
import signal
import zipfile

import pytest

from support import PATIENCE, Command, wait_for

PROGRAM = """
import os, subprocess, sys, threading
from roost.actor import Actor, context, endpoint, shutdown_context, this_host

class Parent(Actor):
    @endpoint
    def start_daemon(self):
        subprocess.Popen(["sleep", "600"], start_new_session=True)

    @endpoint
    def hang(self):
        threading.Event().wait()

    @endpoint
    def keep(self, value):
        self.kept = value
        return value

    def __cleanup__(self, error):
        print(f"cleanup of {context().actor_instance.rank.rank}:", getattr(self, "kept", None))

    @endpoint
    def crash(self):
        os._exit(9)

parents = this_host().spawn_procs({"n": 3}).spawn("parents", Parent)
parents.start_daemon.call().get()
"""
WAIT = "print('ready', flush=True); parents.hang.call().get()"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_a_signal_to_the_controller(tmp_path, number):
    code = f"import signal; signal.signal(2, signal.default_int_handler)\n{PROGRAM}{WAIT}"
    with Command(tmp_path, "-c", code) as command:
        wait_for(lambda: "ready" in command.stdout)
        assert len(command.processes()) == 9  # With the agent, the template and the daemons.
        os.killpg(command.process.pid, number)
        assert command.process.wait(PATIENCE) == -number
        wait_for(lambda: not command.processes())


def test_a_forked_child_neither_ends_the_job_nor_keeps_it_alive(tmp_path):
    forks = (
        "if os.fork() == 0: sys.exit()\nos.wait()\nif os.fork() == 0: threading.Event().wait()\n"
    )
    code = f"{PROGRAM}{forks}parents.start_daemon.call().get(); {WAIT}"
    with Command(tmp_path, "-c", code) as command:
        wait_for(lambda: "ready" in command.stdout)
        command.process.kill()
        wait_for(lambda: len(command.processes()) == 1)


def test_exit_with_calls_in_flight_is_clean(tmp_path):
    code = f"{PROGRAM}threading.Thread(target=parents.hang.call().get, daemon=True).start()"
    with Command(tmp_path, "-c", f"{code}; sys.exit(3)") as run:
        assert "Fatal" not in run.finish(3).stderr


def test_an_unhandled_failure_ends_the_program_with_its_report(tmp_path):
    code = f"{PROGRAM}parents.slice(n=2).crash.broadcast(); threading.Event().wait()"
    with Command(tmp_path, "-c", code) as command:
        assert command.process.wait(PATIENCE) != 0
        assert "Rank 2 of the mesh 'parents' has failed" in command.stderr
        assert not command.processes()


def test_a_killed_controller_leaves_no_file_or_shared_memory(tmp_path):
    code = f"{PROGRAM}import numpy; parents.keep.call(numpy.ones(1 << 20)).get(); {WAIT}"

    (scratch := tmp_path / "scratch").mkdir()
    with Command(tmp_path, "-c", code, env={"TMPDIR": str(scratch)}) as command:
        wait_for(lambda: "ready" in command.stdout)
        sockets = [
            each for process in command.processes() for each in process.net_connections("all")
        ]
        assert not [each for each in sockets if each.laddr]  # Nothing listens, or has a name.
        shared = {
            m.path for p in command.processes() for m in p.memory_maps() if "roost-m" in m.path
        }
        assert [path.startswith("/memfd:") for path in shared] == [True]  # It has no file either.
        command.process.kill()
        wait_for(lambda: not command.processes())
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("ending", ["", "shutdown_context().get(); print('down')"])
def test_at_the_end_actors_finish_their_messages_and_clean_up(tmp_path, ending):
    with Command(tmp_path, "-c", f"{PROGRAM}parents.keep.broadcast('kept'); {ending}") as command:
        printed = command.finish().stdout
    assert all(f"cleanup of {rank}: kept" in printed for rank in range(3))
    assert printed.endswith("down\n") == bool(ending)


@pytest.mark.parametrize(
    ("at_exit", "last_line", "status", "text"),
    [
        ("parents.keep.broadcast(Unlucky())", "", 1, "ValueError: invalid literal"),
        ("parents.crash.broadcast()", "", 1, "exited with status 9"),
        ("parents.crash.broadcast()", "sys.exit(4)", 4, "exited with status 9"),
        ("parents.hang.broadcast()", "configure(process_exit_timeout='1s')", 0, "killed actors"),
    ],
)
def test_what_goes_wrong_at_the_end_is_reported(tmp_path, at_exit, last_line, status, text):
    extra = (
        "from roost.config import configure\n"
        "class Unlucky:\n    def __reduce__(self): return int, ('stopped',)\n"
        # So that the failure is sure to come once the program has ended.
        "import atexit; atexit.register(lambda: %s)\n"
    )
    with Command(tmp_path, "-c", PROGRAM + extra % at_exit + last_line) as command:
        assert text in command.finish(status).stderr


def test_a_class_that_comes_back_keeps_its_own_globals(tmp_path):
    code = (
        "SCALE = 1\nclass Config:\n    def scale(self): return SCALE\n"
        "assert type(parents.keep.call(Config()).get().get(0)) is Config\n"
        "SCALE = 2\nassert Config().scale() == 2"
    )
    with Command(tmp_path, "-c", PROGRAM + code) as command:
        command.finish()


WRITERS = """
import atexit, ctypes, gzip, signal, time, zipfile

class Log:
    def __init__(self, name, is_stuck=False):
        self.file, self.is_stuck = gzip.open(f"{name}.gz", "wt"), is_stuck
        self.file.write("begun")

    def __del__(self):
        time.sleep(600 if self.is_stuck else 0.1)
        self.file.write(" and ended")

class Writer(Actor):
    def __init__(self, is_stuck=False):
        self.log = Log("attribute")
        sys.kept = Log("global", is_stuck), open("plain", "w"), zipfile.ZipFile("zip", "w")
        sys.kept[1].write("plain")
        sys.kept[2].writestr("entry", "")
        library = ctypes.CDLL(None)
        library.fopen.restype = ctypes.c_void_p
        library.fputs(b"native", ctypes.c_void_p(library.fopen(b"native", b"w")))
        atexit.register(lambda: print("atexit ran"))
"""
SPAWN = "procs = this_host().spawn_procs(); procs.spawn('writer', Writer{}).initialized.get()\n"
FAULT = "parents.slice(n=2).crash.broadcast(); threading.Event().wait()"
IGNORE = "signal.signal(signal.SIGINT, signal.SIG_IGN)\n"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (SPAWN.format("") + "procs.stop().get(); os._exit(0)", 0),
        (SPAWN.format(""), 0),
        (SPAWN.format("") + IGNORE + FAULT, 1),
        ("writer = Writer()\n" + IGNORE + FAULT, 1),
    ],
    ids=["stop", "end", "proc at a fault", "controller at a fault"],
)
def test_finalizers_run_and_nothing_buffered_is_lost(tmp_path, code, status):
    patient = f"from roost.config import configure; configure(process_exit_timeout='{PATIENCE}s')"
    with Command(tmp_path, "-c", f"{PROGRAM}{WRITERS}{patient}\n{code}") as command:
        assert command.process.wait(PATIENCE) == status, command.stderr
        assert "atexit ran" in command.stdout or "os._exit" in code
    # A main thread that runs on could still use the logs, so only their files are closed.
    text = b"begun" if code.startswith("writer") else b"begun and ended"
    for name in ("attribute", "global"):
        assert gzip.decompress((tmp_path / f"{name}.gz").read_bytes()) == text
    assert [(tmp_path / name).read_text() for name in ("plain", "native")] == ["plain", "native"]
    assert zipfile.is_zipfile(tmp_path / "zip")


THREADS = """
class Buffer:
    def __init__(self, name):
        self.name = name

    def __iter__(self):
        return self

    def __next__(self):
        return 0

    def __del__(self):
        open(f"freed-{self.name}", "w").close()

def touch():
    return sys.named

def prefetch(local, has_begun):
    for _ in Buffer("temporary"):
        has_begun.set()
        time.sleep(600)
        touch()

class Loader(Actor):
    def __init__(self):
        sys.named, sys.local, sys.idle = Buffer("named"), Buffer("local"), Buffer("idle")
        threading.Thread(target=prefetch, args=(sys.local, begun := threading.Event())).start()
        begun.wait()

procs = this_host().spawn_procs()
procs.spawn("loader", Loader).initialized.get()
procs.stop().get()
"""


def test_what_a_daemon_thread_can_reach_is_not_finalized(tmp_path):
    with Command(tmp_path, "-c", f"{PROGRAM}import time{THREADS}") as command:
        command.finish()
    assert [path.name for path in tmp_path.glob("freed-*")] == ["freed-idle"]


@pytest.mark.parametrize(
    ("code", "status"),
    [(SPAWN.format(", True"), 0), ("atexit.register(time.sleep, 600)\n" + IGNORE + FAULT, 1)],
    ids=["proc", "controller"],
)
def test_a_stuck_finalizer_leaves_no_process_behind(tmp_path, code, status):
    hasty = "from roost.config import configure; "
    hasty += "configure(process_exit_timeout='1s', stop_actor_timeout='0s')"
    with Command(tmp_path, "-c", f"{PROGRAM}{WRITERS}{hasty}\n{code}") as command:
        command.finish(status)
