"""The files of a bundle directory and their JSON schemas. This module does not import torch.

Field aliases are the keys of the released bundle and recipe formats.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from monai_bundle.array_types import Float32Array
from monai_bundle.errors import BundleError
from monai_bundle.state_dict import read_state_dict
from monai_bundle.transforms.normalization import PreprocessingConfig

SHIPPED = Path(__file__).parent
"""The root of the bundle installed with the package. The `inference.json` of a 0.1.0 bundle imports this name."""
BUNDLE_DIRECTORIES = ("configs", "docs", "models")
LICENSE_PATHS = ("LICENSE", "docs/data_license.txt")
WORKFLOW_CONFIG_PATHS = ("configs/inference.json", "configs/train.json", "configs/evaluate.json")
GRAPH_CHECKSUMS_FILE_NAME = "graphs.sha256"
"""Written to the root of a bundle when a site installs it."""
SEGMENTATION_BRANCHES = ("vessels", "disc", "lesions")
"""The branches whose outputs become masks. `models/model.pt` has their weights."""
ACTIVATION_RANGE_SUFFIX = ".range"
"""Appended to a convolution's weight key, it names the minimum, maximum and mean of each input channel."""
CLASSIFIER_HEADS_KEY = "heads"

type SamplingMethod = Literal["single", "dropout", "swa", "swa-dropout", "swag-diagonal", "swag", "swag-head"]
"""The method that draws the weight samples. `docs/how-to/reproduce-papers.md` describes each."""


class PlattParameters(NamedTuple):
    """An affine transform of a probability's logit. It is serialised as [scale, bias]."""

    scale: float = 1
    bias: float = 0


IDENTITY_CALIBRATION = PlattParameters()


@dataclass(frozen=True)
class ArchitectureConfig:
    """The network of one branch: the `network` table of a recipe and of `models/<branch>.json`."""

    labels: tuple[str, ...]
    """The names of the output labels, in channel order."""
    depths: tuple[int, ...] = (6, 12, 8)
    """Layers in each encoder block. The default backbone has three blocks; DenseNet-121 starts with 6 and 12."""
    use_fc_densenet: Annotated[bool, Field(alias="published")] = False
    """Use the papers' FC-DenseNet backbone instead of the default one."""
    is_teacher: Annotated[bool, Field(alias="teacher")] = False
    """Use a ConvNeXt encoder and a decoder of twice the width. This is too slow for deployment."""
    growth: int = 32
    """The number of channels that each dense layer adds."""
    dropout: float = 0
    """The channel dropout rate of the dense layers."""
    bands: int = 3
    """Input channels after band selection. A learnt 1x1 convolution reduces any other number to 3."""
    has_union_label: Annotated[bool, Field(alias="union")] = False
    """Derive the third of three labels as the union of the first two, with no output channel of its own."""

    def __post_init__(self) -> None:
        if not self.use_fc_densenet and len(self.depths) != 3:
            raise ValueError(f"the default backbone needs three depths, not {len(self.depths)}")
        if self.has_union_label and len(self.labels) != 3:
            raise ValueError(f"a union needs three labels, not {len(self.labels)}")


