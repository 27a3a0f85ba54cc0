"""A baseline: MONAI runs the shipped bundle in eager fp32, and highdicom writes both SEG instances.

    python -m benchmarks.stock_monai FILE.jpg...

Prints each photograph's seconds by stage as JSON, excluding start-up and one warm-up photograph.
"""

import json
import sys
import tempfile
from pathlib import Path

import highdicom
import numpy as np
import torch
from monai.bundle import ConfigParser

from daemon.timing import StageTimer
from monai_bundle.manifest import SHIPPED
from monai_bundle.structures import STRUCTURES
from storage.dicom.codes import create_code
from storage.dicom.common import build_series_arguments, create_dataset, create_placeholder_source


def write_seg(maps, segmentation_type, path):
    """Write `maps`, of shape (segments, rows, columns), as one SEG instance."""
    header = create_dataset(StudyInstanceUID="1.1", SeriesInstanceUID="1.2", SOPInstanceUID="1.3")
    source = create_placeholder_source(header)
    source.Rows, source.Columns = maps.shape[1:]
    code = create_code("map")
    descriptions = [
        highdicom.seg.SegmentDescription(segment_number, f"map {segment_number}", code, code, "MANUAL")
        for segment_number in range(1, len(maps) + 1)
    ]
    pixels = np.moveaxis(maps, 0, -1)[None]
    seg = highdicom.seg.Segmentation(
        [source], pixels, segmentation_type, descriptions, omit_empty_frames=False, **build_series_arguments(1)
    )
    seg.save_as(path)


def main(paths):
    parser = ConfigParser()
    parser.read_config(SHIPPED / "configs" / "inference.json")
    parser["device"] = "cpu"
    parser["bundle_root"] = str(SHIPPED)
    preprocess, inferer, network = map(parser.get_parsed_content, ("preprocessing", "inferer", "network"))
    timings = []
    with tempfile.TemporaryDirectory() as directory_name, torch.no_grad():
        for path in (paths[0], *paths):
            timer = StageTimer()
            with timer.measure_stage("decode"):
                image = preprocess({"image": path})["image"]
            with timer.measure_stage("segment"):
                maps = inferer(image[None], network.eval())[0].numpy()
            with timer.measure_stage("write"):
                write_seg(maps[: len(STRUCTURES) + 1] > 0.5, "BINARY", Path(directory_name) / "segmentation.dcm")
                write_seg(maps[len(STRUCTURES) :], "FRACTIONAL", Path(directory_name) / "uncertainty.dcm")
            timings.append(timer.seconds_by_stage)
    print(json.dumps(timings[1:]))


if __name__ == "__main__":
    main(sys.argv[1:])
