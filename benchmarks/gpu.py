"""Measures GPU speed: the CUDA backend against eager fp32 on the same device, and `analyze` end to end.

    python -m benchmarks.gpu FILE.jpg... [--photographs 400]

The files are repeated to reach the photograph count. Requires neither MONAI nor a PACS.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import cv2
import torch

from daemon.ingest.decoding import decode_image
from monai_bundle.backends.base import Backend
from monai_bundle.backends.factory import create_backend
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from training.evaluation.markdown_table import MarkdownTable


class TimedBackend(Backend):
    """Accumulates the time spent in a backend, including transfers between host and device."""

    def __init__(self, backend):
        self.backend = backend
        self.elapsed_seconds = 0.0

    def run_branch(self, branch_name, image):
        start_time = time.perf_counter()
        output = self.backend.run_branch(branch_name, image)
        self.elapsed_seconds += time.perf_counter() - start_time
        return output


def measure_model_seconds(backend, images):
    """Return the median time of one image's five forward passes, after a warm-up round over every input shape."""
    timed_backend = TimedBackend(backend)
    durations = []
    for pixels in images * 2:
        timed_backend.elapsed_seconds = 0
        Segmenter(Bundle(), timed_backend).segment_image(pixels)
        durations.append(timed_backend.elapsed_seconds)
    return median(durations[len(images) :])


def measure_analyze_command(paths, photograph_count, scratch_directory):
    """Return the seconds to the first result, the overall throughput, and the throughput after the first quarter."""
    input_directory = scratch_directory / "input"
    output_directory = scratch_directory / "output"
    input_directory.mkdir()
    for index, path in enumerate(islice(cycle(paths), photograph_count)):
        (input_directory / f"{index}{path.suffix}").symlink_to(path.resolve())
    start_time = time.time()
    subprocess.run(
        [sys.executable, "-m", "daemon.cli", "analyze", input_directory, "--out", output_directory], check=True
    )
    elapsed_seconds = time.time() - start_time
    finish_times = sorted(path.stat().st_mtime - start_time for path in output_directory.glob("*/segmentation.dcm"))
    assert len(finish_times) == photograph_count
    steady_times = finish_times[photograph_count // 4 :]
    steady_throughput = (len(steady_times) - 1) / (steady_times[-1] - steady_times[0])
    return finish_times[0], photograph_count / elapsed_seconds, steady_throughput


def main(options, scratch_directory):
    columns = ("photographs", "first result, s", "per second, with start-up", "per second, after the first quarter")
    measurements = measure_analyze_command(options.files, options.photographs, scratch_directory)
    print(MarkdownTable("analyze", columns, [(str(options.photographs), *measurements)]))
    images = [decode_image(path.read_bytes()) for path in options.files]
    cv2.setNumThreads(1)  # One thread, as in a worker.
    torch.set_num_threads(1)
    # MONAI runs `module.BayesianDenseFCN`, which uses this backend without optimisation.
    eager_seconds = measure_model_seconds(TorchBackend(Bundle()).cuda(), images)
    optimized_seconds = measure_model_seconds(create_backend(Bundle(), "cuda"), images)
    row = (
        torch.cuda.get_device_name(),
        1000 * eager_seconds,
        1000 * optimized_seconds,
        eager_seconds / optimized_seconds,
    )
    print(MarkdownTable("Model", ("device", "eager fp32, ms", "fundusd, ms", "ratio"), [row]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--photographs", type=int, default=400)
    with tempfile.TemporaryDirectory() as directory_name:
        main(parser.parse_args(), Path(directory_name))
