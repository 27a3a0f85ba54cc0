"""Fixtures and hooks shared by all test tiers."""

import json
import os
import shutil
import sys
from datetime import date

import pytest

from daemon.analysis.analyzer import EncodedMaps, PhotographAnalyzer
from daemon.demo.synthetic_studies import (
    create_ophthalmic_photograph,
    create_study,
    encode_jpeg,
    load_retina_image,
    paint_lesions,
)
from monai_bundle.manifest import BUNDLE_DIRECTORIES, SHIPPED, Bundle
from storage.domain.dicom_entities import Eye
from tests.support.orthanc import ORTHANC_PATH, Orthanc

pytest_plugins = [
    "tests.support.batch_fixtures",
    "tests.support.listeners",
    "tests.support.postgres",
    "tests.support.record_system",
    "tests.support.review_fixtures",
    "tests.support.site_harness",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests that share one installed machine, since each depends on the state that earlier ones leave."""
    for item in items:
        if "machine" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("machine"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With FUNDUSD_FORBID_SKIPS set, report a skipped test as failed unless it is marked `cuda`."""
    report = yield
    if report.skipped and os.environ.get("FUNDUSD_FORBID_SKIPS") and not item.get_closest_marker("cuda"):
        report.outcome, report.longrepr = "failed", f"CI allows no skipped test: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def restore_subnormal_floats():
    """Undo training's process-wide flush-to-zero mode, in which Hypothesis refuses to generate floats."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def dicom_tools():
    """Skip the test unless the DCMTK and dicom3tools programs are installed."""
    for program in ("dciodvfy", "dcmconv", "dsrdump"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed (Debian: dicom3tools, dcmtk)")


@pytest.fixture
def start_orthanc(tmp_path, request):
    """Return a function that starts an Orthanc server, which is stopped at the end of the test."""
    if not ORTHANC_PATH:
        pytest.skip("Orthanc is not installed (Debian: orthanc)")

    def start_server(name="orthanc", **options):
        server = Orthanc(tmp_path / name, **options).__enter__()
        request.addfinalizer(server.__exit__)
        return server

    return start_server


@pytest.fixture(scope="session")
def quick_bundle(tmp_path_factory):
    """Return a bundle directory with the shipped weights at a low input resolution.

    It is ten times faster, for tests that do not check the masks.
    """
    bundle_directory = tmp_path_factory.mktemp("bundle")
    for directory_name in BUNDLE_DIRECTORIES:
        shutil.copytree(SHIPPED / directory_name, bundle_directory / directory_name)
    for branch_name, diameter in (("vessels", 320), ("lesions", 128)):
        config_path = Bundle(bundle_directory).get_model_path(branch_name, "json")
        branch_config = json.loads(config_path.read_text())
        branch_config["view"]["diameter"] = diameter
        config_path.write_text(json.dumps(branch_config))
    return bundle_directory


@pytest.fixture(scope="session")
def analyzer():
    """Return an analyzer with the shipped bundle and the default back end."""
    return PhotographAnalyzer.from_bundle(Bundle())


@pytest.fixture(scope="session")
def healthy_analysis(analyzer):
    return analyzer.analyze_image(encode_jpeg(load_retina_image()))


@pytest.fixture(scope="session")
def diseased_analysis(analyzer):
    return analyzer.analyze_image(encode_jpeg(paint_lesions(load_retina_image())), EncodedMaps.ALL)


@pytest.fixture(scope="session")
def small_jpegs():
    return {eye: encode_jpeg(load_retina_image(eye)[::3, ::3]) for eye in Eye}


@pytest.fixture
def make_study(small_jpegs):
    """Return a function that creates one patient's study of two small photographs, right eye first."""

    def create_photographs(patient_number=1, study_date=None):
        study = create_study(patient_number, f"Patient{patient_number}", study_date or date.today())
        return [create_ophthalmic_photograph(small_jpegs[eye], study, eye) for eye in Eye]

    return create_photographs
