"""What procs print, as the controller shows it."""

import os

import psutil

from support import Command, wait_for

PRELUDE = """
import asyncio, logging, os, sys, threading
from roost.actor import Actor, current_rank, endpoint, this_host
from roost.config import configure

class Runner(Actor):
    @endpoint
    def run(self, function):
        function(self)

def spawn(count):
    global procs
    procs = this_host().spawn_procs({"n": count}, name="w")
    return procs.spawn("runners", Runner)
"""


def run(folder, code, status=0):
    with Command(folder, "-c", PRELUDE + code) as command:
        return command.finish(status)


def test_lines_are_labelled_and_merged(tmp_path):
    done = run(
        tmp_path,
        """
def speak(self):
    print("same")
    print("own", current_rank().rank)
    os.system("echo from a child >&2")
    os.write(1, b"10%\\r100%\\r\\n\\xff\\x1b[2J\\tunfinished")

runners = spawn(3)
asyncio.run(procs.logging_option(stream_to_client=True, aggregate_window_sec=600))
runners.run.broadcast(speak)
""",
    )
    lines = done.stdout.splitlines()
    assert {"[w 0-2] same", "[w 0] own 0", "[w 1] own 1", "[w 2] own 2"} <= set(lines)
    assert lines[-1].endswith("] \\xff\\x1b[2J\tunfinished")
    assert "10%\r" not in done.stdout
    assert "from a child" in done.stderr


def test_no_line_is_lost_or_reordered(tmp_path):
    code = "spawn(2).run.call(lambda _: [print(i, os.getpid()) for i in range(50000)]).get()"
    lines = run(tmp_path, code).stdout.splitlines()
    for rank in (0, 1):
        own = [int(line.split()[2]) for line in lines if line.startswith(f"[w {rank}]")]
        assert own == list(range(50_000))


def test_last_words_come_before_the_report_of_a_crash(tmp_path):
    code = (
        "spawn(1).run.broadcast(lambda self: (os.write(2, b'last words'), os.abort()))\n"
        "threading.Event().wait()"
    )
    with Command(tmp_path, "-c", PRELUDE + code) as command:
        assert command.process.wait() != 0
    assert command.stderr.index("[w 0] last words") < command.stderr.index("SIGABRT")


def test_forwarding_can_be_turned_off(tmp_path):
    done = run(
        tmp_path,
        """
runners = spawn(1)
runners.run.call(lambda self: self.logger.info("hidden")).get()
asyncio.run(procs.logging_option(level=logging.INFO))
runners.run.call(lambda self: (print("kept"), self.logger.info("shown"))).get()
configure(enable_log_forwarding=False)
spawn(1).run.call(lambda self: print("never sent")).get()
asyncio.run(procs.logging_option(stream_to_client=True))
asyncio.run(procs.logging_option(level=256))
""",
        status=1,
    )
    assert done.stdout == "kept\nnever sent\n"
    assert "hidden" not in done.stderr
    for text in ("Runner:shown", "without enable_log_forwarding", "Invalid logging level"):
        assert text in done.stderr


def test_a_proc_waits_while_the_controller_cannot_print(tmp_path):
    code = "spawn(1).run.call(lambda self: [print(i, 'x' * 1000) for i in range(100_000)]).get()"
    reading, writing = os.pipe()
    with (
        Command(tmp_path, "-c", PRELUDE + code, stdout=writing) as command,
        os.fdopen(reading, "rb") as pipe,
    ):
        os.close(writing)

        def written():
            return max(process.io_counters().write_chars for process in command.processes())

        def all_asleep():
            before = written()
            idle = all(p.cpu_percent(0.1) == 0 for p in map(psutil.Process, pids()))
            return idle and written() == before > 10_000_000

        def pids():
            return [process.pid for process in command.processes()]

        wait_for(all_asleep)
        assert written() < 40_000_000
        assert sum(1 for _ in pipe) == 100_000
        command.finish()
