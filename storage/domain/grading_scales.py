"""The English programme's grades, and the codes of other disease. Their values are stored and published."""

from enum import StrEnum


class EnglishGrade(StrEnum):
    """The retinopathy grades of the NHS Diabetic Eye Screening Programme in England."""

    R0 = "R0"
    R1 = "R1"
    R2 = "R2"
    R3A = "R3A"
    R3S = "R3S"
    U = "U"

    @property
    def label(self) -> str:
        return {
            EnglishGrade.R0: "No retinopathy",
            EnglishGrade.R1: "Background retinopathy",
            EnglishGrade.R2: "Pre-proliferative retinopathy",
            EnglishGrade.R3S: "Stable treated proliferative retinopathy",
            EnglishGrade.R3A: "Active proliferative retinopathy",
            EnglishGrade.U: "Ungradable",
        }[self]


class OtherDisease(StrEnum):
    """A finding other than diabetic retinopathy and suspected glaucoma."""

    AGE_RELATED_MACULAR_DEGENERATION = "age_related_macular_degeneration"
    CATARACT = "cataract"
    CHOROIDAL_NAEVUS = "choroidal_naevus"
    EPIRETINAL_MEMBRANE = "epiretinal_membrane"
    HYPERTENSIVE_RETINOPATHY = "hypertensive_retinopathy"
    MACULAR_HOLE = "macular_hole"
    OPTIC_DISC_SWELLING = "optic_disc_swelling"
    PATHOLOGICAL_MYOPIA = "pathological_myopia"
    RETINAL_ARTERY_OCCLUSION = "retinal_artery_occlusion"
    RETINAL_DETACHMENT = "retinal_detachment"
    RETINAL_VEIN_OCCLUSION = "retinal_vein_occlusion"
    OTHER_EYE_DISEASE = "other_eye_disease"

    @property
    def label(self) -> str:
        return self.replace("age_related", "age-related").replace("_", " ").capitalize()
