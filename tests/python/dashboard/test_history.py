"""What is read from an event log: the one model behind the page and the exports."""

import json
import math
import random
import re
import shutil
from array import array

import pytest

from logs import START, Log, dashboard, get, roost
from roost.dashboard._downsampling import Window, downsample_curve, downsample_spans
from roost.dashboard._timeline import Span


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "run")


@pytest.fixture
def address(tmp_path, log):
    """The address of a dashboard that follows the log."""
    with dashboard(tmp_path, log.folder) as (_, address):
        yield address


def views(*folders):
    """Returns the data from which a report draws these runs."""
    roost("report", *folders, "--out", out := folders[0].parent / "report.html")
    return json.loads(re.search('id="views">([^<]*)', out.read_text())[1])


def view(log):
    return views(log.folder)[0]


def live_view(address):
    def refuse(constant):
        raise ValueError(f"a browser cannot parse {constant}")

    status, body = get(address, "/views")
    assert status == 200, body
    [shown] = json.loads(body, parse_constant=refuse)
    return shown


def curves(shown):
    return {curve["name"]: curve["y"] for curve in shown["curves"]}


def timeline(log, replica):
    spans = view(log)["timeline"][replica]["spans"]
    return [(start - START, end - START, state) for start, end, state in spans]


def test_a_log_that_arrives_byte_by_byte_reads_the_same(tmp_path, log, address):
    complete = Log(tmp_path / "complete/run")
    complete.steps(2, values={"lr": 0.5})
    complete.fault(1, cause="é }")
    for byte in complete.path.read_bytes().removeprefix(log.path.read_bytes()):
        log.append(bytes([byte]))
        shown = live_view(address)
    assert shown == view(complete)
    assert (shown["step"], shown["warnings"], shown["status"]) == (2, [], "died")


def test_a_torn_line_is_waited_for_and_then_counted(log):
    log.steps(2)
    log.append(b'{"time": 1, "event": "st')
    assert (view(log)["step"], view(log)["warnings"]) == (2, [])
    log.append(b"\n" + b"x" * (18 << 20) + b"\n" + b"[" * 100_000 + b"\n\x00\xff\n\r\n")
    log.write("from_the_future", size=3)
    log.steps(1)
    shown = view(log)
    assert (shown["step"], shown["events"][0]["event"]) == (3, "from_the_future")
    assert shown["warnings"] == ["Lines of events.jsonl that could not be read: 4."]


def test_no_value_in_any_field_breaks_the_reading(log, address):
    log.steps(3, values={"tokens": 1, "flops": 1, "peak_flops": 1})
    log.fault(1)
    log.start(1)
    log.write("healed", replica=1)
    log.write("checkpoint", step=2)
    log.resume(2)
    log.write("run_stopped", cause="")
    events = list(map(json.loads, log.path.read_text().splitlines()))
    odd = [None, True, -1, 10**400, 1e308, math.nan, "", "1", [], [[]], {}, {"tokens": []}]
    chance = random.Random(0)
    for number in range(300):
        lines = [events[0] | {"run_id": number}]  # So the dashboard sees that it is another log.
        for event in events:
            key = chance.choice([key for key in event if key != "format"])
            lines.append(event | {key: chance.choice(odd)} if chance.random() < 0.3 else event)
        log.path.write_text("\n".join(map(json.dumps, lines)))
        assert live_view(address)["read"] == 1
        assert get(address, "/metrics")[0] == 200


def test_a_new_run_in_the_same_folder_takes_the_old_ones_place(log, address):
    log.steps(3)
    assert live_view(address)["step"] == 3
    shutil.rmtree(log.folder)
    assert live_view(address)["step"] == 3
    Log(log.folder, run_id="other").steps(9, loss=1.0)
    assert curves(live_view(address))["loss"] == [1.0] * 9


def test_a_log_that_is_replaced_by_one_with_the_same_start_is_read_again(log, address):
    log.steps(9)
    assert curves(live_view(address))["loss"] == [2.0] * 9
    log.path.write_text(log.path.read_text().replace("2.0", "1.25"))
    shown = live_view(address)
    assert (curves(shown)["loss"], shown["warnings"]) == ([1.25] * 9, [])


def test_a_log_of_another_version_is_refused_until_it_is_replaced(log, address):
    known = log.path.read_bytes()
    log.write("run_started", format=2)
    for _ in range(2):
        status, reason = get(address, "/views")
        assert status == 500
        assert "run: the event log is from another version" in reason
    log.path.write_bytes(known)
    assert live_view(address)["status"] == "died"


def test_lone_surrogates_are_escaped_and_other_text_is_kept(log):
    log.fault(1, cause="\udcff \\udcff \\\udcff \ud83d \N{GRINNING FACE}")
    expected = r"\udcff \udcff \\udcff \ud83d " + "\N{GRINNING FACE}"
    assert view(log)["faults"][0]["summary"] == expected


def test_a_line_that_nests_too_deeply_is_counted(log):
    log.append(b'{"time": 1, "event": "fault", "host": ' + b"[" * 1010 + b"]" * 1010 + b"}\n")
    assert view(log)["warnings"] == ["Lines of events.jsonl that could not be read: 1."]


def test_names_that_are_escaped_alike_are_one_series(log, address):
    log.steps(1, values={"a\x1b": 1, r"a\x1b": 2})
    assert get(address, "/metrics")[1].count("roost_logged{") == 1


