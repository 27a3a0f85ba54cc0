"""The exceptions that `monai_bundle` raises."""


class BundleError(Exception):
    """The bundle is invalid, or cannot run on the requested device."""


class DeviceOutOfMemoryError(BundleError):
    """The GPU ran out of memory. The photograph is not the cause, and must not be marked as failed."""

    gpu_index: int | None = None
    """Set by a worker that shares a GPU server."""


class SheetError(Exception):
    """A spreadsheet of labels is unreadable or invalid. The message names the file, and the row if there is one."""


class ImageDecodingError(Exception):
    """An image is corrupt, unsupported or too large, or contradicts its header. The message names the cause."""
