"""Reads the inputs of `fundus-train exudates detect`, and names their masks."""

from itertools import count
from pathlib import Path

import numpy as np

from monai_bundle.array_types import RgbImage
from monai_bundle.errors import ImageDecodingError
from training.data.image_files import IMAGE_SUFFIXES
from training.errors import TrainingError

INPUT_SUFFIXES = IMAGE_SUFFIXES | {".dcm"}
"""DICOM is unsupported, but is listed so that it is reported instead of ignored."""
MIN_SIDE_PIXELS = 128
MONOCHROME_MESSAGE = "The image is monochrome, and exudates are detected by colour. Provide the colour photograph."


def assign_mask_paths(input_paths: list[Path], output_directory: Path) -> dict[Path, Path]:
    """Map each photograph to its mask's path, adding a number where that would overwrite a mask or an input."""
    listed_files = [file for path in input_paths for file in (_list_images(path) if path.is_dir() else [path])]
    files = list({file.absolute(): file for file in listed_files}.values())
    # Names are case-folded, because some file systems are case-insensitive.
    used_names = {
        file.resolve().name.casefold() for file in files if file.resolve().parent == output_directory.resolve()
    }
    default_names = {f"{file.stem}.png".casefold() for file in files}
    mask_paths = {}
    for file in files:
        name = f"{file.stem}.png"
        if name.casefold() in used_names:
            numbered_names = (f"{file.stem}-{number}.png" for number in count(2))
            name = next(other for other in numbered_names if other.casefold() not in used_names | default_names)
        used_names.add(name.casefold())
        mask_paths[file] = output_directory / name
    return mask_paths


def read_photograph(path: Path) -> RgbImage:
    """Decode an image, applying its EXIF orientation and compositing transparency on black."""
    # `training.cli` imports this module, also on a GPU host without the codecs.
    from monai_bundle.decoding.files import decode_file

    if path.is_dir():
        raise TrainingError("No image is directly in this directory. Pass the directories that contain the images.")
    try:
        pixels = decode_file(path.read_bytes())
    except ImageDecodingError as error:
        raise TrainingError(str(error)) from error
    except OSError as error:
        raise TrainingError(f"The file cannot be read: {error.strerror}.") from error
    if min(pixels.shape[:2]) < MIN_SIDE_PIXELS:
        raise TrainingError(f"The image is under {MIN_SIDE_PIXELS} pixels across. Provide it at full resolution.")
    if pixels.ndim == 2 or np.ptp(pixels[::8, ::8], axis=2).mean() < 1:
        raise TrainingError(MONOCHROME_MESSAGE)
    return pixels


def _list_images(directory: Path) -> list[Path]:
    """Return the directory itself if it has no images, so that it is reported like an unreadable file."""
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in INPUT_SUFFIXES) or [directory]
