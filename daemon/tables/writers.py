"""Writes a table and its data dictionary. Records are streamed, and a failed write leaves the previous file intact."""

import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from daemon.errors import FundusdError
from daemon.tables.columns import Column, ColumnType, build_dictionary_columns

FORMULA_PREFIXES = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")
ROWS_PER_GROUP = 10_000
ARROW_TYPE_NAMES = {
    ColumnType.TEXT: "string",
    ColumnType.INTEGER: "int64",
    ColumnType.NUMBER: "float64",
    ColumnType.BOOLEAN: "bool",
    ColumnType.DATE: "date32",
}


def escape_formula[Value](cell: Value) -> Value | str:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES) else cell


def write_csv[Record](
    path: Path, columns: Sequence[Column[Record]], records: Iterable[Record], *, is_private: bool = False
) -> None:
    """Write UTF-8 with a byte order mark, without which Excel misreads non-ASCII text. None is an empty cell.

    Args:
        is_private: Make the file readable only by its owner.
    """
    with _replace_on_success(path) as partial_path, partial_path.open("w", encoding="utf-8-sig", newline="") as file:
        if is_private:
            partial_path.chmod(0o600)
        writer = csv.writer(file)
        writer.writerow(column.name for column in columns)
        writer.writerows([escape_formula(column.get_value(record)) for column in columns] for record in records)


def write_parquet[Record](path: Path, columns: Sequence[Column[Record]], records: Iterable[Record]) -> None:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise FundusdError("Parquet needs the `parquet` extra: pip install 'fundusd[parquet]'") from error
    schema = pyarrow.schema([(column.name, ARROW_TYPE_NAMES[column.type]) for column in columns])
    rows = ([column.get_value(record) for column in columns] for record in records)
    with _replace_on_success(path) as partial_path, parquet.ParquetWriter(partial_path, schema) as writer:
        for row_group in batched(rows, ROWS_PER_GROUP, strict=False):
            writer.write_table(pyarrow.table(list(map(list, zip(*row_group, strict=True))), schema=schema))


def write_data_dictionary[Record](table_path: Path, columns: Sequence[Column[Record]]) -> None:
    """Write `NAME_dictionary.csv` beside the table `NAME.*`."""
    write_csv(table_path.with_name(f"{table_path.stem}_dictionary.csv"), build_dictionary_columns(), columns)


@contextmanager
def _replace_on_success(path: Path) -> Iterator[Path]:
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial_path
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
