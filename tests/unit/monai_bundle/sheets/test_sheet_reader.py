from pathlib import Path

import pytest
import xlsxwriter

from monai_bundle.errors import SheetError
from monai_bundle.sheets.image_index import ImageIndex
from monai_bundle.sheets.reader import SheetColumn, read_sheet
from monai_bundle.sheets.values import parse_grade, parse_number

COLUMNS = (SheetColumn("image", ("file name",)), SheetColumn("grade"), SheetColumn("patient", is_required=False))
CLEAN_TEXT = "image,grade\nMüller.jpg,2\nb.jpg,0\n"


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN_TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN_TEXT.replace(",", delimiter).encode() for delimiter in (";", "\t", "|", " , ")),
        *(CLEAN_TEXT.replace("\n", ending).encode() for ending in ("\r\n", "\r", "\n\n", "\n,\n", ",,\n")),
        "Grades, clinic A, 2026\n\nsep=;\nGRADE (ICDR);Note;File Name\n2,0;a, b, c;Müller.jpg\n0,0;;b.jpg".encode(),
        '"Image", "Grade"\n"Müller.jpg", "Moderate NPDR"\n"Image", "Grade"\n"b.jpg", "No DR"'.encode(),
        ",image,grade,note\n0,Müller.jpg,2.0\n1,b.jpg,0.0".encode(),
    ],
)
def test_read_sheet_with_csv_variant_matches_clean_file(tmp_path, content):
    (tmp_path / "grades.csv").write_bytes(content)
    rows = read_sheet(tmp_path / "grades.csv", COLUMNS)
    assert [(row.cells["image"], row.parse_cell("grade", parse_grade)) for row in rows] == [
        ("Müller.jpg", 2),
        ("b.jpg", 0),
    ]


def test_read_sheet_with_workbook_finds_table_and_fills_merged_cells(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "grades.xlsx") as workbook:
        workbook.add_worksheet("Notes").write("A1", "Graded in March")
        worksheet = workbook.add_worksheet("Grades")
        worksheet.merge_range("B2:D2", "Audit")
        worksheet.write_row("B4", ["Image", "Grade", "Patient"])
        worksheet.write_row("B5", [1001, 2.0])
        worksheet.write_row("B6", ["b.jpg", "mild"])
        worksheet.merge_range("D5:D6", 7)
    assert [(row.number, *row.cells.values()) for row in read_sheet(tmp_path / "grades.xlsx", COLUMNS)] == [
        (5, "1001", "2", "7"),
        (6, "b.jpg", "mild", "7"),
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is empty"),
        (b"image;score\na;1", 'no column "grade"'),
        (b"image,Grade (Ann),Grade (Bob)\na,1,2", 'several columns for "grade"'),
        (b"image,grade\na,1\nb,3,2", "row 3, has more cells"),
        (b'image,grade\n"a,1\nb,2\n', "row 2, is not valid CSV"),
        (b"PK\x03\x04 truncated", "is corrupt"),
        (bytes(range(256)) * 600, "CSV|no column"),
    ],
    ids=range(7),
)
def test_read_sheet_with_invalid_file_names_cause(tmp_path, content, expected_message):
    (tmp_path / "grades.csv").write_bytes(content)
    with pytest.raises(SheetError, match=expected_message):
        read_sheet(tmp_path / "grades.csv", COLUMNS)


def test_parse_grade_with_clinical_phrases_returns_icdr_level():
    expected_grades = {
        "No apparent retinopathy": 0,
        "Mild non-proliferative": 1,
        "2 - moderate": 2,
        "Grade 2": 2,
        "very severe NPDR": 3,
        "Severe nonproliferative diabetic retinopathy": 3,
        "Proliferative DR": 4,
        "Ungradeable": None,
    }
    assert {text: parse_grade(text) for text in expected_grades} == expected_grades


@pytest.mark.parametrize("text", ["", "5", "-1", "2.5", "0.01", "10", "NPDR", "no PDR", "mild to moderate", "1 severe"])
def test_parse_grade_with_ambiguous_text_raises(text):
    with pytest.raises(ValueError, match="not an ICDR grade"):
        parse_grade(text)


def test_parse_number_with_decimal_comma_or_nan_parses_or_raises():
    assert parse_number("560,2") == 560.2
    with pytest.raises(ValueError, match="not a number"):
        parse_number("nan")


@pytest.mark.parametrize(
    ("name", "expected_paths"),
    [
        ("baker\\os.JPEG", ["Baker/OS.jpg"]),
        ("OS.jpg", ["Adams/OS.jpg", "Baker/OS.jpg"]),
        ("Clark/OD.jpg", []),
        ("D:\\export\\Clark\\OD.jpg", []),
        ("D:\\export\\Baker\\OD.jpg", ["Baker/OD.jpg"]),
        ("7.0", ["007.png"]),
        ("eye.dcm", ["eye.dcm"]),
        ("eye", ["eye.dcm", "eye.jpg"]),
        ("", []),
    ],
)
def test_image_index_with_name_variant_never_matches_another_directory(name, expected_paths):
    paths = ("Adams/OS.jpg", "Baker/OS.jpg", "Baker/OD.jpg", "007.png", "eye.dcm", "eye.jpg")
    assert ImageIndex(map(Path, paths)).find_paths(name) == list(map(Path, expected_paths))
