"""The bundles installed at a site: one directory per version, with symlinks to the current and the previous one."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from daemon.analysis.analyzer import PhotographAnalysis
from daemon.compute.worker_pool import WorkerPool
from daemon.context import open_bundle, open_site_exclusively
from daemon.demo.synthetic_studies import encode_jpeg, load_retina_image
from daemon.errors import FundusdError
from daemon.settings import Settings
from daemon.settings.compute import ComputeSettings
from monai_bundle.errors import BundleError
from monai_bundle.manifest import GRAPH_CHECKSUMS_FILE_NAME, Bundle
from storage.domain.events import EventType
from storage.maintenance.backup import BUNDLES_DIRECTORY_NAME


@dataclass(frozen=True)
class BundleRegistry:
    archive_directory: Path

    @property
    def root(self) -> Path:
        return self.archive_directory / BUNDLES_DIRECTORY_NAME

    @property
    def current_link(self) -> Path:
        """The path to which `compute.bundle` is set."""
        return self.root / "current"

    @property
    def previous_link(self) -> Path:
        return self.root / "previous"

    def list_versions(self) -> list[str]:
        """Return the installed versions, oldest first."""
        directories = (path for path in self.root.glob("[0-9a-f]*") if not path.is_symlink())
        return [path.name for path in sorted(directories, key=lambda path: path.stat().st_mtime)]

    def install_bundle(self, bundle: Bundle) -> Bundle:
        """Copy `bundle` into the registry, replacing any copy of its version, which may be damaged."""
        bundle_directory = self.root / bundle.version
        if bundle.root.resolve() != bundle_directory.resolve():
            staging_directory = self.root / "unfinished"
            shutil.rmtree(staging_directory, ignore_errors=True)
            bundle.copy_files(staging_directory)
            (staging_directory / GRAPH_CHECKSUMS_FILE_NAME).write_text(bundle.format_graph_checksums())
            shutil.rmtree(bundle_directory, ignore_errors=True)
            staging_directory.rename(bundle_directory)
        return Bundle(bundle_directory)

    def get_rollback_bundle(self, version: str | None) -> Bundle:
        """Return the installed bundle with `version`, or the previously active one if `version` is None."""
        version = version or self.previous_link.resolve().name
        if version not in self.list_versions():
            raise FundusdError("There is no such bundle to roll back to. `fundusd bundle list` shows those installed.")
        return Bundle(self.root / version)

    def update_links(self, old_version: str | None, new_version: str) -> None:
        if old_version and old_version != new_version:
            _replace_symlink(self.previous_link, old_version)
        _replace_symlink(self.current_link, new_version)


def activate_bundle(settings: Settings, bundle: Bundle, actor: str) -> None:
    """Test `bundle`, install it and make it current.

    The bundle that it replaces is installed too: it may be the shipped one, which the next release can change.
    """
    registry = BundleRegistry(settings.archive.path)
    with open_site_exclusively(settings) as context:
        _run_smoke_test(bundle, settings.compute)
        try:
            old_version = registry.install_bundle(open_bundle(settings.compute)).version
        except BundleError:  # A damaged or missing bundle must not prevent its own replacement.
            old_version = None
        registry.update_links(old_version, registry.install_bundle(bundle).version)
        with context.store.begin_write() as unit:
            unit.record_event(EventType.BUNDLE_CHANGED, f"from {old_version} to {bundle.version}", actor=actor)


def _run_smoke_test(bundle: Bundle, compute_settings: ComputeSettings) -> None:
    """Analyse the demo photograph in a local worker, so that a damaged bundle is detected before a batch uses it."""
    with WorkerPool(compute_settings.model_copy(update={"bundle": bundle.root, "scheduler": None}), 1) as worker_pool:
        [(_, outcome)] = worker_pool.analyze_images([(0, encode_jpeg(load_retina_image()))])
    if not isinstance(outcome, PhotographAnalysis):
        raise FundusdError(f"The bundle in {bundle.root} fails on the demo photograph, and is not used. {outcome}")


def _replace_symlink(link: Path, target: str) -> None:
    """Point `link` at `target` atomically."""
    temporary_link = link.with_name("next")
    temporary_link.unlink(missing_ok=True)
    temporary_link.symlink_to(target)
    temporary_link.replace(link)
