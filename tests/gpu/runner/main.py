"""Builds Roost from .gpu-kit, tests it on this machine's GPU, and measures it, with no network."""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import build
from commands import Commands
from report import FAILED, PASSED, SKIPPED, Report, Result, Section
from stages import STAGES

ORDER = ["build", *STAGES]
STAGE_SECONDS = 470
MOST_PROCS = 4

FIND_GPUS = """
import json, roost._device, torch
if why := roost._device.why_no_gpu():
    raise SystemExit(f"There is no GPU to use: {why}. To rehearse without one, give --cpu.")
print(json.dumps([torch.cuda.device_count(), torch.cuda.get_device_name(0)]))
"""


def parse():
    parser = argparse.ArgumentParser("tests/gpu/run", description=__doc__)
    stages = f"any of {', '.join(ORDER)}; by default all. Each ends within 8 minutes"
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=stages)
    parser.add_argument(
        "--out",
        type=Path,
        default=build.REPOSITORY / "build/gpu-report",
        metavar="DIR",
        help="for report.md and log.txt; by default build/gpu-report",
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="for all stages together")
    parser.add_argument("--cpu", action="store_true", help="rehearse it all without a GPU")
    parser.add_argument(
        "--model",
        default="llama3-tiny",
        metavar="NAME",
        help="for the stage train: a preset, a folder, or a model in Hugging Face's cache",
    )
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        type=os.path.abspath,
        metavar="PATH",
        help="for the stage train; by default Python's source",
    )
    given = parser.parse_args()
    if unknown := [name for name in given.stages if name not in ORDER]:
        parser.error(f"there is no stage {unknown[0]}; there are {', '.join(ORDER)}")
    if not given.seconds >= 30:
        parser.error("--seconds must be 30 or more")
    if not (build.KIT / "headers.tar.xz").is_file():
        parser.error(f"{build.KIT} is missing; run `make gpu-kit` where there is a network")
    if Path(given.model).is_dir():
        given.model = Path(given.model).absolute()
    try:
        given.out.mkdir(parents=True, exist_ok=True)
        (given.out / "log.txt").touch()
    except OSError as error:
        parser.error(f"--out: cannot write to {given.out}: {error.strerror}")
    return given


def environment(given, scratch):
    return {
        **os.environ,
        **build.variables(),
        **({"GPU_PLATFORM": "none"} if given.cpu else {}),
        "ROOST_TEST_DEVICE": "cpu" if given.cpu else "gpu",
        "ROOST_DATA_CACHE": str(build.FOLDER / "tokens"),
        "ROOST_NCCL_TIMEOUT": "30",
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        "NCCL_SOCKET_IFNAME": "=lo",
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # This Python's own are unknown.
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "TMPDIR": scratch,
    }


class Run:
    def __init__(self, given, scratch):
        self._given, self.report = given, Report(given.out, ORDER)
        log = given.out.absolute() / "log.txt"
        self._commands = Commands(scratch, environment(given, scratch), log)
        self._deadline = time.monotonic() + given.seconds
        self._device = "the CPU" if given.cpu else "no GPU yet"

    def prepare(self, commands, given):
        for result in build.build(commands):
            yield result
        if given.cpu or result.verdict == FAILED:
            return
        done = commands.run(sys.executable, "-c", FIND_GPUS)
        if done.status == 0:
            count, name = json.loads(done.stdout.splitlines()[-1])
            self._device = self.report.sections["build"].device = f"{count} x {name}"
            if count < MOST_PROCS:
                commands.env |= {"ROOST_SHARE_GPUS": "1", "NCCL_NET": "Socket"}
        yield done.result("finding a GPU")

    def stage(self, name, results_of):
        """Returns whether it has passed."""
        section = self.report.sections[name] = Section(self._device)
        self.report.write()
        self._commands.deadline = min(time.monotonic() + STAGE_SECONDS, self._deadline)
        try:
            for result in results_of(self._commands, self._given):
                self._note(name, result)
        except Exception:
            self._note(name, Result("the stage itself", FAILED, 0, traceback.format_exc()))
        section.has_ended = True
        self.report.write()
        return section.verdict == PASSED

    def _note(self, stage, result):
        self.report.sections[stage].results.append(result)
        self.report.write()
        print(f"{stage}: {result.verdict} in {result.seconds:.0f} s: {result.name}", flush=True)
        if result.verdict == FAILED:
            print(*result.output.splitlines()[-12:], sep="\n", flush=True)


def main():
    given = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its processes end too.
    wanted = [name for name in STAGES if name in given.stages or not given.stages]
    with tempfile.TemporaryDirectory(prefix="roost-") as scratch:
        try:
            run = Run(given, scratch)
        except (ValueError, TypeError, AttributeError, KeyError):
            print(f"{given.out}/results.json is damaged; remove it, or give another --out.")
            return 2
        try:
            if not run.stage("build", run.prepare):
                # The doctor may know why there is no GPU.
                has_built = run.report.sections["build"].results[-1].name == "finding a GPU"
                wanted = ["machine"] * has_built
            for name in wanted:
                run.stage(name, STAGES[name])
        except KeyboardInterrupt:
            print(f"Interrupted. What has run is in {run.report.path}.")
            return 130
    sections = [run.report.sections[name] for name in ("build", *wanted)]
    passed, failed, skipped = (
        sum(s.count(each) for s in sections) for each in (PASSED, FAILED, SKIPPED)
    )
    print(
        f"The report is in {run.report.path}.\n{passed} passed, {failed} failed, {skipped} skipped"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
