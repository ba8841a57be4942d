"""`roost dashboard`, `roost report` and `--tensorboard`. tests/browser looks at the page."""

import collections
import json
import signal

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from logs import ESCAPES, MARKUP, SPELLED_OUT, START, Log, dashboard, get, hostile_log, roost
from roost._common.errors import InputError
from support import Command, Job

SCRIPT = """
import os, sys, torch, roost.ft
model = torch.nn.Linear(1, 1)
replica = roost.ft.Replica(model, shares=2)
for step in replica.steps():
    for share in step.shares():
        share.backward(model.weight.sum())
    step.log(lr=step.number, tokens=10, flops=1, peak_flops=1e6, grad_norm=float("inf"))
    if step.number == 5 and os.environ["ROOST_REPLICA"] == "1" and not os.path.exists("raised"):
        open("raised", "w").close()
        raise ValueError(sys.argv[1])
    if os.path.exists("stop"):
        replica.stop()
"""


def scrape(address):
    families = text_string_to_metric_families(get(address, "/metrics")[1])
    return {
        (s.name, *(value for key, value in s.labels.items() if key != "run")): s.value
        for family in families
        for s in family.samples
    }


def scalars(folder):
    """Reads the scalars as TensorBoard does."""
    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def tracks(path):
    """Returns the names of the events on each track of a trace."""
    names, found, depth = {}, collections.defaultdict(list), collections.Counter()
    for packet in Trace.FromString(path.read_bytes()).packet:
        names[packet.track_descriptor.uuid] = packet.track_descriptor.name
        event = packet.track_event
        depth[event.track_uuid] += event.type == TrackEvent.TYPE_SLICE_BEGIN
        depth[event.track_uuid] -= event.type == TrackEvent.TYPE_SLICE_END
        if event.name:
            found[names[event.track_uuid]].append(event.name)
    assert not any(depth.values())
    return found


