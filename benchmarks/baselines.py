"""Baselines for `benchmarks.speed`. Each uses all cores, and a time is for one photograph."""

import json
import timeit

import torch

from monai_bundle.networks.dense_fcn import DenseFCN
from tests.support.site import run_program
from training.recipe import load_recipe

PAPER_SAMPLE_COUNT = 200


def measure_convolution_rate():
    """Return the best rate of fp32 `conv2d`, in GFLOP a second."""
    image = torch.randn(1, 128, 128, 128).to(memory_format=torch.channels_last)
    weights = torch.randn(128, 128, 3, 3).to(memory_format=torch.channels_last)
    durations = timeit.repeat(lambda: torch.nn.functional.conv2d(image, weights, padding=1), number=1, repeat=200)
    return 2 * 9 * 128**4 / 1e9 / min(durations)


@torch.no_grad()
def measure_paper_recipe_seconds():
    """Multiply the best of three passes of Dense-FCN-103 over 608 x 608 pixels by the papers' sample count."""
    network = DenseFCN(load_recipe("paper-rite-dropout").network).eval()
    image = torch.randn(1, 3, 608, 608)
    return PAPER_SAMPLE_COUNT * min(timeit.repeat(lambda: network(image), number=1, repeat=3))


def measure_stock_monai_seconds(paths):
    timings = json.loads(run_program("python", "-m", "benchmarks.stock_monai", *paths, check=True).stdout)
    return sum(sum(seconds_by_stage.values()) for seconds_by_stage in timings) / len(timings)
