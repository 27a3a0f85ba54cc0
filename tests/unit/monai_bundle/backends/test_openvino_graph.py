import numpy as np
import pytest

from monai_bundle.backends.openvino_graph import MAX_QUANTIZED_WEIGHT, round_kernels


@pytest.mark.parametrize("kernel_size", [1, 3, 7])
def test_round_kernels_of_any_size_keeps_each_sum_and_the_range(kernel_size):
    weights = np.random.default_rng(0).normal(0, 40, (32, 16, kernel_size, kernel_size))
    weights = weights.clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT).astype(np.float32)

    rounded = round_kernels(weights)

    assert np.array_equal(rounded, np.round(rounded))
    assert np.abs(rounded - weights).max() < 1
    assert np.abs((rounded - weights).sum((2, 3))).max() <= 0.5 + 1e-4
    assert np.abs(rounded).max() == MAX_QUANTIZED_WEIGHT
