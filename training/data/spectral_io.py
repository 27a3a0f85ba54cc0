"""Read spectral cubes: ENVI, and TIFF with one page or one sample per band."""

from pathlib import Path
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffFrame, TiffPage

from monai_bundle.array_types import RgbImage
from training.errors import TrainingError

WHITE_POINT_PERCENTILE = 99.9
"""The percentile of each band that maps to 255. With the maximum, a few glare pixels would compress the range."""


def read_cube_shape(path: Path) -> tuple[int, int, int] | None:
    """Return (rows, columns, bands) from the file's header, or None if the file is not a cube."""
    try:
        if path.suffix.lower() == ".hdr":
            row_count, column_count, band_count = _open_envi(path).shape
            return row_count, column_count, band_count
        if path.suffix.lower() not in (".tif", ".tiff"):
            return None
        with TiffFile(path) as tiff:
            page = tiff.pages.first
            page_count = len(_list_band_pages(tiff))
            if page_count == 1 and (page.samplesperpixel == 1 or page.photometric != PHOTOMETRIC.MINISBLACK):
                return None
            return page.imagelength, page.imagewidth, page_count * page.samplesperpixel
    except ValueError as error:
        raise TrainingError(f"{path} cannot be read as a cube: {error}") from error


def read_cube(path: Path) -> RgbImage:
    """Read a cube as uint8 of shape (rows, columns, bands), scaling each band independently."""
    try:
        if path.suffix.lower() == ".hdr":
            values = np.asarray(_open_envi(path).load())
        else:
            with TiffFile(path) as tiff:
                pages = [(page.asarray(), page.axes) for page in _list_band_pages(tiff)]
            values = np.dstack([np.moveaxis(page, 0, -1) if axes == "SYX" else page for page, axes in pages])
    except (EOFError, ValueError) as error:
        raise TrainingError(f"{path} is truncated or corrupt: {error}") from error
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    white_points = np.percentile(values[::3, ::3], WHITE_POINT_PERCENTILE, axis=(0, 1)).clip(1e-12).astype(np.float32)
    return np.asarray((values * (255 / white_points)).clip(0, 255).round(), np.uint8)


def _open_envi(path: Path) -> Any:
    from spectral import SpyException, envi

    try:
        return envi.open(str(path))
    except SpyException as error:
        raise TrainingError(f"{path} cannot be read as an ENVI cube: {error}") from error


def _list_band_pages(tiff: TiffFile) -> list[TiffPage | TiffFrame]:
    """List the pages with the first page's shape. Any other page is a preview."""
    return [page for page in tiff.pages if page.shape == tiff.pages.first.shape]
