"""Compares the patient that a PACS lists for a study with the stored one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import select

from storage.domain.dicom_entities import PatientIdentity, Study
from storage.domain.states import SkipReason
from storage.domain.work_items import SourcePhotograph
from storage.models.screening import Case, FormerPatient, Photograph
from storage.repositories.cases import get_or_create_case, get_or_create_patient, list_study_cases
from storage.repositories.unit_of_work import UnitOfWork

MISSING_RECHECK_PERIOD = timedelta(days=30)
"""For this long, each batch run checks whether the PACS lists a missing photograph again."""


def is_same_patient(listed: PatientIdentity, stored: PatientIdentity, pacs: str) -> bool:
    """Return True if the identity in a query response from `pacs` is compatible with `stored`.

    A response may omit every attribute but Patient ID, change the case of the name, or drop characters from it.
    """
    return (
        listed.identifier == stored.identifier
        and listed.issuer in (pacs, stored.issuer)
        and _has_compatible_demographics(listed, stored)
    )


def is_same_patient_across_issuers(first: PatientIdentity, second: PatientIdentity) -> bool:
    """Compare identities from two PACS, whose default issuers differ."""
    return first == replace(second, issuer=first.issuer)


def is_alias(listed: PatientIdentity, stored: PatientIdentity) -> bool:
    """Return True if `listed` is the same person under a padded or rewritten Patient ID."""
    is_padded = _strip_padding(listed.identifier) == _strip_padding(stored.identifier) != ""
    return _has_compatible_demographics(listed, stored) and (is_padded or bool(_normalize_text(listed.name)))


def find_matching_case(unit: UnitOfWork, pacs: str, study: Study) -> Case | None:
    """Return the study's case whose patient is compatible with the query response `study`."""
    cases = sorted(list_study_cases(unit, study.uid), key=lambda case: not case.photographs)
    return next((case for case in cases if _matches_listing(case, study.patient, pacs)), None)


def has_matching_case(unit: UnitOfWork, pacs: str, study: Study) -> bool:
    return find_matching_case(unit, pacs, study) is not None


def are_listings_consistent(unit: UnitOfWork, pacs: str, listed_studies: Sequence[Study]) -> bool:
    """Return True if the query responses for one study, and its cases with a retrieved photograph, match each other."""
    cases = _list_retrieved_cases(unit, pacs, listed_studies[0].uid)
    matches = [[_matches_listing(case, study.patient, pacs) for study in listed_studies] for case in cases]
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def is_listed_under_case_patient(unit: UnitOfWork, photograph_id: int, listed: PatientIdentity) -> bool:
    """Return True if `listed` has the Patient ID of the photograph's case, or the alias that its PACS uses for that."""
    photograph = unit.session.get_one(Photograph, photograph_id)
    case = photograph.case
    # A PACS may list an ID of its own for a header that has none.
    return case.patient.identifier in ("", listed.identifier) or _matches_listing(case, listed, photograph.pacs)


def is_listing_accounted_for(unit: UnitOfWork, photograph_id: int, listed: PatientIdentity) -> bool:
    """Return True if `listed` is the patient of the photograph, or of another retrieved photograph of its study.

    A PACS that keeps one record for each study lists only one patient for a study whose headers name two.
    """
    photograph = unit.session.get_one(Photograph, photograph_id)
    return is_listed_under_case_patient(unit, photograph_id, listed) or any(
        _matches_listing(case, listed, photograph.pacs)
        for case in _list_retrieved_cases(unit, photograph.pacs, photograph.study_uid)
    )


def record_listed_identifiers(unit: UnitOfWork, pacs: str, listed_studies: Sequence[Study]) -> None:
    """Record the Patient ID under which `pacs` lists each case of a study whose headers were just retrieved.

    A different ID replaces a recorded one only if it contains the header's. Any other change is a move that has not
    reached the headers.
    """
    for case in _list_retrieved_cases(unit, pacs, listed_studies[0].uid):
        stored = case.patient.identity
        listed_patients = [study.patient for study in listed_studies]
        if any(listed.identifier == stored.identifier for listed in listed_patients):
            case.listed_identifier = stored.identifier
            continue
        for listed in listed_patients:
            is_reformatted = _strip_padding(stored.identifier) in _strip_padding(listed.identifier)
            if is_alias(listed, stored) and (case.listed_identifier is None or is_reformatted):
                case.listed_identifier = listed.identifier


