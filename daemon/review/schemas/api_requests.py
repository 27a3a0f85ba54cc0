"""Request parameters of the JSON API. A parameter that would be ignored is rejected."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import HTTPException, Request
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints

from daemon.review.schemas.parameters import MAX_ROW_ID, MAX_SHORT_TEXT_LENGTH
from storage.domain.review import QueueFilter
from storage.domain.search import CaseCriteria
from storage.domain.triage import Reason

DEFAULT_LIMIT = 100
MAX_LIMIT = 500
IDENTIFYING_PARAMETERS = {"patient", "issuer", "accession"}

Identifier = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_SHORT_TEXT_LENGTH, pattern=r"^[^\x00]*$"),
]
ChangeTime = Annotated[AwareDatetime, Field(gt=datetime(2, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))]
"""The bounds prevent an overflow in the conversion to UTC."""


class CaseSearch(BaseModel):
    """The criteria of a case search, all of which must match. An identifier may be omitted, but not null or empty."""

    model_config = ConfigDict(extra="forbid")

    patient: Identifier = Field("", description="A whole Patient ID.")
    issuer: Identifier = ""
    accession: Identifier = ""
    changed_since: ChangeTime | None = None
    show: Literal["queue", "all"] = "all"
    reason: Reason | None = None
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_LIMIT)
    offset: int = Field(0, ge=0, le=MAX_ROW_ID)

    @property
    def queue_filter(self) -> QueueFilter:
        criteria = CaseCriteria(self.patient, self.issuer, self.accession, self.changed_since)
        return QueueFilter(self.reason, criteria=criteria)


async def reject_unknown_parameters(request: Request) -> None:
    """Raise a 422 error for a query parameter that the route does not declare, or that is repeated."""
    valid_names = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name in IDENTIFYING_PARAMETERS:
            raise HTTPException(422, f'URLs are logged by proxies. POST "{name}" as JSON to /api/cases/search.')
        if name not in valid_names:
            raise HTTPException(
                422, f'Unknown parameter "{name}". This path takes: {", ".join(valid_names) or "none"}.'
            )
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f'The parameter "{name}" is repeated.')
