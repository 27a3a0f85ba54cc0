"""Derives pseudonyms and date shifts from a secret key, so that neither can be reversed by trying every Patient ID."""

import hmac
import json
import secrets
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

from daemon.errors import FundusdError
from storage.archive import write_file_atomically
from storage.models.screening import Case, Patient, Photograph

KEY_BYTES = 32
PSEUDONYM_BYTES = 8
MAX_DATE_SHIFT_DAYS = 365


@dataclass(frozen=True)
class Pseudonymiser:
    key: bytes = field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)

    @classmethod
    def from_key_file(cls, path: Path) -> Pseudonymiser:
        """Read the key in `path`, which is created if it does not exist."""
        if not path.exists():
            write_file_atomically(path, secrets.token_hex(KEY_BYTES).encode() + b"\n")
        try:
            key = bytes.fromhex(path.read_text(encoding="ascii"))
        except ValueError:
            key = b""
        if len(key) != KEY_BYTES:
            raise FundusdError(f"{path} is not a key: it must contain {2 * KEY_BYTES} hexadecimal digits.")
        return cls(key)

    def derive_patient_pseudonym(self, patient: Patient) -> str:
        return self._derive_pseudonym("patient", *_get_patient_key(patient))

    def derive_case_pseudonym(self, case: Case) -> str:
        return self._derive_pseudonym("case", case.id)

    def derive_photograph_pseudonym(self, photograph: Photograph) -> str:
        return self._derive_pseudonym("photograph", photograph.id)

    def derive_reviewer_pseudonym(self, account_name: str) -> str:
        return self._derive_pseudonym("reviewer", account_name)

    def shift_date(self, value: date, patient: Patient) -> date:
        """Subtract 1 to MAX_DATE_SHIFT_DAYS days. The shift is constant for a patient, which preserves intervals."""
        digest = self._compute_digest("date shift", *_get_patient_key(patient))
        shift = timedelta(1 + int.from_bytes(digest) % MAX_DATE_SHIFT_DAYS)
        return max(value, date.min + shift) - shift

    def _derive_pseudonym(self, kind: str, *values: str | int) -> str:
        # The prefix stops a spreadsheet from reading the digits as a number.
        return f"{kind}-{self._compute_digest(kind, *values)[:PSEUDONYM_BYTES].hex()}"

    def _compute_digest(self, *values: str | int) -> bytes:
        return hmac.digest(self.key, json.dumps(values).encode(), "sha256")


def _get_patient_key(patient: Patient) -> tuple[str | int, ...]:
    """Omit the name, which can change. Records without a Patient ID are never merged."""
    return (patient.issuer, patient.identifier, patient.birth_date) if patient.identifier else (patient.id,)
