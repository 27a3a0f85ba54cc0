"""Options and helpers that several commands share."""

import getpass
import os
from contextlib import AbstractContextManager
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from daemon.context import SiteContext
    from storage.domain.dicom_entities import StudyQuery


def create_date_option(name: str, help_text: str) -> Any:
    return typer.Option(name, formats=["%Y-%m-%d", "%Y%m%d"], metavar="DATE", help=help_text)


ConfigOption = Annotated[
    Path, typer.Option("--config", metavar="FILE", envvar="FUNDUSD_CONFIG", help="Path of the settings file.")
]
OptionalConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Use the bundle and thresholds of this site.")
]
BundleOption = Annotated[Path | None, typer.Option("--bundle", metavar="DIR", help="Use this bundle.")]
SinceOption = Annotated[datetime | None, create_date_option("--since", "First study date to include, as YYYY-MM-DD.")]
UntilOption = Annotated[datetime | None, create_date_option("--until", "Last study date to include, as YYYY-MM-DD.")]
AccessionOption = Annotated[
    str, typer.Option("--accession", metavar="NUMBER", help="Select only the study with this accession number.")
]


def build_study_query(since: datetime | None, until: datetime | None, accession: str = "") -> StudyQuery:
    from storage.domain.dicom_entities import StudyQuery

    if since and until and until < since:
        raise typer.BadParameter(f"--until ({until:%Y-%m-%d}) is before --since ({since:%Y-%m-%d}).")
    return StudyQuery(since.date() if since else None, until.date() if until else None, accession.strip())


def open_configured_site(config_path: Path, *, exclusive: bool = False) -> AbstractContextManager[SiteContext]:
    """Read the settings file and open its site. With `exclusive`, also acquire the daemon lock."""
    from daemon.context import open_site, open_site_exclusively
    from daemon.settings import read_settings

    settings = read_settings(config_path)
    return open_site_exclusively(settings) if exclusive else open_site(settings)


def get_operator_name() -> str:
    """Return the actor to record in events: the user who invoked sudo, rather than the service account."""
    return os.environ.get("SUDO_USER") or getpass.getuser()


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"fundusd {version('fundusd')}")
        raise typer.Exit


def handle_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Each is handled by its callback."""
