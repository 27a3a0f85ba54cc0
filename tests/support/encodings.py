"""Encodes pixels as DICOM photographs, in each transfer syntax that cameras and archives write."""

from datetime import date

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import get_encoder

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from daemon.ingest.decoding import decode_image
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.source import validate_source
from monai_bundle.decoding.dicom import JPEG_XL_SYNTAXES
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye

RETINA = np.ascontiguousarray(load_retina_image()[::6, 11::6])
NATIVE_SYNTAXES = tuple(uid.UncompressedTransferSyntaxes)
JPEG_XL_LOSSLESS = JPEG_XL_SYNTAXES[0]


def encode_rle(samples, bit_depth):
    rows, columns, _ = samples.shape
    return get_encoder(uid.RLELossless).encode(
        samples,
        encoding_plugin="pydicom",
        rows=rows,
        columns=columns,
        samples_per_pixel=3,
        number_of_frames=1,
        bits_allocated=8 * samples.itemsize,
        bits_stored=bit_depth,
        pixel_representation=0,
        photometric_interpretation="RGB",
        planar_configuration=0,
    )


LOSSLESS_CODECS = {
    uid.RLELossless: encode_rle,
    uid.JPEGLosslessSV1: lambda samples, depth: imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=depth),
    uid.JPEGLSLossless: lambda samples, _: imagecodecs.jpegls_encode(samples),
    uid.JPEG2000Lossless: lambda samples, depth: imagecodecs.jpeg2k_encode(
        samples, codecformat="J2K", reversible=True, mct=False, bitspersample=depth
    ),
    uid.HTJ2KLossless: lambda samples, depth: imagecodecs.htj2k_encode(samples, rgb=False, bitspersample=depth),
    JPEG_XL_LOSSLESS: lambda samples, depth: imagecodecs.jpegxl_encode(
        samples, lossless=True, effort=1, bitspersample=depth
    ),
}
"""Each takes samples of shape (rows, columns, 3) and their bit depth, and applies no colour conversion."""


def create_photograph(frames, syntax=uid.JPEGBaseline8Bit, shape=RETINA.shape, fragments_per_frame=1, **attributes):
    """Create an instance from encoded `frames`. For a native `syntax`, each is the bytes of its samples."""
    study = create_study(1, "Formats", date.today())
    dataset = create_ophthalmic_photograph(encode_jpeg(RETINA[:8, :8]), study, Eye.LEFT)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update({"Rows": shape[0], "Columns": shape[1], "NumberOfFrames": len(frames)} | attributes)
    del dataset.PixelData
    frames = [bytes(frame) for frame in frames]
    if syntax in NATIVE_SYNTAXES:
        dataset.add_new("PixelData", "OW" if dataset.BitsAllocated > 8 else "OB", b"".join(frames))
    else:
        dataset.add_new("PixelData", "OB", encapsulate(frames, fragments_per_frame, has_bot=False))
        dataset["PixelData"].is_undefined_length = True
    return dataset


def encode_photograph(dataset):
    """Return `dataset` as a DICOM file. pydicom cannot write JPEG XL, whose UID has the same length as HTJ2K's."""
    if dataset.file_meta.TransferSyntaxUID != JPEG_XL_LOSSLESS:
        return encode_dataset(dataset)
    dataset.file_meta.TransferSyntaxUID = uid.HTJ2KLossless
    return encode_dataset(dataset).replace(uid.HTJ2KLossless.encode(), JPEG_XL_LOSSLESS.encode())


def decode_photograph(dataset, frame_number=1):
    """Write `dataset` as a file, and decode that as the daemon does."""
    return decode_image(validate_source(parse_dicom(encode_photograph(dataset)), frame_number).image)
