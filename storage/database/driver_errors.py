"""Conversion of database driver errors to messages that are safe to log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy.exc import DBAPIError

from storage.errors import StorageError


@contextmanager
def translate_driver_errors(build_message_prefix: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        # After the first line, PostgreSQL quotes the offending row, which may identify a patient.
        first_line = str(error.orig).partition("\n")[0]
        raise StorageError(f"{build_message_prefix()}: {first_line}.") from None
