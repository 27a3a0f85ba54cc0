"""The objects that a default configuration stores, as Orthanc serves them and as cornerstone and DCMTK read them."""

import io
import json
import subprocess
from datetime import date
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from daemon.analysis.analyzer import STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT, UNCERTAINTY_SEGMENTS
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg
from daemon.pacs import create_pacs_client
from daemon.settings import Settings
from storage.dicom.codes import RATIO_UNIT
from storage.dicom.common import encode_dataset
from storage.dicom.measurement_report import Quantity, create_measurement_report
from storage.dicom.secondary_capture import create_secondary_capture
from storage.dicom.seg_frames import encode_binary_frames, encode_fractional_frames
from storage.dicom.segmentation import create_segmentation
from storage.domain.dicom_entities import Eye
from tests.support.batch_harness import build_dimse_section
from tests.support.dicom import list_dciodvfy_errors
from tests.support.orthanc import DICOMWEB_PLUGIN_PATH, ORTHANC_PATH, Orthanc

CORNERSTONE_DIRECTORY = Path(__file__).parents[2] / "support" / "cornerstone"
MASK_SEGMENTS = (*STRUCTURE_SEGMENTS, UNCERTAIN_REGION_SEGMENT)
SOURCE_KEYWORDS = ("SOPInstanceUID", "SeriesInstanceUID", "Rows", "Columns")
OCTET_STREAM = 'multipart/related; type="application/octet-stream"'
DICOM_PARTS = 'multipart/related; type="application/dicom"'
DECODER_BY_SYNTAX = {uid.JPEGBaseline8Bit: "dcmdjpeg", uid.JPEGLSLossless: "dcmdjpls", uid.RLELossless: "dcmdrle"}


class StoredResults:
    """The results of one photograph, stored in Orthanc. `paths` has the files that Orthanc holds, by name."""

    def __init__(self, orthanc, directory, protocol, shape, **pacs_overrides):
        directory.mkdir()
        rng = np.random.default_rng(0)
        image = encode_jpeg(rng.integers(0, 256, (*shape, 3), np.uint8))
        self.photograph = source = create_ophthalmic_photograph(image, create_study(1, "A", date.today()), Eye.LEFT)
        # The masks overlap, and the first is empty.
        self.masks = np.stack([rng.random(shape) < index / 20 for index in range(len(MASK_SEGMENTS))])
        maps = rng.integers(0, 21, (len(UNCERTAINTY_SEGMENTS), *shape), np.uint8)
        masks = create_segmentation(source, encode_binary_frames(MASK_SEGMENTS, self.masks, shape), "masks", 1, "b")
        map_frames = encode_fractional_frames(UNCERTAINTY_SEGMENTS, maps, shape, max_value=20)
        self.datasets = {
            "masks": masks,
            "maps": create_segmentation(source, map_frames, "maps", 2, "b"),
            "overlay": create_secondary_capture(masks, image),
            "report": create_measurement_report(source, [Quantity("score", RATIO_UNIT, 0.5)], [], "b"),
        }
        pacs_section = {
            "dimse": build_dimse_section(orthanc, ae_title="ORTHANC"),
            "dicomweb": {"name": "main", "url": f"http://127.0.0.1:{orthanc.http_port}/dicom-web"},
        }[protocol]
        settings = Settings.model_validate({"archive": {"path": directory}, "pacs": [pacs_section | pacs_overrides]})
        orthanc.upload_instances([source])
        self.paths = {name: directory / f"{name}.dcm" for name in self.datasets}
        self.rest_urls = {}
        with create_pacs_client(settings.pacs[0], settings) as client:
            for name, dataset in self.datasets.items():
                self.paths[name].write_bytes(encode_dataset(dataset))
                client.store_instance(self.paths[name])
                self.rest_urls[name] = orthanc.http.post("/tools/lookup", content=dataset.SOPInstanceUID).json()[0][
                    "Path"
                ]
                self.paths[name].write_bytes(orthanc.http.get(f"{self.rest_urls[name]}/file").content)


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    if not (ORTHANC_PATH and DICOMWEB_PLUGIN_PATH.exists()):
        pytest.skip("Orthanc is not installed (Debian: orthanc, orthanc-dicomweb)")
    with Orthanc(tmp_path_factory.mktemp("orthanc"), Plugins=[str(DICOMWEB_PLUGIN_PATH)]) as server:
        yield server


