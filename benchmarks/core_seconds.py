"""Prints the CPU seconds that one photograph takes on one thread, inside and outside the networks, as JSON.

    PYTHONPATH=CHECKOUT python benchmarks/core_seconds.py FILE.jpg...

CHECKOUT is this tree or release 0.1.0. The time covers a worker's task and the building of the result files. The first
file is analysed once more beforehand, which is not timed.
"""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path


def prepare_current_tree():
    """Return the function that analyses one path, and the backend's methods as (class, name)."""
    from daemon.compute import worker_process
    from daemon.compute.pipeline import build_outcome
    from daemon.ingest.source import read_source_file
    from daemon.settings.triage import TriageSettings
    from daemon.triage.thresholds import resolve_site_thresholds
    from monai_bundle.backends.openvino_cpu import OpenVinoBackend
    from monai_bundle.manifest import Bundle

    worker_process.configure_allocator()
    config = worker_process.WorkerConfig(None, Bundle().version, "cpu", 1)
    thresholds = resolve_site_thresholds(Bundle(), TriageSettings())

    def analyze_path(path):
        source = read_source_file(path)
        assert build_outcome(None, source.header, worker_process.analyze_image(config, source.image), thresholds).result

    return analyze_path, [(OpenVinoBackend, "run_branch"), (OpenVinoBackend, "run_classifier")]


def prepare_first_release():
    from daemon.intake.source import read_file
    from daemon.triage.policy import Thresholds
    from monai_bundle.backends.cpu import OpenVinoBackend
    from monai_bundle.memory import keep_freed_memory

    from daemon import worker
    from daemon.results import make_result
    from monai_bundle.manifest import SHIPPED, Bundle

    keep_freed_memory(largest_block=32 * 2**20, in_all=192 * 2**20)
    setup = worker.Setup(None, Bundle(SHIPPED).version, "cpu", 1)

    def analyze_path(path):
        source = read_file(path)
        make_result(source.header, worker.analyse(setup, source.picture, False), Thresholds(0.5))

    return analyze_path, [(OpenVinoBackend, "run")]


def record_durations(method, durations):
    def run_method(*arguments):
        start_time = time.process_time()
        output = method(*arguments)
        durations.append(time.process_time() - start_time)
        return output

    return run_method


def main(paths):
    analyze_path, methods = prepare_current_tree() if find_spec("daemon.compute") else prepare_first_release()
    analyze_path(paths[0])
    network_durations = []
    for backend_class, name in methods:
        setattr(backend_class, name, record_durations(getattr(backend_class, name), network_durations))
    start_time = time.process_time()
    for path in paths:
        analyze_path(path)
    outside_seconds = time.process_time() - start_time - sum(network_durations)
    print(json.dumps({"networks": sum(network_durations) / len(paths), "outside": outside_seconds / len(paths)}))


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
