"""Synthetic datasets, a tiny recipe and a CLI runner for the training tests."""

import tomllib

import cv2
import numpy as np
from PIL import Image
from typer.testing import CliRunner

from daemon.demo.synthetic_studies import load_retina_image, paint_lesions
from training.cli import app
from training.data.labelled_image import assign_patient_split
from training.recipe import Recipe

SITE_IMAGE_COUNT = 14
TINY_RECIPE_TOML = """
branch = "vessels"
pretrained = ""
view = { around = "field", diameter = 96, background = 0.1 }
network = { labels = ["artery", "vein", "vessel"], depths = [1, 1, 1] }
data = { clinic = 1 }
patches = { size = 48, batch = 4, blur = 0.5 }
schedule = { steps = 120, snapshots = 4, decoder_rate = 0.01 }
"""
TINY_RECIPE = Recipe.model_validate(tomllib.loads(TINY_RECIPE_TOML))


def run_training_cli(*arguments):
    """Run `fundus-train` in this process, and return its output. Exceptions propagate."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def override_recipe(recipe, *, patches=None, schedule=None, **fields):
    """Copy a recipe with other values, given by attribute name."""

    def copy_section(section, values):
        assert values.keys() <= type(section).model_fields.keys()
        return section.model_copy(update=values)

    fields["patches"] = copy_section(recipe.patches, patches or {})
    fields["schedule"] = copy_section(recipe.schedule, schedule or {})
    return copy_section(recipe, fields)


def draw_synthetic_eye(seed):
    """Return a 208 x 224 image with pale lines for arteries and dark lines for veins, and their masks by label."""
    rng = np.random.default_rng(seed)
    pixels = np.zeros((208, 224, 3), np.uint8)
    cv2.circle(pixels, (112, 104), 100, (190, 100, 50), -1)
    masks = {}
    for label, colour in (("artery", (230, 150, 50)), ("vein", (110, 40, 40))):
        masks[label] = np.zeros(pixels.shape[:2], np.uint8)
        for start, end in rng.integers(45, 170, (3, 2, 2)).tolist():
            cv2.line(masks[label], start, end, 255, 6)
        pixels[masks[label] > 0] = colour
    return pixels, masks


def write_site_dataset(data_directory):
    """Write the dataset "clinic", as images and masks, and return `data_directory`."""
    for patient in range(SITE_IMAGE_COUNT):
        pixels, masks = draw_synthetic_eye(patient)
        for subdirectory, array in {"images": pixels, **{f"masks/{label}": masks[label] for label in masks}}.items():
            directory = data_directory / "clinic" / subdirectory
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(directory / f"{patient}_left.png")
    return data_directory


def write_graded_dataset(data_directory, grades_by_patient):
    """Write the dataset "idrid_grading", with one image for each patient. Referable images have painted lesions."""
    directory = data_directory / "idrid_grading"
    (directory / "images").mkdir(parents=True)
    rows = ["image,retinopathy_grade,oedema_risk,fovea_x,fovea_y,disc_x,disc_y"]
    for patient, grade in grades_by_patient.items():
        pixels = paint_lesions(load_retina_image()) if grade > 1 else load_retina_image()
        Image.fromarray(pixels).save(directory / "images" / f"{patient}.jpg")
        rows.append(f"{patient}.jpg,{grade},0,1,1,2,2")
    (directory / "labels.csv").write_text("\n".join(rows))


def list_patients_in_split(split):
    return [patient for patient in map(str, range(40)) if assign_patient_split(patient) == split]
