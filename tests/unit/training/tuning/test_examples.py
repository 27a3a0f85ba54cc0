from types import SimpleNamespace

import cv2
import numpy as np

from monai_bundle.manifest import Bundle
from training.data.labelled_image import GroundTruth, LabelledImage, Split
from training.tuning.examples import create_sampler


def test_create_sampler_for_disc_crops_as_inference_does(tmp_path):
    pixels = cv2.circle(np.zeros((600, 600, 3), np.uint8), (300, 300), 290, (40, 90, 180), -1)
    cv2.imwrite(str(tmp_path / "eye.png"), pixels)
    disc_mask = cv2.circle(np.zeros((600, 600), np.uint8), (300, 300), 40, 255, -1)
    ground_truth = {"optic disc": GroundTruth(disc_mask)}
    image = LabelledImage("site", "a", Split.TRAINING, tmp_path / "eye.png", read_ground_truth=ground_truth.copy)
    bundle = Bundle()

    sampler = create_sampler(SimpleNamespace(bundle=bundle), "disc", [image], [], tmp_path)

    ((source,),) = sampler.datasets
    assert source.fov_mask.shape == (bundle.branches["disc"].view.diameter,) * 2
