"""The segmented structures. Channels, DICOM segments, legends and measurements are derived from these lists.

"Add a structure" in CONTRIBUTING.md lists the other changes that a new structure requires.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Structure:
    label: str
    snomed: str | None
    """The SNOMED CT code, or None if no code is confirmed."""
    colour: tuple[int, int, int]
    """RGB. Distinguishable from the other structures and from a fundus under all three dichromacies."""


ARTERY = Structure("artery", "27988004", (235, 0, 95))
VEIN = Structure("vein", "85003000", (25, 25, 225))
DISC = Structure("optic disc", "81016008", (0, 255, 160))
CUP = Structure("optic cup", None, (255, 255, 255))
MACULA = Structure("macula", "82859000", (170, 170, 170))
HARD_EXUDATE = Structure("hard exudate", "39832008", (245, 208, 35))
SOFT_EXUDATE = Structure("soft exudate", None, (170, 213, 255))
HAEMORRHAGE = Structure("haemorrhage", "28998008", (170, 75, 170))
MICROANEURYSM = Structure("microaneurysm", "25412000", (80, 135, 255))

LESIONS = (HARD_EXUDATE, SOFT_EXUDATE, HAEMORRHAGE, MICROANEURYSM)
STRUCTURES = (ARTERY, VEIN, DISC, CUP, MACULA, *LESIONS)

# Intermediate network labels, from which structures are derived.
VESSEL = "vessel"
FOVEA = "fovea"
