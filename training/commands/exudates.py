"""The `fundus-train exudates` commands. Imports are lazy, so that `detect` loads no scikit-learn or network."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from monai_bundle.manifest import SHIPPED, Bundle
from training.commands.options import BundleDirectoryOption, DataDirectoryOption, SplitOption
from training.data.labelled_image import Split, encode_mask
from training.errors import TrainingError
from training.research.exudates.classifiers import SHIPPED_CLASSIFIERS_PATH, ClassifierType

app = typer.Typer(help="The fuzzy exudate detector of Araújo et al.", no_args_is_help=True)

ClassifierPathOption = Annotated[
    Path, typer.Option("--classifier", help="A file written by `fit`. Default: the shipped one.", show_default=False)
]


@app.command("fit")
def fit_classifiers(
    data_directory: DataDirectoryOption,
    output_path: Annotated[Path, typer.Option("--out", help="The safetensors file to write.", dir_okay=False)],
    as_published: Annotated[bool, typer.Option("--as-published", help="Follow the paper exactly.")] = False,
) -> None:
    """Fit the MLP, the RBF network and the SVM on IDRiD's training split."""
    from training.research.exudates.detector import save_detector
    from training.research.exudates.fitting import fit_detector
    from training.research.exudates.training_samples import extract_training_samples

    _create_output_directory(output_path.parent)
    samples = list(extract_training_samples(data_directory, as_published=as_published))
    save_detector(fit_detector(samples, as_published=as_published), output_path)
    next_command = f"fundus-train exudates evaluate --data {data_directory} --classifier {output_path}"
    typer.echo(f"Wrote {output_path}. Next: {next_command}")


@app.command("detect")
def detect_exudates(
    input_paths: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Photographs, or directories of them.", readable=False)
    ],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory for the masks.", file_okay=False)],
    classifier_path: ClassifierPathOption = SHIPPED_CLASSIFIERS_PATH,
) -> None:
    """Write each photograph's exudate mask to OUT/<name>.png. If a file fails, continue and exit with status 1."""
    from PIL import Image

    from training.research.exudates.detector import load_detector
    from training.research.exudates.image_files import assign_mask_paths, read_photograph

    detector = load_detector(classifier_path)
    mask_paths = assign_mask_paths(input_paths, output_directory)
    _create_output_directory(output_directory)
    has_failed = False
    for image_path, mask_path in mask_paths.items():
        try:
            # A stale mask must not be mistaken for the result of a photograph that fails now.
            mask_path.unlink(missing_ok=True)
            mask = detector.detect_exudates(read_photograph(image_path))
            Image.fromarray(encode_mask(mask)).save(mask_path, compress_level=1)
        except (TrainingError, OSError) as error:
            typer.echo(f"{image_path} has no mask. {error}", err=True)
            has_failed = True
        else:
            typer.echo(f"{image_path} -> {mask_path}: {mask.sum()} pixels of exudate")
    raise typer.Exit(int(has_failed))


@app.command("evaluate")
def evaluate_detector(
    data_directory: DataDirectoryOption,
    classifier_path: ClassifierPathOption = SHIPPED_CLASSIFIERS_PATH,
    split: SplitOption = Split.TEST,
    bundle_directory: BundleDirectoryOption = SHIPPED,
    include_network: Annotated[
        bool, typer.Option("--network/--no-network", help="Also evaluate the bundle's network on the same regions.")
    ] = True,
) -> None:
    """Print the paper's region metrics on IDRiD, beside the published values and the network's."""
    from monai_bundle.backends.factory import create_backend
    from monai_bundle.inference.segmenter import Segmenter
    from training.research.exudates.detector import load_detector
    from training.research.exudates.evaluation import PUBLISHED_RESULTS, compare_detected_areas, evaluate_regions

    detector = load_detector(classifier_path)
    segmenter = Segmenter(bundle := Bundle(bundle_directory), create_backend(bundle)) if include_network else None
    counts_by_method, areas = evaluate_regions(data_directory, split, detector, segmenter)
    mlp_counts = counts_by_method[ClassifierType.MLP]
    title = (
        f"IDRiD, {split}: {mlp_counts.true_positives + mlp_counts.false_negatives} exudate regions, "
        f"{mlp_counts.false_positives + mlp_counts.true_negatives} others, {mlp_counts.annotations} marks"
    )
    table = Table("per cent", *mlp_counts.compute_metrics(), title=title, caption="Paper: on DIARETDB1")
    for method, counts in counts_by_method.items():
        table.add_row(method, *map(_format_percentage, counts.compute_metrics().values()))
    for classifier_type, fractions in PUBLISHED_RESULTS.items():
        table.add_row(f"paper's {classifier_type}", *map(_format_percentage, fractions))
    Console().print(table)
    for comparison in compare_detected_areas(data_directory, split, detector, areas):
        sample_sizes = f"{len(comparison.diseased_areas)} against {len(comparison.healthy_areas)} healthy"
        typer.echo(f"AUC of the MLP's detected area, {comparison.title} ({sample_sizes}): {comparison.auc:.3f}")


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.2f}"


def _create_output_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TrainingError(
            f"Directory {directory} cannot be created: {error.strerror}. Choose another --out."
        ) from error
