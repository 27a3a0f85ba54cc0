from datetime import UTC, datetime, timedelta

import pytest

from daemon.triage.capture_advice import get_study_advice
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState, SkipReason
from storage.domain.triage import Reason
from storage.models.screening import Case, Photograph, Result
from tests.support.result_summaries import DEFAULT_VALUES, create_result_summary

NOW = datetime(2026, 3, 4, 9, tzinfo=UTC)
UNGRADABLE = {"gradable": False, "reasons": [Reason.UNGRADABLE]}
DARK = UNGRADABLE | {"quality": DEFAULT_VALUES["quality"] | {"brightness": 3}}


def create_analysed(eye=Eye.LEFT, **summary_values):
    results = [Result(summary=create_result_summary(**summary_values))]
    return Photograph(eye=eye, state=PhotographState.DELIVERED, results=results)


def create_unanalysed(state=PhotographState.UNANALYSED, age_seconds=1, **columns):
    return Photograph(eye=Eye.LEFT, state=state, arrived_at=NOW - timedelta(seconds=age_seconds), **columns)


@pytest.mark.parametrize(
    ("left_photographs", "expected_message"),
    [
        ([], "Photograph the left eye."),
        ([create_analysed()], "Both eyes complete."),
        ([create_analysed(flagged=True, reasons=[Reason.FINDINGS], referral_score=0.99)], "Both eyes complete."),
        ([create_analysed(**UNGRADABLE)], "Retake the left eye: too blurred or obscured."),
        ([create_analysed(**UNGRADABLE), create_analysed(**DARK)], "Retake the left eye: too dark."),
        ([create_analysed(**DARK), create_analysed()], "Both eyes complete."),
        ([create_analysed(**DARK), create_unanalysed()], "Checking the left eye."),
        ([create_unanalysed(age_seconds=120)], "The left eye has not been checked: judge it yourself."),
        ([create_analysed(macula_in_view=False)], "Retake the left eye: show the macula."),
        ([create_analysed(macula_in_view=False), create_analysed(disc=None)], "Both eyes complete."),
        ([create_analysed(gradable=False)], "Retake the left eye: the photograph could not be assessed."),
        ([create_analysed(None)], "Retake the left eye: no side is recorded."),
        ([create_analysed(predicted_laterality=Eye.RIGHT)], "Retake the left eye: it looks like the other eye"),
        ([create_unanalysed(PhotographState.FAILED)], "Retake the left eye: the photograph could not be analysed."),
        ([create_unanalysed(PhotographState.SKIPPED, skip_reason=SkipReason.MONOCHROME)], "Retake the left eye: not"),
        ([create_unanalysed(PhotographState.SKIPPED, skip_reason=SkipReason.FILTERED)], "Photograph the left eye."),
    ],
)
def test_get_study_advice_with_good_right_eye_advises_on_left_eye(left_photographs, expected_message):
    case = Case(photographs=[create_analysed(Eye.RIGHT), *left_photographs])
    assert get_study_advice(case, NOW).message.startswith(expected_message)
