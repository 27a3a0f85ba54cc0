"""Starts the workers' imports early. This module imports no slow library itself."""

import multiprocessing
from multiprocessing import forkserver

PRELOADED_MODULES = [
    "__main__",
    "daemon.compute.worker_process",
    "monai_bundle.backends.openvino_cpu",
    "monai_bundle.inference.segmenter",
]
"""None of them may start a thread or initialise a GPU on import, because the server forks."""


def start_fork_server() -> None:
    """Import the workers' modules in a server process, while the caller imports its own. Later workers fork from it.

    The service does not call this: an idle server holds 200 MB, and depends on a socket in the temporary directory.
    """
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    forkserver.ensure_running()
