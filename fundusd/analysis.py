"""Analyses one photograph in the calling process, so that scripts need no `__main__` guard."""

import io
import os
import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pydicom
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from PIL import Image

from daemon.analysis.analyzer import PhotographAnalyzer
from daemon.compute.pipeline import build_outcome
from daemon.errors import UnreadableError
from daemon.ingest.decoding import translate_decoding_errors
from daemon.ingest.source import SourceImage, format_source_path, parse_source_frames, read_source_file
from daemon.results.builder import PhotographResult
from daemon.settings.local import read_local_settings
from daemon.triage.thresholds import resolve_site_thresholds
from monai_bundle.backends.base import Device
from monai_bundle.decoding.limits import validate_image_size
from monai_bundle.manifest import Bundle, resolve_bundle
from storage.dicom.seg_frames import iterate_binary_masks
from storage.domain.artifacts import ArtifactName
from storage.domain.result_summary import ResultSummary

type PathArgument = str | os.PathLike[str]

_ANALYSIS_LOCK = threading.Lock()
"""A backend has buffers for only one photograph."""


@dataclass(frozen=True)
class Analysis:
    """The result of `analyze`. A notebook displays it as its overlay. The arrays are decoded on first access."""

    summary: ResultSummary
    """The typed form of `result.json`."""
    _result: PhotographResult = field(repr=False)

    @cached_property
    def masks(self) -> dict[str, NDArray[np.bool_]]:
        """Each segment's mask by label, with the photograph's shape (rows, columns)."""
        seg_content = self._result.get_file_content(ArtifactName.SEGMENTATION)
        return {label: mask.view(np.bool_) for label, mask in iterate_binary_masks(seg_content)}

    @cached_property
    def uncertainty_maps(self) -> dict[str, NDArray[np.float32]]:
        """Each uncertainty map by label, with shape (rows, columns) and values from 0 to 1."""
        seg = pydicom.dcmread(io.BytesIO(self._result.get_file_content(ArtifactName.UNCERTAINTY)))
        frames = seg.pixel_array / np.float32(seg.MaximumFractionalValue)
        return {segment.SegmentLabel: frame for segment, frame in zip(seg.SegmentSequence, frames, strict=True)}

    @cached_property
    def overlay(self) -> NDArray[np.uint8]:
        """The pixels of `overlay.png`, as RGB."""
        return np.array(Image.open(io.BytesIO(self._repr_png_())))

    def _repr_png_(self) -> bytes:
        return self._result.get_file_content(ArtifactName.OVERLAY)


def analyze(
    image: PathArgument | NDArray[np.uint8], *, bundle: PathArgument | None = None, config: PathArgument | None = None
) -> Analysis:
    """Analyse one colour fundus photograph, with the same result as `fundusd analyze`.

    Args:
        image: The path of a DICOM, JPEG, PNG or TIFF file, or uint8 RGB pixels of shape (rows, columns, 3).
        bundle: A bundle directory. The default is the bundle of `config`, or else the shipped one.
        config: A settings file, from which the bundle, the device and the thresholds are read.

    Raises:
        SkippedPhotographError: `image` is not a colour fundus photograph.
        UnreadableError: `image` is missing, corrupt or over a limit, or is an array of another shape or dtype.
        BundleError: The bundle is invalid, or cannot run on the device.
        SettingsError: `config` is missing or invalid.
    """
    compute_settings, triage_settings = read_local_settings(
        Path(config) if config else None, Path(bundle) if bundle else None
    )
    if isinstance(image, str | os.PathLike):
        source, source_name = read_source_file(Path(image)), format_source_path(Path(image))
    else:
        source, source_name = _encode_array(np.asarray(image)), None
    with _ANALYSIS_LOCK:
        analyzer = _load_analyzer(resolve_bundle(compute_settings.bundle), compute_settings.device)
        analysis = analyzer.analyze_image(source.image)
    thresholds = resolve_site_thresholds(analyzer.segmenter.bundle, triage_settings)
    outcome = build_outcome(None, source.header, analysis, thresholds)
    if outcome.result is None:
        raise UnreadableError(outcome.message)
    return Analysis(outcome.result.summary.model_copy(update={"source": source_name}), outcome.result)


@cached(LRUCache(maxsize=1), key=lambda bundle, device: (bundle.version, device))
def _load_analyzer(bundle: Bundle, device: Device) -> PhotographAnalyzer:
    return PhotographAnalyzer.from_bundle(bundle, device)


@translate_decoding_errors()
def _encode_array(pixels: NDArray[np.uint8]) -> SourceImage:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or not pixels.size:
        raise UnreadableError(
            f"image must be a path or a uint8 array of shape (rows, columns, 3), not {pixels.dtype} {pixels.shape}."
        )
    validate_image_size(*pixels.shape[:2])
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "TIFF")
    return parse_source_frames(buffer.getvalue())[0]
