"""Failures of a delivery to the record system. No message quotes a response, which may name the patient."""

from daemon.errors import FundusdError


class ReceiverError(FundusdError):
    """The base class. Unless a subclass says otherwise, the receiver has not stored the message."""


class MessageRefusedError(ReceiverError):
    """The receiver refused this message. It may accept others."""


class ReceiverUnavailableError(ReceiverError):
    """The receiver cannot be reached, or refuses every message."""


class UnansweredMessageError(ReceiverUnavailableError):
    """The message got no valid response, so the receiver may or may not have stored it."""
