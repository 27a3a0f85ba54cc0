"""The session cookie, and the CSRF token that is derived from it."""

import hmac
import re
import secrets

from fastapi import HTTPException, Request, Response

from storage.repositories.auth.accounts import compute_digest

COOKIE_NAME = "fundusd"
SECRET_PATTERN = re.compile(r"[\w-]{43}", re.ASCII)


def get_or_create_cookie_secret(request: Request) -> str:
    """Return the cookie's secret, or a new one that is constant for this request.

    Before login, the secret only binds the login form to the browser.
    """
    if not hasattr(request.state, "cookie_secret"):
        secret = request.cookies.get(COOKIE_NAME, "")
        request.state.cookie_secret = secret if SECRET_PATTERN.fullmatch(secret) else secrets.token_urlsafe(32)
    return str(request.state.cookie_secret)


def set_session_cookie(request: Request, response: Response, secret: str) -> Response:
    if secret != request.cookies.get(COOKIE_NAME):
        response.set_cookie(COOKIE_NAME, secret, httponly=True, samesite="strict", secure=request.url.scheme == "https")
    return response


def compute_csrf_token(cookie_secret: str) -> str:
    """Derive the token from the HttpOnly cookie, so that only pages served to this browser contain it."""
    return compute_digest(f"csrf {cookie_secret}")


async def verify_csrf_token(request: Request) -> None:
    if request.method == "GET":
        return
    submitted_token = str((await request.form()).get("csrf", ""))
    secret = request.cookies.get(COOKIE_NAME)
    if not (secret and hmac.compare_digest(submitted_token.encode(), compute_csrf_token(secret).encode())):
        raise HTTPException(403, "The form is out of date, or came from another site. Reload the page.")
