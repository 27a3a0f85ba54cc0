"""A requests session with the TLS policy, which sends nothing to a host that the settings do not name."""

import ssl
from typing import Any

import requests
from requests.adapters import HTTPAdapter


class _TlsAdapter(HTTPAdapter):
    """Uses a given TLS context, instead of the CA bundle of requests."""

    def __init__(self, tls_context: ssl.SSLContext) -> None:
        self._tls_context = tls_context
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, ssl_context=self._tls_context)

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """Leave verification to the TLS context. The base method would add the CA bundle of requests to it."""


def configure_session(session: requests.Session, tls_context: ssl.SSLContext) -> None:
    # A proxy from the environment, or a redirect, could send patient data or a secret to another host.
    session.trust_env = False
    session.max_redirects = 0
    session.mount("https://", _TlsAdapter(tls_context))
