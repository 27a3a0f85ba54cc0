"""Sends HL7 messages over MLLP, and interprets the acknowledgements."""

import asyncio
import re
from datetime import tzinfo

import hl7
from hl7.mllp import HL7StreamReader, HL7StreamWriter, open_hl7_connection

from daemon.network.tls import create_client_context, describe_tls_error
from daemon.record_system.errors import MessageRefusedError, ReceiverUnavailableError, UnansweredMessageError
from daemon.record_system.hl7_message import encode_oru_message, get_control_id
from daemon.settings.reporting import Hl7Settings
from storage.domain.study_report import OutboundMessage

ACCEPT_CODES = ("AA", "CA")
REFUSAL_CODES = ("AE", "AR", "CE", "CR")
DUPLICATE_KEY_ERROR_CODE = "205"
"""HL7 table 0357."""


class MllpClient:
    """Opens one connection for each message, so that a late acknowledgement cannot be taken for the next one's."""

    def __init__(self, settings: Hl7Settings, timezone: tzinfo) -> None:
        self._settings = settings
        self._timezone = timezone

    def check_connection(self) -> None:
        """Connect and complete the TLS handshake. MLLP has no request that leaves the receiver unchanged."""

        async def connect_and_close() -> None:
            _, writer = await self._open_connection()
            writer.close()

        asyncio.run(connect_and_close())

    def send_report(self, message: OutboundMessage, pdf: bytes | None) -> None:
        """Return once the receiver has accepted the message.

        Raises:
            ReceiverError: It has not.
        """
        content = encode_oru_message(message.report, pdf, message.header_issuer, self._settings, self._timezone)
        code, error_code = asyncio.run(self._exchange_message(content, get_control_id(message.report)))
        is_known_duplicate = message.is_unanswered and error_code == DUPLICATE_KEY_ERROR_CODE
        if code in REFUSAL_CODES and not is_known_duplicate:
            detail = f", error {error_code}" if error_code else ""
            raise MessageRefusedError(f"{self._settings} refused a report ({code}{detail}). Its log has the reason.")

    async def _open_connection(self) -> tuple[HL7StreamReader, HL7StreamWriter]:
        settings = self._settings
        context = create_client_context(settings.ca, settings.certificate, settings.key) if settings.tls else None
        try:
            async with asyncio.timeout(settings.timeout_seconds):
                reader, writer = await open_hl7_connection(settings.host, settings.port, ssl=context)
        except OSError as error:
            cause = describe_tls_error(error, "hl7.ca") or "cannot be reached. Check hl7.host, hl7.port and hl7.tls."
            raise ReceiverUnavailableError(f"{settings} {cause}") from None
        return reader, writer

    async def _exchange_message(self, content: str, control_id: str) -> tuple[str, str]:
        """Return the acknowledgement code, and the numeric error code or an empty string."""
        reader, writer = await self._open_connection()
        try:
            async with asyncio.timeout(self._settings.timeout_seconds):
                writer.writeblock(content.encode())
                await writer.drain()
                return _parse_acknowledgement(await reader.readblock(), control_id)
        except (OSError, EOFError) as error:
            cause = describe_tls_error(error, "hl7.ca") or "timed out or closed the connection before it acknowledged."
            raise UnansweredMessageError(f"{self._settings} {cause}") from None
        except Exception:  # python-hl7 raises many exception types for a malformed response, and quotes it.
            raise UnansweredMessageError(f"{self._settings} sent no valid acknowledgement of the report.") from None
        finally:
            writer.close()


def _parse_acknowledgement(block: bytes, control_id: str) -> tuple[str, str]:
    # Only ASCII fields are read, and Latin-1 decodes any byte.
    response = hl7.parse(re.sub(r"[\r\n]+", "\r", block.decode("latin-1")))
    code = response["MSA.F1"]
    acknowledged_id = response["MSA.F2"]
    # A receiver that cannot parse a message refuses it without its control ID.
    if not (code in REFUSAL_CODES or (code in ACCEPT_CODES and acknowledged_id == control_id)):
        raise ValueError("MSA-1 or MSA-2 is unexpected.")
    error_codes = (
        str(segment[3]).split("^")[0] for segment in response if str(segment[0]) == "ERR" and len(segment) > 3
    )
    return code, next((error_code for error_code in error_codes if re.fullmatch(r"\d{3}", error_code)), "")
