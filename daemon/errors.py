"""Exceptions whose message is shown to the operator. No message contains a patient identifier."""

from monai_bundle.errors import BundleError, SheetError
from storage.domain.states import SkipReason
from storage.errors import StorageError


class FundusdError(Exception):
    """The base class of the daemon's exceptions."""


class SettingsError(FundusdError):
    """The settings file, or a file that it names, is missing or invalid."""


class PacsUnavailableError(FundusdError):
    """The PACS cannot be used in this run. Its work stays pending."""


class PacsUnreachableError(PacsUnavailableError):
    """The connection failed, or the association was rejected as transient. A retry may succeed."""


class PacsRequestError(FundusdError):
    """The PACS is available, but one query, retrieval or store request failed."""


class PacsTransientError(PacsRequestError):
    """The PACS is out of resources, or aborted the transfer. A retry may succeed."""


class PacsUnsupportedError(PacsRequestError):
    """The PACS does not accept the SOP class."""


class CommitmentPendingError(PacsRequestError):
    """Storage commitment was requested, and its report has not arrived yet."""


class PatientConflictError(FundusdError):
    """The PACS lists a study under another patient, and the study's headers do not resolve the conflict."""


class UnreadableError(FundusdError):
    """A possible fundus photograph cannot be analysed. It is marked FAILED and its case is queued for review."""


class SkippedPhotographError(FundusdError):
    """The instance is not analysed. `skip_reason` decides whether a study of only such instances is queued."""

    def __init__(self, message: str, skip_reason: SkipReason = SkipReason.UNSUPPORTED) -> None:
        super().__init__(message)
        self.skip_reason = skip_reason


class NotAFundusError(SkippedPhotographError):
    """The instance is not a colour fundus photograph."""


EXPECTED_ERRORS = (FundusdError, StorageError, BundleError, SheetError)
"""The exceptions that are reported by their message, without a traceback."""