def test_a_recovery_has_its_timeline_and_its_cost(log):
    log.steps(10)
    log.fault(1, after=0.5)
    log.start(1, after=0.25)
    log.steps(1, seconds=1.25)  # It had sent its work before it died.
    log.write("joining", replica=1)
    log.steps(2, seconds=2, replicas=[0])
    log.write("healed", replica=1)
    log.steps(4)
    log.write("run_finished")
    assert timeline(log, 1) == [
        (0, 1, "starting"),
        (1, 10.5, "training"),
        (10.5, 10.75, "dead"),
        (10.75, 12, "starting"),
        (12, 16, "healing"),
        (16, 20, "training"),
    ]
    shown = view(log)
    [fault] = shown["faults"]
    assert (fault["cost"], fault["recovered"] - START, fault["step"]) == (3, 17, 10)
    assert shown["goodput"] == pytest.approx(16 / 19)
    assert shown["participants"]["y"] == [0, 2, 1, 2, 0]


def test_a_frozen_replica_is_dead_from_its_last_heartbeat(log):
    log.steps(10)
    log.fault(1, after=5, kind="silent")
    assert timeline(log, 1)[-1] == (10, 15, "dead")
    assert view(log)["faults"][0]["cost"] == 4  # So far.


def test_faults_that_overlap_share_their_cost(log):
    log.steps(10)
    log.fault(None, role="lighthouse")
    log.fault(None, role="host")
    log.steps(1, seconds=7)
    assert [(f["victim"], f["cost"]) for f in view(log)["faults"]] == [
        ("host node", 3),
        ("lighthouse", 3),
    ]


def test_smaller_elastic_batches_are_a_cost(log):
    log.steps(10)
    log.fault(1)
    log.steps(4, replicas=[0], shares=[0])
    assert view(log)["lost"] == 2


def test_steps_that_a_sync_logs_together_are_timed_together(log):
    def sync(seconds, replicas):
        log.steps(1, seconds, digest=..., replicas=replicas)
        log.steps(9, 0.001, digest=..., replicas=replicas)

    for _ in range(4):
        sync(10, [0, 1])
    log.fault(1)
    sync(13, [0])
    log.write("healed", replica=1)
    sync(10, [0, 1])
    assert view(log)["lost"] == pytest.approx(3, abs=0.01)


def test_a_recovery_is_seen_among_syncs_that_follow_each_other_closely(log):
    log.steps(200, 0.02, digest=...)
    log.fault(1)
    log.steps(1, 1.02, digest=..., replicas=[0])
    log.write("healed", replica=1)
    log.steps(200, 0.02, digest=...)
    log.write("run_finished")
    [fault] = view(log)["faults"]
    assert fault["cost"] == pytest.approx(1, abs=0.01)
    assert fault["recovered"] - fault["time"] < 1.6


def test_what_follows_the_last_step_is_no_cost_of_a_replica_that_never_came_back(log):
    log.steps(10)
    log.fault(1)
    log.steps(5, seconds=2, replicas=[0])
    log.write("run_finished", after=60)
    assert view(log)["lost"] == 5


def test_a_checkpoint_that_a_resume_has_passed_over_is_not_the_newest(log):
    log.steps(10)
    log.write("checkpoint", step=10)
    log.resume(5)
    assert view(log)["checkpoint"] == 5


def test_a_resume_undoes_steps_and_their_numbers(log):
    log.steps(10, values={"lr": 1})
    log.fault(0)
    log.fault(1)
    log.resume(6)
    log.steps(1, loss=1.0, values={"lr": 2})
    shown = view(log)
    assert curves(shown) == {"loss": [2.0] * 6 + [1.0], "lr": [1] * 6 + [2]}
    assert [fault["cost"] for fault in shown["faults"]] == [2, 2]


def test_the_time_between_two_commands_is_no_part_of_the_run(log):
    log.steps(5)
    log.time += 1000
    log.launch()
    log.resume(5)
    log.steps(5)
    assert [span[:2] for span in timeline(log, 0)] == [(0, 1), (1, 5), (1005, 1006), (1006, 1010)]
    assert view(log)["goodput"] == 1


@pytest.mark.parametrize(("sync", "digest", "whole"), [("step", "0", 1), ("diloco", ..., 2)])
def test_rates_are_derived_and_mfu_needs_the_peak(tmp_path, sync, digest, whole):
    log = Log(tmp_path / "run", sync=sync)
    log.steps(3, seconds=2, digest=digest, values={"tokens": 100, "flops": 40})
    assert curves(view(log))["tokens_per_second"][-1] == 50 * whole
    assert "mfu" not in curves(view(log))
    log.steps(3, seconds=2, digest=digest, values={"flops": 40, "peak_flops": 100})
    assert curves(view(log))["mfu"][-1] == pytest.approx(0.1 * whole)


def test_downsampling_keeps_every_spike_and_what_is_not_finite():
    steps, values = array("q", range(1_000_003)), array("d", [1.0]) * 1_000_003
    values[123_457], values[123_458], values[1_000_001], values[5] = 9, -9, 7, math.nan
    curve = downsample_curve(steps, values, Window(), 500)
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(points) <= 1002
    assert {123_457: 9, 123_458: -9, 1_000_001: 7, 1_000_002: 1}.items() <= points.items()
    assert curve["non_finite"] == [5]
    assert downsample_curve(steps, values, Window(10, 12), 500)["x"] == [9, 10, 11, 12, 13]


def test_downsampling_a_timeline_keeps_its_worst_state():
    spans = [Span(t, t + 1, "healing" if t % 2 else "training") for t in range(1000)]
    spans[550] = Span(550, 551, "dead")
    assert downsample_spans(spans, Window(), 10) == [
        (0, 500, "healing"),
        (500, 600, "dead"),
        (600, 1000, "healing"),
    ]


def test_runs_of_one_name_are_told_apart(tmp_path):
    paths = [Log(tmp_path / name).path for name in ("a/run", "b/run")]
    assert [shown["name"] for shown in views(*paths, paths[0].parent)] == ["a/run", "b/run"]
