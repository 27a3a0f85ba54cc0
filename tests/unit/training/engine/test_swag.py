from itertools import islice

import pytest
import torch

from monai_bundle.networks.dense_fcn import DenseFCN
from tests.support.training import TINY_RECIPE
from training.engine.swag import Swag, assign_parameters, flatten_parameters


@pytest.mark.parametrize("method", ["swag-head", "swag-diagonal", "swag"])
def test_swag_samples_match_snapshot_mean_and_deviation(method):
    torch.manual_seed(0)
    network = DenseFCN(TINY_RECIPE.network)
    swag = Swag(network, 30, full_covariance=True)
    snapshots = 3 + 0.2 * torch.randn(30, len(flatten_parameters(network)))
    for weights in snapshots:
        assign_parameters(network, weights)
        swag.collect_snapshot(network)

    iterator = swag.sample_heads(0) if method == "swag-head" else swag.sample_networks(0, low_rank=method == "swag")
    samples = torch.stack(list(islice(iterator, 60)))

    torch.testing.assert_close(swag.mean, snapshots.mean(0))
    torch.testing.assert_close(samples.mean(0), swag.mean[-samples.shape[1] :])
    assert samples.std(0).mean() == pytest.approx(0.2, rel=0.1)
