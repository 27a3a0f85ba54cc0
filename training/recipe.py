"""Recipes: the TOML files that configure the training of one bundle branch.

Where a field has an alias, the alias is its key in recipe files and checkpoints.
"""

import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from monai_bundle.manifest import ArchitectureConfig, SamplingMethod
from monai_bundle.structures import ARTERY, VEIN, VESSEL
from monai_bundle.transforms.normalization import PreprocessingConfig
from training.classifier_recipe import ClassifierRecipe
from training.errors import TrainingError

BUILTIN_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
UNMERGED_TABLE_KEYS = {"data", "model_labelled"}
"""Tables keyed by dataset name. A recipe that `extends` another replaces these tables instead of merging them."""
PSEUDO_LABEL_SUFFIX = ", model-labelled"
"""Appended to a dataset name to distinguish its pseudo-labelled examples. Stored in packs."""


class RecipeSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, use_attribute_docstrings=True)


class PatchConfig(RecipeSection):
    """Patch sampling and augmentation: the `patches` and `fine_tuning` tables."""

    size: int = Field(multiple_of=16, ge=32)
    """Patch width and height, in network input pixels."""
    batch_size: PositiveInt = Field(4, alias="batch")
    """Patches per optimiser step."""
    foreground_fraction: float = Field(0.7, alias="near_label")
    """Fraction of patches centred on an annotated pixel. The others are drawn uniformly from the field of view."""
    hard_example_fractions: tuple[float, float] = Field((0.65, 0.3), alias="on_mistakes")
    """Fraction of patches centred on a mined error: for datasets without annotated pixels, and for those with."""
    jitter: float = 0.35
    """Maximum random offset of the patch centre, as a fraction of `size`."""
    centred: bool = False
    """Centre every patch on the image. Overrides `near_label`."""
    zoom: tuple[float, float] = (0.8, 1.25)
    """Minimum and maximum scale factor."""
    max_rotation_degrees: float = Field(180, alias="rotation")
    """Maximum rotation in either direction, in degrees."""
    right_angles: bool = False
    """Rotate by multiples of 90 degrees only. Overrides `rotation`."""
    oversample: bool = False
    """Weight the choice of image, and of patch centre within it, by the logarithm of the annotated pixel count."""
    photometric_augmentation: bool = Field(True, alias="cameras")
    """Randomise colour, contrast, sharpness, noise and JPEG compression, to simulate other cameras."""
    max_blur_sigma: float = Field(1.5, alias="blur")
    """Maximum standard deviation of the Gaussian blur, in network input pixels."""
    low_resolution_fraction: float = Field(0, alias="coarse")
    """Fraction of patches that are downsampled, compressed and upsampled, to simulate a low-resolution camera."""
    glare_fraction: float = Field(0, alias="glare")
    """Fraction of patches that get reflections, a saturated red channel or a field-of-view edge."""
    copy_paste_fraction: float = Field(0, alias="paste")
    """Fraction of patches from images without annotated pixels onto which another image's structures are pasted."""
    narrow_field_fraction: float = Field(0, alias="narrow_field")
    """Fraction of patches masked by a circular aperture, to simulate a narrow field of view."""
    max_pinch_strength: float = Field(0, alias="pinch")
    """Maximum strength of a radial warp about the image centre, which makes small optic cups from large ones."""


class ScheduleConfig(RecipeSection):
    """Optimiser and learning-rate schedule: the `schedule` table. Progress runs from 0 to 1."""

    steps: PositiveInt
    """Number of optimiser steps. `--minutes` may reduce it."""
    optimiser: Literal["adamw", "adadelta"] = "adamw"
    """The optimisation algorithm."""
    encoder_learning_rate: PositiveFloat = Field(6e-4, alias="encoder_rate")
    """Peak learning rate of the encoder."""
    decoder_learning_rate: PositiveFloat = Field(4e-3, alias="decoder_rate")
    """Peak learning rate of the decoder and the head."""
    weight_decay: float = 0.02
    """The optimiser's weight decay."""
    frozen_modules: tuple[str, ...] = Field((), alias="frozen")
    """Encoder modules that are not trained. Freezing the first, high-resolution layers makes a step much cheaper."""
    swa_start: float = Field(0.8, gt=0, lt=1, alias="averaging_from")
    """Progress, from 0 to 1, from which the learning rate is constant and SWA and SWAG snapshots are collected."""
    swa_learning_rate_factor: float = Field(0.15, alias="averaging_rate")
    """The constant learning rate, as a fraction of the peak."""
    snapshot_count: int = Field(20, ge=2, alias="snapshots")
    """Number of SWA and SWAG snapshots."""
    fine_tuning_start: float = Field(0.8, alias="fine_tuning_from")
    """Progress, from 0 to 1, from which the `fine_tuning` table replaces `patches`."""
    mining_points: tuple[float, ...] = Field((), alias="search_at")
    """Progress values, from 0 to 1, at which hard examples are mined from the training images."""


