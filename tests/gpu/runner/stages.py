"""Each stage yields its results. Each test has a process of its own, so that none hides another."""

import hashlib
import json
import re
import sys
import tempfile
from pathlib import Path

from build import FOLDER, REPOSITORY
from report import FAILED, PASSED, SKIPPED, Result, fenced

PYTHON = sys.executable
NATIVE_SUITES = ("device_test", "gpu_collective_test", "rdma_test", "replica_test")


def machine(commands, given):
    done = commands.run(PYTHON, "-m", "roost", "doctor", seconds=200)
    yield done.result("roost doctor", fenced(done.stdout))
    versions = (
        "import torch, transformers\nfor p in torch, transformers: print(p.__name__, p.__version__)"
    )
    done = commands.run(PYTHON, "-c", versions)
    yield done.result("the versions of torch and transformers", done.stdout)


def native(commands, given):
    unit = (FOLDER / "tests/roost-unit", "--catch_system_errors=no", "--color_output=no")
    variables = {"ROOST_TEST_GPUS": "1"}
    if given.cpu:
        variables |= {"GPU_PLATFORM": "cuda", "LD_LIBRARY_PATH": str(FOLDER / "tests/doubles/cuda")}
    listing = commands.run(*unit, "--list_content")
    cases, suite = [], None
    for line in listing.stderr.splitlines():
        if not line.startswith(" "):
            suite = line.rstrip("* ")
        elif suite in NATIVE_SUITES:
            cases.append(f"{suite}/{line.strip('* ')}")
    if not cases:
        yield Result("listing the tests", FAILED, listing.seconds, listing.stdout + listing.stderr)
    for case in cases:
        done = commands.run(
            *unit, f"--run_test={case}", "--log_level=test_suite", seconds=60, **variables
        )
        done.stdout = re.sub(r".* is skipped because disabled\n", "", done.stdout)  # The others.
        if re.search(f'{case}" is skipped because precondition', done.stdout):
            yield Result(
                case,
                SKIPPED,
                done.seconds,
                "it needs an RDMA card, or a driver that fails on request",
            )
        else:
            yield done.result(case)


def _pytest(commands, *selection):
    pytest = (
        PYTHON,
        "-m",
        "pytest",
        "-p",
        "pytest_timeout",
        "-p",
        "no:cacheprovider",
        "-q",
        "-m",
        "",
    )
    listing = commands.run(*pytest, "--collect-only", *selection)
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    if listing.status != 0 or not tests:
        yield listing.result("listing the tests")
        return
    for index, test in enumerate(tests):
        # One that hangs gets more than its share of the time that is left, but not all of it.
        seconds = commands.seconds_left * min(3 / (len(tests) - index + 2), 1)
        limit = f"--timeout={max(seconds - 15, 5):.0f}"
        done = commands.run(*pytest, "-rs", "--tb=short", limit, REPOSITORY / test, seconds=seconds)
        name = test.partition("::")[2]
        if done.status == 0 and (
            why := re.search(r"^SKIPPED .*?\d: (.*)", done.stdout, re.MULTILINE)
        ):
            yield Result(name, SKIPPED, done.seconds, why[1])
        else:
            yield done.result(name)


def memory(commands, given):
    yield from _pytest(commands, REPOSITORY / "tests/gpu/test_gpu_memory.py")


def faults(commands, given):
    yield from _pytest(commands, REPOSITORY / "tests/gpu/test_gpu_training.py")


def sharding(commands, given):
    yield from _pytest(commands, REPOSITORY / "tests/gpu/test_gpu_sharding.py")


def _measure(commands, name, *command):
    done = commands.run(*command, BENCH_VERBOSE="1")
    return done.result(name, done.stdout)


def _steps(commands, name, *shape):
    return _measure(commands, name, PYTHON, REPOSITORY / "bench/llama_steps.py", *shape)


def speed(commands, given):
    yield _measure(commands, "the kernel that adds", FOLDER / "tests/roost-add-bench")
    yield _steps(commands, "a step of one proc", 1, 1)


def replicas(commands, given):
    yield _steps(commands, "a step of two procs", 2, 1)


def hsdp(commands, given):
    yield _steps(commands, "a step of two replicas of two procs", 2, 2)


def recovery(commands, given):
    yield _measure(commands, "after a kill", PYTHON, REPOSITORY / "bench/llama_recovery.py")


def train(commands, given):
    """The main job. With a minimum of two replicas, it cannot end before a victim has healed."""
    flags = ["--model", given.model, "--device", "cpu" if given.cpu else "cuda", "--steps", 40]
    flags += ["--shares", 3, "--checkpoint-every", 0, "--silence-timeout", 60, "--validation", 16]
    flags += [word for path in given.data for word in ("--data", path)]
    drills = ("kill:step=5", "kill:step=5", "kill:step=15,role=lighthouse", "kill:step=20")
    stormy = ["--replicas", 3, "--min-replicas", 2, *(f"--inject={drill}" for drill in drills)]
    with tempfile.TemporaryDirectory() as folder:
        runs = Path(folder, "calm"), Path(folder, "stormy")
        for out, more in zip(runs, (["--replicas", 1], stormy), strict=True):
            done = commands.run(PYTHON, "-m", "roost", "train", "--out", out, *flags, *more)
            if done.status != 0:
                done.stderr += "".join(
                    log.read_text(errors="replace") for log in out.glob("logs/*")
                )
            yield done.result(f"roost train, {out.name}", done.stdout and fenced(done.stdout))
            if done.status != 0:
                return
        yield _compare(*runs, len(drills), given.cpu)


def _compare(calm, stormy, kills, is_on_cpu):
    events = list(map(json.loads, (stormy / "events.jsonl").read_text().splitlines()))
    faults, healed, paths = (
        [event for event in events if event["event"] == name]
        for name in ("fault", "healed", "sum_path")
    )
    digests = [
        hashlib.sha256((run / "model/model.safetensors").read_bytes()).hexdigest()
        for run in (calm, stormy)
    ]
    paths = {event["path"] for event in paths}
    checks = {
        f"the weights are the same: {' and '.join(digests)}": digests[0] == digests[1],
        f"{kills} kills were survived: {len(faults)} faults": len(faults) >= kills,
        f"victims have healed: {len(healed)} times": bool(healed),
    }
    if not is_on_cpu:
        checks[f"NCCL carried the gradients: {sorted(paths)}"] = paths == {"nccl"}
    text = "\n".join(f"- {'yes' if holds else 'NO'}: {words}" for words, holds in checks.items())
    verdict = PASSED if all(checks.values()) else FAILED
    return Result("the same bits as without kills", verdict, 0, text, text)


STAGES = {
    stage.__name__: stage
    for stage in (machine, native, memory, faults, sharding, speed, replicas, hsdp, recovery, train)
}
