"""A DICOM frame decodes to the same pixels however it is encoded, or fails with the cause."""

import pickle
from itertools import product

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space

from daemon.demo.synthetic_studies import encode_jpeg
from daemon.errors import NotAFundusError, UnreadableError
from daemon.imaging.jpeg import render_photograph
from daemon.ingest.decoding import decode_image
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.source import validate_source
from tests.support.encodings import (
    JPEG_XL_LOSSLESS,
    LOSSLESS_CODECS,
    NATIVE_SYNTAXES,
    RETINA,
    create_photograph,
    decode_photograph,
    encode_photograph,
)
from tests.support.review import decode_pixels
from training.data.image_files import read_image

SURROUNDS = {
    "black": RETINA,
    "white": np.where(RETINA.max(axis=2, keepdims=True) < 10, np.uint8(255), RETINA),
    "none": np.ascontiguousarray(RETINA[45:-45, 45:-44]),
}
LABELS = ("RGB", "YBR_FULL", "YBR_FULL_422")
BASELINE_STREAM = encode_jpeg(RETINA)
STREAMS = {
    "baseline": BASELINE_STREAM,
    "12-bit": imagecodecs.jpeg8_encode(RETINA.astype(np.uint16) << 4, bitspersample=12),
    "lossless": LOSSLESS_CODECS[uid.JPEGLosslessSV1](RETINA, 8),
    "lossless 16-bit": LOSSLESS_CODECS[uid.JPEGLosslessSV1](RETINA.astype(np.uint16) << 8, 16),
    **{
        syntax.name: LOSSLESS_CODECS[syntax](RETINA, 8)
        for syntax in (uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless)
    },
    "JPEG XL": LOSSLESS_CODECS[JPEG_XL_LOSSLESS](RETINA, 8),
}


def get_mean_error(pixels, expected_pixels):
    return np.abs(pixels.astype(int) - expected_pixels).mean()


def create_lossy_photograph(pixels, bit_depth, is_ycbcr, has_marker, label):
    components = convert_color_space(pixels, "RGB", "YBR_FULL") if is_ycbcr else pixels
    samples = components.astype(np.uint16) << 4 if bit_depth == 12 else components
    # Declared as YCbCr, the components are stored unchanged after an 18-byte JFIF segment.
    stream = imagecodecs.jpeg8_encode(samples, 98, colorspace="YCbCr", subsampling="444", bitspersample=bit_depth)
    stream = stream if has_marker else stream[:2] + stream[20:]
    syntax = uid.JPEGExtended12Bit if bit_depth == 12 else uid.JPEGBaseline8Bit
    return create_photograph([stream], syntax, pixels.shape, PhotometricInterpretation=label)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    syntax=st.sampled_from([*NATIVE_SYNTAXES, *LOSSLESS_CODECS]),
    bit_depth=st.sampled_from([8, 10, 12, 14, 16]),
    states_container_depth=st.booleans(),
    is_planar=st.booleans(),
    is_ycbcr=st.booleans(),
    label=st.sampled_from(LABELS),
    surround=st.sampled_from(list(SURROUNDS)),
)
def test_decode_frame_any_lossless_encoding_returns_same_pixels(
    syntax, bit_depth, states_container_depth, is_planar, is_ycbcr, label, surround
):
    pixels = SURROUNDS[surround]
    components = convert_color_space(pixels, "RGB", "YBR_FULL") if is_ycbcr else pixels
    samples = components if bit_depth == 8 else components.astype(np.uint16) << (bit_depth - 8)
    if syntax in NATIVE_SYNTAXES:
        samples = samples.astype(samples.dtype.newbyteorder("<" if syntax.is_little_endian else ">"))
        content = (np.moveaxis(samples, 2, 0) if is_planar else samples).tobytes()
    else:
        content = LOSSLESS_CODECS[syntax](samples, bit_depth)
    photograph = create_photograph(
        [content],
        syntax,
        pixels.shape,
        PhotometricInterpretation=label,
        PlanarConfiguration=int(is_planar),
        BitsAllocated=8 * samples.itemsize,
        BitsStored=8 * samples.itemsize if states_container_depth else bit_depth,
    )

    # The conversion to YCbCr and back rounds twice.
    np.testing.assert_allclose(decode_photograph(photograph).astype(int), pixels, atol=2 if is_ycbcr else 0)


@pytest.mark.parametrize(("surround", "bit_depth"), list(product(SURROUNDS, (8, 12))))
def test_decode_frame_any_lossy_jpeg_labelling_preserves_colours(surround, bit_depth):
    pixels = SURROUNDS[surround]
    for is_ycbcr, has_marker, label in product((False, True), (False, True), LABELS):
        photograph = create_lossy_photograph(pixels, bit_depth, is_ycbcr, has_marker, label)
        assert get_mean_error(decode_photograph(photograph), pixels) < 2, (is_ycbcr, has_marker, label)


@pytest.mark.parametrize("is_ycbcr", [False, True])
def test_decode_frame_in_daemon_review_site_and_training_gives_same_pixels(is_ycbcr, tmp_path):
    photograph = create_lossy_photograph(SURROUNDS["none"], 8, is_ycbcr, has_marker=False, label="RGB")
    (tmp_path / "photograph.dcm").write_bytes(encode_photograph(photograph))
    pixels = decode_photograph(photograph)

    np.testing.assert_array_equal(read_image(tmp_path / "photograph.dcm"), pixels)
    assert get_mean_error(decode_pixels(render_photograph(photograph).full_jpeg), pixels) < 2


