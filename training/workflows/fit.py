"""Train a branch from a recipe, and resample a finished run by other posterior methods."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_bundle.manifest import Bundle, SamplingMethod
from monai_bundle.runtime.progress import ProgressReporter
from training.data.labelled_image import Split
from training.data.pack import read_pack
from training.data.patch_sampler import PatchSampler
from training.data.preparation import Example, prepare_examples
from training.engine.checkpoint import load_finished_recipe
from training.engine.pseudo_labels import generate_pseudo_labels
from training.engine.trainer import configure_process, create_trainer
from training.errors import TrainingError
from training.posttraining.finalize import finalize_branch
from training.posttraining.posterior_sampling import list_supported_methods
from training.recipe import Recipe


def fit_branch(
    recipe: Recipe,
    data_path: Path,
    run_directory: Path,
    *,
    time_limit_minutes: float | None = None,
    base_bundle: Bundle | None = None,
    teachers: Sequence[Bundle] = (),
    thread_count: int | None = None,
) -> int:
    """Train or resume a run, and write its branch to `run_directory/models/`.

    Args:
        data_path: A data directory or a pack.
        base_bundle: Supplies the initial weights, and is the teacher if `teachers` is empty.

    Returns:
        The number of steps that the run has taken.
    """
    configure_process(thread_count)
    teachers = teachers or ([base_bundle] if base_bundle else [])
    if recipe.pseudo_label_weights and not teachers:
        raise TrainingError("model_labelled needs a bundle to label the photographs. Give --teacher or --from.")
    sampler, validation_examples = _load_training_data(recipe, data_path, teachers)
    trainer = create_trainer(recipe, run_directory, base_bundle)
    with ProgressReporter("Fitting, per cent", 100) as progress:

        def report_step(completed_fraction: float, loss: float) -> None:
            progress.set_completed(int(100 * completed_fraction), f"(step {trainer.step}, loss {loss:.3f})")

        trainer.run_training(sampler, time_limit_minutes and time_limit_minutes * 60, report_step)
    finalize_branch(trainer, sampler, validation_examples, recipe, run_directory)
    return trainer.step


def resample_posterior(
    run_directory: Path, data_path: Path, methods: Iterable[SamplingMethod], sample_count: int | None
) -> dict[SamplingMethod, Bundle]:
    """Return an exportable branch for each of `methods` that the run supports, cached in `run_directory/methods/`."""
    configure_process()
    recipe = load_finished_recipe(run_directory)
    sample_count = sample_count or recipe.sample_count
    bundles = {
        method: Bundle(run_directory / "methods" / f"{method}-{sample_count}")
        for method in methods
        if method in list_supported_methods(recipe)
    }
    missing_methods = [
        method for method, bundle in bundles.items() if not bundle.get_model_path(recipe.branch, "safetensors").exists()
    ]
    if not missing_methods:
        return bundles
    trainer = create_trainer(recipe, run_directory)
    sampler, validation_examples = _load_training_data(recipe, data_path, [Bundle(run_directory)])
    # The artery/vein model and quantisation take minutes each, and are the same for every method.
    overrides = {"sample_count": sample_count, "fit_artery_vein_model": False, "quantize_int8": False}
    with ProgressReporter("Sampling weights, methods", len(missing_methods)) as progress:
        for method in missing_methods:
            method_recipe = recipe.model_copy(update={"method": method, **overrides})
            finalize_branch(trainer, sampler, validation_examples, method_recipe, bundles[method].root)
            progress.advance()
    return bundles


def _load_training_data(
    recipe: Recipe, data_path: Path, teachers: Sequence[Bundle]
) -> tuple[PatchSampler, list[Example]]:
    """Return a sampler of the training examples, and the validation examples."""
    examples = list(prepare_examples(recipe, data_path) if data_path.is_dir() else read_pack(data_path, recipe))
    validation_examples = [example for example in examples if example.split == Split.VALIDATION]
    if not validation_examples:
        raise TrainingError("The validation split is empty, and calibration needs it. Add more patients.")
    training_examples = [example for example in examples if example.split == Split.TRAINING]
    annotated_labels = {
        label
        for example in training_examples
        for label, truth in example.ground_truth.items()
        if truth.mask is not None
    }
    if missing_labels := [label for label in recipe.network.labels if label not in annotated_labels]:
        raise TrainingError(
            f"No training photograph shows {', '.join(missing_labels)}, so the {recipe.branch} branch would learn"
            " never to predict it. Add masks of it, or the public dataset that has them."
        )
    if unlabelled_examples := [example for example in training_examples if not example.ground_truth]:
        training_examples = [example for example in training_examples if example.ground_truth]
        training_examples += generate_pseudo_labels(unlabelled_examples, recipe, teachers)
    return PatchSampler(training_examples, recipe), validation_examples
