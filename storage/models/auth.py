"""Accounts, login sessions, API tokens and the audit log."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from storage.domain.review import Role, User
from storage.models.base import Base
from storage.models.screening import Case


class Account(Base):
    """Accounts are never deleted, so that a name in the audit log always identifies the same person."""

    __tablename__ = "accounts"

    name: Mapped[str] = mapped_column(unique=True)
    full_name: Mapped[str]
    password_hash: Mapped[str | None]
    """None for an account that LDAP authenticates."""
    roles: Mapped[list[str]]
    disabled: Mapped[bool] = mapped_column(default=False)

    @property
    def user(self) -> User:
        return User(self.name, self.full_name, frozenset(map(Role, self.roles)))


class LoginSession(Base):
    __tablename__ = "logins"

    digest: Mapped[str] = mapped_column(unique=True)
    """Digest of the secret in the session cookie."""
    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    created_at: Mapped[datetime] = mapped_column("began_at")
    last_seen_at: Mapped[datetime] = mapped_column("seen_at")

    account: Mapped[Account] = relationship(lazy="joined")


class LoginAttempt(Base):
    """A login attempt that has not succeeded, recorded for rate limiting."""

    __tablename__ = "attempts"

    timestamp: Mapped[datetime] = mapped_column("at")
    name_digest: Mapped[str]
    """Only a digest is stored, because users sometimes type their password into the name field."""
    address: Mapped[str]


class ApiToken(Base):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(unique=True)
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column("made_at")


class RevokedToken(Base):
    """Retained so that the audit log can name a client that still uses the token."""

    __tablename__ = "revoked_tokens"

    name: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)


class AuditLogEntry(Base):
    __tablename__ = "accesses"

    timestamp: Mapped[datetime] = mapped_column("at")
    actor: Mapped[str] = mapped_column("who", index=True)
    address: Mapped[str]
    action: Mapped[str] = mapped_column("what")
    case_id: Mapped[int | None] = mapped_column(ForeignKey("cases.id"), index=True)

    case: Mapped[Case | None] = relationship()
