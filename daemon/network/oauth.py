"""Access tokens from the OAuth 2.0 client credentials grant (RFC 6749, section 4.4)."""

import math
import re
import time
from collections.abc import Callable
from pathlib import Path

import requests
from authlib.integrations.requests_client import OAuth2Session, OAuthError

from daemon.errors import FundusdError
from daemon.network.http_session import configure_session
from daemon.network.tls import create_client_context, describe_tls_error
from daemon.settings.oauth import OAuthSettings

RENEWAL_LIFETIME_FRACTION = 0.9
"""A token is renewed after this fraction of its lifetime, so that it does not expire during a request."""
TOKEN_PATTERN = re.compile(r"[!-~]+")


class TokenRequestError(FundusdError):
    """No access token was issued. The message follows the name of the server that needs the token."""

    def __init__(self, cause: str, *, is_transient: bool = False) -> None:
        super().__init__(f"needs an access token, but the server at oauth.token_url {cause}")
        self.is_transient = is_transient


class OAuthTokenSource:
    """Caches one access token. Not thread-safe."""

    def __init__(
        self,
        settings: OAuthSettings,
        default_ca_path: Path | None,
        timeout_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings = settings
        self._ca_path = settings.ca or default_ca_path
        self._timeout_seconds = timeout_seconds
        self._clock = clock
        self._token = ""
        self._renewal_time = -math.inf

    def get_token(self) -> str:
        """Return the cached token, or a new one if that is about to expire.

        Raises:
            TokenRequestError: The authorization server is unreachable, or refused the request.
        """
        request_time = self._clock()
        if request_time >= self._renewal_time:
            self._token, lifetime_seconds = self._request_token()
            self._renewal_time = request_time + RENEWAL_LIFETIME_FRACTION * lifetime_seconds
        return self._token

    def invalidate_token(self) -> None:
        """Discard a token that was rejected before its expiry time."""
        self._renewal_time = -math.inf

    def _request_token(self) -> tuple[str, float]:
        """Return the token and its lifetime in seconds. Causes are suppressed, since they may quote a secret."""
        settings = self._settings
        with OAuth2Session(
            settings.client_id,
            settings.client_secret.read_secret().strip(),
            token_endpoint_auth_method=settings.auth_method,
            scope=settings.scope or None,
        ) as session:
            configure_session(session, create_client_context(self._ca_path))
            try:
                response = session.fetch_token(
                    settings.token_url, grant_type="client_credentials", timeout=self._timeout_seconds
                )
                token = str(response["access_token"])
                lifetime_seconds = float(response.get("expires_in") or math.inf)
            except OAuthError as error:
                raise TokenRequestError(
                    f"refused the request ({str(error.error)[:40]!r}). "
                    "Check oauth.client_id, client_secret, scope and auth_method."
                ) from None
            except requests.HTTPError as error:
                status = error.response.status_code if error.response is not None else 0
                raise TokenRequestError(f"failed (HTTP {status}).", is_transient=True) from None
            except (requests.ConnectionError, requests.Timeout) as error:
                if tls_description := describe_tls_error(error, "oauth.ca"):
                    raise TokenRequestError(tls_description) from None
                raise TokenRequestError("cannot be reached. Check that URL.", is_transient=True) from None
            except requests.RequestException, KeyError, TypeError, ValueError:
                raise TokenRequestError("did not answer as a token endpoint. Check that URL.") from None
        if not TOKEN_PATTERN.fullmatch(token):
            raise TokenRequestError("sent a token that is not valid in an HTTP header.")
        return token, lifetime_seconds
