"""The HTTP session of the DICOMweb client, and the translation of its exceptions into PACS errors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, override

import requests
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader, MaxRetryError

from daemon.errors import FundusdError, PacsRequestError, PacsTransientError, PacsUnavailableError, PacsUnreachableError
from daemon.network.http_session import configure_session
from daemon.network.oauth import OAuthTokenSource, TokenRequestError
from daemon.network.tls import create_client_context, describe_tls_error
from daemon.settings.pacs import PacsSettings

TRANSIENT_HTTP_STATUSES = (408, 424, 429, 502, 503, 504, 507)
"""Azure sends 424 while a service that it depends on is unavailable."""
RETRY_AFTER_HTTP_STATUSES = (429, 503)


class PacsSession(requests.Session):
    """Authenticates each request with current credentials, and delays it as the last Retry-After header asked."""

    def __init__(self, pacs_settings: PacsSettings) -> None:
        super().__init__()
        self._pacs_settings = pacs = pacs_settings
        self._token_source = pacs.oauth and OAuthTokenSource(pacs.oauth, pacs.ca, pacs.timeout_seconds)
        self._next_request_time = time.monotonic()
        configure_session(self, create_client_context(pacs.ca, pacs.certificate, pacs.key))
        if pacs.password:
            self.auth = (pacs.user, pacs.password.read_secret())

    @override
    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        # dicomweb-client sets a Host header without the port, which breaks name-based reverse proxies.
        request.headers.pop("Host", None)
        response = self._send_authenticated(request, options)
        if response.status_code == HTTPStatus.UNAUTHORIZED and self._token_source:
            response.close()
            self._token_source.invalidate_token()
            response = self._send_authenticated(request, options)
        if response.status_code in RETRY_AFTER_HTTP_STATUSES and (retry_after := response.headers.get("Retry-After")):
            with suppress(InvalidHeader):
                self._next_request_time = time.monotonic() + Retry().parse_retry_after(retry_after)
            self._get_delay_seconds()  # Raises at once if the delay is too long to wait for.
        return response

    def _send_authenticated(self, request: requests.PreparedRequest, options: dict[str, Any]) -> requests.Response:
        if delay_seconds := self._get_delay_seconds():
            time.sleep(delay_seconds)
        if self._token_source:
            request.headers["Authorization"] = f"Bearer {self._token_source.get_token()}"
        elif token_file := self._pacs_settings.token:
            # Another program may replace the file during a batch.
            request.headers["Authorization"] = f"Bearer {token_file.read_secret().strip()}"
        return super().send(request, **options)

    def _get_delay_seconds(self) -> float:
        """Return the time until the next request may be sent.

        Raises:
            PacsUnavailableError: That time exceeds the timeout.
        """
        pacs = self._pacs_settings
        delay_seconds = self._next_request_time - time.monotonic()
        if delay_seconds > pacs.timeout_seconds:
            raise PacsUnavailableError(
                f"{pacs} is overloaded, and its Retry-After exceeds timeout ({pacs.timeout_seconds:g} s). "
                "Raise timeout to wait for it."
            )
        return max(delay_seconds, 0)


def get_http_status(error: requests.HTTPError) -> int:
    return 0 if error.response is None else error.response.status_code


@contextmanager
def translate_http_errors(pacs: PacsSettings, failure_description: str) -> Iterator[None]:
    """Translate exceptions into PACS errors. Causes are suppressed: they quote the URL, which may hold a PatientID.

    Args:
        failure_description: Follows the name of the PACS in the message for an HTTP error status.
    """
    try:
        yield
    except TokenRequestError as error:
        raise (PacsUnreachableError if error.is_transient else PacsUnavailableError)(f"{pacs} {error}") from None
    except FundusdError:
        raise
    except requests.HTTPError as error:
        status = get_http_status(error)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            credentials = "oauth.scope, and the client's permissions" if pacs.oauth else "token, or user and password"
            raise PacsUnavailableError(f"{pacs} denied access (HTTP {status}). Check its {credentials}.") from None
        error_type = PacsTransientError if status in TRANSIENT_HTTP_STATUSES else PacsRequestError
        raise error_type(f"{pacs} {failure_description} (HTTP {status}).") from None
    except requests.exceptions.SSLError as error:
        raise PacsUnavailableError(f"{pacs} {describe_tls_error(error) or 'failed the TLS handshake.'}") from None
    except requests.TooManyRedirects:
        raise PacsUnavailableError(f"{pacs} redirects requests. Set url to the final address.") from None
    except requests.JSONDecodeError:
        raise PacsUnavailableError(f"{pacs} did not answer as a DICOMweb service. Check its url.") from None
    except requests.RequestException as error:
        if error.args and isinstance(error.args[0], MaxRetryError):
            raise PacsUnreachableError(f"{pacs} cannot be reached. Check that it is running, and its url.") from None
        raise PacsTransientError(f"{pacs} timed out or aborted the connection.") from None
    except Exception as error:  # dicomweb-client and pydicom raise many exception types for a malformed response.
        raise PacsRequestError(f"{pacs} sent a malformed response ({type(error).__name__}).") from None
