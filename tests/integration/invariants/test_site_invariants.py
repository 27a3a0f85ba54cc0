"""A stateful property test: random sequences of events at a site, with its invariants checked after each step.

FUNDUSD_TEST_EXAMPLES and FUNDUSD_TEST_SEED select a longer or a different run; `-s` prints the step counts.
"""

import os
import sys
from collections import Counter
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import count

import cv2
import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from sqlalchemy import select

from daemon.commands.batch_operations import reset_failed_photographs, withdraw_study
from daemon.delivery.verdict_reports import VerdictReportWriter
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from daemon.monitoring.run_summary import build_run_summary
from storage.domain.dicom_entities import Eye, Study, StudyQuery
from storage.domain.review import CaseGrading, EyeGrading, Grade, Outcome, Role, User
from storage.domain.states import PhotographState
from storage.maintenance.backup import create_backup
from storage.maintenance.erasure import erase_patient, find_patient_records
from storage.maintenance.tombstone_journal import publish_tombstones
from storage.maintenance.verification import verify_archive
from storage.models.review import Review
from storage.models.screening import Case, Patient, Photograph
from storage.repositories.results import list_withdrawable_cases
from storage.repositories.review.verdicts import compute_case_revision, record_verdict
from tests.support.batch_harness import DEFAULT_RESULT_TYPES, get_result_type
from tests.support.corrections import list_standing_instances, split_verdict_reports
from tests.support.dicom import get_source_uid
from tests.support.simulated_site import UNGRADABLE_SIDE_PIXELS, SimulatedSite

EXAMPLE_COUNT = int(os.environ.get("FUNDUSD_TEST_EXAMPLES", "2"))
SEED = int(os.environ.get("FUNDUSD_TEST_SEED", "1"))
STEPS_PER_EXAMPLE = 25
MAX_STEPS_BETWEEN_RUNS = 4
MAX_LIVE_STUDIES = 3
"""Few studies make it likely that several events hit the same one."""
REVIEWER = User(name="ann", full_name="Ann", roles=frozenset({Role.REVIEWER}))
ANALYSABLE_KINDS = ("gradable", "ungradable")

image_kinds = st.sampled_from(["gradable", "gradable", "gradable", "ungradable", "grey", "corrupt"])
study_indexes = st.integers(0, MAX_LIVE_STUDIES - 1)


@dataclass
class ExpectedStudy:
    """What the test knows about a study, independently of the database."""

    study: Study
    attributes: dict
    """The header values that replace those of `study`."""
    kind_by_uid: dict = field(default_factory=dict)
    is_due: bool = True
    """False for a study that was in the PACS before the first run, until it gains a photograph."""
    withdrawn_uids: set = field(default_factory=set)
    ever_withdrawn_uids: set = field(default_factory=set)
    undecided_uids: set = field(default_factory=set)
    """Withdrawn once, and since restored from a backup: they may have a result or none."""

    @property
    def patient_id(self):
        return self.attributes.get("PatientID", self.study.patient.identifier)

    @property
    def query(self):
        return StudyQuery(accession=self.study.accession)


def get_reader_view(case):
    """Return the patient, and each photograph that has an outcome with whether it has a result."""
    photographs = {
        (photograph.sop_uid, photograph.current_result is not None)
        for photograph in case.photographs
        if photograph.state != PhotographState.UNANALYSED or photograph.results
    }
    return case.patient.identifier, frozenset(photographs)


