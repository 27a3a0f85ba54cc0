from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from pydicom.uid import generate_uid
from sqlalchemy import update

from benchmarks.drift import simulate_run
from daemon.context import open_site
from daemon.monitoring.metrics import MIN_URGENT_CASE_URGENCY, collect_metrics
from daemon.monitoring.run_summary import build_run_summary
from storage.clock import get_utc_now
from storage.domain.batch_runs import RunCounters
from storage.domain.dicom_entities import PatientIdentity
from storage.domain.states import PhotographState
from storage.models.screening import Case, Photograph, Result
from storage.repositories.batch_runs import finish_batch_run, start_batch_run
from storage.repositories.cases import get_or_create_patient
from tests.support.result_summaries import create_result_summary

MONDAY = datetime(2030, 1, 7, 1, tzinfo=UTC)


def record_batch_run(context, started_at, **counters):
    with context.store.begin_write() as unit:
        run_id = start_batch_run(unit, started_at)
        finish_batch_run(unit, run_id, started_at + timedelta(minutes=30), RunCounters(**counters))


def insert_results(unit, camera, bundle_version, created_at, cases, photographs_per_case=2):
    patient = get_or_create_patient(unit, PatientIdentity("", "1", "", ""))
    for case_scores in cases:
        case = Case(study_uid=generate_uid(), patient=patient, accession="", description="")
        uncertainty, referral_score = case_scores.scores
        summary = create_result_summary(
            uncertainty=uncertainty, referral_score=referral_score, gradable=not case_scores.is_ungradable
        )
        for index in range(photographs_per_case):
            uids = dict.fromkeys(("study_uid", "series_uid", "sop_uid", "sop_class"), f"{case.study_uid}.{index}")
            result = Result(bundle=bundle_version, created_at=created_at, summary=summary)
            unit.session.add(
                Photograph(pacs="", case=case, state=PhotographState.DELIVERED, camera=camera, results=[result], **uids)
            )


def test_scheduled_run_is_overdue_until_one_ends_without_errors(create_empty_site):
    site = create_empty_site().configure(extra_settings="[schedule]\ncron = '0 1 * * 1-5'\ntimezone = 'UTC'")
    with open_site(site.settings) as context:

        def get_overdue_hours(now):
            return collect_metrics(context, now, now).overdue_seconds / 3600

        record_batch_run(context, MONDAY - timedelta(3))
        assert get_overdue_hours(MONDAY - timedelta(hours=1)) == 0
        record_batch_run(context, MONDAY, errors=["The PACS is down."])
        with context.store.begin_write() as unit:
            start_batch_run(unit, MONDAY + timedelta(hours=1))
        assert get_overdue_hours(MONDAY + timedelta(hours=9)) == 9
        assert "due 9 hours ago" in build_run_summary(context, MONDAY + timedelta(hours=9)).warnings[0]
        record_batch_run(context, MONDAY + timedelta(hours=10))
        assert get_overdue_hours(MONDAY + timedelta(hours=12)) == 0


@pytest.mark.parametrize(
    ("urgency", "expected_warning_count"), [(MIN_URGENT_CASE_URGENCY - 1, 0), (MIN_URGENT_CASE_URGENCY, 1)]
)
def test_run_summary_with_overdue_case_warns_only_if_it_is_urgent(site, urgency, expected_warning_count):
    now = get_utc_now()
    with open_site(site.settings) as context:
        with context.database.begin_transaction() as session:
            session.execute(update(Case).filter_by(id=2).values(urgency=urgency, queued_at=now - timedelta(hours=25)))
        warnings = build_run_summary(context, now).warnings
    assert ["has waited 25 hours" in warning for warning in warnings] == [True] * expected_warning_count


def test_run_summary_with_one_drifted_camera_names_only_that_camera(create_empty_site, database_url):
    rng = np.random.default_rng(0)

    def simulate_baseline():
        return simulate_run(rng, 0) + simulate_run(rng, 0)

    with open_site(create_empty_site(url=database_url).settings) as context:
        with context.store.begin_write() as unit:
            insert_results(unit, "Retrained", "old", MONDAY - timedelta(2), simulate_baseline(), 1)
            for camera in ("Steady", "Dirty", "Crowded"):
                insert_results(unit, camera, "new", MONDAY - timedelta(1), simulate_baseline(), 1)
            insert_results(unit, "Steady", "new", MONDAY, simulate_run(rng, 0))
            insert_results(unit, "Dirty", "new", MONDAY, simulate_run(rng, 0, 2, 0.7))
            insert_results(unit, "Retrained", "new", MONDAY, simulate_run(rng, 0, 2))
            insert_results(unit, "Crowded", "new", MONDAY, simulate_run(rng, 0, 3)[:1], 30)
        record_batch_run(context, MONDAY)
        score_warning, gradability_warning = build_run_summary(context, MONDAY + timedelta(hours=1)).warnings
    assert all(text in score_warning for text in ("'Dirty'", "median uncertainty", "40 cases, against 80"))
    assert all(text in gradability_warning for text in ("'Dirty'", "ungradable"))
