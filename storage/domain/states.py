"""The photograph and delivery state machines.

The database stores member names, and the API publishes member values. Neither may change.
"""

from collections.abc import Mapping, Set
from enum import StrEnum

from storage.errors import InvalidTransitionError

MAX_RETRIEVAL_ATTEMPTS = 5
"""Consecutive failed retrievals after which a photograph is marked FAILED, which queues its case for review."""
MAX_TOTAL_RETRIEVAL_ATTEMPTS = 50
"""Consecutive failed retrievals after which batch runs stop retrying a FAILED photograph."""
MIN_REPORTED_CRASH_COUNT = 3
"""Consecutive daemon crashes on a photograph after which it is marked FAILED, which queues its case for review."""
MAX_CRASH_COUNT = 8
"""Consecutive daemon crashes on a photograph after which batch runs stop retrying it."""


class PhotographOrigin(StrEnum):
    LISTED = "listed"
    """A PACS returned it in a query response."""
    PUSHED = "pushed"
    """A camera sent it by C-STORE. The archive may hold the only copy."""


class PhotographState(StrEnum):
    UNANALYSED = "unanalysed"
    """Initial state: awaiting retrieval or analysis."""
    UNSENT = "unsent"
    """Analysed, and at least one of its files is DUE."""
    DELIVERED = "delivered"
    """Analysed, and none of its files is DUE."""
    SKIPPED = "skipped"
    """Not a fundus photograph, excluded by a filter, or a duplicate."""
    FAILED = "failed"
    """Unreadable, repeatedly not retrievable (`attempts`), or its latest result is withdrawn (`withdrawn_at`)."""


class SkipReason(StrEnum):
    """The category of a SKIPPED photograph."""

    UNSUPPORTED = "unsupported"
    """Possibly a screening photograph, but grey, discoloured, wide-field, a montage or multi-frame."""
    MONOCHROME = "monochrome"
    """Monochrome or single-wavelength according to its header."""
    NOT_FUNDUS = "not_fundus"
    """A thumbnail, a page or an external view."""
    OTHER_EXAMINATION = "other_examination"
    """An angiogram or an OCT localiser."""
    NOT_PHOTOGRAPH = "not_photograph"
    """Another SOP class or modality, or an instance that fundusd created."""
    FILTERED = "filtered"
    DUPLICATE = "duplicate"
    REJECTED = "rejected"
    """Another system's rejection note references it."""


class DeliveryState(StrEnum):
    """The state of a DICOM instance that is destined for a PACS."""

    DUE = "due"
    """Initial state: to be sent."""
    UNCONFIRMED = "unconfirmed"
    """The PACS accepted it, but has not yet confirmed that it is stored."""
    DONE = "done"
    DECLINED = "declined"
    """The PACS rejects its SOP class. For a SEG or SR, it has received the Secondary Capture overlay instead."""
    WITHHELD = "withheld"
    """Not sent, because sending was disabled or the study was deleted from the PACS."""
    HELD = "held"
    """Not sent until its case is reviewed."""
    WITHDRAWN = "withdrawn"
    """It was withdrawn or replaced. Terminal, unless its photograph was missing from the PACS and is listed again."""


class Remediation(StrEnum):
    """What must still be done about the copy of an instance that a PACS may hold."""

    REJECT_INCORRECT = "reject_incorrect"
    """Send a rejection note for patient safety reasons."""
    REJECT_OUTDATED = "reject_outdated"
    """Send a rejection note for quality reasons."""
    REFILE = "refile"
    """Its case has a new patient. Replace it unless the PACS has moved it too."""
    REENCODE = "reencode"
    """Replace it if its JPEG-LS precision differs from Bits Stored."""
    RETIRED = "retired"
    """Nothing is pending, and it is withdrawn for good."""


class TombstoneKind(StrEnum):
    ERASED = "erased"
    """The instance is never registered again."""
    WITHDRAWN = "withdrawn"
    """An operator withdrew the photograph's results."""


ANALYSED_STATES = (PhotographState.UNSENT, PhotographState.DELIVERED)
REJECTIONS = (Remediation.REJECT_INCORRECT, Remediation.REJECT_OUTDATED)
URGENT_REMEDIATIONS = (*REJECTIONS, Remediation.REFILE)
IN_FLIGHT_DELIVERY_STATES = (DeliveryState.DUE, DeliveryState.UNCONFIRMED)


PHOTOGRAPH_TRANSITIONS: Mapping[PhotographState, Set[PhotographState]] = {
    PhotographState.UNANALYSED: {
        PhotographState.UNSENT,  # A result is recorded.
        PhotographState.SKIPPED,
        PhotographState.FAILED,
    },
    PhotographState.UNSENT: {
        PhotographState.DELIVERED,  # Its last DUE file leaves that state.
        PhotographState.UNANALYSED,  # Reprocessing, or a damaged result file.
        PhotographState.FAILED,  # Withdrawal.
    },
    PhotographState.DELIVERED: {
        PhotographState.UNSENT,  # A file is enqueued, or is to be sent again.
        PhotographState.UNANALYSED,  # Reprocessing.
        PhotographState.FAILED,  # Withdrawal.
    },
    PhotographState.SKIPPED: {
        PhotographState.UNANALYSED,  # Retry.
        PhotographState.FAILED,  # Its study is deleted from the PACS while it has a verdict report to deliver.
    },
    PhotographState.FAILED: {
        PhotographState.UNANALYSED,  # Retry, reprocessing, or a successful retrieval.
        PhotographState.UNSENT,  # An automatic retry analyses the archived source.
        PhotographState.SKIPPED,  # An automatic retry excludes it.
    },
}

DELIVERY_TRANSITIONS: Mapping[DeliveryState, Set[DeliveryState]] = {
    DeliveryState.DUE: {
        DeliveryState.UNCONFIRMED,
        DeliveryState.DONE,  # Sent to a PACS that is not asked for confirmation.
        DeliveryState.DECLINED,
        DeliveryState.WITHHELD,
        DeliveryState.HELD,
        DeliveryState.WITHDRAWN,
    },
    DeliveryState.UNCONFIRMED: {
        DeliveryState.DONE,
        DeliveryState.DUE,  # The PACS did not store it.
        DeliveryState.WITHDRAWN,
    },
    # The next three return to DUE when a resend is requested, and HELD after the review.
    DeliveryState.DONE: {DeliveryState.DUE, DeliveryState.WITHDRAWN},
    DeliveryState.DECLINED: {DeliveryState.DUE, DeliveryState.WITHDRAWN},
    DeliveryState.WITHHELD: {DeliveryState.DUE, DeliveryState.WITHDRAWN},
    DeliveryState.HELD: {DeliveryState.DUE, DeliveryState.WITHDRAWN},
    DeliveryState.WITHDRAWN: set(),
}


def validate_transition[State: StrEnum](
    transitions: Mapping[State, Set[State]], current_state: State, new_state: State, subject: str
) -> None:
    """Raise InvalidTransitionError, naming `subject`, unless the state is unchanged or `transitions` allows it."""
    if new_state != current_state and new_state not in transitions[current_state]:
        raise InvalidTransitionError(f"{subject} cannot change state from {current_state.name} to {new_state.name}.")
