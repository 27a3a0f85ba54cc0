"""The entry point of `fundus-train`."""

import logging
import sys

import typer

from monai_bundle.errors import BundleError
from training.commands import evaluate, exudates, papers, spectral, train
from training.errors import TrainingError

TRAIN_EXTRA_MODULES = ("huggingface_hub", "onnx", "sklearn", "spectral", "torch")
"""The commands import these only when they run."""

app = typer.Typer(help="Train, export and evaluate the fundusd bundle.", no_args_is_help=True, add_completion=False)
app.command("fit")(train.fit_recipe)
app.command("tune")(train.tune_bundle)
app.command("pack")(train.pack_examples)
app.command("export")(train.export_runs)
app.command("evaluate")(evaluate.evaluate_bundle)
app.command("compare")(papers.compare_methods)
app.command("papers")(papers.reproduce_papers)
app.command("synthesise")(spectral.synthesise_cubes)
app.command("segment")(spectral.segment_images)
app.add_typer(exudates.app, name="exudates")


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("monai_bundle").setLevel(logging.INFO)
    try:
        app()
    except (TrainingError, BundleError) as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        module_name = (error.name or "").partition(".")[0]
        if module_name not in TRAIN_EXTRA_MODULES:
            raise
        sys.exit(f"This command needs {module_name}. Install the `train` extra: pip install '.[train]'")


if __name__ == "__main__":
    main()
