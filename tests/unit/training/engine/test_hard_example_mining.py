import numpy as np
import torch

from monai_bundle.networks.dense_fcn import DenseFCN
from tests.support.training import TINY_RECIPE, override_recipe, write_site_dataset
from training.data.patch_sampler import PatchSampler
from training.data.preparation import prepare_examples
from training.engine.hard_example_mining import mine_hard_examples


def test_mine_hard_examples_missed_region_centres_patches_on_it(tmp_path):
    recipe = override_recipe(TINY_RECIPE, patches={"hard_example_fractions": (1, 1), "jitter": 0, "batch_size": 20})
    examples = list(prepare_examples(recipe, write_site_dataset(tmp_path)))
    for example in examples:
        for truth in example.ground_truth.values():
            truth.mask[:] = 0
            truth.mask[20:26, 60:66] = 255
    sampler = PatchSampler(examples, recipe)
    all_negative_network = DenseFCN(recipe.network)
    torch.nn.init.constant_(all_negative_network.head.logit.bias, -20)

    sampler.hard_examples = mine_hard_examples(all_negative_network, sampler, 0)

    assert len(sampler.hard_examples) == len(examples)
    for centroids in sampler.hard_examples.values():
        np.testing.assert_allclose(centroids, [(22.5, 62.5)] * 3, atol=1)
    assert sampler.sample_batch(0).target[:, :, 24, 24].min() > 0.5
