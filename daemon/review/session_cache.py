"""Holds what a form submitted, so that the redirect that follows it needs only an opaque key in its URL."""

import secrets
import threading
from datetime import timedelta

from cachetools import TTLCache
from fastapi import Request

from daemon.review.auth.cookies import get_or_create_cookie_secret

MAX_ENTRY_COUNT = 5000


class SessionCache[Value]:
    """Thread-safe, and in memory only. A value is visible only to the login session that stored it."""

    def __init__(self, lifetime: timedelta) -> None:
        self._values: TTLCache[tuple[str, str], Value] = TTLCache(MAX_ENTRY_COUNT, lifetime.total_seconds())
        self._lock = threading.Lock()

    def store_value(self, request: Request, value: Value, key: str = "") -> str:
        """Store `value` under `key`, or under a random key if that is empty, and return the key."""
        key = key or secrets.token_hex(8)
        with self._lock:
            self._values[get_or_create_cookie_secret(request), key] = value
        return key

    def find_value(self, request: Request, key: str) -> Value | None:
        with self._lock:
            return self._values.get((get_or_create_cookie_secret(request), key))