class _BundleRecord(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class LabelCalibration(_BundleRecord):
    """The parameters that convert one label's logit into a probability and a mask."""

    scale: float = 1
    bias: float = 0
    threshold: float = 0.5
    region_peak_threshold: Annotated[float, Field(alias="peak")] = 0
    """A connected region is retained only if its maximum probability reaches this value."""
    image_threshold: Annotated[float, Field(alias="telling")] = 0
    """An image has lesion masks only if some label's maximum probability reaches this value. Few healthy eyes do."""


class ArteryVeinModel(_BundleRecord):
    """The weight matrices of the two perceptrons in `postprocessing.artery_vein`."""

    node_layers: Annotated[list[list[list[float]]], Field(alias="points")]
    edge_layers: Annotated[list[list[list[float]]], Field(alias="pairs")]


class BranchConfig(_BundleRecord):
    """`models/<branch>.json`. A branch is one Dense-FCN with its own crop, weights and ONNX graph."""

    view: PreprocessingConfig
    network: ArchitectureConfig
    sample_count: Annotated[int, Field(alias="samples")]
    method: SamplingMethod = "swag-head"
    step_count: Annotated[int, Field(alias="steps")]
    """The number of training steps."""
    calibration: dict[str, LabelCalibration]
    artery_vein_model: Annotated[ArteryVeinModel | None, Field(alias="tree")] = None
    error_calibration: Annotated[PlattParameters, Field(alias="error_curve")] = IDENTITY_CALIBRATION
    """Calibrates the probability that the mask is wrong."""
    diseased_calibration: Annotated[PlattParameters, Field(alias="diseased_curve")] = IDENTITY_CALIBRATION
    """Calibrates lesion probabilities in an eye with many lesions, where a faint candidate is more likely real."""
    high_resolution_calibration: Annotated[PlattParameters, Field(alias="fine_curve")] = IDENTITY_CALIBRATION
    """Calibrates vessel probabilities on a finer source. A grid pixel's value is the fraction of it that is vessel."""
    cup_to_disc_interval: Annotated[tuple[float, float] | None, Field(exclude_if=lambda bounds: not bounds)] = None
    """Added to the disc branch's cup-to-disc ratio, these bound a 90% prediction interval for an expert's ratio."""

    def build_calibration_table(self) -> Float32Array:
        """Return the scale, bias and threshold of each label, with shape (3, labels)."""
        rows = [self.calibration[label] for label in self.network.labels]
        return np.array([[row.scale, row.bias, row.threshold] for row in rows], np.float32).T.copy()


class ClassifierConfig(_BundleRecord):
    """`models/classifiers/<name>.json`: one member of the ensemble of image-level classifiers."""

    architecture: str
    around: Literal["field", "disc"]
    size: int
    labels: tuple[str, ...]
    step_count: Annotated[int, Field(alias="steps")]


@dataclass(frozen=True)
class Bundle:
    """A bundle directory. Its files are read on first use."""

    root: Path = SHIPPED

    def get_model_path(self, name: str, suffix: str) -> Path:
        return self.root / "models" / f"{name}.{suffix}"

    @property
    def model_file_path(self) -> Path:
        return self.get_model_path("model", "pt")

    def read_branch_weights(self, name: str) -> dict[str, np.ndarray]:
        """Return a branch's tensors and activation ranges.

        They are in `models/NAME.safetensors` if that exists, as in a run or a 0.1.0 bundle, or else in `model.pt`.
        """
        path = self.get_model_path(name, "safetensors")
        with self.translate_load_errors(name):
            return load_file(path) if path.exists() else read_state_dict(self.model_file_path, f"{name}.")

    def get_classifier_path(self, name: str, suffix: str) -> Path:
        return self.root / "models" / "classifiers" / f"{name}.{suffix}"

    def read_classifier_heads(self, name: str) -> Float32Array:
        """Return a classifier's SWAG samples of its linear head, with shape (samples, labels, features + 1)."""
        with self.translate_load_errors(name), safe_open(self.get_classifier_path(name, "safetensors"), "np") as file:
            return np.asarray(file.get_tensor(CLASSIFIER_HEADS_KEY), np.float32)

    @contextmanager
    def translate_load_errors(self, name: str) -> Iterator[None]:
        """Raise BundleError for truncated or mismatched weights, so that no photograph is marked as failed."""
        try:
            yield
        except (FileNotFoundError, KeyError, RuntimeError, SafetensorError, ValueError) as error:
            raise BundleError(f'The "{name}" model in {self.root} is damaged. Install the bundle again.') from error

    @cached_property
    def branches(self) -> dict[str, BranchConfig]:
        names = {path.stem for path in (self.root / "models").glob("*.safetensors")}
        if self.model_file_path.exists():
            names.update(SEGMENTATION_BRANCHES)
        if not names:
            raise BundleError(f"{self.root} is not a bundle: it has no models/model.pt or models/*.safetensors.")
        try:
            return {
                name: BranchConfig.model_validate_json(self.get_model_path(name, "json").read_bytes())
                for name in sorted(names)
            }
        except (OSError, ValueError) as error:
            raise BundleError(f"The bundle in {self.root} is damaged: {error}") from error

    @cached_property
    def classifiers(self) -> dict[str, ClassifierConfig]:
        """The ensemble's members by name. It is empty for a bundle that only segments."""
        paths = sorted((self.root / "models" / "classifiers").glob("*.json"))
        with self.translate_load_errors("classifiers"):
            return {path.stem: ClassifierConfig.model_validate_json(path.read_bytes()) for path in paths}

    @cached_property
    def version(self) -> str:
        """The first 12 hexadecimal digits of a SHA-256 digest of the weights and JSON files in `models`.

        Calibrations name it, so its input must not change. It omits the ONNX graphs, which are verified instead.
        """
        self._verify_graphs()
        digest = hashlib.sha256(" ".join(self.branches).encode())
        for path in sorted((self.root / "models").rglob("*")):
            if path.suffix in (".pt", ".safetensors", ".json", ".npy"):
                digest.update(path.read_bytes())
        return digest.hexdigest()[:12]

    def copy_files(self, output_directory: Path) -> None:
        """Copy BUNDLE_DIRECTORIES and LICENSE_PATHS into `output_directory`, overwriting existing files.

        A 0.1.0 bundle has no licence files. Its copy gets the shipped ones, which cover the datasets of that release.
        """
        for name in BUNDLE_DIRECTORIES:
            if (self.root / name).exists():
                shutil.copytree(
                    self.root / name, output_directory / name, copy_function=shutil.copyfile, dirs_exist_ok=True
                )
        # These files of a bundle that is overwritten would take precedence over the copied weights, or outlive them.
        weight_paths = [self.get_model_path(name, "safetensors") for name in SEGMENTATION_BRANCHES]
        for path in (*weight_paths, self.model_file_path):
            if not path.exists():
                (output_directory / path.relative_to(self.root)).unlink(missing_ok=True)
        for license_path in LICENSE_PATHS:
            source_root = self.root if (self.root / license_path).exists() else SHIPPED
            (output_directory / license_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_root / license_path, output_directory / license_path)

    def format_graph_checksums(self) -> str:
        """Return the SHA-256 of each ONNX graph, in the format of `sha256sum`."""
        paths = sorted((self.root / "models").rglob("*.onnx"))
        return "".join(
            f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(self.root)}\n" for path in paths
        )

    def _verify_graphs(self) -> None:
        path = self.root / GRAPH_CHECKSUMS_FILE_NAME
        if path.exists() and path.read_bytes() != self.format_graph_checksums().encode():
            raise BundleError(f"An ONNX graph in {self.root} is damaged. Install the bundle again.")


def resolve_bundle(root: Path | None) -> Bundle:
    """Return the bundle in `root`, or the shipped bundle if `root` is None."""
    return Bundle(root or SHIPPED)
