"""A real file system that is small enough to fill."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

CLONE_NEWNS = 0x20000


def run_on_small_disk(directory, function):
    """Call `function` on a thread whose mount namespace has a 4 MB tmpfs at `directory`. Child threads inherit it."""

    def mount_and_call():
        if ctypes.CDLL(None).unshare(CLONE_NEWNS):
            pytest.skip("Mounting a tmpfs requires root and mount namespaces")
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", directory], check=True)
        return function()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(mount_and_call).result()
