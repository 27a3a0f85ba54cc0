"""Load a public or site dataset by name."""

from collections.abc import Iterable
from pathlib import Path

from monai_bundle.errors import SheetError
from training.data.image_files import read_image_size
from training.data.labelled_image import LabelledImage, Split
from training.data.public_datasets import PUBLIC_DATASET_READERS
from training.data.screening_datasets import SCREENING_DATASET_READERS
from training.data.site_datasets import read_site_dataset
from training.errors import TrainingError


def load_dataset(data_directory: Path, dataset_name: str) -> list[LabelledImage]:
    """List every image of `data_directory / dataset_name`.

    Raises:
        TrainingError: The dataset is missing or empty, a file is missing, or a mask's size differs from its image's.
    """
    directory = data_directory / dataset_name
    if not list_present_datasets(data_directory, [dataset_name]):
        raise TrainingError(f'There is no dataset "{dataset_name}": {directory} is not a directory.')
    read_dataset = (PUBLIC_DATASET_READERS | SCREENING_DATASET_READERS).get(dataset_name, read_site_dataset)
    try:
        images = list(read_dataset(directory))
        for image in images:
            _validate_files(image)
    except (OSError, SheetError) as error:
        raise TrainingError(f'Dataset "{dataset_name}" cannot be read: {error}') from error
    if not images:
        raise TrainingError(f'Dataset "{dataset_name}" contains no labelled photographs.')
    return images


def list_present_datasets(data_directory: Path, dataset_names: Iterable[str]) -> list[str]:
    """Return those of `dataset_names` that have a directory in `data_directory`."""
    return [
        name
        for name in dataset_names
        if (data_directory / name).is_dir()
        or (name in SCREENING_DATASET_READERS and any(data_directory.glob(f"*{name}*/")))
    ]


def load_split(data_directory: Path, dataset_name: str, split: Split) -> list[LabelledImage]:
    """List the images of one split, and raise TrainingError if there are none."""
    images = [image for image in load_dataset(data_directory, dataset_name) if image.split == split]
    if not images:
        raise TrainingError(f'Dataset "{dataset_name}" has no {split} photographs.')
    return images


def _validate_files(image: LabelledImage) -> None:
    if not image.image_path.is_file():
        raise TrainingError(f"{image.image_path} is missing.")
    for mask_path in image.mask_paths:
        mask_size = read_image_size(mask_path)
        expected_size = read_image_size(image.image_path)
        if mask_size != expected_size:
            raise TrainingError(f"{mask_path} is {mask_size} pixels, but its photograph is {expected_size}.")
