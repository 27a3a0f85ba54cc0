"""The TLS policy of every connection: version 1.2 or later, with the server's certificate and host name verified.

`ssl.create_default_context` is not used. It sets VERIFY_X509_STRICT, which rejects a CA certificate without a keyUsage
extension, and hospitals' internal CAs often have none.
"""

import socket
import ssl
from pathlib import Path
from typing import Any

from daemon.errors import SettingsError

HANDSHAKE_TIMEOUT_SECONDS = 10
DER_SEQUENCE_PREFIX = b"\x30\x82"
"""The first bytes of a DER certificate, which is the format that Windows exports by default."""

# Verification error codes of OpenSSL's x509_vfy.h.
VALIDITY_PERIOD_ERROR_CODES = (9, 10)
HOST_MISMATCH_ERROR_CODES = (62, 64)


class _ServerContext(ssl.SSLContext):
    """Limits the handshake, which pynetdicom runs on its accept thread, where a silent client blocks all others."""

    def wrap_socket(self, sock: socket.socket, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        sock.settimeout(HANDSHAKE_TIMEOUT_SECONDS)
        return super().wrap_socket(sock, *args, **kwargs)


def create_client_context(
    ca_path: Path | None, certificate_path: Path | None = None, key_path: Path | None = None
) -> ssl.SSLContext:
    """Create a context that verifies the host name, and trusts only `ca_path`, or else the system's CAs.

    Raises:
        SettingsError: A file is missing or malformed.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not ca_path:
        context.load_default_certs()
    _configure_context(context, ca_path, certificate_path, key_path)
    return context


def create_server_context(ca_path: Path | None, certificate_path: Path | None, key_path: Path | None) -> ssl.SSLContext:
    """Create a context that requires a client certificate if `ca_path` is set."""
    context = _ServerContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED if ca_path else ssl.CERT_NONE
    _configure_context(context, ca_path, certificate_path, key_path)
    return context


def describe_tls_error(error: BaseException | None, ca_key: str = "ca") -> str | None:
    """Return the cause and the remedy of a TLS failure, as a sentence to follow the peer's name.

    Args:
        error: An exception of any library. The `ssl.SSLError` is searched for among its causes.
        ca_key: The settings key of the connection's CA file.

    Returns:
        None if `error` is not a TLS failure.
    """
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in VALIDITY_PERIOD_ERROR_CODES:
            remedy = "Check this machine's clock, or have the certificate renewed."
        elif error.verify_code in HOST_MISMATCH_ERROR_CODES:
            remedy = "Use a host name that the certificate lists."
        else:
            remedy = f"Set {ca_key} to the certificate of the authority that issued it."
        return f"has a certificate that cannot be trusted: {error.verify_message.rstrip('.')}. {remedy}"
    reason = getattr(error, "reason", None) or type(error).__name__
    if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
        return f"requires a client certificate that it trusts ({reason}). Check certificate and key."
    return (
        f"failed the TLS handshake ({reason}). "
        "Check that its port uses TLS 1.2 or later, and whether it requires a client certificate."
    )


def diagnose_handshake_failure(context: ssl.SSLContext, host: str, port: int) -> str | None:
    """Repeat a TLS handshake to obtain the error that pynetdicom does not expose.

    Returns:
        A sentence to follow the peer's name, or None if the peer is unreachable or the handshake succeeds.
    """
    try:
        connection = socket.create_connection((host, port), HANDSHAKE_TIMEOUT_SECONDS)
    except OSError:
        return None
    with connection:
        try:
            context.wrap_socket(connection, server_hostname=host).close()
        except OSError as error:
            return describe_tls_error(error) or "failed the TLS handshake. Check that its port uses TLS."
    return None


def _configure_context(
    context: ssl.SSLContext, ca_path: Path | None, certificate_path: Path | None, key_path: Path | None
) -> None:
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # An intermediate CA is a sufficient trust anchor.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if ca_path:
        _load_ca_file(context, ca_path)
    if certificate_path:
        try:
            context.load_cert_chain(certificate_path, key_path, password="")
        except OSError as error:
            file_names = f"{certificate_path} with the key {key_path}" if key_path else certificate_path
            raise SettingsError(
                f"{file_names} cannot be used for TLS: {error.strerror}. "
                "The certificate and its key must be PEM, and the key must have no password."
            ) from error


def _load_ca_file(context: ssl.SSLContext, ca_path: Path) -> None:
    try:
        content = ca_path.read_bytes()
        if content.startswith(DER_SEQUENCE_PREFIX):
            context.load_verify_locations(cadata=content)
        else:
            context.load_verify_locations(ca_path)
    except OSError as error:
        raise SettingsError(
            f"{ca_path} cannot be used for TLS: {error.strerror or error}. It must hold CA certificates, as PEM or DER."
        ) from error
