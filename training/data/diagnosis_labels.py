"""Convert grades and diagnostic keywords to image-level labels."""

import re

from monai_bundle.diagnoses import RETINOPATHY_LEVELS, Diagnosis

type DiagnosisLabels = dict[Diagnosis, bool | None]
"""None is a label that this photograph leaves open. An absent key is a label that its dataset does not record."""

UNKNOWN_RETINOPATHY: DiagnosisLabels = dict.fromkeys(
    (*RETINOPATHY_LEVELS, Diagnosis.REFERABLE, Diagnosis.SIGHT_THREATENING)
)
UNGRADED_RETINOPATHY = UNKNOWN_RETINOPATHY | {Diagnosis.MILD: True}

ODIR_BENIGN_KEYWORDS = {"normal fundus", "lens dust", "tessellated fundus", "low image quality"}
ODIR_GRADE_PATTERNS = {4: "proliferative diabetic", 3: "severe non", 2: "moderate non", 1: "mild non"}
ODIR_RETINOPATHY_MIMICS = "hypertensive|occlusion|laser|hemorrhage|white vessel"


def build_grade_labels(grade: int, *, has_oedema: bool | None = None) -> DiagnosisLabels:
    """Return the labels of an ICDR grade. If oedema is unknown, so is whether a moderate eye's sight is threatened."""
    labels: DiagnosisLabels = {level: grade > index for index, level in enumerate(RETINOPATHY_LEVELS)}
    labels[Diagnosis.REFERABLE] = grade >= 2 or bool(has_oedema)
    labels[Diagnosis.SIGHT_THREATENING] = None if grade == 2 and has_oedema is None else grade >= 3 or bool(has_oedema)
    return labels


def parse_odir_keywords(text: str) -> DiagnosisLabels:
    """Return the labels of one eye's keywords. Any keyword that no other label consumes is another disease."""
    keywords = {keyword.strip() for keyword in re.split("[,\uff0c]", text)} - ODIR_BENIGN_KEYWORDS

    def consume_keywords(pattern: str) -> bool:
        matches = {keyword for keyword in keywords if re.search(pattern, keyword)}
        keywords.difference_update(matches)
        return bool(matches)

    is_suspected = consume_keywords("susp.*(diabetic|proliferative)")
    grades = [grade for grade, pattern in ODIR_GRADE_PATTERNS.items() if consume_keywords(pattern)]
    is_ungraded = consume_keywords("diabetic retinopathy")
    if grades or not (is_ungraded or is_suspected or re.search(ODIR_RETINOPATHY_MIMICS, text)):
        labels = build_grade_labels(max(grades, default=0))
    else:
        labels = dict(UNGRADED_RETINOPATHY if is_ungraded else UNKNOWN_RETINOPATHY)
    may_be_degeneration = consume_keywords("drusen") or "maculopathy" in keywords
    labels[Diagnosis.GLAUCOMA] = consume_keywords("glaucoma")
    labels[Diagnosis.MACULAR_DEGENERATION] = consume_keywords("age-related") or (None if may_be_degeneration else False)
    labels[Diagnosis.OTHER_DISEASE] = bool(keywords)
    labels[Diagnosis.MYOPIA] = consume_keywords("myopi")
    labels[Diagnosis.CATARACT] = consume_keywords("cataract")
    if re.search("cataract|opacity|quality", text):
        labels[Diagnosis.UNGRADABLE] = None
    return labels
