import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from spectral import envi
from typer.testing import CliRunner

from monai_bundle.manifest import SHIPPED
from tests.support.training import draw_synthetic_eye, run_training_cli
from training.cli import app
from training.data.datasets import load_dataset
from training.data.image_files import read_image
from training.evaluation.metrics import compute_dice
from training.research.spectral_synthesis import synthesise_cube

RECIPE_TEMPLATE = """
extends = "spectral"
pretrained = ""
data = { cubes = 1 }
view = { diameter = 64, selected = SELECTED }
network = { labels = ["macula"], depths = [1, 1, 1], bands = 10 }
patches = { size = 32, batch = 6 }
schedule = { steps = 150, snapshots = 4, decoder_rate = 0.02 }
"""
INFORMATIVE_BAND = 17


def create_cube(seed):
    """Return a cube of shape (bands, rows, columns), and the mask of spots that darken only INFORMATIVE_BAND."""
    rng = np.random.default_rng(seed)
    cube = synthesise_cube(draw_synthetic_eye(seed)[0][::2, ::2], rng)
    mask = np.zeros((104, 112), np.uint8)
    for centre in rng.integers(30, 78, (3, 2)).tolist():
        cv2.circle(mask, centre, 9, 255, -1)
    cube[INFORMATIVE_BAND - 1][mask > 0] //= 2
    return cube, mask


@pytest.mark.parametrize(("selected_bands", "min_dice", "max_dice"), [(range(12, 22), 0.85, 1), (range(1, 11), 0, 0.5)])
def test_fit_single_band_structure_is_learnt_only_if_band_is_selected(tmp_path, selected_bands, min_dice, max_dice):
    dataset_directory = tmp_path / "data/cubes"
    for subdirectory in ("images", "masks/macula"):
        (dataset_directory / subdirectory).mkdir(parents=True)
    for index in range(14):
        cube, mask = create_cube(index)
        tifffile.imwrite(dataset_directory / f"images/{index}.tif", cube, photometric="minisblack")
        Image.fromarray(mask).save(dataset_directory / f"masks/macula/{index}.png")
    (tmp_path / "bands.toml").write_text(RECIPE_TEMPLATE.replace("SELECTED", str(list(selected_bands))))
    cube, mask = create_cube(99)
    envi.save_image(str(tmp_path / "new.hdr"), np.moveaxis(cube, 0, -1))

    run_training_cli("fit", tmp_path / "bands.toml", "--data", tmp_path / "data", "--out", tmp_path / "run")
    run_training_cli("segment", tmp_path / "run", tmp_path / "new.hdr", "--out", tmp_path / "out")

    predicted_mask = np.asarray(Image.open(tmp_path / "out/new/macula mask.png")) > 0
    assert min_dice <= compute_dice(predicted_mask, mask > 0) <= max_dice


def test_read_image_any_cube_layout_returns_same_pixels(tmp_path):
    cube = create_cube(0)[0]
    pixels = np.moveaxis(cube, 0, -1)
    tifffile.imwrite(tmp_path / "pages.tif", cube, photometric="minisblack")
    tifffile.imwrite(tmp_path / "samples.tif", pixels, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "planes.tiff", cube, photometric="minisblack", planarconfig="separate")
    for layout in ("bsq", "bil", "bip"):
        envi.save_image(str(tmp_path / f"{layout}.hdr"), pixels, interleave=layout, byteorder=int(layout == "bil"))
    envi.save_image(str(tmp_path / "reflectance.hdr"), (pixels / 65535).astype(np.float32))

    first, *others = (read_image(path) for path in tmp_path.iterdir() if path.suffix != ".img")
    assert first.shape == (104, 112, 30)
    assert len(others) == 6
    assert max(np.abs(other.astype(int) - first).max() for other in others) <= 1


def test_segment_command_cube_with_colour_bundle_fails_and_processes_the_rest(tmp_path):
    tifffile.imwrite(tmp_path / "cube.tif", create_cube(0)[0], photometric="minisblack")
    envi.save_image(str(tmp_path / "cut.hdr"), np.moveaxis(create_cube(0)[0], 0, -1))
    (tmp_path / "cut.img").write_bytes(b"short")
    Image.fromarray(draw_synthetic_eye(0)[0]).save(tmp_path / "colour.tif")
    paths = [tmp_path / name for name in ("cube.tif", "cut.hdr", "colour.tif")]

    arguments = ["segment", SHIPPED, *paths, "--branch", "landmarks", "--out", tmp_path / "out"]
    result = CliRunner().invoke(app, list(map(str, arguments)))

    assert result.exit_code == 1
    assert "has 30 bands, but the model takes 3" in result.output
    assert "cut.hdr is truncated" in result.output
    assert [directory.name for directory in (tmp_path / "out").iterdir()] == ["colour"]


def test_synthesise_command_site_dataset_preserves_splits_and_masks(data_directory, tmp_path):
    run_training_cli("synthesise", "clinic", "--data", data_directory, "--out", tmp_path / "cubes")
    photographs = load_dataset(data_directory, "clinic")
    cubes = load_dataset(tmp_path / "cubes", "clinic_cubes")
    expected = {(photograph.image_path.stem.replace("_", "-"), photograph.split) for photograph in photographs}
    assert {(cube.image_path.stem, cube.split) for cube in cubes} == expected
    pixels = cubes[0].read_pixels()
    is_vessel = cubes[0].read_ground_truth()["vessel"].mask > 0
    assert pixels.shape[2] == 30
    assert pixels[is_vessel, 12].std() > 3 * pixels[~is_vessel & (pixels[..., 12] > 50), 12].std()
