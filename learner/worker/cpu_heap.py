"""Has glibc's malloc keep freed memory, so that a CPU's new tensors take no page faults."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
KEPT_BYTES = 2**31 - 1  # the most that `mallopt` takes
# Larger tensors get pages of their own, since they would leave large holes in the heap.
LARGEST_IN_HEAP = 128 << 20


def keep_freed_memory() -> None:
    """Applies to the whole process, whose memory then stays near its peak between steps."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
