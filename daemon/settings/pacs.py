"""The [[pacs]], [listener] and [filter] sections."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from daemon.settings.base import AeTitle, Port, SettingsPath, SettingsSection
from daemon.settings.oauth import OAuthSettings
from daemon.settings.secrets import SecretFile


class TlsSettings(SettingsSection):
    tls: bool = False
    """Use TLS for DIMSE. DICOMweb uses TLS if its URL is https."""
    ca: SettingsPath | None = None
    """A PEM file of CA certificates that verify the peer. If unset, a PACS is verified with the system's, and the
    listener requires no client certificate."""
    certificate: SettingsPath | None = None
    """The certificate of fundusd, as PEM."""
    key: SettingsPath | None = None
    """The private key of `certificate`, unless that file contains it."""

    def validate_url(self, url: str, example_url: str) -> None:
        """Raise ValueError unless `url` is an HTTP base URL that agrees with the TLS keys."""
        url_parts = urlsplit(url)
        if url_parts.scheme not in ("http", "https") or not url_parts.hostname or url_parts.port == 0:
            raise ValueError(f"url must look like {example_url}")
        if url_parts.username or url_parts.query:
            raise ValueError("url must contain no password or query. Use user and password, or token")
        if url_parts.scheme == "http" and (self.tls or self.ca or self.certificate):
            raise ValueError("TLS needs a url that starts with https")


def validate_credentials(
    token: SecretFile | None, user: str, password: SecretFile | None, oauth: OAuthSettings | None
) -> None:
    if bool(user) != bool(password) or sum(map(bool, (token, user, oauth))) > 1:
        raise ValueError("set either token, or oauth, or both user and password")


class PacsSettings(TlsSettings):
    name: str = Field(min_length=1)
    """The local name of this PACS."""
    host: str = ""
    """The host name or IP address, for DIMSE."""
    port: Port | None = None
    """The TCP port, for DIMSE."""
    ae_title: AeTitle | None = None
    """The called AE title, for DIMSE."""
    retrieve: Literal["get", "move"] = "get"
    """Retrieve by C-GET, or by C-MOVE, which needs the listener."""
    callback_ae_title: AeTitle | None = Field(None, alias="calls_as")
    """The calling AE title with which the PACS connects to the listener. If unset, `ae_title`."""
    url: str = ""
    """The DICOMweb base URL, instead of `host`, `port` and `ae_title`."""
    token: SecretFile | None = None
    """A secret: the bearer token for DICOMweb. The file is read for each request."""
    user: str = ""
    """The user name for DICOMweb, instead of `token`."""
    password: SecretFile | None = None
    """A secret: the password of `user`."""
    oauth: OAuthSettings | None = None
    """Obtains and renews DICOMweb tokens with OAuth 2.0 client credentials, instead of `token`."""
    search: bool = True
    """`false` for a PACS that only receives results."""
    destination_name: str = Field("", alias="send_to")
    """The name of the PACS that receives the results of this one's photographs. If empty, this one."""
    segmentations: bool = True
    """`false` sends the overlay as a Secondary Capture instead of SEG objects."""
    deflate: bool = False
    """Send the masks deflated, which is about 100 times smaller. Orthanc cannot serve their frames to OHIF."""
    confirm: Literal["find", "commitment", "none"] = "find"
    """How to verify that a sent instance was stored: by a query, by storage commitment, or not at all."""
    max_associations: Literal[1, 2, 3, 4, 5, 6, 7, 8] = Field(2, alias="associations")
    """The maximum number of simultaneous associations. With 1, sending starts after retrieval has finished. Those
    that retrieval does not use send a backlog of results in parallel."""
    max_matches: int | None = Field(None, alias="most_answers", ge=2)
    """The match limit of a PACS that truncates query responses without reporting it. If unset, it is detected."""
    full_listing: bool = True
    """Each batch lists the photograph studies of all dates, to find late ones. `false` lists only the look-back
    window."""
    timeout_seconds: float = Field(60, alias="timeout", gt=0)
    """The timeout for each response, in seconds."""
    retries: int = Field(2, ge=0, le=10)
    """The number of immediate retries of a request, with exponential backoff from 0.5 s."""

    @model_validator(mode="after")
    def _validate_protocol_keys(self) -> Self:
        if self.url:
            self._validate_dicomweb_keys()
        else:
            self._validate_dimse_keys()
        return self

    def _validate_dimse_keys(self) -> None:
        if missing_keys := [key for key in ("host", "port", "ae_title") if not getattr(self, key)]:
            raise ValueError(f"{missing_keys[0]} is missing. Set host, port and ae_title, or a url for DICOMweb")
        if self.token or self.user or self.password or self.oauth:
            raise ValueError("token, user, password and oauth are for DICOMweb, and need a url")
        if (self.ca or self.certificate) and not self.tls:
            raise ValueError("ca and certificate have no effect without tls = true")

    def _validate_dicomweb_keys(self) -> None:
        self.validate_url(self.url, "https://pacs.example.org/dicom-web")
        if self.host or self.port or self.ae_title:
            raise ValueError("set either url, or host, port and ae_title")
        validate_credentials(self.token, self.user, self.password, self.oauth)
        if self.confirm == "commitment":
            raise ValueError('storage commitment is not supported with DICOMweb. Use confirm = "find"')

    @property
    def needs_listener(self) -> bool:
        return not self.url and (self.retrieve == "move" or self.confirm == "commitment")

    @property
    def calling_ae_title(self) -> str:
        """The AE title with which this PACS connects to the listener."""
        return str(self.callback_ae_title or self.ae_title)

    def __str__(self) -> str:
        address = self.url or f"{self.ae_title} at {self.host}:{self.port}"
        return f'PACS "{self.name}" ({address})'


class ListenerSettings(TlsSettings):
    host: str = ""
    """The address to bind. If empty, all interfaces, or only loopback if every peer is a PACS on loopback."""
    port: Port = 11112
    """The TCP port."""
    cameras: tuple[AeTitle, ...] = ()
    """The AE titles that may push photographs by C-STORE."""
    pacs: str = ""
    """The name of the PACS to which pushed photographs are attributed. If empty, the first."""
    max_associations: int = Field(10, alias="associations", ge=1)
    """The maximum number of simultaneous associations."""

    @model_validator(mode="after")
    def _validate_tls_keys(self) -> Self:
        if self.tls != bool(self.certificate) or (self.ca and not self.tls):
            raise ValueError("TLS needs both tls = true and a certificate")
        return self


class FilterSettings(SettingsSection):
    stations: tuple[str, ...] = ()
    """Include only photographs whose Station Name matches one of these patterns. If empty, all."""
    descriptions: tuple[str, ...] = ()
    """Include only studies whose Study Description matches one of these patterns. If empty, all."""
    excluded_descriptions: tuple[str, ...] = Field((), alias="not_descriptions")
    """Exclude studies whose Study Description matches one of these patterns."""
    min_age: int = Field(0, ge=0)
    """The minimum age in years on the study date. A patient of unknown age is included."""
    max_age: int = Field(200, ge=0)
    """The maximum age in years on the study date."""

    @model_validator(mode="after")
    def _validate_age_range(self) -> Self:
        if self.min_age > self.max_age:
            raise ValueError(
                f"min_age ({self.min_age}) is above max_age ({self.max_age}), which excludes every patient"
            )
        return self