def test_a_real_job_is_seen_everywhere_while_it_runs_and_afterwards(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = ("--replicas", 2, "--tensorboard", "--checkpoint-every", 0)
    with Job(tmp_path, "run", *flags, "script.py", MARKUP + ESCAPES) as job:
        job.wait_for(lambda: job.events("run_started"), "its start")
        with dashboard(tmp_path, job.out) as (_, address):
            job.wait_for(lambda: job.events("healed"), "a recovery")
            job.wait_until_whole(2)
            job.wait_for(lambda: "mfu" in scalars(job.out / "tensorboard"), "TensorBoard's files")
            live = scrape(address)
            (tmp_path / "stop").touch()
            job.finish()
            [view] = json.loads(get(address, "/views")[1])
    assert live["roost_status", "running"] == live["roost_faults_total",] == 1
    assert live["roost_replicas", "training"] == live["roost_participants",] == 2
    assert live["roost_tokens_per_second",] > 0 < live["roost_mfu_ratio",]

    steps = len(job.events("step"))
    assert (view["status"], view["step"], view["warnings"]) == ("finished", steps, [])
    assert view["faults"][0]["summary"] == f"ValueError: {MARKUP}{SPELLED_OUT}"
    assert f"fault: replica 1: ValueError: {MARKUP}{SPELLED_OUT}" in job.stdout
    states = ["starting", "training", "dead", "starting", "healing", "training"]
    assert [span[2] for span in view["timeline"][1]["spans"]] == states

    logged = [(event["step"], event["values"]["lr"]) for event in job.events("metrics")]
    assert sorted(logged) == [(step, step) for step in range(1, steps + 1)]
    assert job.events("metrics")[0]["values"]["grad_norm"] is None
    roost("report", job.out, "--format", "tensorboard")  # It has nothing to add.
    assert scalars(job.out / "tensorboard")["lr"] == logged

    roost("report", job.out, "--format", "perfetto")
    trace = tracks(job.out / "trace.pftrace")
    assert (trace["replica 1"], trace["faults"]) == (states, ["exception: replica 1"])
    assert (len(trace["steps"]), trace["recoveries of replica 1"]) == (steps, ["recovery"])


def test_tensorboard_gets_each_value_once_and_forgets_undone_steps(tmp_path):
    log = Log(tmp_path / "run")
    log.steps(4, values={"lr": 1})
    log.append(b'{"time": 1800000004, "event": "metrics", "step": 4, ')
    roost("report", log.folder, "--format", "tensorboard")
    log.append(b'"values": {"late": 1}}\n')
    roost("report", log.folder, "--format", "tensorboard")
    assert scalars(log.folder / "tensorboard")["late"] == [(4, 1)]
    log.resume(2)
    log.steps(1, loss=1.0)
    roost("report", log.folder, "--format", "tensorboard")
    found = scalars(log.folder / "tensorboard")
    assert (found["loss"], found["lr"]) == ([(1, 2), (2, 2), (3, 1)], [(1, 1), (2, 1)])
    other = Log(tmp_path / "other", run_id="other")
    with pytest.raises(InputError, match="holds another run"):
        roost("report", other.folder, "--format=tensorboard", "--out", log.folder / "tensorboard")


def test_tensorboard_files_that_were_removed_are_written_again(tmp_path):
    log = Log(tmp_path / "run")
    log.steps(1)
    roost("report", log.folder, "--format", "tensorboard")
    [file] = (log.folder / "tensorboard").glob("events*")
    file.unlink()
    roost("report", log.folder, "--format", "tensorboard")
    assert scalars(log.folder / "tensorboard")["loss"] == [(1, 2)]


def test_two_resumes_from_one_checkpoint_do_not_overlap_in_a_trace(tmp_path):
    log = Log(tmp_path / "run")
    for count in (10, 2):
        log.steps(count)
        log.resume(6)
    roost("report", log.folder, "--format", "perfetto")
    packets = Trace.FromString((log.folder / "trace.pftrace").read_bytes()).packet
    [track] = (p.track_descriptor.uuid for p in packets if p.track_descriptor.name == "undone")
    times = [p.timestamp / 1e9 - START for p in packets if p.track_event.track_uuid == track]
    assert times == [6, 10, 10, 12]


def test_the_server_answers_only_to_its_own_names_and_serves_no_files(tmp_path):
    with dashboard(tmp_path, hostile_log(tmp_path / "run").folder) as (command, address):
        for host in ("localhost:1234", "LOCALHOST", "[::1]:80"):
            assert get(address, "/metrics", Host=host)[0] == 200
        for host in ("example.test", "localhost.example.test", "example.test@localhost", "", "["):
            assert get(address, "/views", Host=host)[0] == 403
        for path in ("/events.jsonl", "/../run/events.jsonl"):
            assert get(address, path)[0] == 404
        for query in ("steps=1", "steps=2,1", "time=nan,1"):
            assert get(address, f"/views?{query}")[0] == 400
        assert scrape(address)["roost_logged", MARKUP + SPELLED_OUT] == 1
        with pytest.raises(InputError, match=f"cannot listen at {address}"):
            roost("dashboard", tmp_path / "run", "--bind", address)
        command.process.send_signal(signal.SIGINT)
        assert command.finish().stderr == ""


def test_markup_and_escapes_stay_text(tmp_path, capsys):
    log = hostile_log(tmp_path / "\x1b[2J<b>")
    for kind in ("html", "perfetto", "tensorboard"):
        roost("report", log.folder, "--format", kind)
    roost("status", log.folder)
    shown = capsys.readouterr().out
    assert MARKUP + SPELLED_OUT in shown
    assert shown.replace("\n", "").isprintable()
    page = (log.folder / "report.html").read_text()
    assert "<img src=x" not in page
    assert page.count("</script>") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report nowhere", "is not a run folder"),
        ("report loop", "is not a run folder"),
        pytest.param(f"report {'a' * 300}", "cannot read .* too long", id="long name"),
        ("report a --out loop", "cannot write loop"),
        ("dashboard junk", "is not an event log"),
        ("report later", "another version of Roost"),
        ("report a b --format perfetto", "takes one RUN"),
        ("report a --out b", "cannot write b: Is a directory"),
        ("report a --out a/events.jsonl", "names an event log"),
        ("dashboard a --bind 8080", "takes HOST:PORT"),
        ("dashboard a --bind localhost:65536", "takes HOST:PORT"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    a, _, junk, later = (Log(tmp_path / name) for name in ("a", "b", "junk", "later"))
    (tmp_path / "loop").symlink_to("loop")
    junk.path.write_text("step 1\n")
    later.path.write_text(a.path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match=message):
        roost(*arguments.split())


def test_without_its_library_tensorboard_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / "script.py").touch()
    code = "import sys, roost.cli; sys.modules['tensorboard'] = None; roost.cli.main()"
    with Command(tmp_path, "-c", code, "run", "--tensorboard", "script.py") as command:
        assert "[dashboard] extra" in command.finish(2).stderr
    assert not (tmp_path / "runs").exists()
