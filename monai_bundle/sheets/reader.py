"""Finds the table in a CSV file or a workbook, as spreadsheet programs save them."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_bundle.errors import SheetError

MAX_SHEET_BYTES = 50_000_000
MAX_TITLE_ROWS = 50
CSV_DELIMITERS = ",;\t|"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""ZIP, for XLSX and ODS, and the compound file of XLS."""

type Grid = list[list[str]]


@dataclass(frozen=True)
class SheetColumn:
    """A column to find. Headings are compared without case, punctuation, spaces and parenthesised text."""

    name: str
    aliases: tuple[str, ...] = ()
    is_required: bool = True


@dataclass(frozen=True)
class SheetRow:
    path: Path
    number: int
    """The row number that a spreadsheet program shows."""
    cells: Mapping[str, str]
    """Stripped text by column name. It is empty for an optional column that the sheet lacks."""

    def parse_cell[Value](self, column_name: str, parse: Callable[[str], Value]) -> Value:
        """Apply `parse` to a cell, and convert its ValueError to a SheetError that names the row and column."""
        try:
            return parse(self.cells[column_name])
        except ValueError as error:
            raise SheetError(f'{self.path}, row {self.number}, column "{column_name}": {error}.') from None


def read_sheet(path: Path, columns: Sequence[SheetColumn]) -> list[SheetRow]:
    """Return the non-empty rows below the first row that has a heading for every required column.

    Raises:
        SheetError: The file is unreadable, a required column is missing, or the table is ambiguous.
    """
    try:
        if path.stat().st_size > MAX_SHEET_BYTES:
            raise SheetError(f"{path} is larger than the limit of {MAX_SHEET_BYTES // 10**6} MB.")
        content = path.read_bytes()
    except OSError as error:
        raise SheetError(f"{path} cannot be read: {error.strerror}.") from error
    is_workbook = content.startswith(WORKBOOK_SIGNATURES)
    grids = _read_workbook(path, content) if is_workbook else {"": _read_csv(path, content, columns)}
    header_indices = {
        name: index for name, grid in grids.items() if (index := _find_header_index(grid, columns)) is not None
    }
    if not header_indices:
        raise SheetError(_describe_missing_columns(path, list(grids.values()), columns))
    if len(header_indices) > 1:
        raise SheetError(f"{path} has the columns in several worksheets: {', '.join(header_indices)}. Keep one.")
    [(name, header_index)] = header_indices.items()
    return list(_iterate_rows(path, grids[name], header_index, columns, has_fixed_width=not is_workbook))


def _read_workbook(path: Path, content: bytes) -> dict[str, Grid]:
    """Return each visible worksheet by name. A vertically merged cell has its value in each of its rows."""
    # Imported here, because a machine that trains from a pack reads no sheet.
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    grids = {}
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for metadata in workbook.sheets_metadata:
            if (metadata.typ, metadata.visible) != (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                continue
            worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
            grid = [list(map(_format_cell, row)) for row in worksheet.to_python(skip_empty_area=False)]
            for (top, left), (bottom, _) in worksheet.merged_cell_ranges or ():
                for row in grid[top + 1 : bottom + 1]:
                    row[left : left + 1] = grid[top][left : left + 1]
            grids[metadata.name] = grid
    except CalamineError as error:
        raise SheetError(f"{path} is corrupt, has a password, or is not a workbook: {error}") from error
    return grids


def _format_cell(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _read_csv(path: Path, content: bytes, columns: Sequence[SheetColumn]) -> Grid:
    """Parse with the delimiter that reveals most of `columns`. A title row would mislead `csv.Sniffer`."""
    text = _decode_text(content)
    first_lines = [line[:10_000] for line in text.splitlines()[: MAX_TITLE_ROWS + 1]]

    def count_matched_columns(delimiter: str) -> int:
        return max((len(_find_columns(line.split(delimiter), columns)) for line in first_lines), default=0)

    delimiter = max(CSV_DELIMITERS, key=count_matched_columns)
    grid: Grid = []
    try:
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True):
            grid.append([cell.strip() for cell in row])
    except csv.Error as error:
        raise SheetError(f"{path}, row {len(grid) + 1}, is not valid CSV ({error}). Check its quotes.") from error
    return grid


def _decode_text(content: bytes) -> str:
    """Decode the three encodings in which Excel saves text."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _normalize_heading(heading: str) -> str:
    return re.sub(r"\([^()]*\)|[\W_]", "", heading.casefold())


def _find_columns(cells: Sequence[str], columns: Sequence[SheetColumn]) -> dict[str, list[int]]:
    """Return the indices of the cells that name each column. Its own name takes precedence over its aliases."""
    headings = list(map(_normalize_heading, cells))
    indices_by_name = {}
    for column in columns:
        for names in ((column.name,), column.aliases):
            normalized_names = set(map(_normalize_heading, names))
            if indices := [index for index, heading in enumerate(headings) if heading in normalized_names]:
                indices_by_name[column.name] = indices
                break
    return indices_by_name


def _list_missing_columns(cells: Sequence[str], columns: Sequence[SheetColumn]) -> list[str]:
    matched_columns = _find_columns(cells, columns)
    return [column.name for column in columns if column.is_required and column.name not in matched_columns]


def _find_header_index(grid: Grid, columns: Sequence[SheetColumn]) -> int | None:
    candidates = enumerate(grid[: MAX_TITLE_ROWS + 1])
    return next((index for index, cells in candidates if not _list_missing_columns(cells, columns)), None)


def _describe_missing_columns(path: Path, grids: Sequence[Grid], columns: Sequence[SheetColumn]) -> str:
    candidates = (cells for grid in grids for cells in grid[: MAX_TITLE_ROWS + 1])
    missing_names = min((_list_missing_columns(cells, columns) for cells in candidates), key=len, default=None)
    if missing_names is None:
        return f"{path} is empty."
    required_names = ", ".join(column.name for column in columns if column.is_required)
    return f'{path} has no column "{missing_names[0]}". It needs a header row with: {required_names}.'


def _iterate_rows(
    path: Path, grid: Grid, header_index: int, columns: Sequence[SheetColumn], *, has_fixed_width: bool
) -> Iterator[SheetRow]:
    header = grid[header_index]
    indices_by_name = _find_columns(header, columns)
    for name, indices in indices_by_name.items():
        if len(indices) > 1:
            headings = ", ".join(f'"{header[index]}"' for index in indices)
            raise SheetError(f'{path} has several columns for "{name}": {headings}. Rename all but one.')
    empty_cells = {column.name: "" for column in columns}
    for number, cells in enumerate(grid[header_index + 1 :], header_index + 2):
        if has_fixed_width and any(cells[len(header) :]):
            # An unquoted delimiter shifts the later cells, which could assign another column's value as the grade.
            raise SheetError(f"{path}, row {number}, has more cells than the header. Quote any cell with a delimiter.")
        values = {name: cells[index] for name, (index,) in indices_by_name.items() if index < len(cells)}
        if any(values.values()) and cells != header:
            yield SheetRow(path, number, empty_cells | values)
