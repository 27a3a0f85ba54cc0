"""The settings for analysing local files, for which a settings file is optional."""

from pathlib import Path

from daemon.settings import read_settings
from daemon.settings.compute import ComputeSettings
from daemon.settings.triage import TriageSettings


def read_local_settings(
    config_path: Path | None, bundle_directory: Path | None
) -> tuple[ComputeSettings, TriageSettings]:
    """Return the sections of `config_path`, or the defaults. `bundle_directory` overrides the configured bundle."""
    settings = read_settings(config_path) if config_path else None
    compute_settings = settings.compute if settings else ComputeSettings()
    # Dask is disabled: a worker receives the whole image file, including any patient name in its EXIF data.
    compute_settings = compute_settings.model_copy(
        update={"bundle": bundle_directory or compute_settings.bundle, "scheduler": None}
    )
    return compute_settings, settings.triage if settings else TriageSettings()
