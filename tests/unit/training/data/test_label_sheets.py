import pytest

from training.data.datasets import load_dataset
from training.errors import TrainingError

HEADER = "patient_id,img_path,left_eye_DR_Level,right_eye_DR_Level\n"


def load_labels(data_directory, text):
    image_directory = data_directory / "deepdrid/images/1"
    image_directory.mkdir(parents=True, exist_ok=True)
    for name in ("l.jpg", "r.jpg"):
        (image_directory / name).touch()
    (data_directory / "deepdrid/labels.csv").write_text(text)
    return [
        (image.patient, image.split, image.image_path, image.laterality, image.diagnoses)
        for image in load_dataset(data_directory, "deepdrid")
    ]


def test_load_dataset_with_spreadsheet_export_matches_clean_labels(tmp_path):
    exported_text = f"Title\n{HEADER.upper().replace(',', ';')}1.0;1\\L.JPG;none;\n;;;\n1;r;NA;2,0\n"
    assert load_labels(tmp_path, exported_text) == load_labels(tmp_path, f"{HEADER}1,1/l.jpg,0,\n1,1/r.jpg,,2\n")


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("1,1/l.jpg,7,", 'row 2, column "left_eye_DR_Level"'),
        ("1,1/l.jpg,,", "row 2, .* not an ICDR grade"),
        ("1,absent.jpg,0,", "matches 0 files"),
        ("1,l,0,\n1,l,3,", "rows 2 and 3"),
    ],
)
def test_load_dataset_with_invalid_label_names_row(tmp_path, rows, expected_message):
    with pytest.raises(TrainingError, match=expected_message):
        load_labels(tmp_path, HEADER + rows)
