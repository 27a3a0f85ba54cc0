import json
import re
import shutil

import pytest

from daemon.context import open_bundle
from daemon.errors import FundusdError
from daemon.service import bundle_registry
from monai_bundle.comparison import COMPARISON_PATH, BundleComparison, ComparedMetric
from monai_bundle.errors import BundleError
from monai_bundle.manifest import Bundle


@pytest.fixture
def retrained_bundle(quick_bundle, tmp_path):
    root = shutil.copytree(quick_bundle, tmp_path / "retrained")
    path = Bundle(root).get_model_path("referral", "json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bias": 0.123}))
    return Bundle(root)


def test_bundle_install_then_rollback_is_recorded_and_backed_up(
    create_empty_site, quick_bundle, retrained_bundle, tmp_path
):
    site = create_empty_site().configure(extra_settings=f"[compute]\nbundle = '{quick_bundle}'")
    old_version, new_version = Bundle(quick_bundle).version, retrained_bundle.version

    output = site.run_command("bundle", "install", retrained_bundle.root).output
    shutil.rmtree(retrained_bundle.root)
    assert "NOT YET IN USE" in output
    site.configure(extra_settings=output[output.index("[compute]") :])
    assert site.run_command("bundle", "list").output.startswith(f"{old_version}\n{new_version}\nIn use: {new_version}")

    assert f"{old_version} is now in use" in site.run_command("bundle", "back").output
    assert open_bundle(site.settings.compute).version == old_version
    assert [event.why for event in site.read_rows()["events"]] == [
        f"from {old_version} to {new_version}",
        f"from {new_version} to {old_version}",
    ]

    for _ in range(2):
        site.run_command("backup", tmp_path / "backup")
    restored_site = create_empty_site("restored")
    restored_site.run_command("restore", tmp_path / "backup")
    shutil.rmtree(site.archive_directory)
    bundles_directory = restored_site.archive_directory / "bundles"
    assert [Bundle(bundles_directory / link).version for link in ("current", "previous")] == [old_version, new_version]


def test_bundle_install_with_damaged_weights_is_refused(create_empty_site, retrained_bundle):
    site = create_empty_site()
    retrained_bundle.model_file_path.write_bytes(b"truncated")
    with pytest.raises(BundleError, match="damaged"):
        site.run_command("bundle", "install", retrained_bundle.root)
    assert not (site.archive_directory / "bundles").exists()
    with pytest.raises(FundusdError, match="no such bundle"):
        site.run_command("bundle", "back")


def test_bundle_install_with_regression_prints_comparison_and_needs_yes(
    create_empty_site, retrained_bundle, monkeypatch
):
    activated_bundles = []
    monkeypatch.setattr(bundle_registry, "activate_bundle", lambda _, bundle, __: activated_bundles.append(bundle))
    site = create_empty_site()
    comparison = BundleComparison(
        base_version="0",
        tuned_version=retrained_bundle.version,
        patient_count=2,
        image_count=3,
        metrics=[ComparedMetric(name="optic cup Dice", base=0.7, tuned=0.85, sample="3 photographs")],
        notes=[],
        regressions=["An eye is lost."],
    )
    (retrained_bundle.root / COMPARISON_PATH).write_text(comparison.model_dump_json())

    with pytest.raises(FundusdError, match="--yes"):
        site.run_command("bundle", "install", retrained_bundle.root)
    assert not activated_bundles
    output = site.run_command("bundle", "install", retrained_bundle.root, "--yes").output
    assert re.search(r"optic cup Dice +0\.7 +0\.85 .*REGRESSION: An eye is lost.*is installed", output, re.DOTALL)
    assert activated_bundles == [retrained_bundle]

    with retrained_bundle.get_model_path("referral", "json").open("a") as file:
        file.write("\n")
    assert BundleComparison.from_bundle(Bundle(retrained_bundle.root)) is None
