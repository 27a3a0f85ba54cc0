"""Writes one branch's predictions for images or spectral cubes as PNG files."""

from collections import Counter
from pathlib import Path

from PIL import Image

from monai_bundle.errors import BundleError
from training.data.image_files import read_image
from training.data.labelled_image import encode_mask
from training.errors import TrainingError
from training.evaluation.branch_evaluation import BranchPredictor


def segment_files(predictor: BranchPredictor, paths: list[Path], output_directory: Path) -> list[str]:
    """Segment every file that can be read, and return an error message for each of the others."""
    for stem, file_count in Counter(path.stem for path in paths).items():
        if file_count > 1:
            raise TrainingError(f'Several files are named "{stem}", and their results would overwrite each other.')
    error_messages = []
    for path in paths:
        try:
            _segment_file(predictor, path, output_directory / path.stem)
        except TrainingError as error:
            error_messages.append(str(error))
        except (BundleError, OSError) as error:
            error_messages.append(f"{path}: {error}")
    return error_messages


def _segment_file(predictor: BranchPredictor, path: Path, output_directory: Path) -> None:
    pixels = read_image(path)
    predictions, _ = predictor.predict_image(pixels)
    output_directory.mkdir(parents=True, exist_ok=True)
    for label, prediction in predictions.items():
        crop = prediction.crop
        crop_maps = {
            "probability": crop.resize_to_crop(prediction.probability),
            "aleatoric": crop.resize_to_crop(prediction.aleatoric),
            "epistemic": crop.resize_to_crop(prediction.epistemic),
            "mask": encode_mask(prediction.compute_crop_mask()),
        }
        for map_name, crop_map in crop_maps.items():
            image = Image.fromarray(crop.pad_to_source(crop_map, pixels.shape[:2]))
            image.save(output_directory / f"{label} {map_name}.png")
