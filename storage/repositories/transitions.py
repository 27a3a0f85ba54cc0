"""Applies the state machines of `storage.domain.states`. No other module changes the state of a photograph or file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from storage.domain.artifacts import ResultArtifact
from storage.domain.events import SYSTEM_ACTOR, EventType
from storage.domain.states import (
    ANALYSED_STATES,
    DELIVERY_TRANSITIONS,
    PHOTOGRAPH_TRANSITIONS,
    DeliveryState,
    PhotographState,
    SkipReason,
    validate_transition,
)
from storage.errors import PhotographNotFoundError
from storage.models.screening import File, Photograph, Result
from storage.repositories.unit_of_work import UnitOfWork

MAX_MESSAGE_LENGTH = 500
"""`photographs.message` is indexed, and PostgreSQL limits the size of an index key."""


@contextmanager
def update_photograph(
    unit: UnitOfWork,
    photograph_id: int,
    event_type: EventType,
    reason: str = "",
    *,
    actor: str = SYSTEM_ACTOR,
    artifact_name: str = "",
) -> Iterator[Photograph]:
    """Yield a photograph to modify. Afterwards, derive UNSENT or DELIVERED from its files and record the event.

    Raises:
        PhotographNotFoundError: `photograph_id` is not in the database.
    """
    photograph = unit.session.get(Photograph, photograph_id)
    if photograph is None:
        raise PhotographNotFoundError(f"Photograph {photograph_id} has been erased from the database.")
    yield photograph
    photograph.message = photograph.message[:MAX_MESSAGE_LENGTH]
    if photograph.state in ANALYSED_STATES:
        if any(file.delivery_state == DeliveryState.DUE for file in photograph.files):
            transition_photograph(photograph, PhotographState.UNSENT, photograph.message)
        else:
            transition_photograph(photograph, PhotographState.DELIVERED)
    record_photograph_event(unit, photograph, event_type, reason, actor=actor, artifact_name=artifact_name)


def record_photograph_event(
    unit: UnitOfWork,
    photograph: Photograph,
    event_type: EventType,
    reason: str = "",
    *,
    actor: str = SYSTEM_ACTOR,
    artifact_name: str = "",
) -> None:
    unit.record_event(
        event_type,
        reason,
        actor=actor,
        case_id=photograph.case.id,
        photograph_id=photograph.id,
        artifact_name=artifact_name,
    )


def transition_photograph(
    photograph: Photograph, new_state: PhotographState, message: str = "", skip_reason: SkipReason | None = None
) -> None:
    validate_transition(PHOTOGRAPH_TRANSITIONS, photograph.state, new_state, f"Photograph {photograph.id}")
    photograph.state = new_state
    photograph.message = message[:MAX_MESSAGE_LENGTH]
    photograph.skip_reason = skip_reason if new_state == PhotographState.SKIPPED else None
    if new_state != PhotographState.UNANALYSED:
        photograph.crash_count = 0  # With a count left over, a withdrawn photograph would be retried automatically.


def transition_file(file: File, new_state: DeliveryState) -> None:
    """Change the delivery state, unless the file is not for delivery or is WITHDRAWN.

    A command can withdraw a file while it is being sent, so a late update from the sender is not an error.
    """
    if file.delivery_state is None or file.delivery_state == DeliveryState.WITHDRAWN:
        return
    validate_transition(DELIVERY_TRANSITIONS, file.delivery_state, new_state, f"File {file.id}")
    file.delivery_state = new_state


def attach_artifact(photograph: Photograph, artifact: ResultArtifact, result: Result | None = None) -> File:
    """Add a file to the photograph. A DICOM instance starts in the state DUE."""
    file = File(
        result=result,
        name=artifact.name,
        sop_uid=artifact.sop_uid,
        delivery_state=DeliveryState.DUE if artifact.sop_uid else None,
        **asdict(artifact.archived_file),
    )
    photograph.files.append(file)
    return file


def reinstate_file(file: File) -> None:
    """Return a WITHDRAWN file, for which no rejection note was sent, to DUE. It keeps its UID."""
    if file.delivery_state == DeliveryState.WITHDRAWN:
        file.delivery_state = DeliveryState.DUE
