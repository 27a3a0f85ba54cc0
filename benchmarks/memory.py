"""Measures worker memory while `fundusd analyze` processes every photograph of the public datasets.

    python -m benchmarks.memory DATA [--bundle DIR] [--photographs N]

The photographs are shuffled, so that every interval of the run has all sizes and shapes. Requires Linux.
"""

import argparse
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from monai_bundle.manifest import SHIPPED
from tests.support.site import BIN_DIRECTORY
from training.data.datasets import load_dataset
from training.data.public_datasets import PUBLIC_DATASET_READERS
from training.evaluation.markdown_table import MarkdownTable

INTERVAL_COUNT = 5
SAMPLE_PERIOD_SECONDS = 0.2


def sample_memory(process, output_directory):
    """Until `process` exits, yield the result count and the resident GB of its largest child and of itself."""
    parent = psutil.Process(process.pid)
    while process.poll() is None:
        with suppress(psutil.Error, ValueError):
            worker_bytes = max(child.memory_info().rss for child in parent.children(recursive=True))
            yield len(list(output_directory.glob("*/"))), worker_bytes / 1e9, parent.memory_info().rss / 1e9
        time.sleep(SAMPLE_PERIOD_SECONDS)


def main(options, output_directory):
    paths = [image.image_path for name in PUBLIC_DATASET_READERS for image in load_dataset(options.data, name)]
    random.Random(0).shuffle(paths)
    paths = paths[: options.photographs]
    process = subprocess.Popen(
        [BIN_DIRECTORY / "fundusd", "analyze", *paths, "--out", output_directory, "--bundle", options.bundle]
    )
    samples = np.array(list(sample_memory(process, output_directory)))
    assert process.returncode == 0
    interval_indexes = samples[:, 0] * INTERVAL_COUNT // (len(paths) + 1)
    rows = []
    for index in range(INTERVAL_COUNT):
        result_counts, worker_gb, parent_gb = samples[interval_indexes == index].T
        rows.append((f"{result_counts.max():.0f}", np.median(worker_gb), worker_gb.max(), parent_gb.max()))
    columns = ("up to photograph", "largest worker: median", "largest worker: peak", "main process: peak")
    print(MarkdownTable("Resident GB", columns, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bundle", type=Path, default=SHIPPED)
    parser.add_argument("--photographs", type=int)
    with tempfile.TemporaryDirectory() as directory_name:
        main(parser.parse_args(), Path(directory_name))