def list_study_sources(unit: UnitOfWork, pacs: str, study_uid: str) -> list[SourcePhotograph]:
    """Return the study's photographs from `pacs`, except those that a rejection note has rejected."""
    return [
        _build_source_photograph(photograph)
        for case in list_study_cases(unit, study_uid)
        for photograph in case.photographs
        if photograph.pacs == pacs and photograph.skip_reason != SkipReason.REJECTED and not photograph.variant
    ]


def get_source_photograph(unit: UnitOfWork, photograph_id: int) -> SourcePhotograph:
    return _build_source_photograph(unit.session.get_one(Photograph, photograph_id))


def get_photograph_studies(unit: UnitOfWork, photograph_ids: Sequence[int]) -> dict[int, Study]:
    """Return each photograph's study by ID. An erased photograph is omitted."""
    photographs = unit.session.scalars(select(Photograph).where(Photograph.id.in_(photograph_ids)))
    return {photograph.id: photograph.case.study for photograph in photographs}


def list_missing_study_uids(unit: UnitOfWork, pacs: str) -> list[str]:
    """Return the studies with a photograph that `pacs` stopped listing within MISSING_RECHECK_PERIOD."""
    is_recent = Photograph.missing_since > unit.now - MISSING_RECHECK_PERIOD
    return list(unit.session.scalars(select(Photograph.study_uid).filter_by(pacs=pacs).where(is_recent).distinct()))


def resolve_case_from_header(unit: UnitOfWork, photograph: Photograph, study: Study) -> Case:
    """Return the case for the `study` that the header of a newly retrieved photograph names.

    A case that is based only on a query response adopts the header's identity of the same patient.
    """
    case = photograph.case
    listed = case.patient.identity
    is_provisional = case.study_uid == study.uid and not any(sibling.digest for sibling in case.photographs)
    if (
        is_provisional
        and len(list_study_cases(unit, study.uid)) == 1
        and (is_same_patient(listed, study.patient, photograph.pacs) or is_alias(listed, study.patient))
    ):
        if listed != study.patient:
            unit.session.add(FormerPatient(case_id=case.id, patient_id=case.patient_id))
        case.patient = get_or_create_patient(unit, study.patient)
        case.listed_identifier = listed.identifier
    return get_or_create_case(unit, study)


def _matches_listing(case: Case, listed: PatientIdentity, pacs: str) -> bool:
    stored = case.patient.identity
    if stored.identifier != listed.identifier == case.listed_identifier:
        return _has_compatible_demographics(listed, stored)
    return is_same_patient(listed, stored, pacs)


def _list_retrieved_cases(unit: UnitOfWork, pacs: str, study_uid: str) -> list[Case]:
    return [
        case
        for case in list_study_cases(unit, study_uid)
        if any(photograph.pacs == pacs and photograph.digest for photograph in case.photographs)
    ]


def _build_source_photograph(photograph: Photograph) -> SourcePhotograph:
    return SourcePhotograph(
        id=photograph.id,
        pacs=photograph.pacs,
        instance=photograph.instance,
        study=photograph.case.study,
        eye=photograph.eye,
        is_retrieved=bool(photograph.digest),
        is_missing=photograph.missing_since is not None,
        frame_number=photograph.frame_number,
    )


def _has_compatible_demographics(listed: PatientIdentity, stored: PatientIdentity) -> bool:
    is_name_compatible = _normalize_text(listed.name) in ("", *_get_lossy_name_variants(stored.name))
    return is_name_compatible and listed.birth_date in ("", stored.birth_date)


def _get_lossy_name_variants(name: str) -> Iterator[str]:
    """Yield the normalised name as a PACS returns it after dropping the characters outside its character set."""
    for encoding in ("utf-8", "latin-1", "ascii"):
        yield _normalize_text(name.encode(encoding, "ignore").decode(encoding))


def _strip_padding(identifier: str) -> str:
    return _normalize_text(identifier).lstrip("0")


def _normalize_text(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
