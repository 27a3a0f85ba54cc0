"""glibc malloc settings for processes that repeatedly allocate and free large arrays."""

import ctypes
import platform

# Parameter numbers of mallopt(3).
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
IS_GLIBC = platform.libc_ver()[0] == "glibc"


def retain_freed_memory(max_block_bytes: int = 2**30, max_total_bytes: int = 2**30) -> None:
    """Make malloc reuse large freed blocks. By default it unmaps them, and a new one costs a page fault per page."""
    if IS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, max_block_bytes)
        libc.mallopt(M_TRIM_THRESHOLD, max_total_bytes)


def release_freed_memory() -> None:
    """Return free heap pages to the kernel. With photographs of mixed sizes, fragmentation otherwise reaches 1 GB."""
    if IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
