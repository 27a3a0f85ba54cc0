import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from safetensors.numpy import save_file

from daemon.demo.synthetic_studies import load_retina_image
from monai_bundle.backends.factory import create_backend
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import CUP_TO_DISC_EVIDENCE, ScreeningConfig
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle, LabelCalibration
from monai_bundle.structures import CUP
from tests.support.training import TINY_RECIPE_TOML, list_patients_in_split, run_training_cli
from training.data.datasets import load_dataset
from training.errors import TrainingError
from training.posttraining.finalize import write_branch_config
from training.posttraining.observations import observe_image


def evaluate_site_dataset(trained_run, bundle_directory, split, report_directory):
    options = ("--bundle", bundle_directory, "--split", split, "--out", report_directory)
    run_training_cli("evaluate", "clinic", "--data", trained_run.data_directory, *options)
    return json.loads((report_directory / "figures.json").read_text())["clinic"]


def test_fit_from_pack_completes_schedule(trained_run):
    assert "in 120 steps" in trained_run.fit_output


def test_export_one_run_replaces_only_its_branch(trained_run):
    branches = Bundle(trained_run.bundle_directory).branches
    assert branches["vessels"].step_count == 120
    assert branches["vessels"].calibration["vessel"].scale != 1
    assert branches["disc"] == Bundle().branches["disc"]


def test_evaluate_trained_bundle_reports_accurate_vessels(trained_run, tmp_path):
    estimates = evaluate_site_dataset(trained_run, trained_run.bundle_directory, "test", tmp_path)

    assert estimates["vessel Dice"]["low"] > 0.7
    assert estimates["artery/vein accuracy"]["value"] > 0.9
    html = (tmp_path / "report.html").read_text()
    assert html.count('<img src="data:image/') >= 3
    assert f"<td>vessel Dice</td><td>{estimates['vessel Dice']['value']:.3f}</td>" in html


def test_fit_dataset_missing_a_branch_label_raises(data_directory, tmp_path):
    shutil.rmtree(data_directory / "clinic/masks/vein")
    (tmp_path / "recipe.toml").write_text(TINY_RECIPE_TOML)
    with pytest.raises(TrainingError, match="No training photograph shows vein"):
        run_training_cli("fit", tmp_path / "recipe.toml", "--data", data_directory, "--out", tmp_path / "run")


def test_fit_imports_exclude_evaluation_and_export_libraries():
    excluded = {"highdicom", "jinja2", "matplotlib", "onnx", "openvino", "sklearn"}
    code = f"import sys, training.cli, training.workflows.fit; print(sorted({excluded} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_export_disc_branch_with_smaller_cups_recentres_glaucoma_score(tmp_path, quick_bundle):
    base, run, exported = Bundle(quick_bundle), Bundle(tmp_path / "run"), Bundle(tmp_path / "bundle")
    (run.root / "models").mkdir(parents=True)
    save_file(base.read_branch_weights("disc"), run.get_model_path("disc", "safetensors"))
    branch = base.branches["disc"]
    calibration = branch.calibration | {CUP.label: LabelCalibration(threshold=0.9)}
    write_branch_config(run, "disc", branch.model_copy(update={"calibration": calibration}))
    site_directory = tmp_path / "data/clinic"
    pixels = load_retina_image()[::2, ::2]
    (site_directory / "images").mkdir(parents=True)
    patient = list_patients_in_split("validation")[0]
    Image.fromarray(pixels).save(site_directory / f"images/{patient}.png")
    (site_directory / "labels.csv").write_text(f"image,grade\n{patient},0")

    options = ("--data", site_directory.parent, "--site", "clinic", "--base", base.root, "--out", exported.root)
    run_training_cli("export", run.root, *options)

    [image] = load_dataset(site_directory.parent, "clinic")
    ratios, scores = [], []
    for bundle in (base, exported):
        ratios.append(observe_image(image, Segmenter(bundle, create_backend(bundle)), ["disc"]).cup_to_disc)
        model = ScreeningConfig.from_bundle(bundle).scores[Diagnosis.GLAUCOMA]
        scores.append(model.predict_probability({CUP_TO_DISC_EVIDENCE: ratios[-1]}))
    assert ratios[1] < ratios[0] - 0.03
    assert scores[1] == pytest.approx(scores[0], rel=0.01)
