"""FastAPI dependencies that require TLS, a login session or API token, a role and a CSRF token."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from daemon.review.auth.cookies import COOKIE_NAME, verify_csrf_token
from daemon.review.context import ReviewContext
from daemon.settings.base import is_loopback
from storage.domain.review import Actor, AuditAction, Role, User
from storage.models.auth import LoginSession
from storage.repositories.auth.api_tokens import find_revoked_token_name, find_token_name
from storage.repositories.auth.audit_log import write_audit_entry, write_refusal_entry
from storage.repositories.auth.login_sessions import find_active_session, record_session_activity

BACKGROUND_REQUEST_HEADER = "X-Background-Request"
ACTIVITY_UPDATE_INTERVAL = timedelta(seconds=20)
"""A session's `last_seen_at` is written at most this often."""


@dataclass(frozen=True)
class AuthenticatedUser(User):
    address: str

    @property
    def actor(self) -> Actor:
        return Actor(self.name, self.address)


async def _get_context(request: Request) -> ReviewContext:
    context: ReviewContext = request.app.state.context
    if request.url.scheme != "https" and not is_loopback(context.settings.review.host):
        raise HTTPException(403, "This site is served only over HTTPS, through a proxy listed in review.proxies.")
    return context


Context = Annotated[ReviewContext, Depends(_get_context)]


def audit_access(
    context: ReviewContext,
    user: AuthenticatedUser,
    action: AuditAction,
    case_ids: Iterable[int] = (),
    **parameters: str,
) -> None:
    """Commit an audit entry. Call this before responding, so that no data is disclosed if the write fails."""
    with context.store.begin_write() as unit:
        write_audit_entry(unit, user.actor, action, case_ids, **parameters)


def get_client_address(request: Request) -> str:
    return request.client.host if request.client else ""


def find_login_session(request: Request, context: ReviewContext) -> LoginSession | None:
    idle_timeout = timedelta(minutes=context.settings.review.idle_minutes)
    with context.store.begin_read() as unit:
        return find_active_session(unit, request.cookies.get(COOKIE_NAME, ""), idle_timeout)


def _authenticate_session(request: Request, context: Context) -> AuthenticatedUser:
    login_session = find_login_session(request, context)
    if login_session is None:
        raise HTTPException(401, "Log in first.")
    # A page that refreshes itself must not prevent the idle timeout.
    is_user_activity = BACKGROUND_REQUEST_HEADER not in request.headers
    if is_user_activity and context.store.clock() - login_session.last_seen_at > ACTIVITY_UPDATE_INTERVAL:
        with context.store.begin_write() as unit:
            record_session_activity(unit, login_session.id)
    user = request.state.user = login_session.account.user
    return AuthenticatedUser(user.name, user.full_name, user.roles, get_client_address(request))


async def _get_logged_in_user(
    user: Annotated[AuthenticatedUser, Depends(_authenticate_session)], _: Annotated[None, Depends(verify_csrf_token)]
) -> AuthenticatedUser:
    return user


LoggedInUser = Annotated[AuthenticatedUser, Depends(_get_logged_in_user)]


def _require_role(context: ReviewContext, user: AuthenticatedUser, role: Role) -> AuthenticatedUser:
    if role not in user.roles:
        audit_access(context, user, AuditAction.ACCESS_DENIED, role=role)
        raise HTTPException(403, f"This needs the {role} role, which your account does not have.")
    return user


def _create_role_dependency(role: Role) -> Callable[[ReviewContext, AuthenticatedUser], AuthenticatedUser]:
    def check_role(context: Context, user: LoggedInUser) -> AuthenticatedUser:
        return _require_role(context, user, role)

    return check_role


BearerCredentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _authenticate_api_client(request: Request, context: Context, bearer: BearerCredentials) -> AuthenticatedUser:
    """Accept an API token, or else a reviewer's login session."""
    if bearer is None and find_login_session(request, context):
        return _require_role(context, _authenticate_session(request, context), Role.REVIEWER)
    with context.store.begin_read() as unit:
        token_name = find_token_name(unit, bearer.credentials) if bearer else None
    if not token_name:
        if bearer:
            with context.store.begin_write() as unit:
                name = f"token:{find_revoked_token_name(unit, bearer.credentials) or '(unknown)'}"
                write_refusal_entry(unit, Actor(name, get_client_address(request)), AuditAction.TOKEN_REFUSED)
        message = "Send a token from `fundusd tokens add` as `Authorization: Bearer TOKEN`."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    name = f"token:{token_name}"
    return AuthenticatedUser(name, name, frozenset(), get_client_address(request))


Reviewer = Annotated[AuthenticatedUser, Depends(_create_role_dependency(Role.REVIEWER))]
Administrator = Annotated[AuthenticatedUser, Depends(_create_role_dependency(Role.ADMINISTRATOR))]
Auditor = Annotated[AuthenticatedUser, Depends(_create_role_dependency(Role.AUDITOR))]
Photographer = Annotated[AuthenticatedUser, Depends(_create_role_dependency(Role.PHOTOGRAPHER))]
ApiClient = Annotated[AuthenticatedUser, Depends(_authenticate_api_client)]
