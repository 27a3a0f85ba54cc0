"""The [review] section."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, IPvAnyNetwork, model_validator

from daemon.settings.base import Port, SettingsPath, SettingsSection, is_loopback
from daemon.settings.secrets import SecretFile

UNSTATED_ORGANISATION = "Not stated"


class LdapSettings(SettingsSection):
    url: str = Field(pattern=r"^ldaps?://[^/]+/?$")
    """The server, as `ldaps://` or `ldap://`. The latter uses StartTLS, except on loopback."""
    base: str = Field(min_length=1)
    """The base DN of the user search."""
    name_attribute: str = Field("uid", pattern=r"^[A-Za-z][\w-]*$")
    """The attribute that holds the login name."""
    bind_dn: str | None = None
    """The DN of the account that searches for users. If unset, the search is anonymous."""
    bind_password: SecretFile | None = None
    """A secret: the password of `bind_dn`."""
    ca_certificate: SettingsPath | None = None
    """A PEM file of CA certificates that verify the server. If unset, the system's are used."""
    reviewer_group: str | None = None
    """The DN of the group whose members are reviewers."""
    lead_group: str | None = None
    """The DN of the group whose members are lead clinicians."""
    administrator_group: str | None = None
    """The DN of the group whose members are administrators."""
    auditor_group: str | None = None
    """The DN of the group whose members are auditors."""
    photographer_group: str | None = None
    """The DN of the group whose members are photographers."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        url_parts = urlsplit(self.url)
        if not url_parts.hostname or url_parts.port == 0:
            raise ValueError("url must name the LDAP server, such as ldaps://ldap.example.org")
        if (self.bind_dn is None) != (self.bind_password is None):
            raise ValueError("set both bind_dn and bind_password, or neither")
        if not (self.reviewer_group or self.administrator_group or self.auditor_group or self.photographer_group):
            raise ValueError("no user could log in. Set reviewer_group, administrator_group or auditor_group")
        return self


class ReviewSettings(SettingsSection):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to bind. Any address but loopback requires `certificate` or `proxies`."""
    port: Port = 8080
    """The port of the site, its API, `/health` and `/metrics`."""
    certificate: SettingsPath | None = None
    """The site's TLS certificate chain, as PEM."""
    key: SettingsPath | None = None
    """The private key of `certificate`, as PEM."""
    proxies: tuple[IPvAnyNetwork, ...] = ()
    """The addresses of reverse proxies that terminate TLS."""
    idle_minutes: int = Field(15, ge=2, le=720)
    """The idle timeout of a login session."""
    claim_minutes: int = Field(10, ge=2, le=720)
    """The idle timeout of a reviewer's claim on a case."""
    second_reading: bool = False
    """Have cases read twice, blinded, and arbitrate disagreements."""
    second_reading_negative_share: float = Field(1, ge=0, le=1)
    """The share of negative cases that `second_reading` covers. It always covers the positives."""
    grading_scale: Literal["icdr", "english"] = "icdr"
    """ICDR grades, or the R, M and P grades of the English screening programme."""
    hide_model_until_saved: bool = False
    """Hide the model's grades, scores and outlines until the reviewer has saved a reading, as in a pilot."""
    organisation: str = Field(UNSTATED_ORGANISATION, pattern=r"^[^\\\n]{1,64}$")
    """The heading of study reports, and the Verifying Organization of verdict reports."""
    ldap: LdapSettings | None = None
    """LDAP authentication, in addition to local accounts."""

    @model_validator(mode="after")
    def _validate_tls_keys(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set both certificate and key, or neither")
        if not (is_loopback(self.host) or self.certificate or self.proxies):
            raise ValueError(
                f"host {self.host} would send patients' data unencrypted. "
                "Set certificate and key, or list the proxies that terminate TLS"
            )
        return self

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{self.port}"
