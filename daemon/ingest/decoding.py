"""Decodes an image to RGB. This runs in a worker process, so a decoder's crash does not terminate the daemon."""

from collections.abc import Iterator
from contextlib import contextmanager

from daemon.errors import NotAFundusError, UnreadableError
from monai_bundle.array_types import RgbImage
from monai_bundle.decoding.encoded_frame import EncodedFrame
from monai_bundle.errors import ImageDecodingError
from storage.domain.states import SkipReason

type EncodedImage = bytes | EncodedFrame
"""The content of an image file, or one frame of a DICOM instance."""

MONOCHROME_MESSAGE = "The image is monochrome, not a colour photograph."


@contextmanager
def translate_decoding_errors() -> Iterator[None]:
    try:
        yield
    except ImageDecodingError as error:
        raise UnreadableError(str(error)) from error


@translate_decoding_errors()
def decode_image(image: EncodedImage) -> RgbImage:
    """Return uint8 RGB pixels of shape (rows, columns, 3).

    Raises:
        NotAFundusError: The image is monochrome.
        UnreadableError: The image is corrupt, unsupported, too large or multispectral, or contradicts its header.
    """
    # The daemon process imports this module too, and tifffile would delay its start.
    from monai_bundle.decoding.files import decode_file
    from monai_bundle.decoding.frames import decode_frame

    pixels = decode_file(image) if isinstance(image, bytes) else decode_frame(image)
    is_labelled_monochrome = not isinstance(image, bytes) and image.photometric_interpretation.startswith("MONOCHROME")
    if pixels.ndim == 2 or (is_labelled_monochrome and (pixels[..., 0] == pixels[..., 2]).all()):
        raise NotAFundusError(MONOCHROME_MESSAGE, SkipReason.MONOCHROME)
    return pixels
