"""Login sessions, and the rate limit on login attempts."""

import secrets
from datetime import timedelta

from sqlalchemy import delete, func, select, update

from storage.clock import MAX_CLOCK_ADJUSTMENT
from storage.models.auth import Account, LoginAttempt, LoginSession
from storage.repositories.auth.accounts import clear_login_attempts, compute_digest
from storage.repositories.unit_of_work import UnitOfWork

MAX_SESSION_AGE = timedelta(hours=12)
LOCKOUT_MINUTES = 15
MAX_ATTEMPTS_PER_NAME = 5
MAX_ATTEMPTS_PER_ADDRESS = 30


def try_record_login_attempt(unit: UnitOfWork, name: str, address: str) -> int | None:
    """Record an attempt and return its ID, or return None if `name` or `address` has reached its limit.

    Call this before verifying the password, so that concurrent attempts are limited too.
    """
    window_start = unit.now - timedelta(minutes=LOCKOUT_MINUTES)
    unit.session.execute(delete(LoginAttempt).where(LoginAttempt.timestamp <= window_start))
    name_digest = compute_digest(name)
    select_count = select(func.count(LoginAttempt.id))
    name_count = unit.session.scalars(select_count.filter_by(name_digest=name_digest)).one()
    address_count = unit.session.scalars(select_count.filter_by(address=address)).one()
    if name_count >= MAX_ATTEMPTS_PER_NAME or address_count >= MAX_ATTEMPTS_PER_ADDRESS:
        return None
    attempt = LoginAttempt(timestamp=unit.now, name_digest=name_digest, address=address)
    unit.session.add(attempt)
    unit.session.flush()
    return attempt.id


def delete_login_attempt(unit: UnitOfWork, attempt_id: int) -> None:
    unit.session.execute(delete(LoginAttempt).filter_by(id=attempt_id))


def create_session(unit: UnitOfWork, account: Account) -> str:
    """Create a login session, and return the secret for its cookie."""
    clear_login_attempts(unit, account)
    unit.session.execute(delete(LoginSession).where(LoginSession.created_at <= unit.now - MAX_SESSION_AGE))
    secret = secrets.token_urlsafe(32)
    unit.session.add(
        LoginSession(digest=compute_digest(secret), account=account, created_at=unit.now, last_seen_at=unit.now)
    )
    return secret


def find_active_session(unit: UnitOfWork, secret: str, idle_timeout: timedelta) -> LoginSession | None:
    """Return the unexpired session of a cookie, with its account loaded."""
    statement = select(LoginSession).where(
        LoginSession.digest == compute_digest(secret),
        LoginSession.last_seen_at > unit.now - idle_timeout,
        LoginSession.last_seen_at <= unit.now + MAX_CLOCK_ADJUSTMENT,
        LoginSession.created_at > unit.now - MAX_SESSION_AGE,
    )
    return unit.session.scalar(statement)


def record_session_activity(unit: UnitOfWork, session_id: int) -> None:
    unit.session.execute(update(LoginSession).filter_by(id=session_id).values(last_seen_at=unit.now))


def delete_session(unit: UnitOfWork, secret: str) -> None:
    unit.session.execute(delete(LoginSession).filter_by(digest=compute_digest(secret)))
