"""Roost against the vendors' own headers, compilers and libraries, with no GPU to be seen."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import PATIENCE, REPOSITORY, Command, Job

HERE = Path(__file__).parent
SOURCES = REPOSITORY / "src"
VENDORS = REPOSITORY / "build/vendors"
NVIDIA = VENDORS / "pypi/nvidia"
TRITON = VENDORS / "pypi/triton/backends"
LIBCUDA = VENDORS / "conda/cuda-compat/libcuda.so.1"
LIBCUDA_STUB = VENDORS / "conda/targets/x86_64-linux/lib/stubs/libcuda.so"
LIBNCCL = NVIDIA / "nccl/lib/libnccl.so.2"
LIBAMDHIP = VENDORS / "conda/lib/libamdhip64.so"

COMPILER = os.environ.get("CXX", "c++")
DRIVER_API, NCCL_API = "device/driver_api.hpp", "collective/nccl_api.hpp"
# Without the second, some functions have overloads, and so no one type.
HIP = ("-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__")
FMT = Path(sysconfig.get_path("purelib"), "cmeel.prefix/include")
FLAGS = {
    "cuda": ("-isystem", NVIDIA / "cu13/include"),
    "hip": ("-isystem", TRITON / "amd/include", *HIP),
    "hiprtc": ("-isystem", VENDORS / "debian/usr/include", *HIP),
    "nccl": ("-isystem", NVIDIA / "cu13/include", "-isystem", NVIDIA / "nccl/include"),
    "load": ("-isystem", FMT),
}
WITHOUT_GPUS = {
    "LD_LIBRARY_PATH": f"{LIBCUDA.parent}:{LIBNCCL.parent}",
    "ROCM_PATH": str(LIBAMDHIP.parents[1]),
    "LD_PRELOAD": str(LIBAMDHIP.with_name("libstdc++.so.6")),  # Debian 12's is too old for it.
    "GPU_PLATFORM": "",
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
}
WHY_NONE = f"{LIBCUDA} finds no GPU; {LIBAMDHIP} finds no GPU"


def run(*command, status=0, stdin="", env=None):
    ended = subprocess.run(
        command,
        input=stdin,
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="latin-1",
        timeout=PATIENCE,
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


def flags(unit, sources=SOURCES):
    own = (f"-I{sources}", f"-I{REPOSITORY}/include")
    warnings = ("-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror")
    return ("-std=c++20", *warnings, *own, *FLAGS[unit])


def without_spaces(text):
    """A terminal's lines may be broken anywhere."""
    return "".join(text.split())


@pytest.mark.parametrize("unit", ["cuda", "hip", "hiprtc", "nccl"])
def test_the_tables_agree_with_the_headers(unit):
    run(COMPILER, "-fsyntax-only", *flags(unit), HERE / f"{unit}.cpp")


# What is right, a mistake in its place, and the name in the complaint.
MISTAKES = {
    "cuda": [
        ("hipInit, (unsigned)", "hipInit, (unsigned, int)", "cuInit"),
        ("hipDeviceTotalMem, (std::size_t*", "hipDeviceTotalMem, (int*", "cuDeviceTotalMem_v2"),
        ("hipFree, (void*)", "hipFree, (std::size_t)", "cuMemFree_v2"),
        ("hipStreamQuery, (Handle)", "hipStreamQuery, (Handle*)", "cuStreamQuery"),
        ("hipDeviceGetName, (char*", "hipDeviceGetName, (const char*", "cuDeviceGetName"),
        ("int, unsigned long long)", "int, unsigned)", "cuMemGetHandleForAddressRange"),
        ("<char, 64>", "<char, 60>", "cuIpcOpenMemHandle_v2"),
        ("hipErrorNotReady, 600", "hipErrorNotReady, 34", "CUDA_ERROR_NOT_READY"),
    ],
    "hip": [
        ("<unsigned char, 16>", "<unsigned, 4>", "hipDeviceGetUuid"),
        ("int*, std::uint64_t*)", "int*, std::uint32_t*)", "hsa_amd_portable_export_dmabuf"),
        ("  std::uint32_t unread = 0;", "", "hsa_amd_event_t"),
        ("const char* (*hipGetErrorString)", "int (*hipGetErrorString)", "hipGetErrorString"),
        ("struct HipTable {", "struct HipTable { void (*added)();", "HipTable"),
    ],
    "hiprtc": [
        (
            "hiprtcDestroyProgram, (Handle*)",
            "hiprtcDestroyProgram, (Handle)",
            "hiprtcDestroyProgram",
        ),
    ],
    "nccl": [
        ("int, UniqueId, int", "int, UniqueId*, int", "ncclCommInitRankConfig"),
        ("0xcafebeef", "0xcafebabe", "magic"),
        ("int blocking", "bool blocking", "blocking"),
    ],
}


