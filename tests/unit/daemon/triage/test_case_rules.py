import pytest

from daemon.triage.case_rules import triage_case
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState
from storage.domain.triage import CaseTriageInput, PhotographTriageInput, Reason, TriageThresholds
from tests.support.result_summaries import create_result_summary


def create_analysed(eye, **summary_overrides):
    return PhotographTriageInput(PhotographState.DELIVERED, "", eye, create_result_summary(**summary_overrides))


def create_unanalysed(state, eye=None):
    return PhotographTriageInput(state, "The cause.", eye, None)


def get_reasons(*photographs, study_uid="1.2", has_identity_conflict=False):
    return [flag.reason for flag in triage_case(CaseTriageInput(study_uid, photographs, has_identity_conflict))]


RIGHT = create_analysed(Eye.RIGHT)
LEFT = create_analysed(Eye.LEFT)
LEFT_WITHOUT_MACULA = create_analysed(Eye.LEFT, macula_in_view=False)
PENDING = create_unanalysed(PhotographState.UNANALYSED)
FINDINGS_FLAG = Reason.FINDINGS.create_flag("Haemorrhages.", 0.9)


@pytest.mark.parametrize(
    ("photographs", "expected"),
    [
        ((RIGHT, LEFT), ["quality_control"]),
        ((RIGHT, create_analysed(None, predicted_laterality="L")), ["quality_control"]),
        ((RIGHT, RIGHT), ["missing_eye"]),
        ((RIGHT, create_unanalysed(PhotographState.SKIPPED, Eye.LEFT)), ["missing_eye"]),
        ((RIGHT, create_unanalysed(PhotographState.FAILED, Eye.LEFT)), ["failed"]),
        ((RIGHT, LEFT_WITHOUT_MACULA), ["missing_field"]),
        ((RIGHT, create_analysed(Eye.LEFT, missing_measurements={"cup_to_disc": "It is cut."})), ["missing_field"]),
        ((RIGHT, LEFT_WITHOUT_MACULA, create_analysed(Eye.LEFT, disc=None)), ["quality_control"]),
        ((RIGHT, PENDING), []),
        ((create_analysed(Eye.RIGHT, triage_flags=[FINDINGS_FLAG]), PENDING), ["findings"]),
        ((create_unanalysed(PhotographState.SKIPPED),), []),
    ],
)
def test_triage_case_by_photograph_combination_returns_expected_reasons(photographs, expected):
    assert get_reasons(*photographs) == expected


def test_triage_case_with_identity_conflict_is_flagged():
    assert get_reasons(RIGHT, LEFT, has_identity_conflict=True) == ["identity"]


def test_triage_case_after_calibration_samples_one_tenth_of_unflagged_cases():
    photographs = [create_analysed(eye, thresholds=TriageThresholds(0.5, calibrated=True)) for eye in Eye]
    reasons_by_study = [get_reasons(*photographs, study_uid=f"1.2.{index}") for index in range(1000)]
    assert 80 < reasons_by_study.count(["quality_control"]) < 120


def test_triage_case_with_two_fields_of_one_eye_names_the_field():
    flagged_right = create_analysed(Eye.RIGHT, triage_flags=[FINDINGS_FLAG])
    flagged_left = create_analysed(Eye.LEFT, triage_flags=[FINDINGS_FLAG])
    flags = triage_case(CaseTriageInput("1.2", (RIGHT, flagged_left, flagged_right), has_identity_conflict=False))
    assert [flag.message for flag in flags] == ["Left eye: Haemorrhages.", "Right eye, field 2: Haemorrhages."]
