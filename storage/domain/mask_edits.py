"""A reviewer's edits of one photograph's masks. The viewer submits them, and `verdicts.mask_edits` stores them as JSON.

Coordinates are source pixels, where (0, 0) is the centre of the top left pixel.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_COORDINATE = 65535

type Coordinate = Annotated[int, Field(ge=0, le=MAX_COORDINATE)]
type Vertex = tuple[Coordinate, Coordinate]
"""The x and y coordinates."""
type Polygon = Annotated[tuple[Vertex, ...], Field(min_length=3)]


class _JsonRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class RejectedLesion(_JsonRecord):
    label: str
    pixel: Vertex
    """Any pixel of the lesion, which is an 8-connected region of the mask."""


class AddedLesion(_JsonRecord):
    label: str
    outline: Polygon


class MaskEdits(_JsonRecord):
    photograph_id: int
    mask_version: str = Field(max_length=32)
    """`Photograph.mask_version` of the masks that the reviewer edited."""
    rejected_lesions: tuple[RejectedLesion, ...] = ()
    added_lesions: tuple[AddedLesion, ...] = ()
    cup_outline: Polygon | None = None
    """None if the optic cup is unchanged."""

    @property
    def has_lesion_edits(self) -> bool:
        return bool(self.rejected_lesions or self.added_lesions)
