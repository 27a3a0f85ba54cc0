import pytest

from tests.support.orthanc import DICOMWEB_PLUGIN_PATH


@pytest.fixture
def start_dicomweb_orthanc(start_orthanc):
    """Return a function that starts an Orthanc server with the DICOMweb plugin."""
    if not DICOMWEB_PLUGIN_PATH.exists():
        pytest.skip("Orthanc's DICOMweb plugin is not installed (Debian: orthanc-dicomweb)")
    return lambda **options: start_orthanc(Plugins=[str(DICOMWEB_PLUGIN_PATH)], **options)
