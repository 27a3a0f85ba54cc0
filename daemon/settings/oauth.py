"""The `oauth` table of a section that connects by HTTP."""

from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from daemon.settings.base import SettingsPath, SettingsSection, is_loopback
from daemon.settings.secrets import SecretFile


class OAuthSettings(SettingsSection):
    token_url: str
    """The token endpoint of the authorization server. It must be https, except on loopback."""
    client_id: str = Field(min_length=1)
    """The client ID that is registered for fundusd."""
    client_secret: SecretFile
    """A secret: the client secret."""
    scope: str = ""
    """The scopes to request, separated by spaces."""
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    """Whether the client secret is sent in the Authorization header or in the request body."""
    ca: SettingsPath | None = None
    """A file of CA certificates that verify the authorization server. If unset, the enclosing section's `ca`."""

    @model_validator(mode="after")
    def _validate_token_url(self) -> Self:
        url_parts = urlsplit(self.token_url)
        allowed_schemes = ("https", "http") if is_loopback(url_parts.hostname or "") else ("https",)
        if url_parts.scheme not in allowed_schemes or not url_parts.hostname or url_parts.username:
            raise ValueError("token_url must look like https://login.example.org/oauth2/token")
        return self
