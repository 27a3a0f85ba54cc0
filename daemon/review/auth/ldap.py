"""Authenticates a user against an LDAP directory, and maps their groups to roles."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import ldap3
from ldap3.core.exceptions import LDAPException, LDAPInvalidCredentialsResult, LDAPNoSuchObjectResult
from ldap3.utils.conv import escape_filter_chars

from daemon.errors import FundusdError
from daemon.network.tls import create_client_context, describe_tls_error
from daemon.settings.base import is_loopback
from daemon.settings.review import LdapSettings
from storage.domain.review import Role, User

TIMEOUT_SECONDS = 10


class _SharedTlsPolicy(ldap3.Tls):  # type: ignore[misc]  # ldap3 is untyped.
    """Replaces the TLS context that ldap3 creates, and keeps the handshake error, which ldap3 reduces to a string."""

    def __init__(self, settings: LdapSettings) -> None:
        super().__init__(validate=ssl.CERT_REQUIRED)
        self._context = create_client_context(settings.ca_certificate)
        self.handshake_error: ssl.SSLError | None = None

    def wrap_socket(self, connection: ldap3.Connection, do_handshake: bool = True) -> None:
        try:
            connection.socket = self._context.wrap_socket(connection.socket, server_hostname=connection.server.host)
        except ssl.SSLError as error:
            self.handshake_error = error
            raise


def authenticate_ldap_user(settings: LdapSettings, name: str, password: str) -> User | None:
    """Return None unless `name` matches exactly one entry and `password` binds as that entry."""
    # An empty password requests an anonymous bind, which succeeds.
    if not password:
        return None
    bind_password = settings.bind_password.read_secret() if settings.bind_password else None
    try:
        with _open_connection(settings, settings.bind_dn, bind_password) as connection:
            search_filter = f"({settings.name_attribute}={escape_filter_chars(name)})"
            connection.search(settings.base, search_filter, attributes=["displayName", "cn"])
            entries = connection.entries
            if len(entries) != 1 or not _can_bind(settings, entries[0].entry_dn, password):
                return None
            attributes = entries[0].entry_attributes_as_dict
            full_name = [*attributes.get("displayName", ()), *attributes.get("cn", ()), name][0]
            return User(name, str(full_name), _find_roles(settings, connection, entries[0].entry_dn))
    except LDAPException as error:
        raise _create_directory_error(settings, error) from error


def check_ldap_directory(settings: LdapSettings) -> None:
    """Bind as `bind_dn`, and read `base` and each group."""
    bind_password = settings.bind_password.read_secret() if settings.bind_password else None
    dn_by_key = {f"{role.name.lower()}_group": dn for role, dn in _get_group_dn_by_role(settings).items() if dn}
    try:
        with _open_connection(settings, settings.bind_dn, bind_password) as connection:
            for key, dn in {"base": settings.base, **dn_by_key}.items():
                with suppress(LDAPNoSuchObjectResult):
                    if connection.search(dn, "(objectClass=*)", ldap3.BASE):
                        continue
                raise FundusdError(f"{dn} does not exist, or bind_dn may not read it. Check review.ldap.{key}.")
    except LDAPException as error:
        raise _create_directory_error(settings, error) from error


def _create_directory_error(settings: LdapSettings, error: Exception) -> FundusdError:
    if isinstance(error, LDAPInvalidCredentialsResult):
        return FundusdError(f"The LDAP directory at {settings.url} refused bind_dn and bind_password.")
    return FundusdError(
        f"The LDAP directory at {settings.url} cannot be used ({type(error).__name__}). "
        "Check that it is running, and the settings in [review.ldap]."
    )


def _get_group_dn_by_role(settings: LdapSettings) -> dict[Role, str | None]:
    return {
        Role.REVIEWER: settings.reviewer_group,
        Role.LEAD: settings.lead_group,
        Role.ADMINISTRATOR: settings.administrator_group,
        Role.AUDITOR: settings.auditor_group,
        Role.PHOTOGRAPHER: settings.photographer_group,
    }


def _can_bind(settings: LdapSettings, user_dn: str, password: str) -> bool:
    try:
        with _open_connection(settings, user_dn, password):
            return True
    except LDAPInvalidCredentialsResult:
        return False


def _find_roles(settings: LdapSettings, connection: ldap3.Connection, user_dn: str) -> frozenset[Role]:
    member_filter = "(|(member={0})(uniqueMember={0}))".format(escape_filter_chars(user_dn))
    return frozenset(
        role
        for role, group_dn in _get_group_dn_by_role(settings).items()
        if group_dn and connection.search(group_dn, member_filter, ldap3.BASE)
    )


@contextmanager
def _open_connection(settings: LdapSettings, bind_dn: str | None, password: str | None) -> Iterator[ldap3.Connection]:
    """Connect and bind. An ldap:// URL uses StartTLS, unless it is a loopback address with no `ca_certificate`."""
    tls = _SharedTlsPolicy(settings)
    server = ldap3.Server(settings.url, tls=tls, get_info=ldap3.NONE, connect_timeout=TIMEOUT_SECONDS)
    connection = ldap3.Connection(
        server,
        bind_dn,
        password and password.encode(),
        auto_referrals=False,
        raise_exceptions=True,
        read_only=True,
        receive_timeout=TIMEOUT_SECONDS,
    )
    try:
        connection.open()
        if not server.ssl and (settings.ca_certificate or not is_loopback(urlsplit(settings.url).hostname or "")):
            connection.start_tls(read_server_info=False)
        connection.bind(read_server_info=False)
        yield connection
    except LDAPException as error:
        if tls_description := describe_tls_error(tls.handshake_error, "ca_certificate"):
            raise FundusdError(f"The LDAP directory at {settings.url} {tls_description}") from error
        raise
    finally:
        if connection.socket:
            connection.socket.close()
