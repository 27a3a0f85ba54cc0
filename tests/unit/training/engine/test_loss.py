import pytest
import torch

from training.engine.loss import compute_marginal_logits, compute_segmentation_loss


@pytest.mark.parametrize("sample_count", [0, 20])
def test_marginal_loss_noisy_labels_increase_sigma(sample_count):
    torch.manual_seed(0)
    target = torch.ones(1, 1, 2, 500)
    target[0, 0, 1, ::3] = 0
    logits = torch.full((1, 1, 1, 1), 2.0, requires_grad=True)
    sigma = torch.ones(1, 1, 2, 1, requires_grad=True)
    optimiser = torch.optim.Adam([logits, sigma], 0.1)
    for _ in range(150):
        optimiser.zero_grad()
        marginal_logits = compute_marginal_logits(logits, sigma.expand_as(target), sample_count)
        compute_segmentation_loss(marginal_logits, target, torch.ones_like(target), 1, 0).backward()
        optimiser.step()
    clean_sigma, noisy_sigma = sigma.abs().flatten().tolist()
    assert clean_sigma < 0.5 < 3 < noisy_sigma


def test_segmentation_loss_unknown_label_has_zero_gradient():
    logits = torch.zeros(1, 2, 4, 4, requires_grad=True)
    weight = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    compute_segmentation_loss(logits, torch.ones_like(logits), weight, 1, 1).backward()
    assert logits.grad[0, 0].all()
    assert not logits.grad[0, 1].any()
