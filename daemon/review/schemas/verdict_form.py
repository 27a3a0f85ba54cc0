"""The verdict form, its initial values, and the consistency checks that catch input errors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Annotated
from urllib.parse import urlencode

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from daemon.review.schemas.parameters import SanitizedText, ShortText
from storage.domain.dicom_entities import Eye
from storage.domain.grading_scales import EnglishGrade, OtherDisease
from storage.domain.mask_edits import MaskEdits
from storage.domain.review import (
    NEAREST_ICDR_GRADES,
    CaseGrading,
    EyeGrading,
    Grade,
    InvalidRequestError,
    Outcome,
    SideCorrection,
)
from storage.models.review import Verdict
from storage.models.screening import Case

MAX_NOTE_LENGTH = 1500
MAX_RECALL_MONTHS = 60
MIN_LOGMAR = -0.5
MAX_LOGMAR = 3.0
LOW_VISION_CODES = ("CF", "HM", "PL", "NPL")
SNELLEN_PATTERN = r"(1|2|3|4|5|6|10|20)/[1-9][0-9]{0,2}(\.[0-9])?([+-][1-4])?"
ACUTE_DISEASES = frozenset(
    {
        OtherDisease.OPTIC_DISC_SWELLING,
        OtherDisease.RETINAL_ARTERY_OCCLUSION,
        OtherDisease.RETINAL_DETACHMENT,
        OtherDisease.RETINAL_VEIN_OCCLUSION,
    }
)
MASK_EDITS_ADAPTER = TypeAdapter(tuple[MaskEdits, ...])


class VerdictForm(BaseModel):
    revision: str
    replaced_verdict_id: int | None = None
    right_grade: Grade | EnglishGrade | None = None
    right_oedema: bool = False
    right_glaucoma_suspect: bool = False
    right_laser_scars: bool = False
    right_other_diseases: list[OtherDisease] = []
    right_visual_acuity: ShortText = ""
    right_segmentation_acceptable: bool | None = None
    left_grade: Grade | EnglishGrade | None = None
    left_oedema: bool = False
    left_glaucoma_suspect: bool = False
    left_laser_scars: bool = False
    left_other_diseases: list[OtherDisease] = []
    left_visual_acuity: ShortText = ""
    left_segmentation_acceptable: bool | None = None
    sides: str = Field("", pattern=r"^([0-9]{1,10}[RL]( [0-9]{1,10}[RL])*)?$")
    """The photographs that the reviewer moved, each as its ID and new eye: "12L 13R"."""
    mask_edits: str = ""
    """A JSON array of MaskEdits."""
    outcome: Outcome | None = None
    recall_months: ShortText = ""
    note: Annotated[SanitizedText, Field(max_length=MAX_NOTE_LENGTH)] = ""

    def build_grading(self, case: Case, viewable_photograph_ids: Collection[int]) -> CaseGrading:
        """Validate the form against `case`.

        Raises:
            InvalidRequestError: A field is missing or malformed, or an implausible combination has no note.
        """
        if not case.photographs:
            raise InvalidRequestError(
                "This case has no photographs left: their headers named another patient or study."
            )
        eyes = tuple(map(self._build_eye_grading, Eye))
        if self.outcome is None:
            raise InvalidRequestError("Choose an outcome.")
        moved_eyes = {int(side[:-1]): Eye(side[-1]) for side in self.sides.split()}
        eye_by_id = {
            photograph.id: moved_eyes.get(photograph.id, photograph.laterality) for photograph in case.photographs
        }
        side_corrections = tuple(
            SideCorrection(photograph.id, eye)
            for photograph in case.photographs
            if (eye := eye_by_id[photograph.id]) and eye != photograph.uncorrected_laterality
        )
        grading = CaseGrading(
            eyes, self.outcome, self.note, self._parse_recall_months(), side_corrections, self._parse_mask_edits()
        )
        if not self.note:
            _validate_eyes_were_seen(eyes, eye_by_id, viewable_photograph_ids)
            _validate_outcome(grading)
        return grading

    def _build_eye_grading(self, eye: Eye) -> EyeGrading:
        side = eye.name.lower()
        fields = {name.removeprefix(f"{side}_"): value for name, value in self if name.startswith(side)}
        if fields["grade"] is None:
            raise InvalidRequestError(f"Grade the {side} eye.")
        if isinstance(fields["grade"], EnglishGrade):
            fields |= {"english_grade": fields["grade"], "grade": NEAREST_ICDR_GRADES[fields["grade"]]}
        fields["other_diseases"] = tuple(sorted(set(fields["other_diseases"])))
        fields["visual_acuity"] = _normalize_visual_acuity(fields["visual_acuity"], side)
        return EyeGrading(eye, **fields)

    def _parse_mask_edits(self) -> tuple[MaskEdits, ...]:
        try:
            mask_edits = MASK_EDITS_ADAPTER.validate_json(self.mask_edits or "[]")
        except ValidationError as error:
            raise InvalidRequestError(f"mask_edits: {error.errors()[0]['msg']}.") from error
        if len({edits.photograph_id for edits in mask_edits}) < len(mask_edits):
            raise InvalidRequestError("mask_edits: A photograph is listed twice.")
        return tuple(edits for edits in mask_edits if edits.has_lesion_edits or edits.cup_outline)

    def _parse_recall_months(self) -> int | None:
        if not self.recall_months or self.outcome not in (Outcome.ROUTINE_RECALL, Outcome.EARLY_RECALL):
            return None
        if not (self.recall_months.isdecimal() and 1 <= int(self.recall_months) <= MAX_RECALL_MONTHS):
            raise InvalidRequestError(f"Give the recall interval in whole months, from 1 to {MAX_RECALL_MONTHS}.")
        return int(self.recall_months)


def encode_initial_values(verdict: Verdict) -> str:
    """Return the URL-encoded form fields that reproduce `verdict`."""
    grading = verdict.grading
    fields = {
        "outcome": grading.outcome,
        "recall_months": grading.recall_months,
        "note": grading.note,
        "sides": " ".join(f"{correction.photograph_id}{correction.eye}" for correction in grading.side_corrections),
    }
    if grading.mask_edits and not verdict.report_uid:  # The edits of a final verdict are already in the masks.
        fields["mask_edits"] = MASK_EDITS_ADAPTER.dump_json(grading.mask_edits).decode()
    for eye in grading.eyes:
        values = asdict(eye) | {"grade": eye.english_grade or eye.grade}
        fields |= {f"{eye.eye.name.lower()}_{name}": value for name, value in values.items()}
    return urlencode(
        {
            name: str(value).lower() if isinstance(value, bool) else value
            for name, value in fields.items()
            if value is not None
        },
        doseq=True,
    )


def _normalize_visual_acuity(text: str, side: str) -> str:
    """Return the acuity in the format of `EyeGrading.visual_acuity`. A bare number is logMAR."""
    value = "".join(text.upper().split()).replace(",", ".")
    if not value or value in LOW_VISION_CODES or re.fullmatch(SNELLEN_PATTERN, value):
        return value
    number = value.removeprefix("LOGMAR")
    if re.fullmatch(r"[+-]?([0-9](\.[0-9]{1,2})?|\.[0-9]{1,2})", number) and MIN_LOGMAR <= float(number) <= MAX_LOGMAR:
        return f"logMAR {float(number):z.2f}"
    raise InvalidRequestError(
        f"Give the {side} eye's acuity as Snellen (6/9 or 20/30), as logMAR (0.18), or as CF, HM, PL or NPL."
    )


def _validate_eyes_were_seen(
    eyes: Collection[EyeGrading], eye_by_id: Mapping[int, Eye | None], viewable_photograph_ids: Collection[int]
) -> None:
    """Require a viewable photograph of each graded eye. One of unknown laterality counts for one eye."""
    seen_eyes = [eye for photograph_id, eye in eye_by_id.items() if photograph_id in viewable_photograph_ids]
    unseen_eyes = [eye.eye for eye in eyes if eye.grade != Grade.UNGRADABLE and eye.eye not in seen_eyes]
    if len(unseen_eyes) > seen_eyes.count(None):
        raise InvalidRequestError(
            f"The {unseen_eyes[0].name.lower()} eye has no photograph that can be shown. "
            "Mark it ungradable, or say in the note how it was graded."
        )


def _validate_outcome(grading: CaseGrading) -> None:
    is_suspect = any(eye.referable is not False or eye.glaucoma_suspect for eye in grading.eyes)
    if grading.outcome == Outcome.ROUTINE_RECALL and is_suspect:
        raise InvalidRequestError("An eye is referable, suspect or ungradable. Say in the note why recall is routine.")
    if grading.outcome in (Outcome.REFER, Outcome.URGENT):
        return
    for eye in grading.eyes:
        if eye.grade in (Grade.SEVERE, Grade.PROLIFERATIVE) and eye.english_grade != EnglishGrade.R3S:
            raise InvalidRequestError(
                "An eye has severe or proliferative disease. Say in the note why it is not referred."
            )
        if diseases := sorted(ACUTE_DISEASES.intersection(eye.other_diseases)):
            raise InvalidRequestError(
                f"An eye has {diseases[0].label.lower()}. Say in the note why it is not referred."
            )
