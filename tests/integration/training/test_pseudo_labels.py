from dataclasses import replace

import pytest

from monai_bundle.manifest import Bundle
from monai_bundle.structures import HAEMORRHAGE
from tests.support.training import list_patients_in_split, override_recipe, write_graded_dataset
from training.data.labelled_image import Split
from training.data.preparation import prepare_examples
from training.engine.pseudo_labels import generate_pseudo_labels
from training.errors import TrainingError
from training.recipe import load_recipe


def test_generate_pseudo_labels_graded_dataset_labels_only_diseased_training_image(tmp_path):
    diseased_patient, healthy_patient = list_patients_in_split(Split.TRAINING)[:2]
    held_out_grades = {list_patients_in_split(split)[0]: 3 for split in (Split.VALIDATION, Split.TEST)}
    write_graded_dataset(tmp_path, {diseased_patient: 3, healthy_patient: 0, **held_out_grades})
    recipe = override_recipe(
        load_recipe("lesions-student"), dataset_weights={}, pseudo_label_weights={"idrid_grading": 1}
    )
    # Half the input size makes the four forward passes four times cheaper.
    recipe = override_recipe(recipe, view=replace(recipe.view, diameter=640))
    teacher = Bundle()
    teacher.branches["lesions"] = teacher.branches["lesions"].model_copy(update={"view": recipe.view})

    (example,) = generate_pseudo_labels(list(prepare_examples(recipe, tmp_path)), recipe, [teacher])

    assert example.name == f"idrid_grading-{diseased_patient}"
    assert example.dataset in recipe.sampling_weights
    green = recipe.view.normalize_image(example.pixels, example.fov_mask)[..., 1]
    assert green[example.ground_truth[HAEMORRHAGE.label].mask > 127].mean() < -1


def test_generate_pseudo_labels_teacher_with_other_labels_raises():
    recipe = override_recipe(load_recipe("lesions-student"), branch="vessels")
    with pytest.raises(TrainingError, match="cannot be a teacher"):
        generate_pseudo_labels([], recipe, [Bundle()])
