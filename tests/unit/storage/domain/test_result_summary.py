import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from storage.domain.result_summary import AnalysisStatus, ResultSummary, UnanalysedSummary

RELEASE_ARCHIVES = sorted((Path(__file__).parents[3] / "compatibility" / "releases").glob("*.tar.xz"))


@pytest.fixture(scope="module", params=RELEASE_ARCHIVES, ids=lambda path: path.name)
def released_archive_directory(request, tmp_path_factory):
    site_directory = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(site_directory)
    return site_directory / "archive"


def test_result_summary_from_released_file_round_trips_byte_identical(released_archive_directory):
    contents = [path.read_bytes() for path in released_archive_directory.rglob("result.json")]
    assert contents
    summaries = map(ResultSummary.model_validate_json, contents)
    stored_values = (summary.model_dump(mode="json", exclude_unset=True) for summary in summaries)
    assert [json.dumps(values, indent=1).encode() + b"\n" for values in stored_values] == contents


def test_result_summary_from_released_database_round_trips_unchanged(released_archive_directory):
    with closing(sqlite3.connect(released_archive_directory / "ledger.sqlite")) as connection:
        rows = [json.loads(text) for (text,) in connection.execute("SELECT summary FROM results")]
    assert rows
    assert [ResultSummary.model_validate(row).model_dump(mode="json", exclude_unset=True) for row in rows] == rows


@pytest.mark.parametrize(("status", "reasons"), [(AnalysisStatus.SKIPPED, []), (AnalysisStatus.FAILED, ["failed"])])
def test_unanalysed_summary_by_status_is_flagged_only_if_failed(status, reasons):
    null_keys = (
        "uncertainty",
        "uncertainty_of",
        "referral_score",
        "fovea",
        "disc",
        "cup_to_disc",
        "avr",
        "retinopathy",
        "scores",
    )
    assert json.loads(UnanalysedSummary(status=status, message="The cause.").encode_json()) == {
        "status": status.value,
        "message": "The cause.",
        "gradable": False,
        "flagged": bool(reasons),
        "reasons": reasons,
        **dict.fromkeys(null_keys),
    }
