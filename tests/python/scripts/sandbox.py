"""Runs Python with its arguments, on a kernel that lacks what gVisor's may lack."""

import ctypes
import errno
import os
import platform
import struct
import sys

# pidfd_open, process_vm_readv, process_vm_writev, set_robust_list and get_robust_list.
CALLS = {"x86_64": (434, 310, 311, 273, 274), "aarch64": (434, 270, 271, 99, 100)}
LOAD_NUMBER, SKIP_UNLESS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER = 38, 22, 2

rules = [(LOAD_NUMBER, 0, 0, 0)]
for number in CALLS[platform.machine()]:
    rules += [(SKIP_UNLESS, 0, 1, number), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
rules.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
program, prctl = struct.pack("HP", len(rules), ctypes.addressof(code)), ctypes.CDLL(None).prctl
assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == prctl(PR_SET_SECCOMP, FILTER, program, 0, 0) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
