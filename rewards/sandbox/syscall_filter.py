"""The seccomp filter of a bubblewrap sandbox, as a classic BPF program."""

import errno
import platform
import struct

from rewards.sandbox.session import SandboxError

ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Numbers on those two. They reach into the tests' process, take memory that no limit counts, or
# open parts of the kernel that no program needs.
REFUSED = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "unshare": (272, 97),
    "setns": (308, 268),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "clone3": (435, 435),  # whose flags a filter can't read; libc then uses clone
}
CLONE, CLONE_NEWUSER = (56, 220), 0x10000000
SOCKET, AF_VSOCK = (41, 198), 40  # which reaches a virtual machine's host from any namespace
X32_CALLS = 0x40000000

LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16  # offsets in `seccomp_data`
ALLOW, REFUSE = (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x50000 | errno.ENOSYS)


def syscall_filter() -> bytes:
    if (machine := platform.machine()) not in ARCHITECTURES:
        raise SandboxError(f"It runs on {' and '.join(ARCHITECTURES)}, and this is {machine}.")
    column, architecture = ARCHITECTURES[machine]
    # An instruction is its code, how many to skip if true and if false, and its operand.
    program = [(LOAD, 0, 0, ARCHITECTURE), (IF_EQUAL, 1, 0, architecture), REFUSE]
    program += [(LOAD, 0, 0, NUMBER), (IF_AT_LEAST, 0, 1, X32_CALLS), REFUSE]
    for numbers in REFUSED.values():
        program += [(IF_EQUAL, 0, 1, numbers[column]), REFUSE]
    for numbers, test, value in ((CLONE, IF_ANY_BIT, CLONE_NEWUSER), (SOCKET, IF_EQUAL, AF_VSOCK)):
        program += [(IF_EQUAL, 0, 4, numbers[column]), (LOAD, 0, 0, FIRST_ARGUMENT)]
        program += [(test, 0, 1, value), REFUSE, ALLOW]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, ALLOW])
