"""A table of metrics, formatted as Markdown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MarkdownTable:
    """`str(table)` is the title followed by the table."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float]]

    def format_cells(self) -> list[list[str]]:
        """Format the rows: NaN is empty, numbers below 10 have three decimals, and larger ones have none."""
        return [[_format_cell(value) for value in row] for row in self.rows]

    def __str__(self) -> str:
        rows = (self.columns, ["---"] * len(self.columns), *self.format_cells())
        return "\n".join([self.title, "", *(f"| {' | '.join(row)} |" for row in rows), ""])


def _format_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return ""
    return f"{value:.3f}" if value < 10 else f"{value:.0f}"
