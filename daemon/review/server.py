"""Runs the review site's HTTP server on a thread."""

import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import APIRouter, FastAPI

from daemon.context import SiteContext
from daemon.errors import FundusdError
from daemon.review.app import create_app
from daemon.review.context import ReviewContext
from daemon.settings.review import ReviewSettings

SHUTDOWN_TIMEOUT_SECONDS = 5
GIL_SWITCH_INTERVAL_SECONDS = 0.0002
"""A request releases the GIL at every query and row. By default, a batch run then holds it for 5 ms."""


class ReviewBindError(FundusdError):
    """The address in [review] cannot be bound."""


@contextmanager
def run_review_site(site: SiteContext, routers: Iterable[APIRouter] = ()) -> Iterator[str]:
    """Serve the review site, and yield its URL.

    Args:
        routers: Served without authentication, so they must expose no patient data.
    """
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    with ReviewContext(site) as context, run_http_server(create_app(context, routers), site.settings.review):
        yield site.settings.review.url


@contextmanager
def run_http_server(app: FastAPI, settings: ReviewSettings) -> Iterator[None]:
    server = uvicorn.Server(_load_uvicorn_config(app, settings))
    with _create_server_socket(settings) as server_socket:
        thread = threading.Thread(target=server.run, args=([server_socket],), name="review")
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def check_review_server(settings: ReviewSettings) -> None:
    """Load the certificate, and bind and release the address."""
    _load_uvicorn_config(FastAPI(), settings)
    _create_server_socket(settings).close()


def _load_uvicorn_config(app: FastAPI, settings: ReviewSettings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        forwarded_allow_ips=[str(proxy) for proxy in settings.proxies],
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.key,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise FundusdError(
            f"review.certificate and review.key must be a matching pair of PEM files: {error}"
        ) from error
    return config


def _create_server_socket(settings: ReviewSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        server_socket = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise ReviewBindError(
            f"The review site cannot listen at {settings.url}: {error.strerror}. Change review.host or review.port."
        ) from error
    # Accepted connections inherit TCP_NODELAY. Without it, each small response waits 40 ms for a delayed ACK.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket
