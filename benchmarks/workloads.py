"""Creates the inputs of `benchmarks.speed`, and runs `fundusd` on them."""

import subprocess
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil

from daemon.demo.synthetic_studies import encode_jpeg
from monai_bundle.transforms.geometry import resize_image
from tests.support.site import BIN_DIRECTORY

SAMPLE_PERIOD_SECONDS = 0.2


class CommandUsage(NamedTuple):
    wall_seconds: float
    peak_gigabytes: float
    """Of the largest process."""


def read_peak_bytes(process):
    """Return the highest resident memory of `process` so far, or 0 if it has exited."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:")), 0)


def measure_command(*arguments):
    start_time = time.perf_counter()
    command_line = [BIN_DIRECTORY / "fundusd", *arguments]
    process = subprocess.Popen(command_line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        # The workers are the fork server's children, so the command's own resource usage omits them.
        with suppress(psutil.Error, OSError):
            processes = [process, *psutil.Process(process.pid).children(recursive=True)]
            peak_bytes = max(peak_bytes, *map(read_peak_bytes, processes))
        with suppress(subprocess.TimeoutExpired):
            process.wait(SAMPLE_PERIOD_SECONDS)
    assert process.returncode == 0, arguments
    return CommandUsage(time.perf_counter() - start_time, peak_bytes / 1e9)


def encode_rescaled_jpeg(image, megapixels, vertical_stretch=1):
    pixels = image.read_pixels()
    scale = (megapixels * 1e6 / pixels[..., 0].size / vertical_stretch) ** 0.5
    rows, columns = pixels.shape[:2]
    # A camera's sides are multiples of 8.
    shape = tuple(8 * round(side * scale / 8) for side in (rows * vertical_stretch, columns))
    return encode_jpeg(resize_image(pixels, shape))


def write_jpegs(jpegs, photograph_count, directory):
    """Repeat `jpegs` to fill a new directory, and return the paths."""
    directory.mkdir()
    paths = [directory / f"{index:03}.jpg" for index in range(photograph_count)]
    for path, jpeg_bytes in zip(paths, islice(cycle(jpegs), photograph_count), strict=True):
        path.write_bytes(jpeg_bytes)
    return paths