class SiteMachine(RuleBasedStateMachine):
    def __init__(self, site, jpeg_by_kind, step_counts):
        super().__init__()
        self.site = site
        self.pacs = site.pacs
        self.site.on_store = self.check_stored_instance
        self.jpeg_by_kind = jpeg_by_kind
        self.step_counts = step_counts
        self.backup_directory = site.directory / "backup"
        self.studies = []
        self.numbers = count(1)
        self.erased_patient_ids = set()
        self.view_by_note = {}
        self.changed_notes = set()
        self.store_violations = []
        self.was_restored = False
        self.is_backup_current = False
        self.steps_since_run = 0

    def teardown(self):
        """Unless a step has failed, end with a run without faults, which must leave no work undone."""
        with closing(self.site):
            if sys.exception() is None:
                self.site.refused_patient_ids.clear()
                self.run_batch()
                self.check_site_state()

    @initialize(has_optional_keys=st.booleans(), kind=image_kinds)
    def install_site(self, has_optional_keys, kind):
        if not has_optional_keys:
            self.pacs.unindexed_keywords = {"ModalitiesInStudy", "NumberOfStudyRelatedInstances"}
        self.add_study(age_days=30, kinds=["gradable"])
        self.studies[0].is_due = False
        self.add_study(age_days=1, kinds=["gradable", kind])
        self.run_batch()

    # Events in the PACS

    @rule(age_days=st.sampled_from([0, 8, 90, None]), kinds=st.lists(image_kinds, min_size=1, max_size=2))
    def add_study(self, age_days, kinds):
        if len(self.studies) < MAX_LIVE_STUDIES:
            number = next(self.numbers)
            study = create_study(number, f"Patient{number}", date.today() - timedelta(age_days or 0))
            self.studies.append(ExpectedStudy(study, {"StudyDate": ""} if age_days is None else {}))
            for eye, kind in zip(Eye, kinds, strict=False):
                self.add_photograph(len(self.studies) - 1, eye, kind)

    @rule(index=study_indexes, eye=st.sampled_from(Eye), kind=image_kinds)
    def add_photograph(self, index, eye, kind):
        if (expected := self.get_study(index)) and len(expected.kind_by_uid) < 3:
            photograph = create_ophthalmic_photograph(self.jpeg_by_kind[kind], expected.study, eye)
            photograph.update(expected.attributes)
            if kind == "corrupt":
                del photograph.PixelData
            self.pacs.add_instances([photograph])
            expected.kind_by_uid[photograph.SOPInstanceUID] = kind
            expected.is_due = True

    @rule(index=study_indexes, includes_results=st.booleans())
    def move_study(self, index, includes_results):
        if expected := self.get_study(index):
            number = next(self.numbers)
            expected.attributes |= {"PatientID": f"MOVED-{number:03}", "PatientName": f"Moved^Patient{number}"}
            for instance in self.list_study_instances(expected):
                if includes_results or instance.SOPInstanceUID in expected.kind_by_uid:
                    moved_instance = deepcopy(instance)
                    moved_instance.update(expected.attributes)
                    self.pacs.add_instances([moved_instance])

    @rule(index=study_indexes)
    def delete_study(self, index):
        if expected := self.get_study(index):
            self.pacs.delete_instances(self.list_study_instances(expected))
            self.studies.remove(expected)

    @rule(index=study_indexes)
    def toggle_refusal(self, index):
        if expected := self.get_study(index):
            self.site.refused_patient_ids ^= {expected.patient_id}

    # Events at the site

    @rule(offset_days=st.sampled_from([0, 10, 365, -365]))
    def set_clock(self, offset_days):
        self.site.clock_offset = timedelta(offset_days)

    @rule()
    def run_batch(self):
        self.steps_since_run = 0
        self.is_backup_current = False
        self.check_run_outcome(self.site.create_runner().run().errors)

    @rule(crash_point_count=st.integers(0, 40))
    def crash_batch(self, crash_point_count):
        with self.site.crash_after(crash_point_count):
            self.site.create_runner().run()

    @rule()
    def run_batch_during_outage(self):
        self.pacs.is_down = True
        assert self.site.create_runner().run().errors
        self.pacs.is_down = False

    @rule(index=study_indexes, crash_point_count=st.none() | st.integers(0, 5))
    def give_verdict(self, index, crash_point_count):
        if not (expected := self.get_study(index)):
            return
        note = f"Reading {next(self.numbers)}"
        grading = CaseGrading(tuple(EyeGrading(eye, Grade.MODERATE) for eye in Eye), Outcome.REFER, note)
        with self.site.context.store.begin_write() as unit:
            statement = select(Case).filter_by(study_uid=expected.study.uid).where(Case.photographs.any())
            if (case := unit.session.scalar(statement.order_by(Case.id).limit(1))) is None:
                return
            revision = compute_case_revision(unit, case)
            record_verdict(unit, case, REVIEWER, grading, expected_revision=revision, requires_second_reading=False)
            self.view_by_note[note] = get_reader_view(case)
        with self.site.crash_after(crash_point_count):
            VerdictReportWriter(self.site.context).write_due_reports()
            self.site.create_runner().send_priority_deliveries()
        self.step_counts["verdicts"] += 1

    @rule(index=study_indexes)
    def withdraw_results(self, index):
        if not (expected := self.get_study(index)):
            return
        with self.site.context.store.begin_read() as unit:
            cases = list_withdrawable_cases(unit, expected.query)
            uids = {unit.session.get_one(Photograph, key).sop_uid for case in cases for key in case.photograph_ids}
        for case in cases:
            withdraw_study(self.site.context, expected.query, "wrong result", case.id)
        expected.withdrawn_uids |= uids
        expected.ever_withdrawn_uids |= uids
        self.step_counts["withdrawals"] += bool(cases)

    @rule(index=study_indexes)
    def retry_study(self, index):
        if expected := self.get_study(index):
            reset_failed_photographs(self.site.context, expected.query, include_skipped=False)
            expected.withdrawn_uids.clear()

    @rule(index=study_indexes)
    def erase_patient(self, index):
        """Erase a patient, unless the database has yet to learn of a change to their study."""
        if not (expected := self.get_study(index)):
            return
        database = self.site.context.database
        with database.open_read_session() as session:
            photographs = session.scalars(select(Photograph).filter_by(study_uid=expected.study.uid))
            registered = {(photograph.sop_uid, photograph.case.patient.identifier) for photograph in photographs}
        if registered == {(uid, expected.patient_id) for uid in expected.kind_by_uid}:
            erase_patient(database, find_patient_records(database, expected.patient_id, None, None), "engineer", "1")
            assert publish_tombstones(database) == []
            self.erased_patient_ids.add(expected.patient_id)
            self.studies.remove(expected)
            self.step_counts["erasures"] += 1

    @rule()
    def back_up(self):
        if not self.is_backup_current:
            create_backup(self.site.context.database, self.backup_directory, "engineer")
            self.is_backup_current = True

    @rule()
    def restore_backup(self):
        if not self.backup_directory.exists():
            self.back_up()
            return
        self.site.restore(self.backup_directory)
        self.was_restored = True
        for expected in self.studies:
            expected.undecided_uids |= expected.ever_withdrawn_uids
        self.step_counts["restores"] += 1

    # Invariants

    @invariant()
    def finish_step(self):
        """Check the invariants, and run a scheduled batch if one is due. Hypothesis may disable any rule."""
        self.step_counts["steps"] += 1
        self.check_site_state()
        self.steps_since_run += 1
        if self.steps_since_run > MAX_STEPS_BETWEEN_RUNS:
            self.run_batch()
            self.check_site_state()

    def check_site_state(self):
        self.check_nothing_is_misfiled_or_damaged()
        self.check_unjudged_photographs_reach_a_person()
        self.check_verdicts_cover_what_their_reader_saw()
        self.check_erased_patients_stay_erased()

    def check_stored_instance(self, dataset):
        """Check each object as it reaches the PACS. This runs on the sender's thread."""
        stored_instance = self.pacs.instances.get(dataset.SOPInstanceUID)
        if stored_instance and stored_instance.get("PixelData") != dataset.get("PixelData"):
            self.store_violations.append("A UID was sent again with other pixels.")
        if dataset.Modality == "KO":  # A rejection note is filed with the objects that it rejects.
            return
        expected = next((study for study in self.studies if study.study.uid == dataset.StudyInstanceUID), None)
        if expected is None:
            self.store_violations.append(f"A {dataset.Modality} was sent for a deleted or erased study.")
        elif dataset.PatientID != expected.patient_id:
            self.store_violations.append(f"A {dataset.Modality} was sent under a previous patient.")
        elif dataset.Modality == "SEG":
            source = self.pacs.instances[get_source_uid(dataset)]
            if (source.StudyInstanceUID, source.ImageLaterality) != (expected.study.uid, dataset.ImageLaterality):
                self.store_violations.append("A SEG has another study or eye than its source.")

    def check_nothing_is_misfiled_or_damaged(self):
        assert self.store_violations == []
        assert verify_archive(self.site.context.database).errors == []

    def check_unjudged_photographs_reach_a_person(self):
        kind_by_uid = {uid: kind for expected in self.studies for uid, kind in expected.kind_by_uid.items()}
        with self.site.context.database.open_read_session() as session:
            reviewed_ids = set(session.scalars(select(Review.case_id).where(Review.verdict_id.is_not(None))))
            for case in session.scalars(select(Case)):
                states = {photograph.state for photograph in case.photographs}
                needs_reader = PhotographState.FAILED in states or states == {PhotographState.SKIPPED}
                for photograph in case.photographs:
                    if (summary := photograph.current_summary) and kind_by_uid.get(photograph.sop_uid) == "ungradable":
                        assert (summary.gradable, summary.referral_score) == (False, None)
                        needs_reader = True
                if states and not states & {PhotographState.UNANALYSED}:
                    screened_eyes = {photograph.eye for photograph in case.photographs if photograph.current_result}
                    needs_reader |= screened_eyes != set(Eye)
                assert not needs_reader or case.urgency is not None or case.id in reviewed_ids

    def check_verdicts_cover_what_their_reader_saw(self):
        grey_uids = {uid for study in self.studies for uid, kind in study.kind_by_uid.items() if kind == "grey"}
        live_study_uids = {expected.study.uid for expected in self.studies}
        with self.site.context.database.open_read_session() as session:
            for review in session.scalars(select(Review).where(Review.verdict_id.is_not(None))):
                verdict = review.verdict
                patient_id, photographs = view = get_reader_view(verdict.case)
                seen_patient_id, seen_photographs = seen_view = self.view_by_note[verdict.note]
                if verdict.case.urgency is None and verdict.case.study_uid in live_study_uids:
                    assert patient_id == seen_patient_id
                    assert {uid for uid, _ in photographs - seen_photographs} <= grey_uids
                if view != seen_view:
                    self.changed_notes.add(verdict.note)
                has_pending_photograph = len(photographs) < len(verdict.case.photographs)
                if verdict.note not in self.changed_notes and not has_pending_photograph:
                    assert verdict.case.urgency is None, verdict.case.triage_flags

    def check_erased_patients_stay_erased(self):
        with self.site.context.database.open_read_session() as session:
            assert self.erased_patient_ids.isdisjoint(session.scalars(select(Patient.identifier)))
        for path in self.site.context.archive.root.rglob("*.dcm") if self.erased_patient_ids else ():
            content = path.read_bytes()
            assert not any(patient_id.encode() in content for patient_id in self.erased_patient_ids), path

    def check_run_outcome(self, errors):
        """After a run with a reachable PACS, every study is found and every patient who is not refused is served."""
        self.step_counts["runs"] += 1
        with self.site.context.database.open_read_session() as session:
            state_by_uid = dict(session.execute(select(Photograph.sop_uid, Photograph.state)).all())
        for expected in self.studies:
            states = {state_by_uid.get(uid) for uid in expected.kind_by_uid}
            if not expected.is_due:
                assert states == {None}
                continue
            assert states.isdisjoint({None, PhotographState.UNANALYSED}), errors
            if not self.is_refused(expected):
                assert PhotographState.UNSENT not in states, errors
                self.check_standing_results(expected)
        if PhotographState.UNSENT in state_by_uid.values():
            assert build_run_summary(self.site.context, self.site.get_time()).warnings

    def check_standing_results(self, expected):
        """Each analysable photograph has each result once, under its current patient, unless it is withdrawn."""
        instances = list_standing_instances(self.list_study_instances(expected))
        verdict_reports, other_instances = split_verdict_reports(instances)
        results = [instance for instance in other_instances if instance.Modality in ("SEG", "SR")]
        assert {result.PatientID for result in results} <= {expected.patient_id}
        for uid, kind in expected.kind_by_uid.items():
            result_types = sorted(get_result_type(result) for result in results if get_source_uid(result) == uid)
            if uid in expected.undecided_uids:
                assert result_types in ([], sorted(DEFAULT_RESULT_TYPES))
            else:
                is_expected = kind in ANALYSABLE_KINDS and uid not in expected.withdrawn_uids
                assert result_types == (sorted(DEFAULT_RESULT_TYPES) if is_expected else [])
        if not self.was_restored:  # A restore loses the verdicts since the backup, but the PACS keeps their reports.
            assert {instance.PatientID for instance in instances} == {expected.patient_id}
            with self.site.context.database.open_read_session() as session:
                reviews = session.scalars(select(Review).join(Case).where(Case.study_uid == expected.study.uid))
                verdicts = [review.verdict for review in reviews if review.verdict]
                sent_uids = {verdict.report_uid for verdict in verdicts if not verdict.report_due}
            assert sent_uids <= {report.SOPInstanceUID for report in verdict_reports}
            assert verdicts or not verdict_reports

    def is_refused(self, expected):
        patient_ids = {instance.PatientID for instance in self.list_study_instances(expected)}
        return not self.site.refused_patient_ids.isdisjoint(patient_ids)

    def get_study(self, index):
        return self.studies[index % len(self.studies)] if self.studies else None

    def list_study_instances(self, expected):
        return [instance for instance in self.pacs.list_instances() if instance.StudyInstanceUID == expected.study.uid]