class Recipe(RecipeSection):
    """The complete training configuration of one branch."""

    branch: str = Field(pattern=r"^[a-z]+$")
    """Name of the bundle branch that is trained."""
    seed: int = 0
    """Seed of the initial weights, the patch sampler and the weight samples."""
    pretrained: str | None = "timm/densenet121.tv_in1k"
    """Hugging Face model or .safetensors file that initialises the encoder. Empty for random initialisation."""
    view: PreprocessingConfig
    """Crop, input size and normalisation."""
    network: ArchitectureConfig
    """Labels and network architecture."""
    dataset_weights: dict[str, PositiveFloat] = Field(alias="data")
    """Sampling weight of each dataset."""
    pseudo_label_weights: dict[str, PositiveFloat] = Field({}, alias="model_labelled")
    """Sampling weight of each dataset's training images that have none of the labels. Teachers pseudo-label them."""
    patches: PatchConfig
    """Patch sampling and augmentation."""
    fine_tuning: PatchConfig | None = None
    """Replaces `patches` from `schedule.fine_tuning_from`. If unset, `patches` applies throughout."""
    schedule: ScheduleConfig
    """Optimiser and learning-rate schedule."""
    positive_weight: PositiveFloat = 1
    """Weight of positive pixels in the cross-entropy loss."""
    dice_weight: float = 1
    """Weight of the Dice loss."""
    noise_sample_count: int = Field(0, ge=0, alias="noise_samples")
    """Monte Carlo samples for the aleatoric loss. 0 selects the closed-form approximation."""
    method: SamplingMethod = "swag-head"
    """How weight samples are drawn from the posterior."""
    sample_count: int = Field(6, ge=2, le=200, multiple_of=2, alias="samples")
    """Number of weight samples in the bundle. SWAG draws them in antithetic pairs."""
    swag_head_scale: PositiveFloat = Field(1, alias="head_spread")
    """Scales the deviations of "swag-head". Unscaled, they are below the uint8 resolution of the uncertainty maps."""
    collect_full_swag: bool = Field(False, alias="every_method")
    """Collect the covariance of all weights whatever the `method`, so that the run can be resampled with SWAG."""
    calibrated: bool = True
    """Fit Platt scaling and thresholds on the validation split."""
    fit_artery_vein_model: bool = Field(False, alias="tree")
    """Also fit the graph model that classifies artery against vein over the whole vessel tree."""
    quantize_int8: bool = Field(False, alias="eight_bits")
    """Record the activation ranges for int8 inference on a CPU. `benchmarks.precision` measures the accuracy loss."""

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        band_count = len(self.view.selected) or self.view.bands
        if band_count != self.network.bands:
            raise ValueError(f"the view gives {band_count} bands, but network.bands is {self.network.bands}")
        if self.fit_artery_vein_model and not {ARTERY.label, VEIN.label, VESSEL} <= set(self.network.labels):
            raise ValueError("tree = true needs artery, vein and vessel in network.labels")
        if self.pseudo_label_weights and self.view.around != "field":
            raise ValueError('model_labelled needs view.around = "field"')
        if "dropout" in self.method and not self.network.dropout:
            raise ValueError(f'method = "{self.method}" needs network.dropout above 0')
        patch_configs = [config for config in (self.patches, self.fine_tuning) if config]
        if self.network.bands != 3 and any(config.photometric_augmentation for config in patch_configs):
            raise ValueError(f"network.bands = {self.network.bands} needs cameras = false, since it is not RGB")
        return self

    @property
    def needs_full_covariance(self) -> bool:
        """Whether training must collect the SWAG covariance of all weights, and not only of the head."""
        return self.collect_full_swag or self.method in ("swag", "swag-diagonal")

    @property
    def sampling_weights(self) -> dict[str, float]:
        """The weights of annotated and pseudo-labelled datasets, keyed by `Example.dataset`."""
        pseudo_labelled = {name + PSEUDO_LABEL_SUFFIX: weight for name, weight in self.pseudo_label_weights.items()}
        return self.dataset_weights | pseudo_labelled

    def get_patch_config(self, progress: float) -> PatchConfig:
        """Return the patch configuration that applies at `progress`, which runs from 0 to 1."""
        return self.fine_tuning if self.fine_tuning and progress >= self.schedule.fine_tuning_start else self.patches


def load_recipe(name: str) -> Recipe:
    """Load the recipe of a segmentation branch. `name` is as for `load_any_recipe`."""
    recipe = load_any_recipe(name)
    if isinstance(recipe, ClassifierRecipe):
        raise TrainingError(f"{name} is a classifier's recipe. This command needs a segmentation branch's.")
    return recipe


def load_any_recipe(name: str) -> Recipe | ClassifierRecipe:
    """Load and validate a recipe. `name` is the path of a .toml file, or the name of a built-in recipe."""
    table = _read_recipe_table(name, Path(), ())
    try:
        return ClassifierRecipe.model_validate(table) if "classifier" in table else Recipe.model_validate(table)
    except ValidationError as error:
        messages = "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
        raise TrainingError(f"{name}: {messages}") from error


def _read_recipe_table(name: str, base_directory: Path, extending_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Read a recipe's TOML, and fill in omitted keys, also within tables, from the recipe that it `extends`."""
    path = (base_directory / name if name.endswith(".toml") else BUILTIN_RECIPE_DIRECTORY / f"{name}.toml").resolve()
    if path in extending_paths:
        raise TrainingError(f"{path} extends itself.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError as error:
        builtin_names = ", ".join(sorted(recipe_path.stem for recipe_path in BUILTIN_RECIPE_DIRECTORY.glob("*.toml")))
        raise TrainingError(f'There is no recipe "{name}". Give a .toml file or one of: {builtin_names}.') from error
    except ValueError as error:
        raise TrainingError(f"{path}: {error}") from error
    if "extends" not in table:
        return table
    parent_table = _read_recipe_table(str(table.pop("extends")), path.parent, (*extending_paths, path))
    merged_tables = {
        key: parent_table[key] | value
        for key, value in table.items()
        if key not in UNMERGED_TABLE_KEYS and isinstance(value, dict) and isinstance(parent_table.get(key), dict)
    }
    return parent_table | table | merged_tables
