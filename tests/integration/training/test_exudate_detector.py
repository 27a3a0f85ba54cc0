import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.support.exudate_images import HEALTHY_IMAGE, compute_region_recall, paint_exudates
from training.cli import app
from training.data.labelled_image import Split, assign_patient_split, encode_mask
from training.research.exudates.classifiers import SHIPPED_CLASSIFIERS_PATH, ClassifierType
from training.research.exudates.detector import load_detector, save_detector
from training.research.exudates.fitting import fit_detector
from training.research.exudates.training_samples import TrainingSample


def run_exudates_command(*arguments):
    return CliRunner().invoke(app, ["exudates", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})


def create_radial_samples(feature_count):
    """Return one sample per split, of isolated regions that are exudates if their first two features are small."""
    features_by_split = np.random.default_rng(0).normal(size=(3, 400, feature_count))
    features_by_split[..., 2:] = features_by_split[..., :1]
    centroids = np.indices((20, 20)).reshape(2, -1).T * 400
    return [
        TrainingSample(split, features, centroids, 1.0 * (np.hypot(*features.T[:2]) < 1))
        for split, features in zip(Split, features_by_split, strict=True)
    ]


@pytest.fixture(scope="module")
def detector():
    return load_detector(SHIPPED_CLASSIFIERS_PATH)


@pytest.fixture
def idrid_data_directory(tmp_path):
    """Three training photographs and one test photograph with exudates, and one healthy test photograph."""
    root = tmp_path / "idrid/A. Segmentation"
    for seed, split_name in enumerate(["a. Training Set"] * 3 + ["b. Testing Set"]):
        pixels, mask = paint_exudates(seed)
        mask_directory = root / "2. All Segmentation Groundtruths" / split_name
        for path, image in {
            root / "1. Original Images" / split_name / f"{seed}.tif": pixels,
            mask_directory / "3. Hard Exudates" / f"{seed}_EX.tif": encode_mask(mask),
            mask_directory / "5. Optic Disc" / f"{seed}_OD.tif": encode_mask(mask) * 0,
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    name = next(name for name in map(str, range(99)) if assign_patient_split(name) == Split.TEST)
    (tmp_path / "idrid_grading/images").mkdir(parents=True)
    Image.fromarray(HEALTHY_IMAGE).save(tmp_path / f"idrid_grading/images/{name}.tif")
    header = "image,retinopathy_grade,oedema_risk,fovea_x,fovea_y,disc_x,disc_y"
    (tmp_path / "idrid_grading/labels.csv").write_text(f"{header}\n{name}.tif,0,0,1,1,1,1\n")
    return tmp_path


@pytest.mark.parametrize("gains", [(1, 1, 1), (0.5, 0.35, 0.2), (0.9, 1.4, 1.6)], ids=["normal", "dark", "pale"])
def test_detector_any_exposure_finds_exudates_with_few_false_positives(detector, gains):
    pixels, true_mask = paint_exudates()
    predicted_mask, healthy_mask = (
        detector.detect_exudates(np.clip(image * np.array(gains), 0, 255).astype(np.uint8))
        for image in (pixels, HEALTHY_IMAGE)
    )
    assert compute_region_recall(true_mask, predicted_mask) > 0.9
    assert predicted_mask[~true_mask].mean() < 0.01
    assert healthy_mask.sum() < 0.2 * predicted_mask.sum()


@pytest.mark.parametrize("as_published", [False, True])
def test_detector_uniform_image_finds_nothing(detector, as_published):
    if as_published:
        detector = fit_detector(create_radial_samples(12), as_published=True)
    assert not detector.detect_exudates(np.full((130, 900, 3), (180, 90, 40), np.uint8)).any()


def test_classifiers_after_save_and_load_separate_nonlinear_classes(tmp_path):
    samples = create_radial_samples(2)
    save_detector(fit_detector(samples, as_published=False), tmp_path / "file")
    for classifier_type in ClassifierType:
        scores = load_detector(tmp_path / "file").compute_scores(
            samples[2].features, samples[2].centroids, classifier_type
        )
        assert ((scores > 0) == samples[2].overlaps).mean() > 0.93


def test_detect_command_invalid_files_reports_each_and_processes_the_rest(tmp_path):
    pixels, true_mask = paint_exudates()
    output_directory = tmp_path / "out"
    Image.fromarray(pixels[100:800]).save(tmp_path / "good.jpg", quality=95)
    Image.fromarray(pixels[..., 1]).save(tmp_path / "grey.jpg")
    Image.fromarray(pixels[..., 1]).convert("RGB").save(tmp_path / "red-free.jpg")
    Image.fromarray(pixels[::9, ::9]).save(tmp_path / "icon.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:9000])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "none").mkdir()
    output_directory.mkdir()
    (output_directory / "cut.png").touch()

    result = run_exudates_command(
        "detect", tmp_path / "gone.jpg", tmp_path, tmp_path / "none", "--out", output_directory
    )

    causes = [
        "No such file",
        "truncated",
        "format is unsupported",
        "monochrome",
        "under 128 pixels",
        "monochrome",
        "No image",
    ]
    assert all(cause in line for cause, line in zip(causes, result.stderr.splitlines(), strict=True))
    assert result.exit_code == 1
    assert [path.name for path in output_directory.iterdir()] == ["good.png"]
    assert compute_region_recall(true_mask[100:800], np.asarray(Image.open(output_directory / "good.png")) == 255) > 0.9


def test_detect_command_imports_no_network_or_scikit_learn():
    imports = "import sys, training.cli, training.research.exudates.detector, training.research.exudates.image_files"
    code = f"{imports}; print({{'torch', 'openvino', 'sklearn'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_evaluate_command_fitted_detector_is_listed_with_paper_and_network(idrid_data_directory, quick_bundle):
    classifier_path = idrid_data_directory / "new/file"
    run_exudates_command("fit", "--data", idrid_data_directory, "--out", classifier_path)
    output = run_exudates_command(
        "evaluate", "--data", idrid_data_directory, "--classifier", classifier_path, "--bundle", quick_bundle
    ).stdout

    rows = {cells[1].strip(): cells[2:] for line in output.splitlines() if len(cells := line.split("│")) > 2}
    published_rows = (f"paper's {classifier_type}" for classifier_type in ClassifierType)
    assert rows.keys() == {"no classifier", "network", *ClassifierType, *published_rows}
    for classifier_type in ClassifierType:
        assert min(float(cell) for cell in rows[classifier_type][:2]) > 75
    assert "(1 against 1 healthy): 1.000" in output
