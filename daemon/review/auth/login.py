"""Verifies a name and password, and creates a login session."""

import logging

from daemon.errors import FundusdError
from daemon.review.context import ReviewContext
from daemon.settings.review import LdapSettings
from storage.domain.review import Actor, AuditAction, InvalidRequestError, User
from storage.repositories.auth import accounts, login_sessions
from storage.repositories.auth.audit_log import write_audit_entry, write_refusal_entry

logger = logging.getLogger(__name__)


class LoginRateLimitError(InvalidRequestError):
    """The name or the client address has reached its limit of login attempts."""


def log_in(context: ReviewContext, name: str, password: str, address: str) -> str:
    """Return the secret for the cookie of a new login session. Raises as `verify_credentials` does."""
    name = verify_credentials(context, name, password, address)
    with context.store.begin_write() as unit:
        account = accounts.get_account(unit, name)
        if account.roles and not account.disabled:
            write_audit_entry(unit, Actor(name, address), AuditAction.LOGGED_IN)
            return login_sessions.create_session(unit, account)
        write_audit_entry(unit, Actor(name, address), AuditAction.LOGIN_FAILED)
    raise InvalidRequestError("This account has no access. Ask the administrator.")


def verify_credentials(context: ReviewContext, name: str, password: str, address: str) -> str:
    """Authenticate a local or LDAP account, and return its normalised name. A failure is audited.

    Raises:
        InvalidRequestError: The credentials are wrong, or the rate limit is reached.
        FundusdError: The LDAP server is unavailable. The attempt does not count towards the rate limit.
    """
    name = name.strip().lower()
    is_valid_name = bool(accounts.NAME_PATTERN.fullmatch(name))
    with context.store.begin_write() as unit:
        account = accounts.find_account(unit, name) if is_valid_name else None
        password_hash = account.password_hash if account else None
        # An unknown name may be a password typed into the wrong field, so it is not logged.
        actor = Actor(name if account else "(unknown)", address)
        attempt_id = login_sessions.try_record_login_attempt(unit, name, address)
        if attempt_id is None:
            write_refusal_entry(unit, actor, AuditAction.LOGIN_LOCKED_OUT)
    if attempt_id is None:
        raise LoginRateLimitError(f"There have been too many tries. Wait {login_sessions.LOCKOUT_MINUTES} minutes.")
    if accounts.verify_password(password_hash, password):
        return name
    ldap_settings = context.settings.review.ldap
    # A local account's name is never tried against LDAP, where it may belong to someone else.
    if ldap_settings and is_valid_name and not password_hash:
        try:
            ldap_user = _authenticate_with_ldap(ldap_settings, name, password)
        except FundusdError:
            with context.store.begin_write() as unit:
                login_sessions.delete_login_attempt(unit, attempt_id)
                write_refusal_entry(unit, actor, AuditAction.LOGIN_UNAVAILABLE)
            raise
        if ldap_user:
            with context.store.begin_write() as unit:
                accounts.upsert_ldap_account(unit, ldap_user)
            return name
    with context.store.begin_write() as unit:
        write_audit_entry(unit, actor, AuditAction.LOGIN_FAILED)
    raise InvalidRequestError("The name or password is wrong.")


def _authenticate_with_ldap(settings: LdapSettings, name: str, password: str) -> User | None:
    from daemon.review.auth.ldap import authenticate_ldap_user  # Sites without LDAP never import ldap3.

    try:
        return authenticate_ldap_user(settings, name, password)
    except FundusdError as error:
        logger.error("%s", error)
        raise FundusdError(
            "The hospital's directory cannot be reached. Try again, or tell the administrator."
        ) from error
