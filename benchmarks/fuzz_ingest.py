"""Fuzzes DICOM parsing, header validation, frame extraction and decoding with Atheris (`pip install atheris`).

    python -m benchmarks.fuzz_ingest CORPUS_DIRECTORY [-max_total_time=SECONDS] [other libFuzzer options]

An input must be decoded, skipped or failed, within the limits below, with no patient name in the message. libFuzzer
saves any other input in CORPUS_DIRECTORY's parent, and stops.
"""

import io
import logging
import pickle
import resource
import sys
import warnings
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["daemon.ingest", "monai_bundle.decoding", "storage.dicom.common"]):
    from daemon.ingest.decoding import decode_image, translate_decoding_errors
    from daemon.ingest.header import get_camera_name, get_study
    from daemon.ingest.multi_frame import encode_frame, extract_frame
    from daemon.ingest.parsing import parse_dicom
    from daemon.ingest.pixel_validation import validate_pixels
    from daemon.ingest.source import parse_source_frames
    from monai_bundle.decoding import files, frames  # noqa: F401  # Imported here to be instrumented.
    from storage.dicom import common

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import dcmwrite, uid

from daemon.demo.synthetic_studies import encode_jpeg
from daemon.errors import SkippedPhotographError, UnreadableError
from tests.support.encodings import LOSSLESS_CODECS, NATIVE_SYNTAXES, RETINA, create_photograph, encode_photograph

TIMEOUT_SECONDS = 60
MAX_RESIDENT_MEGABYTES = 2048
MAX_ADDRESS_SPACE_BYTES = 6 * 2**30
PATIENT_NAME = "Demo^Formats"
PIXELS = np.ascontiguousarray(RETINA[::16, ::16])


def create_seeds() -> list[bytes]:
    """Return a small file in each encoding."""
    samples = PIXELS.astype(np.uint16) << 4
    region = common.create_dataset(CodeValue="T-AA610")
    region.AnatomicRegionModifierSequence = [common.create_dataset(CodeValue="7771000")]
    attributes = {
        "PhotometricInterpretation": "RGB",
        "AnatomicRegionSequence": [region],
        "AcquisitionDeviceTypeCodeSequence": [common.create_dataset(CodeValue="409898007")],
        "HorizontalFieldOfView": 45.0,
        "PixelSpacing": [0.01, 0.01],
    }
    streams = {
        uid.JPEGBaseline8Bit: encode_jpeg(PIXELS),
        uid.JPEGExtended12Bit: imagecodecs.jpeg8_encode(samples, bitspersample=12),
        **{syntax: encode(PIXELS, 8) for syntax, encode in LOSSLESS_CODECS.items()},
        **dict.fromkeys(NATIVE_SYNTAXES, PIXELS.tobytes()),
    }
    datasets = [
        create_photograph([stream] * frame_count, syntax, PIXELS.shape, **attributes)
        for syntax, stream in streams.items()
        for frame_count in (1, 2)
    ]
    datasets.append(create_photograph([encode_jpeg(RETINA[:200, :200])], shape=(200, 200), fragments_per_frame=2))
    palette_image = create_photograph([PIXELS[..., 0].tobytes()], uid.ImplicitVRLittleEndian, PIXELS.shape)
    palette_image.update({"PhotometricInterpretation": "PALETTE COLOR", "SamplesPerPixel": 1})
    for channel in ("Red", "Green", "Blue"):
        palette_image.add_new(f"{channel}PaletteColorLookupTableDescriptor", "US", [16, 0, 16])
        palette_image.add_new(f"{channel}PaletteColorLookupTableData", "OW", bytes(range(32)))
    buffers = [io.BytesIO() for _ in range(7)]
    for buffer, image_format in zip(buffers, ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF"), strict=False):
        Image.fromarray(PIXELS).save(buffer, image_format)
    tifffile.imwrite(buffers[-1], np.moveaxis(samples, 2, 0), photometric="rgb", planarconfig="separate")
    image_files = [bytes(imagecodecs.png_encode(samples)), *(buffer.getvalue() for buffer in buffers)]
    return [*map(encode_photograph, [*datasets, palette_image]), *image_files]


def process_input(content: bytes) -> None:
    try:
        sources = parse_source_frames(content)
        if len(sources) > 1:
            parse_dicom(encode_frame(extract_frame(parse_dicom(content), 2)))
        for source in sources[:2]:
            header = source.header
            get_study(header, "main"), get_camera_name(header), common.get_laterality(header)
            # Building a whole result is too slow for every input. These steps are the ones that depend on the header.
            if zlib.crc32(content) % 4 == 0:
                pickle.dumps(source)
                result = common.create_placeholder_source(header)
                result.SpecificCharacterSet = common.UTF8_CHARACTER_SET
                common.copy_source_attributes(result, header)
                dcmwrite(io.BytesIO(), result)
            if not isinstance(source.image, bytes):
                with translate_decoding_errors():
                    frames.has_standard_jpeg_colors(source.image)
            pixels = decode_image(source.image)
            assert pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)
            validate_pixels(pixels)
    except (SkippedPhotographError, UnreadableError) as error:
        assert PATIENT_NAME not in str(error)


def main() -> None:
    corpus_directory = Path(sys.argv[1])
    corpus_directory.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(create_seeds()):
        (corpus_directory / f"seed-{index}").write_bytes(seed)
    warnings.simplefilter("ignore")
    logging.disable()
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES,) * 2)
    options = (f"-timeout={TIMEOUT_SECONDS}", f"-rss_limit_mb={MAX_RESIDENT_MEGABYTES}", "-print_final_stats=1")
    atheris.Setup([sys.argv[0], *options, f"-artifact_prefix={corpus_directory.parent}/", *sys.argv[1:]], process_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
