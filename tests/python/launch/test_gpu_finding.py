"""Which GPUs are found, who gets which, and what is said of them. Always on the double."""

import contextlib

import pytest

from gpus import HANG, NO_DEVICE, driver_double, needs_torch_double, with_gpus
from roost import GpuError
from roost._common.gpus import platform_of_torch, take_inventory
from roost._common.tokens import write_token
from roost._doctor.gpus import check_gpus
from roost._run.gpu_faults import gpu_trouble
from support import Command, Job, free_port, wait_for

UNKNOWN_ERROR = 999


def printed(folder, code, env):
    (folder / "program.py").write_text(code)
    with Command(folder, "program.py", env=env) as command:
        return command.finish().stdout.strip()


@pytest.fixture
def inventory(monkeypatch):
    def take(platform, thorough=False, **variables):
        for name, value in driver_double(platform, **variables).items():
            monkeypatch.setenv(name, value)
        # This process has read LD_LIBRARY_PATH long ago; the one that asks the driver has not.
        monkeypatch.setattr("roost._core.has_gpu_library", lambda: True)
        return take_inventory(thorough)

    return take


@pytest.mark.parametrize(
    ("platform", "allowed", "slots"),
    [
        ("cuda", {}, ["0,1", "2,3", "0,1"]),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "3,1,0"}, ["3,1", "3,1", "3,1"]),
        ("rocm", {"HIP_VISIBLE_DEVICES": "1,2,3,0"}, ["1,2", "3,0", "1,2"]),
        ("rocm", {"CUDA_VISIBLE_DEVICES": "2,3,0,1"}, ["2,3", "0,1", "2,3"]),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "3,2,1"}, ["0,1", "0,1", "0,1"]),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "3,2"}, [None] * 3),
    ],
)
def test_replicas_divide_the_gpus_that_are_allowed(inventory, platform, allowed, slots):
    found = inventory(platform, **allowed)
    assert found.platform == platform
    for slot, expected in enumerate(slots):
        variables = found.variables_for(slot, 2)
        assert variables.get("CUDA_VISIBLE_DEVICES") == expected
        assert variables.get("HIP_VISIBLE_DEVICES") == (expected if platform == "rocm" else None)


@pytest.mark.parametrize(
    ("platform", "torch", "variables", "words"),
    [
        ("cuda", "cuda", {}, "ok collectives NCCL 2."),
        ("rocm", "rocm", {}, "ok collectives RCCL 2."),
        ("rocm", "cuda", {}, "FAIL gpus 4, with ROCm"),
        ("cuda", "cuda", {"NCCL_SOCKET_IFNAME": "=none0"}, "host's memory: it cannot start"),
        ("cuda", "cuda", {"ROOST_NCCL": "0"}, "host's memory: ROOST_NCCL is 0"),
        ("cuda", "cuda", {"NCCL_COMM_BLOCKING": "1"}, "could not be aborted; unset that"),
        ("cuda", "cuda", {"ROOST_DOUBLE_FAIL": "launch=214"}, "FAIL gpu 3"),
        ("cuda", "cuda", {"ROOST_DOUBLE_FAIL": f"init={NO_DEVICE}"}, "training uses the CPU"),
        ("cuda", "cuda", {"ROOST_DOUBLE_FAIL": f"init={UNKNOWN_ERROR}"}, "FAIL gpus cannot"),
        ("cuda", "cuda", {"GPU_PLATFORM": "none"}, "uses the CPU: GPU_PLATFORM is none"),
    ],
)
def test_the_doctor_says_why_a_path_is_off(inventory, platform, torch, variables, words):
    findings = check_gpus(inventory(platform, thorough=True, **variables), torch)
    assert words in "\n".join(f"{each.verdict.value} {each.topic} {each.text}" for each in findings)


@pytest.mark.parametrize(
    ("failure", "words"),
    [("", "ok collectives NCCL connects"), (f"moves={HANG}", "FAIL collectives NCCL fails on")],
)
def test_the_doctor_tries_nccl_between_hosts(tmp_path, failure, words):
    write_token(tmp_path / "token")
    own = {"ROOST_TOKEN_FILE": str(tmp_path / "token"), "ROOST_SHARE_GPUS": "1"}
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for address, wish in zip(addresses, ("", failure), strict=True):
            env = driver_double(ROOST_DOUBLE_FAIL=wish, **own)
            host = stack.enter_context(
                Command(tmp_path, "-m", "roost", "host", "--bind", address, env=env)
            )
            wait_for(lambda host=host: host.stdout + host.stderr, "the host to listen")
        flags = ("--hosts", ",".join(addresses), "--timeout", 1 if failure else 30)
        with Command(tmp_path, "-m", "roost", "doctor", *flags, env=own) as doctor:
            doctor.process.wait()
    between = " ".join(doctor.stdout.partition("Between the hosts")[2].split())
    assert words in between


@pytest.mark.skipif(platform_of_torch() == "rocm", reason="this torch can use them")
def test_gpus_that_torch_is_not_built_for_are_no_reason_for_the_cpu(tmp_path):
    with Job(tmp_path, "train", env=driver_double("rocm")) as job:
        assert "install a build for ROCm" in " ".join(job.finish(2).stderr.split())


def test_an_unknown_platform_is_refused(tmp_path):
    with Command(tmp_path, "-m", "roost", "doctor", env={"GPU_PLATFORM": "amd"}) as doctor:
        assert "set it to cuda, rocm or none" in " ".join(doctor.finish(1).stdout.split())


@needs_torch_double
def test_procs_are_forked_without_a_driver_and_take_a_gpu_by_rank(tmp_path):
    code = """
import roost, torch, torch_double
from roost.actor import Actor, endpoint, this_host

class Asker(Actor):
    @endpoint
    def ask(self):
        return torch_double.calls("init"), str(roost.local_device())

procs = this_host().spawn_procs({"gpus": 3}, preload=["torch", "roost.ft"])
print(*procs.spawn("askers", Asker).ask.call().get().values())
"""
    expected = "(0, 'cuda:0') (0, 'cuda:1') (0, 'cuda:0')"
    assert printed(tmp_path, code, with_gpus(CUDA_VISIBLE_DEVICES="2,3")) == expected


@needs_torch_double
def test_a_broken_driver_is_no_reason_for_the_cpu(tmp_path):
    code = "import roost\ntry: roost.local_device()\nexcept roost.GpuError as error: print(error)"
    env = with_gpus(ROOST_DOUBLE_FAIL=f"init={UNKNOWN_ERROR}")
    assert "to do without GPUs, set GPU_PLATFORM=none" in printed(tmp_path, code, env)


@pytest.mark.parametrize(
    ("error", "summary"),
    [
        (RuntimeError("HIP out of memory. Tried to allocate 2.00 GiB"), "out of memory"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "ECC"),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "lost"),
        (GpuError("cannot copy: unknown error (HIP error 999)"), "lost"),
        (GpuError("cannot start libcuda: system not yet initialized"), "cannot be used"),
        (GpuError("cannot copy: device-side assert triggered"), "a kernel's"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "a kernel's"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), "a kernel's"),
        (RuntimeError("the parser ran out of memory"), None),
        (ValueError("CUDA error: out of memory"), None),
    ],
)
def test_a_gpus_errors_are_told_from_the_programs(error, summary):
    wrapped = KeyError("in a hook")
    wrapped.__cause__ = error
    for each in (error, wrapped):
        trouble = gpu_trouble(each)
        assert trouble is None if summary is None else summary in (trouble.summary or "a kernel's")
