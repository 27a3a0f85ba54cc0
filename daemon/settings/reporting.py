"""The [report], [hl7] and [fhir] sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from daemon.settings.base import Port, SettingsPath, SettingsSection
from daemon.settings.oauth import OAuthSettings
from daemon.settings.pacs import TlsSettings, validate_credentials
from daemon.settings.secrets import SecretFile

SystemUri = Annotated[str, Field(pattern=r"^[a-z][a-z0-9+.-]*:\S+$")]


class ReportSettings(SettingsSection):
    pdf: bool = True
    """Send each study's report to the PACS as an Encapsulated PDF."""
    hold_until_review: bool = False
    """Send no report, SEG or SR of the model while a case awaits review."""
    retake_minutes: float = Field(10, ge=0, le=1440)
    """How long the report of a study with a missing or ungradable eye waits for another photograph. A batch run does
    not wait."""
    paper: Literal["a4", "letter"] = "a4"
    """The paper size."""
    font_directory: SettingsPath | None = None
    """A directory of OpenType fonts, for scripts that the installed Noto fonts lack."""


class Hl7Settings(TlsSettings):
    host: str = Field(min_length=1)
    """The host name or IP address of the MLLP receiver."""
    port: Port = 2575
    """Its TCP port."""
    tls: bool = False
    """Use TLS."""
    sending_facility: str = ""
    """MSH-4."""
    receiving_application: str = ""
    """MSH-5."""
    receiving_facility: str = ""
    """MSH-6."""
    assigning_authority: str = ""
    """PID-3.4 for a patient whose header has no Issuer of Patient ID."""
    timeout_seconds: float = Field(30, alias="timeout", gt=0)
    """The timeout for each acknowledgement, in seconds."""

    @model_validator(mode="after")
    def _validate_tls_keys(self) -> Self:
        if (self.ca or self.certificate) and not self.tls:
            raise ValueError("ca and certificate have no effect without tls = true")
        return self

    def __str__(self) -> str:
        return f"The HL7 receiver at {self.host}:{self.port}"


class FhirSettings(TlsSettings):
    url: str
    """The base URL of the FHIR R4 server."""
    tls: bool = False
    """Not needed: TLS is used if `url` is https."""
    token: SecretFile | None = None
    """A secret: the bearer token."""
    user: str = ""
    """The user name, instead of `token`."""
    password: SecretFile | None = None
    """A secret: the password of `user`."""
    oauth: OAuthSettings | None = None
    """Obtains and renews tokens with OAuth 2.0 client credentials, instead of `token`."""
    patient_systems: dict[str, SystemUri] = Field(default={})
    """The identifier system of each Issuer of Patient ID, or of each PACS name for headers without one. With a system,
    a report is linked to the server's Patient, which must exist. Without, it carries only the identifier."""
    timeout_seconds: float = Field(30, alias="timeout", gt=0)
    """The timeout for each response, in seconds."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        self.validate_url(self.url, "https://ehr.example.org/fhir")
        validate_credentials(self.token, self.user, self.password, self.oauth)
        return self

    def __str__(self) -> str:
        return f"The FHIR server at {self.url}"
