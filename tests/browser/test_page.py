"""The page, in headless Chromium. `make test-browser` runs these with no route out."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By

from logs import MARKUP, SPELLED_OUT, Log, dashboard, hostile_log
from support import Command, wait_for


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "no-sandbox",
        "disable-background-networking",
        "window-size=1400,1200",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # A zone with an odd offset, so that a time that is converted one way only would show.
    service = Service(shutil.which("chromedriver"), env={**os.environ, "TZ": "Asia/Kathmandu"})
    with webdriver.Chrome(options, service) as driver:
        yield driver


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get_log("performance")
        self.driver.get(url)
        wait_for(lambda: self.value("document.body.dataset.status") not in (None, "reading"))

    def open_report(self, folder, *logs):
        with Command(folder, "-m", "roost", "report", *(log.folder for log in logs)) as command:
            command.finish()
        self.open((logs[0].folder / "report.html").as_uri())

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def text(self, selector):
        return self.value(f"document.querySelector({selector!r})?.textContent ?? ''")

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def drag_across(self, chart, pixels):
        actions = webdriver.ActionChains(self.driver, duration=0)
        actions.click_and_hold(self.find(f"{chart} .nsewdrag")).move_by_offset(pixels // 2, 0)
        actions.move_by_offset(pixels // 2, 0).release().perform()

    def double_click(self, chart):
        # Plotly times clicks as it handles them, and a busy machine may take long over two.
        # It reads the limit when it draws.
        target = f"document.querySelector({chart!r})"
        self.value(f"{target}._mouseDownTime = 0, {target}._context.doubleClickDelay = 60000")
        self.value(f"Plotly.redraw({target}).then(() => null)")
        webdriver.ActionChains(self.driver).double_click(self.find(f"{chart} .nsewdrag")).perform()

    def requests(self):
        entries = (json.loads(e["message"])["message"] for e in self.driver.get_log("performance"))
        sent = (entry for entry in entries if entry["method"] == "Network.requestWillBeSent")
        return {entry["params"]["request"]["url"] for entry in sent} - {"data:,"}


@pytest.fixture
def page(chromium):
    yield Page(chromium)
    complaints = [entry for entry in chromium.get_log("browser") if entry["source"] != "network"]
    chromium.get("about:blank")
    assert not complaints


def test_a_report_shows_its_runs_and_loads_nothing(tmp_path, page):
    first, second = Log(tmp_path / "first"), Log(tmp_path / "second")
    first.steps(10, values={"tokens": 1000, "flops": 1, "lr": 0.1})
    first.fault(1, cause="Traceback\nValueError: bad batch")
    first.start(1, after=1)
    first.write("joining", 1, replica=1)
    first.write("healed", 1, replica=1)
    first.steps(1, loss=None)
    first.write("run_finished")
    page.open_report(tmp_path, first, second)

    assert page.requests() == {page.driver.current_url}
    assert page.text("#runs") == "first finishedsecond died"
    for figure in ("Goodput76.9%3.00 s lost", "Tokens/s1,000", "peak FLOP/s unknown"):
        assert figure in page.text("#tiles")
    assert "3.00 sValueError: bad batch" in page.text("#faults")
    assert "rank 0 node, pid 9, restarts: 1" in page.text("#tree")
    assert page.value("document.querySelectorAll('#timeline .bars .point').length") == 8
    page.find("#runs button:last-child").click()
    assert page.text("#faults") == "None in this time."


def test_a_loss_that_was_never_finite_has_markers(tmp_path, page):
    log = Log(tmp_path / "run")
    log.steps(3, loss=None)
    page.open_report(tmp_path, log)
    assert page.value("document.querySelectorAll('#loss .point').length") == 3


def test_markup_stays_text(tmp_path, page):
    name = '<a href="x">%{x}&amp;<b>'
    page.open_report(tmp_path, hostile_log(tmp_path / name))
    for part in ("#banners", "#faults", "#tree", "#events", "#settings", "#charts"):
        assert MARKUP + SPELLED_OUT in page.text(part), part
    assert page.driver.title == f"{name} · Roost"
    for curve, label in ((0, name), (1, MARKUP + SPELLED_OUT)):
        page.value(f"Plotly.Fx.hover('loss', [{{curveNumber: {curve}, pointNumber: 0}}])")
        wait_for(lambda label=label: label in page.text("#loss .hoverlayer"), "the label")
    assert page.value("document.querySelectorAll('img, a').length") == 0


def test_the_live_page_follows_the_log_and_zooms_into_it(tmp_path, page):
    log = Log(tmp_path / "run")
    log.steps(4321)
    log.steps(1, loss=99.0)
    log.steps(5000)
    log.fault(1)
    with dashboard(tmp_path, log.folder) as (_, address):
        page.open(f"http://{address}/")
        assert page.value("Math.max(...loss.data[0].y)") == 99
        assert page.value("loss.data[0].x.length") < 2000

        page.drag_across("#loss", 40)
        is_whole = "loss.data[0].x.every((step, i, all) => step === all[0] + i)"
        wait_for(lambda: page.value(is_whole), "every step of the range")
        page.drag_across("#timeline", 40)
        wait_for(lambda: page.value("page.time"), "the zoom")
        assert page.value("page.time[0]") == pytest.approx(log.time - log.step / 2, abs=100)
        wait_for(lambda: "killed" not in page.text("#faults"), "only the faults of that time")
        page.double_click("#timeline")
        wait_for(lambda: "killed" in page.text("#faults"), "all faults")

        page.find("#faults summary").click()
        zoom = page.value("loss.layout.xaxis.range")
        log.fault(0, cause="the second")
        log.append(b'{"time": 18')
        wait_for(lambda: "the second" in page.text("#faults"), "the second fault")
        assert page.value("loss.layout.xaxis.range") == zoom
        assert "killed" in page.text("#faults details[open]")

        page.double_click("#loss")
        wait_for(lambda: page.value("loss.data[0].x[0]") == 1, "the whole run")
    wait_for(lambda: "not being updated" in page.text("#offline"), "the warning")
