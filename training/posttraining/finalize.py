"""Convert a finished training run to a bundle branch."""

from pathlib import Path

import torch
from safetensors.torch import save

from monai_bundle.manifest import BranchConfig, Bundle, LabelCalibration
from training.data.patch_sampler import PatchSampler
from training.data.preparation import Example
from training.engine.trainer import Trainer
from training.posttraining.artery_vein import fit_artery_vein_model, generate_graph_samples
from training.posttraining.label_calibration import calibrate_labels
from training.posttraining.posterior_sampling import iterate_final_images, sample_posterior
from training.posttraining.quantization import measure_input_ranges
from training.recipe import Recipe

QUANTIZATION_BATCH_COUNT = 60
MIN_ARTERY_VEIN_IMAGE_COUNT = 30
"""With fewer training images, the branch keeps the base bundle's artery/vein model, if there is one."""


def finalize_branch(
    trainer: Trainer, sampler: PatchSampler, validation_examples: list[Example], recipe: Recipe, output_directory: Path
) -> None:
    """Sample the weights, calibrate them, and write the branch to `output_directory/models/`.

    Args:
        recipe: The trainer's recipe, or a copy with another method, sample count or post-training options.
    """
    ensemble = sample_posterior(trainer, sampler, recipe.method, recipe.sample_count)
    # float16 halves the file size. Rounding precedes calibration, so that the stored weights are the calibrated ones.
    tensors = {
        name: tensor.half() if tensor.ndim > 1 else tensor.clone() for name, tensor in ensemble.state_dict().items()
    }
    ensemble.load_state_dict(tensors)
    ensemble.to(trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if recipe.quantize_int8:
        tensors |= measure_input_ranges(ensemble, iterate_final_images(trainer, sampler, QUANTIZATION_BATCH_COUNT))
    if recipe.calibrated:
        calibration = calibrate_labels(ensemble, validation_examples, recipe)
    else:
        calibration = dict.fromkeys(recipe.network.labels, LabelCalibration())
    branch_config = BranchConfig(
        view=recipe.view,
        network=recipe.network,
        sample_count=len(ensemble.heads),
        method=recipe.method,
        step_count=trainer.base_step_count + trainer.step,
        calibration=calibration,
    )
    if recipe.fit_artery_vein_model:
        graph_samples = list(generate_graph_samples(ensemble, branch_config, sampler))
        artery_vein_model = trainer.base_artery_vein_model
        if len(graph_samples) >= MIN_ARTERY_VEIN_IMAGE_COUNT:
            artery_vein_model = fit_artery_vein_model(graph_samples, recipe.seed)
        branch_config = branch_config.model_copy(update={"artery_vein_model": artery_vein_model})
    bundle = Bundle(output_directory)
    write_branch_config(bundle, recipe.branch, branch_config)
    bundle.get_model_path(recipe.branch, "safetensors").write_bytes(save(tensors))


def write_branch_config(bundle: Bundle, branch_name: str, branch_config: BranchConfig) -> None:
    """Write `models/BRANCH.json`."""
    path = bundle.get_model_path(branch_name, "json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(branch_config.model_dump_json() + "\n")
