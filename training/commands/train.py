"""The commands that produce a bundle: `fit`, `tune`, `pack` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from monai_bundle.manifest import SHIPPED, Bundle
from training.classifier_recipe import ClassifierRecipe
from training.commands.options import DataDirectoryOption
from training.data.pack import write_pack
from training.data.preparation import prepare_examples
from training.recipe import load_any_recipe, load_recipe

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A .toml file, or a built-in recipe's name.")]
BaseBundleOption = Annotated[
    Path, typer.Option("--base", help="Bundle to copy and modify. Default: the shipped bundle.", show_default=False)
]


def fit_recipe(
    recipe_name: RecipeArgument,
    data_path: Annotated[
        Path, typer.Option("--data", help="Directory that contains the datasets, or a pack.", exists=True)
    ],
    run_directory: Annotated[Path, typer.Option("--out", help="Run directory. An existing run is resumed.")],
    time_limit_minutes: Annotated[
        float | None, typer.Option("--minutes", min=0.001, help="Shorten the schedule to end within this time.")
    ] = None,
    base_directory: Annotated[Path | None, typer.Option("--from", help="Start from this bundle's weights.")] = None,
    teacher_directories: Annotated[
        list[Path] | None,
        typer.Option("--teacher", help="Bundle or run that labels the model_labelled data. Default: --from."),
    ] = None,
    thread_count: Annotated[
        int | None, typer.Option("--threads", min=1, help="Number of CPU threads. Default: one per core.")
    ] = None,
) -> None:
    """Train one branch or classifier, and collect SWA and SWAG. Uses CUDA if there is a GPU."""
    from training.workflows.fit import fit_branch
    from training.workflows.fit_classifier import fit_classifier

    recipe = load_any_recipe(recipe_name)
    base_bundle = Bundle(base_directory) if base_directory else None
    if isinstance(recipe, ClassifierRecipe):
        name = recipe.classifier
        step_count = fit_classifier(
            recipe,
            data_path,
            run_directory,
            time_limit_minutes=time_limit_minutes,
            base_bundle=base_bundle,
            thread_count=thread_count,
        )
    else:
        name = recipe.branch
        step_count = fit_branch(
            recipe,
            data_path,
            run_directory,
            time_limit_minutes=time_limit_minutes,
            base_bundle=base_bundle,
            teachers=[Bundle(directory) for directory in teacher_directories or ()],
            thread_count=thread_count,
        )
    typer.echo(
        f"Fitted {name} in {step_count} steps. Next: fundus-train export {run_directory} --data DIR --out BUNDLE"
    )


def tune_bundle(
    site_dataset: Annotated[str, typer.Argument(metavar="SET", help="The site's dataset: a directory in --data.")],
    output_directory: Annotated[Path, typer.Option("--out", help="Bundle directory to write.")],
    data_directory: DataDirectoryOption = Path(),
    time_limit_minutes: Annotated[
        float, typer.Option("--minutes", min=0.001, help="Time limit for each branch that the dataset has masks for.")
    ] = 30,
    base_directory: BaseBundleOption = SHIPPED,
) -> None:
    """Fine-tune a bundle on a site's masks and grades, and compare it with its base on held-out patients."""
    from training.tuning.branch_head import BATCH_COUNT
    from training.workflows.fine_tune import BundleTuner

    tuner = BundleTuner(base_directory, data_directory / site_dataset, data_directory)
    for branch_name in tuner.branch_names:
        training = tuner.create_training(branch_name, BATCH_COUNT)
        training.run_training(time_limit_minutes * 60)
        tuner.add_training(training)
    comparison = tuner.write_bundle(output_directory)
    typer.echo(comparison.format_text())
    typer.echo(f"\nWrote bundle {comparison.tuned_version} to {output_directory}.")


def pack_examples(
    recipe_name: RecipeArgument,
    data_directory: DataDirectoryOption,
    output_path: Annotated[Path, typer.Option("--out", help="Zip file to write.")],
    max_megabytes: Annotated[int, typer.Option("--megabytes", min=1, help="Maximum size of the file.")] = 35,
) -> None:
    """Write a recipe's preprocessed training and validation data to one small file."""
    recipe = load_recipe(recipe_name)
    quality = write_pack(list(prepare_examples(recipe, data_directory)), recipe, output_path, max_megabytes)
    typer.echo(f"Wrote {output_path}: {output_path.stat().st_size / 1e6:.1f} MB, at JPEG quality {quality}.")


def export_runs(
    run_directories: Annotated[list[Path], typer.Argument(metavar="RUNS...", help="Directories of finished runs.")],
    data_directory: DataDirectoryOption,
    output_directory: Annotated[Path, typer.Option("--out", help="Bundle directory to write.")],
    base_directory: BaseBundleOption = SHIPPED,
    site_datasets: Annotated[
        list[str] | None, typer.Option("--site", help="A site dataset on which the maps are also calibrated.")
    ] = None,
) -> None:
    """Write a bundle from finished runs. A new lesion branch or classifier also refits the scores."""
    from training.workflows.export import export_bundle

    bundle = export_bundle(
        run_directories, Bundle(base_directory), data_directory, output_directory, site_datasets or ()
    )
    typer.echo(f"Wrote bundle {bundle.version} to {output_directory}.")
