"""The FastAPI application: routers, security headers and error responses."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import urlencode

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from daemon.errors import FundusdError, UnreadableError
from daemon.review.context import ReviewContext
from daemon.review.routes import ROUTERS
from daemon.review.templating import STATIC_DIRECTORY, STATIC_URL, render_page
from storage.domain.review import ConflictError, InvalidRequestError
from storage.errors import StorageError

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 100_000
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
STATUS_BY_ERROR_TYPE = {ConflictError: 409, InvalidRequestError: 422, UnreadableError: 422, FundusdError: 503}
"""The first match applies, so subclasses precede their bases."""


def create_app(context: ReviewContext, routers: Iterable[APIRouter] = ()) -> FastAPI:
    """Create the application. The additional `routers` are served without authentication."""
    app = FastAPI(openapi_url=None)
    app.state.context = context
    for router in (*ROUTERS, *routers):
        app.include_router(router)
    app.mount(STATIC_URL, StaticFiles(directory=STATIC_DIRECTORY))
    for error_type in (HTTPException, RequestValidationError, StorageError, *STATUS_BY_ERROR_TYPE):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.middleware("http")(_add_security_headers)
    return app


async def _add_security_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(SECURITY_HEADERS)
    is_static_file = request.url.path.startswith(f"{STATIC_URL}/") and response.status_code in (200, 304)
    response.headers["Cache-Control"] = "max-age=31536000, immutable" if is_static_file else "no-store"
    if request.url.scheme == "https":
        response.headers["Strict-Transport-Security"] = "max-age=31536000"
    return response


def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        if error.status_code == 401 and _accepts_html(request):
            query = urlencode({"next": request.url.path if request.method == "GET" else "/"})
            return RedirectResponse(f"/login?{query}", 303)
        response = _create_error_response(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        locations = {detail["loc"][0] for detail in error.errors()}
        if _accepts_html(request) and "path" in locations:
            return _create_error_response(request, 404, "There is no such page.")
        if _accepts_html(request) and "query" in locations:
            return _create_error_response(request, 422, "This page's address is incomplete or mistyped.")
        # A location is the part of the request and the field, and then any list index or union member.
        message = " ".join(f"{detail['loc'][:2][-1]}: {detail['msg']}." for detail in error.errors())
        return _create_error_response(request, 422, message)
    if isinstance(error, StorageError):
        logger.error("%s", error)
        message = "The database or the archive cannot be used. The service's log gives the cause."
        return _create_error_response(request, 503, message)
    status_code = next(status for error_type, status in STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type))
    return _create_error_response(request, status_code, str(error))


def _create_error_response(request: Request, status_code: int, message: str) -> Response:
    if _accepts_html(request):
        return render_page(request, "error.html", status_code, message=message)
    return JSONResponse({"detail": message}, status_code)


def _accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/api/")
