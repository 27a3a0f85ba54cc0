"""The triage rules for a case: the flags of its photographs, and those that depend on the whole study.

The messages are shown to clinicians. They are stored with the case.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydicom import uid

from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import CUP_TO_DISC, ResultSummary
from storage.domain.states import PhotographState, SkipReason
from storage.domain.triage import CaseTriageInput, PhotographTriageInput, Reason, TriageFlag

QUALITY_CONTROL_INTERVAL = 10
"""After calibration, one in this many unflagged cases is queued for quality control."""
OPHTHALMIC_SOP_CLASSES = (uid.OphthalmicPhotography8BitImageStorage, uid.OphthalmicPhotography16BitImageStorage)


def triage_case(case: CaseTriageInput) -> list[TriageFlag]:
    """Return the distinct flags of a case. The case is queued for review if there is at least one."""
    photographs = [photograph for photograph in case.photographs if photograph.state != PhotographState.SKIPPED]
    processed_count = sum(photograph.state != PhotographState.UNANALYSED for photograph in photographs)
    flags = [flag for photograph in photographs for flag in _iterate_photograph_flags(photograph, photographs)]
    if not photographs:
        flags += [
            Reason.NOT_SCREENED.create_flag(f"No photograph could be analysed. {photograph.message}")
            for photograph in case.photographs
            if _is_screening_attempt(photograph, case)
        ]
    if case.has_identity_conflict and (flags or processed_count):
        flags.append(
            Reason.IDENTITY.create_flag("The patient's ID is missing, or the records disagree on whose it is.")
        )
    if photographs and processed_count == len(photographs):
        flags += _iterate_coverage_flags(photographs)
        if not flags and _is_quality_control_sample(case):
            flags.append(Reason.QUALITY_CONTROL.create_flag("Nothing was flagged. It is here for quality control."))
    return list(dict.fromkeys(flags))


def list_unseen_landmarks(gradable_summaries: Sequence[ResultSummary]) -> list[str]:
    """Return the landmarks that none of one eye's gradable photographs shows. Empty if there is no such photograph.

    A disc counts only if its cup-to-disc ratio could be measured.
    """
    is_visible_by_landmark = {
        "macula": any(summary.macula_in_view for summary in gradable_summaries),
        "optic disc": any(
            summary.disc and CUP_TO_DISC not in summary.missing_measurements for summary in gradable_summaries
        ),
    }
    return [name for name, is_visible in is_visible_by_landmark.items() if gradable_summaries and not is_visible]


def _iterate_photograph_flags(
    photograph: PhotographTriageInput, photographs: Sequence[PhotographTriageInput]
) -> Iterator[TriageFlag]:
    """Yield the photograph's own flags, prefixed with its laterality and, if the eye has several, its field number."""
    prefix = f"{photograph.laterality.name.capitalize()} eye" if photograph.laterality else "Unknown eye"
    fields = [other for other in photographs if other.laterality == photograph.laterality]
    if len(fields) > 1:
        prefix += f", field {next(number for number, other in enumerate(fields, 1) if other is photograph)}"
    if photograph.state == PhotographState.FAILED:
        yield Reason.FAILED.create_flag(f"{prefix}: A photograph could not be analysed. {photograph.message}")
    if photograph.summary:
        for flag in photograph.summary.triage_flags:
            yield replace(flag, message=f"{prefix}: {flag.message}")


def _iterate_coverage_flags(photographs: Sequence[PhotographTriageInput]) -> Iterator[TriageFlag]:
    """Yield a flag for each eye, and each landmark of an eye, that the study does not show."""
    for eye in Eye:
        summaries = [photograph.summary for photograph in photographs if photograph.laterality == eye]
        if not summaries:
            yield Reason.MISSING_EYE.create_flag(f"The study has no photograph of the {eye.name.lower()} eye.")
        for landmark in list_unseen_landmarks([summary for summary in summaries if summary and summary.gradable]):
            yield Reason.MISSING_FIELD.create_flag(f"{eye.name.capitalize()} eye: No photograph shows the {landmark}.")


def _is_screening_attempt(photograph: PhotographTriageInput, case: CaseTriageInput) -> bool:
    """Return whether a skipped photograph may have been taken for screening.

    OCT and angiography studies routinely contain monochrome images, and other specialities store screenshots as
    Secondary Capture. Neither is a screening attempt.
    """
    is_ophthalmic = photograph.sop_class in OPHTHALMIC_SOP_CLASSES
    has_other_examination = case.has_other_modality or any(
        other.skip_reason == SkipReason.OTHER_EXAMINATION for other in case.photographs
    )
    match photograph.skip_reason:
        case SkipReason.UNSUPPORTED:
            return is_ophthalmic or not has_other_examination
        case SkipReason.REJECTED:
            return not has_other_examination
        case SkipReason.MONOCHROME:
            return not has_other_examination
        case SkipReason.NOT_FUNDUS:
            return not has_other_examination and photograph.sop_class in (*OPHTHALMIC_SOP_CLASSES, "")
        case _:
            return False


def _is_quality_control_sample(case: CaseTriageInput) -> bool:
    """Select every case until the site has calibrated, and then a sample that is a hash of the study UID."""
    summaries = [photograph.summary for photograph in case.photographs if photograph.summary]
    is_calibrated = all(summary.thresholds.calibrated for summary in summaries)
    return not is_calibrated or zlib.crc32(case.study_uid.encode()) % QUALITY_CONTROL_INTERVAL == 0
