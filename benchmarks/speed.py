"""Prints the speed of `analyze` beside its targets, then the speed of the other interfaces.

    python -m benchmarks.speed DATA [--release CHECKOUT] [--sections NAME...] [--batch-size 20]
    python -m benchmarks.speed DATA --megapixels 0.3 3 12 24 --photographs 10 100

The second form prints a table by image size instead. The photographs are IDRiD's test split, rescaled. Requires
Orthanc, DCMTK and Chromium. The first form takes about seven minutes on two idle cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import cache, cached_property
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.workloads import encode_rescaled_jpeg, measure_command, write_jpegs
from daemon.analysis.analyzer import PhotographAnalyzer
from monai_bundle.manifest import Bundle
from training.data.datasets import load_split
from training.data.labelled_image import Split

SMALL_MEGAPIXELS = 0.3
LARGE_MEGAPIXELS = 12
CASE_COUNT_BY_MEGAPIXELS = {SMALL_MEGAPIXELS: 100, LARGE_MEGAPIXELS: 5_000}
CAMERA_STRETCHES = np.linspace(0.86, 1.14, 8)[[0, 4, 1, 5, 2, 6, 3, 7]]
"""Each gives the field of view another height. Their mean is 1, so the networks have as many pixels as for one."""
ASSOCIATION_COUNT = 4
CHECKOUT = Path(__file__).parents[1]


class SpeedBenchmark:
    """Each `measure_*` method yields rows of a measurement, its result and its target.

    They import torch and the servers' libraries late, because a child process inherits its parent's peak memory.
    """

    def __init__(self, options, scratch_directory):
        self.options = options
        self.scratch_directory = scratch_directory
        self.images = load_split(options.data, "idrid", Split.TEST)[: min(len(CAMERA_STRETCHES), options.batch_size)]
        self.short_count = min(options.batch_size, 4)
        self.get_jpegs = cache(lambda megapixels: [encode_rescaled_jpeg(image, megapixels) for image in self.images])
        self.get_analysis = cache(lambda megapixels: self.analyzer.analyze_image(self.get_jpegs(megapixels)[0]))

    @cached_property
    def analyzer(self):
        return PhotographAnalyzer.from_bundle(Bundle())

    def create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.scratch_directory))

    def write_large_jpegs(self, photograph_count):
        return write_jpegs(self.get_jpegs(LARGE_MEGAPIXELS), photograph_count, self.create_directory() / "input")

    def run_analyze(self, jpegs, photograph_count):
        """Return the usage of `analyze`, and the time of each result from its start."""
        directory = self.create_directory()
        write_jpegs(jpegs, photograph_count, directory / "input")
        start_time = time.time()
        usage = measure_command("analyze", directory / "input", "--out", directory / "output")
        result_times = sorted(path.stat().st_mtime - start_time for path in directory.glob("output/*/segmentation.dcm"))
        assert len(result_times) == photograph_count
        return usage, result_times

    def measure_batch(self):
        batch_size = self.options.batch_size
        jpegs = self.get_jpegs(LARGE_MEGAPIXELS)
        mixed_jpegs = [
            encode_rescaled_jpeg(image, LARGE_MEGAPIXELS, stretch)
            for image, stretch in zip(self.images, CAMERA_STRETCHES, strict=False)
        ]
        self.run_analyze(mixed_jpegs, len(mixed_jpegs))  # Fills the cache of compiled models.
        one_camera, result_times = self.run_analyze(jpegs, batch_size)
        many_cameras, _ = self.run_analyze(mixed_jpegs, batch_size)
        # Each worker's first result includes its start-up.
        worker_count = min(os.process_cpu_count(), 4, batch_size - 1)
        seconds = (result_times[-1] - result_times[worker_count - 1]) / (batch_size - worker_count)
        yield "`analyze`, s a photograph after start-up", f"{seconds:.2f}", ""
        yield f"the same with start-up, of {batch_size}", f"{one_camera.wall_seconds / batch_size:.2f}", ""
        yield "many cameras, beside one", f"{many_cameras.wall_seconds / one_camera.wall_seconds:.2f}x", "1.05x"
        peaks = f"{one_camera.peak_gigabytes:.2f}; {many_cameras.peak_gigabytes:.2f}"
        yield "a worker's peak memory, GB: one camera; many", peaks, "1.5"
        # The first run may compile, and the others do not.
        first_result_seconds = min(self.run_analyze(jpegs, 1)[1][0] for _ in range(3))
        yield "first result from a cold start, s", f"{first_result_seconds:.1f}", "3"

        from benchmarks.baselines import measure_convolution_rate, measure_stock_monai_seconds

        gigaflop = seconds * measure_convolution_rate()
        yield "a photograph, in GFLOP of fp32 `conv2d`", f"{gigaflop:.0f}", "230 with AVX2; 400 with AVX-512"
        stock_seconds = measure_stock_monai_seconds(self.write_large_jpegs(1))
        result = f"{stock_seconds / seconds:.1f}x ({stock_seconds:.1f} s)"
        yield "against stock MONAI, eager fp32", result, "5x with AVX2; 8x with AVX-512"

    def measure_core(self):
        command = [sys.executable, CHECKOUT / "benchmarks/core_seconds.py", *self.write_large_jpegs(self.short_count)]
        processes = [
            subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"},
            )
            for checkout in filter(None, (CHECKOUT, self.options.release))
        ]
        current, *releases = (json.loads(process.communicate()[0]) for process in processes)
        yield "core-seconds in the networks", f"{current['networks']:.2f}", ""
        yield "core-seconds outside the networks", f"{current['outside']:.2f}", ""
        for release in releases:
            result = f"{current['outside'] / release['outside']:.2f} (of {release['outside']:.2f} s)"
            yield "the same, as a fraction of release 0.1.0's", result, "0.33"

    def measure_gpu(self):
        yield "one H100 or H200 with 16 cores", "not measured here: see `benchmarks.gpu`", "30 a second"

    def measure_sending(self):
        from benchmarks.sending import create_backlog, measure_sending_rate, measure_storescu_rate
        from tests.support.orthanc import Orthanc

        study_count = max(self.options.batch_size * 2 // 5, 1)
        inputs = (self.get_jpegs(LARGE_MEGAPIXELS)[0], self.get_analysis(LARGE_MEGAPIXELS), study_count)
        for association_count in (1, ASSOCIATION_COUNT):
            with Orthanc(self.create_directory()) as orthanc:
                harness, _ = create_backlog(orthanc, *inputs, self.create_directory(), association_count)
                rate = measure_sending_rate(harness)
                storescu_rate = measure_storescu_rate(orthanc, association_count, self.create_directory())
            name = f"sent to Orthanc with `associations = {association_count}`, photographs a second"
            yield name, f"{rate:.1f}", f"{storescu_rate:.1f}, as by `storescu`"

    def measure_interfaces(self):
        from benchmarks import arrival, interfaces
        from benchmarks.sending import create_backlog
        from tests.support.orthanc import Orthanc

        def format_row(name, measure_seconds):
            seconds = map(measure_seconds, CASE_COUNT_BY_MEGAPIXELS)
            return f"{name}, s: small; large", "; ".join(f"{value:.2f}" for value in seconds), ""

        def measure_pdf_seconds(megapixels):
            inputs = (self.get_jpegs(megapixels)[0], self.get_analysis(megapixels), 3)
            with Orthanc(self.create_directory()) as orthanc:
                return create_backlog(orthanc, *inputs, self.create_directory())[1]

        @cache
        def measure_site(megapixels):
            inputs = (self.get_jpegs(megapixels)[0], self.get_analysis(megapixels))
            return interfaces.measure_site_seconds(
                *inputs, CASE_COUNT_BY_MEGAPIXELS[megapixels], self.create_directory()
            )

        yield format_row("the PDF of a study", measure_pdf_seconds)
        for name in measure_site(SMALL_MEGAPIXELS):
            yield format_row(name, lambda size, name=name: measure_site(size)[name])
        yield format_row(
            "`fundusd.analyze`",
            lambda size: interfaces.measure_python_api_seconds(self.get_jpegs(size)[0], self.create_directory()),
        )
        count = self.short_count
        yield format_row(
            f"`validate`, each of {count} with start-up",
            lambda size: interfaces.measure_validate_seconds(self.get_jpegs(size), count, self.create_directory()),
        )
        with arrival.run_service(self.create_directory()) as connection:
            yield format_row(
                "answer on arrival",
                lambda size: median(seconds for seconds, _ in arrival.measure_arrivals(*connection, size, 1)),
            )


SECTIONS = ("batch", "core", "gpu", "sending", "interfaces")


def main(options, scratch_directory):
    if options.megapixels or options.photographs:
        from benchmarks.image_sizes import print_size_table

        images = load_split(options.data, "idrid", Split.TEST)
        sizes = (options.megapixels or [0.3, 3, 12, 24], options.photographs or [10, 100])
        print_size_table(images, *sizes, scratch_directory)
        return
    benchmark = SpeedBenchmark(options, scratch_directory)
    print("| Measurement | Result | Target |\n|---|---|---|")
    failed_sections = []
    for section in options.sections:
        try:
            for row in getattr(benchmark, f"measure_{section}")():
                print(f"| {' | '.join(row)} |", flush=True)
        except Exception:
            traceback.print_exc()
            failed_sections.append(section)
    if failed_sections:
        sys.exit(f"These sections failed: {', '.join(failed_sections)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--release", type=Path, help="A checkout of release 0.1.0, to compare core-seconds with.")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--batch-size", type=int, default=20, help="The photographs in a timed batch; at least 2.")
    parser.add_argument("--megapixels", type=float, nargs="+")
    parser.add_argument("--photographs", type=int, nargs="+")
    with tempfile.TemporaryDirectory() as directory_name:
        main(parser.parse_args(), Path(directory_name))