@pytest.mark.parametrize("name", STREAMS)
def test_decode_frame_header_with_wrong_syntax_depth_and_layout_follows_stream(name):
    attributes = {"BitsAllocated": 16, "BitsStored": 12, "PlanarConfiguration": 1, "SamplesPerPixel": 1}
    photograph = create_photograph([STREAMS[name]], PhotometricInterpretation="RGB", **attributes)
    assert get_mean_error(decode_photograph(photograph), RETINA) < 3


def test_decode_frame_monochrome_label_follows_component_count_of_stream():
    colour, grey = (
        create_photograph([stream], PhotometricInterpretation="MONOCHROME2", SamplesPerPixel=1)
        for stream in (BASELINE_STREAM, imagecodecs.jpeg8_encode(RETINA[..., 1].copy()))
    )
    assert get_mean_error(decode_photograph(colour), RETINA) < 3
    with pytest.raises(NotAFundusError, match="monochrome"):
        validate_source(grey)
    grey.PhotometricInterpretation = "RGB"
    with pytest.raises(UnreadableError, match="header and the pixels disagree"):
        decode_photograph(grey)


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("retained_fraction", [0.3, 0.85, 0.99])
@pytest.mark.parametrize("suffix", [b"", b"\xff\xd9"])
def test_decode_frame_truncated_stream_raises(name, retained_fraction, suffix):
    stream = STREAMS[name][: int(retained_fraction * len(STREAMS[name]))] + suffix
    with pytest.raises(UnreadableError, match="truncated or corrupt"):
        decode_photograph(create_photograph([stream]))


@pytest.mark.parametrize("inserted_bytes", [b"", b"\x55" * 3000], ids=["deleted", "overwritten"])
def test_decode_frame_jpeg_with_damaged_scan_raises(inserted_bytes):
    stream = BASELINE_STREAM[:3000] + inserted_bytes + BASELINE_STREAM[6000:]
    with pytest.raises(UnreadableError, match="truncated or corrupt"):
        decode_photograph(create_photograph([stream]))


@pytest.mark.parametrize(
    "stream",
    [
        BASELINE_STREAM[:-2],
        BASELINE_STREAM[:-2] + bytes(1000) + b"\xff\xd9",
        BASELINE_STREAM[:-2] + bytes(range(40)) + b"\xff\xd9",
        BASELINE_STREAM + b"trailer",
        BASELINE_STREAM[:20] + b"\0\0\0" + BASELINE_STREAM[20:],
        BASELINE_STREAM[:11] + b"\x07" + BASELINE_STREAM[12:],
    ],
    ids=[
        "no EOI",
        "padding before EOI",
        "record before EOI",
        "trailer",
        "padding between segments",
        "unknown JFIF version",
    ],
)
def test_decode_frame_irregular_jpeg_with_intact_pixels_is_decoded(stream):
    np.testing.assert_array_equal(decode_photograph(create_photograph([stream])), decode_pixels(BASELINE_STREAM))


@pytest.mark.parametrize(
    ("samples", "attributes", "expected_message"),
    [
        (RETINA, {"SamplesPerPixel": 1}, "header and the pixels disagree: a frame has"),
        (RETINA, {"Columns": RETINA.shape[1] - 1}, "header and the pixels disagree: a frame has"),
        (RETINA, {"PlanarConfiguration": 1}, "Planar Configuration is 1"),
        (np.moveaxis(RETINA, 2, 0), {}, "Planar Configuration is 0"),
        (RETINA, {"BitsAllocated": 32}, "unsupported: Bits Allocated is 32"),
        (RETINA, {"PhotometricInterpretation": "HSV"}, "HSV is unsupported"),
    ],
)
def test_decode_frame_native_pixels_contradicting_header_raise_with_cause(samples, attributes, expected_message):
    attributes = {"PhotometricInterpretation": "RGB"} | attributes
    with pytest.raises(UnreadableError, match=expected_message):
        decode_photograph(create_photograph([samples.tobytes()], uid.ExplicitVRLittleEndian, **attributes))


def test_decode_frame_video_transfer_syntax_is_reported_as_unsupported():
    with pytest.raises(UnreadableError, match=r"MPEG2.* is unsupported"):
        decode_photograph(create_photograph([b"\0\0\1\xb3" * 50], uid.MPEG2MPML))


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize("scale", [1, 256, 257])
def test_decode_frame_palette_color_after_pickling_returns_palette_colours(syntax, scale):
    image = Image.fromarray(RETINA).quantize()
    palette = np.resize(image.getpalette(), (256, 3)) * scale
    attributes = {"PhotometricInterpretation": "PALETTE COLOR", "SamplesPerPixel": 1}
    photograph = create_photograph([image.tobytes()], syntax, **attributes)
    for channel, entries in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        photograph.add_new(f"{channel}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        content = entries.astype("<u2" if syntax.is_little_endian else ">u2").tobytes()
        photograph.add_new(f"{channel}PaletteColorLookupTableData", "OW", content)

    source = pickle.loads(pickle.dumps(validate_source(parse_dicom(encode_photograph(photograph)))))

    np.testing.assert_array_equal(decode_image(source.image), image.convert("RGB"))
