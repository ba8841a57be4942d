"""Kernels that lack pidfd_open, process_vm_readv and robust futexes."""

from obedience import SCRIPT, alone, history_in
from support import Command

SANDBOX = SCRIPT.with_name("sandbox.py")


def test_the_doctor_names_what_the_kernel_lacks(tmp_path):
    with Command(tmp_path, SANDBOX, "-m", "roost", "doctor") as doctor:
        (line,) = [line for line in doctor.finish().stdout.splitlines() if "warn  kernel" in line]
    assert all(name in line for name in ("pidfd_open", "process_vm_readv", "robust futexes"))


def test_a_job_heals_again_and_again(tmp_path):
    flags = ("--replicas", 2, "--min-replicas", 2, "--silence-timeout", 60)
    flags += ("--inject", "kill:step=2", "--inject", "kill:step=20")
    with Command(tmp_path, SANDBOX, "-m", "roost", "run", *flags, SCRIPT, 60) as job:
        assert job.finish().stdout.count("healed:") == 2
    history = history_in(tmp_path)
    assert history == alone(history)
