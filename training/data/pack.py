"""Packs: a recipe's prepared examples in one small zip file, for training on a machine without the datasets.

A pack contains `index.json` (a PackIndex) and, for the example at index N, `N/pixels.jpg`, `N/inside.png` (the
field-of-view mask), and for each label optionally `N/LABEL.mask.png` and `N/LABEL.unsure.png` (the ignore mask).
"""

import io
import json
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel

from training.data.labelled_image import GroundTruth, Split
from training.data.preparation import Example
from training.errors import TrainingError
from training.recipe import Recipe

PACK_FORMAT_VERSION = 2
JPEG_QUALITIES = (97, 94, 90, 85, 78, 70)

INDEX_MEMBER = "index.json"
PIXELS_MEMBER = "{index}/pixels.jpg"
FOV_MASK_MEMBER = "{index}/inside.png"
MASK_MEMBER = "{index}/{label}.mask.png"
IGNORE_MASK_MEMBER = "{index}/{label}.unsure.png"


class PackEntry(BaseModel):
    name: str
    dataset: str
    split: Split
    labels: list[str]


class PackIndex(BaseModel):
    """The examples, and the recipe values that they depend on."""

    format_version: int = PACK_FORMAT_VERSION
    around: str
    diameter: int
    labels: tuple[str, ...]
    datasets: list[str]
    examples: list[PackEntry]

    def is_compatible_with(self, recipe: Recipe) -> bool:
        return (
            not recipe.view.selected
            and (self.around, self.diameter) == (recipe.view.around, recipe.view.diameter)
            and self.labels == recipe.network.labels
            and recipe.sampling_weights.keys() <= set(self.datasets)
        )


def write_pack(examples: list[Example], recipe: Recipe, path: Path, max_megabytes: int) -> int:
    """Write masks losslessly, and images at the highest JPEG quality that fits in `max_megabytes`.

    Returns:
        The JPEG quality used.
    """
    if recipe.view.bands != 3 or recipe.view.selected:
        raise TrainingError(
            "A pack stores RGB photographs, not cubes or selected bands. Copy the data directory instead."
        )
    members = {INDEX_MEMBER: _build_index(examples, recipe).model_dump_json().encode()}
    for index, example in enumerate(examples):
        members[FOV_MASK_MEMBER.format(index=index)] = _encode_image(example.fov_mask, "PNG")
        for label, truth in example.ground_truth.items():
            for member, mask in ((MASK_MEMBER, truth.mask), (IGNORE_MASK_MEMBER, truth.ignore_mask)):
                if mask is not None:
                    members[member.format(index=index, label=label)] = _encode_image(mask, "PNG")
    for quality in JPEG_QUALITIES:
        for index, example in enumerate(examples):
            jpeg_bytes = _encode_image(example.pixels, "JPEG", quality=quality, subsampling=0)
            members[PIXELS_MEMBER.format(index=index)] = jpeg_bytes
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        if buffer.tell() < max_megabytes * 10**6:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(buffer.getvalue())
            return quality
    raise TrainingError(f"The recipe's data exceeds {max_megabytes} MB. Pack fewer datasets, or raise --megabytes.")


def read_pack(path: Path, recipe: Recipe) -> Iterator[Example]:
    """Yield the pack's examples of the recipe's datasets.

    Raises:
        TrainingError: `path` is not a pack, has a newer format, or was written for an incompatible recipe.
    """
    if not zipfile.is_zipfile(path):
        raise TrainingError(f"{path} is neither a data directory nor a pack from `fundus-train pack`.")
    with zipfile.ZipFile(path) as archive:
        pack_index = _parse_index(archive.read(INDEX_MEMBER), path)
        if not pack_index.is_compatible_with(recipe):
            raise TrainingError(
                f"{path} was packed for another view, labels or datasets. Pack it again with this recipe."
            )
        member_names = set(archive.namelist())

        def read_array(name: str) -> np.ndarray:
            return np.asarray(Image.open(io.BytesIO(archive.read(name))))

        def read_ground_truth(index: int, label: str) -> GroundTruth:
            names = (member.format(index=index, label=label) for member in (MASK_MEMBER, IGNORE_MASK_MEMBER))
            return GroundTruth(*(read_array(name) if name in member_names else None for name in names))

        def read_example(index: int) -> Example:
            entry = pack_index.examples[index]
            return Example(
                name=entry.name,
                dataset=entry.dataset,
                split=entry.split,
                pixels=read_array(PIXELS_MEMBER.format(index=index)),
                fov_mask=read_array(FOV_MASK_MEMBER.format(index=index)),
                ground_truth={label: read_ground_truth(index, label) for label in entry.labels},
            )

        indices = [index for index, entry in enumerate(pack_index.examples) if entry.dataset in recipe.sampling_weights]
        with ThreadPoolExecutor() as pool:
            yield from pool.map(read_example, indices)


def _build_index(examples: list[Example], recipe: Recipe) -> PackIndex:
    return PackIndex(
        around=recipe.view.around,
        diameter=recipe.view.diameter,
        labels=recipe.network.labels,
        datasets=sorted(recipe.sampling_weights),
        examples=[
            PackEntry(name=example.name, dataset=example.dataset, split=example.split, labels=[*example.ground_truth])
            for example in examples
        ],
    )


def _parse_index(content: bytes, path: Path) -> PackIndex:
    document = json.loads(content)
    if "format_version" not in document:
        return _migrate_version_1(document)
    if document["format_version"] > PACK_FORMAT_VERSION:
        raise TrainingError(
            f"{path} has pack format {document['format_version']}, but this release reads up to"
            f" {PACK_FORMAT_VERSION}. Upgrade fundusd."
        )
    return PackIndex.model_validate(document)


def _migrate_version_1(document: dict[str, Any]) -> PackIndex:
    """Convert the index that fundusd 0.1.0 wrote, which has positional lists and no `format_version`."""
    view, labels, datasets = document["for"]
    entries = [
        PackEntry(name=name, dataset=dataset, split=split, labels=example_labels)
        for name, dataset, split, example_labels in document["examples"]
    ]
    return PackIndex(
        around=view["around"], diameter=view["diameter"], labels=labels, datasets=datasets, examples=entries
    )


def _encode_image(array: np.ndarray, image_format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, image_format, optimize=True, **options)
    return buffer.getvalue()
