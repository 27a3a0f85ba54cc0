"""One photograph decodes to the same pixels from each encoding that cameras and image editors write."""

import io
import pickle
import shutil
import subprocess
from datetime import date

import cv2
import numpy as np
import pydicom
import pytest
from PIL import ExifTags, Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from daemon.ingest.decoding import decode_image
from daemon.ingest.source import read_source_file
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import Eye

RGB_PIXELS = np.ascontiguousarray(load_retina_image()[::5, 11::5])
UINT16_PIXELS = RGB_PIXELS.astype(np.uint16)
YBR_PIXELS = convert_color_space(RGB_PIXELS, "RGB", "YBR_FULL")


def create_jpeg_dataset(jpeg_bytes=None):
    study = create_study(1, "Formats", date(2026, 1, 1))
    return create_ophthalmic_photograph(jpeg_bytes or encode_jpeg(RGB_PIXELS), study, Eye.LEFT)


def create_native_dataset(samples=RGB_PIXELS, bits_stored=8, syntax=uid.ExplicitVRLittleEndian, **attributes):
    dataset = create_jpeg_dataset()
    del dataset.PixelData
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PhotometricInterpretation = "RGB"
    dataset.BitsAllocated = 8 * samples.itemsize
    dataset.BitsStored = bits_stored
    dataset.HighBit = bits_stored - 1
    dataset.add_new("PixelData", "OW" if bits_stored > 8 else "OB", samples.tobytes())
    dataset.update(attributes)
    return dataset


def encode_native_dicom(*args, **kwargs):
    return encode_dataset(create_native_dataset(*args, **kwargs))


def encode_compressed_dicom(transfer_syntax, plugin):
    dataset = create_native_dataset()
    dataset.compress(transfer_syntax, encoding_plugin=plugin)
    return encode_dataset(dataset)


def encode_lossless_jpeg_dicom(scratch_directory):
    if not shutil.which("dcmcjpeg"):
        pytest.skip("dcmcjpeg is not installed (Debian: dcmtk)")
    input_path, output_path = scratch_directory / "native.dcm", scratch_directory / "compressed.dcm"
    input_path.write_bytes(encode_native_dicom())
    subprocess.run(["dcmcjpeg", "+e1", input_path, output_path], check=True)
    return output_path.read_bytes()


def encode_jpeg_2000_dicom():
    dataset = create_jpeg_dataset()
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    dataset.PhotometricInterpretation = "YBR_RCT"
    dataset.PixelData = encapsulate([encode_with_pillow(Image.fromarray(RGB_PIXELS), "JPEG2000", no_jp2=True, mct=1)])
    return encode_dataset(dataset)


