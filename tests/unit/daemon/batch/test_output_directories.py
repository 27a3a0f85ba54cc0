from pathlib import Path

from daemon.batch.output_directories import SOURCE_INDEX_NAME, assign_output_directories, find_input_files


def assign_names(input_names, output_directory):
    directories = assign_output_directories(map(Path, input_names), output_directory)
    return [directory.name for directory in directories.values()]


def test_output_directories_with_colliding_names_are_distinct(tmp_path):
    names = ["a.jpg", "A.png", "a-2.jpg", "other/a.jpg", "1.2.3", "1.2.4", "...jpg", "measurements.csv.jpg"]
    expected_names = ["a", "A-2", "a-2-2", "a-3", "1.2.3", "1.2.4", "...jpg", "measurements.csv-2"]
    assert assign_names(names, tmp_path) == expected_names


def test_output_directories_in_later_run_keep_their_inputs(tmp_path):
    assert assign_names(["Baker/OS.jpg"], tmp_path) == ["OS"]
    assert assign_names(["Adams/OS.jpg", "Baker/OS.jpg"], tmp_path) == ["OS-2", "OS"]
    with (tmp_path / SOURCE_INDEX_NAME).open("a") as index_file:
        index_file.write('\n["truncated by a cra')
    assert assign_names(["Clark/OS.jpg"], tmp_path) == ["OS-3"]
    assert assign_names(["Davis/OS.jpg", Path("Clark/OS.jpg").absolute()], tmp_path) == ["OS-4", "OS-3"]


def test_output_directories_with_same_relative_path_in_another_directory_differ(tmp_path, monkeypatch):
    names = []
    for patient_name in ("Baker", "Adams"):
        (tmp_path / patient_name).mkdir()
        monkeypatch.chdir(tmp_path / patient_name)
        names += assign_names(["OS.jpg"], tmp_path / "out")
    assert names == ["OS", "OS-2"]


def test_find_input_files_with_documents_results_and_repeats_omits_them(tmp_path):
    result_names = ("out/0001/overlay.png", "out/0001/result.json", "out/0001/masks/vein.png", "out/measurements.csv")
    for name in ("DICOMDIR", "IMAGES/0001", ".DS_Store", "Thumbs.db", *result_names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_input_files([tmp_path, tmp_path / "out/../IMAGES"]) == [tmp_path / "IMAGES/0001"]
