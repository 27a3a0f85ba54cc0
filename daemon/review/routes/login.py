"""Login, logout and password changes."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from daemon.errors import FundusdError
from daemon.review.auth.cookies import (
    COOKIE_NAME,
    compute_csrf_token,
    get_or_create_cookie_secret,
    set_session_cookie,
    verify_csrf_token,
)
from daemon.review.auth.dependencies import Context, LoggedInUser, find_login_session, get_client_address
from daemon.review.auth.login import LoginRateLimitError, log_in, verify_credentials
from daemon.review.context import ReviewContext
from daemon.review.templating import render_page
from storage.domain.review import AuditAction, InvalidRequestError, Role
from storage.repositories.auth.accounts import get_account, hash_password, set_password_hash
from storage.repositories.auth.audit_log import write_audit_entry
from storage.repositories.auth.login_sessions import delete_session
from storage.repositories.review.claims import release_claim

router = APIRouter()

HOME_PATH_BY_ROLE = {
    Role.REVIEWER: "/queue",
    Role.PHOTOGRAPHER: "/arrivals",
    Role.AUDITOR: "/audit",
    Role.ADMINISTRATOR: "/accounts",
}
LOCAL_PATH_PATTERN = re.compile(r"(/[a-z0-9]+)+")
"""Restricts the redirect after login to this site."""
TextField = Annotated[str, Form()]


@router.get("/")
def redirect_to_home(user: LoggedInUser) -> Response:
    home_path = next((path for role, path in HOME_PATH_BY_ROLE.items() if role in user.roles), "/password")
    return RedirectResponse(home_path, 303)


@router.get("/login")
def show_login_form(_: Context, request: Request, next_path: Annotated[str, Query(alias="next")] = "/") -> Response:
    response = render_page(request, "login.html", next_path=next_path, name="", error_message="")
    return set_session_cookie(request, response, get_or_create_cookie_secret(request))


@router.get("/login/state")
def get_login_state(context: Context, request: Request) -> Response:
    """Let a page with an expired session log in without navigating. This does not reset the idle timeout."""
    secret = get_or_create_cookie_secret(request)
    login_session = find_login_session(request, context)
    name = login_session.account.name if login_session else None
    return set_session_cookie(request, JSONResponse({"name": name, "csrf": compute_csrf_token(secret)}), secret)


@router.post("/login", dependencies=[Depends(verify_csrf_token)])
def submit_login_form(
    context: Context,
    request: Request,
    name: TextField = "",
    password: TextField = "",
    next_path: Annotated[str, Form(alias="next")] = "/",
) -> Response:
    try:
        secret = log_in(context, name, password, get_client_address(request))
    except (InvalidRequestError, FundusdError) as error:
        status_code = 503 if isinstance(error, FundusdError) else 429 if isinstance(error, LoginRateLimitError) else 401
        return render_page(request, "login.html", status_code, next_path=next_path, name=name, error_message=str(error))
    with context.store.begin_write() as unit:
        delete_session(unit, request.cookies[COOKIE_NAME])
    response = RedirectResponse(next_path if LOCAL_PATH_PATTERN.fullmatch(next_path) else "/", 303)
    return set_session_cookie(request, response, secret)


@router.post("/alive", status_code=204)
def keep_session_alive(_: LoggedInUser) -> None:
    """Reset the idle timeout. The page calls this because reading and typing send no other requests."""


@router.post("/logout")
def log_out(user: LoggedInUser, context: Context, request: Request) -> Response:
    with context.store.begin_write() as unit:
        delete_session(unit, request.cookies[COOKIE_NAME])
        release_claim(unit, user.name)
        write_audit_entry(unit, user.actor, AuditAction.LOGGED_OUT)
    return RedirectResponse("/login", 303)


@router.get("/password")
def show_password_form(user: LoggedInUser, context: Context, request: Request) -> Response:
    return _render_password_form(context, request, user.name)


@router.post("/password")
def change_password(
    user: LoggedInUser,
    context: Context,
    request: Request,
    old_password: Annotated[str, Form(alias="old")],
    new_password: Annotated[str, Form(alias="new")],
    confirmation: Annotated[str, Form(alias="again")],
) -> Response:
    try:
        if new_password != confirmation:
            raise InvalidRequestError("The two new passwords differ.")
        password_hash = hash_password(new_password)
        verify_credentials(context, user.name, old_password, user.address)
        with context.store.begin_write() as unit:
            set_password_hash(unit, user.name, password_hash)
            write_audit_entry(unit, user.actor, AuditAction.PASSWORD_CHANGED)
    except InvalidRequestError as error:
        return _render_password_form(context, request, user.name, str(error))
    return RedirectResponse("/login", 303)


def _render_password_form(context: ReviewContext, request: Request, name: str, error_message: str = "") -> Response:
    with context.store.begin_read() as unit:
        is_local_account = get_account(unit, name).password_hash is not None
    status_code = 422 if error_message else 200
    return render_page(
        request, "password.html", status_code, is_local_account=is_local_account, error_message=error_message
    )
