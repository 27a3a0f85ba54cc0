"""A report table, which is rendered as a bar chart or exported as CSV or XLSX."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass

import xlsxwriter

from daemon.review.reports.chart import ColumnChart
from daemon.tables.writers import escape_formula
from storage.domain.review import InvalidRequestError

MAX_XLSX_ROWS = 1_048_575
"""The limit of a worksheet, less the header."""
XLSX_COLUMN_WIDTH = 20
XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"

type CellValue = str | int | float


@dataclass(frozen=True)
class ReportRow:
    cells: Sequence[CellValue]
    bar_value: float | None = None
    case_id: int | None = None
    """Set if the row identifies a patient, so that viewing it is audited."""


@dataclass(frozen=True)
class ReportTable:
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[ReportRow]
    warning: str = ""
    chart: ColumnChart | None = None
    bar_maximum: float | None = None
    """The value of a full bar. If None, the largest value in `rows`."""

    @property
    def max_bar_value(self) -> float:
        """The divisor that scales the bars; never 0."""
        return self.bar_maximum or max((row.bar_value or 0 for row in self.rows), default=0) or 1

    @property
    def case_ids(self) -> list[int]:
        return [row.case_id for row in self.rows if row.case_id]

    def encode_csv(self) -> bytes:
        """Return UTF-8 with a byte order mark, without which Excel misreads non-ASCII names."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(self.columns)
        writer.writerows(map(escape_formula, row.cells) for row in self.rows)
        return buffer.getvalue().encode("utf-8-sig")

    def encode_xlsx(self) -> bytes:
        """Return a workbook in which every string is a text cell, so that an ID such as 0012345 or 12E3 is preserved.

        Raises:
            InvalidRequestError: There are more than MAX_XLSX_ROWS rows.
        """
        if len(self.rows) > MAX_XLSX_ROWS:
            raise InvalidRequestError(f"A worksheet holds {MAX_XLSX_ROWS:,} rows. Select a shorter period, or CSV.")
        buffer = io.BytesIO()
        # Without in_memory, XlsxWriter writes the patients' data to temporary files.
        with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
            sheet = workbook.add_worksheet()
            text_format = workbook.add_format({"num_format": "@"})
            sheet.write_row(0, 0, self.columns, workbook.add_format({"bold": True}))
            sheet.set_column(0, len(self.columns) - 1, XLSX_COLUMN_WIDTH)
            sheet.freeze_panes(1, 0)
            for row_index, row in enumerate(self.rows, 1):
                for column_index, cell in enumerate(row.cells):
                    if isinstance(cell, str):
                        sheet.write_string(row_index, column_index, cell, text_format)
                    else:
                        sheet.write_number(row_index, column_index, cell)
        return buffer.getvalue()
