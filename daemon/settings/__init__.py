"""The settings file and its validation."""

import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError, model_validator

from daemon.errors import SettingsError
from daemon.settings.archive import ArchiveSettings
from daemon.settings.arrivals import ArrivalSettings
from daemon.settings.base import SETTINGS_DIRECTORY_CONTEXT_KEY, AeTitle, SettingsSection
from daemon.settings.compute import ComputeSettings
from daemon.settings.monitoring import MonitoringSettings
from daemon.settings.pacs import FilterSettings, ListenerSettings, PacsSettings
from daemon.settings.recall import RecallSettings
from daemon.settings.reporting import FhirSettings, Hl7Settings, ReportSettings
from daemon.settings.review import ReviewSettings
from daemon.settings.schedule import ScheduleSettings
from daemon.settings.triage import TriageSettings
from storage.domain.follow_up import FollowUpPolicy
from storage.domain.review import Outcome
from storage.domain.study_report import Channel


class Settings(SettingsSection):
    ae_title: AeTitle = "FUNDUSD"
    """The AE title of fundusd."""
    send: bool = True
    """`false` sends nothing to any PACS or record system, for a pilot."""
    archive: ArchiveSettings
    """Local storage of results, cached photographs and the database."""
    pacs: tuple[PacsSettings, ...] = Field(min_length=1)
    """One section for each PACS. Give `host`, `port` and `ae_title` for DIMSE, or `url` for DICOMweb."""
    listener: ListenerSettings = ListenerSettings()
    """The Storage SCP. It runs only if C-MOVE, storage commitment or a camera needs it."""
    filter: FilterSettings = FilterSettings()
    """Patterns may contain `*` and `?`, and ignore case. An excluded photograph is skipped, with the reason."""
    schedule: ScheduleSettings = ScheduleSettings()
    """When batches run."""
    arrivals: ArrivalSettings = ArrivalSettings()
    """Immediate analysis, while `fundusd serve` runs, of photographs that a camera pushes or polling finds."""
    compute: ComputeSettings = ComputeSettings()
    """The model bundle and the processes that run it."""
    triage: TriageSettings = TriageSettings()
    """A photograph is flagged at or above any threshold. An unset threshold keeps its default."""
    review: ReviewSettings = ReviewSettings()
    """The review site."""
    recall: RecallSettings = RecallSettings()
    """The due date of each outcome. Set these to the screening programme's standards."""
    report: ReportSettings = ReportSettings()
    """The one-page report of each study."""
    hl7: Hl7Settings | None = None
    """Send each report as an HL7 v2.5.1 ORU^R01 message over MLLP."""
    fhir: FhirSettings | None = None
    """Send each report as a FHIR R4 DiagnosticReport."""
    monitoring: MonitoringSettings = MonitoringSettings()
    """Health checks and the summary of each batch run."""

    @model_validator(mode="after")
    def _validate_pacs_names(self) -> Self:
        pacs_names = {pacs.name for pacs in self.pacs}
        if len(pacs_names) < len(self.pacs):
            raise ValueError("two [[pacs]] sections have the same name")
        for referenced_name in (self.listener.pacs, *(pacs.destination_name for pacs in self.pacs)):
            if referenced_name and referenced_name not in pacs_names:
                raise ValueError(f'no [[pacs]] section has the name "{referenced_name}"')
        return self

    @property
    def needs_listener(self) -> bool:
        return bool(self.listener.cameras) or any(pacs.needs_listener for pacs in self.pacs)

    @property
    def analyses_on_arrival(self) -> bool:
        return self.arrivals.enabled and bool(self.listener.cameras or self.arrivals.poll_seconds)

    @property
    def follow_up_policy(self) -> FollowUpPolicy:
        recall = self.recall
        return FollowUpPolicy(
            timezone=self.schedule.effective_timezone,
            months_by_recall_outcome={
                Outcome.ROUTINE_RECALL: recall.routine_months,
                Outcome.EARLY_RECALL: recall.early_months,
            },
            days_by_action_outcome={
                Outcome.RETAKE: recall.retake_days,
                Outcome.REFER: recall.referral_days,
                Outcome.URGENT: recall.urgent_days,
            },
            sight_threatening_review_time=timedelta(hours=self.monitoring.sight_threatening_hours),
            findings_review_time=timedelta(hours=self.monitoring.urgent_hours),
            default_review_time=timedelta(recall.review_days),
        )

    @property
    def channels(self) -> list[Channel]:
        """The configured connections to the record system."""
        return [channel for channel, section in ((Channel.HL7, self.hl7), (Channel.FHIR, self.fhir)) if section]

    @property
    def has_report_destination(self) -> bool:
        return self.report.pdf or bool(self.channels)

    def get_pacs(self, name: str) -> PacsSettings:
        return {pacs.name: pacs for pacs in self.pacs}[name]

    def get_destination(self, source_name: str) -> PacsSettings:
        """Return the PACS that receives the results of photographs from the PACS `source_name`."""
        return self.get_pacs(self.get_pacs(source_name).destination_name or source_name)

    def list_source_names(self, destination: PacsSettings) -> list[str]:
        """Return the name of each PACS whose results are sent to `destination`."""
        return [pacs.name for pacs in self.pacs if (pacs.destination_name or pacs.name) == destination.name]


def read_settings(path: Path) -> Settings:
    """Read and validate a TOML settings file.

    Raises:
        SettingsError: The file is unreadable or invalid. The message has one line for each invalid key.
    """
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Settings.model_validate(values, context={SETTINGS_DIRECTORY_CONTEXT_KEY: path.absolute().parent})
    except OSError as error:
        raise SettingsError(f"The settings file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        # The cause is suppressed because it quotes input values, which may include a password.
        raise SettingsError(_format_validation_error(path, error)) from None


def _format_validation_error(path: Path, error: ValidationError) -> str:
    # pydantic also reports a list as too short if its only item is invalid.
    details = [detail for detail in error.errors() if detail["type"] != "too_short"] or error.errors()
    lines = []
    for detail in details:
        parts = (str(path), _format_key_path(detail["loc"]), detail["msg"].removeprefix("Value error, "))
        lines.append(": ".join(filter(None, parts)))
    return "\n".join(lines)


def _format_key_path(location: tuple[int | str, ...]) -> str:
    """Format a pydantic error location with one-based indices, such as `pacs[1].port`."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
