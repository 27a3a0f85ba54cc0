"""Read the `labels.csv` or `labels.xlsx` of a graded dataset."""

from collections.abc import Sequence
from pathlib import Path

from monai_bundle.errors import SheetError
from monai_bundle.sheets.image_index import ImageIndex
from monai_bundle.sheets.reader import SheetColumn, SheetRow, read_sheet

LABEL_SHEET_NAMES = ("labels.csv", "labels.xlsx")


def find_label_sheet(directory: Path) -> Path | None:
    return next(filter(Path.exists, (directory / name for name in LABEL_SHEET_NAMES)), None)


def read_label_rows(
    directory: Path, image_column: str | SheetColumn, other_columns: Sequence[str | SheetColumn]
) -> dict[Path, SheetRow]:
    """Return each row by the file in `directory / "images"` that it names.

    Raises:
        SheetError: The sheet is unreadable, a row names no file or several, or two rows for one file differ.
    """
    sheet_path = find_label_sheet(directory) or directory / LABEL_SHEET_NAMES[0]
    columns = [SheetColumn(column) if isinstance(column, str) else column for column in (image_column, *other_columns)]
    image_directory = directory / "images"
    walk = image_directory.walk(follow_symlinks=True)
    image_index = ImageIndex(parent / name for parent, _, names in walk for name in sorted(names))

    def find_image_path(name: str) -> Path:
        paths = image_index.find_paths(name)
        if len(paths) != 1:
            raise ValueError(f'"{name}" matches {len(paths)} files in {image_directory}')
        return paths[0]

    rows_by_path: dict[Path, SheetRow] = {}
    for row in read_sheet(sheet_path, columns):
        first_row = rows_by_path.setdefault(row.parse_cell(columns[0].name, find_image_path), row)
        if first_row.cells != row.cells:
            raise SheetError(f"{sheet_path}, rows {first_row.number} and {row.number}, label one image differently.")
    return rows_by_path
