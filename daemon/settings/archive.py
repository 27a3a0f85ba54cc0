"""The [archive] section."""

from pydantic import Field

from daemon.settings.base import SettingsPath, SettingsSection


class ArchiveSettings(SettingsSection):
    path: SettingsPath
    """The directory for results, cached photographs and the SQLite database."""
    database: str | None = None
    """A PostgreSQL URL. If unset, SQLite is used."""
    source_retention_days: int | None = Field(None, alias="keep_sources_days", ge=1, le=36500)
    """Days after a case is closed until its cached photographs are deleted. If unset, they are never deleted."""
