"""PACS clients for DIMSE and DICOMweb."""

from daemon.pacs.client import PacsClient
from daemon.settings import Settings
from daemon.settings.pacs import PacsSettings

__all__ = ["PacsClient", "create_pacs_client"]


def create_pacs_client(pacs_settings: PacsSettings, settings: Settings) -> PacsClient:
    """Create the client for the configured protocol. It connects on the first request, and must be closed."""
    if pacs_settings.url:
        from daemon.pacs.dicomweb_client import DicomWebClient

        return DicomWebClient(pacs_settings)
    from daemon.pacs.dimse_client import DimseClient

    return DimseClient(pacs_settings, settings)
