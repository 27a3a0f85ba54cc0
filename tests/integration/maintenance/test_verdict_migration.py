"""Verdicts stored at schema revision 0002, which did not record what they covered."""

from contextlib import closing
from datetime import datetime

from sqlalchemy import MetaData, create_engine, select

from daemon.triage.case_rules import triage_case
from storage.database.engine import SQLITE_FILE_NAME, Database
from storage.database.revisions import upgrade_schema
from storage.domain.triage import Reason
from storage.models.review import Verdict
from storage.models.screening import Case
from storage.repositories.cases import update_case_triage
from storage.repositories.unit_of_work import DataStore
from tests.support.result_summaries import create_result_summary

BEFORE_VERDICT, VERDICT_TIME, AFTER_VERDICT = (datetime(2026, 1, day) for day in (1, 2, 3))
SUMMARY = create_result_summary(triage_flags=[Reason.FINDINGS.create_flag("")]).model_dump(mode="json")
UNCHANGED, RETAKEN, RESCORED, CORRECTED, PENDING, AGREED = range(1, 7)
DEFAULT_BY_TYPE = {str: "", int: 0, bool: False}


def insert_old_rows(connection):
    metadata = MetaData()
    metadata.reflect(connection)

    def insert_row(table_name, **values):
        table = metadata.tables[table_name]
        required_columns = [column for column in table.c if not column.nullable and column.name not in {"id", *values}]
        defaults = {column.name: DEFAULT_BY_TYPE[column.type.python_type] for column in required_columns}
        return connection.execute(table.insert().values(defaults | values)).inserted_primary_key[0]

    def insert_photograph(case_id, time):
        uid = f"{case_id}.{time.day}"
        photograph_id = insert_row("photographs", case_id=case_id, sop_uid=uid, state="DELIVERED", eye="RIGHT")
        insert_row("events", at=time, what="listed", case_id=case_id, photograph_id=photograph_id)
        insert_row("results", photograph_id=photograph_id, made_at=time, summary=SUMMARY)

    def insert_verdict(case_id, reading="FIRST", **values):
        return insert_row("verdicts", case_id=case_id, at=VERDICT_TIME, reading=reading, outcome="REFER", **values)

    for case_id in range(UNCHANGED, AGREED + 1):
        insert_row(
            "cases", study_uid=str(case_id), patient_id=insert_row("patients", identifier=str(case_id)), concerns=[]
        )
        insert_photograph(case_id, BEFORE_VERDICT)
    for case_id in (UNCHANGED, RETAKEN, RESCORED, CORRECTED):
        insert_row("reviews", case_id=case_id, verdict_id=insert_verdict(case_id, report_uid=f"1.{case_id}"))
    insert_photograph(RETAKEN, AFTER_VERDICT)
    insert_row("results", photograph_id=RESCORED, bundle="new", made_at=AFTER_VERDICT, summary=SUMMARY)
    insert_row("events", at=AFTER_VERDICT, what="corrected", case_id=CORRECTED)
    insert_verdict(PENDING)
    insert_row("reviews", case_id=PENDING, first_reader="ann")
    insert_verdict(AGREED, note="Pregnant.", full_name="Ann")
    insert_row("reviews", case_id=AGREED, verdict_id=insert_verdict(AGREED, "SECOND", report_uid="1.6"))


def list_queued_case_ids(unit):
    return unit.session.scalars(
        select(Case.id).where(Case.urgency >= 0, Case.queued_at.is_not(None)).order_by(Case.id)
    ).all()


def test_migration_of_verdicts_queues_only_cases_with_unread_changes(tmp_path, database_url):
    engine = create_engine(database_url or f"sqlite:///{tmp_path / SQLITE_FILE_NAME}")
    with engine.begin() as connection:
        upgrade_schema(connection, "0002")
        insert_old_rows(connection)
    engine.dispose()

    with closing(Database(tmp_path, database_url)) as database, DataStore(database, triage_case).begin_write() as unit:
        assert list_queued_case_ids(unit) == [RETAKEN, CORRECTED, PENDING]
        update_case_triage(unit, unit.session.scalars(select(Case)).all())
        assert list_queued_case_ids(unit) == [RETAKEN, CORRECTED, PENDING]
        assert (
            unit.session.scalars(select(Verdict.note).order_by(Verdict.id)).all()[-1] == "First reader, Ann: Pregnant."
        )
