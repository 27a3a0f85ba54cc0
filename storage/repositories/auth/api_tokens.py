"""Bearer tokens for the JSON API. Only the digest of a secret is stored."""

import secrets

from sqlalchemy import select

from storage.domain.review import InvalidRequestError
from storage.models.auth import ApiToken, RevokedToken
from storage.repositories.auth.accounts import compute_digest, normalize_name
from storage.repositories.unit_of_work import UnitOfWork


def create_token(unit: UnitOfWork, name: str) -> str:
    """Create a token and return its secret."""
    name = normalize_name(name)
    if unit.session.scalar(select(ApiToken).filter_by(name=name)):
        raise InvalidRequestError(f'There is already a token "{name}". Revoke it first.')
    secret = secrets.token_urlsafe(32)
    unit.session.add(ApiToken(name=name, digest=compute_digest(secret), created_at=unit.now))
    return secret


def revoke_token(unit: UnitOfWork, name: str) -> None:
    token = unit.session.scalar(select(ApiToken).filter_by(name=name.lower()))
    if token is None:
        raise InvalidRequestError(f'There is no token "{name}".')
    unit.session.add(RevokedToken(name=token.name, digest=token.digest))
    unit.session.delete(token)


def list_tokens(unit: UnitOfWork) -> list[ApiToken]:
    return list(unit.session.scalars(select(ApiToken).order_by(ApiToken.name)))


def find_token_name(unit: UnitOfWork, secret: str) -> str | None:
    return unit.session.scalar(select(ApiToken.name).filter_by(digest=compute_digest(secret)))


def find_revoked_token_name(unit: UnitOfWork, secret: str) -> str | None:
    return unit.session.scalar(select(RevokedToken.name).filter_by(digest=compute_digest(secret)))
