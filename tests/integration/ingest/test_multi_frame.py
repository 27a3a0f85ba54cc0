"""Each frame of a colour multi-frame instance is a photograph with its own results."""

import io

import numpy as np
import pydicom
import pytest
from pydicom import uid
from sqlalchemy import select

from daemon.batch.local_files import analyse_files
from daemon.batch.retrieval import SourceRetriever
from daemon.demo.synthetic_studies import encode_jpeg
from daemon.imaging.jpeg import render_photograph
from daemon.ingest.decoding import decode_image
from daemon.ingest.multi_frame import encode_frame, extract_frame
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.source import validate_source
from daemon.settings.compute import ComputeSettings
from daemon.settings.triage import TriageSettings
from storage.dicom.common import create_dataset, encode_dataset, get_frame_number, get_laterality
from storage.domain.artifacts import ArtifactName
from storage.domain.dicom_entities import Eye
from storage.errors import StorageError
from storage.models.screening import Photograph
from storage.repositories.photographs import reset_for_analysis
from tests.support.batch_harness import filter_results
from tests.support.dicom import list_dciodvfy_errors
from tests.support.encodings import (
    JPEG_XL_LOSSLESS,
    LOSSLESS_CODECS,
    NATIVE_SYNTAXES,
    RETINA,
    create_photograph,
    encode_photograph,
)
from tests.support.fake_pipeline import build_fake_result, create_fake_pipeline
from tests.support.review import decode_pixels

FRAMES = [RETINA, RETINA[:, ::-1].copy(), RETINA[::-1].copy()]
STREAMS = [encode_jpeg(frame) for frame in FRAMES]


def list_referenced_frames(result):
    return {int(element.value) for element in result.iterall() if element.keyword == "ReferencedFrameNumber"}


def assert_frames_are_archived(harness):
    """Assert that each frame is one photograph of one case, and that the review site shows that frame."""
    with harness.database.open_read_session() as session:
        photographs = session.scalars(select(Photograph).order_by(Photograph.frame_number)).all()
        assert len({photograph.case_id for photograph in photographs}) == 1
        for photograph, stream in zip(photographs, STREAMS, strict=True):
            assert photograph.current_result
            source = parse_dicom(harness.archive.read_file(photograph.current_files[ArtifactName.SOURCE]))
            np.testing.assert_array_equal(decode_pixels(render_photograph(source).full_jpeg), decode_pixels(stream))


@pytest.mark.parametrize("syntax", [*NATIVE_SYNTAXES, uid.RLELossless, uid.JPEGLSLossless, JPEG_XL_LOSSLESS])
def test_extract_frame_after_archiving_decodes_to_that_frame(syntax):
    contents = [LOSSLESS_CODECS[syntax](frame, 8) if syntax in LOSSLESS_CODECS else frame.tobytes() for frame in FRAMES]
    fragment_count = 3 if syntax == uid.JPEGLSLossless else 1
    photograph = create_photograph(contents, syntax, RETINA.shape, fragment_count, PhotometricInterpretation="RGB")
    dataset = parse_dicom(encode_photograph(photograph))
    for frame_number, pixels in enumerate(FRAMES, 1):
        source = validate_source(parse_dicom(encode_frame(extract_frame(dataset, frame_number))))
        assert get_frame_number(source.header) == frame_number
        np.testing.assert_array_equal(decode_image(source.image), pixels)
    assert dataset.NumberOfFrames == len(FRAMES)


def test_validate_source_frames_of_both_eyes_have_their_own_laterality():
    groups = [create_dataset(FrameAnatomySequence=[create_dataset(FrameLaterality=side)]) for side in "RL"]
    dataset = create_photograph(STREAMS[:2], ImageLaterality="B", PerFrameFunctionalGroupsSequence=groups)
    assert [get_laterality(validate_source(dataset, number).header) for number in (1, 2)] == [Eye.RIGHT, Eye.LEFT]


def test_build_result_second_frame_is_referenced_by_conformant_objects(tmp_path):
    for file in build_fake_result(validate_source(create_photograph(STREAMS), 2)).files:
        if file.sop_uid:
            (tmp_path / file.name).write_bytes(file.content)
            assert list_referenced_frames(pydicom.dcmread(io.BytesIO(file.content))) == {2}
            assert list_dciodvfy_errors(tmp_path / file.name, tmp_path) == []


def test_analyse_files_multi_frame_file_writes_one_result_for_each_frame(tmp_path):
    def analyze_streams(streams):
        (tmp_path / "eyes.dcm").write_bytes(encode_dataset(create_photograph(streams)))
        pipeline = create_fake_pipeline(ComputeSettings(), TriageSettings(), 1)
        results = analyse_files({tmp_path / "eyes.dcm": tmp_path / "eyes"}, pipeline, write_masks=False)
        return [str(result.relative_directory) for _, result in results]

    assert analyze_streams(STREAMS) == ["eyes", "eyes/frame-2", "eyes/frame-3"]
    assert list_referenced_frames(pydicom.dcmread(tmp_path / "eyes/frame-3/report.dcm")) == {3}
    assert analyze_streams(STREAMS[:1]) == ["eyes"]
    assert list(tmp_path.rglob("result.json")) == [tmp_path / "eyes/result.json"]


def test_run_multi_frame_instance_delivers_each_frame_once_from_one_retrieval(batch_harness, faulty_pacs):
    faulty_pacs.add_instances([create_photograph(STREAMS)])

    assert [batch_harness.run_batch().counters.analysed for _ in range(2)] == [3, 0]

    assert list(faulty_pacs.retrieval_counts.values()) == [1]
    reports = [result for result in filter_results(faulty_pacs.list_instances()) if result.Modality == "SR"]
    assert sorted(number for report in reports for number in list_referenced_frames(report)) == [1, 2, 3]
    batch_harness.write_repository(reset_for_analysis, 3, "test", "test", retrieve_again=True)
    assert batch_harness.run_batch().errors == []
    assert_frames_are_archived(batch_harness)


def test_run_pushed_multi_frame_instance_interrupted_while_splitting_loses_no_frame(batch_harness, monkeypatch):
    def fail_to_archive(*_):
        raise StorageError("The disk is full.")

    content = encode_dataset(create_photograph(STREAMS))
    SourceRetriever(batch_harness.context).store_pushed_instance(content)
    with monkeypatch.context() as patch:
        patch.setattr(SourceRetriever, "_archive_source", fail_to_archive)
        assert batch_harness.run_batch().errors
    SourceRetriever(batch_harness.context).store_pushed_instance(content)

    assert batch_harness.run_batch().counters.analysed == 3
    assert_frames_are_archived(batch_harness)