@pytest.mark.parametrize("unit", MISTAKES)
def test_a_wrong_table_does_not_compile(tmp_path, unit):
    for header in (DRIVER_API, NCCL_API):
        (tmp_path / header).parent.mkdir()
        shutil.copy(SOURCES / header, tmp_path / header)
    spoiled = tmp_path / (NCCL_API if unit == "nccl" else DRIVER_API)
    for right, wrong, _ in MISTAKES[unit]:
        assert right in spoiled.read_text()
        spoiled.write_text(spoiled.read_text().replace(right, wrong))
    said = run(COMPILER, "-fsyntax-only", *flags(unit, tmp_path), HERE / f"{unit}.cpp", status=1)
    for _, _, name in MISTAKES[unit]:
        assert re.search(f"error: .*(wrong|unchecked): {name}", said), said


@pytest.mark.parametrize(
    ("unit", "prefix", "header"),
    [("cuda", "cu", DRIVER_API), ("hip", "hip", DRIVER_API), ("nccl", "nccl", NCCL_API)],
)
def test_each_name_is_of_the_version_that_the_header_means(unit, prefix, header):
    """A header renames cuMemAlloc to cuMemAlloc_v2, and the library keeps an older one as well."""
    names = re.findall(rf"[(* ]({prefix}[A-Z]\w+)[,)]", (SOURCES / header).read_text())
    assert names
    plain = " ".join(re.sub(r"(_v\d+|R\d{4})$", "", name) for name in names)
    program = f'#include "{HERE / unit}.cpp"\n{plain}\n'
    meant = run(COMPILER, "-E", "-P", *flags(unit), "-xc++", "-", stdin=program).splitlines()[-1]
    for name, expansion in zip(names, meant.split(), strict=True):
        # Some of HIP's constants are macros that look like its functions.
        assert name == expansion or expansion[0].isdigit()


def test_each_entry_for_verbs_has_the_type_of_the_function_that_it_is_given():
    loader = (SOURCES / "rdma/verbs_port.cpp").read_text()
    entries = dict(re.findall(r'library\.\w+\(verbs\.(\w+), "(\w+)"\)', loader))
    lines = [
        '#include "base/error.hpp"',
        '#include "rdma/verbs.hpp"',
        "using Table = roost::rdma::VerbsLibrary;",
        f"static_assert(sizeof(Table) == {len(entries)} * sizeof(void*));",
        *(
            f"static_assert(std::is_same_v<decltype(Table::{entry}), decltype(&{name})>);"
            for entry, name in entries.items()
        ),
    ]
    run(COMPILER, "-fsyntax-only", *flags("load"), "-xc++", "-", stdin="\n".join(lines))


@pytest.mark.parametrize("unit", sorted(path.stem for path in HERE.glob("*.cpp")))
def test_clang_tidy_finds_nothing(unit):
    run("clang-tidy", "--quiet", HERE / f"{unit}.cpp", "--", *flags(unit))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    program = tmp_path_factory.mktemp("load") / "load"
    runtime = REPOSITORY / "build/dev/libroost.a"
    run(COMPILER, *flags("load"), HERE / "load.cpp", runtime, "-pthread", "-ldl", "-o", program)

    def ask(platform, question, status=0, **variables):
        return run(program, platform, question, status=status, env={**WITHOUT_GPUS, **variables})

    return ask


def test_libcuda_has_every_entry(load):
    expected = [str(LIBCUDA), "no CUDA-capable device is detected", "lacks:"]
    assert load("cuda", "driver").splitlines() == expected


def test_libamdhip64_leads_to_every_entry_also_of_hsa(load):
    expected = [str(LIBAMDHIP), "no ROCm-capable device is detected", "lacks:"]
    assert load("rocm", "driver").splitlines() == expected


def test_libnccl_has_every_entry(load):
    expected = [f"2.30.7 at {LIBNCCL}", "NCCL operation in progress"]
    assert load("cuda", "collectives").splitlines() == expected


