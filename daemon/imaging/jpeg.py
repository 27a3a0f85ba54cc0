"""Converts a DICOM photograph into JPEGs that a browser draws on the same pixel grid as the masks."""

import io
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

from PIL import Image
from pydicom import Dataset

from daemon.ingest.decoding import translate_decoding_errors
from monai_bundle.decoding.dicom import get_encoded_frame
from monai_bundle.decoding.encoded_frame import EncodedFrame, Encoding
from monai_bundle.decoding.frames import decode_frame, has_standard_jpeg_colors
from monai_bundle.decoding.limits import translate_codec_errors
from monai_bundle.errors import ImageDecodingError

MIN_PREVIEW_SIDE = 1000
PREVIEW_QUALITY = 90
TRANSCODING_QUALITY = 98
DECODING_TIMEOUT_SECONDS = 60
IN_PROCESS_ENCODINGS = (Encoding.NATIVE_LITTLE_ENDIAN, Encoding.NATIVE_BIG_ENDIAN, Encoding.JPEG)
"""The other decoders can crash or hang on corrupt input, so they run in a subprocess."""

Image.MAX_IMAGE_PIXELS = None  # The decoder applies the limit.


@dataclass(frozen=True)
class RenderedImage:
    full_jpeg: bytes
    preview_jpeg: bytes
    width: int
    height: int


@translate_decoding_errors()
@translate_codec_errors()
def render_photograph(dataset: Dataset) -> RenderedImage:
    """Render the first frame. A JPEG that a browser shows with the right colours is not recompressed.

    Raises:
        UnreadableError: The pixel data is absent, corrupt, unsupported or too large.
    """
    # The frame has no EXIF orientation, which a browser would apply and the masks do not.
    frame = get_encoded_frame(dataset)
    if has_standard_jpeg_colors(frame):
        return _create_rendered_image(frame.content)
    if frame.encoding in IN_PROCESS_ENCODINGS:
        return _create_rendered_image(_transcode_to_jpeg(frame))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), signal.alarm, (DECODING_TIMEOUT_SECONDS,)
    ) as pool:
        try:
            return _create_rendered_image(pool.submit(_transcode_to_jpeg, frame).result())
        except BrokenProcessPool as error:
            raise ImageDecodingError("The image is truncated or corrupt: its decoder crashed or timed out.") from error


def _create_rendered_image(full_jpeg: bytes) -> RenderedImage:
    image = Image.open(io.BytesIO(full_jpeg), formats=("JPEG",))
    width, height = image.size
    reduction_factor = max(max(width, height) // MIN_PREVIEW_SIDE, 1)
    image.draft("RGB", (width // reduction_factor, height // reduction_factor))
    preview_jpeg = _encode_jpeg(image, PREVIEW_QUALITY) if image.width < width else full_jpeg
    return RenderedImage(full_jpeg, preview_jpeg, width, height)


def _transcode_to_jpeg(frame: EncodedFrame) -> bytes:
    return _encode_jpeg(Image.fromarray(decode_frame(frame)), TRANSCODING_QUALITY)


def _encode_jpeg(image: Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling="4:4:4")
    return buffer.getvalue()
