"""The [monitoring] section."""

from typing import Annotated, Literal, Self

from pydantic import Field, HttpUrl, model_validator

from daemon.settings.base import Port, SettingsPath, SettingsSection
from daemon.settings.secrets import SecretFile

EmailAddress = Annotated[str, Field(pattern=r"^[^\s@,<>]+@[^\s@,<>]+$")]


class MailSettings(SettingsSection):
    host: str = Field(min_length=1)
    """The SMTP server."""
    port: Port | None = None
    """If unset, 587 for STARTTLS, 465 for TLS, and otherwise 25."""
    security: Literal["starttls", "tls", "none"] = "starttls"
    """The transport encryption. A password requires encryption."""
    ca: SettingsPath | None = None
    """A PEM file of CA certificates that verify the server. If unset, the system's are used."""
    sender: EmailAddress
    """The From address."""
    to: tuple[EmailAddress, ...] = Field(min_length=1)
    """A list of recipient addresses."""
    urgent_to: tuple[EmailAddress, ...] = ()
    """The recipients of alerts about urgent referrals and sight-threatening disease. If empty, those in `to`."""
    user: str | None = None
    """The SMTP user name."""
    password: SecretFile | None = None
    """A secret: the password of `user`."""

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if bool(self.user) != bool(self.password):
            raise ValueError("set both user and password, or neither")
        if self.user and self.security == "none":
            raise ValueError('a password is not sent in the clear: set security to "starttls" or "tls"')
        return self


class WebhookSettings(SettingsSection):
    url: HttpUrl | None = None
    """The URL to which the summary is posted. Set either this or `secret_url`."""
    secret_url: SecretFile | None = None
    """A secret: the URL, if it contains a key."""
    token: SecretFile | None = None
    """A secret: a bearer token."""
    ca: SettingsPath | None = None
    """A PEM file of CA certificates that verify the server. If unset, the system's are used."""

    @model_validator(mode="after")
    def _validate_url(self) -> Self:
        if bool(self.url) == bool(self.secret_url):
            raise ValueError("set either url or secret_url")
        return self


class MonitoringSettings(SettingsSection):
    stall_minutes: float = Field(30, gt=0)
    """A batch that makes no progress for this long is reported as stalled."""
    urgent_hours: float = Field(24, gt=0)
    """How long a case with signs of retinopathy may wait for review before a warning."""
    sight_threatening_hours: float = Field(12, gt=0, le=8760)
    """How long a case with suspected sight-threatening disease may wait for review."""
    notify_on_warnings_only: bool = Field(False, alias="only_when_wrong")
    """Send the summary of a batch run only if it has a warning."""
    mail: MailSettings | None = None
    """Sends the summary by e-mail."""
    webhook: WebhookSettings | None = None
    """Sends the summary by HTTP POST."""
