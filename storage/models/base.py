"""The declarative base class and the custom column types."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, override

from pydantic import TypeAdapter
from sqlalchemy import JSON, DateTime, Dialect, Enum, MetaData, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from storage.domain.coverage import VerdictCoverage
from storage.domain.dicom_entities import Eye
from storage.domain.grading_scales import OtherDisease
from storage.domain.mask_edits import MaskEdits
from storage.domain.result_summary import ResultSummary
from storage.domain.states import SkipReason
from storage.domain.triage import TriageFlag


class UtcDateTime(TypeDecorator[datetime]):
    """An aware datetime, stored as naive UTC, which SQLite and PostgreSQL both preserve."""

    impl = DateTime
    cache_ok = True

    @override
    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    @override
    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class ValidatedJson[Value](TypeDecorator[Value]):
    """A JSON column that pydantic converts to and from `value_type`. Keys are stored under their aliases."""

    impl = JSON
    cache_ok = True

    def __init__(self, value_type: type[Value]) -> None:
        super().__init__()
        self.value_type = value_type
        self._adapter = TypeAdapter(value_type)

    @override
    def process_bind_param(self, value: Value | None, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.dump_python(value, mode="json", by_alias=True)

    @override
    def process_result_value(self, value: Any, dialect: Dialect) -> Value | None:
        return None if value is None else self._adapter.validate_python(value)

    @override
    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        # The operand of a JSON operator is a key or a fragment, not a `value_type`.
        return self.impl_instance.coerce_compared_value(op, value)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        datetime: UtcDateTime,
        list[str]: JSON,
        list[TriageFlag]: ValidatedJson(list[TriageFlag]),
        ResultSummary: ValidatedJson(ResultSummary),
        VerdictCoverage: ValidatedJson(VerdictCoverage),
        tuple[OtherDisease, ...]: ValidatedJson(tuple[OtherDisease, ...]),
        tuple[MaskEdits, ...]: ValidatedJson(tuple[MaskEdits, ...]),
        # Enums are stored as member names.
        StrEnum: Enum(StrEnum, native_enum=False, length=16),
        SkipReason: Enum(SkipReason, native_enum=False, length=32),
        Eye: Enum(Eye, native_enum=False, length=8),
    }

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