def encode_with_pillow(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_with_opencv(extension, rgb_samples):
    return cv2.imencode(extension, rgb_samples[..., ::-1])[1].tobytes()


def encode_dicom_without_preamble():
    dataset = create_native_dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    buffer = io.BytesIO()
    dataset.save_as(buffer, implicit_vr=True, little_endian=True)
    return buffer.getvalue()


def encode_png_with_exif_rotation():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_with_pillow(Image.fromarray(np.rot90(RGB_PIXELS)), "PNG", exif=exif)


def encode_png_with_transparent_background():
    is_background = RGB_PIXELS.max(axis=2, keepdims=True) == 0
    rgba_pixels = np.dstack([np.where(is_background, 255, RGB_PIXELS), ~is_background * np.uint8(255)])
    return encode_with_pillow(Image.fromarray(rgba_pixels), "PNG")


def encode_dicom_without_jfif_marker(components):
    """Return a JPEG Baseline instance labelled RGB, whose stream does not specify its colour space."""
    image = Image.frombytes("YCbCr", RGB_PIXELS.shape[1::-1], components.tobytes())
    jpeg_bytes = encode_with_pillow(image, "JPEG", quality=98, subsampling=0)
    assert jpeg_bytes[2:4] == b"\xff\xe0"
    dataset = create_jpeg_dataset(jpeg_bytes[:2] + jpeg_bytes[20:])
    dataset.PhotometricInterpretation = "RGB"
    return encode_dataset(dataset)


def decode_file_content(content, scratch_directory):
    (scratch_directory / "IMG0001").write_bytes(content)
    return decode_image(read_source_file(scratch_directory / "IMG0001").image)


LOSSLESS_ENCODERS = {
    "native": lambda _: encode_native_dicom(),
    "planar": lambda _: encode_native_dicom(np.moveaxis(RGB_PIXELS, 2, 0), PlanarConfiguration=1),
    "implicit, no preamble": lambda _: encode_dicom_without_preamble(),
    "deflated": lambda _: encode_native_dicom(syntax=uid.DeflatedExplicitVRLittleEndian),
    "16 bit": lambda _: encode_native_dicom(
        UINT16_PIXELS * 257, 16, SOPClassUID=uid.OphthalmicPhotography16BitImageStorage
    ),
    "12 of 16 bits, big endian": lambda _: encode_native_dicom(
        (UINT16_PIXELS << 4).astype(">u2"), 12, syntax=uid.ExplicitVRBigEndian
    ),
    "VL photographic": lambda _: encode_native_dicom(SOPClassUID=uid.VLPhotographicImageStorage, Modality="XC"),
    "secondary capture": lambda _: encode_native_dicom(SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="OT"),
    "RGB labelled YBR": lambda _: encode_native_dicom(PhotometricInterpretation="YBR_FULL"),
    "RLE": lambda _: encode_compressed_dicom(uid.RLELossless, "pydicom"),
    "JPEG-LS": lambda _: encode_compressed_dicom(uid.JPEGLSLossless, "pyjpegls"),
    "JPEG lossless": encode_lossless_jpeg_dicom,
    "JPEG 2000": lambda _: encode_jpeg_2000_dicom(),
    "PNG": lambda _: encode_with_pillow(Image.fromarray(RGB_PIXELS), "PNG"),
    "PNG with alpha": lambda _: encode_png_with_transparent_background(),
    "PNG with EXIF rotation": lambda _: encode_png_with_exif_rotation(),
    "16-bit PNG": lambda _: encode_with_opencv(".png", UINT16_PIXELS * 257),
    "16-bit TIFF": lambda _: encode_with_opencv(".tif", UINT16_PIXELS * 257),
    "12 bits in a 16-bit PNG": lambda _: encode_with_opencv(".png", UINT16_PIXELS << 4),
    "14 bits in a 16-bit TIFF": lambda _: encode_with_opencv(".tif", UINT16_PIXELS << 6),
    "10 bits with Bits Stored 16": lambda _: encode_native_dicom(UINT16_PIXELS << 2, 16),
    "TIFF with a thumbnail": lambda _: encode_with_pillow(
        Image.fromarray(RGB_PIXELS), "TIFF", save_all=True, append_images=[Image.fromarray(RGB_PIXELS[::4, ::4])]
    ),
}
LOSSY_ENCODERS = {
    "JPEG baseline": lambda: encode_dataset(create_jpeg_dataset()),
    "YBR": lambda: encode_native_dicom(YBR_PIXELS, PhotometricInterpretation="YBR_FULL"),
    "YBR 4:2:2": lambda: encode_native_dicom(
        YBR_PIXELS[:, :280].reshape(-1, 6)[:, [0, 3, 1, 2]], PhotometricInterpretation="YBR_FULL_422"
    ),
    "YBR labelled RGB": lambda: encode_native_dicom(YBR_PIXELS),
    "YCbCr JPEG without JFIF marker": lambda: encode_dicom_without_jfif_marker(YBR_PIXELS),
    "RGB JPEG without JFIF marker": lambda: encode_dicom_without_jfif_marker(RGB_PIXELS),
    "JPEG file": lambda: encode_jpeg(RGB_PIXELS),
}


@pytest.mark.parametrize("encoding", LOSSLESS_ENCODERS)
def test_decode_image_lossless_encoding_returns_identical_pixels(encoding, tmp_path):
    np.testing.assert_array_equal(decode_file_content(LOSSLESS_ENCODERS[encoding](tmp_path), tmp_path), RGB_PIXELS)


@pytest.mark.parametrize("encoding", LOSSY_ENCODERS)
def test_decode_image_lossy_encoding_preserves_colours(encoding, tmp_path):
    pixels = decode_file_content(LOSSY_ENCODERS[encoding](), tmp_path)
    assert np.abs(pixels.astype(int) - RGB_PIXELS).mean() < 2.5


def test_read_source_file_identifiers_in_jpeg_metadata_are_removed_from_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = "Demo^Formats"
    jpeg_bytes = encode_with_pillow(Image.fromarray(RGB_PIXELS), "JPEG", exif=exif, comment=b"DEMO-001")
    dataset = create_jpeg_dataset()
    dataset.PixelData = encapsulate([jpeg_bytes], fragments_per_frame=3)
    (tmp_path / "photograph").write_bytes(encode_dataset(dataset))

    image = read_source_file(tmp_path / "photograph").image

    assert b"Demo^Formats" not in pickle.dumps(image)
    assert b"DEMO-001" not in pickle.dumps(image)
    assert decode_image(image).shape == RGB_PIXELS.shape
