"""Typed table columns, which also define the data dictionary."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from enum import StrEnum

type CellValue = str | int | float | bool | date | None


class ColumnType(StrEnum):
    TEXT = "text"
    INTEGER = "integer"
    NUMBER = "number"
    BOOLEAN = "boolean"
    DATE = "date"


@dataclass(frozen=True)
class Column[Record]:
    name: str
    type: ColumnType
    description: str
    get_value: Callable[[Record], CellValue]
    unit: str = ""


def nest_columns[Outer, Inner](
    columns: Iterable[Column[Inner]], get_inner: Callable[[Outer], Inner | None]
) -> list[Column[Outer]]:
    """Adapt `columns` to a record that contains their own. Each cell is None where `get_inner` returns None."""

    def nest_column(column: Column[Inner]) -> Column[Outer]:
        def get_value(record: Outer) -> CellValue:
            inner = get_inner(record)
            return None if inner is None else column.get_value(inner)

        return Column(column.name, column.type, column.description, get_value, column.unit)

    return list(map(nest_column, columns))


def build_dictionary_columns[Record]() -> Sequence[Column[Column[Record]]]:
    """Return the columns of a data dictionary, whose records are the columns of the table that it describes."""
    return (
        Column("column", ColumnType.TEXT, "The column's name.", lambda column: column.name),
        Column("type", ColumnType.TEXT, "The type of its values.", lambda column: column.type),
        Column("unit", ColumnType.TEXT, "The unit of its values.", lambda column: column.unit),
        Column("description", ColumnType.TEXT, "Its meaning.", lambda column: column.description),
    )
