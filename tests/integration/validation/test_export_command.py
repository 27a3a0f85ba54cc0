import csv
from datetime import date

import pytest
from pyarrow import parquet
from sqlalchemy import select
from typer.testing import CliRunner

from daemon.cli import app
from daemon.context import open_site
from daemon.errors import FundusdError
from daemon.settings import read_settings
from storage.domain.dicom_entities import Eye, PatientIdentity, Study
from storage.domain.review import AuditAction, CaseGrading, EyeGrading, Grade, Outcome, Role, User
from storage.domain.states import PhotographState
from storage.models.auth import AuditLogEntry
from storage.models.screening import Photograph, Result
from storage.repositories.cases import get_or_create_case
from storage.repositories.review.verdicts import compute_case_revision, record_verdict
from tests.support.result_summaries import create_result_summary
from tests.support.site import write_settings

PATIENT = PatientIdentity("main", "MRN-7731", "Quill^Ada", "19600615")
REVIEWER = User("dr.finch", "Dr Finch", frozenset({Role.REVIEWER}))


def add_case(unit, month, referral_score, *, is_withdrawn=False):
    case = get_or_create_case(unit, Study(f"1.2.840.{month}", PATIENT, date(2026, month, 1), f"ACC-{month}", "Quill"))
    summary = create_result_summary(referral_score=referral_score)
    result = Result(bundle="b", created_at=unit.now, summary=summary, withdrawn_at=unit.now if is_withdrawn else None)
    identifiers = dict.fromkeys(("pacs", "study_uid", "series_uid", "sop_uid", "sop_class"), case.study_uid)
    state = PhotographState.DELIVERED
    unit.session.add(Photograph(**identifiers, case=case, eye=Eye.LEFT, state=state, results=[result]))
    unit.session.flush()
    return case


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    config_path = write_settings(tmp_path_factory.mktemp("site"), 4242, "DEMO")
    with open_site(read_settings(config_path)) as context, context.store.begin_write() as unit:
        case = add_case(unit, 6, 0.9)
        add_case(unit, 7, 0.2)
        add_case(unit, 8, 0.5, is_withdrawn=True)
        eyes = (EyeGrading(Eye.RIGHT, Grade.UNGRADABLE), EyeGrading(Eye.LEFT, Grade.SEVERE))
        grading = CaseGrading(eyes, Outcome.REFER, "Telephoned Mrs Quill.")
        revision = compute_case_revision(unit, case)
        record_verdict(unit, case, REVIEWER, grading, expected_revision=revision, requires_second_reading=False)
    return config_path


@pytest.fixture
def run_export(config_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["export", "--config", str(config_path)]
    return lambda options: CliRunner().invoke(app, arguments + options.split(), catch_exceptions=False)


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_export_as_csv_has_current_results_and_verdicts_without_identifiers(run_export, tmp_path, config_path):
    run_export("--out out --links links.csv")

    first, second = sorted(read_rows("out/results.csv"), key=lambda row: row["shifted_study_date"])
    assert [(row["referral_score"], row["age"]) for row in (first, second)] == [("0.9", "65"), ("0.2", "66")]
    assert first["patient"] == second["patient"]
    first_date, second_date = (date.fromisoformat(row["shifted_study_date"]) for row in (first, second))
    assert (second_date - first_date).days == 30
    assert first_date < date(2026, 6, 1)
    verdicts = [(row["case"], row["eye"], row["grade"]) for row in read_rows("out/verdicts.csv")]
    assert verdicts == [(first["case"], "R", ""), (first["case"], "L", "3")]
    assert [row["column"] for row in read_rows("out/results_dictionary.csv")] == list(first)
    exported_text = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert [text for text in ("MRN-", "Quill", "19600615", "ACC-", "1.2.840", "inch") if text in exported_text] == []
    assert {row["case"]: row["accession"] for row in read_rows("links.csv")}[first["case"]] == "ACC-6"
    assert (tmp_path / "links.csv").stat().st_mode & 0o077 == 0
    with open_site(read_settings(config_path)) as context, context.store.begin_read() as unit:
        actions = unit.session.scalars(select(AuditLogEntry.action)).all()
    assert actions.count(AuditAction.COHORT_EXPORTED_WITH_LINKS) == 3


def test_export_with_same_key_repeats_pseudonyms_and_without_key_does_not(run_export):
    for options in ("--out first --key key", "--out second --key key --format parquet", "--out third"):
        run_export(f"{options} --since 2026-07-01")

    [first], [third] = read_rows("first/results.csv"), read_rows("third/results.csv")
    [second] = parquet.read_table("second/results.parquet").to_pylist()
    assert first["patient"] == second["patient"] != third["patient"]
    assert first == {name: "" if value is None else str(value) for name, value in second.items()}
    assert parquet.read_table("second/verdicts.parquet").num_rows == 0


@pytest.mark.parametrize(
    ("options", "expected_message"), [("--key out/key", "outside --out"), ("--since 2030-01-01", "no screened case")]
)
def test_export_with_invalid_options_writes_nothing(run_export, tmp_path, options, expected_message):
    with pytest.raises(FundusdError, match=expected_message):
        run_export(f"--out out {options}")
    assert list(tmp_path.iterdir()) == []
