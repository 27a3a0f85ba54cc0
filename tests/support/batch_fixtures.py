"""Fixtures for tests that run batches against a PACS."""

import os
import subprocess
from datetime import date
from itertools import count

import pytest

from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from monai_bundle.manifest import SHIPPED
from storage.domain.dicom_entities import Eye
from tests.support.batch_harness import BatchHarness, build_dimse_section
from tests.support.faulty import FaultyPacs
from tests.support.memory_pacs import MEMORY_PACS_SECTION, MemoryPacs


@pytest.fixture(scope="session")
def thumbnail_jpegs():
    """Return a 236-pixel JPEG of each eye."""
    return {eye: encode_jpeg(load_retina_image(eye)[::6, ::6]) for eye in Eye}


@pytest.fixture
def create_study_photographs(thumbnail_jpegs):
    """Return a function that creates the photographs of a new patient's study, right eye first."""
    patient_numbers = count(1)

    def create_photographs(study_date=None, eyes=Eye, **attributes):
        patient_number = next(patient_numbers)
        study = create_study(patient_number, f"Patient{patient_number}", study_date or date.today())
        photographs = [create_ophthalmic_photograph(thumbnail_jpegs[eye], study, eye) for eye in eyes]
        for photograph in photographs:
            photograph.update(attributes)
        return photographs

    return create_photographs


@pytest.fixture
def faulty_pacs():
    with FaultyPacs() as server:
        yield server


@pytest.fixture
def single_photograph_study(faulty_pacs, create_study_photographs):
    """Add a study of one left-eye photograph to `faulty_pacs`, and return its photographs."""
    photographs = create_study_photographs(eyes=[Eye.LEFT])
    faulty_pacs.add_instances(photographs)
    return photographs


@pytest.fixture
def create_batch_harness(tmp_path, request):
    """Return a harness factory. Without `database_url` it uses SQLite, unless FUNDUSD_TEST_DATABASE=postgresql."""

    def create_harness(*pacs_sections, **sections):
        if "database_url" not in sections and os.environ.get("FUNDUSD_TEST_DATABASE") == "postgresql":
            sections["database_url"] = request.getfixturevalue("postgres").create_database()
        harness = BatchHarness(tmp_path / "archive", SHIPPED, list(pacs_sections), **sections)
        request.addfinalizer(harness.database.close)
        return harness

    return create_harness


@pytest.fixture
def batch_harness(create_batch_harness, faulty_pacs):
    return create_batch_harness(build_dimse_section(faulty_pacs))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Return the TLS settings of three self-signed certificates for 127.0.0.1: fundusd, PACS and untrusted."""
    directory = tmp_path_factory.mktemp("tls")
    tls_settings = []
    for name in ("fundusd", "pacs", "untrusted"):
        paths = {"certificate": directory / f"{name}.pem", "key": directory / f"{name}.key"}
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        output_options = ["-out", paths["certificate"], "-keyout", paths["key"]]
        subprocess.run([*command.split(), *output_options], check=True, capture_output=True)
        tls_settings.append(paths)
    return tls_settings


@pytest.fixture
def memory_pacs(monkeypatch):
    pacs = MemoryPacs()
    pacs.install(monkeypatch)
    return pacs


@pytest.fixture
def memory_harness(create_batch_harness, memory_pacs):
    return create_batch_harness(MEMORY_PACS_SECTION)
