"""The dashboard on a run of a million steps, against one of ten thousand. Needs Chromium."""

from __future__ import annotations

import json
import random
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from figures import Figure, seconds_of, timed, verdict
from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from roost.dashboard._page import report_of
from roost.dashboard._run import open_runs
from roost.dashboard._server import Dashboard

SHORT, LONG = 10_000, 1_000_000
REPLICAS, STEPS_BETWEEN_FAULTS = 8, 2500
# This waits for a further frame after the drawing, so that painting counts.
AWAIT_DRAWN = """const done = arguments[0];
(function look() {
  requestAnimationFrame(document.body.dataset.status ? () => setTimeout(done) : look);
})();"""
ZOOM = """page.steps = [arguments[0], arguments[1]];
poll().then(() => requestAnimationFrame(() => setTimeout(arguments[2])));"""


def write_log(folder: Path, steps: int) -> None:
    """Writes a made-up log with all the metrics that `roost train` logs."""
    folder.mkdir()
    chance, now = random.Random(0), 1.8e9
    with (folder / "events.jsonl").open("w") as log:

        def write(event: str, **fields: object) -> None:
            print(json.dumps({"time": now, "event": event, **fields}), file=log)

        write("run_started", format=1, run_id="bench", replicas=REPLICAS, steps=steps)
        for step in range(1, steps + 1):
            victim, phase = step // STEPS_BETWEEN_FAULTS % REPLICAS, step % STEPS_BETWEEN_FAULTS
            is_away = 1000 <= phase < 1010
            if phase == 1000:
                write("fault", role="trainer", replica=victim, kind="crash", cause="SIGKILL")
            elif phase == 1001:
                write("proc_started", role="trainer", host="a", pid=step, replica=victim, rank=0)
                write("joining", replica=victim)
            elif phase == 1010:
                write("healed", replica=victim, step=step)
            now += chance.gauss(1, 0.02) + is_away
            loss = 2 + 8 * step**-0.3 + chance.gauss(0, 0.05) + 3 * (chance.random() < 1e-5)
            replicas = [each for each in range(REPLICAS) if not is_away or each != victim]
            shares = list(range(8 * step - 8, 8 * step))
            write("step", step=step, loss=loss, replicas=replicas, shares=shares, digest="0" * 16)
            values = {"grad_norm": chance.lognormvariate(0, 0.2), "lr": 3e-4 * (1 - step / steps)}
            values |= {"tokens": 4e6, "flops": 4e15, "peak_flops": 1e15, "memory": 6e10}
            write("metrics", step=step, values=values)
        write("run_finished", steps=steps)


def measure(browser: webdriver.Chrome, folder: Path, steps: int) -> dict[str, Figure]:
    def parse() -> None:
        with (folder / "events.jsonl").open("rb") as lines:
            for line in lines:
                json.loads(line)

    def show(url: str) -> None:
        browser.get(url)
        browser.execute_async_script(AWAIT_DRAWN)

    def zoom() -> None:
        start = random.randrange(steps // 2)
        browser.execute_async_script(ZOOM, start, start + steps // 2)

    write_log(folder, steps)
    runs = open_runs([str(folder)])
    times = {"json.loads alone": Figure([seconds_of(parse)])}
    times["first reading"] = Figure([seconds_of(runs[0].catch_up)])
    (report := folder / "report.html").write_bytes(report_of(runs))
    times["opening the report"] = timed(lambda: show(report.as_uri()), 5)
    with Dashboard(runs, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        times["opening the live page"] = timed(lambda: show(server.url), 5)
        times["zooming"] = timed(zoom, 9)
        server.shutdown()
    print(f"{steps:,} steps: the report has {report.stat().st_size / 1e6:.1f} MB")
    for name, seconds in times.items():
        print(f"  {name:24}{seconds.shown('s')}")
    return times


def main() -> None:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or sys.exit("see tests/browser/install.sh")
    for flag in ("headless", "no-sandbox", "window-size=1400,1200"):
        options.add_argument(f"--{flag}")
    service = Service(shutil.which("chromedriver") or sys.exit("see tests/browser/install.sh"))
    with tempfile.TemporaryDirectory() as scratch, webdriver.Chrome(options, service) as browser:
        short, long = (measure(browser, Path(scratch, str(n)), n) for n in (SHORT, LONG))
    ratios = {
        f"{name}, {LONG:,} steps against {SHORT:,}": long[name] / short[name]
        for name in ("opening the report", "opening the live page", "zooming")
    }
    ratios["first reading, against json.loads"] = long["first reading"] / long["json.loads alone"]
    for name, ratio in ratios.items():
        verdict(name, f"{ratio:.2f}", "<= 3", ratio <= 3)


if __name__ == "__main__":
    main()
