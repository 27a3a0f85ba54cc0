from datetime import date

from daemon.context import open_site
from daemon.demo.synthetic_studies import create_study
from daemon.settings import read_settings
from daemon.triage.thresholds import resolve_thresholds
from monai_bundle.manifest import Bundle
from storage.domain.dicom_entities import Eye
from storage.domain.review import CaseGrading, EyeGrading, Grade, Outcome, Role, User
from storage.domain.states import PhotographState
from storage.domain.triage import TriageThresholds
from storage.models.screening import Photograph, Result
from storage.repositories.cases import get_or_create_case
from storage.repositories.review.verdicts import compute_case_revision, record_verdict
from tests.support.result_summaries import create_result_summary
from tests.support.site import run_fundusd, write_settings

REVIEWER = User("reviewer", "Reviewer", frozenset({Role.REVIEWER}))


def add_reviewed_case(
    unit, patient_number, referral_score, grade, bundle_version, *, is_calibrated=False, camera="Acme One"
):
    case = get_or_create_case(unit, create_study(patient_number, "Graded", date(2026, 1, 1)))
    thresholds = TriageThresholds(0.5, calibrated=is_calibrated)
    summary = create_result_summary(referral_score=referral_score, thresholds=thresholds)
    result = Result(bundle=bundle_version, created_at=unit.now, summary=summary)
    identifiers = dict.fromkeys(("pacs", "study_uid", "series_uid", "sop_uid", "sop_class"), str(patient_number))
    unit.session.add(
        Photograph(**identifiers, camera=camera, case=case, state=PhotographState.DELIVERED, results=[result])
    )
    unit.session.flush()
    grading = CaseGrading((EyeGrading(Eye.RIGHT, Grade.NONE), EyeGrading(Eye.LEFT, grade)), Outcome.REFER)
    revision = compute_case_revision(unit, case)
    record_verdict(unit, case, REVIEWER, grading, expected_revision=revision, requires_second_reading=False)


def test_calibrate_with_graded_cases_writes_threshold_and_preserves_comments(tmp_path):
    config_path = write_settings(tmp_path, 4242, "ORTHANC", extra_settings="# Ask radiology first.\n")
    bundle = Bundle()
    with open_site(read_settings(config_path)) as context, context.store.begin_write() as unit:
        for index in range(30):
            add_reviewed_case(unit, index, (40 + index) / 100, Grade.MODERATE, bundle.version)
            add_reviewed_case(unit, 100 + index, (13 + index) / 100, Grade.MILD, bundle.version)
        add_reviewed_case(unit, 200, 0.01, Grade.SEVERE, "another bundle")
        add_reviewed_case(unit, 201, 0.01, Grade.SEVERE, bundle.version, is_calibrated=True)
        add_reviewed_case(unit, 203, 0.01, Grade.SEVERE, bundle.version, camera="Acme Two")
        add_reviewed_case(unit, 202, 0.99, Grade.UNGRADABLE, bundle.version)

    rejected = run_fundusd("calibrate", "--config", config_path, "--miss-rate", 0.05, cwd=tmp_path)
    accepted = run_fundusd("calibrate", "--config", config_path, "--miss-rate", 0.1, cwd=tmp_path)

    assert "there are 30" in rejected.stderr
    assert "misses 0 of 30 referable cases" in accepted.stdout
    assert "flags 10% of the 30 others" in accepted.stdout
    assert "camera 'acme two' will be queued" in accepted.stdout
    triage_settings = read_settings(config_path).triage
    thresholds = resolve_thresholds(bundle, triage_settings, "Acme One")
    assert (thresholds.referral_score, thresholds.calibrated) == (0.4, True)
    assert not resolve_thresholds(bundle, triage_settings, "Acme Two").calibrated
    assert "# Ask radiology first." in config_path.read_text()
    assert (tmp_path / "calibration.png").read_bytes().startswith(b"\x89PNG")
