from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.training import TINY_RECIPE, TINY_RECIPE_TOML, run_training_cli, write_site_dataset


@dataclass(frozen=True)
class TrainedRun:
    data_directory: Path
    pack_path: Path
    run_directory: Path
    bundle_directory: Path
    fit_output: str


@pytest.fixture
def data_directory(tmp_path):
    """A data directory with the site dataset "clinic", which the test may modify."""
    return write_site_dataset(tmp_path / "data")


@pytest.fixture
def recipe():
    return TINY_RECIPE


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, quick_bundle):
    """The tiny recipe, packed, trained and exported through the CLI. Tests must not modify its files."""
    directory = tmp_path_factory.mktemp("trained_run")
    data_directory = write_site_dataset(directory / "data")
    recipe_path = directory / "recipe.toml"
    recipe_path.write_text(TINY_RECIPE_TOML)
    pack_path, run_directory, bundle_directory = (directory / name for name in ("pack.zip", "run", "bundle"))
    run_training_cli("pack", recipe_path, "--data", data_directory, "--out", pack_path)
    fit_output = run_training_cli("fit", recipe_path, "--data", pack_path, "--out", run_directory)
    run_training_cli(
        "export", run_directory, "--data", data_directory, "--out", bundle_directory, "--base", quick_bundle
    )
    return TrainedRun(data_directory, pack_path, run_directory, bundle_directory, fit_output)
