"""The statements about one eye of a case that nobody has read."""

import pytest

from daemon.reporting.eye_findings import build_automated_findings
from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState
from storage.domain.study_report import Assessment
from storage.domain.triage import SIGHT_THREATENING_URGENCY, Reason, TriageFlag
from storage.models.screening import Photograph, Result
from tests.support.result_summaries import create_result_summary


def create_photograph(photograph_id, *flags, **summary_values):
    reasons = tuple(flag.reason for flag in flags)
    summary = create_result_summary(triage_flags=flags, reasons=reasons, **summary_values)
    return Photograph(id=photograph_id, state=PhotographState.DELIVERED, results=[Result(summary=summary)])


def test_findings_lesions_below_threshold_are_not_stated_or_outlined():
    photograph = create_photograph(1, measurements={"hard_exudate_count": {"value": 20}})
    findings = build_automated_findings(Eye.LEFT, [photograph])
    assert (findings.statements, findings.outlined_labels) == (("No referable disease detected",), ())


def test_findings_gradable_retake_replaces_ungradable_photograph():
    blurred = create_photograph(1, Reason.UNGRADABLE.create_flag("Blurred."), gradable=False)
    findings = build_automated_findings(Eye.LEFT, [blurred, create_photograph(2)])
    assert (findings.assessment, findings.photograph_id) == (Assessment.NOT_REFERABLE, 2)


def test_findings_later_unflagged_photograph_does_not_hide_disease():
    diseased = create_photograph(1, TriageFlag(Reason.FINDINGS, "", SIGHT_THREATENING_URGENCY))
    findings = build_automated_findings(Eye.LEFT, [diseased, create_photograph(2)])
    assert (findings.assessment, findings.photograph_id) == (Assessment.SIGHT_THREATENING, 1)
    assert findings.statements == ("Suspected sight-threatening retinopathy",)
    assert "haemorrhage" in findings.outlined_labels


@pytest.mark.parametrize(
    "photographs",
    [
        [create_photograph(1, macula_in_view=False)],
        [create_photograph(1, Reason.UNFAMILIAR.create_flag(""))],
        [create_photograph(1), Photograph(id=2, state=PhotographState.FAILED)],
    ],
)
def test_findings_eye_not_fully_judged_is_inconclusive(photographs):
    assert build_automated_findings(Eye.LEFT, photographs).assessment == Assessment.INCONCLUSIVE