@pytest.fixture(scope="module")
def results_by_alignment(orthanc, tmp_path_factory):
    """A row of 1-bit pixels is aligned if it is a whole number of bytes."""
    directory = tmp_path_factory.mktemp("results")
    return {
        "aligned": StoredResults(orthanc, directory / "aligned", "dicomweb", (96, 128)),
        "unaligned": StoredResults(orthanc, directory / "unaligned", "dimse", (97, 131)),
    }


@pytest.fixture(params=["aligned", "unaligned"])
def results(request, results_by_alignment):
    return results_by_alignment[request.param]


def test_stored_results_every_orthanc_endpoint_serves_them(orthanc, results):
    study_url = f"/dicom-web/studies/{results.photograph.StudyInstanceUID}"
    requests = [(study_url, "*/*"), (f"{study_url}/metadata", "*/*")]
    for name, dataset in results.datasets.items():
        instance_url = f"{study_url}/series/{dataset.SeriesInstanceUID}/instances/{dataset.SOPInstanceUID}"
        requests += [(instance_url, DICOM_PARTS), (instance_url, f"{DICOM_PARTS}; transfer-syntax=*")]
        for index in range(dataset.get("NumberOfFrames", "Rows" in dataset)):
            frame_url = f"{instance_url}/frames/{index + 1}"
            requests += [(frame_url, accept) for accept in ("*/*", OCTET_STREAM, f"{OCTET_STREAM}; transfer-syntax=*")]
            requests += [(f"{frame_url}/rendered", "*/*"), (f"{results.rest_urls[name]}/frames/{index}/preview", "*/*")]

    failures = [(url, accept) for url, accept in requests if orthanc.http.get(url, headers={"Accept": accept}).is_error]

    assert failures == []
    for index, mask in enumerate(results.masks):
        content = orthanc.http.get(f"{results.rest_urls['masks']}/frames/{index}/image-uint8").content
        np.testing.assert_array_equal(np.asarray(Image.open(io.BytesIO(content))) > 0, mask)


def test_stored_results_pass_dciodvfy_and_dcmtk_decodes_compressed_ones(results, dicom_tools, tmp_path):
    decoded_names = set()
    for name, path in results.paths.items():
        assert list_dciodvfy_errors(path, tmp_path) == []
        stored = pydicom.dcmread(path)
        assert "left eye" in stored.SeriesDescription
        if stored.file_meta.TransferSyntaxUID.is_compressed:
            subprocess.run([DECODER_BY_SYNTAX[stored.file_meta.TransferSyntaxUID], path, tmp_path / name], check=True)
            decoded_names.add(name)
    assert decoded_names == {"maps", "overlay"} | ({"masks"} if results.photograph.Columns % 8 else set())
    masks_path = tmp_path / "masks" if "masks" in decoded_names else results.paths["masks"]
    np.testing.assert_array_equal(pydicom.dcmread(masks_path).pixel_array, results.masks)


def test_stored_masks_loaded_by_cornerstone_have_equal_pixel_counts(results_by_alignment, tmp_path):
    if not (CORNERSTONE_DIRECTORY / "node_modules").exists():
        pytest.skip(f"cornerstone is not installed (npm install --prefix {CORNERSTONE_DIRECTORY})")
    inputs = []
    expected_counts = []
    for alignment, results in results_by_alignment.items():
        archived_path = tmp_path / f"{alignment}.dcm"
        archived_path.write_bytes(encode_dataset(results.datasets["masks"]))
        source = {keyword: results.photograph.get(keyword) for keyword in SOURCE_KEYWORDS}
        for path in (results.paths["masks"], archived_path):
            inputs.append({"segPath": str(path), "source": source})
            expected_counts.append(
                {segment.label: mask.sum() for segment, mask in zip(MASK_SEGMENTS, results.masks, strict=True)}
            )
    command = ["node", CORNERSTONE_DIRECTORY / "count-segment-pixels.js", json.dumps(inputs)]

    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout

    assert json.loads(output.splitlines()[-1]) == expected_counts


def test_store_instance_deflate_enabled_keeps_masks_binary_and_deflated(orthanc, tmp_path):
    results = StoredResults(orthanc, tmp_path / "files", "dimse", (97, 131), deflate=True)
    stored = pydicom.dcmread(results.paths["masks"])
    assert (stored.SegmentationType, stored.file_meta.TransferSyntaxUID.is_deflated) == ("BINARY", True)
