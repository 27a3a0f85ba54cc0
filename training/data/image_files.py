"""Read a dataset's photographs, spectral cubes and masks from files."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from pydicom import dcmread

from monai_bundle.array_types import RgbImage
from monai_bundle.errors import ImageDecodingError
from training.data.spectral_io import read_cube, read_cube_shape
from training.errors import TrainingError

IMAGE_SUFFIXES = {".bmp", ".gif", ".hdr", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
"""A file with any other suffix is read as DICOM."""
TRANSPOSING_ORIENTATIONS = {5, 6, 7, 8}
"""EXIF orientations that swap width and height."""


def list_image_paths(directory: Path) -> list[Path]:
    """List the image files in `directory`, sorted and without hidden files."""
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)


def read_image(path: Path) -> RgbImage:
    """Read a photograph or cube as uint8 of shape (rows, columns, bands), with the decoder that inference uses."""
    if read_cube_shape(path):
        return read_cube(path)
    # Training from a pack does not need the codecs, so they need not be installed on a GPU host.
    from monai_bundle.decoding.dicom import get_encoded_frame
    from monai_bundle.decoding.files import decode_file
    from monai_bundle.decoding.frames import decode_frame

    try:
        is_dicom = path.suffix.lower() not in IMAGE_SUFFIXES
        pixels = decode_frame(get_encoded_frame(dcmread(path))) if is_dicom else decode_file(path.read_bytes())
    except ImageDecodingError as error:
        raise TrainingError(f"{path}: {error}") from error
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def read_mask_image(path: Path) -> RgbImage:
    """Read a mask file as uint8 of shape (rows, columns, 3), applying its EXIF orientation."""
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image.convert("RGB"))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) that a photograph, cube or mask has once it is read."""
    if shape := read_cube_shape(path):
        return shape[1], shape[0]
    with Image.open(path) as image:
        width, height = image.size
        # Pillow applies the orientation to a TIFF's size itself. `Image.getexif` would decode a whole PNG.
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
        return (height, width) if exif.get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS else (width, height)