@pytest.fixture(scope="module")
def jpeg_by_kind():
    retina_image = load_retina_image(Eye.LEFT)
    gradable_image = cv2.resize(retina_image, (200, 200), interpolation=cv2.INTER_AREA)
    return {
        "gradable": encode_jpeg(gradable_image),
        "corrupt": encode_jpeg(gradable_image),
        "ungradable": encode_jpeg(cv2.resize(gradable_image, (UNGRADABLE_SIDE_PIXELS, UNGRADABLE_SIDE_PIXELS))),
        "grey": encode_jpeg(gradable_image[..., [1, 1, 1]]),
    }


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_site_random_event_sequences_keep_invariants(dialect, jpeg_by_kind, tmp_path_factory, monkeypatch, request):
    monkeypatch.setattr(os, "sync", lambda: None)  # It waits for every process's writes, and no power cut is simulated.
    step_counts = Counter()
    is_postgresql = dialect == "postgresql"
    create_database_url = request.getfixturevalue("postgres").create_database if is_postgresql else lambda: None

    @hypothesis.seed(2 * SEED + is_postgresql)
    def create_machine():
        site = SimulatedSite(tmp_path_factory.mktemp("site"), create_database_url)
        site.pacs.install(monkeypatch)
        return SiteMachine(site, jpeg_by_kind, step_counts)

    # Shrinking would replay hundreds of examples of several seconds each.
    settings = hypothesis.settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=STEPS_PER_EXAMPLE,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        deadline=None,
        database=None,
    )
    try:
        run_state_machine_as_test(create_machine, settings=settings)
    finally:
        print(dialect, dict(step_counts))
