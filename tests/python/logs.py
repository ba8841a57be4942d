"""Made-up event logs whose every figure is known, and a real dashboard to show them."""

import contextlib
import http.client
import json
import re

from roost.cli._main import commands
from support import PATIENCE, Command, wait_for

START = 1_800_000_000
MARKUP = '</script><!--<img src=x onerror="document.title=1"><a href="x">&amp;</a>%{x}[red]'
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b\r\u202e\udcff"
SPELLED_OUT = r"\x1b]0;title\x07\x1b[2J\x9b\r\u202e\udcff"


class Log:
    """Writes an event log. Its clock moves only by the `after` and `seconds` that are given."""

    def __init__(self, folder, replicas=2, **settings):
        folder.mkdir(parents=True)
        self.folder, self.path = folder, folder / "events.jsonl"
        self.time, self.step, self.replicas = START, 0, list(range(replicas))
        self.launch(**settings)

    def launch(self, **settings):
        settings = {"run_id": "id", "silence_timeout": 5, **settings}
        self.write("run_started", format=1, replicas=len(self.replicas), **settings)
        for replica in self.replicas:
            self.start(replica)

    def write(self, event, after=0, **fields):
        self.time += after
        self.append(json.dumps({"time": self.time, "event": event, **fields}).encode() + b"\n")

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def start(self, replica, after=0, host="node"):
        self.write("proc_started", after, role="trainer", host=host, pid=9, replica=replica, rank=0)

    def steps(self, count=1, seconds=1, values=None, **fields):
        usual = {"loss": 2.0, "replicas": self.replicas, "shares": [0, 1], "digest": "0"}
        fields = {key: value for key, value in (usual | fields).items() if value is not ...}
        for _ in range(count):
            self.step += 1
            self.write("step", seconds, step=self.step, weight=1, **fields)
            if values:
                self.write("metrics", step=self.step, values=values)

    def fault(self, replica, after=0, **fields):
        usual = {"role": "trainer", "kind": "crash", "cause": "killed", "host": "node"}
        self.write("fault", after, replica=replica, **usual | fields)

    def resume(self, step, after=0):
        self.write("resumed", after, step=step)
        self.step = step


def hostile_log(folder):
    """Writes a log that has markup and escapes wherever a log has text."""
    text = MARKUP + ESCAPES
    log = Log(folder, script=text, **{text: 1})
    log.start(0, host=text)
    log.steps(3, values={text: 1, "__proto__": 2, "constructor": 3})
    log.fault(1, cause=f"Traceback\n{text}", kind=text, host=text, stack=text, role=text)
    log.write(text, note=text)
    log.steps(3)
    log.write("run_stopped", cause=text)
    return log


def roost(*arguments):
    """Runs a command in this process. Its InputError comes through as it is."""
    commands.main([*map(str, arguments)], standalone_mode=False)


@contextlib.contextmanager
def dashboard(folder, *runs):
    """Runs `roost dashboard`, and yields the command and its address."""
    with Command(folder, "-m", "roost", "dashboard", "--bind", "127.0.0.1:0", *runs) as command:

        def address():
            assert command.process.poll() is None, command.stderr
            return re.search(r"http://(127\.0\.0\.1:\d+)/metrics", command.stdout)

        yield command, wait_for(address, "the dashboard's address")[1]


def get(address, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
