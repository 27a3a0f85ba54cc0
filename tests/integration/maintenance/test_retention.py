from datetime import timedelta

import pytest
from sqlalchemy import select, update

from daemon.errors import FundusdError
from storage.clock import get_utc_now
from storage.domain.states import DeliveryState, PhotographOrigin
from storage.maintenance.retention import prune_sources
from storage.models.review import Verdict
from storage.models.screening import Case, Event, File, Photograph

RETENTION_DAYS = 30
COMPLETE_DELIVERY_STATEMENTS = (
    update(Verdict).values(report_due=False),
    update(File).filter_by(delivery_state=DeliveryState.UNCONFIRMED).values(delivery_state=DeliveryState.DONE),
)


def prepare_database(site, *statements):
    with site.open_database() as database, database.begin_transaction() as session:
        for statement in (*COMPLETE_DELIVERY_STATEMENTS, *statements):
            session.execute(statement)


def prune_after_days(site, elapsed_days, *statements):
    """Execute `statements`, prune, and return the IDs of the photographs that have no source."""
    prepare_database(site, *statements)
    with site.open_database() as database:
        prune_sources(database, RETENTION_DAYS, get_utc_now() + timedelta(elapsed_days), "engineer")
        with database.open_read_session() as session:
            has_source = Photograph.files.any(File.name == "source.dcm")
            return sorted(session.scalars(select(Photograph.id).where(~has_source)))


def test_prune_sources_after_retention_period_deletes_closed_cases_and_records_events(site):
    files = site.read_files()
    expected_ids = [1, 2, 3]
    assert prune_after_days(site, RETENTION_DAYS - 1) == []
    assert prune_after_days(site, RETENTION_DAYS + 1) == expected_ids
    assert files.keys() - site.read_files().keys() == {
        f"photographs/00000/{photograph_id}/source.dcm" for photograph_id in expected_ids
    }
    assert {(event.photograph_id, event.who) for event in site.read_rows()["events"] if "pruned" in event.what} == {
        (photograph_id, "engineer") for photograph_id in expected_ids
    }
    assert site.run_command("verify").exit_code == 0


@pytest.mark.parametrize(
    ("statement", "expected_ids"),
    [
        (update(Photograph).filter_by(id=1).values(origin=PhotographOrigin.PUSHED), [2, 3]),
        (update(File).filter_by(photograph_id=2, name="report.dcm").values(delivery_state=DeliveryState.DUE), [1, 3]),
        (update(Verdict).values(report_due=True), []),
        (update(Case).values(urgency=0), []),
    ],
    ids=["pushed", "result_due", "verdict_report_due", "queued_again"],
)
def test_prune_sources_source_still_needed_is_kept(sqlite_site, statement, expected_ids):
    assert prune_after_days(sqlite_site, RETENTION_DAYS + 1, statement) == expected_ids


def test_prune_command_without_retention_setting_is_refused(sqlite_site):
    with pytest.raises(FundusdError, match="keep_sources_days"):
        sqlite_site.run_command("prune")


def test_prune_command_with_retention_setting_reports_count(sqlite_site):
    prepare_database(sqlite_site, update(Event).values(timestamp=get_utc_now() - timedelta(RETENTION_DAYS + 1)))
    sqlite_site.configure(archive_settings=f"keep_sources_days = {RETENTION_DAYS}")
    assert "Removed 3" in sqlite_site.run_command("prune").output
