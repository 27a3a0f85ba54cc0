"""Local and LDAP accounts, and password hashing."""

import hashlib
import re
from collections.abc import Iterable

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError
from argon2.profiles import RFC_9106_LOW_MEMORY
from sqlalchemy import delete, select

from storage.domain.review import InvalidRequestError, Role, User
from storage.models.auth import Account, LoginAttempt, LoginSession
from storage.repositories.review.claims import release_claim
from storage.repositories.unit_of_work import UnitOfWork

NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")
MIN_PASSWORD_LENGTH = 12
PASSWORD_HASHER = PasswordHasher.from_parameters(RFC_9106_LOW_MEMORY)


def compute_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def hash_password(password: str) -> str:
    """Return the Argon2 hash of `password`. This is deliberately slow: call it outside a write transaction."""
    if len(password) < MIN_PASSWORD_LENGTH:
        raise InvalidRequestError(f"A password needs at least {MIN_PASSWORD_LENGTH} characters.")
    return PASSWORD_HASHER.hash(password)


def verify_password(password_hash: str | None, password: str) -> bool:
    """Check `password`. It takes equally long if `password_hash` is None, so timing does not reveal account names."""
    if password_hash is None:
        PASSWORD_HASHER.hash(password)
        return False
    try:
        return PASSWORD_HASHER.verify(password_hash, password)
    except VerifyMismatchError:
        return False


def normalize_name(name: str) -> str:
    """Validate an account or token name, and return it in lower case."""
    if not NAME_PATTERN.fullmatch(name.lower()):
        raise InvalidRequestError(
            "A name is up to 64 ASCII letters, digits and . _ @ -, and starts with a letter or digit."
        )
    return name.lower()


def find_account(unit: UnitOfWork, name: str) -> Account | None:
    return unit.session.scalar(select(Account).filter_by(name=name.lower()))


def get_account(unit: UnitOfWork, name: str) -> Account:
    if account := find_account(unit, name):
        return account
    raise InvalidRequestError(f'There is no account "{name}".')


def list_accounts(unit: UnitOfWork) -> list[Account]:
    return list(unit.session.scalars(select(Account).order_by(Account.disabled, Account.name)))


def create_account(
    unit: UnitOfWork, name: str, full_name: str, roles: Iterable[str], password_hash: str | None
) -> Account:
    name = normalize_name(name)
    if find_account(unit, name):
        raise InvalidRequestError(f'There is already an account "{name}".')
    account = Account(name=name, full_name=full_name or name, roles=_parse_roles(roles), password_hash=password_hash)
    unit.session.add(account)
    unit.session.flush()
    return account


def upsert_ldap_account(unit: UnitOfWork, user: User) -> None:
    """Copy the full name and roles from the directory, creating the account at its first login."""
    account = find_account(unit, user.name) or create_account(unit, user.name, "", (), None)
    account.full_name = user.full_name
    account.roles = _parse_roles(user.roles)


def set_password_hash(unit: UnitOfWork, name: str, password_hash: str) -> None:
    """Replace a local account's password, clear its lockout and end its login sessions."""
    account = _get_local_account(unit, name)
    account.password_hash = password_hash
    clear_login_attempts(unit, account)
    _delete_login_sessions(unit, account)


def set_roles(unit: UnitOfWork, name: str, roles: Iterable[str]) -> None:
    account = _get_local_account(unit, name)
    account.roles = _parse_roles(roles)
    if Role.REVIEWER not in account.roles:
        release_claim(unit, account.name)


def set_full_name(unit: UnitOfWork, name: str, full_name: str) -> str:
    """Replace a local account's full name, and return the previous one. Recorded verdicts keep theirs."""
    if not full_name:
        raise InvalidRequestError("The full name is empty.")
    account = _get_local_account(unit, name)
    previous_name = account.full_name
    account.full_name = full_name
    return previous_name


def set_disabled(unit: UnitOfWork, name: str, *, disabled: bool) -> None:
    account = get_account(unit, name)
    account.disabled = disabled
    release_claim(unit, account.name)
    _delete_login_sessions(unit, account)


def clear_login_attempts(unit: UnitOfWork, account: Account) -> None:
    unit.session.execute(delete(LoginAttempt).filter_by(name_digest=compute_digest(account.name)))


def _parse_roles(roles: Iterable[str]) -> list[str]:
    try:
        return sorted({Role(role) for role in roles})
    except ValueError as error:
        raise InvalidRequestError(f"The roles are: {', '.join(Role)}.") from error


def _get_local_account(unit: UnitOfWork, name: str) -> Account:
    account = get_account(unit, name)
    if account.password_hash is None:
        raise InvalidRequestError(
            f'The full name, password and roles of "{name}" come from the directory. Change them there.'
        )
    return account


def _delete_login_sessions(unit: UnitOfWork, account: Account) -> None:
    unit.session.execute(delete(LoginSession).filter_by(account_id=account.id))
