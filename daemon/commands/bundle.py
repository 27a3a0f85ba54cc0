"""The `fundusd bundle` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from daemon.commands.options import ConfigOption, get_operator_name
from daemon.errors import FundusdError

if TYPE_CHECKING:
    from daemon.settings import Settings
    from monai_bundle.manifest import Bundle

bundle_app = typer.Typer(
    help="Inspect or install a model bundle, or roll back to an earlier one.", no_args_is_help=True
)


@bundle_app.command("install")
def install_bundle(
    config_path: ConfigOption,
    bundle_directory: Annotated[Path | None, typer.Argument(help="Default: the bundle of this release.")] = None,
    is_confirmed: Annotated[
        bool,
        typer.Option("--yes", help="Install a tuned bundle without asking, even if its comparison has a regression."),
    ] = False,
) -> None:
    """Test a bundle, copy it into the archive and activate it. Stop the service first."""
    from daemon.settings import read_settings
    from monai_bundle.comparison import BundleComparison
    from monai_bundle.manifest import resolve_bundle

    settings = read_settings(config_path)
    bundle = resolve_bundle(bundle_directory)
    if comparison := BundleComparison.from_bundle(bundle):
        typer.echo(comparison.format_text() + "\n")
        if comparison.regressions and not is_confirmed:
            raise FundusdError("The bundle is not installed, because of the regression. To accept it, add --yes.")
        if sys.stdin.isatty() and not is_confirmed:
            typer.confirm("Switch to this bundle?", abort=True)
    _activate_and_report(settings, bundle)


@bundle_app.command("show")
def show_comparison(bundle_directory: Annotated[Path, typer.Argument(help="A bundle's directory.")]) -> None:
    """Show how a tuned bundle compares with its base on held-out patients, without installing it."""
    from monai_bundle.comparison import BundleComparison
    from monai_bundle.manifest import Bundle

    bundle = Bundle(bundle_directory)
    comparison = BundleComparison.from_bundle(bundle)
    typer.echo(comparison.format_text() if comparison else f"Bundle {bundle.version} has no comparison from tuning.")


@bundle_app.command("back")
def roll_back_bundle(
    config_path: ConfigOption,
    version: Annotated[str | None, typer.Argument(help="Default: the previously active version.")] = None,
) -> None:
    """Roll back to an installed bundle. Stop the service first."""
    from daemon.service.bundle_registry import BundleRegistry
    from daemon.settings import read_settings

    settings = read_settings(config_path)
    _activate_and_report(settings, BundleRegistry(settings.archive.path).get_rollback_bundle(version))


@bundle_app.command("list")
def list_bundles(config_path: ConfigOption) -> None:
    """List the installed bundles, oldest first, and the active one."""
    from daemon.context import open_bundle
    from daemon.service.bundle_registry import BundleRegistry
    from daemon.settings import read_settings

    settings = read_settings(config_path)
    for version in BundleRegistry(settings.archive.path).list_versions():
        typer.echo(version)
    active_bundle = open_bundle(settings.compute)
    typer.echo(f"In use: {active_bundle.version}, from {active_bundle.root}")


def _activate_and_report(settings: Settings, bundle: Bundle) -> None:
    from daemon.service.bundle_registry import BundleRegistry, activate_bundle

    activate_bundle(settings, bundle, get_operator_name())
    current_link = BundleRegistry(settings.archive.path).current_link
    if settings.compute.bundle == current_link:
        typer.echo(f"Bundle {bundle.version} is now in use.")
    else:
        typer.echo(f"Bundle {bundle.version} is installed, but NOT YET IN USE. Add this to the settings file, once:")
        typer.echo(f'[compute]\nbundle = "{current_link}"')
