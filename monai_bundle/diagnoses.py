"""The image-level labels that the classifiers learn and the screening scores report."""

from enum import StrEnum


class Diagnosis(StrEnum):
    MILD = "mild"
    """ICDR grade 1 or worse. The next three are grades 2, 3 and 4 or worse."""
    MODERATE = "moderate"
    SEVERE = "severe"
    PROLIFERATIVE = "proliferative"
    REFERABLE = "referable"
    """Moderate or worse retinopathy, or macular oedema."""
    SIGHT_THREATENING = "sight_threatening"
    """Severe or proliferative retinopathy, or macular oedema."""
    GLAUCOMA = "glaucoma"
    MACULAR_DEGENERATION = "macular_degeneration"
    OTHER_DISEASE = "other_disease"
    """Any disease but diabetic retinopathy, glaucoma and macular degeneration. It includes the next two."""
    MYOPIA = "myopia"
    CATARACT = "cataract"
    UNGRADABLE = "ungradable"


RETINOPATHY_LEVELS = (Diagnosis.MILD, Diagnosis.MODERATE, Diagnosis.SEVERE, Diagnosis.PROLIFERATIVE)
