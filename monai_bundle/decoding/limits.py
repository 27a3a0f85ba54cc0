"""Size limits, and the translation of the codecs' exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

from monai_bundle.errors import ImageDecodingError

MAX_PIXEL_COUNT = 100_000_000
MAX_SAMPLES_PER_PIXEL = 4
UNTRANSLATED_ERRORS = (ImageDecodingError, ImportError, MemoryError)
"""The cause of the last two may be the machine, not the image."""


def validate_image_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_PIXEL_COUNT:
        raise ImageDecodingError(
            f"The image is {columns} x {rows}, which exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels."
        )


@contextmanager
def translate_codec_errors() -> Iterator[None]:
    """Convert the many exception types that codecs raise for corrupt input to ImageDecodingError."""
    try:
        yield
    except UNTRANSLATED_ERRORS:
        raise
    except Exception as error:
        detail = " ".join(str(error).split())
        is_unsupported = isinstance(error, NotImplementedError) or detail.lower().startswith("unsupported")
        cause = "The image's encoding is unsupported" if is_unsupported else "The image is truncated or corrupt"
        raise ImageDecodingError(f"{cause}: {detail}") from error
