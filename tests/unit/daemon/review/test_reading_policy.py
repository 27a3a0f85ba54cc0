from daemon.review.reading_policy import requires_second_reading
from daemon.settings.review import ReviewSettings
from storage.domain.dicom_entities import Eye
from storage.domain.review import CaseGrading, EyeGrading, Grade, Outcome
from storage.models.screening import Case
from storage.repositories.review.queue import QueueEntry


def test_requires_second_reading_of_negatives_selects_configured_share():
    settings = ReviewSettings(second_reading=True, second_reading_negative_share=0.1)
    grading = CaseGrading(tuple(EyeGrading(eye, Grade.NONE) for eye in Eye), Outcome.ROUTINE_RECALL)
    entries = [QueueEntry(Case(study_uid=f"1.2.{number}", triage_flags=[]), None) for number in range(2000)]
    assert 160 < sum(requires_second_reading(settings, entry, grading) for entry in entries) < 240