@pytest.mark.parametrize("gpu", ["sm_50", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_the_ptx_assembles(load, tmp_path, gpu):
    source, binary = tmp_path / "add.ptx", tmp_path / "add.cubin"
    source.write_text(load("cuda", "kernel"))
    ptxas = TRITON / "nvidia/bin/ptxas-blackwell"
    run(ptxas, "--warning-as-error", "--gpu-name", gpu, source, "--output-file", binary)
    assert b".text.roost_add\0" in binary.read_bytes()
    assert b".text.roost_add_doubles\0" in binary.read_bytes()


@pytest.mark.parametrize("gpu", ["gfx90a", "gfx942"])
def test_hiprtc_compiles_the_kernel(load, gpu):
    binary = load("rocm", "kernel", HIPRTC_COMPILE_OPTIONS_APPEND=f"--offload-arch={gpu}")
    assert binary.startswith("\x7fELF")
    assert f"amdgcn-amd-amdhsa--{gpu}" in binary
    assert "\0roost_add.kd\0" in binary
    assert "\0roost_add_doubles.kd\0" in binary


def test_hiprtc_says_so_when_it_knows_no_gpu(load):
    assert "hiprtc cannot compile for this GPU" in load("rocm", "kernel", status=1)


def test_the_doctor_names_each_library_that_finds_no_gpu(tmp_path):
    with Command(tmp_path, "-m", "roost", "doctor", env=WITHOUT_GPUS) as doctor:
        said = without_spaces(doctor.finish().stdout)
    assert without_spaces(f"ok gpus none, so training uses the CPU: {WHY_NONE}") in said


def test_the_toolkits_stub_is_no_broken_driver(tmp_path):
    (tmp_path / LIBCUDA.name).symlink_to(LIBCUDA_STUB)
    env = {**WITHOUT_GPUS, "LD_LIBRARY_PATH": str(tmp_path), "GPU_PLATFORM": "cuda"}
    with Command(tmp_path, "-m", "roost._common.gpus", env=env) as probe:
        assert 'libcuda.so.1 finds no GPU", "is_broken": false' in probe.finish().stdout


def test_the_local_device_is_the_cpu(tmp_path):
    code = """
import roost, roost._device, torch
torch.version.cuda = "13.0"  # With a torch for the CPU, Roost would ask no library.
print(roost.local_device(), roost._device.why_no_gpu())
"""
    with Command(tmp_path, "-c", code, env=WITHOUT_GPUS) as command:
        assert command.finish().stdout == f"cpu {WHY_NONE}\n"


@pytest.mark.parametrize(
    ("platform", "files", "words"),
    [
        ("rocm", "-m 660 kfd; install /dev/null -m 666 dri/renderD128", "may not open /dev/kfd"),
        ("rocm", "-m 666 kfd; install /dev/null -m 660 dri/renderD128", "--group-add 109"),
        ("cuda", "-m 666 nvidiactl; install /dev/null -m 660 nvidia0", "open /dev/nvidia0"),
        ("cuda", "-m 660 kfd; install /dev/null -m 660 dri/renderD128", "it gives cpu"),
    ],
)
def test_gpus_that_this_user_may_not_open_are_an_error(platform, files, words):
    code = f"""
import roost, roost._common.gpus, sys, types
roost._common.gpus.platform_of_torch = lambda: {platform!r}
version = types.SimpleNamespace(hip={platform == "rocm"}, cuda={platform == "cuda"})
sys.modules["torch"] = types.SimpleNamespace(version=version, device=str)
try: print("it gives", roost.local_device())
except roost.GpuError as error: print(error)
"""
    # A /dev of its own, and a root that must keep to the files' modes.
    script = f"""
mount -t tmpfs tmpfs /dev; cd /dev; mkdir dri; mknod -m 666 null c 1 3; mknod urandom c 1 9
install /dev/null {files}; chown -R 1:109 /dev/*
exec setpriv --bounding-set -dac_override --inh-caps -dac_override "$@"
"""
    env = {name: value for name, value in WITHOUT_GPUS.items() if "VISIBLE" not in name}
    command = ("unshare", "--mount", "sh", "-ec", script, "sh", sys.executable, "-c", code)
    assert words in run(*command, env=env)


def test_training_takes_the_cpu(tmp_path):
    with Job(tmp_path, "train", "--steps", 2, "--replicas", 1, env=WITHOUT_GPUS) as job:
        job.finish()
    assert len(job.events("step")) == 2
    assert any("computes on the CPU, since" in log.read_text() for log in job.out.rglob("*.log"))


def test_training_that_insists_on_a_gpu_is_refused(tmp_path):
    with Job(tmp_path, "train", "--device", "cuda", env=WITHOUT_GPUS) as job:
        said = job.finish(2).stderr
    assert without_spaces(f"--device cuda needs a GPU: {WHY_NONE}") in without_spaces(said)
